"""Take apart an aggregate across people that refers to the query around it.

`(SELECT avg(x) FROM t WHERE key = outer.key)` is one row of `SELECT key, avg(x) FROM t GROUP BY key`. That
can be released once, and each outer row can then look up its own group.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.relational.clauses import aggregate_calls, conjuncts, groups_rows, output_clauses
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.syntax.tree import (
    builtin_name,
    children,
    clone,
    column_reference,
    integer,
    output_name,
    parse_one,
    strings,
    walk,
)

GROUPS = "pgveil groups"


@dataclass(frozen=True, slots=True)
class Match:
    inner: pb.Node
    outer: pb.Node
    takes_null: bool  # NULL matches NULL.


@dataclass(frozen=True, slots=True)
class Correlation:
    rows: pb.SelectStmt  # Its FROM, and the conditions that do not refer to the query around it.
    matches: list[Match]
    aggregates: list[pb.Node]
    result: pb.SelectStmt  # Its select list, with HAVING as WHERE, over the `aggregate_name`s of GROUPS.

    def groups(self) -> pb.SelectStmt:
        """The keys, and then the aggregates."""
        return grouped(self.rows, [match.inner for match in self.matches], self.aggregates)


def grouped(rows: pb.SelectStmt, keys: list[pb.Node], aggregates: list[pb.Node]) -> pb.SelectStmt:
    select = clone(rows)
    select.target_list.extend(pb.Node(res_target=pb.ResTarget(val=each)) for each in (*keys, *aggregates))
    select.group_clause.extend(expression(str(at + 1)) for at in range(len(keys)))
    return select


def aggregate_name(at: int) -> str:
    return f"pgveil aggregate {at}"


def gives_one_row(select: pb.SelectStmt) -> bool:
    """Whether it aggregates all of its rows, and then does nothing that one row would notice."""
    is_limited = select.HasField("limit_count") and (integer(select.limit_count) or 0) < 1
    has_windows = any(
        isinstance(each, pb.WindowDef) for part in output_clauses(select) for each in walk(part)
    )
    others = select.group_clause or select.HasField("limit_offset") or is_limited or has_windows
    return select.op == pb.SETOP_NONE and groups_rows(select) and not others


def outer_references(root: Message, scope: Scope) -> Iterator[pb.Node]:
    """Those that `scope` does not know. Subqueries have scopes of their own, and are not searched."""
    if isinstance(root, pb.Node) and root.HasField("column_ref"):
        names = strings(root.column_ref.fields)
        if scope.find(names) is None and names[-2:][0] not in scope.tables:
            yield root
    elif not isinstance(root, pb.SelectStmt):
        for child in children(root):
            yield from outer_references(child, scope)


def is_by_keys(select: pb.SelectStmt, scope: Scope) -> bool:
    """Whether its rows depend on the query around it by equalities alone. `scope` is that of its FROM."""
    tests = (test for test in conjuncts(select.where_clause) if not _match(test, scope))
    return not any(any(outer_references(each, scope)) for each in (*tests, *_aggregates(select)))


def correlation(select: pb.SelectStmt, scope: Scope) -> Correlation | None:
    """None if it has no key. Requires: `gives_one_row(select)`, and `scope` is that of its FROM."""
    if not is_by_keys(select, scope):
        raise Unsupported(
            "an aggregate across people can refer to private rows around it only by equalities in its WHERE",
            hint="Write inner_key = outer_key, with AND, and move other uses of the outer row out of it.",
        )
    tests = [(test, _match(test, scope)) for test in conjuncts(select.where_clause)]
    if not (matches := [match for _, match in tests if match]):
        return None
    rows, result = (parse_one("SELECT").select_stmt for _ in range(2))
    rows.from_clause.extend(select.from_clause)
    if own := [test for test, match in tests if not match]:
        rows.where_clause.CopyFrom(all_of(own))
    for target in (node.res_target for node in select.target_list):
        result.target_list.add(res_target=pb.ResTarget(name=output_name(target), val=target.val))
    if select.HasField("having_clause"):
        result.where_clause.CopyFrom(select.having_clause)
    aggregates = []
    for at, node in enumerate(aggregate_calls([*result.target_list, result.where_clause])):
        aggregates.append(clone(node))
        column = column_reference(GROUPS, aggregate_name(at))
        node.CopyFrom(expression("COALESCE($1, 0)", column) if _is_count(node.func_call) else column)
    return Correlation(rows, matches, aggregates, result)


def all_of(tests: list[pb.Node]) -> pb.Node:
    return pb.Node(bool_expr=pb.BoolExpr(boolop=pb.AND_EXPR, args=tests)) if tests[1:] else tests[0]


def _aggregates(select: pb.SelectStmt) -> list[pb.Node]:
    return aggregate_calls(output_clauses(select))


def _match(test: pb.Node, scope: Scope) -> Match | None:
    equality = test.a_expr
    if equality.kind not in (pb.AEXPR_OP, pb.AEXPR_NOT_DISTINCT) or builtin_name(equality.name) != "=":
        return None
    for inner, outer in ((equality.lexpr, equality.rexpr), (equality.rexpr, equality.lexpr)):
        is_inner = _count_references(inner) > 0 and not any(outer_references(inner, scope))
        if is_inner and 0 < len(list(outer_references(outer, scope))) == _count_references(outer):
            return None if inner.HasField("row_expr") else Match(inner, outer, equality.kind != pb.AEXPR_OP)
    return None


def _count_references(node: pb.Node) -> int:
    return sum(isinstance(each, pb.ColumnRef) for each in walk(node))


def _is_count(call: pb.FuncCall) -> bool:
    """Of no rows, every other aggregate is NULL."""
    name = builtin_name(call.funcname)
    return _is_count(call.args[0].func_call) if name == "pgveil.bounded" else name in ("count", "regr_count")
