"""Which declared table a name stands for."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from postgast import pg_query_pb2 as pb

from pgveil.model.policy import Column, Name, Policy, Table
from pgveil.rewriter.own_relations import OwnRelations, SavedAnswer
from pgveil.rewriter.plan import Input
from pgveil.rewriter.quoting import identifier
from pgveil.rewriter.render import constant_rows
from pgveil.rewriter.syntax.profiles import profile_calls
from pgveil.rewriter.syntax.template import Template
from pgveil.rewriter.syntax.tree import parse_one, walk
from pgveil.rewriter.types import Type, column_type


def _own_view(name: str, comment: str, **types: str) -> Table:
    columns = tuple(Column(column, Name("pg_catalog", kind)) for column, kind in types.items())
    return Table(Name("pgveil", name), columns, ownership=None, comment=f"{comment} Reading it is free.")


_OWN_VIEWS = (
    _own_view(
        "my_budget",
        "Your privacy budget. queries_left is if each spends all of this session's pgveil.epsilon.",
        epsilon_limit="numeric",
        epsilon_spent="numeric",
        queries_left="int8",
        lifetime_epsilon="numeric",
        renews_at="timestamptz",
        expires="timestamptz",
        percent_left="numeric",
        ceiling_epsilon="numeric",
        budget_period="text",
        fullest_epsilon="numeric",
    ),
    _own_view(
        "my_history",
        "Your latest charges. rho is what each cost. epsilon and ceiling_rho are the most that it could.",
        at="timestamptz",
        query="text",
        epsilon="numeric",
        rho="numeric",
        kind="text",
        tables="text",
        reused="bool",
        ceiling_rho="numeric",
    ),
)


def typed_columns(table: Table) -> list[Column]:
    """Those whose types the stage needs: the visible ones, and hidden enums that the row filter names."""
    condition = table.row_filter or ""
    return [*table.columns, *(each for each in table.hidden_columns if _casts_to(condition, each.type))]


def _casts_to(sql: str, name: Name) -> bool:
    """`sql` is as PostgreSQL prints it. It is not parsed here, where a failure would close every table."""
    schema, bare = (f"({re.escape(part)}|{re.escape(identifier(part))})" for part in name)
    return bool(re.search(rf"::{schema}\.{bare}(?![\w$])", sql))


class Undescribed(Exception):
    """Only the stage can type this query. Have it described, and compile again."""

    def __init__(self, sql: str) -> None:
        self.sql = sql


class Catalog:
    """The tables that exist for analysts."""

    def __init__(self, policy: Policy) -> None:
        self.tables = {**policy.tables, **{view.name: view for view in _OWN_VIEWS}}
        self.bare_names = frozenset(name.name for name in self.tables)
        columns = (column for table in self.tables.values() for column in typed_columns(table))
        types = {column_type(each) for each in columns if each.type.schema != "pg_catalog"}
        enums = [(Name(each.enum_schema, each.name), each) for each in types if each.enum_schema]
        bare = [name.name for name, _ in enums]
        self.enums: dict[tuple[str, ...], Type] = dict(enums)
        self.enums |= {(name.name,): each for name, each in enums if bare.count(name.name) == 1}


@dataclass(frozen=True, slots=True)
class Context:
    """All that the meaning of a statement depends on."""

    catalog: Catalog
    schemas: Mapping[str, str | None]  # Where the session's search_path finds each bare name.
    parameters: Sequence[Type]
    descriptions: Mapping[str, Sequence[tuple[str, Type]]] = field(default_factory=dict)  # By SQL.
    own: OwnRelations = field(default_factory=OwnRelations)

    def describe(self, query: Template, inputs: Sequence[Input]) -> Sequence[tuple[str, Type]]:
        sql = query.fill(lambda at: constant_rows(inputs[at].types, ()))
        if sql not in self.descriptions:
            raise Undescribed(sql)
        return self.descriptions[sql]

    def table(self, reference: pb.RangeVar) -> Table | None:
        """A declared table, or a view that reaches one."""
        name = self._name(reference)
        return self.catalog.tables.get(name) or self.own.view(name)

    def saved(self, reference: pb.RangeVar, ctes: Container[str] = ()) -> SavedAnswer | None:
        is_cte = not reference.schemaname and reference.relname in ctes
        return None if is_cte else self.own.saved(self._name(reference))

    def shows_ordered_view(self, select: pb.SelectStmt) -> bool:
        """Whether its rows come in the order that one of the analyst's views gives them."""
        if len(select.from_clause) != 1 or select.sort_clause or select.group_clause:
            return False
        if not (view := self.own.view(self._name(select.from_clause[0].range_var))):
            return False
        inner = parse_one(view.definition or "").select_stmt
        return bool(inner.sort_clause) or self.shows_ordered_view(inner)

    def needs_engine(self, tree: pb.Node) -> bool:
        """Whether it names anything that the stage cannot read by itself."""
        references = [message for message in walk(tree) if isinstance(message, pb.RangeVar)]
        references += [call.table for call in profile_calls(tree)]
        return any(self.table(reference) or self.saved(reference) for reference in references)

    def _name(self, reference: pb.RangeVar) -> Name:
        return Name(reference.schemaname or self.schemas.get(reference.relname) or "", reference.relname)
