"""Answer an aggregate across people for each public or released row: release its groups, and look each up."""

from collections.abc import Callable, Iterator, Sequence

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.outer.steps import clauses
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.relational.clauses import aggregate_calls, conjuncts, output_clauses
from pgveil.rewriter.relational.correlations import (
    GROUPS,
    Correlation,
    aggregate_name,
    all_of,
    is_by_keys,
    outer_references,
)
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.tree import clone, column_reference, parse_one, strings, walk

_OUTER = "pgveil outer"


def look_up_group(block: pb.SelectStmt, found: Correlation) -> None:
    """Make it an outer join to the groups. As after any such join, a missing one may only be withheld."""
    keys = [f"pgveil key {at}" for at in range(len(found.matches))]
    names = ", ".join(map(identifier, [*keys, *map(aggregate_name, range(len(found.aggregates)))]))
    sql = f'SELECT FROM (SELECT) "pgveil row" LEFT JOIN (SELECT) {identifier(GROUPS)}({names}) ON true'
    select = clone(found.result)
    select.from_clause.extend(parse_one(sql).select_stmt.from_clause)
    join = select.from_clause[0].join_expr
    join.rarg.range_subselect.subquery.select_stmt.CopyFrom(found.groups())
    tests = [
        expression(
            "$1 IS NOT DISTINCT FROM $2" if match.takes_null else "$1 = $2",
            column_reference(GROUPS, key),
            match.outer,
        )
        for key, match in zip(keys, found.matches, strict=True)
    ]
    join.quals.CopyFrom(all_of(tests))
    if block.HasField("with_clause"):
        select.with_clause.CopyFrom(block.with_clause)
    block.CopyFrom(select)


def key_by_outer_rows(select: pb.SelectStmt, scope_of: Callable[[pb.SelectStmt], Scope | None]) -> None:
    """Give keys to the block's aggregates that have none, as in `WHERE age BETWEEN band.low AND band.high`.

    Each is joined, in place, to the values that it takes from the block, and those are its keys.
    Requires: the block's rows are not private. `scope_of` knows only the aggregates across people.
    """
    for inner, items, tests in list(_subqueries(select)):
        if items and (scope := scope_of(inner)) and not is_by_keys(inner, scope):
            _join_outer_values(inner, scope, items, tests)


def _subqueries(select: pb.SelectStmt) -> Iterator[tuple[pb.SelectStmt, Sequence[pb.Node], list[pb.Node]]]:
    """Each with the part of FROM that it sees, and conditions that the rows for which it matters meet."""
    plain = [
        test
        for test in conjuncts(select.where_clause)
        if not any(isinstance(each, pb.SubLink) for each in walk(test))
    ]
    for clause in clauses(select):
        for each in walk(clause, stop_at=pb.SelectStmt):
            if isinstance(each, pb.SelectStmt):
                yield each, select.from_clause, plain
    for at, item in enumerate(select.from_clause):
        yield from _lateral(item, select.from_clause[:at])


def _lateral(
    item: pb.Node, before: Sequence[pb.Node]
) -> Iterator[tuple[pb.SelectStmt, Sequence[pb.Node], list[pb.Node]]]:
    if item.HasField("join_expr"):
        yield from _lateral(item.join_expr.larg, before)
        yield from _lateral(item.join_expr.rarg, [*before, item.join_expr.larg])
    elif item.range_subselect.lateral:
        yield item.range_subselect.subquery.select_stmt, before, []


def _join_outer_values(
    inner: pb.SelectStmt, scope: Scope, items: Sequence[pb.Node], tests: list[pb.Node]
) -> None:
    parts = [inner.where_clause, *aggregate_calls(output_clauses(inner))]
    references = [each for part in parts for each in outer_references(part, scope)]
    outer = list(dict.fromkeys(strings(each.column_ref.fields) for each in references))
    own = [column_reference(_OUTER, f"pgveil value {at}") for at in range(len(outer))]
    for reference in references:
        reference.CopyFrom(own[outer.index(strings(reference.column_ref.fields))])

    columns = ", ".join(f'{identifier(*names)} AS "pgveil value {at}"' for at, names in enumerate(outer))
    (item,) = parse_one(
        f"SELECT FROM (SELECT DISTINCT {columns}) {identifier(_OUTER)}"
    ).select_stmt.from_clause
    values = item.range_subselect.subquery.select_stmt
    values.from_clause.extend(items)
    if tests:
        values.where_clause.CopyFrom(all_of(tests))
    inner.from_clause.append(item)
    keys = [
        expression("$1 IS NOT DISTINCT FROM $2", column, column_reference(*names))
        for column, names in zip(own, outer, strict=True)
    ]
    inner.where_clause.CopyFrom(all_of([*map(clone, conjuncts(inner.where_clause)), *keys]))
