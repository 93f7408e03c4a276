"""Express a release's aggregates through per-person counts and sums."""

from dataclasses import dataclass, field
from math import ceil, floor, log2

from pgveil.model.release import (
    MAX_GROUPS_PER_PERSON,
    ZERO_CELL,
    Count,
    Figure,
    Mean,
    Measure,
    Part,
    People,
    ReleaseSpec,
    Resolution,
    Sum,
)
from pgveil.rewriter.guards import strictly_between
from pgveil.rewriter.plan import Aggregate, Call, ColumnValue, Constant, Expr, Function, Release, Values
from pgveil.rewriter.precision import precision
from pgveil.rewriter.types import BOOL, FLOATS, INTEGERS, NUMERIC, Type

# A summed value of 10 to this power, or more, counts as NULL.
MAX_MEASURE_DIGITS = 30

_MOST_ROWS = 2**30  # That the grids leave room for. Someone with more is clipped like anyone else.
_LARGEST = {"int8": 9e18, "float4": 3e38}


@dataclass(frozen=True, slots=True)
class Total:
    """What a part adds up over one person's rows in one group."""

    function: str  # count or sum; or people, which is 1 wherever count is not 0.
    value: Expr | None
    label: str = field(compare=False)


class Decomposition:
    def __init__(self, release: Release, values: Values, min_group_size: int, resolution: Resolution) -> None:
        self._values, self._resolution = values, resolution
        self._one_row = release.owner.one_row_each
        self._grouped = release.aggregation.keys is not None
        self._one_group = self._one_row or not release.aggregation.keys
        self.totals: list[Total] = []
        self._measures: list[Measure] = []
        aggregates = release.aggregation.aggregates
        self._averaged = {each.argument for each in aggregates if each.function == "avg"}
        figures = tuple(map(self._figure, aggregates))
        self.spec = ReleaseSpec(
            min_group_size if self._grouped else None,
            1 if self._one_group else MAX_GROUPS_PER_PERSON,
            resolution.spread,
            tuple(Part(total.label, self._grid(total)) for total in self.totals),
            tuple(self._measures),
            figures,
        )

    def _figure(self, aggregate: Aggregate) -> Figure:
        argument = aggregate.argument
        if aggregate.function in ("count", "people"):
            if self._never_null(argument):
                argument = None
            elif argument:  # Carry a flag through the sort, not the value.
                argument = _call("present", "NULLIF(num_nonnulls({0}) = 1, false)", argument, BOOL)
            function = "count" if self._one_row else aggregate.function
            if (
                self._grouped
                and self._one_group
                and argument is None
                and (self._one_row or function == "people")
            ):
                return People()
            return Count(self._measure(Total(function, argument, aggregate.label)))
        assert argument is not None
        value, inner = self._summable(argument), aggregate.label.removeprefix(aggregate.function)
        total = Total("sum", value, f"sum{inner}")
        count = Total("count", None if self._never_null(value) else value, f"count{inner}")
        if aggregate.function == "avg":
            return Mean(self._measure(total, count))
        with_count = argument in self._averaged or self._resolution.null_sums
        measure = self._measure(total, count) if with_count else self._measure(total)
        return Sum(measure, precision(argument, self._values).scale, _LARGEST.get(aggregate.type.kind, 1e300))

    def _never_null(self, value: Expr | None) -> bool:
        if isinstance(value, Constant):
            return self._values[value] is not None
        return value is None or (isinstance(value, ColumnValue) and not value.nullable)

    def _summable(self, value: Expr) -> Expr:
        """An exact number, since a float sum depends on the order of rows. NULL if NaN or out of range."""
        if value.type.kind in INTEGERS:
            return value
        digits, limit = precision(value, self._values).digits, f"1e{MAX_MEASURE_DIGITS}"
        if digits is not None and digits <= MAX_MEASURE_DIGITS:
            return _call("NULLIF", "NULLIF({0}, 'NaN')", value)
        if value.type.kind in FLOATS:
            return _call("exact", strictly_between("{0}::float8", f"-{limit}", limit) + "::numeric", value)
        return _call("in range", strictly_between("{0}", f"-{limit}", limit), value)

    def _measure(self, *totals: Total) -> int:
        self.totals += [total for total in totals if total not in self.totals]
        measure = Measure(tuple(map(self.totals.index, totals)))
        if measure not in self._measures:
            self._measures.append(measure)
        return self._measures.index(measure)

    def _grid(self, total: Total) -> range | None:
        if total.function != "sum" or total.value is None:
            at_most_one = self._one_row or (self._one_group and total.function == "people")
            return None if at_most_one else range(ceil(2 * log2(_MOST_ROWS)) + 1)
        digits, scale = precision(total.value, self._values)
        largest = 10.0 ** (MAX_MEASURE_DIGITS if digits is None else max(0, digits))
        lowest = ZERO_CELL if scale is None else floor(-2 * scale * log2(10))
        return range(
            max(ZERO_CELL + 1, lowest), ceil(2 * log2(largest * (1 if self._one_row else _MOST_ROWS))) + 1
        )


def _call(name: str, sql: str, value: Expr, result: Type = NUMERIC) -> Call:
    """Never folded, since the stage has evaluated its constants by now."""
    return Call(Function(name, (value.type.kind,), result.kind, sql, sql), (value,), result, size=1)
