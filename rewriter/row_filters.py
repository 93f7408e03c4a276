"""A steward's row filter runs in the analyst's session, which must not be able to move it."""

import re
from collections.abc import Iterable

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.constants import reads_clock
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, Constant, Expr, Input, Node
from pgveil.rewriter.scalar.calls import call
from pgveil.rewriter.scalar.expressions import bind
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, children, parse_one, value_function_name
from pgveil.rewriter.trees import is_call, nodes

_CLOCKS = {
    **dict.fromkeys(("now", "transaction_timestamp", "current_timestamp"), "timestamptz"),
    **{"current_date": "date", "localtimestamp": "timestamp", "localtime": "time"},
}
_CLOCK_WORDS = {
    "now": "statement_timestamp()",
    "today": "statement_timestamp()::date",
    "tomorrow": "statement_timestamp()::date + 1",
    "yesterday": "statement_timestamp()::date - 1",
}
_IN_ANY_ZONE = ("=", "<>", "<", "<=", ">", ">=", "-", "IS NULL", "IS NOT NULL", "COALESCE")
_LOCAL = re.compile(
    r"::(date|timestamp|time)\b|date_trunc|to_char|extract|date_part|age\(|today|tomorrow|yesterday"
    r"|to_timestamp|make_timestamptz"
)


def parse_filter(text: str) -> pb.Node:
    """With the statement's clock, since an open transaction would hold its own still."""
    condition = _expression(text)
    _use_statement_clock(condition)
    return condition


def _expression(sql: str) -> pb.Node:
    expression: pb.Node = parse_one(f"SELECT WHERE {sql}").select_stmt.where_clause
    return expression


def _use_statement_clock(message: Message) -> None:
    if isinstance(message, pb.Node):
        is_keyword = message.HasField("sqlvalue_function")
        name = (
            value_function_name(message.sqlvalue_function.op)
            if is_keyword
            else builtin_name(message.func_call.funcname)
        )
        if kind := _CLOCKS.get(name):
            message.CopyFrom(_expression(f"statement_timestamp()::{kind}"))
        elif builtin_name(message.type_cast.type_name.names) in _CLOCKS.values():
            # PostgreSQL has already read a bare 'now'. Cast to text first, it is read at each statement.
            word = message.type_cast.arg.type_cast.arg.a_const.sval.sval
            if meaning := _CLOCK_WORDS.get(word.strip().lower()):
                message.type_cast.arg.CopyFrom(_expression(meaning))
    for child in children(message):
        _use_statement_clock(child)


def bind_in_database_zone(node: pb.Node, scope: Scope) -> Expr | None:
    """A constant moment plus or minus an interval, whose days are as long as in the database's zone."""
    if not node.a_expr.HasField("lexpr") or (sign := builtin_name(node.a_expr.name)) not in ("+", "-"):
        return None
    result = call(sign, *(sides := [bind(side, scope) for side in (node.a_expr.lexpr, node.a_expr.rexpr)]))
    if not isinstance(result, Constant) or result.type.kind != "timestamptz":
        return result
    spelt = {side.type.kind: side.sql for side in sides if isinstance(side, Constant)}
    span = f"- ({spelt['interval']})" if sign == "-" else spelt["interval"]
    return Constant(f"pgveil.shifted({spelt['timestamptz']}, {span})", result.type)


def refuse_money(test: Expr) -> None:
    """The analyst's lc_monetary would say how much an amount is."""
    if any(isinstance(node, Constant) and "::money" in node.sql for node in nodes(test)):
        raise Unsupported("it has an amount of money, or a cast to or from money")


def filters_in(inputs: Iterable[Input]) -> tuple[Node, ...]:
    return tuple(node for each in inputs for node in nodes(each.origin) if is_call(node, Form.ROW_FILTER))


def check_filters(inputs: Iterable[Input], zone: str, database_zone: str) -> None:
    if zone == database_zone or {zone, database_zone} <= {"UTC", "Etc/UTC", "GMT"}:
        return
    if any(map(_depends_on_zone, nodes(filters_in(inputs)))):
        raise Unsupported(
            "the steward's row filter on a table in this query depends on the time zone",
            hint=f"Run SET TimeZone = '{database_zone}'.",
        )


def _depends_on_zone(node: object) -> bool:
    if isinstance(node, Constant):
        return (reads_clock(node) or "timestamptz" in node.sql) and bool(_LOCAL.search(node.sql))
    if not isinstance(node, Call) or node.function.name == "timezone":
        return False
    if node.function.name in ("+", "-") and node.type.kind == "timestamptz":  # A day is not always 24 hours.
        return True
    kinds = {node.type.kind, *(each.type.kind for each in node.arguments)}
    return "timestamptz" in kinds and (
        node.function.name not in _IN_ANY_ZONE or bool(kinds & {"date", "timestamp"})
    )
