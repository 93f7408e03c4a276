"""Split one grouped query block in two: an aggregation, and the block that reads the aggregation's rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import TooLarge, Unsupported
from pgveil.rewriter.aggregates import bind_aggregate, groups_rows, is_aggregate, output_clauses
from pgveil.rewriter.expressions import bind, known
from pgveil.rewriter.plan import Aggregate, Aggregation, Expr
from pgveil.rewriter.rows import Rows
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax import children, column_reference, integer, output_name, strings, unwrap, walk
from pgveil.rewriter.types import Type

MAX_KEYS = 32
MAX_AGGREGATES = 100


def is_star(target: pb.ResTarget) -> bool:
    return strings(target.val.column_ref.fields)[-1:] == ("",)


def is_plain_distinct(select: pb.SelectStmt) -> bool:
    """SELECT DISTINCT, which is a GROUP BY on the select list. DISTINCT ON picks single rows."""
    return [node.WhichOneof("node") for node in select.distinct_clause] == [None]


class Grouping:
    """Changes `select` in place, so give it a copy where a refusal is not the end."""

    def __init__(self, select: pb.SelectStmt, rows: Rows, scope: Scope) -> None:
        self._select, self._rows, self._scope = select, rows, scope
        self._aggregates: list[Aggregate] = []
        self._name_outputs()
        targets = [target.res_target.val for target in select.target_list]
        nodes = list(self._key_syntax(select.group_clause)) if groups_rows(select) else targets
        self._key_kinds = {type(unwrap(node)) for node in nodes} - {pb.A_Const}
        self._is_grouped = bool(nodes)
        self.keys = tuple(dict.fromkeys(known(bind(node, scope)) for node in nodes))

    def split(self) -> tuple[Aggregation, list[tuple[str, Type]]]:
        """The aggregation and its columns. The caller puts it in the block's FROM, under the old alias."""
        select = self._select
        self._key_names = [self._key_name(key, at) for at, key in enumerate(self.keys)]
        outputs = {target.res_target.name for target in select.target_list}
        orderings = [*(sort.sort_by.node for sort in select.sort_clause), *select.distinct_clause]
        # In ORDER BY and DISTINCT ON, a bare name is an output column's before it is an input's.
        self._redirect([*select.target_list, *select.window_clause])
        self._redirect(node for node in orderings if _bare_name(node) not in outputs)
        select.ClearField("where_clause")
        if select.HasField("having_clause"):
            self._redirect([select.having_clause])
            select.where_clause.CopyFrom(select.having_clause)
        for clause in ("group_clause", "group_distinct", "having_clause"):
            select.ClearField(clause)
        if len(self.keys) > MAX_KEYS or len(self._aggregates) > MAX_AGGREGATES:
            raise TooLarge(
                f"a query may have {MAX_KEYS} group keys and {MAX_AGGREGATES} aggregates", hint="Split it up."
            )
        columns = [(name, key.type) for name, key in zip(self._key_names, self.keys, strict=True)]
        columns += [(_aggregate_name(at), each.type) for at, each in enumerate(self._aggregates)]
        keys = self.keys if self._is_grouped else None
        return Aggregation(self._rows.relation, keys, tuple(self._aggregates)), columns

    def _name_outputs(self) -> None:
        """Write out stars and implied names, which would change once aggregates become columns."""
        targets, names = [], [name for name, _ in self._scope.columns]
        for node in self._select.target_list:
            target = node.res_target
            if not is_star(target):
                targets.append(pb.ResTarget(name=output_name(target), val=target.val))
            elif len(set(names)) == len(names) and self._scope.covers(strings(target.val.column_ref.fields)):
                targets += [pb.ResTarget(name=name, val=column_reference(name)) for name in names]
            else:
                raise Unsupported("this * cannot be used in a grouped query", hint="List the columns.")
        del self._select.target_list[:]
        self._select.target_list.extend(pb.Node(res_target=target) for target in targets)

    def _key_syntax(self, nodes: Iterable[pb.Node]) -> Iterator[pb.Node]:
        targets = [target.res_target for target in self._select.target_list]
        for node in nodes:
            name, position = _bare_name(node), integer(node)
            if node.row_expr.row_format == pb.COERCE_IMPLICIT_CAST:
                yield from self._key_syntax(node.row_expr.args)
            elif position is not None:
                yield targets[position - 1].val
            elif name and self._scope.find([name]) is None:  # Here an input column's name comes first.
                yield next((target.val for target in targets if target.name == name), node)
            elif node.grouping_set.kind != pb.GROUPING_SET_EMPTY:
                yield node

    def _key_name(self, key: Expr, at: int) -> str:
        """A key that is a column keeps its name, since subqueries in the outer query may refer to it."""
        names = (name for name, _ in self._scope.columns if self._scope.find([name]) == key)
        return next(names, f"pgveil key {at}")

    def _redirect(self, messages: Iterable[Message]) -> None:
        """Point aggregate calls and group keys at the aggregation's columns."""
        for message in messages:
            if isinstance(message, pb.Node) and (name := self._column_for(message)):
                message.CopyFrom(column_reference(self._scope.alias, name))
            elif isinstance(message, pb.SelectStmt):
                self._check_subquery(message)
            else:
                self._redirect(children(message))

    def _column_for(self, node: pb.Node) -> str | None:
        syntax = unwrap(node)
        if is_aggregate(syntax):
            aggregate = bind_aggregate(syntax, self._rows, self._scope)
            if aggregate not in self._aggregates:
                self._aggregates.append(aggregate)
            return _aggregate_name(self._aggregates.index(aggregate))
        if isinstance(syntax, pb.GroupingFunc):
            raise Unsupported("GROUPING() is not supported", hint="Ask for each grouping separately.")
        value = self._scope.find(strings(syntax.fields)) if isinstance(syntax, pb.ColumnRef) else None
        if value is not None and value not in self.keys:
            raise Unsupported(
                "a column outside the aggregates is not one of the group keys",
                hint="Add it to GROUP BY, or write the key the same way in both places.",
            )
        if value is None and type(syntax) in self._key_kinds:
            with suppress(Unsupported):
                value = bind(node, self._scope)
        return self._key_names[self.keys.index(value)] if value is not None and value in self.keys else None

    def _check_subquery(self, subquery: pb.SelectStmt) -> None:
        """PostgreSQL gives an aggregate to the query whose columns it takes, even from inside a subquery."""
        names = {name for name, _ in self._scope.columns}
        for block in walk(subquery):
            if isinstance(block, pb.SelectStmt) and _may_borrow_aggregate(block, names, self._scope.alias):
                raise Unsupported(
                    "an aggregate in a subquery may belong to the query around it",
                    hint="Give the subquery's table an alias, and put it before each aggregated column.",
                )


def _may_borrow_aggregate(block: pb.SelectStmt, names: set[str], alias: str) -> bool:
    tables = {item.range_var.alias.aliasname or item.range_var.relname for item in block.from_clause}
    clauses = [*output_clauses(block), block.where_clause, *block.from_clause]
    calls = [each for clause in clauses for each in walk(clause, stop_at=pb.SelectStmt) if is_aggregate(each)]
    columns: Sequence[tuple[str, ...]] = [
        strings(each.fields) for call in calls for each in walk(call) if isinstance(each, pb.ColumnRef)
    ]
    return alias not in tables and any(
        (name[-2] == alias if len(name) > 1 else name[0] in names) for name in columns
    )


def _aggregate_name(at: int) -> str:
    return f"pgveil aggregate {at}"


def _bare_name(node: pb.Node) -> str | None:
    names = strings(node.column_ref.fields)
    return names[0] if len(names) == 1 else None
