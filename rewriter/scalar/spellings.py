"""Equal values that can be told apart, such as 1.0 and 1.00, 0 and -0, or '1 day' and '24 hours'."""

from pgveil.rewriter.plan import Constant, Expr, Values, written
from pgveil.rewriter.scalar.citext import lowered
from pgveil.rewriter.scalar.guards import (
    CHARACTER_BYTES,
    MAX_STRING_BYTES,
    MAX_TEXT_BYTES,
    MAX_VALUE_BYTES,
    array_bytes,
    printable,
    short,
    small_array,
    when,
)
from pgveil.rewriter.scalar.json_functions import shallow
from pgveil.rewriter.scalar.precision import precision
from pgveil.rewriter.types import INTEGERS, MOMENTS, NETWORKS, TEXT

ONE_SPELLING = frozenset(
    {*INTEGERS, *MOMENTS, "time", "text", "varchar", "uuid", "bool", "enum", *NETWORKS, "money", "bytea"}
)

COMPARED_CHARACTERS = 1000
BY_BYTES = "USING OPERATOR(pg_catalog.*<)"  # Of records. It compares their fields as they are stored.

# A number stored in 16 bytes can print as 131,072.
_CAN_PRINT = {
    "jsonb": printable("{0} #> ARRAY[]::text[]"),
    "array": f"{array_bytes('{0}')} <= {MAX_STRING_BYTES}",
}


def has_one_spelling(value: Expr, values: Values) -> bool:
    """Whether no query can tell two equal values of it apart."""
    kind = value.type.kind
    if value.type.element.kind in ONE_SPELLING or kind in ("opaque", "json") or isinstance(value, Constant):
        return True
    if kind == "numeric":
        return precision(value, values).scale is not None
    return kind == "bpchar" and bool(value.type.modifiers)


def observable(value: Expr) -> Expr:
    """All that a query can learn of a value, in a type that sorts: of an opaque one, whether it is NULL."""
    if value.type.kind == "json":
        sql = f"CASE WHEN {short('{0}::text')} THEN {{0}}::text WHEN {{0}} IS NOT NULL THEN '' END"
        return written("document", sql, (value,), TEXT, longest=MAX_TEXT_BYTES)
    if value.type.kind != "opaque":
        return value
    return written("presence", "CASE WHEN num_nonnulls({0}) = 1 THEN '' END", (value,), TEXT, longest=0)


def from_observable(stand_in: Expr, like: Expr) -> Expr:
    """What can take the place of `like`, given its `observable`."""
    if like.type.kind != "json":
        return stand_in
    sql = when(f"{{0}} <> '' AND {shallow('{0}')}", "{0}::json")
    return written("document", sql, (stand_in,), like.type, longest=MAX_TEXT_BYTES)


def spelt_once(value: Expr) -> Expr:
    """Of citext, bytea, money or an array: text that is the same for equal values, and reads back as one.

    Any other value is left as it is.
    """
    if value.type.kind == "citext":
        sql = when(short("{0}"), lowered("{0}"))
    elif value.type.kind == "bytea":
        sql = when(short("{0}"), "concat({0})")
    elif value.type.kind == "money":  # It has no hash function, which PostgreSQL finds out at the first row.
        sql = when("{0} IS NOT NULL", "concat({0})")
    elif value.type.is_array and value.type.element.kind in ONE_SPELLING:
        sql = when(small_array("{0}"), "concat({0})")
    else:
        return value
    return written("spelt once", sql, (value,), TEXT, longest=MAX_VALUE_BYTES)


def as_text(value: Expr) -> Expr:
    """Equal where the values are, and ordered whatever their type."""
    value = spelt_once(value)
    kind = value.type.kind
    printed = "trim_scale({0})" if kind == "numeric" else "{0}"
    can_print = _CAN_PRINT.get(kind, "num_nonnulls({0}) = 1")
    sql = f'CASE WHEN {can_print} THEN left(concat({printed}), {COMPARED_CHARACTERS}) END COLLATE "C"'
    return written("as text", sql, (value,), TEXT, longest=CHARACTER_BYTES * COMPARED_CHARACTERS)
