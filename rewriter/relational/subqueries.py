"""EXISTS, IN, ANY, ALL and scalar subqueries. Private ones must read the same person's rows."""

from collections.abc import Iterable

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form, quantified
from pgveil.rewriter.ownership import sure, uncast
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Join,
    Select,
    Subquery,
    Ties,
    written,
)
from pgveil.rewriter.relational.aggregates import check_orderable
from pgveil.rewriter.relational.joins import DifferentPeople, settle_owner
from pgveil.rewriter.relational.lookups import has_lookups
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.relational.scanner import Scanner, exists
from pgveil.rewriter.scalar.calls import call, placeholders
from pgveil.rewriter.scalar.citext import operator_for
from pgveil.rewriter.scalar.expressions import bind, known
from pgveil.rewriter.scalar.functions import COMPARISONS
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name
from pgveil.rewriter.trees import columns_in, nodes, output_column, outside_columns
from pgveil.rewriter.types import BOOL, INT8


def bind_sublink(link: pb.SubLink, rows: Rows, scope: Scope, scanner: Scanner, *, guarded: bool) -> Expr:
    operator = builtin_name(link.oper_name) or "="
    if link.sub_link_type in (pb.ANY_SUBLINK, pb.ALL_SUBLINK) and operator in COMPARISONS:
        left = link.testexpr.row_expr.args or [link.testexpr]
        values, is_any = [bind(node, scope) for node in left], link.sub_link_type == pb.ANY_SUBLINK
        if (operator, is_any) == ("<>", False):
            return written(Form.NOT, "NOT {0}", (_in(values, rows, scope, scanner),), BOOL)
        if (operator, is_any) == ("=", True):
            return _in(values, rows, scope, scanner)
        return _quantified(operator, "ANY" if is_any else "ALL", values, _confined(rows, scope))
    if link.sub_link_type == pb.EXISTS_SUBLINK:
        return exists(_confined(rows, scope).relation)
    if link.sub_link_type == pb.EXPR_SUBLINK and len(rows.columns) == 1:
        return _scalar(_confined(rows, scope), scanner, guarded)
    raise Unsupported("this kind of subquery is not supported on private rows", hint="Use EXISTS or a join.")


def _confined(rows: Rows, scope: Scope) -> Rows:
    if rows.owner:
        raise DifferentPeople("this subquery", rows, scope.owners)
    return rows


def _in(values: list[Expr], rows: Rows, scope: Scope, scanner: Scanner) -> Expr:
    """Over everyone's rows, IN must compare owners. It is then EXISTS, so that no one else's NULL counts."""
    if not rows.owner:
        return _quantified("=", "ANY", values, rows)
    # A row in which one of these is NULL has no owner, and is left out.
    owner_values = {
        value
        for owner in (rows.owner, *scope.owners)
        for owner_key in sure(owner)
        for value in owner_key.values
    }

    def nullable(value: Expr) -> bool:
        return uncast(value) not in owner_values and _may_be_null(value)

    def any_row(tests: Iterable[Expr]) -> Expr:
        return exists(_confined(settle_owner(rows.where(*tests), scope.owners, scanner), scope).relation)

    pairs = list(zip(values, (column for _, column in rows.columns), strict=True))
    tests = {call("=", *pair): any(map(nullable, pair)) for pair in pairs}
    if not any(tests.values()):
        return any_row(tests)
    try:
        unknown = any_row(
            written("maybe", "{0} IS NOT FALSE", (test,), BOOL) if loose else test
            for test, loose in tests.items()
        )
    except DifferentPeople:  # The key that ties them can be NULL, as a session's id or after an outer join.
        if len(pairs) > 1 or (nullable(pairs[0][1]) and not rows.is_present(pairs[0][1])):
            return written(Form.IN_EVERYONES, "{0}", (any_row(tests),), BOOL)
        sql = "CASE WHEN {1} IS NOT NULL THEN {0} END"
        return written(Form.IN_EVERYONES, sql, (any_row(tests), values[0]), BOOL)
    return written(
        "IN", "CASE WHEN {0} THEN true WHEN {1} THEN NULL ELSE false END", (any_row(tests), unknown), BOOL
    )


def reads_sensitive(sublink: Expr) -> bool:
    """Whether a subquery's result depends on a sensitive column of its own tables."""
    used = [node.condition for node in nodes(sublink) if isinstance(node, Filter | Join)]
    used += [
        column for node in nodes(sublink) if isinstance(node, Subquery) for column in node.select.columns
    ]
    used += [
        node.columns[at]
        for node in nodes(sublink)
        if isinstance(node, Select)
        for at, way in node.order
        if way
    ]
    outside = outside_columns(sublink)
    return any(column.sensitive and column not in outside for column in columns_in(tuple(used)))


def _may_be_null(value: Expr) -> bool:
    column = uncast(value)
    return not isinstance(column, ColumnValue) or column.nullable


def _quantified(operator: str, quantifier: str, values: list[Expr], rows: Rows) -> Expr:
    # Compared with a column of its own, each side gets the casts that PostgreSQL would give it.
    stand_ins = [
        written(Form.SAME, "{0}", (known(column),), known(column).type) for _, column in rows.columns
    ]
    tests = [call(operator, value, column) for value, column in zip(values, stand_ins, strict=True)]
    lefts, rights = zip(*(test.arguments for test in tests if isinstance(test, Call)), strict=True)
    if len(lefts) > 1 and any(each.type.kind == "citext" for each in lefts):
        raise Unsupported("a row with citext in it cannot be compared with a subquery", hint="Use EXISTS.")
    compare = operator_for(operator, *(each.type for each in lefts))
    sql = f"({placeholders(len(lefts))}) {compare} {quantifier} {{{len(lefts)}}}"
    return written(
        quantified(operator, quantifier), sql, (*lefts, Subquery(Select(rows.relation, rights), BOOL)), BOOL
    )


def _scalar(rows: Rows, scanner: Scanner, guarded: bool) -> Expr:
    """A second row is an error in PostgreSQL, and so NULL here."""
    value = known(rows.columns[0][1])
    if isinstance(rows.relation, Derived) and rows.relation.query is None and has_lookups(value):
        return value
    if not guarded or rows.given().everything:
        return Subquery(Select(rows.relation, (value,)), value.type)
    number = scanner.number()
    two = Derived(number, Select(rows.relation, (value,), limit=written("two", "2", (), INT8)))
    only = ExactAggregate(
        f"CASE WHEN count(*) = 1 THEN {'min({0})' if value.type.is_array else '(array_agg({0}))[1]'} END",
        (output_column(number, 0, value),),
        value.type,
        Ties.IGNORED,
    )
    check_orderable(value)  # Arrays of unlike shapes cannot be gathered.
    return Subquery(Select(two, (only,)), value.type)
