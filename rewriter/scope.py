"""What the names in one query block stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pgveil.model.errors import Unsupported
from pgveil.rewriter.plan import Expr
from pgveil.rewriter.types import Type


@dataclass(frozen=True, slots=True)
class Scope:
    """PostgreSQL has already accepted the statement, so a name that is not found is one we cannot follow."""

    alias: str
    columns: Sequence[tuple[str, Expr]]
    parameters: Sequence[Type]
    enums: Mapping[tuple[str, ...], Type]  # By each name that a cast may use.

    def covers(self, names: Sequence[str]) -> bool:
        return len(names) == 1 or names[-2] == self.alias

    def find(self, names: Sequence[str]) -> Expr | None:
        if self.covers(names):
            return next((value for name, value in self.columns if name == names[-1]), None)
        return None

    def column(self, names: Sequence[str]) -> Expr:
        if (value := self.find(names)) is None:
            raise Unsupported(
                f'"{".".join(name or "*" for name in names)}" is not a column of {self.alias}',
                hint="Whole rows, and columns of an enclosing query, cannot be used below an aggregate.",
            )
        return value
