"""Which declared table a name stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from postgast import pg_query_pb2 as pb

from pgveil.model.policy import Column, Name, Policy, Table
from pgveil.rewriter.syntax import walk
from pgveil.rewriter.types import Type, column_type

MY_BUDGET = Table(
    Name("pgveil", "my_budget"),
    (
        Column("epsilon_limit", Name("pg_catalog", "numeric")),
        Column("epsilon_spent", Name("pg_catalog", "numeric")),
        Column("queries_left", Name("pg_catalog", "int8"), comment="At this session's pgveil.epsilon"),
    ),
    ownership=None,
    comment="Your privacy budget. Reading it is free.",
)


class Catalog:
    """The tables that exist for analysts."""

    def __init__(self, policy: Policy) -> None:
        self.tables = {**policy.tables, MY_BUDGET.name: MY_BUDGET}
        self.bare_names = frozenset(name.name for name in self.tables)
        types = {column_type(column) for table in self.tables.values() for column in table.columns}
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

    def table(self, reference: pb.RangeVar) -> Table | None:
        schema = reference.schemaname or self.schemas.get(reference.relname)
        return self.catalog.tables.get(Name(schema, reference.relname)) if schema else None

    def tables_in(self, tree: pb.Node) -> list[Table]:
        references = (message for message in walk(tree) if isinstance(message, pb.RangeVar))
        return [table for reference in references if (table := self.table(reference))]
