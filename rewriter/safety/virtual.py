"""Compute a public table's virtual generated columns first, since the steward's expression can fail."""

from collections.abc import Mapping

from pgveil.model.policy import Name, Table
from pgveil.rewriter.plan import Call, ColumnValue, Node, Release, Scan, Select, UpFront, written
from pgveil.rewriter.trees import columns_in, nodes, output_column, substitute, unused_numbers


def compute_virtual_columns(release: Release, tables: Mapping[Name, Table]) -> Release:
    """Requires: no private table has one that can be read."""
    replacements, numbers = dict[Node, Node](), unused_numbers(release)
    for scan in (node for node in nodes(release) if isinstance(node, Scan)):
        virtual = {column.name for column in tables[scan.table].columns if column.virtual}
        read = [column for column in columns_in(release) if column.scan == scan.number] if virtual else []
        if any(column.name in virtual for column in read):
            number = next(numbers)
            values = tuple(_computed(column) if column.name in virtual else column for column in read)
            replacements[scan] = UpFront(number, Select(scan, values))
            replacements |= {column: output_column(number, at, column) for at, column in enumerate(read)}
    return substitute(release, replacements) if replacements else release


def _computed(column: ColumnValue) -> Call:
    """As a call, so that it does not count as a stored value, which is narrow in a row."""
    return written("virtual", "{0}", (column,), column.type)
