"""The rows of a query's inputs, as they become known."""

from collections.abc import Awaitable, Callable, Sequence

from pgveil.engine.source import Source
from pgveil.engine.statement import MAX_INPUT_ROWS, ExecutionPlan, PrivateStatement
from pgveil.model.errors import TooLarge
from pgveil.model.release import Row
from pgveil.rewriter.plan import OwnView, Release, Staged

# Runs a query of so many columns on the stage, and gives at most so many rows.
Evaluate = Callable[[str, int, int], Awaitable[Sequence[Row]]]


class Inputs:
    def __init__(
        self, statement: PrivateStatement, plan: ExecutionPlan, source: Source, evaluate: Evaluate
    ) -> None:
        self._statement, self._plan, self._source, self._evaluate = statement, plan, source, evaluate
        self.rows: dict[int, Sequence[Row]] = {}
        self.public: dict[int, Sequence[Row]] = {}
        self.pending = dict(statement.query.inputs)  # In order: releases, and what waits for them.

    async def read_public(self) -> None:
        """Everything that needs no charge."""
        if self._plan.public:
            async with self._statement.reader(self._source) as reader:
                for at, sql in self._plan.public.items():
                    self._keep(at, await reader.read_public(sql))
        for at, each in self.pending.items():
            if isinstance(each.origin, Staged) and each.origin.query.holes <= self.rows.keys():
                await self.derive(at)
        self.public = dict(self.rows)
        self.pending = {at: each for at, each in self.pending.items() if at not in self.public}

    async def derive(self, at: int) -> Sequence[Row]:
        """An input that is not a release. Requires: those before it are known."""
        each, rows = self._statement.query.inputs[at], list[Row]()
        if isinstance(each.origin, Staged):
            sql = self._statement.query.fill(each.origin.query, self.rows)
            rows += await self._evaluate(sql, len(each.types), MAX_INPUT_ROWS + 1)
        elif isinstance(each.origin, OwnView):
            rows += await self._source.read_own(each.origin.table, self._statement.analyst, self._plan.rho)
        self._keep(at, rows)
        return rows

    def keep_release(self, at: int, asked: Release, rows: Sequence[Row]) -> None:
        """A noisy row has every margin. The input has those that the query reads."""
        width = len(asked.keys or ()) + len(asked.aggregates)
        self._keep(at, [[*row[:width], *(row[width + each] for each in asked.margins)] for row in rows])

    def _keep(self, at: int, rows: Sequence[Row]) -> None:
        if len(rows) > MAX_INPUT_ROWS:
            raise TooLarge(
                f"the query needs more than {MAX_INPUT_ROWS:,} public rows or released groups at once",
                hint="Narrow it with WHERE, or use coarser groups.",
            )
        self.rows[at] = rows
