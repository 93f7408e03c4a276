"""What a contribution adds up for each person, and the numbers that may go into it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import ceil, floor, log2

from pgveil.model.release import ZERO_BIN, Mechanism
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import ColumnValue, Expr, Values, written
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.scalar.guards import strictly_between
from pgveil.rewriter.scalar.precision import Precision, precision
from pgveil.rewriter.trees import is_call
from pgveil.rewriter.types import FLOATS, INTEGERS, NUMERIC, coerces

# A summed value of 10 to this power, or more, counts as NULL.
MAX_MEASURE_DIGITS = 30

_MOST_ROWS = 2**30  # That the grids leave room for. Someone with more is clipped like anyone else.


class TotalKind(Enum):
    COUNT = auto()
    SUM = auto()
    PRESENCE = auto()  # 1 wherever the count is not 0.
    DISTINCT = auto()  # It counts different values, and keeps them.
    VALUES = auto()  # It counts values, and keeps them.
    LEAST = auto()  # These two are 1 wherever there is a value, and keep one.
    GREATEST = auto()


@dataclass(frozen=True, slots=True)
class PersonTotal:
    """A total over one person's rows in one group. Over all their groups, it is their contribution."""

    kind: TotalKind
    value: Expr | None
    label: str = field(compare=False)
    size: Precision = field(default=Precision(1, 0), compare=False)  # Of what one row adds.
    bound: float | None = None  # Stated by the analyst, or implied by what the steward declared.
    scaled_with: tuple[
        "PersonTotal", ...
    ] = ()  # Those in its measure that have a bound, which it shrinks with.
    position: int | None = None  # In a vector.
    degree: int = 1  # Products of two values spread twice as far, so their bins are counted in pairs.
    mechanism: Mechanism = Mechanism.GAUSSIAN  # Laplace noise needs the L1 norm.

    @property
    def keeps_values(self) -> bool:
        return self.keeps_array or self.kind in (TotalKind.LEAST, TotalKind.GREATEST)

    @property
    def keeps_array(self) -> bool:
        return self.kind in (TotalKind.DISTINCT, TotalKind.VALUES)

    def grid(self, one_row: bool) -> range:
        digits, scale = self.size
        lowest = ZERO_BIN if scale is None else floor(-2 * scale * log2(10))
        largest = 10.0 ** (MAX_MEASURE_DIGITS if digits is None else max(0, digits)) * (
            1 if one_row else _MOST_ROWS
        )
        return range(max(ZERO_BIN + 1, lowest), ceil(2 * log2(largest)) + self.degree, self.degree)


def declared_range(value: Expr) -> tuple[float, float] | None:
    while is_call(value, Form.FILTER, Form.CAST):
        if not coerces(value.arguments[0].type.kind, value.type.kind):
            break
        value = value.arguments[0]
    return (
        (float(value.range[0]), float(value.range[1]))
        if isinstance(value, ColumnValue) and value.range
        else None
    )


def summable(value: Expr, values: Values) -> tuple[Expr, Precision]:
    """An exact number, since a float sum depends on the order of rows. NULL if NaN or out of range."""
    digits, scale = precision(value, values)
    small, limit = digits is not None and digits <= MAX_MEASURE_DIGITS, f"1e{MAX_MEASURE_DIGITS}"
    exact = value
    if value.type.kind in FLOATS:
        exact = written(
            Form.EXACT, strictly_between("{0}::float8", f"-{limit}", limit) + "::numeric", (value,), NUMERIC
        )
    elif value.type.kind not in INTEGERS:
        # postgres_fdw sends a CASE to a shard, and NULLIF evaluates its argument only once.
        not_nan = (
            "CASE WHEN {0} <> 'NaN' THEN {0} END" if isinstance(value, ColumnValue) else "NULLIF({0}, 'NaN')"
        )
        sql = not_nan if small else strictly_between("{0}", f"-{limit}", limit)
        exact = written(Form.EXACT, sql, (value,), NUMERIC)
    if ends := declared_range(value):
        low, high = (f"{literal(repr(end))}::numeric" for end in ends)
        clamped = f"CASE WHEN {{0}} IS NOT NULL THEN LEAST(GREATEST({{0}}, {low}), {high}) END"
        return written("clamp", clamped, (exact,), NUMERIC), Precision(MAX_MEASURE_DIGITS)
    return exact, Precision(digits if small else MAX_MEASURE_DIGITS, scale)
