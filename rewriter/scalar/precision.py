"""What types prove about an exact number's size. It drops needless guards and shortens grids."""

from decimal import Decimal
from typing import NamedTuple

from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Values

_INTEGER_DIGITS = {"int2": 5, "int4": 10, "int8": 19}
_MOST_DECIMALS = 100


class Precision(NamedTuple):
    digits: int | None = None  # Every value is NaN, or below 10 to this power.
    scale: int | None = None  # Every finite value is printed with exactly this many decimals.


def precision(expr: Expr, values: Values) -> Precision:
    if expr.type.kind in _INTEGER_DIGITS:
        return Precision(_INTEGER_DIGITS[expr.type.kind], 0)
    if expr.type.kind != "numeric":
        return Precision()
    if expr.type.modifiers:
        digits, scale = expr.type.modifiers
        return Precision(digits - scale, max(0, scale))
    if isinstance(expr, Constant):
        number = Decimal((values[expr] or b"0").decode())
        exponent = number.as_tuple().exponent
        return (
            Precision(max(0, number.adjusted() + 1), -exponent) if isinstance(exponent, int) else Precision()
        )
    if isinstance(expr, ColumnValue) and expr.definition:
        return precision(expr.definition, values)
    return _of_call(expr, values) if isinstance(expr, Call) else Precision()


def _of_call(call: Call, values: Values) -> Precision:
    name, operands = call.function.name, [precision(argument, values) for argument in call.arguments]
    if name in (Form.CAST, Form.NULLIF, Form.EXACT, "abs") or (name in ("+", "-") and len(operands) == 1):
        return operands[0]
    if name in ("round", "trunc", "floor", "ceil", "ceiling"):
        last = call.arguments[-1]
        decimals = max(0, int(values[last] or 0)) if isinstance(last, Constant) else 0
        digits = None if operands[0].digits is None else max(0, operands[0].digits) + 1
        return Precision(digits, decimals if decimals <= _MOST_DECIMALS else None)
    if name in ("+", "-", "*"):
        (a, b), (c, d) = zip(*operands, strict=True)
        digits = None if a is None or b is None else max(0, a + b) if name == "*" else max(a, b) + 1
        scale = None if c is None or d is None else c + d if name == "*" else max(c, d)
        return Precision(digits, scale if scale is not None and scale <= _MOST_DECIMALS else None)
    return Precision()
