"""The columns of a release about which the steward could have declared more."""

from collections.abc import Mapping
from typing import NamedTuple

from pgveil.model.policy import Name, Table
from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import Lineage
from pgveil.rewriter.plan import AggregateKind, ColumnValue, Expr, Release, Scan
from pgveil.rewriter.trees import is_call
from pgveil.rewriter.types import STRINGS


class StoredColumn(NamedTuple):
    table: Name
    name: str


def without_range(release: Release) -> dict[int, StoredColumn]:
    """By aggregate, what it adds up. A range bounds a person only if their number of rows is bounded too."""
    if not (release.one_row_each or release.row_limit):
        return {}
    lineage, found = Lineage(release), {}
    for at, aggregate in enumerate(release.aggregates):
        if aggregate.kind not in (AggregateKind.SUM, AggregateKind.AVG) or aggregate.bounds:
            continue
        if (stored := _stored(aggregate.arguments[0], lineage)) and not stored[1].range:
            found[at] = stored[0]
    return found


def with_unknown_values(release: Release, tables: Mapping[Name, Table]) -> list[StoredColumn]:
    """The keys that are plain text, so that only the rows can tell their values."""
    lineage, found = Lineage(release), []
    for column, value in filter(None, (_stored(key, lineage) for key in release.keys or ())):
        table = tables[column.table]
        is_linked = any(column.name in link.columns for link in table.foreign_keys)
        if table.ownership and value.type.kind in STRINGS and not is_linked:
            found.append(column)
    return found


def _stored(value: Expr, lineage: Lineage) -> tuple[StoredColumn, ColumnValue] | None:
    """The table's column that a value is, as it is."""
    while is_call(value, Form.FILTER):
        value = value.arguments[0]
    if not isinstance(value, ColumnValue):
        return None
    if isinstance(item := lineage.item(value), Scan):
        return StoredColumn(item.table, value.name), value
    definitions = lineage.definitions(value)
    return _stored(definitions[0], lineage) if len(definitions) == 1 else None
