"""A statement on declared tables, compiled: its inputs, and the outer SQL that reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.model.release import Row
from pgveil.rewriter.aggregates import groups_rows, is_aggregate
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.cutter import Cutter, Input, RowsRequested
from pgveil.rewriter.plan import Release
from pgveil.rewriter.quoting import identifier, text_array
from pgveil.rewriter.statements import Statement
from pgveil.rewriter.syntax import clone, deparse, integer, parse, unwrap, walk
from pgveil.rewriter.template import Template, hole


@dataclass(frozen=True, slots=True)
class Query:
    inputs: Sequence[Input]
    outer: Template
    totals_groups: bool  # It aggregates or ranks groups, of which some may be withheld.
    rows_withheld: bool  # It asked for private rows only to learn their columns.

    def over(self, rows: Sequence[Sequence[Row]]) -> str:
        """The outer query, with these rows for each input."""
        return self.outer.fill(
            [inject(each, its_rows) for each, its_rows in zip(self.inputs, rows, strict=True)]
        )


@dataclass(frozen=True, slots=True)
class Request:
    """A query, and the statement around it: DECLARE, COPY, EXPLAIN or none."""

    query: pb.Node
    text: str | None  # The query alone, if the statement is more than that.
    wrapper: Template | None = None
    explain: bool = False

    def wrap(self, sql: str) -> str:
        return self.wrapper.fill([sql]) if self.wrapper else sql


def open_request(statement: Statement) -> Request:
    if statement.tree.HasField("select_stmt"):
        return Request(statement.tree, None)
    tree = clone(statement.tree)
    match wrapper := unwrap(tree):
        case pb.CopyStmt() if wrapper.HasField("relation"):
            columns = ", ".join(identifier(column.string.sval) for column in wrapper.attlist) or "*"
            table = identifier(*filter(None, (wrapper.relation.schemaname, wrapper.relation.relname)))
            query = parse(f"SELECT {columns} FROM {table}")[0].stmt
            wrapper.ClearField("relation")
            wrapper.ClearField("attlist")
        case pb.CopyStmt() | pb.DeclareCursorStmt():
            query = clone(wrapper.query)
        case pb.ExplainStmt() if not wrapper.options and wrapper.query.HasField("select_stmt"):
            return Request(wrapper.query, deparse(wrapper.query), explain=True)
        case _:
            raise Unsupported(
                "EXPLAIN of a declared table takes a SELECT and no options", hint="Remove them."
            )
    wrapper.query.CopyFrom(hole(0))
    return Request(query, deparse(query), Template(tree))


def compile_query(query: pb.Node, context: Context) -> Query:
    """Requires: PostgreSQL accepts the query."""
    select = query.select_stmt
    limit = integer(select.limit_count)
    if limit == 0 or (_never_true(select.where_clause) and not groups_rows(select)):
        return _cut(query, context, without_rows=True)
    try:
        return _cut(query, context)
    except RowsRequested:
        if limit != 1:
            raise
        return _cut(query, context, without_rows=True)


def _cut(original: pb.Node, context: Context, *, without_rows: bool = False) -> Query:
    query = clone(original)
    select = query.select_stmt
    inputs = Cutter(query, context, without_rows=without_rows).inputs
    if without_rows:
        select.limit_option = pb.LIMIT_OPTION_COUNT
        select.limit_count.CopyFrom(pb.Node(a_const=pb.A_Const(ival=pb.Integer(ival=0))))
    combines = False
    for message in walk(query):
        combines |= is_aggregate(message) or isinstance(message, pb.WindowDef)
        if isinstance(message, pb.ColumnRef) and len(message.fields) > 2:
            del message.fields[:-2]  # An input has an alias, but no schema.
    grouped = any(isinstance(each.origin, Release) and each.origin.aggregation.keys for each in inputs)
    asks_for_rows = without_rows and not groups_rows(original.select_stmt)
    withheld = asks_for_rows and any(table.ownership for table in context.tables_in(original))
    return Query(inputs, Template(query), combines and grouped, withheld)


def _never_true(condition: pb.Node) -> bool:
    """The ways in which tools write a WHERE that asks for the columns alone."""
    match unwrap(condition):
        case pb.A_Const() as constant:
            return constant.HasField("boolval") and not constant.boolval.boolval
        case pb.A_Expr(kind=pb.AEXPR_OP, name=[operator], lexpr=left, rexpr=right):
            numbers = integer(left), integer(right)
            return None not in numbers and operator.string.sval == ("<>" if numbers[0] == numbers[1] else "=")
    return False


def inject(into: Input, rows: Sequence[Row]) -> str:
    """A subquery that yields these rows."""
    columns = [
        f"c{at}::{kind.sql}{kind.collate} AS {identifier(name)}"
        for at, (name, kind) in enumerate(into.columns)
    ]
    arrays = [f"pg_catalog.unnest({text_array(row[at] for row in rows)})" for at in range(len(columns))]
    functions = ", ".join([f"pg_catalog.generate_series(1, {len(rows)})", *arrays])
    names = ", ".join(["n", *(f"c{at}" for at in range(len(columns)))])
    return f"SELECT {', '.join(columns)} FROM ROWS FROM ({functions}) AS injected({names})"
