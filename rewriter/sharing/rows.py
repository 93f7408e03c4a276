"""Take a release's rows apart into their tables and their conditions.

A *lookup* is a table that a foreign key leads to. Joining it neither adds nor removes a row, so releases with
and without it read the same rows.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pgveil.model.policy import Name, Table
from pgveil.rewriter.digests import digest
from pgveil.rewriter.fingerprint import flatten, labels
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import uncast
from pgveil.rewriter.plan import ColumnValue, Expr, Filter, Join, JoinKind, Relation, Release, Scan, written
from pgveil.rewriter.scalar.calls import placeholders
from pgveil.rewriter.trees import is_call, nodes, operands
from pgveil.rewriter.types import BOOL


@dataclass(frozen=True, slots=True)
class Parts:
    core: Sequence[Relation]  # All but the lookups.
    row_filters: Sequence[Expr]  # The steward's.
    tests: Sequence[Expr]  # All other conditions, but those that join the lookups.
    labels: Mapping[int, str]  # A lookup is named by the way to it.


def take_apart(release: Release, tables: Mapping[Name, Table]) -> Parts:
    core, conditions = flatten(release.rows)
    scans, names = [each for each in core if isinstance(each, Scan)], labels(release)
    ways: dict[int, tuple[int, tuple[str, ...], Name]] = {}  # By lookup: from which table, by which columns.
    for child, parent, columns, joining in list(_links(scans, conditions, tables)):
        if parent.number not in {*ways, *_chain(child.number, ways)}:
            ways[parent.number] = child.number, columns, parent.table
            core.remove(parent)
            conditions = [each for each in conditions if each not in joining]

    editions = {node.number: tables[node.table].edition for node in nodes(release) if isinstance(node, Scan)}

    def label(number: int) -> str:
        way = (label(ways[number][0]), ways[number][1:]) if number in ways else names[number]
        return digest(way, editions.get(number))

    return Parts(
        core,
        [each for each in conditions if is_call(each, Form.ROW_FILTER)],
        [each for each in conditions if not is_call(each, Form.ROW_FILTER, Form.HAS_OWNER)],
        {number: label(number) for number in names},
    )


def _chain(number: int, ways: Mapping[int, tuple[int, tuple[str, ...], Name]]) -> list[int]:
    """A table, and those that it is looked up from."""
    return [number, *(_chain(ways[number][0], ways) if number in ways else ())]


def _links(
    scans: Sequence[Scan], conditions: Sequence[Expr], tables: Mapping[Name, Table]
) -> Iterator[tuple[Scan, Scan, tuple[str, ...], list[Expr]]]:
    """Where every row of one table finds exactly one of another: by which columns, and which conditions."""
    equal = {}
    for condition in conditions:
        if is_call(condition, Form.EQUALS, Form.LINK):
            sides = [each for each in map(uncast, condition.arguments) if isinstance(each, ColumnValue)]
            equal[frozenset((each.scan, each.name) for each in sides)] = condition
    for child in scans:
        table = tables[child.table]
        never_null = {each.name for each in table.columns if each.not_null}
        to_owner = table.ownership.path[:1] if table.ownership and not table.ownership.details else ()
        for link in table.foreign_keys:
            # A row that does not lead to its owner is left out with or without the join.
            if not (link.validated and (never_null >= {*link.columns} or link in to_owner)):
                continue
            for parent in scans:
                pairs = [
                    frozenset({(child.number, column), (parent.number, referenced)})
                    for column, referenced in zip(link.columns, link.referenced, strict=True)
                ]
                is_whole = parent == Scan(parent.number, link.table) and parent != child
                if is_whole and all(pair in equal for pair in pairs):
                    yield child, parent, (*link.columns, *link.referenced), [equal[pair] for pair in pairs]


def joined(connective: Form, tests: Sequence[Expr]) -> Expr:
    if len(tests) == 1:
        return tests[0]
    return written(connective, placeholders(len(tests), f" {connective} "), tuple(tests), BOOL)


def without_tests(rows: Relation, tests: Collection[Expr]) -> Relation:
    def rest(condition: Expr | None) -> Expr | None:
        kept = [each for each in operands(Form.AND, condition) if each not in tests] if condition else []
        return joined(Form.AND, kept) if kept else None

    match rows:
        case Filter(inner, condition):
            kept = rest(condition)
            return Filter(without_tests(inner, tests), kept) if kept else without_tests(inner, tests)
        case Join(left, right, on, JoinKind.INNER):
            return Join(without_tests(left, tests), without_tests(right, tests), rest(on))
    return rows
