"""Knowing a value from one that is equal to it, though perhaps of another type or spelt otherwise."""

from collections.abc import Sequence
from dataclasses import replace

from pgveil.rewriter.domains.facts import RESPELT
from pgveil.rewriter.domains.known import Known, computed, null_of
from pgveil.rewriter.domains.ranges import (
    ROUNDINGS,
    WHOLE_FIELDS,
    field_name,
)
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import uncast
from pgveil.rewriter.plan import (
    Call,
    Constant,
    Expr,
    Values,
)
from pgveil.rewriter.scalar.calls import call, cast
from pgveil.rewriter.scalar.functions import COMPARISONS
from pgveil.rewriter.scalar.spellings import has_one_spelling
from pgveil.rewriter.trees import operands
from pgveil.rewriter.types import FLOATS, INTEGERS, NUMBERS

CHOICES = (Form.COALESCE, Form.LEAST, Form.GREATEST)
# Of equal arguments, however they are spelt, these give the very same result, and those an equal one.
_BLIND = (*COMPARISONS, Form.IN, Form.QUANTIFIED, "IS NULL", "IS NOT NULL", "width_bucket")
_EVEN = (*CHOICES, *ROUNDINGS, Form.CASE, Form.CAST, Form.NULLIF, Form.SAME, RESPELT, "+", "-", "*", "abs")


def as_equal(way: Known, expr: Expr, values: Values) -> Known:
    """From values that are equal to the expression's."""
    kind = expr.type
    is_padded = kind.kind in ("numeric", "bpchar") and bool(kind.modifiers)
    value = cast(way.value, replace(kind, collation=None) if is_padded else kind.bare)
    if kind.kind == "numeric" and not is_padded and is_whole(expr, values):
        return replace(way, value=call("round", value), is_spelt=True)
    # Such a numeric is printed with the decimals that its expression gives it.
    has_scale = not is_plain(expr) and has_one_spelling(expr, values)
    return replace(way, value=value, is_spelt=is_plain(expr), is_complete=way.is_complete and not has_scale)


def is_plain(value: Expr) -> bool:
    """Whether its type alone gives each value one spelling."""
    return value.type.kind not in ("numeric", "bpchar", "interval", "jsonb", *FLOATS) or bool(
        value.type.modifiers
    )


def is_whole(value: Expr, values: Values) -> bool:
    if value.type.kind in INTEGERS or (value.type.kind == "numeric" and value.type.modifiers[1:] == (0,)):
        return True
    if not isinstance(value, Call) or value.type.kind not in NUMBERS:
        return False
    if value.function.name in ("extract", "date_part"):
        return field_name(value, values) in (*WHOLE_FIELDS, b"year", b"isoyear")
    return value.function.name in (*ROUNDINGS, "sign") and len(value.arguments) == 1


def are_alike(one: Expr, other: Expr) -> bool:
    """Whether a cast from one gives the other wherever they are equal."""
    kinds = {one.type.element.kind, other.type.element.kind}
    return len(kinds) == 1 or any(
        kinds <= {*family} for family in ((*INTEGERS, "numeric"), FLOATS, ("text", "varchar"))
    )


def allowed_values(value: Expr, condition: Expr) -> list[Expr]:
    """Constants and arrays with all that the value can be under a condition. Empty if that is left open."""
    if not isinstance(condition, Call) or not condition.arguments:
        return []
    name, first, last = condition.function.name, condition.arguments[0], condition.arguments[-1]
    if name is Form.AND:
        return next(filter(None, (allowed_values(value, each) for each in condition.arguments)), [])
    if name is Form.OR:
        lists = [allowed_values(value, each) for each in operands(Form.OR, condition)]
        return [each for constants in lists for each in constants] if all(lists) else []
    if name == "IS NULL" and first == value:
        return [null_of(value.type.bare)]
    if name in (Form.EQUALS, Form.IN, "IS NOT DISTINCT FROM") and len(condition.arguments) == 2:
        for one, other in ((first, last), (last, first)):
            if isinstance(other, Constant) and value in (one, uncast(one)) and are_alike(value, other):
                return [other]
    return []


def _is_blind(expr: Call) -> bool:
    return expr.function.name in _BLIND or (expr.function.name is Form.CAST and expr.type.kind in INTEGERS)


def keeps_equality(expr: Call, parts: Sequence[Known]) -> bool:
    """Whether the call gives an equal result, however the parts are spelt."""
    is_even = expr.function.name in _EVEN and expr.type.kind in NUMBERS
    return all(part.is_spelt for part in parts) or _is_blind(expr) or is_even


def applied(expr: Call, parts: Sequence[Known]) -> Known:
    found = computed(replace(expr, arguments=tuple(part.value for part in parts)), parts)
    is_spelt = is_plain(expr) or (found.is_spelt and expr.function.name != RESPELT)
    return replace(found, is_spelt=is_spelt, is_complete=found.is_complete and keeps_equality(expr, parts))
