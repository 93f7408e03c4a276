"""How a column's type bears on a copy."""

from psycopg.sql import SQL, Composable

from pgveil.model.policy import Column

_NUMBERS = {("pg_catalog", name) for name in ("int2", "int4", "int8", "numeric", "float4", "float8")}
_DATES = {("pg_catalog", name) for name in ("date", "timestamp", "timestamptz")}


def is_number(column: Column) -> bool:
    return column.type in _NUMBERS


def is_date(column: Column) -> bool:
    return column.type in _DATES


def as_text(column: Column, value: Composable) -> Composable:
    """Quasi-identifiers are told apart by their text, as the copy's readers will tell them apart."""
    if column.type == ("pg_catalog", "numeric") and column.typmod < 0:
        value = SQL("trim_scale({})").format(value)  # Else 1.0 and 1.00 would differ.
    return SQL('{}::text COLLATE "C"').format(value)
