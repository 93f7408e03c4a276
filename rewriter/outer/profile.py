"""Write `pgveil.profile(table)` out as the ordinary queries that it stands for.

So it needs no mechanism of its own, and what its releases find serves later statements as any other's does.
"""

from collections.abc import Iterator, Sequence

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import ClientError, Forbidden, TooLarge, Unsupported
from pgveil.model.policy import Column, Table
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.outer.cutter import Cutter
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.syntax.profiles import ProfileCall, profile_calls
from pgveil.rewriter.syntax.tree import parse_one
from pgveil.rewriter.types import INTEGERS, MOMENTS, NUMBERS, STRINGS, column_type

MAX_COLUMNS = 40

_COMMON_VALUES = 10
_WITH_RANGE = (*NUMBERS, *MOMENTS, "interval")
_WITH_COMMON_VALUES = (*INTEGERS, *STRINGS, "citext", "bool", "enum")


def write_out_profiles(query: pb.Node, context: Context) -> list[Table]:
    """Changes the query in place. Returns the tables that it profiles."""
    tables = []
    for call in list(profile_calls(query)):
        if table := context.table(call.table):
            parts = [
                _rows(table),
                *(sql for each in _chosen(call, table) for sql in _facts(each, table, context)),
            ]
            alias = call.item.range_function.alias
            subquery = pb.RangeSubselect(
                subquery=parse_one(" UNION ALL ".join(f"({sql})" for sql in parts)),
                alias=alias if alias.aliasname else pb.Alias(aliasname="profile"),
            )
            call.item.CopyFrom(pb.Node(range_subselect=subquery))
            tables.append(table)
    return tables


def count_of(table: Table) -> str:
    return f"SELECT count(*) AS rows FROM {identifier(*table.name)}"


def _chosen(call: ProfileCall, table: Table) -> Sequence[Column]:
    by_name = {column.name: column for column in table.columns}
    for name in call.columns:
        if name not in by_name:
            raise ClientError(
                f'column "{name}" does not exist', hint=f"\\d {table.name.name} lists them.", sqlstate="42703"
            )
    columns = [by_name[name] for name in dict.fromkeys(call.columns)] or table.columns
    if len(columns) > MAX_COLUMNS:
        raise TooLarge(
            f"a profile has at most {MAX_COLUMNS} columns",
            hint="Name some, as in pgveil.profile('visits', 'cost', 'ward').",
        )
    return columns


def _rows(table: Table) -> str:
    outputs = "NULL::text AS column_name, 'rows'::text AS fact, rows::text AS value, NULL::numeric AS share"
    return f"SELECT {outputs} FROM ({count_of(table)}) counted"


def _facts(column: Column, table: Table, context: Context) -> Iterator[str]:
    """A release for the column's NULLs and range, and one for its common values."""
    name, kind = identifier(column.name), column_type(column).kind
    is_described = not _identifies(column, table, context)
    aggregates = {} if column.not_null else {"null": f"count(*) FILTER (WHERE {name} IS NULL)"}
    is_quantity = is_described and all(column.name not in link.columns for link in table.foreign_keys)
    if is_quantity and kind in _WITH_RANGE:
        aggregates |= {"low": f"min({name})", "high": f"max({name})"}
    if is_quantity and kind in NUMBERS:
        aggregates["avg"] = f"avg({name})"
    if column.not_null:
        yield f"SELECT {literal(column.name)}, 'null', NULL, 0"
    if aggregates and _is_answered(sql := _summary(column, aggregates, table), context):
        yield sql
    if is_described and kind in _WITH_COMMON_VALUES and _is_answered(sql := _common(column, table), context):
        yield sql


def _identifies(column: Column, table: Table, context: Context) -> bool:
    """Whether it is a key of single rows or people, which has no common values, nor a useful range."""
    links = (link for link in table.foreign_keys if context.catalog.tables[link.table].ownership)
    keys = (table.primary_key, *table.unique_keys, *(link.columns for link in links))
    ownership = table.ownership
    is_person = bool(ownership and not ownership.path and ownership.person == column.name)
    return is_person or (column.name,) in keys


def _summary(column: Column, aggregates: dict[str, str], table: Table) -> str:
    aliases = {fact: identifier(f"{fact} of {column.name}") for fact in aggregates}
    outputs = ", ".join(f"{sql} AS {aliases[fact]}" for fact, sql in aggregates.items())
    shown = {
        "null": "NULL::text, round({}::numeric / NULLIF(counted.rows, 0), 3)",
        "avg": "{}::float4::text, NULL::numeric",  # Further digits would be noise.
    }
    rows = ", ".join(
        f"('{fact}', {shown.get(fact, '{}::text, NULL::numeric').format(alias)})"
        for fact, alias in aliases.items()
    )
    return (
        f"SELECT {literal(column.name)}, fact, value, share "
        f"FROM (SELECT {outputs} FROM {identifier(*table.name)}) summary, ({count_of(table)}) counted, "
        f"LATERAL (VALUES {rows}) facts (fact, value, share)"
    )


def _common(column: Column, table: Table) -> str:
    count = identifier(f"count by {column.name}")
    groups = f"SELECT {identifier(column.name)} AS value, count(*) AS {count} FROM {identifier(*table.name)}"
    share = f"round({count}::numeric / NULLIF(({count_of(table)}), 0), 3)"
    return (
        f"SELECT {literal(column.name)}, 'common', value::text, {share} FROM ({groups} GROUP BY 1) groups "
        f"WHERE groups.value IS NOT NULL ORDER BY {count} DESC, groups.value LIMIT {_COMMON_VALUES}"
    )


def _is_answered(sql: str, context: Context) -> bool:
    """A view's column, for one, may turn out to be the person."""
    try:
        Cutter(context).cut(parse_one(sql).select_stmt, {})
    except (Forbidden, Unsupported):
        return False
    return True
