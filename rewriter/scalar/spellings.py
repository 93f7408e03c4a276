"""Equal values that can be told apart, such as 1.0 and 1.00, 0 and -0, or '1 day' and '24 hours'."""

from pgveil.rewriter.plan import Constant, Expr, Values, written
from pgveil.rewriter.scalar.guards import CHARACTER_BYTES, printable
from pgveil.rewriter.scalar.precision import precision
from pgveil.rewriter.types import INTEGERS, MOMENTS, TEXT

ONE_SPELLING = frozenset({*INTEGERS, *MOMENTS, "time", "text", "varchar", "uuid", "bool", "enum"})

COMPARED_CHARACTERS = 1000


def has_one_spelling(value: Expr, values: Values) -> bool:
    """Whether no query can tell two equal values of it apart."""
    kind = value.type.kind
    if kind in ONE_SPELLING or kind == "opaque" or isinstance(value, Constant):
        return True
    if kind == "numeric":
        return precision(value, values).scale is not None
    return kind == "bpchar" and bool(value.type.modifiers)


def observable(value: Expr) -> Expr:
    """All that a query can learn of a value: of an opaque one, only whether it is NULL."""
    if value.type.kind != "opaque":
        return value
    return written("presence", "CASE WHEN num_nonnulls({0}) = 1 THEN '' END", (value,), TEXT, longest=0)


def as_text(value: Expr) -> Expr:
    """Equal where the values are, and ordered whatever their type."""
    kind = value.type.kind
    printed = "trim_scale({0})" if kind == "numeric" else "{0}"
    can_print = printable("{0} #> ARRAY[]::text[]") if kind == "jsonb" else "num_nonnulls({0}) = 1"
    sql = f'CASE WHEN {can_print} THEN left(concat({printed}), {COMPARED_CHARACTERS}) END COLLATE "C"'
    return written("as text", sql, (value,), TEXT, longest=CHARACTER_BYTES * COMPARED_CHARACTERS)
