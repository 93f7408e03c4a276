"""What the statements around a query ask of its rows: COPY's options, DECLARE's, and a FETCH's direction."""

from enum import Enum, auto

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.quoting import literal

_BINARY, _SCROLL, _NO_SCROLL, _HOLD = 0x1, 0x2, 0x4, 0x20  # CURSOR_OPT_ in PostgreSQL's parsenodes.h.
_TEXT_OPTIONS = ("format", "delimiter", "null", "quote", "escape", "encoding")


class Streaming(Enum):
    """Whether rows that can be read only once, and only forward, will do."""

    NEVER = auto()
    IF_LARGE = auto()  # A plain cursor may be able to go back, but PostgreSQL does not promise it.
    ALWAYS = auto()


def streaming(tree: pb.Node) -> Streaming:
    if tree.HasField("declare_cursor_stmt"):
        options = tree.declare_cursor_stmt.options
        if options & (_SCROLL | _HOLD):
            return Streaming.NEVER
        return Streaming.ALWAYS if options & _NO_SCROLL else Streaming.IF_LARGE
    if tree.HasField("copy_stmt"):
        return Streaming.NEVER if copy_options(tree.copy_stmt) is None else Streaming.ALWAYS
    return Streaming.ALWAYS


def is_binary(declare: pb.DeclareCursorStmt) -> bool:
    return bool(declare.options & _BINARY)


def copy_options(copy: pb.CopyStmt) -> dict[str, str] | None:
    """As SQL of our own, without the header. None if it has one that we do not write."""
    options = {"format": literal("text")}
    for option in (node.def_elem for node in copy.options):
        if option.defname in _TEXT_OPTIONS and option.arg.HasField("string"):
            options[option.defname] = literal(option.arg.string.sval)
        elif option.defname == "force_quote" and option.arg.HasField("a_star"):
            options["force_quote"] = "*"
        elif option.defname != "header":
            return None
    return options


def fetched_span(fetch: pb.FetchStmt, place: int) -> range | None:
    """The rows that it gives, counted from 0, once `place` rows are passed. None if it goes back."""
    count = fetch.how_many
    if count == place == 0:
        return range(0)
    match fetch.direction:
        case pb.FETCH_FORWARD if count > 0:
            return range(place, place + count)
        case pb.FETCH_RELATIVE if count > 0:
            return range(place + count - 1, place + count)
        case pb.FETCH_ABSOLUTE if count > place:
            return range(count - 1, count)
    return None
