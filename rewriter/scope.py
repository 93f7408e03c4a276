"""What the names in one query block stand for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.ownership import Owner
from pgveil.rewriter.plan import Expr
from pgveil.rewriter.types import Type

Columns = Sequence[tuple[str, Expr]]


@dataclass(frozen=True, slots=True)
class Scope:
    """PostgreSQL has already accepted the statement, so a name that is not found is one we cannot follow."""

    columns: Columns  # What a bare name or a bare star can mean.
    tables: Mapping[str, Columns]
    parameters: Sequence[Type]
    enums: Mapping[tuple[str, ...], Type]  # By each name that a cast may use.
    owners: tuple[Owner, ...] = ()  # Whose rows are in reach, here and in the blocks around.
    parent: "Scope | None" = None
    # For what an expression cannot bind by itself: subqueries, aggregates and windows.
    bind_special: Callable[[pb.Node, "Scope"], Expr | None] = lambda *_: None

    def candidates(self, names: Sequence[str]) -> Columns | None:
        """The columns among which a name or a star looks in this block."""
        return self.columns if len(names) == 1 else self.tables.get(names[-2])

    def find(self, names: Sequence[str]) -> Expr | None:
        return next((value for name, value in self.candidates(names) or () if name == names[-1]), None)

    def column(self, names: Sequence[str]) -> Expr:
        if (value := self.find(names)) is not None:
            return value
        if self.parent and (len(names) == 1 or names[-2] not in self.tables):
            return self.parent.column(names)
        raise Unsupported(
            f'"{".".join(name or "*" for name in names)}" is a whole row, a system column, or a column of '
            "a query around an aggregate across people",
            hint="Name plain columns. In place of a correlated aggregate, GROUP BY the key and join to that.",
        )
