"""A statement on declared tables, compiled: its inputs, and the outer SQL that reads them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.model.policy import Name, Table
from pgveil.model.release import Row
from pgveil.model.reliance import Reliance
from pgveil.rewriter.catalog import Context
from pgveil.rewriter.outer.cutter import Cutter, RowsRequested
from pgveil.rewriter.outer.flow import Flow
from pgveil.rewriter.outer.profile import count_of, write_out_profiles
from pgveil.rewriter.outer.whole import whole_query
from pgveil.rewriter.outer.withheld import reliances
from pgveil.rewriter.own_relations import Saved
from pgveil.rewriter.plan import Injected, Input, Public, Release, Select, Staged
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.relational.clauses import is_aggregate, output_clauses
from pgveil.rewriter.render import constant_rows
from pgveil.rewriter.syntax.statements import Statement
from pgveil.rewriter.syntax.template import Template, hole
from pgveil.rewriter.syntax.tree import (
    builtin_name,
    clone,
    deparse,
    integer,
    parse_one,
    strings,
    unwrap,
    walk,
)
from pgveil.rewriter.syntax.writes import filling_query, into_clause, is_temporary, quoted
from pgveil.rewriter.trees import nodes
from pgveil.rewriter.types import INTEGERS


@dataclass(frozen=True, slots=True)
class Query:
    inputs: Mapping[int, Input]  # In an order in which they can be computed.
    outer: Template
    reliances: Sequence[Reliance]  # What its later steps take for granted about releases.
    rows_withheld: bool  # It asked for private rows only to learn their columns.
    saved_reliances: Sequence[Reliance] = ()  # And what they take for granted about saved answers.
    sizes: Sequence[tuple[Name, int]] = ()  # The tables that it profiles, and the input that counts each.
    whole: Select | None = None  # All of it, if it reads only public tables and the source can run it.

    @property
    def has_figures(self) -> bool:
        return any(isinstance(each.origin, Release | Saved) for each in self.inputs.values())

    def fill(self, template: Template, rows: Mapping[int, Sequence[Row]]) -> str:
        """An input that is not among `rows` has none."""
        return template.fill(lambda at: constant_rows(self.inputs[at].types, rows.get(at, ())))


@dataclass(frozen=True, slots=True)
class Request:
    """A query, and the statement around it: DECLARE, COPY, EXPLAIN, CREATE TABLE, INSERT or none."""

    query: pb.Node
    text: str | None  # The query alone, if the statement is more than that.
    frame: tuple[str, str] = ("", "")
    explain: bool = False
    saves: pb.IntoClause | None = None  # The table that it makes.
    inserts: bool = False

    @property
    def made_table(self) -> str:
        """SQL for the quoted name of the table that it makes."""
        assert self.saves is not None
        table = self.saves.rel
        schema = literal("pg_temp" if is_temporary(table) else table.schemaname or None)
        names = f"COALESCE({schema}, current_schema, 'pg_temp'), {literal(table.relname)}"
        return f"pg_catalog.format('%I.%I', {names})"

    def wrap(self, sql: str) -> str:
        return sql.join(self.frame)


def open_request(statement: Statement) -> Request:
    if statement.write:
        return _filling(clone(statement.tree))
    if statement.is_query:
        return Request(statement.tree, None)
    match wrapper := unwrap(statement.tree):
        case pb.CopyStmt() if wrapper.HasField("relation"):
            columns = ", ".join(identifier(column.string.sval) for column in wrapper.attlist) or "*"
            table = identifier(*filter(None, (wrapper.relation.schemaname, wrapper.relation.relname)))
            query = parse_one(f"SELECT {columns} FROM {table}")
        case pb.CopyStmt() | pb.DeclareCursorStmt():
            query = wrapper.query
        case pb.ExplainStmt() if not wrapper.options and wrapper.query.HasField("select_stmt"):
            return Request(wrapper.query, deparse(wrapper.query), explain=True)
        case _:
            raise Unsupported(
                "EXPLAIN of a declared table takes a SELECT and no options", hint="Remove them."
            )
    return Request(query, deparse(query), statement.frame())


def _filling(tree: pb.Node) -> Request:
    """Of a statement that puts a query's rows into a table. It changes the tree."""
    query = clone(filling_query(tree) or tree)
    if tree.HasField("insert_stmt"):
        insert = tree.insert_stmt
        if insert.HasField("with_clause") and not query.select_stmt.HasField("with_clause"):
            query.select_stmt.with_clause.CopyFrom(insert.with_clause)
        insert.select_stmt.CopyFrom(parse_one(hole(0)))
        before, _, after = map(str, Template.of(deparse(tree)).pieces)
        return Request(query, deparse(query), (before, after), inserts=True)
    into = into_clause(unwrap(tree))
    assert into is not None
    if into.on_commit == pb.ONCOMMIT_DELETE_ROWS:
        raise Unsupported("an answer cannot be saved with ON COMMIT DELETE ROWS", hint="Use ON COMMIT DROP.")
    first = query.select_stmt
    while first.op != pb.SETOP_NONE:
        first = first.larg
    first.ClearField("into_clause")
    kind = "TEMPORARY TABLE" if is_temporary(into.rel) else "TABLE"
    columns = f"({', '.join(map(identifier, strings(into.col_names)))})" if into.col_names else ""
    ending = "ON COMMIT DROP" if into.on_commit == pb.ONCOMMIT_DROP else ""
    before = f"CREATE {kind} {quoted(into.rel)} {columns} {ending} AS "
    return Request(query, deparse(query), (before, ""), saves=into)


def compile_request(request: Request, context: Context) -> Query:
    query = compile_query(request.query, context, is_shown=not (request.saves or request.inserts))
    if request.inserts and query.has_figures:
        raise Unsupported(
            "an answer cannot be added to a table, which would forget its withheld groups and rough figures",
            hint="Save it with CREATE TABLE ... AS. Answers can be put together there, with UNION ALL.",
        )
    return query


def compile_query(original: pb.Node, context: Context, *, is_shown: bool = True) -> Query:
    """Requires: PostgreSQL accepts the query. Unless `is_shown`, its rows go into a table."""
    select = (query := _without_schemas(original, context)).select_stmt
    profiled = write_out_profiles(query, context)
    limit, unmatched = _count(select.limit_count), _never_true(select.where_clause)
    probe = limit == 0 or unmatched or (is_shown and limit == 1 and not _is_filtered(select))
    withheld = probe and isinstance(Cutter(context).private_rows(select, {}), RowsRequested)
    empty = limit == 0 or (unmatched and not _may_total_nothing(select))
    cutter = Cutter(context, without_rows=withheld or empty)
    cutter.cut(select, {})
    if withheld:
        select.limit_option = pb.LIMIT_OPTION_COUNT
        select.limit_count.CopyFrom(pb.Node(a_const=pb.A_Const(ival=pb.Integer(ival=0))))
    outer = Template.of(deparse(query))
    inputs = _needed(cutter.inputs, outer.holes)
    compiled = Query(inputs, outer, (), withheld, sizes=tuple(_sizes(profiled, cutter, inputs)))
    if (
        is_shown
        and not profiled
        and inputs
        and all(isinstance(each.origin, Public) for each in inputs.values())
    ):
        uncut = _without_schemas(original, context).select_stmt
        return replace(compiled, whole=whole_query(uncut, context, inputs.values()))
    # A list of groups may only be shown. In a table it would pass for all of them.
    traced = outer if is_shown else Template(("SELECT * FROM (", *outer.pieces, ") saved"))
    found = reliances(Flow(inputs, traced)) if compiled.has_figures else ()
    of_saved = [each for each in found if isinstance(inputs[each.input].origin, Saved)]
    return replace(
        compiled, reliances=[each for each in found if each not in of_saved], saved_reliances=of_saved
    )


def _sizes(
    tables: Sequence[Table], cutter: Cutter, inputs: Mapping[int, Input]
) -> Iterator[tuple[Name, int]]:
    """Cutting a question again gives the input that it already has."""
    for table in (each for each in tables if not each.definition):
        cutter.cut((count := parse_one(count_of(table))).select_stmt, {})
        for input_id in Template.of(deparse(count)).holes & inputs.keys():
            if isinstance(inputs[input_id].origin, Release | Public):
                yield table.name, input_id


def _count(node: pb.Node) -> int | None:
    """The number in a LIMIT or an OFFSET. Drivers cast it, and so does a parameter that is written out."""
    while node.HasField("type_cast") and builtin_name(node.type_cast.type_name.names) in (
        *INTEGERS,
        "numeric",
    ):
        node = node.type_cast.arg
    return integer(node)


def _needed(inputs: Sequence[Input], read: set[int]) -> dict[int, Input]:
    """Attempts that were given up have left inputs behind, which nobody should pay for."""
    for at in reversed(range(len(inputs))):
        if at in read:
            origin = inputs[at].origin
            read |= origin.query.holes if isinstance(origin, Staged) else set()
            read |= {node.input for node in nodes(origin) if isinstance(node, Injected)}
    return {at: inputs[at] for at in sorted(read)}


def _without_schemas(original: pb.Node, context: Context) -> pb.Node:
    """A copy with `schema.table.column` cut to `table.column`, since an input has only an alias."""
    messages = list(walk(query := clone(original)))
    meanings: set[tuple[str, str | None]] = {
        (each.aliasname, None) for each in messages if isinstance(each, pb.Alias)
    }
    for each in messages:
        if isinstance(each, pb.RangeVar) and not each.HasField("alias"):
            meanings.add((each.relname, each.schemaname or context.schemas.get(each.relname)))
    uses = Counter(name for name, _ in meanings)
    for each in messages:
        if isinstance(each, pb.ColumnRef) and len(each.fields) > 2:
            if uses[table := strings(each.fields)[-2]] > 1:
                raise Unsupported(
                    f'two things are called "{table}" in this query', hint="Give each an alias."
                )
            del each.fields[:-2]
    return query


def _may_total_nothing(select: pb.SelectStmt) -> bool:
    """Whether it could give a row though WHERE keeps none. A subquery can hold this block's aggregate."""
    if select.group_clause:
        return any(key.HasField("grouping_set") for key in select.group_clause)
    outputs = (message for clause in output_clauses(select) for message in walk(clause))
    return select.HasField("having_clause") or any(map(is_aggregate, outputs))


def _is_filtered(select: pb.SelectStmt) -> bool:
    """Then LIMIT 1 asks whether there is such a row, and no row would say that there is none."""
    for each in walk(select):
        if isinstance(each, pb.JoinExpr) and not _keeps_all(each.quals, is_join=True):
            return True
        if isinstance(each, pb.SelectStmt) and (
            not _keeps_all(each.where_clause, is_join=len(each.from_clause) > 1)
            or each.HasField("having_clause")
            or (each.HasField("limit_offset") and _count(each.limit_offset) != 0)
            or each.op in (pb.SETOP_INTERSECT, pb.SETOP_EXCEPT)
        ):
            return True
    return False


def _keeps_all(condition: pb.Node, *, is_join: bool) -> bool:
    """Whether it is absent, always true, or a join's plain equality of columns."""
    match unwrap(condition):
        case pb.A_Const() as constant:
            return constant.boolval.boolval
        case pb.BoolExpr(boolop=pb.AND_EXPR, args=conditions):
            return all(_keeps_all(each, is_join=is_join) for each in conditions)
        case pb.A_Expr(kind=pb.AEXPR_OP, name=[operator], lexpr=left, rexpr=right):
            if integer(left) is not None:
                return operator.string.sval == "=" and integer(left) == integer(right)
            return (
                is_join
                and operator.string.sval == "="
                and all(side.HasField("column_ref") for side in (left, right))
            )
    return not condition.WhichOneof("node")


def _never_true(condition: pb.Node) -> bool:
    """The ways in which tools write a WHERE that asks for the columns alone."""
    match unwrap(condition):
        case pb.A_Const() as constant:
            return constant.HasField("boolval") and not constant.boolval.boolval
        case pb.BoolExpr(boolop=pb.AND_EXPR, args=conditions):
            return any(map(_never_true, conditions))
        case pb.A_Expr(kind=pb.AEXPR_OP, name=[operator], lexpr=left, rexpr=right):
            numbers = integer(left), integer(right)
            return None not in numbers and operator.string.sval == ("<>" if numbers[0] == numbers[1] else "=")
    return False
