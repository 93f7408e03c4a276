"""An aggregate of what the group's keys fix is that value. It needs no noise, so it is written as the key."""

from collections.abc import Iterable, Sequence

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Node
from pgveil.rewriter.relational.aggregates import result_type
from pgveil.rewriter.relational.clauses import GroupBy, Target, is_aggregate, output_clauses
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.expressions import bind, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.tree import builtin_name, children, clone
from pgveil.rewriter.types import FLOAT8, NUMBERS, Type

_PICKS = ("mode", "any_value", "percentile_disc", "bool_or", "bool_and", "every")
_PERCENTILES = ("percentile_cont", "percentile_disc")


class OwnKeys:
    def __init__(self, rows: Rows, scope: Scope, by: GroupBy) -> None:
        self._scope, self._by = scope, by
        self._fixed = rows.given(by.keys) if len(by.sets) == 1 else None

    def rewrite(self, select: pb.SelectStmt, outputs: Sequence[Target]) -> None:
        """Changes both in place."""
        if self._by.keys:
            self._visit(output_clauses(select))
            self._visit(target.value for target in outputs if not isinstance(target.value, Node))

    def _visit(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if isinstance(message, pb.Node) and is_aggregate(message.func_call):
                if (key := self._as_key(message)) is not None:
                    message.CopyFrom(key)
            elif not isinstance(message, pb.SelectStmt):
                self._visit(children(message))

    def _as_key(self, aggregate: pb.Node) -> pb.Node | None:
        call = aggregate.func_call
        inputs = [sort.sort_by.node for sort in call.agg_order] if call.agg_within_group else call.args
        if (
            len(inputs) != 1
            or inputs[0].HasField("row_expr")
            or builtin_name(call.funcname).startswith("pgveil.")
        ):
            return None
        value, argument = known(bind(inputs[0], self._scope)), inputs[0]
        if not (self._is_fixed(value) or value in self._by.keys):
            return None
        if call.HasField("agg_filter"):
            anyone = expression("pg_catalog.bool_or($1)", call.agg_filter)
            self._visit([anyone])
            argument = expression("CASE WHEN $1 THEN $2 END", anyone, argument)
        result = _of_equal_values(call, argument, value.type)
        if result is None or self._is_fixed(value):
            return result
        # Only some of the grouping sets have this key.
        return expression("CASE GROUPING($1) WHEN 0 THEN $2 ELSE $3 END", inputs[0], result, clone(aggregate))

    def _is_fixed(self, value: Expr) -> bool:
        """Whether it is the same throughout a group, and the outer query can compute it from keys."""
        if isinstance(value, Constant):
            return all(self._by.sets)  # The empty set has a row even if there are no values.
        if all(value in keys for keys in self._by.sets):
            return True
        if self._fixed is None or value not in self._fixed:
            return False
        return isinstance(value, ColumnValue) or (
            isinstance(value, Call) and all(map(self._is_fixed, value.arguments))
        )


def _of_equal_values(call: pb.FuncCall, value: pb.Node, kind: Type) -> pb.Node | None:
    """The aggregate of any number of copies of one value. None if that number matters."""
    name = builtin_name(call.funcname)
    if kind.kind == "opaque" or (name in _PERCENTILES and not _are_fractions(call.args[0])):
        return None
    if name == "count" and call.agg_distinct:
        return expression("pg_catalog.num_nonnulls($1)::int8", value)
    if name in ("min", "max", "avg") or (name == "sum" and call.agg_distinct):
        result = result_type(name, kind)
    elif name == "percentile_cont":
        result = FLOAT8 if kind.kind in NUMBERS else Type("interval")
    elif name in _PICKS:
        result = kind
    else:
        return None
    # The deparser would drop plain parentheses around some tests.
    value = expression(f"COALESCE($1)::{result.bare.sql}", value)
    if name in _PERCENTILES and (fractions := call.args[0].a_array_expr.elements):
        copies = ", ".join("$1" for _ in fractions)
        return expression(f"CASE WHEN $1 IS NOT NULL THEN ARRAY[{copies}] END", value)
    return value


def _are_fractions(node: pb.Node) -> bool:
    """Whether it is a literal from 0 to 1, or an array of them. Any other is checked with the release."""
    literals = [each.a_const for each in node.a_array_expr.elements or [node]]
    return all(
        each.WhichOneof("val") in ("ival", "fval") and 0 <= float(each.fval.fval or each.ival.ival) <= 1
        for each in literals
    )
