"""Spellings that need every group, put as ones that need none, and so lose nothing to withheld groups."""

from collections.abc import Sequence
from typing import NamedTuple

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.catalog import Context
from pgveil.rewriter.relational.clauses import (
    GroupBy,
    aggregate_calls,
    is_aggregate,
    is_plain_distinct,
    output_clauses,
    targets,
)
from pgveil.rewriter.relational.names import Ctes, Definition, look_up
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.tree import (
    builtin_name,
    clone,
    column_reference,
    integer,
    output_name,
    parse_one,
    strings,
    walk,
    without_positions,
)

HIDDEN_KEY = "pgveil key"

_SAME_WITH_REPEATS = ("min", "max", "bool_or", "bool_and", "every")


def with_repeats(link: pb.SubLink) -> pb.SelectStmt | None:
    """The subquery of IN, ANY, ALL or EXISTS without a DISTINCT or GROUP BY that changes nothing there."""
    select = link.subselect.select_stmt
    if link.sub_link_type not in (pb.ANY_SUBLINK, pb.ALL_SUBLINK, pb.EXISTS_SUBLINK):
        return None
    if not _only_drops_repeats(select) or _is_limited(select):
        return None
    return None if aggregate_calls(output_clauses(select)) else _ungrouped(select)


def distinct_rows(select: pb.SelectStmt) -> pb.SelectStmt:
    distinct = parse_one('SELECT DISTINCT * FROM (SELECT) "pgveil rows"').select_stmt
    distinct.from_clause[0].range_subselect.subquery.select_stmt.CopyFrom(select)
    return distinct


class Subquery(NamedTuple):
    select: pb.SelectStmt
    alias: str
    columns: Sequence[str]  # The names that its first columns are given.


def subquery_in(item: pb.Node, ctes: Ctes, context: Context) -> Subquery | None:
    """What an item of FROM reads, if that would mean the same written out in its place."""
    if item.HasField("range_subselect"):
        alias = item.range_subselect.alias
        return Subquery(item.range_subselect.subquery.select_stmt, alias.aliasname, strings(alias.colnames))
    if not isinstance(found := look_up(item, ctes, context), Definition):
        return None
    for name in (each.relname for each in walk(found.select) if isinstance(each, pb.RangeVar)):
        here, there = ctes.get(name), found.ctes.get(name)
        if (here and here.select) is not (there and there.select):
            return None
    alias = item.range_var.alias
    given = strings(alias.colnames)
    return Subquery(
        found.select, alias.aliasname or item.range_var.relname, (*given, *found.columns[len(given) :])
    )


def count_as_distinct(select: pb.SelectStmt, source: Subquery, scope: Scope) -> pb.SelectStmt | None:
    """A block that counts its subquery's groups, as one that counts distinct keys among the rows behind them.

    `scope` is the subquery's own.
    """
    groups = source.select
    if not _only_drops_repeats(groups) or not (calls := aggregate_calls(output_clauses(select))):
        return None
    outputs = targets(groups, scope)
    names = [*source.columns, *(target.name for target in outputs[len(source.columns) :])]
    values = [node.res_target.val for node in groups.target_list]
    keys = [key.value for key, _ in GroupBy(groups, outputs, scope).written if isinstance(key.value, pb.Node)]
    figures = {name for name, value in zip(names, values, strict=True) if aggregate_calls([value])}
    clauses = (*output_clauses(select), select.where_clause, *select.group_clause)
    known = {*names, *(node.res_target.name or "count" for node in select.target_list)} - figures
    references = [
        strings(each.fields) for clause in clauses for each in walk(clause) if isinstance(each, pb.ColumnRef)
    ]
    if any(parts[-1] not in known for parts in references) or not all(map(_can_count, calls)):
        return None
    if _is_limited(groups) and not _only_counts_all(select, calls, groups):
        return None

    rows, hidden = _ungrouped(groups), [f"{HIDDEN_KEY} {at}" for at in range(len(keys))]
    del rows.target_list[:]
    kept = [(name, value) for name, value in zip(names, values, strict=True) if name not in figures]
    for name, value in (*kept, *zip(hidden, keys, strict=True)):
        rows.target_list.append(pb.Node(res_target=pb.ResTarget(name=name, val=value)))
    counting = clone(select)
    for node in counting.target_list if _is_limited(groups) else ():  # A CASE would have another name.
        node.res_target.name = output_name(node.res_target)
    row = pb.RowExpr(args=map(column_reference, hidden), row_format=pb.COERCE_EXPLICIT_CALL)
    for node in aggregate_calls(output_clauses(counting)):
        _count_keys(node, pb.Node(row_expr=row), groups)
    alias = pb.Alias(aliasname=source.alias or "pgveil rows")
    counting.from_clause[0].CopyFrom(
        pb.Node(range_subselect=pb.RangeSubselect(subquery=pb.Node(select_stmt=rows), alias=alias))
    )
    return counting


def _count_keys(node: pb.Node, row: pb.Node, groups: pb.SelectStmt) -> None:
    call = node.func_call
    if builtin_name(call.funcname) != "count" or call.agg_distinct:
        return
    tests = [expression("$1 IS NOT NULL", each) for each in call.args if integer(each) is None]
    tests += [call.agg_filter] if call.HasField("agg_filter") else []
    counted = expression("count(DISTINCT $1)", row)
    counted.func_call.location = call.location  # By which the notice finds its alias.
    if tests:
        both = expression("CASE WHEN $1 THEN $2 END", *tests) if tests[1:] else tests[0]
        counted.func_call.agg_filter.CopyFrom(both)
    if groups.HasField("limit_count"):
        # LEAST would turn an unknown count into the limit.
        counted = expression("CASE WHEN $1 > $2::int8 THEN $2::int8 ELSE $1 END", counted, groups.limit_count)
    node.CopyFrom(counted)


def _can_count(node: pb.Node) -> bool:
    name = builtin_name(node.func_call.funcname)
    return name == "count" or name in _SAME_WITH_REPEATS


def _only_counts_all(select: pb.SelectStmt, calls: Sequence[pb.Node], groups: pb.SelectStmt) -> bool:
    """Then it does not matter which groups a LIMIT keeps."""
    counts = [without_positions(expression(sql)) for sql in ("count(*)", "count(1)")]
    return (
        not (select.HasField("where_clause") or select.group_clause or groups.HasField("limit_offset"))
        and groups.limit_option == pb.LIMIT_OPTION_COUNT
        and all(without_positions(call) in counts for call in calls)
    )


def _only_drops_repeats(select: pb.SelectStmt) -> bool:
    """Whether it has one row for each combination of some values."""
    if select.HasField("having_clause") or any(key.HasField("grouping_set") for key in select.group_clause):
        return False
    messages = [each for clause in output_clauses(select) for each in walk(clause, stop_at=pb.SelectStmt)]
    if any(isinstance(each, pb.WindowDef | pb.GroupingFunc | pb.A_Star) for each in messages):
        return False
    if select.group_clause:
        return not select.distinct_clause
    return is_plain_distinct(select) and not any(map(is_aggregate, messages))


def _is_limited(select: pb.SelectStmt) -> bool:
    return select.HasField("limit_count") or select.HasField("limit_offset")


def _ungrouped(select: pb.SelectStmt) -> pb.SelectStmt:
    rows = clone(select)
    for clause in ("distinct_clause", "group_clause", "group_distinct", "sort_clause", "limit_count"):
        rows.ClearField(clause)
    rows.limit_option = pb.LIMIT_OPTION_DEFAULT
    return rows
