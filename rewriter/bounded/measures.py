"""Express a release's aggregates through per-person counts and sums. What they share is paid for once."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from pgveil.model.errors import ClientError, TooLarge
from pgveil.model.release import (
    MAX_GROUPS_PER_PERSON,
    Commonest,
    Count,
    DistinctValues,
    Figure,
    First,
    Mean,
    Measure,
    Mechanism,
    Moment,
    Noisy,
    Part,
    People,
    Quantile,
    Quantiles,
    ReleaseSpec,
    Resolution,
    Search,
    Sum,
    Totals,
)
from pgveil.rewriter.bounded.totals import MAX_MEASURE_DIGITS, Total, bucket, declared_range, summable
from pgveil.rewriter.plan import Aggregate, ColumnValue, Constant, Expr, Release, Values, written
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.relational.folds import filtered
from pgveil.rewriter.scalar.precision import Precision, precision
from pgveil.rewriter.types import BOOL, MOMENTS, NUMBERS, NUMERIC

MAX_PARTS = 200

_LARGEST = {"int8": 9e18, "float4": 3e38}
_MOMENTS_NEEDED = {
    **dict.fromkeys(("covar_pop", "covar_samp", "regr_sxy"), ("x", "y", "xy")),
    **dict.fromkeys(("corr", "regr_r2"), ("x", "y", "xx", "yy", "xy")),
    "regr_slope": ("x", "y", "xx", "xy"),
    "regr_syy": ("y", "yy"),
}


class Decomposition:
    def __init__(self, release: Release, values: Values, min_group_size: int, resolution: Resolution) -> None:
        self._release, self._values, self._resolution = release, values, resolution
        self._most_rows = 1 if release.one_row_each else release.row_limit
        self.totals: list[Total] = []
        self._measures: list[Measure] = []
        self._shared: dict[Total, tuple[Noisy, Noisy | None]] = {}  # A sum comes with its count.
        # Averages first, so that sums and counts can use their parts.
        ordered = sorted(release.aggregates, key=lambda each: each.function != "avg")
        figures = {each: self._figure(each) for each in ordered if not release.mode}
        if release.mode:
            self._measure(Commonest((self._part(self._count(None, "the values of mode()")),)))
        diversity = [
            f"It also needs {each.diversity} values of a sensitive column." for each in release.secrets
        ]
        self.spec = ReleaseSpec(
            min_group_size if release.keys else None,
            1 if release.one_group_each else MAX_GROUPS_PER_PERSON,
            resolution,
            tuple(map(self._describe, self.totals)),
            tuple(self._measures),
            tuple(figures[each] for each in release.aggregates if not release.mode),
            (*diversity, *release.remarks),
        )

    def _is_proven(self, total: Total) -> bool:
        """Whether keys prove that nobody's norm is above 1."""
        if total.function == "people":
            return self._release.one_group_each
        return total.function != "sum" and self._release.one_row_each

    def _is_learned(self, total: Total) -> bool:
        return total.bound is None and not self._is_proven(total)

    def _describe(self, total: Total) -> Part:
        grid = total.grid(self._release.one_row_each) if self._is_learned(total) else None
        return Part(total.label, grid, total.bound or 1, total.mechanism)

    def _figure(self, aggregate: Aggregate) -> Figure:
        match aggregate.function.partition(" ")[0]:
            case "count" | "people":
                return self._counting(aggregate)
            case "distinct":
                total = self._count(
                    aggregate.arguments[0], aggregate.label, "distinct", self._bound(aggregate, 0)
                )
                total = replace(total, mechanism=self._resolution.mechanism)
                return Count(Noisy(self._measure(DistinctValues((self._part(total),)))))
            case "sum" | "avg":
                return self._summing(aggregate)
            case "first" | "min" | "max":
                return self._first(aggregate)
            case "percentile_cont" | "percentile_disc":
                return self._quantile(aggregate)
            case "vector":
                return self._vector(aggregate)
        return self._moment(aggregate)

    def _count(
        self, value: Expr | None, label: str, function: str = "count", bound: float | None = None
    ) -> Total:
        if function in ("count", "people") and self._never_null(value):
            value = None
        if self._release.one_row_each:
            return Total("count" if function == "people" else function, value, label)
        return Total(
            function, value, label, bound=bound or (None if function == "people" else self._release.row_limit)
        )

    def _counting(self, aggregate: Aggregate) -> Figure:
        total = self._count(
            aggregate.arguments[0], aggregate.label, aggregate.function, self._bound(aggregate, 0)
        )
        if (
            self._release.keys
            and not self._release.secrets
            and self._resolution.mechanism is Mechanism.GAUSSIAN
            and total.value is None
            and self._is_proven(total)
        ):
            return People()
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

    def _summing(self, aggregate: Aggregate) -> Figure:
        (argument,), inner = aggregate.arguments, aggregate.label.removeprefix(aggregate.function)
        value, size = summable(argument, self._values)
        ends, bound = declared_range(argument), self._bound(aggregate, 0)
        count, centre = self._count(value, f"count{inner}", bound=self._bound(aggregate, 1)), 0.0
        summed = any(
            each.function == "sum" and each.arguments == (argument,) for each in self._release.aggregates
        )
        if ends and not bound and self._most_rows and not summed:
            # From the middle of its range, a value is at most half of that away.
            centre, inner = sum(ends) / 2, f"{inner} about its middle"
            value = written("centred", f"{{0}} - {literal(repr(centre))}::numeric", (value,), NUMERIC)
        if ends and not bound and self._most_rows:
            bound = max(abs(end - centre) for end in ends) * self._most_rows or None
        total = Total("sum", value, f"sum{inner}", size, bound)
        if aggregate.function == "avg":
            return Mean(*self._with_count(total, count), centre)
        if total not in self._shared and self._resolution.fine:
            self._with_count(total, count)
        noisy, values = self._shared.get(total) or (self._totals(total)[0], None)
        return Sum(
            noisy, values, precision(argument, self._values).scale, _LARGEST.get(aggregate.type.kind, 1e300)
        )

    def _with_count(self, total: Total, count: Total) -> tuple[Noisy, Noisy]:
        # With one row each there is nothing to weigh: the value is clamped, and the count stays true.
        apart = self._release.one_row_each
        noisy, values = [*self._totals(total), *self._totals(count)] if apart else self._totals(total, count)
        self._shared[total] = noisy, values
        if apart or not total.bound:  # A stated bound could shrink the count by any amount.
            self._shared[count] = values, None
        return noisy, values

    def _first(self, aggregate: Aggregate) -> Figure:
        constants = [
            each for each in aggregate.parameters if isinstance(each, Constant) and self._values[each]
        ]
        if aggregate.function != "first":
            constants.sort(key=self._number, reverse=aggregate.function == "max")
        candidates = []
        for each in constants:
            has_it = written("has it", "NULLIF({0} = {1}, false)", (*aggregate.arguments, each), BOOL)
            label = f"those with {(self._values[each] or b'').decode()} in {aggregate.label}"
            # Who has it matters, not in how many rows or groups, so no bound is worth learning.
            total = replace(self._count(has_it, label, "people"), bound=self._presence_bound())
            candidates.append((self._values[each], self._totals(total, in_l2=True)[0]))
        return First(tuple(candidates))

    def _presence_bound(self) -> float | None:
        return None if self._release.one_group_each else float(self._resolution.spread)

    def _quantile(self, aggregate: Aggregate) -> Figure:
        (value,) = aggregate.arguments
        siblings = [
            each
            for each in self._release.aggregates
            if each.function.startswith("percentile")
            and (each.arguments, each.bounds) == (aggregate.arguments, aggregate.bounds)
        ]
        searches = tuple(dict.fromkeys(map(self._search, siblings)))
        total = self._count(
            bucket(value), f"the values in {aggregate.label}", "buckets", self._bound(aggregate, 0)
        )
        measure = self._measure(Quantiles((self._part(total),), searches, value.type.kind not in MOMENTS))
        search = self._search(aggregate)
        return Quantile(
            Noisy(measure, searches.index(search)),
            None if search.interpolate else precision(value, self._values).scale,
        )

    def _search(self, aggregate: Aggregate) -> Search:
        fraction = self._number(aggregate.parameters[0])
        if not 0 <= fraction <= 1:
            raise ClientError(f"percentile value {fraction:g} is not between 0 and 1", sqlstate="22003")
        return Search(fraction, "cont" in aggregate.function, "descending" in aggregate.function)

    def _vector(self, aggregate: Aggregate) -> Figure:
        bound = self._bound(aggregate, 0)
        entries = (summable(each, self._values) for each in aggregate.arguments)
        totals = [
            Total("sum", value, aggregate.label, size, bound, position=at)
            for at, (value, size) in enumerate(entries)
        ]
        return Sum(self._totals(*totals, in_l2=True, as_vector=True)[aggregate.position], None, None, 1e300)

    def _moment(self, aggregate: Aggregate) -> Figure:
        siblings = [each for each in self._release.aggregates if each.parameters == aggregate.parameters]
        needed = sorted(
            {name for each in siblings for name in _MOMENTS_NEEDED.get(each.function, ("x", "xx"))}
        )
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
        inner = aggregate.label[aggregate.label.index("(") :]
        totals = [self._count(centred["x"], f"count{inner}")]
        for name in needed:
            factors = tuple(centred[letter] for letter in name)
            value = written("product", " * ".join(["{0}", "{1}"][: len(name)]), factors, NUMERIC)
            label = f"the {'deviations' if len(name) == 1 else 'products'} {name} of {inner}"
            size = Precision((MAX_MEASURE_DIGITS + 1) * len(name))
            totals.append(Total("sum", value, label, size, degree=len(name)))
        return Moment(aggregate.function, dict(zip(["n", *needed], self._totals(*totals), strict=True)))

    def _number(self, constant: Expr) -> float:
        assert isinstance(constant, Constant)
        return float(Decimal((self._values[constant] or b"NaN").decode()))

    def _bound(self, aggregate: Aggregate, at: int) -> float | None:
        if at >= len(aggregate.bounds):
            return None
        if not 1e-20 <= (bound := self._number(aggregate.bounds[at])) <= 1e30:
            raise ClientError(
                f"{bound:g} is no bound on one person's contribution",
                hint="Give a number from 1e-20 to 1e30.",
                sqlstate="22023",
            )
        return bound

    def _never_null(self, value: Expr | None) -> bool:
        if isinstance(value, Constant):
            return self._values[value] is not None
        return value is None or (isinstance(value, ColumnValue) and not value.nullable)

    def _totals(self, *totals: Total, in_l2: bool = False, as_vector: bool = False) -> Sequence[Noisy]:
        """`in_l2`: their bound is meant in the L2 norm, so Laplace noise does not fit."""
        mechanism = Mechanism.GAUSSIAN if in_l2 else self._resolution.mechanism
        totals = tuple(replace(total, mechanism=mechanism) for total in totals)
        stated = tuple(total for total in totals if total.bound)
        parts = tuple(self._part(replace(total, scaled_with=stated)) for total in totals)
        clamped = self._release.one_group_each and len(totals) == 1 and self._is_learned(totals[0])
        measure = self._measure(Totals(parts, as_vector, clamped))
        return [Noisy(measure, position) for position in range(len(parts))]

    def _part(self, total: Total) -> int:
        self.totals += [total] * (total not in self.totals)
        if len(self.totals) > MAX_PARTS:
            raise TooLarge(f"a query may need {MAX_PARTS} counts and sums", hint="Split it up.")
        return self.totals.index(total)

    def _measure(self, measure: Measure) -> int:
        self._measures += [measure] * (measure not in self._measures)
        return self._measures.index(measure)
