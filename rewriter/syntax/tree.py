"""Syntax trees, from PostgreSQL's own grammar (libpg_query), and the limits on their size."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

import postgast
from google.protobuf.internal import api_implementation
from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import ClientError, TooDeep, TooLarge, Unsupported

_M = TypeVar("_M", bound=Message)

MAX_SQL_CHARACTERS = 1_000_000
MAX_OPERATORS = 10_000  # Keywords count too. libpg_query recurses on a chain of them, with no stack check.
MAX_DEPTH = 150

# protobuf's own limit would refuse a sum of 50 terms. MAX_OPERATORS and MAX_DEPTH take its place.
api_implementation._c_module.SetAllowOversizeProtos(True)  # type: ignore[attr-defined]

_FLAT_TOKENS = {
    *(pb.IDENT, pb.ICONST, pb.FCONST, pb.SCONST, pb.PARAM, pb.NULL_P, pb.SQL_COMMENT, pb.C_COMMENT),
    *map(ord, "(),."),
}
_POSITION_FIELDS = {
    *("location", "name_location", "list_start", "list_end", "rexpr_list_start", "rexpr_list_end")
}


class Library(Protocol):
    def parse(self, sql: str, /) -> pb.ParseResult: ...
    def deparse(self, tree: pb.ParseResult, /) -> str: ...
    def scan(self, sql: str, /) -> pb.ScanResult: ...


# Some statements crash it, so the proxy puts one here that runs in other processes.
library: Library = postgast


def parse(sql: str) -> list[pb.RawStmt]:
    if len(sql) > MAX_SQL_CHARACTERS:
        raise TooLarge(f"the SQL is longer than {MAX_SQL_CHARACTERS:,} characters", hint="Send less at once.")
    try:
        if len(sql) > MAX_OPERATORS and _count_operators(sql) > MAX_OPERATORS:
            raise TooLarge(
                f"the SQL has more than {MAX_OPERATORS:,} keywords and operators",
                hint="Send less at once, or pass a long list as one array.",
            )
        return list(library.parse(sql).stmts)
    except postgast.PgQueryError as error:
        raise ClientError(error.message, sqlstate="42601", position=error.cursorpos) from None
    except UnicodeDecodeError as error:  # The message quotes part of a character.
        raise ClientError(error.object.decode(errors="replace"), sqlstate="42601") from None


def scan(sql: str) -> Iterable[pb.ScanToken]:
    return library.scan(sql).tokens


def _count_operators(sql: str) -> int:
    return sum(token.token not in _FLAT_TOKENS for token in scan(sql))


def parse_one(sql: str) -> pb.Node:
    return parse(sql)[0].stmt


def deparse_unchecked(statement: pb.Node) -> str:
    return library.deparse(pb.ParseResult(stmts=[pb.RawStmt(stmt=statement)]))


def deparse(statement: pb.Node) -> str:
    """Ensures: the text parses back to the same tree, so it cannot have changed its meaning."""
    with suppress(postgast.PgQueryError):
        sql = deparse_unchecked(statement)
        if [without_positions(again.stmt) for again in library.parse(sql).stmts] == [
            without_positions(statement)
        ]:
            return sql
    raise Unsupported(
        "this statement uses syntax that pgveil cannot rewrite faithfully",
        hint="Write the part above the aggregates more plainly, with subqueries in place of nested tests.",
    )


def without_positions(node: pb.Node) -> pb.Node:
    copy = clone(node)
    for message in walk(copy):
        for name in _POSITION_FIELDS.intersection(message.DESCRIPTOR.fields_by_name):
            message.ClearField(name)
    return copy


def parameter_spans(sql: bytes) -> Iterator[tuple[int, int]]:
    """Where each `$n` stands in UTF-8 text."""
    return ((token.start, token.end) for token in scan(sql.decode()) if token.token == pb.PARAM)


def clone(node: _M) -> _M:
    copy = type(node)()
    copy.CopyFrom(node)
    return copy


def unwrap(node: Message) -> Message:
    """The message inside a `Node`, which is only a tagged box."""
    if isinstance(node, pb.Node) and (kind := node.WhichOneof("node")):
        inner: Message = getattr(node, kind)
        return inner
    return node


def children(message: Message) -> Iterator[Message]:
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield value
        elif field.message_type:
            yield from value


def walk(root: Message, *, stop_at: type[Message] | None = None) -> Iterator[Message]:
    """Every message in a tree, unboxed, but nothing below a `stop_at`."""
    pending = [(root, 0)]
    while pending:
        boxed, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise TooDeep(f"the SQL nests more than {MAX_DEPTH} levels deep", hint="Simplify the statement.")
        yield (message := unwrap(boxed))
        if type(message) is not stop_at:
            pending += [(child, depth + 1) for child in children(message)]


def strings(nodes: Iterable[pb.Node]) -> tuple[str, ...]:
    """The parts of a dotted name. A star is the empty string, which no identifier can be."""
    return tuple(node.string.sval for node in nodes)


def builtin_name(nodes: Iterable[pb.Node]) -> str:
    """A function's, operator's or type's name, without `pg_catalog.` in front."""
    names = strings(nodes)
    return ".".join(names[1:] if len(names) == 2 and names[0] == "pg_catalog" else names)


def column_reference(*names: str) -> pb.Node:
    return pb.Node(column_ref=pb.ColumnRef(fields=[pb.Node(string=pb.String(sval=name)) for name in names]))


def integer(node: pb.Node) -> int | None:
    return node.a_const.ival.ival if node.a_const.HasField("ival") else None


def output_name(target: pb.ResTarget) -> str:
    """The name that PostgreSQL gives a column of the select list."""
    return target.name or _implied_name(target.val)[0]


def _implied_name(node: pb.Node) -> tuple[str, bool]:
    """The name, and whether it is firm enough to show through a cast or a CASE."""
    match unwrap(node):
        case pb.ColumnRef(fields=names) | pb.FuncCall(funcname=names):
            return [name for name in strings(names) if name][-1], True
        case pb.A_Indirection() as indirection:
            fields = [name for name in strings(indirection.indirection) if name]
            return (fields[-1], True) if fields else _implied_name(indirection.arg)
        case pb.CollateClause(arg=inner):
            return _implied_name(inner)
        case pb.TypeCast() as cast:
            name, firm = _implied_name(cast.arg)
            return (name, True) if firm else (strings(cast.type_name.names)[-1], False)
        case pb.CaseExpr() as case:
            name, firm = _implied_name(case.defresult)
            return (name, True) if firm else ("case", False)
        case pb.SubLink(sub_link_type=pb.EXPR_SUBLINK) as link:
            return _first_output_name(link.subselect.select_stmt), True
        case pb.SubLink(sub_link_type=pb.EXISTS_SUBLINK):
            return "exists", True
        case pb.SubLink(sub_link_type=pb.ARRAY_SUBLINK) | pb.A_ArrayExpr():
            return "array", True
        case pb.A_Expr(kind=pb.AEXPR_NULLIF):
            return "nullif", True
        case pb.GroupingFunc():
            return "grouping", True
        case pb.CoalesceExpr():
            return "coalesce", True
        case pb.RowExpr():
            return "row", True
        case pb.MinMaxExpr(op=op):
            return "greatest" if op == pb.IS_GREATEST else "least", True
        case pb.SQLValueFunction(op=op):
            return value_function_name(op), True
    return "?column?", False


def _first_output_name(select: pb.SelectStmt) -> str:
    if select.op != pb.SETOP_NONE:
        return _first_output_name(select.larg)
    return output_name(select.target_list[0].res_target) if select.target_list else "column1"


def value_function_name(op: int) -> str:
    return str(pb.SQLValueFunctionOp.Name(op)).removeprefix("SVFOP_").removesuffix("_N").lower()
