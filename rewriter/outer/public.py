"""Let the source do as much of a block on public tables as the plan can express."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.outer.split import Split
from pgveil.rewriter.plan import Expr, Input, Public, Scan, Select, written
from pgveil.rewriter.relational.aggregates import bind_aggregate, check_orderable
from pgveil.rewriter.relational.blocks import Binder
from pgveil.rewriter.relational.clauses import GroupBy, Target, direction, groups_rows, named_output, targets
from pgveil.rewriter.relational.gathering import GATHERERS
from pgveil.rewriter.relational.names import Ctes
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.calls import cast
from pgveil.rewriter.scalar.expressions import bind, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.template import hole
from pgveil.rewriter.syntax.tree import builtin_name, clone
from pgveil.rewriter.trees import nodes
from pgveil.rewriter.types import INT8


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
    """How many rows the answer needs, and in which order. Binding proves that each gives one row of it."""
    if (
        select.limit_option != pb.LIMIT_OPTION_COUNT
        or not select.HasField("limit_count")
        or select.distinct_clause
        or groups_rows(select)
    ):
        return None, []
    values = [target.bind(scope) for target in outputs]
    sorts = []
    for sort in (node.sort_by for node in select.sort_clause):
        at = named_output(sort.node, outputs)
        sorts.append((known(bind(sort.node, scope) if at is None else values[at]), direction(sort)))
    check_orderable(*(value for value, _ in sorts))
    limit = cast(bind(select.limit_count, scope), INT8)
    if select.HasField("limit_offset"):
        limit = written(
            "+", "{0} + COALESCE({1}, 0)", (limit, cast(bind(select.limit_offset, scope), INT8)), INT8
        )
    return limit, sorts
