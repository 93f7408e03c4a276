"""SQL for a value's doubt: 0 if it can be relied on, and else how far off it may be.

A rough figure's doubt is at least its own size. Doubts add up as errors do, and a total stays rough only
while they come to over half of it. Any other function of a rough value has infinite doubt. The functions
that this SQL calls are in sql/stage.sql.
"""

from collections.abc import Callable, Iterable, Sequence

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.rewriter.outer.steps import Column, Scope, Step, Value
from pgveil.rewriter.relational.clauses import is_aggregate
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.tree import builtin_name, children, clone, unwrap, walk

# None: it is computed from no figure.
Doubt = pb.Node | None

_KEEP_SIZE = ("round", "trunc", "floor", "ceil", "ceiling", "abs", "justify_hours")
_NEIGHBOURS = ("lag", "lead", "first_value", "last_value", "nth_value")
_RANKS = ("rank", "dense_rank", "row_number", "percent_rank", "cume_dist", "ntile")
_COMPARISONS = ("<", "<=", ">", ">=", "=", "<>")


class Doubts:
    """Of the values in one scope. With `is_grouped`, of those that are computed after GROUP BY."""

    def __init__(
        self,
        scope: Scope,
        of_column: Callable[[Column], Doubt],
        of_subquery: Callable[[Step], pb.Node],
        *,
        is_grouped: bool = False,
    ) -> None:
        self._scope, self._of_column, self._of_subquery = scope, of_column, of_subquery
        self._by_row = Doubts(scope, of_column, of_subquery) if is_grouped else self

    def of(self, value: Value) -> Doubt:
        if not self._scope.figures(value):
            return None
        if self._by_row is not self and self._is_key(value):
            return _call("pg_catalog.max($1)", self._by_row.of(value))
        match syntax := value if isinstance(value, Column) else unwrap(value):
            case Column():
                return self._of_column(syntax)
            case pb.ColumnRef():
                return greatest(map(self._of_column, filter(None, [self._scope.column(syntax)])))
            case pb.TypeCast(arg=inner) | pb.CollateClause(arg=inner):
                return self.of(inner)
            case pb.NullTest(arg=inner):
                return _call("CASE WHEN pg_catalog.num_nulls($2) > 0 THEN $1 END", self.of(inner), inner)
            case pb.CoalesceExpr(args=parts):
                return self._first_present(parts)
            case pb.MinMaxExpr(args=parts):
                return _settled(value, greatest(map(self.of, parts)))
            case pb.CaseExpr():
                return self._case(syntax)
            case pb.A_Expr():
                return self._operator(syntax)
            case pb.FuncCall():
                return self._function(syntax)
            case pb.SubLink():
                return self._sublink(syntax)
            case pb.JsonArrayAgg() | pb.JsonObjectAgg():
                return self._json_aggregate(syntax)
            case pb.BoolExpr() | pb.BooleanTest():
                return greatest(map(self.of, _parts(syntax)))
        return self.of_any(_parts(syntax))

    def of_any(self, parts: Iterable[pb.Node]) -> Doubt:
        """Of something that we know only to be computed from these."""
        return _unbounded(greatest(map(self.of, parts)))

    def _is_key(self, value: Value) -> bool:
        """Whether it is computed from the block's own rows, and the same throughout a group."""
        if isinstance(value, pb.Node) and any(map(_reads_many_rows, walk(value, stop_at=pb.SelectStmt))):
            return False
        own = (each for each in self._scope.reads(value) if isinstance(each, Column))
        return any(column.item in self._scope.items for column in own)

    def _first_present(self, parts: Sequence[pb.Node]) -> Doubt:
        doubt = None
        for part in reversed(parts):
            fallback = _call("CASE WHEN pg_catalog.num_nulls($2) > 0 THEN $1 END", doubt, part)
            doubt = greatest([self.of(part), fallback])
        return doubt

    def _case(self, case: pb.CaseExpr) -> Doubt:
        """Only the conditions that are tested and the result that is chosen count."""
        doubt = self.of(case.defresult)
        for branch in reversed([node.case_when for node in case.args]):
            test = expression("$1 = $2", case.arg, branch.expr) if case.HasField("arg") else branch.expr
            chosen = self.of(branch.result)
            if chosen or doubt:
                doubt = expression("CASE WHEN $1 THEN $2 ELSE $3 END", test, or_zero(chosen), or_zero(doubt))
            doubt = greatest([self.of(branch.expr), doubt])
        return greatest([self.of_any([case.arg]), doubt])

    def _operator(self, syntax: pb.A_Expr) -> Doubt:
        left, right = syntax.lexpr, syntax.rexpr
        of_left, of_right = self.of(left), self.of(right)
        name = builtin_name(syntax.name) if syntax.kind == pb.AEXPR_OP else ""
        if syntax.kind == pb.AEXPR_NULLIF:
            return greatest([of_left, _unbounded(of_right)])
        if name in ("+", "-") and not syntax.HasField("lexpr"):
            return of_right
        if name in ("+", "-"):
            return _settled(pb.Node(a_expr=syntax), _added(of_left, of_right))
        if name == "*":
            scaled = "pgveil.scaled_doubt($1, pgveil.number($2))"
            return _added(_call(scaled, of_left, right), _call(scaled, of_right, left))
        if name == "/":
            scaled = "pgveil.scaled_doubt($1, 1 / NULLIF(pgveil.number($2), 0))"
            return greatest([_call(scaled, of_left, right), _unbounded(of_right)])
        if name in _COMPARISONS and not left.HasField("row_expr"):
            crossing = "pgveil.crossing_doubt($1, pgveil.number($2), pgveil.number($3))"
            return _call(crossing, _added(of_left, of_right), left, right)
        return _unbounded(greatest([of_left, of_right]))

    def _function(self, call: pb.FuncCall) -> Doubt:
        name = builtin_name(call.funcname)
        if not _reads_many_rows(call):
            if name in _KEEP_SIZE:
                return greatest([self.of(call.args[0]), self.of_any(call.args[1:])])
            return self.of_any(call.args)
        inside = self if call.HasField("over") else self._by_row
        if name in _RANKS and call.HasField("over"):
            windows = self._scope.window(call)
            return self.of_any(node.sort_by.node for window in windows for node in window.order_clause)
        if name in _NEIGHBOURS:
            doubts = [inside.of(argument) for argument in call.args]
            arguments = [or_zero(doubts[0]), *call.args[1:2], *map(or_zero, doubts[2:])]
            return _like(call, name, arguments) if any(doubts) else None
        within = [node.sort_by.node for node in call.agg_order if call.agg_within_group]
        if (doubt := greatest(map(inside.of, [*call.args, *within]))) is None:
            return None
        return _of_aggregate(call, name, doubt)

    def _json_aggregate(self, call: pb.JsonArrayAgg | pb.JsonObjectAgg) -> Doubt:
        is_window = call.constructor.HasField("over")
        doubt = (self if is_window else self._by_row).of_any(_parts(call.arg))
        like = pb.FuncCall(over=call.constructor.over if is_window else None)
        return doubt and _like(like, "max", [doubt])

    def _sublink(self, link: pb.SubLink) -> Doubt:
        inner = self._scope.subquery(link)
        is_read = link.sub_link_type != pb.EXISTS_SUBLINK and any(inner.figures)
        doubt = self._of_subquery(inner) if is_read else None
        if link.sub_link_type == pb.EXPR_SUBLINK:
            return doubt
        return _unbounded(greatest([self.of(link.testexpr), doubt]))


def greatest(doubts: Iterable[Doubt]) -> Doubt:
    present = [doubt for doubt in doubts if doubt]
    if len(present) < 2:
        return present[0] if present else None
    return pb.Node(min_max_expr=pb.MinMaxExpr(op=pb.IS_GREATEST, args=present))


def or_zero(doubt: Doubt) -> pb.Node:
    return _call("COALESCE($1, 0)", doubt) or expression("0.0")


def _of_aggregate(call: pb.FuncCall, name: str, doubt: pb.Node) -> Doubt:
    itself = pb.Node(func_call=call)
    if name in ("sum", "avg") and not call.agg_distinct:
        return _settled(itself, _like(call, name, [or_zero(doubt)]))
    if name in ("max", "min"):
        # How far beyond the extreme a rough value could lie.
        sign = "" if name == "max" else "-"
        reach = expression(f"pgveil.reach($1, {sign}pgveil.number($2))", doubt, call.args[0])
        beyond = f"$1 - COALESCE({sign}pgveil.number($2), 0)"
        return _settled(itself, expression(beyond, _like(call, "max", [reach]), itself))
    if name == "count" and not call.agg_distinct:
        doubt = expression("CASE WHEN pg_catalog.num_nulls($2) > 0 THEN $1 END", doubt, call.args[0])
    return _unbounded(_like(call, "max", [doubt]))


def _like(call: pb.FuncCall, name: str, arguments: Sequence[pb.Node]) -> pb.Node:
    """Another function of the same rows."""
    other = expression(f"pg_catalog.{name}()")
    other.func_call.args.extend(arguments)
    for clause in ("agg_filter", "over"):
        if call.HasField(clause):
            getattr(other.func_call, clause).CopyFrom(getattr(call, clause))
    return other


def _call(sql: str, doubt: Doubt, *others: pb.Node) -> Doubt:
    return doubt and expression(sql, doubt, *others)


def _added(one: Doubt, other: Doubt) -> Doubt:
    return expression("$1 + $2", or_zero(one), or_zero(other)) if one and other else one or other


def _settled(value: Value, doubt: Doubt) -> Doubt:
    assert isinstance(value, pb.Node)
    return _call("pgveil.settled_doubt($1, pgveil.number($2))", doubt, clone(value))


def _unbounded(doubt: Doubt) -> Doubt:
    return _call("pgveil.unbounded_doubt($1)", doubt)


def _reads_many_rows(syntax: Message) -> bool:
    is_window = isinstance(syntax, pb.FuncCall | pb.JsonAggConstructor) and syntax.HasField("over")
    return is_window or is_aggregate(syntax) or isinstance(syntax, pb.GroupingFunc)


def _parts(syntax: Message) -> list[pb.Node]:
    """The nearest nodes inside it."""
    return [
        node
        for child in children(syntax)
        for node in ([child] if isinstance(child, pb.Node) else _parts(child))
    ]
