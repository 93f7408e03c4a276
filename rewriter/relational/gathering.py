"""string_agg, array_agg and count of a row, over one person's rows.

`safety/gathered.py` caps the first two.
"""

from collections.abc import Sequence
from dataclasses import replace

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.plan import ExactAggregate, Expr, Over, Sort, Ties, written
from pgveil.rewriter.relational.clauses import direction
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.calls import cast, placeholders
from pgveil.rewriter.scalar.citext import EXTREME, in_schema
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.scalar.guards import short, when
from pgveil.rewriter.scalar.spellings import BY_BYTES, ONE_SPELLING
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.trees import nodes, outside_columns
from pgveil.rewriter.types import BOOL, ELEMENTS, NUMBERS, STRINGS, TEXT, Type, collated

GATHERERS = ("string_agg", "array_agg")

_WHOLE_PARTITION = "BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"


def bind_gathering(
    name: str, call: pb.FuncCall, scope: Scope, block: int, over: Over | None
) -> ExactAggregate:
    """Its arguments are the rows to take, the sort keys, any separator, and the value."""
    given = [known(bind(node, scope)) for node in call.args]
    kinds = (*STRINGS, "citext") if name == "string_agg" else ELEMENTS
    if given[0].type.kind not in kinds:
        raise Unsupported(
            f"{name} of {given[0].type.label} is not supported on private rows",
            hint="Cast the value to text.",
        )
    values = [cast(each, TEXT) for each in given] if name == "string_agg" else given
    sorts = [Sort(known(bind(each.sort_by.node, scope)), direction(each.sort_by)) for each in call.agg_order]
    if call.agg_distinct:
        sorts = [replace(sort, value=values[0]) for sort in _distinct_order(name, sorts, given[0], values[0])]
    taken = (
        bind_condition(call.agg_filter, scope)
        if call.HasField("agg_filter")
        else written("row", "true", (), BOOL)
    )
    keys = [] if call.agg_distinct else [sort.value for sort in sorts]
    arguments = (taken, *keys, *reversed(values))
    listed = ", ".join(f"{{{len(arguments) - 1 - at}}}" for at in range(len(values)))
    if call.agg_distinct:  # That sorts the values.
        order = [f"{{{len(arguments) - 1}}} {sort.direction}" for sort in sorts]
    else:
        order = [
            *(f"{{{1 + at}}} {sort.direction}" for at, sort in enumerate(sorts)),
            f"ROW({listed}) {BY_BYTES}",
        ]
    inside = f"{'DISTINCT ' if call.agg_distinct else ''}{listed}"
    inside += f" ORDER BY {', '.join(order)}" if order and not over else ""
    result = collated(TEXT if name == "string_agg" else values[0].type.array, (each.type for each in values))
    ties = Ties.POSITIONAL if over else Ties.COMPUTES if call.agg_distinct else Ties.IGNORED
    sql = f"pg_catalog.{name}({inside}) FILTER (WHERE {{0}})"
    return ExactAggregate(sql, arguments, result, ties, block, over and _by_rows(name, over), gathers=True)


def check_gathering(rows: Rows, above: object, block: int, *, after_sort: bool) -> None:
    """`after_sort`: a subquery had an ORDER BY, which PostgreSQL would follow and the plan leaves out."""
    found = [each for each in nodes(above) if isinstance(each, ExactAggregate) and each.block == block]
    gathering = [each for each in found if each.gathers]
    if gathering and not (rows.owner or rows.tied or outside_columns((rows.relation, above))):
        raise Unsupported("string_agg and array_agg of public rows are left to the stage")
    if after_sort and not all(map(_has_own_order, gathering)):
        raise Unsupported(
            "on private rows, string_agg and array_agg do not follow the order of a subquery",
            hint="Put ORDER BY inside the call, as in string_agg(page, ' ' ORDER BY seen_at).",
        )


def row_of(values: Sequence[Expr]) -> Expr:
    """It is never NULL, and two are distinct if a field is."""
    return written("ROW", f"ROW({placeholders(len(values))})", tuple(values), Type("record"))


def extreme_citext(aggregate: ExactAggregate) -> Expr:
    """min or max, of pairs that sort by the value and then by its spelling."""
    (value,) = aggregate.arguments
    digest = "encode(sha256(replace({0}::text, chr(92), repeat(chr(92), 2))::bytea), 'hex')"
    sql = when(short("{0}"), f"ARRAY[{{0}}, {digest}::{in_schema(value.type, 'citext')}]")
    pairs = written(EXTREME, sql, (value,), value.type.array)
    return written(
        "first element",
        "{0}[1]",
        (replace(aggregate, arguments=(pairs,), type=pairs.type, ties=_unpicked(aggregate)),),
        value.type,
    )


def _has_own_order(aggregate: ExactAggregate) -> bool:
    if aggregate.over:
        return bool(aggregate.over.order)
    is_distinct, values = aggregate.ties is Ties.COMPUTES, 1 if aggregate.type.is_array else 2
    return is_distinct or len(aggregate.arguments) > 1 + values


def _unpicked(aggregate: ExactAggregate) -> Ties:
    return Ties.IGNORED if aggregate.ties is Ties.PICKS else aggregate.ties


def _distinct_order(name: str, sorts: Sequence[Sort], given: Expr, value: Expr) -> Sequence[Sort]:
    if value.type.kind not in (*ONE_SPELLING, *NUMBERS) or any(
        sort.value not in (given, value) for sort in sorts
    ):
        raise Unsupported(
            f"this {name}(DISTINCT ...) of {value.type.label} is not supported on private rows",
            hint="Cast the value to text, and order by nothing else.",
        )
    return sorts


def _by_rows(name: str, over: Over) -> Over:
    """Breaking ties would move the edges of any other frame."""
    if over.frame.startswith("ROWS"):
        return over
    if over.order and not over.frame.endswith(_WHOLE_PARTITION):
        raise Unsupported(
            f"{name} over this frame is not supported on private rows", hint="Use a ROWS frame."
        )
    return replace(over, frame=f"ROWS {_WHOLE_PARTITION}")
