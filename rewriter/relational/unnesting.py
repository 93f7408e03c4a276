"""unnest of an array that a row holds, in FROM or in the select list. A large array gives no rows."""

from collections.abc import Iterable
from dataclasses import replace

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Function
from pgveil.rewriter.plan import ColumnValue, Expr, Unnested
from pgveil.rewriter.relational import joins, layers
from pgveil.rewriter.relational.clauses import groups_rows, is_plain_distinct, output_clauses
from pgveil.rewriter.relational.dependencies import TableGroup
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scalar.calls import apply
from pgveil.rewriter.scalar.expressions import bind
from pgveil.rewriter.scalar.guards import small_array, when
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, integer, output_name, strings, walk, without_positions
from pgveil.rewriter.trees import columns_in
from pgveil.rewriter.types import INT8

_SMALL = Function("small", ("array",), "array", "{0}", when(small_array("{0}"), "{0}"))


def unnest_in_from(item: pb.Node, lateral: Scope | None, scanner: Scanner) -> Rows | None:
    """None if the item is something else, or reads no column and so is the stage's to compute."""
    function = item.range_function
    calls = [each.list.items[0].func_call for each in function.functions]
    if not lateral or len(calls) != 1 or calls[0] not in _unnests(calls):
        return None
    return _elements(calls[0], function.alias.aliasname or "unnest", function.ordinality, lateral, scanner)


def with_listed_unnest(select: pb.SelectStmt, rows: Rows, scope: Scope, scanner: Scanner) -> Rows:
    """Join the elements to private rows, if PostgreSQL computes nothing between WHERE and the unnest."""
    listed = _group_keys(select, scope) if groups_rows(select) else select.target_list
    calls = {_key(call): call for call in _unnests(listed)}
    if not calls or not (rows.owners or rows.tied):
        return rows
    messages = (each for clause in output_clauses(select) for each in walk(clause, stop_at=pb.SelectStmt))
    has_window = any(isinstance(each, pb.FuncCall) and each.HasField("over") for each in messages)
    picks_first = bool(select.distinct_clause) and not is_plain_distinct(select)
    if len(calls) > 1 or (not groups_rows(select) and (has_window or picks_first)):
        raise _misplaced()
    ((key, call),) = calls.items()
    elements = _elements(call, "", False, scope, scanner)
    return joins.inner(rows, replace(elements, columns=[], tables={key: elements.columns}))


def listed_element(node: pb.Node, scope: Scope) -> Expr | None:
    """What an unnest in the select list stands for, after `with_listed_unnest`."""
    if not _is_unnest(node.func_call):
        return None
    if not (columns := scope.tables.get(_key(node.func_call))):
        raise _misplaced()
    return columns[0][1]


def _elements(call: pb.FuncCall, name: str, with_places: bool, scope: Scope, scanner: Scanner) -> Rows:
    array = bind(call.args[0], scope)
    if len(call.args) > 1 or not array.type.is_array:
        given = "several arrays" if len(call.args) > 1 else array.type.label
        raise Unsupported(
            f"unnest of {given} is not supported on private rows",
            hint="Unnest one array of numbers, text or dates. WITH ORDINALITY gives a subscript for another.",
        )
    number, sensitive = scanner.number(), any(column.sensitive for column in columns_in(array))
    element = ColumnValue(number, "c0", replace(array.type.element, modifiers=()), sensitive=sensitive)
    place = ColumnValue(number, "c1", INT8, nullable=False, sensitive=sensitive)
    columns = [(name, element), ("ordinality", place)] if with_places else [(name, element)]
    table_group = TableGroup(frozenset({number}), (frozenset({place}),))
    rows = Rows(Unnested(number, apply(_SMALL, [array], array.type)), columns, (table_group,))
    return layers.project(rows, scanner, lateral=True)


def _group_keys(select: pb.SelectStmt, scope: Scope) -> list[pb.Node]:
    """As written, with the select list's columns in place of their positions and names."""
    keys = list(select.group_clause)
    names = {strings(key.column_ref.fields) for key in keys}
    for position, target in enumerate(select.target_list, 1):
        name = (output_name(target.res_target),)
        if position in map(integer, select.group_clause) or (name in names and not scope.find(name)):
            keys.append(target)
    return keys


def _unnests(roots: Iterable[Message]) -> list[pb.FuncCall]:
    """Those that read a column."""
    messages = (each for root in roots for each in walk(root, stop_at=pb.SelectStmt))
    calls = (each for each in messages if isinstance(each, pb.FuncCall) and _is_unnest(each))
    return [
        call
        for call in calls
        if any(isinstance(each, pb.ColumnRef) for each in walk(call, stop_at=pb.SelectStmt))
    ]


def _is_unnest(call: pb.FuncCall) -> bool:
    return builtin_name(call.funcname) == "unnest"


def _key(call: pb.FuncCall) -> str:
    """A name for the elements that no table can have."""
    return f"\0{without_positions(call.args[0])}"


def _misplaced() -> Unsupported:
    return Unsupported(
        "unnest cannot stand here on private rows",
        hint="Move it to FROM, as in FROM posts, unnest(tags) AS tag.",
    )
