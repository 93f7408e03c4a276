"""The range that a plan proves for a number. Every approximation widens it."""

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import product
from operator import add, mul, sub, truediv
from typing import NamedTuple

from pgveil.rewriter.domains.facts import LARGEST_EXPRESSION, RESPELT, Limit
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Constant, ExactAggregate, Expr, Subquery, Values
from pgveil.rewriter.trees import is_call
from pgveil.rewriter.types import FLOATS, INTEGERS, MOMENTS, NUMBERS, coerces

End = Fraction | float  # A float only if it is infinite.


class Range(NamedTuple):
    """Of the values other than NULL and NaN. There are none if `low` is above `high`."""

    low: End = -math.inf
    high: End = math.inf

    @property
    def is_finite(self) -> bool:
        return isinstance(self.low, Fraction) and isinstance(self.high, Fraction)


def _between(low: int, high: float) -> Range:
    return Range(Fraction(low), Fraction(high) if math.isfinite(high) else high)


ROUNDINGS = ("floor", "ceil", "ceiling", "round", "trunc")
# Of a moment or a time of day, which can be 24:00.
WHOLE_FIELDS = {
    b"quarter": _between(1, 4),
    b"month": _between(1, 12),
    b"week": _between(1, 53),
    b"day": _between(1, 31),
    b"doy": _between(1, 366),
    b"dow": _between(0, 6),
    b"isodow": _between(1, 7),
    b"hour": _between(0, 23),
    b"minute": _between(0, 59),
}

_ANY, _NONE = Range(), Range(math.inf, -math.inf)
_HUGE = 10**100  # An end beyond this counts as infinite, and one below its inverse is rounded outward.
_ARITHMETIC = {"+": add, "-": sub, "*": mul, "/": truediv}
_UNCHANGED = (Form.SAME, Form.FILTER, Form.NULLIF, Form.EXACT, RESPELT, "inexact")
_PICKING = ("min", "max", "first_value", "last_value", "nth_value", "percentile_disc")
_AGGREGATES = {
    **dict.fromkeys(("count", "variance", "var_samp", "var_pop"), _between(0, math.inf)),
    **dict.fromkeys(("stddev", "stddev_samp", "stddev_pop"), _between(0, math.inf)),
    **dict.fromkeys(("row_number", "rank", "dense_rank"), _between(1, math.inf)),
    **dict.fromkeys(("percent_rank", "cume_dist"), _between(0, 1)),
}
_NOT_NEGATIVE = ("sqrt", "exp", "length", "char_length", "character_length", "octet_length", "strpos")


def value_range(expr: Expr, values: Values) -> tuple[float, float] | None:
    """The range of what a sum or an average adds up, so without NULL and NaN. None if neither end is known.

    A declared range counts only for the column itself: nothing clamps it inside an expression.
    """
    if expr.type.kind not in NUMBERS or expr.size > LARGEST_EXPRESSION:
        return None
    column = expr
    while is_call(column, Form.FILTER, Form.CAST) and coerces(
        column.arguments[0].type.kind, column.type.kind
    ):
        column = column.arguments[0]
    if isinstance(column, ColumnValue) and column.range:
        return float(column.range[0]), float(column.range[1])
    low, high = found = Ranges(values).of(expr)
    return None if found == _ANY or low > high else (_outward(low, -math.inf), _outward(high, math.inf))


def _outward(end: End, way: float) -> float:
    near = float(end)
    return near if near == end or (near < end) == (way < 0) else math.nextafter(near, way)


def aggregate_name(aggregate: ExactAggregate) -> str:
    return aggregate.sql.removeprefix("pg_catalog.").partition("(")[0]


def picked_values(aggregate: ExactAggregate) -> tuple[Expr, ...]:
    """The arguments of which it gives one row's value, or NULL. Empty if it computes something else."""
    name = aggregate_name(aggregate)
    if name in ("lag", "lead"):
        return aggregate.arguments[::2]
    if name == "percentile_disc":
        return aggregate.arguments[1:]
    return aggregate.arguments[:1] if name in _PICKING else ()


def arms(case: Call) -> list[tuple[Expr, Expr | None]]:
    """Each result of a CASE with its condition, the ELSE first."""
    count = len(case.arguments) // 2 + 1
    return list(zip(case.arguments[:count], (None, *case.arguments[count:]), strict=True))


class Ranges:
    """For rows that pass `limits`. With `as_declared`, columns are taken to keep to their declared ranges."""

    def __init__(self, values: Values, limits: Iterable[Limit] = (), *, as_declared: bool = False) -> None:
        self._values, self._as_declared = values, as_declared
        self._limits = [each for each in limits if each.value.type.kind in NUMBERS]

    def of(self, expr: Expr) -> Range:
        if expr.type.kind not in NUMBERS:
            return _ANY
        low, high = self._computed(expr)
        if expr.type.kind in FLOATS:
            low, high = _past_float_error(low, -1), _past_float_error(high, 1)
        for limit in self._limits:
            if limit.value == expr and (stated := self.of(limit.constant)) != _NONE:
                if (
                    expr.type.kind in INTEGERS
                    and limit.constant.type.kind in INTEGERS
                    and "=" not in limit.operator
                ):
                    stated = Range(stated.low + 1, stated.high - 1)
                low = low if "<" in limit.operator else max(low, stated.low)
                high = high if ">" in limit.operator else min(high, stated.high)
        if expr.type.kind in INTEGERS:
            low, high = _rounded(low, "ceil"), _rounded(high, "floor")
        return _NONE if low > high else Range(_modest(low, -1), _modest(high, 1))

    def may_be_nan(self, expr: Expr) -> bool:
        """Requires: its range is finite. NaN sorts above every number, so an upper limit excludes it."""
        if expr.type.kind not in ("numeric", *FLOATS):
            return False
        if isinstance(expr, Constant):
            return self._values[expr] == b"NaN"
        for limit in self._limits:
            if limit.value == expr and ">" not in limit.operator and self.of(limit.constant).is_finite:
                return False
        if isinstance(expr, Call) and expr.function.name not in ("%", "mod", *_ARITHMETIC):
            return any(map(self.may_be_nan, expr.arguments))
        if isinstance(expr, Call):  # These make NaN of an infinity, too.
            return any(self.may_be_nan(each) or not self._is_finite(each) for each in expr.arguments)
        return True

    def _is_finite(self, expr: Expr) -> bool:
        return expr.type.kind in INTEGERS or self.of(expr).is_finite

    def _computed(self, expr: Expr) -> Range:
        match expr:
            case Constant():
                return _constant(self._values[expr])
            case ColumnValue(range=(low, high)) if self._as_declared:
                return Range(Fraction(low), Fraction(high))
            case ColumnValue(definition=definition) if definition:
                return self._of_other_rows(definition)
            case Subquery(select):
                return self._of_other_rows(select.columns[0])
            case ExactAggregate():
                return self._aggregate(expr)
            case Call():
                return self._call(expr)
        return _ANY

    def _of_other_rows(self, expr: Expr) -> Range:
        return Ranges(self._values, as_declared=self._as_declared).of(expr)

    def _aggregate(self, aggregate: ExactAggregate) -> Range:
        name = aggregate_name(aggregate)
        if picked := picked_values(aggregate):
            return _hull(map(self._of_other_rows, picked))
        if name in _AGGREGATES:
            return _AGGREGATES[name]
        if name not in ("avg", "percentile_cont", "sum", "ntile"):
            return _ANY
        low, high = self._of_other_rows(aggregate.arguments[-1])
        if name == "ntile":
            return Range(Fraction(1), high)
        if name == "sum":
            return Range(low if low >= 0 else -math.inf, high if high <= 0 else math.inf)
        return Range(_past_rounding(low, -1), _past_rounding(high, 1))

    def _call(self, call: Call) -> Range:
        name, arguments = call.function.name, call.arguments
        if name is Form.NULL:
            return _NONE
        if name in _UNCHANGED or (name == "+" and len(arguments) == 1):
            return self.of(arguments[0])
        if name is Form.CASE:
            return _hull(self.of(result) for result, _ in arms(call))
        if name is Form.COALESCE:
            return _hull(map(self.of, arguments))
        if name is Form.LEAST or name is Form.GREATEST:
            return self._extreme(call)
        if name in ("extract", "date_part"):
            return self._field(call)
        if name == "width_bucket":
            return self._bucket(arguments[-1])
        if name is Form.CAST and arguments[0].type.kind == "bool":
            return _between(0, 1)
        if name in _NOT_NEGATIVE:
            return _between(0, math.inf)
        if not arguments or any(each.type.kind not in NUMBERS for each in arguments):
            return _ANY
        operands = [self.of(each) for each in arguments]
        if name == "sign":  # Of a float's NaN it is 0.
            return _between(-1 if operands[0].low < 0 else 0, 1 if operands[0].high > 0 else 0)
        return _ANY if _NONE in operands else _of_numbers(call, operands)

    def _extreme(self, call: Call) -> Range:
        """These skip NULL, so only a constant is sure to hold the result back."""
        low, high = _hull(map(self.of, call.arguments))
        constants = [self.of(each) for each in call.arguments if isinstance(each, Constant)]
        for constant in (each for each in constants if each.is_finite):
            if call.function.name is Form.LEAST:
                high = min(high, constant.high)
            else:
                low = max(low, constant.low)
        return Range(low, high)

    def _field(self, call: Call) -> Range:
        name, kind = field_name(call, self._values), call.arguments[1].type.kind
        if kind == "time" and name == b"hour":
            return _between(0, 24)
        return WHOLE_FIELDS.get(name, _ANY) if kind in (*MOMENTS, "time") else _ANY

    def _bucket(self, last: Expr) -> Range:
        assert isinstance(last, Constant)
        if last.type.is_array:
            return _between(0, array_length(self._values[last]))
        return Range(Fraction(0), max(Fraction(0), self.of(last).high + 1))


def field_name(call: Call, values: Values) -> bytes:
    """Of an extract, date_part or date_trunc."""
    assert isinstance(call.arguments[0], Constant)
    return (values[call.arguments[0]] or b"").lower().removesuffix(b"s")


def array_length(array: bytes | None) -> int:
    """At most: an element can have commas of its own."""
    return (array or b"").count(b",") + 1


def _constant(text: bytes | None) -> Range:
    if text is None or (number := Decimal(text.decode())).is_nan():
        return _NONE
    if not number.is_finite() or (number and abs(number.adjusted()) > 100):
        return _ANY
    return Range(Fraction(number), Fraction(number))


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return Range(min(lows), max(highs))


def _of_numbers(call: Call, operands: Sequence[Range]) -> Range:
    name, (low, high) = call.function.name, operands[0]
    if name is Form.CAST and call.type.kind not in INTEGERS:
        is_rounded = call.type.kind == "numeric" and call.arguments[0].type.kind in FLOATS
        return Range(_past_rounding(low, -1), _past_rounding(high, 1)) if is_rounded else operands[0]
    if name in ROUNDINGS and len(operands) == 1 and name != "round":
        return Range(_rounded(low, name), _rounded(high, name))
    if name in (*ROUNDINGS, Form.CAST, "typmod"):
        decimals = call.type.modifiers[1] if name == "typmod" else operands[1].low if operands[1:] else 0
        if not -100 <= decimals <= 100:
            return _ANY
        unit = Fraction(10) ** -int(decimals)
        return Range(_rounded(low / unit, "floor") * unit, _rounded(high / unit, "ceil") * unit)
    if name == "abs":
        return Range(max(Fraction(0), low, -high), max(high, -low))
    if name == "-" and len(operands) == 1:
        return Range(-high, -low)
    if name in ("%", "mod"):
        most = max(operands[1].high, -operands[1].low) - (1 if call.type.kind in INTEGERS else 0)
        return Range(min(Fraction(0), max(low, -most)), max(Fraction(0), min(high, most)))
    return _arithmetic(call, *operands) if name in _ARITHMETIC else _ANY


def _arithmetic(call: Call, left: Range, right: Range) -> Range:
    name = call.function.name
    if name == "/" and not (right.is_finite and (right.low > 0 or right.high < 0)):
        return _between(0, math.inf) if left.low >= 0 and right.low >= 0 else _ANY
    # Zero times an open end is zero. Opposite infinities give NaN, but the other corners then span all.
    corners = [
        Fraction(0) if name == "*" and 0 in pair else _ARITHMETIC[name](*pair)
        for pair in product(left, right)
    ]
    corners = [each for each in corners if not (isinstance(each, float) and math.isnan(each))]
    low, high = min(corners), max(corners)
    if name != "/":
        return Range(low, high)
    if call.type.kind in INTEGERS:
        return Range(_rounded(low, "trunc"), _rounded(high, "trunc"))
    return Range(_past_rounding(low, -1), _past_rounding(high, 1))


def _rounded(end: End, how: str) -> End:
    if isinstance(end, float):
        return end
    is_down = how == "floor" or (how == "trunc" and end > 0)
    return Fraction(math.floor(end) if is_down else math.ceil(end))


def _past_rounding(end: End, sign: int) -> End:
    """A quotient has 16 digits or more, and a float4 that is cast has 6. So no shorter end is passed."""
    if isinstance(end, float) or (Decimal(f"{float(end):.6g}") == end):
        return end
    return end + sign * abs(end) / 10**5


def _past_float_error(end: End, sign: int) -> End:
    """Rounding never passes an end that a float4 holds exactly."""
    if isinstance(end, float) or (
        end.denominator.bit_count() == 1 and max(abs(end.numerator), end.denominator) < 2**24
    ):
        return end
    return end + sign * (abs(end) / 10**6 + Fraction(1, 10**44))


def _modest(end: End, sign: int) -> End:
    """Keeps the fractions short, however many steps there are."""
    if isinstance(end, float):
        return end
    if abs(end) > _HUGE:
        return sign * math.inf if (end > 0) == (sign > 0) else Fraction(-sign * _HUGE)
    return _rounded(end * _HUGE, "ceil" if sign > 0 else "floor") / _HUGE if end.denominator > _HUGE else end
