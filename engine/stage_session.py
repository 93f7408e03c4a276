"""What the engine needs of the analyst's session on the stage, where PostgreSQL reads their SQL."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pgveil.model.policy import Name
from pgveil.model.release import Row, Value
from pgveil.rewriter.own_relations import Description
from pgveil.rewriter.plan import Constant


@dataclass(frozen=True, slots=True)
class SessionState:
    settings: Mapping[str, str]
    transaction_began: float  # Both in seconds since 1970.
    statement_began: float
    timeout: float | None  # statement_timeout, in seconds.
    schemas: Mapping[str, str | None]  # Where the search path finds each table.
    relations: Sequence[Description] | None = None  # The analyst's own, of those names and read by those.


@dataclass(frozen=True, slots=True)
class ResultColumn:
    name: str
    type_oid: int
    typmod: int
    enum: Name | None  # An enum goes by its name, since it has another OID on each server.


class StageSession(Protocol):
    """Serves one statement. Every query that it runs may use that statement's parameters.

    The analyst can see whatever it runs, so it is given only public and noisy values.
    """

    @property
    def parameters(self) -> bytes:
        """The parameters' values, in any form in which equal bytes mean equal values."""

    @property
    def parameter_types(self) -> Sequence[int]:
        """Their OIDs. Requires: `session_state` has been called."""

    @property
    def result_types(self) -> Sequence[int]:
        """The OIDs of the query's columns. Requires: it has been prepared."""

    async def prepared(self, name: str) -> tuple[str, list[str]] | None:
        """The text and the parameter types of one of the session's prepared statements."""

    async def session_state(self, tables: Iterable[str], settings: Iterable[str]) -> SessionState: ...

    async def check(self, query: str) -> None:
        """Raise PostgreSQL's own error, if it has one, for a query inside a larger statement."""

    async def columns_of(self, subquery: str) -> Sequence[ResultColumn]: ...

    async def evaluate(self, query: str, columns: int, most_rows: int) -> Sequence[Row]:
        """Run a query that has so many columns, and give at most so many rows."""

    async def rehearse(self, outer: str, constants: Sequence[Constant]) -> dict[Constant, Value]:
        """Plan the outer query and evaluate the constants, so that their errors come before the charge."""
