"""Which of a stored table's cells make up each of a question's groups."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod

from pgveil.accountant.store.tables import Gap, Table
from pgveil.model.question import Adding, Axis, Key, Number, Question, Sieve, Sieves
from pgveil.model.release import Value

_NO_SIEVE = Sieve()


class Unfit(Exception):
    """The table cannot answer the question."""


class _Reading:
    """How a question reads one of a table's axes."""

    def __init__(self, axis: Axis, table: Table, question: Question, sieve: Sieve) -> None:
        self.axis, self.sieve = axis, sieve
        self.tests = [name for name in sieve.passes if name not in table.tests]
        self.own = next((at for at, each in enumerate(question.axes) if each.name == axis.name), None)
        self.keys = dict(sieve.keys)
        # In these the table's own values stand for the question's.
        self.verbatim = {at for at, each in enumerate(question.axes) if each.spelling == axis.spelling}
        if axis.moment:
            spelt = table.spelt.get(axis.name)
            self.keys |= dict.fromkeys(self.verbatim, spelt) if spelt is not None else {}
            self.verbatim = set()
        self.is_pinned = self.own is not None or (sieve.possible is not None and len(sieve.possible) == 1)
        self.listed = 1 if self.is_pinned else len(sieve.listed) if self.tests and not self.keys else 0
        self._is_within_buckets = any(
            axis.moment and question.axes[at].moment == axis.moment for at in self.keys
        )
        self._sizes: Counter[Key] | None = None

    def key_of(self, value: Value) -> dict[int, Value]:
        """Requires: the value is not ruled out."""
        if any(value not in self.sieve.passes[name] for name in self.tests):
            raise Unfit
        if any(value not in found for at, found in self.keys.items() if at not in self.verbatim):
            raise Unfit
        return {at: found.get(value) for at, found in self.keys.items()} | dict.fromkeys(self.verbatim, value)

    def values_in(self, group: Key) -> int | None:
        """How many of the axis's values could be in that group, if that is known."""
        if self.is_pinned:
            return 1
        if self._sizes is None:
            values = self.sieve.possible
            if values is None and self._is_within_buckets:  # The sieve has the whole years around them.
                values = {value for found in self.sieve.keys.values() for value in found}
            self._sizes = Counter(
                tuple(found.get(value) for found in self.keys.values())
                for value in values or ()
                if not self.sieve.rules_out(value)
            )
        return self._sizes.get(tuple(group[at] for at in self.keys))


class Fit:
    """Raises Unfit, unless each cell lies wholly inside one of the question's groups or outside them all."""

    def __init__(self, table: Table, question: Question, sieves: Sieves) -> None:
        if not table.tests <= question.tests or (question.axes and table.threshold is None):
            raise Unfit
        self.table = table
        self._readings = readings = [
            _Reading(axis, table, question, sieves.get(axis.name, _NO_SIEVE)) for axis in table.axes
        ]
        decided = {name for each in readings for name in each.tests}
        keyed = {at for each in readings for at in (*each.keys, *each.verbatim)}
        if not question.tests <= table.tests | decided or len(keyed) < len(question.axes):
            raise Unfit
        self.groups = self._sort_cells(len(question.axes))

    def _sort_cells(self, width: int) -> Mapping[Key, Sequence[Key]]:
        keys = list(self.table.cells)
        for at, reading in enumerate(self._readings):
            if ruled_out := set(filter(reading.sieve.rules_out, self.table.values[at].of_all)):
                keys = [key for key in keys if key[at] not in ruled_out]
        parts = [
            {value: reading.key_of(value) for value in {key[at] for key in keys}}
            for at, reading in enumerate(self._readings)
        ]
        groups = defaultdict[Key, list[Key]](list)
        for key in keys:
            found = {
                at: part for value, each in zip(key, parts, strict=True) for at, part in each[value].items()
            }
            groups[tuple(found[at] for at in range(width))].append(key)
        return dict(groups)

    @property
    def is_rolled_up(self) -> bool:
        return not all(each.listed for each in self._readings)

    @property
    def listed(self) -> int:
        """How many cells of a group the question's short lists name."""
        return prod(each.listed or 1 for each in self._readings)

    @property
    def counts_people_twice(self) -> bool:
        return not all(each.is_pinned or each.axis.of_person for each in self._readings)

    @property
    def is_spread(self) -> bool:
        """Whether people's bound covers rows of theirs that the question does not ask for."""
        return any(not each.axis.of_person and (each.own is None or each.tests) for each in self._readings)

    def serves(self, number: Number) -> bool:
        if number.name not in self.table.rhos or (number.is_scaled and self.is_spread):
            return False
        match number.adding:
            case Adding.ALL:
                return True
            case Adding.AT_MOST:
                return all(each.listed or each.axis.of_person for each in self._readings)
            case Adding.OF_OTHER_PEOPLE:
                return not self.counts_people_twice
            case Adding.NONE:
                return all(each.is_pinned for each in self._readings)

    def cells_in(self, group: Key) -> int | None:
        """How many cells the group would have if none were missing, where that is known."""
        sizes = [each.values_in(group) for each in self._readings]
        return None if None in sizes else prod(size or 0 for size in sizes)

    def values_in(self, cells: Sequence[Key]) -> int:
        """How many cells their group would have with every combination of the values that are shown."""
        sizes = []
        for at, reading in enumerate(self._readings):
            values = [each for each in self.table.values[at].of_shown if not reading.sieve.rules_out(each)]
            wanted = reading.key_of(cells[0][at])
            sizes.append(sum(_gives(reading, value, wanted) for value in values))
        return prod(sizes)

    def gaps(self, group: Key | None = None) -> Iterator[Gap]:
        """Those that could have people of that group, or of any."""
        readings, slices = {each.axis.name: each for each in self._readings}, list[tuple[Value, ...]]()
        sliced = [
            readings[name] for gap in self.table.gaps[:1] for name, _ in gap.pins or () if name in readings
        ]
        for gap in self.table.gaps:
            if gap.pins is None:
                sizes = [each.values_in(group) if group is not None else _possible(each) for each in sliced]
                if None in sizes or prod(size or 0 for size in sizes) > len(slices):
                    yield gap
            elif all(
                name not in readings or _admits(readings[name], value, group) for name, value in gap.pins
            ):
                slices.append(tuple(value for _, value in gap.pins))
                yield gap


def _possible(reading: _Reading) -> int | None:
    return None if reading.sieve.possible is None else len(reading.sieve.possible)


def _gives(reading: _Reading, value: Value, part: Mapping[int, Value]) -> bool:
    try:
        return reading.key_of(value) == part
    except Unfit:
        return True


def _admits(reading: _Reading, value: Value, group: Key | None) -> bool:
    if reading.sieve.rules_out(value):
        return False
    places = (*reading.keys, *reading.verbatim)
    return group is None or _gives(reading, value, {at: group[at] for at in places})
