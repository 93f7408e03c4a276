"""Plan the whole of a query on public tables for the source, so that its rows need not pass the stage."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import ClientError
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.constants import constants
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Derived, ExactAggregate, Expr, Input, Select
from pgveil.rewriter.relational.blocks import CLAMPED_COUNT, Binder
from pgveil.rewriter.relational.names import with_ctes
from pgveil.rewriter.scalar.calls import cast
from pgveil.rewriter.scalar.cast_functions import STYLES
from pgveil.rewriter.scalar.expressions import bind
from pgveil.rewriter.scalar.moment_text import READ_MOMENT
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.tree import clone, walk
from pgveil.rewriter.trees import is_call, nodes
from pgveil.rewriter.types import INT8, STRINGS, Type

_TEXTUAL = (*STRINGS, "citext", "json", "jsonb")
# The one knows only the usual spellings of a date, and the other lets a negative LIMIT pass.
_LOOSE = (READ_MOMENT, CLAMPED_COUNT)


def whole_query(select: pb.SelectStmt, context: Context, inputs: Iterable[Input]) -> Select | None:
    """None unless the source would give just what the stage gives over the query's `inputs`.

    Ensures: it reads no private table, since a binder without a stager takes none.
    """
    if select.limit_option == pb.LIMIT_OPTION_WITH_TIES or _takes_order_from_below(select, context):
        return None
    with suppress(ClientError):
        whole = _bound(select, context)
        evaluated = set(constants(each.origin for each in inputs))
        if all(_is_faithful(node, evaluated) for node in nodes(whole)):
            return whole
    return None


def depends_on_styles(whole: Select) -> bool:
    """Whether a setting such as DateStyle could change which rows it gives, and not only how they look."""
    for node in nodes(whole):
        if isinstance(node, Call | ExactAggregate):
            kinds = {each.type.element.kind for each in (node, *node.arguments)}
            if not kinds.isdisjoint(_TEXTUAL) and not kinds.isdisjoint((*STYLES, "opaque")):
                return True
    return False


def _bound(select: pb.SelectStmt, context: Context) -> Select:
    """It is bound as a subquery, which keeps its order only under an OFFSET."""
    binder, ordered = Binder(context, stager=None), clone(select)
    ordered.ClearField("limit_count")
    ordered.limit_offset.CopyFrom(expression("0"))
    rows = binder.subquery(ordered, {}, None)
    assert isinstance(rows.relation, Derived)
    assert isinstance(rows.relation.query, Select)

    def count(clause: str) -> Expr | None:
        """As it is written, so that a negative one fails."""
        if not select.HasField(clause):
            return None
        return cast(bind(getattr(select, clause), binder.scope(rows, with_ctes(select, {}))), INT8)

    sorted_rows = replace(rows.relation.query, limit=count("limit_count"), offset=count("limit_offset"))
    return Select(replace(rows.relation, query=sorted_rows), tuple(value for _, value in rows.columns))


def _takes_order_from_below(select: pb.SelectStmt, context: Context) -> bool:
    """The plan drops the ORDER BY of a subquery or a view that has no LIMIT."""
    blocks = (each for each in walk(select) if isinstance(each, pb.SelectStmt))
    return not select.sort_clause and any(
        (each.sort_clause and not each.HasField("limit_count")) or context.shows_ordered_view(each)
        for each in blocks
    )


def _is_faithful(node: object, evaluated: set[Constant]) -> bool:
    if isinstance(node, Call | ColumnValue | Constant) and _needs_the_stage(node.type):
        return False
    if isinstance(node, Call) and node.function.name in _LOOSE:
        return False
    return all(each in evaluated for each in _perhaps_skipped(node))


def _needs_the_stage(kind: Type) -> bool:
    """Money is printed by the session's locale, and types such as regclass by the catalog."""
    name = kind.name.removeprefix("_")
    return not kind.enum_schema and (name == "money" or name.startswith("reg"))


def _perhaps_skipped(node: object) -> Iterator[Constant]:
    """Constants that may fail, in a branch that PostgreSQL would drop unseen. We evaluate every constant."""
    if is_call(node, Form.CASE):
        deciding = node.arguments[len(node.arguments) // 2 + 1 :]  # Its conditions follow its results.
    elif is_call(node, Form.AND, Form.OR, Form.COALESCE):
        deciding = node.arguments[:-1]
    else:
        return
    if any(isinstance(each, Constant) for each in deciding):
        yield from constants([node])
