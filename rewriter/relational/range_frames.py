"""RANGE frames with offsets. PostgreSQL adds the offset to each row's sort key, which could overflow."""

from dataclasses import replace

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Function
from pgveil.rewriter.plan import Call, Constant, Expr, Over
from pgveil.rewriter.scalar.calls import apply, cast
from pgveil.rewriter.scalar.expressions import bind
from pgveil.rewriter.scalar.guards import fullness, in_calendar, modest, when
from pgveil.rewriter.scalar.offsets import FRAME_OFFSET
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.types import FLOATS, INTEGERS, MOMENTS, Type

_OFFSET_KINDS = {
    **dict.fromkeys(INTEGERS, "int8"),
    **dict.fromkeys(FLOATS, "float8"),
    **dict.fromkeys((*MOMENTS, "time", "interval"), "interval"),
    "numeric": "numeric",
}
# Which sort keys leave room for any offset that `check_offset` allows.
_HAS_ROOM = {
    **dict.fromkeys(MOMENTS, in_calendar("{0}")),
    "numeric": modest("{0}"),
    "interval": f"{fullness('{0}')} < 0.9",
}


def with_range_offsets(over: Over, window: pb.WindowDef, scope: Scope) -> Over:
    """A sort key that is too far off counts as NULL. Requires: the stage has accepted the window."""
    sides = [getattr(window, side) for side in ("start_offset", "end_offset") if window.HasField(side)]
    if not sides or not over.frame.startswith("RANGE"):
        return over
    (sort,) = over.order
    key, kind = sort.value, sort.value.type.kind
    offsets = tuple(_offset(cast(bind(side, scope), Type(_OFFSET_KINDS[kind]))) for side in sides)
    if kind in _HAS_ROOM:
        key = apply(
            Function("with room", (kind,), kind, "{0}", when(_HAS_ROOM[kind], "{0}")), [key], key.type
        )
    return replace(over, order=(replace(sort, value=key),), offsets=offsets)


def _offset(value: Expr) -> Expr:
    """As a call, so that its value is checked before the charge. A bad one fails only once a row needs it."""
    if not isinstance(value, Constant):
        raise Unsupported("the offset of a frame must be a constant", hint="Give a literal or a parameter.")
    kind = value.type.kind
    return Call(Function(FRAME_OFFSET, (kind,), kind, "{0}", "{0}", fixed=(0,)), (value,), value.type, 2)
