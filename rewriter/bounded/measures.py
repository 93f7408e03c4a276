"""Express a release's aggregates through per-person counts and sums. What they share is paid for once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from pgveil.model.release import (
    MAX_GROUPS_PER_PERSON,
    UNBOUNDED,
    WEIGHT,
    Contribution,
    Count,
    Estimator,
    FirstPresent,
    Mean,
    Measured,
    Mechanism,
    Mode,
    Moment,
    NoiseLevel,
    ReleaseSpec,
    Statistic,
    Sum,
    Thresholded,
    Totals,
    Ungrouped,
)
from pgveil.rewriter.bounded import distinct, quantiles
from pgveil.rewriter.bounded.builder import SpecBuilder
from pgveil.rewriter.bounded.profiles import with_counts_to_follow
from pgveil.rewriter.bounded.totals import (
    MAX_MEASURE_DIGITS,
    PersonTotal,
    TotalKind,
    declared_range,
    summable,
)
from pgveil.rewriter.domains.ranges import value_range
from pgveil.rewriter.plan import (
    AggregateKind,
    Constant,
    OutputAggregate,
    Release,
    Values,
    written,
)
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.relational.aggregates import filtered
from pgveil.rewriter.scalar.precision import Precision, precision
from pgveil.rewriter.types import BOOL, MOMENTS, NUMBERS, NUMERIC

_LARGEST = {"int8": 9e18, "float4": 3e38}
_MOMENTS_NEEDED = {
    **dict.fromkeys(Statistic, ("x", "xx")),
    **dict.fromkeys((Statistic.COVAR_POP, Statistic.COVAR_SAMP, Statistic.REGR_SXY), ("x", "y", "xy")),
    **dict.fromkeys((Statistic.CORR, Statistic.REGR_R2), ("x", "y", "xx", "yy", "xy")),
    Statistic.REGR_SLOPE: ("x", "y", "xx", "xy"),
    Statistic.REGR_SYY: ("y", "yy"),
}


class Decomposition:
    def __init__(
        self, release: Release, values: Values, min_group_size: int, noise_level: NoiseLevel
    ) -> None:
        self._release, self._values, self._noise_level = release, values, noise_level
        self._most_rows = 1 if release.one_row_each else release.row_limit
        self._builder = SpecBuilder(release, values, noise_level)
        self.totals = self._builder.totals
        self._shared: dict[PersonTotal, tuple[Measured, Measured | None]] = {}  # A sum comes with its count.
        # Averages first, so that sums and counts can use their contributions.
        ordered = sorted(release.aggregates, key=lambda each: each.kind is not AggregateKind.AVG)
        outputs = {each: self._output(each) for each in ordered if not release.mode}
        outputs = self._capped(outputs)
        if release.mode:
            self._builder.measure(
                Mode((self._builder.contribution(self._builder.count(None, "the values of mode()")),))
            )
        diversity = [
            f"It also needs {each.diversity} values of a sensitive column."
            for each in release.sensitive_columns
        ]
        max_groups = 1 if release.one_group_each else MAX_GROUPS_PER_PERSON
        measures = self._builder.measures
        are_moments = [key.type.kind in MOMENTS for key in release.keys or ()]
        # Someone has few rows in each bucket of a series, so it would gain little from its many more entries.
        if not (noise_level.is_negligible or release.one_row_each or any(are_moments)):
            measures = with_counts_to_follow(measures, self.totals, [*outputs.values()])
        self.spec = ReleaseSpec(
            Thresholded(min_group_size, max_groups, bool(diversity)) if release.keys else Ungrouped(),
            noise_level,
            tuple(map(self._describe, self.totals)),
            tuple(measures),
            tuple(outputs[each] for each in release.aggregates if not release.mode),
            (*diversity, *release.remarks),
            bool(are_moments) and all(are_moments),
        )

    def _capped(self, outputs: dict[OutputAggregate, Estimator]) -> dict[OutputAggregate, Estimator]:
        """No count may show more than count(*) does."""
        of_rows = (
            each.count
            for aggregate, each in outputs.items()
            if isinstance(each, Count)
            and aggregate.kind is AggregateKind.COUNT
            and self._builder.never_null(aggregate.arguments[0])
            and not aggregate.bounds
        )
        rows = next(of_rows, None)
        return {
            aggregate: replace(each, at_most=rows) if isinstance(each, Count) and each.count != rows else each
            for aggregate, each in outputs.items()
        }

    def _is_proven(self, total: PersonTotal) -> bool:
        """Whether keys prove that nobody's norm is above 1."""
        if total.kind is TotalKind.PRESENCE:
            return self._release.one_group_each
        return total.kind is not TotalKind.SUM and self._release.one_row_each

    def _is_learned(self, total: PersonTotal) -> bool:
        return total.bound is None and not self._is_proven(total)

    def _is_weight(self, count: PersonTotal) -> bool:
        return (
            bool(self._release.keys)
            and not self._release.sensitive_columns
            and self._noise_level.mechanism is Mechanism.GAUSSIAN
            and count.value is None
            and self._is_proven(count)
        )

    def _describe(self, total: PersonTotal) -> Contribution:
        grid = total.grid(self._release.one_row_each) if self._is_learned(total) else None
        return Contribution(total.label, grid, total.bound or 1, total.mechanism)

    def _output(self, aggregate: OutputAggregate) -> Estimator:
        match aggregate.kind:
            case AggregateKind.COUNT:
                return self._counting(aggregate, TotalKind.COUNT)
            case AggregateKind.COUNT_PEOPLE:
                return self._counting(aggregate, TotalKind.PRESENCE)
            case AggregateKind.COUNT_DISTINCT:
                return distinct.decompose(aggregate, self._builder)
            case AggregateKind.SUM | AggregateKind.AVG:
                return self._summing(aggregate)
            case AggregateKind.FIRST_PRESENT | AggregateKind.LEAST_PRESENT | AggregateKind.GREATEST_PRESENT:
                return self._first(aggregate)
            case AggregateKind.PERCENTILE_CONT | AggregateKind.PERCENTILE_DISC:
                return quantiles.decompose(aggregate, self._builder)
            case AggregateKind.VECTOR_SUM:
                return self._vector(aggregate)
            case AggregateKind.MOMENT:
                return self._moment(aggregate)
            case _:
                assert_never(aggregate.kind)

    def _counting(self, aggregate: OutputAggregate, kind: TotalKind) -> Estimator:
        total = self._builder.count(
            aggregate.arguments[0], aggregate.label, kind, self._builder.stated_bound(aggregate, 0)
        )
        if self._is_weight(total):
            return Count(WEIGHT)
        numbers = (
            summable(total.value, self._values)[0]
            if total.value and total.value.type.kind in NUMBERS
            else None
        )
        if numbers and (averaged := self._shared.get(replace(total, value=numbers))):
            return Count(averaged[0])
        if total.value:  # Carry a flag through the sort, not the value.
            flag = written("present", "CASE WHEN num_nonnulls({0}) = 1 THEN true END", (total.value,), BOOL)
            total = replace(total, value=flag)
        return Count((self._shared.get(total) or self._totals(total))[0])

    def _summing(self, aggregate: OutputAggregate) -> Estimator:
        (argument,), inner = aggregate.arguments, _argument_list(aggregate)
        value, size = summable(argument, self._values)
        ends, bound = declared_range(argument), self._builder.stated_bound(aggregate, 0)
        of_values = value_range(argument, self._values) or UNBOUNDED
        if of_values == (0, 1) and self._release.one_row_each:  # A yes or no needs no bound to be learned.
            ends = ends or of_values
        count, centre = (
            self._builder.count(value, f"count{inner}", bound=self._builder.stated_bound(aggregate, 1)),
            0.0,
        )
        summed = any(
            each.kind is AggregateKind.SUM and each.arguments == (argument,)
            for each in self._release.aggregates
        )
        if ends and not bound and self._most_rows and not summed:
            # From the middle of its range, a value is at most half of that away.
            centre, inner = sum(ends) / 2, f"{inner} about its middle"
            value = written("centred", f"{{0}} - {literal(repr(centre))}::numeric", (value,), NUMERIC)
        if ends and not bound and self._most_rows:
            bound = max(abs(end - centre) for end in ends) * self._most_rows or None
        total = PersonTotal(TotalKind.SUM, value, f"sum{inner}", size, bound)
        if aggregate.kind is AggregateKind.AVG:
            return Mean(*self._with_count(total, count), centre, of_values)
        if total not in self._shared and self._noise_level.is_negligible:
            self._with_count(total, count)
        noisy, values = self._shared.get(total) or (self._totals(total)[0], None)
        return Sum(
            noisy,
            values,
            precision(argument, self._values).scale,
            _LARGEST.get(aggregate.type.kind, 1e300),
            of_values,
        )

    def _with_count(self, total: PersonTotal, count: PersonTotal) -> tuple[Measured, Measured]:
        # With one row each there is nothing to weigh, and an excess gives back what a learned bound takes.
        has_excess = self._noise_level.mechanism is Mechanism.GAUSSIAN and not (total.bound or count.bound)
        apart = self._release.one_row_each or has_excess
        if apart:
            values = WEIGHT if self._is_weight(count) else self._totals(count)[0]
            may_centre = has_excess and self._release.one_row_each and not self._noise_level.is_negligible
            (noisy,) = self._totals(total, counted_by=values if may_centre else None)
        else:
            noisy, values = self._totals(total, count)
        self._shared[total] = noisy, values
        if apart or not total.bound:  # A stated bound could shrink the count by any amount.
            self._shared[count] = values, None
        return noisy, values

    def _first(self, aggregate: OutputAggregate) -> Estimator:
        constants = [
            each for each in aggregate.parameters if isinstance(each, Constant) and self._values[each]
        ]
        if aggregate.kind is not AggregateKind.FIRST_PRESENT:
            constants.sort(key=self._builder.number, reverse=aggregate.kind is AggregateKind.GREATEST_PRESENT)
        candidates = []
        for each in constants:
            has_it = written("has it", "NULLIF({0} = {1}, false)", (*aggregate.arguments, each), BOOL)
            label = f"those with {(self._values[each] or b'').decode()} in {aggregate.label}"
            # Who has it matters, not in how many rows or groups, so no bound is worth learning.
            total = replace(
                self._builder.count(has_it, label, TotalKind.PRESENCE), bound=self._presence_bound()
            )
            candidates.append((self._values[each], self._totals(total, in_l2=True)[0]))
        return FirstPresent(tuple(candidates))

    def _presence_bound(self) -> float | None:
        return None if self._release.one_group_each else float(self._noise_level.weight_norm)

    def _vector(self, aggregate: OutputAggregate) -> Estimator:
        bound = self._builder.stated_bound(aggregate, 0)
        entries = (summable(each, self._values) for each in aggregate.arguments)
        totals = [
            PersonTotal(TotalKind.SUM, value, aggregate.label, size, bound, position=at)
            for at, (value, size) in enumerate(entries)
        ]
        return Sum(self._totals(*totals, in_l2=True, as_vector=True)[aggregate.position], None, None, 1e300)

    def _moment(self, aggregate: OutputAggregate) -> Estimator:
        siblings = [
            each
            for each in self._release.aggregates
            if each.statistic and each.parameters == aggregate.parameters
        ]
        needed = sorted({name for each in siblings for name in _MOMENTS_NEEDED[_statistic(each)]})
        exact = tuple(summable(each, self._values)[0] for each in aggregate.arguments)
        complete = written(
            "complete", f"num_nulls({', '.join(['{0}', '{1}'][: len(exact)])}) = 0", exact, BOOL
        )
        centred = {
            name: written(
                "centred", "{0} - {1}", (filtered(value, complete) if exact[1:] else value, centre), NUMERIC
            )
            for name, value, centre in zip("xy", exact, aggregate.parameters, strict=False)
        }
        inner = _argument_list(aggregate)
        totals = [self._builder.count(centred["x"], f"count{inner}")]
        for name in needed:
            factors = tuple(centred[letter] for letter in name)
            value = written("product", " * ".join(["{0}", "{1}"][: len(name)]), factors, NUMERIC)
            label = f"the {'deviations' if len(name) == 1 else 'products'} {name} of {inner}"
            size = Precision((MAX_MEASURE_DIGITS + 1) * len(name))
            totals.append(PersonTotal(TotalKind.SUM, value, label, size, degree=len(name)))
        return Moment(_statistic(aggregate), dict(zip(["n", *needed], self._totals(*totals), strict=True)))

    def _totals(
        self,
        *totals: PersonTotal,
        in_l2: bool = False,
        as_vector: bool = False,
        counted_by: Measured | None = None,
    ) -> Sequence[Measured]:
        """`in_l2`: their bound is meant in the L2 norm, so Laplace noise does not fit."""
        mechanism = Mechanism.GAUSSIAN if in_l2 else self._noise_level.mechanism
        totals = tuple(replace(total, mechanism=mechanism) for total in totals)
        stated = tuple(total for total in totals if total.bound)
        contributions = tuple(
            self._builder.contribution(replace(total, scaled_with=stated)) for total in totals
        )
        clamped = self._release.one_group_each and len(totals) == 1 and self._is_learned(totals[0])
        measure = self._builder.measure(Totals(contributions, as_vector, clamped, counted_by))
        return [Measured(measure, position) for position in range(len(contributions))]


def _argument_list(aggregate: OutputAggregate) -> str:
    """Its label without the function's name, for the labels of what it is made from."""
    return aggregate.label[aggregate.label.index("(") :]


def _statistic(moment: OutputAggregate) -> Statistic:
    assert moment.statistic is not None
    return moment.statistic
