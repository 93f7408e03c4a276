"""How far a derived answer is from its target, and whether buying more would bring it much nearer."""

from collections.abc import Collection, Mapping
from functools import cached_property
from math import ceil, hypot, inf, sqrt
from statistics import median

from pgveil.accountant.estimates.margins import TWO_SIDED
from pgveil.accountant.estimates.outputs import OF_SPREAD, Shown
from pgveil.accountant.measurements import Verdict
from pgveil.accountant.store.deriving import Derived
from pgveil.accountant.store.memory import Memory
from pgveil.model.question import Key, Sieve, Sieves
from pgveil.model.release import Count, Estimator, Mean, Moment, Statistic, Sum, Value, numbers_in
from pgveil.model.target import Target

_MOST = 0.9  # Of the margins are to meet the target,
_WORST = 0.25  # and all of them this, so that no figure is left NULL to save budget.
_UNKNOWN = 16.0  # The shortfall where a figure or a group is missing.
_OF_SAMPLING = 0.5
_LEAST_DEVIATION = 0.3  # Of an average's values, beside their size. A histogram's bins cannot show less.

FULL_STRENGTH = (
    0.6  # Of what the ceiling would give. Buying the rest would take under a quarter off a margin.
)
_HALF_THE_MARGIN = 0.25


def worst_error(target: Target) -> float:
    """Past this, a figure that shares its people's bound with other rows may be measured by itself."""
    return min(7.5 * target.error, max(0.15, 3 * target.error))


class Judge:
    def __init__(
        self, derived: Derived, target: Target, memory: Memory, sieves: Sieves, fewest: float = 0
    ) -> None:
        """A group that is likely to have under `fewest` people is not worth paying for."""
        self._fewest = fewest
        self._derived, self._target, self._memory, self._sieves = derived, target, memory, sieves
        self._question = derived.question
        self._outputs = derived.question.spec.outputs

    def verdict(self, outputs: Collection[int]) -> Verdict:
        shortfall = max([self._missing_groups, *map(self.shortfall, outputs)])
        return Verdict(shortfall, max(map(self.typical_error, outputs), default=0), self._missing_groups > 1)

    def wanting(self, full: Mapping[int | None, float], *, has_margins: bool) -> list[int] | None:
        """The outputs that are worth buying, or None. `full` is what the ceiling would give each measure."""
        outputs = range(len(self._outputs))
        if not self._derived.sources:
            return [*outputs]
        groups = max(self._missing_groups, 1 if self._is_searched else _UNKNOWN)
        if self._question.axes and self._derived.main.may_lose_groups:
            return [*outputs]
        if not self._outputs:
            is_full = self._derived.main.rho >= FULL_STRENGTH * full[None]
            return None if is_full or (groups <= 1 and has_margins) else []
        shortfalls = {at: max(groups, self.shortfall(at)) if has_margins else inf for at in outputs}
        return [at for at, each in shortfalls.items() if not self._will_do(at, each, full)] or None

    def _will_do(self, output: int, shortfall: float, full: Mapping[int | None, float]) -> bool:
        sources = {
            each.measure: self._derived.sources.get(each.measure)
            for each in numbers_in(self._outputs[output])
        }
        found = {measure: source for measure, source in sources.items() if source}
        if len(found) < len(sources):
            return False
        if shortfall <= 1:
            return True
        if any(each.is_far_noisier for each in found.values()) and self.typical_error(output) > worst_error(
            self._target
        ):
            return False
        strength = min(source.rho / full[measure] / source.dilution for measure, source in found.items())
        is_rolled_up = any(each.fit.is_rolled_up for each in found.values())
        # Where even a purchase would miss the target, it has to halve the margin to be worth its cost.
        is_beyond_reach = shortfall < inf and shortfall * strength > 1
        return strength >= (_HALF_THE_MARGIN if is_rolled_up and is_beyond_reach else FULL_STRENGTH)

    def typical_error(self, output: int) -> float:
        return median([self._error(group, output) for group in self._derived.groups] or [inf])

    def shortfall(self, output: int) -> float:
        """How many times the cost so far it would take to meet the target."""
        errors = {group: self._error(group, output) for group in self._derived.groups}
        if inf in errors.values() or not (errors or self._question.axes):
            return _UNKNOWN
        needs = sorted(
            max(error / (self._target.error or 1e-300), self._beside_sampling(group, output))
            for group, error in errors.items()
        )
        if not needs:
            return 0
        return (
            min(
                1e6,
                max(
                    needs[ceil(_MOST * len(needs)) - 1],
                    max(errors.values()) / max(_WORST, self._target.error),
                ),
            )
            ** 2
        )

    def _error(self, group: Key, output: int) -> float:
        """Its margin, as a fraction of its size."""
        figure: Shown = self._derived.figures[group][output]
        if figure.value is None or figure.margin is None:
            return inf
        size = max(abs(float(figure.value)), OF_SPREAD * self._spread(group, self._outputs[output]))
        return float(figure.margin) / size if size else inf if float(figure.margin) else 0

    def _spread(self, group: Key, estimator: Estimator) -> float:
        """The usual size of a signed figure's values."""
        match estimator:
            case Sum(total):
                return self._derived.stored(group, total).estimate.spread
            case Mean(total, count, centre) if not centre:
                of_total, of_count = (self._derived.stored(group, each).estimate for each in (total, count))
                return of_total.spread / max(1, of_count.value)
            case Moment(Statistic.CORR | Statistic.REGR_R2):
                return 1
        return 0

    def _beside_sampling(self, group: Key, output: int) -> float:
        """Its noise, as a multiple of what the sampling error leaves room for."""
        if not self._target.minds_sampling:
            return 0
        match estimator := self._outputs[output]:
            case Count(number) | Sum(number) if (stored := self._derived.stored(group, number)).sampling:
                return stored.noise / stored.sampling / _OF_SAMPLING
            case Mean():
                if ratio := self._mean_beside_sampling(group, estimator):
                    return ratio / _OF_SAMPLING
        # As if people's values differed by about their size.
        people = max(1, self._derived.main.people(group))
        return self._error(group, output) / TWO_SIDED * sqrt(people) / _OF_SAMPLING

    def _mean_beside_sampling(self, group: Key, estimator: Mean) -> float | None:
        total, count = (self._derived.stored(group, each) for each in (estimator.total, estimator.count))
        values, (low, high) = max(1, count.estimate.value), estimator.of_values
        mean = total.estimate.value / values
        noise = hypot(total.noise, (total.estimate.centre - mean) * count.noise)
        if total.sampling and not estimator.centre:
            variance = max(
                total.sampling**2 - (mean * count.sampling) ** 2, (_LEAST_DEVIATION * total.sampling) ** 2
            )
        else:  # The most that values in that range can vary about their mean.
            variance = values * (high - estimator.centre - mean) * (estimator.centre + mean - low)
        return noise / sqrt(variance) if 0 < variance < inf else None

    @property
    def _is_searched(self) -> bool:
        """Whether it is known which keys there could be."""
        if not self._question.axes:
            return True
        source = self._derived.main
        if all(gap.is_listed or gap.is_empty for gap in source.fit.gaps()):
            return True
        people = source.coverage.everyone
        return all(
            people <= self._memory.searched_among(axis) or self._sieve(axis.name).possible is not None
            for axis in self._question.axes
        )

    def _sieve(self, name: str) -> Sieve:
        return self._sieves.get(name) or Sieve()

    def _in_use(self, name: str, people: float) -> set[Value]:
        """The values of an axis that earlier answers let expect among so many people."""
        shares = {
            value: each
            for value, each in self._memory.shares(name).items()
            if not self._sieve(name).rules_out(value)
        }
        whole = sum(shares.values())
        return {value for value, each in shares.items() if each * people >= self._fewest * whole}

    @cached_property
    def _missing_groups(self) -> float:
        """A shortfall, if a dearer release could show a group that this one does not."""
        if not self._question.axes:
            return 0
        if not self._derived.sources or self._derived.main.coverage.is_clearly_partial:
            return _UNKNOWN
        source, axes = self._derived.main, self._question.axes
        if all(gap.is_empty for gap in source.fit.gaps()) and not source.fit.is_spread:
            return 0
        shown = [{axis.stored(group[at]) for group in source.shown} for at, axis in enumerate(axes)]
        in_use = [self._in_use(axis.name, source.coverage.everyone) for axis in axes]
        unused = [source.coverage.everyone <= self._memory.searched_among(axis) for axis in axes]
        # Where each possible key has a cell, only those that are not shown can be missing.
        if not all(gap.is_listed for gap in source.fit.gaps()):
            for axis, is_known, used, found in zip(axes, unused, in_use, shown, strict=True):
                if not (used if is_known else self._sieve(axis.name).possible or used) <= found:
                    return _UNKNOWN
        for group in source.groups.keys() - source.shown:
            values = [axis.stored(value) for axis, value in zip(axes, group, strict=True)]
            if not any(
                is_known and value not in used
                for is_known, value, used in zip(unused, values, in_use, strict=True)
            ):
                return _UNKNOWN
        return 0
