"""Make a statement's figures agree, exactly as printed. It reads only noisy and public values.

Parts add up to their total, unless groups are missing or a part is rough. Then the gap stays.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from decimal import Decimal
from fractions import Fraction
from itertools import permutations
from math import ceil, floor, hypot, isfinite, log, sqrt
from typing import NamedTuple

from pgveil.accountant.estimates.adjustment import Addition, Cell, adjusted
from pgveil.accountant.estimates.margins import TWO_SIDED
from pgveil.accountant.estimates.notice import Findings
from pgveil.accountant.estimates.outputs import LARGEST_COUNT, Shown
from pgveil.accountant.estimates.rows import figures_in
from pgveil.model.agreement import Family, Quantity
from pgveil.model.release import WEIGHT, Count, Estimator, ReleaseSpec, Row, Sum, Value

_CLEARLY = 3  # In σ, for one gap.
_LEAST_VARIANCE = 1e-6  # Of a figure whose margin is printed as zero.

Key = tuple[Value, ...]
Place = tuple[int, Key]  # An input, and one of its groups.


class Member(NamedTuple):
    """A release of a family."""

    spec: ReleaseSpec
    findings: Findings
    rows: Sequence[Row]


def reconciled(family: Family, members: Mapping[int, Member]) -> dict[int, list[Row]]:
    """The rows of each release. A margin only grows, since clipping is much the same at every level."""
    figures = _Figures(family, members)
    partial = {
        input_id
        for input_id, member in members.items()
        if member.findings.coverage and member.findings.coverage.is_clearly_partial
    }
    # Whatever groups a count finds missing, the other figures miss too.
    for quantity in family.quantities:
        if quantity.is_count and len(quantity.adds_in) > 1:
            partial |= _Table(quantity, figures).with_gaps()
    for quantity in family.quantities:
        _Table(quantity, figures).reconcile(partial)
    return {input_id: figures.rows(input_id) for input_id in members}


class _Figures:
    """Those of a family, by input, group and output."""

    def __init__(self, family: Family, members: Mapping[int, Member]) -> None:
        self.family, self.members = family, members
        self.groups = {
            input_id: {
                tuple(row[: len(family.keys[input_id])]): figures_in(row, len(member.spec.outputs))
                for row in member.rows
            }
            for input_id, member in members.items()
        }
        self._totals = {
            input_id
            for input_id, keys in family.keys.items()
            if any(set(keys) < set(finer) for finer in family.keys.values())
        }
        self._changed: set[Place] = set()

    def get(self, quantity: Quantity, place: Place) -> Shown:
        input_id, key = place
        positions = quantity.outputs.get(input_id)
        return self.groups[input_id][key][positions[0]] if positions else Shown()

    def move(self, place: Place, position: int, value: Fraction, decimals: int) -> None:
        """Requires: it has a value. Being moved far is a sign of an error that its margin did not know of."""
        input_id, key = place
        outputs = self.groups[input_id][key]
        old = outputs[position]
        if margin := old.margin:
            width, distance = float(margin), float(abs(value - _number(old.value)))
            # A total may have taken on all its parts' clipping, so it must still cover what it did.
            width = width + distance if input_id in self._totals else hypot(width, distance)
            margin = _print(Fraction(width), _decimals(margin))
        outputs[position] = old._replace(value=_print(value, decimals), margin=margin)
        self._changed.add(place)

    def rows(self, input_id: int) -> list[Row]:
        rows = list[Row]()
        for row, (key, shown) in zip(self.members[input_id].rows, self.groups[input_id].items(), strict=True):
            flags = row[len(key) + 2 * len(shown) :]
            new = [*key, *(each.value for each in shown), *(each.margin for each in shown), *flags]
            rows.append(new if (input_id, key) in self._changed else row)
        return rows


class _Table:
    """One quantity's figures at every level, in units of its last printed digit."""

    def __init__(self, quantity: Quantity, figures: _Figures) -> None:
        self._quantity, self._figures, self._keys = quantity, figures, figures.family.keys
        # Finest first, and otherwise in an order that the statement's spelling does not change.
        self._inputs = sorted(
            quantity.outputs,
            key=lambda at: (-len(self._keys[at]), sorted(map(_unordered, figures.groups[at]))),
        )
        self._shown = {
            (input_id, key): figures.get(quantity, (input_id, key))
            for input_id in self._inputs
            for key in sorted(figures.groups[input_id], key=_unordered)
        }
        usable = {place: each for place, each in self._shown.items() if each.value and each.margin}
        self._positions = {place: position for position, place in enumerate(usable)}
        self._decimals = max((_decimals(each.value) for each in usable.values()), default=0)
        self._unit = Fraction(1, 10**self._decimals)
        self._values = [round(self._first_value(place) / self._unit) for place in usable]
        self._variances = self._find_variances()
        self._is_never_negative = all(self._range(input_id)[0] >= 0 for input_id in self._inputs)
        self._looks_positive = all(
            value >= 0 or each.is_rough for value, each in zip(self._values, usable.values(), strict=True)
        )

    def with_gaps(self) -> set[int]:
        """The inputs whose groups clearly fall short of a total, or lack one that has parts elsewhere."""
        found = set()
        for fine, coarse, parts in self._levels(self._quantity.adds_in):
            if not parts.keys() <= self._figures.groups[coarse].keys():
                found.add(coarse)
            gaps = [self._gap(each) for each in self._additions(coarse, parts) if each.is_whole]
            level = sqrt(_CLEARLY**2 + 2 * log(len(gaps) or 1))
            if any(gap > level or (gap < -level and not self._looks_positive) for gap in gaps):
                found.add(fine)
        return found

    def reconcile(self, partial: set[int]) -> None:
        partial = partial | self.with_gaps()
        levels = list(self._levels(self._quantity.adds_in))
        partial |= {
            fine for fine, coarse, _ in levels if coarse in partial and self._keys[fine] != self._keys[coarse]
        }
        blocks = []
        for fine, coarse, parts in levels:
            additions = self._additions(coarse, parts)
            if fine in partial:
                additions = [each._replace(is_whole=False) for each in additions]
            blocks.append([each for each in additions if each.is_whole or self._is_bounded_by_total(each)])
        cells = [
            Cell(self._values[position], self._variances[position], *self._limits(place))
            for place, position in self._positions.items()
        ]
        values = adjusted(cells, blocks)
        if self._quantity.is_count:
            self._cap_by_totals(values)
        for place, position in self._positions.items():
            total = values[position] * self._unit
            if total != _number(self._shown[place].value):
                for output in self._quantity.outputs[place[0]]:
                    self._figures.move(place, output, total, self._decimals)
            self._divide(place, total)

    def _levels(self, among: Set[int]) -> Iterator[tuple[int, int, Mapping[Key, Sequence[Place]]]]:
        """Each input, one that is no finer, and the groups of the first by their key in the second."""
        for coarse, fine in permutations((each for each in self._inputs if each in among), 2):
            if set(self._keys[coarse]) <= set(self._keys[fine]):
                columns = [self._keys[fine].index(key) for key in self._keys[coarse]]
                parts = defaultdict[Key, list[Place]](list)
                for key in sorted(self._figures.groups[fine], key=_unordered):
                    parts[tuple(key[column] for column in columns)].append((fine, key))
                if len(columns) < len(self._keys[fine]) or self._is_before(fine, coarse):
                    yield fine, coarse, parts

    def _is_before(self, one: int, other: int) -> bool:
        return self._inputs.index(one) < self._inputs.index(other)

    def _additions(self, coarse: int, parts: Mapping[Key, Sequence[Place]]) -> list[Addition]:
        additions = []
        for key, places in parts.items():
            usable = [self._positions[place] for place in places if place in self._positions]
            if usable and (coarse, key) in self._positions:
                is_whole = not any(self._shown[place].is_rough for place in places)
                additions.append(Addition(self._positions[coarse, key], usable, is_whole))
        return additions

    def _gap(self, addition: Addition) -> float:
        """In σ, by which the total passes its parts."""
        gap = self._values[addition.total] - sum(self._values[at] for at in addition.parts)
        return gap / sqrt(sum(self._variances[at] for at in (addition.total, *addition.parts)))

    def _is_bounded_by_total(self, addition: Addition) -> bool:
        """Unless the values' range rules it out, the missing parts may be negative."""
        return self._is_never_negative or (self._looks_positive and self._gap(addition) > -_CLEARLY)

    def _cap_by_totals(self, values: list[int]) -> None:
        """For counts that do not add: no group has more than a coarser one that it is in."""
        if self._quantity.adds_in == self._quantity.outputs.keys():
            return
        for fine, coarse, parts in reversed(list(self._levels(self._quantity.outputs.keys()))):
            for key, places in parts.items():
                if fine in self._quantity.adds_in or (coarse, key) not in self._positions:
                    continue
                total = self._positions[coarse, key]
                for place in places:
                    if place in self._positions and _may_limit(self._shown[coarse, key], self._shown[place]):
                        values[self._positions[place]] = min(values[self._positions[place]], values[total])

    def _find_variances(self) -> list[float]:
        """Clipping takes from all of a release's groups at once, so their errors add up faster than noise."""
        sizes = defaultdict[int, int](int)
        for (input_id, _), position in self._positions.items():
            sizes[input_id] += abs(self._values[position])
        losses = {input_id: self._loss(input_id) for input_id in self._inputs}
        return [
            (float(_number(self._shown[place].margin) / self._unit) / TWO_SIDED) ** 2
            + losses[place[0]] ** 2 * abs(self._values[position]) * sizes[place[0]]
            + _LEAST_VARIANCE
            for place, position in self._positions.items()
        ]

    def _estimator(self, input_id: int) -> Estimator:
        return self._figures.members[input_id].spec.outputs[self._quantity.outputs[input_id][0]]

    def _loss(self, input_id: int) -> float:
        """The share that clipping is thought to have taken."""
        member = self._figures.members[input_id]
        match self._estimator(input_id):
            case Count(total) | Sum(total) if total != WEIGHT:
                contribution = member.spec.measures[total.measure].contributions[total.position]
                clipping = dict(member.findings.contributions).get(contribution)
                return clipping.loss if clipping else 0
        return 0

    def _range(self, input_id: int) -> tuple[float, float]:
        if not isinstance(estimator := self._estimator(input_id), Sum):
            return 0, LARGEST_COUNT
        (low, high), largest = estimator.of_values, min(estimator.largest, 1e200)
        return 0 if low >= 0 else -largest, 0 if high <= 0 else largest

    def _limits(self, place: Place) -> tuple[int, int]:
        """What the quantities that are already settled leave to this one."""
        (low, high), shown = map(Fraction, self._range(place[0])), self._shown[place]
        if self._is_never_negative:
            for wider in self._quantity.within:
                limit = self._figures.get(self._figures.family.quantities[wider], place)
                if _may_limit(limit, shown):
                    high = min(high, _number(limit.value))
        estimator, count = self._estimator(place[0]), self._count(place)
        if isinstance(estimator, Sum) and _may_limit(count, shown):
            least, most = estimator.of_values
            if not self._mean(place):  # Some of the rows that it counts may be NaN, and so add nothing.
                least, most = min(least, 0), max(most, 0)
            if isfinite(most):
                high = max(low, min(high, Fraction(repr(most)) * _number(count.value)))
            if isfinite(least):
                low = min(high, max(low, Fraction(repr(least)) * _number(count.value)))
        return ceil(low / self._unit), floor(high / self._unit)

    def _count(self, place: Place) -> Shown:
        """Of a sum's values. With negligible noise the two agree as they are."""
        if self._quantity.count is None or self._figures.members[place[0]].spec.noise_level.is_negligible:
            return Shown()
        return self._figures.get(self._figures.family.quantities[self._quantity.count], place)

    def _mean(self, place: Place) -> Shown | None:
        """The average of a sum's values, if it is shown with their count and can agree with both."""
        position, count = self._quantity.means.get(place[0]), self._count(place)
        if position is None or not (count.margin and _number(count.value)):
            return None
        mean = self._figures.groups[place[0]][place[1]][position]
        total = self._shown[place]
        if not (_may_limit(count, mean) and _may_limit(total, mean) and mean.value and mean.margin):
            return None
        # They are further apart only if count(*) has rows that the sum leaves out for being NaN.
        average, rows = _number(mean.value), _number(count.value)
        room = _number(total.margin) + _number(mean.margin) * rows + abs(average) * _number(count.margin)
        # A margin that is wide for fear of clipping must not excuse those rows, since both figures share it.
        most = max(4 * abs(average) * _number(count.margin), abs(_number(total.value)) / 10)
        return mean if abs(average * rows - _number(total.value)) <= min(2 * room, most) else None

    def _first_value(self, place: Place) -> Fraction:
        """An average is often far better than its sum over another count, so the sum starts from it."""
        if (mean := self._mean(place)) and not mean.is_rough:
            return _number(mean.value) * _number(self._count(place).value)
        return _number(self._shown[place].value)

    def _divide(self, place: Place, total: Fraction) -> None:
        """Make the average its sum over its count, with digits enough to give the sum back."""
        if mean := self._mean(place):
            count = _number(self._count(place).value)
            decimals = max(_decimals(mean.value), self._decimals + len(str(count)))
            self._figures.move(place, self._quantity.means[place[0]], total / count, decimals)


def _may_limit(limit: Shown, figure: Shown) -> bool:
    """A rough figure must not spoil a good one."""
    return bool(limit.value and limit.margin) and (figure.is_rough or not limit.is_rough)


def _unordered(key: Key) -> list[bytes]:
    return sorted(value or b"" for value in key)


def _number(printed: Value) -> Fraction:
    assert printed is not None
    return Fraction(printed.decode())


def _decimals(printed: Value) -> int:
    return len((printed or b"").partition(b".")[2])


def _print(value: Fraction, decimals: int) -> bytes:
    return f"{Decimal(f'{round(value * 10**decimals)}e-{decimals}'):f}".encode()
