"""Cut a query into inputs, which the proxy computes, and the outer query, which the stage runs over them."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from google.protobuf.message import Message
from postgast import pg_query_pb2 as pb

from pgveil.model.errors import ClientError, Forbidden, Unsupported
from pgveil.model.policy import Table
from pgveil.rewriter.aggregates import groups_rows
from pgveil.rewriter.catalog import MY_BUDGET, Context
from pgveil.rewriter.expressions import bind, bind_condition, known
from pgveil.rewriter.grouping import Grouping, is_plain_distinct, is_star
from pgveil.rewriter.plan import (
    ColumnValue,
    Expr,
    Filter,
    NoRows,
    Origin,
    OwnBudget,
    PublicAggregation,
    PublicRows,
    Release,
)
from pgveil.rewriter.rows import Rows, scan
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax import children, integer, output_name, strings, unwrap, walk
from pgveil.rewriter.template import hole
from pgveil.rewriter.types import Type


class RowsRequested(Forbidden):
    def __init__(self, table: str) -> None:
        super().__init__(
            f'rows of "{table}" are private',
            hint="Ask for aggregates across people, such as count(*), sum or avg, with or without GROUP BY.",
        )


@dataclass(frozen=True, slots=True)
class Input:
    origin: Origin
    columns: Sequence[tuple[str, Type]]


@dataclass(frozen=True, slots=True)
class _Private:
    """Private rows on their way up. They are bound only if an aggregate takes them, or else refused."""

    bind: Callable[[], Rows]
    refusal: ClientError

    def through(self, construct: str, hint: str) -> "_Private":
        def refuse() -> NoReturn:
            raise Unsupported(f"{construct} is not supported on private rows", hint=hint)

        return _Private(refuse, self.refusal)


_Ctes = Mapping[str, _Private | None]

_ONE_TABLE = (
    "Aggregate one private table at a time. The answers can be joined to each other and to public tables."
)


class Cutter:
    """Changes the tree in place: each input becomes a hole."""

    def __init__(self, query: pb.Node, context: Context, *, without_rows: bool = False) -> None:
        self.inputs: list[Input] = []
        self._context, self._without_rows = context, without_rows
        self._numbers = itertools.count(1)
        self._mentions = _mentioned_names(query)
        self._visit([query], {})

    def _visit(self, messages: Iterable[Message], ctes: _Ctes) -> None:
        """Cut the queries in places where private rows cannot go."""
        for message in messages:
            if not isinstance(message, pb.SelectStmt):
                self._visit(children(message), ctes)
            elif private := self._select(message, ctes):
                raise private.refusal

    def _select(self, select: pb.SelectStmt, ctes: _Ctes) -> _Private | None:
        ctes = self._with(select, ctes)
        if select.op != pb.SETOP_NONE:
            sides = [
                side for side in (self._select(select.larg, ctes), self._select(select.rarg, ctes)) if side
            ]
            if sides:
                return sides[0].through(
                    "UNION, INTERSECT or EXCEPT", "Aggregate each side, and combine the answers."
                )
        elif (rows := self._lone_public_table(select, ctes)) is not None:
            self._push_down(select, rows)
        elif sources := [source for item in select.from_clause if (source := self._from(item, ctes))]:
            source = sources[0] if len(select.from_clause) == 1 else sources[0].through("a join", _ONE_TABLE)
            if not (groups_rows(select) or is_plain_distinct(select)):
                return _Private(lambda: self._project(select, source.bind()), source.refusal)
            if private := self._release(select, source.bind()):
                return private
        done = ("with_clause", "from_clause", "larg", "rarg")
        for field, value in select.ListFields():
            if field.message_type and field.name not in done:
                self._visit([value] if isinstance(value, Message) else value, ctes)
        return None

    def _with(self, select: pb.SelectStmt, outer: _Ctes) -> _Ctes:
        """CTEs that yield private rows leave the outer query, and become part of whatever reads them."""
        clause, ctes = select.with_clause, dict(outer)
        definitions = [node.common_table_expr for node in clause.ctes]
        if clause.recursive:
            ctes |= dict.fromkeys(definition.ctename for definition in definitions)
            self._visit(definitions, ctes)
            return ctes
        for definition in definitions:
            private = self._select(definition.ctequery.select_stmt, ctes)
            ctes[definition.ctename] = private and _aliased(
                private, definition.ctename, definition.aliascolnames
            )
        for at in reversed(range(len(definitions))):
            if ctes[definitions[at].ctename]:
                del clause.ctes[at]
        if not clause.ctes:
            select.ClearField("with_clause")
        return ctes

    def _from(self, item: pb.Node, ctes: _Ctes) -> _Private | None:
        match syntax := unwrap(item):
            case pb.RangeVar() if not syntax.schemaname and syntax.relname in ctes:
                private = ctes[syntax.relname]
            case pb.RangeVar() if table := self._context.table(syntax):
                if table.ownership is None or self._without_rows:
                    self._read_whole(item, table)
                    return None
                private = _Private(lambda: self._scan(table, syntax), RowsRequested(syntax.relname))
            case pb.RangeSubselect():
                private = self._select(syntax.subquery.select_stmt, ctes)
            case pb.JoinExpr():
                if sides := [
                    side for side in (self._from(syntax.larg, ctes), self._from(syntax.rarg, ctes)) if side
                ]:
                    return sides[0].through("a join", _ONE_TABLE)
                self._visit([syntax.quals], ctes)
                return None
            case pb.RangeTableSample() if self._context.table(syntax.relation.range_var):
                raise Unsupported("TABLESAMPLE is not supported", hint="Remove it.")
            case _:
                self._visit([syntax], ctes)
                return None
        return private and _aliased(private, syntax.alias.aliasname, syntax.alias.colnames)

    def _scan(self, table: Table, reference: pb.RangeVar) -> Rows:
        return scan(table, not reference.inh, self._context.catalog.tables, self._numbers)

    def _scope(self, rows: Rows) -> Scope:
        return Scope(rows.alias, rows.columns, self._context.parameters, self._context.catalog.enums)

    def _filter(self, select: pb.SelectStmt, rows: Rows) -> Rows:
        if not select.HasField("where_clause"):
            return rows
        return replace(
            rows, relation=Filter(rows.relation, bind_condition(select.where_clause, self._scope(rows)))
        )

    def _project(self, select: pb.SelectStmt, rows: Rows) -> Rows:
        """A subquery's private rows. Without a LIMIT, their order means nothing."""
        if select.HasField("limit_count") or select.HasField("limit_offset") or select.distinct_clause:
            raise Unsupported(
                "LIMIT, OFFSET or DISTINCT ON is not supported on private rows",
                hint="One person's rows could push out another's. Filter with WHERE, or limit the answer.",
            )
        scope, columns = self._scope(rows), list[tuple[str, Expr]]()
        for target in (node.res_target for node in select.target_list):
            if is_star(target) and scope.covers(strings(target.val.column_ref.fields)):
                columns += rows.columns
            else:
                columns.append((output_name(target), known(bind(target.val, scope))))
        for sort in select.sort_clause:  # A function that returns a set would add rows from here too.
            if not sort.sort_by.node.HasField("column_ref"):
                bind(sort.sort_by.node, scope)
        return replace(self._filter(select, rows), columns=columns)

    def _release(self, select: pb.SelectStmt, rows: Rows) -> _Private | None:
        assert rows.owner is not None
        grouping = Grouping(select, self._filter(select, rows), self._scope(rows))
        if any(key <= set(grouping.keys) for key in rows.personal_keys):
            refusal = Forbidden(
                "this query groups by single people",
                hint="Group by something that many people share. Aggregates across people are allowed.",
            )
            return _Private(lambda: rows, refusal).through(
                "an aggregate of per-person aggregates",
                "Ask for a ratio, such as sum(x) / count(DISTINCT person).",
            )
        aggregation, columns = grouping.split()
        self._replace(select.from_clause[0], rows.alias, Input(Release(aggregation, rows.owner), columns))
        return None

    def _lone_public_table(self, select: pb.SelectStmt, ctes: _Ctes) -> Rows | None:
        if len(select.from_clause) != 1 or self._without_rows:
            return None
        reference = select.from_clause[0].range_var
        table = (
            None if not reference.schemaname and reference.relname in ctes else self._context.table(reference)
        )
        if table is None or table.ownership or table is MY_BUDGET:
            return None
        return _renamed(self._scan(table, reference), reference.alias.aliasname, reference.alias.colnames)

    def _push_down(self, select: pb.SelectStmt, rows: Rows) -> None:
        """Let the source do as much of a public block as the plan can express. The stage does the rest."""
        limit = None
        with suppress(Unsupported):
            rows = self._filter(select, rows)
            select.ClearField("where_clause")
            if groups_rows(select):
                attempt = pb.SelectStmt()
                attempt.CopyFrom(select)
                aggregation, columns = Grouping(attempt, rows, self._scope(rows)).split()
                select.CopyFrom(attempt)
                self._replace(
                    select.from_clause[0], rows.alias, Input(PublicAggregation(aggregation), columns)
                )
                return
            limit = _rows_needed(select)
        self._read_columns(select.from_clause[0], rows, limit)

    def _read_whole(self, item: pb.Node, table: Table) -> None:
        reference = item.range_var
        rows = _renamed(self._scan(table, reference), reference.alias.aliasname, reference.alias.colnames)
        if self._without_rows or table is MY_BUDGET:
            origin = NoRows() if self._without_rows else OwnBudget()
            self._replace(
                item, rows.alias, Input(origin, [(name, value.type) for name, value in rows.columns])
            )
        else:
            self._read_columns(item, rows, None)

    def _read_columns(self, item: pb.Node, rows: Rows, limit: int | None) -> None:
        every = self._mentions is None or (rows.alias,) in self._mentions
        used = [
            (name, value)
            for name, value in rows.columns
            if isinstance(value, ColumnValue) and (every or (name,) in (self._mentions or ()))
        ]
        origin = PublicRows(rows.relation, tuple(value for _, value in used), limit)
        self._replace(item, rows.alias, Input(origin, [(name, value.type) for name, value in used]))

    def _replace(self, item: pb.Node, alias: str, new: Input) -> None:
        subselect = pb.RangeSubselect(subquery=hole(len(self.inputs)), alias=pb.Alias(aliasname=alias))
        item.CopyFrom(pb.Node(range_subselect=subselect))
        self.inputs.append(new)


def _renamed(rows: Rows, alias: str, column_aliases: Iterable[pb.Node]) -> Rows:
    names = strings(column_aliases)
    columns = [
        (names[at] if at < len(names) else name, value) for at, (name, value) in enumerate(rows.columns)
    ]
    return replace(rows, alias=alias or rows.alias, columns=columns)


def _aliased(private: _Private, alias: str, column_aliases: Sequence[pb.Node]) -> _Private:
    return _Private(lambda: _renamed(private.bind(), alias, column_aliases), private.refusal)


def _mentioned_names(query: pb.Node) -> set[tuple[str, ...]] | None:
    """Every name that could be a column's or a whole row's. None if columns are used without naming them."""
    names: set[tuple[str, ...]] = set()
    for message in walk(query):
        match message:
            case pb.A_Star() | pb.JoinExpr(is_natural=True):
                return None
            case pb.JoinExpr() if message.alias.colnames:
                return None
            case pb.JoinExpr():
                names.update((name,) for name in strings(message.using_clause))
            case pb.ColumnRef():
                names.add(strings(message.fields)[-1:])
    return names


def _rows_needed(select: pb.SelectStmt) -> int | None:
    """The LIMIT, where any rows will do and each gives one row of the answer."""
    plain = all(target.res_target.val.HasField("column_ref") for target in select.target_list)
    if not plain or select.sort_clause or select.distinct_clause or select.HasField("limit_offset"):
        return None
    limit = integer(select.limit_count)
    return limit if limit is None else max(0, limit)
