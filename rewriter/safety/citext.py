"""Comparing, sorting or hashing a citext makes a lower-case copy of it, which fails if it is very long."""

from collections.abc import Mapping

from pgveil.model.policy import Name, Table
from pgveil.rewriter.lineage import Lineage
from pgveil.rewriter.plan import ColumnValue, Node, Release, Scan, written
from pgveil.rewriter.scalar.guards import MAX_TEXT_BYTES, short, when
from pgveil.rewriter.trees import rewrite


def limit_citext(release: Release, tables: Mapping[Name, Table]) -> Release:
    """Ensures: a stored citext that is long counts as NULL, unless it is in a key.

    Owners are found by keys, and their indexes hold nothing long.
    """
    lineage = Lineage(release)

    def limit(node: Node) -> Node:
        if not isinstance(node, ColumnValue) or node.type.kind != "citext":
            return node
        if not isinstance(scan := lineage.item(node), Scan) or node.name in _keys(tables[scan.table], tables):
            return node
        return written("limited", when(short("{0}"), "{0}"), (node,), node.type, longest=MAX_TEXT_BYTES)

    return rewrite(release, limit)


def _keys(table: Table, tables: Mapping[Name, Table]) -> set[str]:
    keys = [table.primary_key, *table.unique_keys]
    for other in tables.values():
        first_step = other.ownership.path[:1] if other.ownership else ()
        validated = (link for link in other.foreign_keys if link.validated)
        for link in (*validated, *other.agreeing_links, *first_step):
            keys += [link.columns] if other is table else []
            keys += [link.referenced] if link.table == table.name else []
    if table.ownership and table.ownership.person and not table.ownership.path:
        keys.append((table.ownership.person,))
    return {name for key in keys for name in key}
