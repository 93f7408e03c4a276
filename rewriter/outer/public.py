"""Let the source do as much of a block on public tables as the plan can express."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.model.policy import Table
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.outer.split import Split
from pgveil.rewriter.plan import Expr, Input, Node, Public, Scan, Select, written
from pgveil.rewriter.relational.aggregates import bind_aggregate, check_orderable
from pgveil.rewriter.relational.blocks import Binder
from pgveil.rewriter.relational.clauses import (
    GroupBy,
    Target,
    conjuncts,
    direction,
    groups_rows,
    named_output,
    targets,
)
from pgveil.rewriter.relational.correlations import all_of
from pgveil.rewriter.relational.gathering import GATHERERS
from pgveil.rewriter.relational.names import Ctes, look_up
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.calls import cast
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.template import hole
from pgveil.rewriter.syntax.tree import builtin_name, clone, parse_one, strings, walk
from pgveil.rewriter.trees import columns_in, nodes
from pgveil.rewriter.types import INT8

# The names of all set-returning functions on the stage, and some more. A test compares it with the catalog.
MAY_RETURN_SET = re.compile(
    r"_?pg.*|generate_.*|unnest|regexp_matches|.*_to_table|ts_.*|aclexplode|txid_.*|profile"
    r"|jsonb?_(array_elements|each|object_keys|path_query|.*_recordset).*"
)


def push_down(select: pb.SelectStmt, ctes: Ctes, context: Context, add: Callable[[Input], int]) -> bool:
    """Changes `select` in place if it can: to read its groups, or else its joined and filtered rows."""
    if context.shows_ordered_view(select):  # The plan would drop the view's ORDER BY.
        return False
    binder = Binder(context, stager=None)
    with suppress(Unsupported):
        rows = binder.source(select, ctes)
        scope = binder.scope(rows, ctes)
        outputs = targets(select, scope)
        for read in (_groups, _rows) if any(isinstance(node, Scan) for node in nodes(rows.relation)) else ():
            with suppress(Unsupported):
                attempt = clone(select)
                split, query, width = read(attempt, outputs, rows, scope, context)
                at = add(Input(Public(query), tuple(column.type for column in query.columns[:width])))
                split.read_from(hole(at))
                select.CopyFrom(attempt)
                return True
    return False


def push_filters(select: pb.SelectStmt, ctes: Ctes, context: Context) -> None:
    """Move each condition on one public table into a subquery of that table, for the source to answer.

    The stage has no statistics, so it joins a whole table badly. Changes `select` in place.
    """
    for item in (table for each in select.from_clause for table in _joined_tables(each)):
        table = look_up(item, ctes, context)
        if not isinstance(table, Table) or table.ownership or table.name.schema == "pgveil":
            continue
        binder, filtered = Binder(context, stager=None), parse_one("SELECT *").select_stmt
        filtered.from_clause.append(item)
        scope = binder.names_in(filtered, ctes)
        if tests := [test for test in conjuncts(select.where_clause) if _is_about(test, scope)]:
            filtered.where_clause.CopyFrom(all_of(tests))
            alias = pb.Alias(aliasname=item.range_var.alias.aliasname or item.range_var.relname)
            subquery = pb.RangeSubselect(subquery=pb.Node(select_stmt=filtered), alias=alias)
            item.CopyFrom(pb.Node(range_subselect=subquery))
            for test in tests:  # Later steps must still see that the block keeps only some of its groups.
                test.CopyFrom(expression("true"))


def _joined_tables(item: pb.Node) -> list[pb.Node]:
    """Those whose columns keep their names and are never padded with NULL."""
    join = item.join_expr
    if join.HasField("quals") and join.jointype == pb.JOIN_INNER and not join.HasField("alias"):
        return [*_joined_tables(join.larg), *_joined_tables(join.rarg)]
    return [item] if item.HasField("range_var") else []


def _is_about(test: pb.Node, scope: Scope) -> bool:
    if any(isinstance(each, pb.SubLink) for each in walk(test)):
        return False
    with suppress(Unsupported):
        return bool(columns_in(bind_condition(test, scope)))
    return False


def _groups(
    select: pb.SelectStmt, outputs: Sequence[Target], rows: Rows, scope: Scope, context: Context
) -> tuple[Split, Select, int]:
    by, aggregates = GroupBy(select, outputs, scope) if groups_rows(select) else None, list[Expr]()

    def name_aggregate(aggregate: Message) -> str:
        if not isinstance(aggregate, pb.FuncCall) or builtin_name(aggregate.funcname) in GATHERERS:
            raise Unsupported("an aggregate that gathers its values is left to the stage")
        aggregates.append(bind_aggregate(aggregate, scope, 0, ()))
        return str(len(aggregates))

    split = (
        Split(select, outputs, rows, scope, context, by, name_aggregate) if by and len(by.sets) == 1 else None
    )
    if not split or len(split.aggregates) != len(aggregates):
        raise Unsupported("these groups are left to the stage")
    check_orderable(*split.keys)
    columns = (*split.keys, *aggregates)
    return split, Select(rows.relation, columns, len(split.keys)), len(columns)


def _rows(
    select: pb.SelectStmt, outputs: Sequence[Target], rows: Rows, scope: Scope, context: Context
) -> tuple[Split, Select, int]:
    limit, sorts = None, list[tuple[Expr, str]]()
    with suppress(Unsupported):
        limit, sorts = _first_rows(select, outputs, scope)
    split = Split(select, outputs, rows, scope, context)
    order = tuple((len(split.keys) + at, way) for at, (_, way) in enumerate(sorts))
    columns = (*split.keys, *(value for value, _ in sorts))
    return split, Select(rows.relation, columns, order=order, limit=limit), len(split.keys)


def _first_rows(
    select: pb.SelectStmt, outputs: Sequence[Target], scope: Scope
) -> tuple[Expr | None, list[tuple[Expr, str]]]:
    """How many rows the answer needs, and in which order, if each gives one row of it."""
    if (
        select.limit_option != pb.LIMIT_OPTION_COUNT
        or not select.HasField("limit_count")
        or select.distinct_clause
        or groups_rows(select)
    ):
        return None, []
    for target in outputs:
        if not isinstance(target.value, Node) and _may_see_or_make_rows(target.value):
            target.bind(scope)  # It refuses windows and sets, which leaves the limit to the stage.
    sorts = []
    for sort in (node.sort_by for node in select.sort_clause):
        at = named_output(sort.node, outputs)
        sorts.append(
            (known(bind(sort.node, scope) if at is None else outputs[at].bind(scope)), direction(sort))
        )
    check_orderable(*(value for value, _ in sorts))
    limit = cast(bind(select.limit_count, scope), INT8)
    if select.HasField("limit_offset"):
        limit = written(
            "+", "{0} + COALESCE({1}, 0)", (limit, cast(bind(select.limit_offset, scope), INT8)), INT8
        )
    return limit, sorts


def _may_see_or_make_rows(value: pb.Node) -> bool:
    """Whether it may be a window or a set, or hold an aggregate of its block in a subquery."""
    for each in walk(value):
        if isinstance(each, pb.SubLink | pb.A_Indirection | pb.WindowDef):  # (x).f can call a function.
            return True
        if isinstance(each, pb.FuncCall):
            *schema, name = strings(each.funcname)
            if schema not in ([], ["pg_catalog"]) or MAY_RETURN_SET.fullmatch(name):
                return True
    return False
