"""The rows of a query's inputs, as they become known."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pgveil.accountant.estimates.agreement import Member, reconciled
from pgveil.accountant.estimates.notice import Findings
from pgveil.engine.input_size import MAX_INPUT_BYTES, taken_apart, within_bytes
from pgveil.engine.source import Source
from pgveil.engine.stage_session import StageSession
from pgveil.engine.statement import MAX_INPUT_ROWS, ExecutionPlan, PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.errors import TooLarge
from pgveil.model.release import Row
from pgveil.rewriter.plan import OwnView, Release, Staged

_T = TypeVar("_T")
_FEW_ROWS, _FEW_BYTES, _MANY_BYTES = 1000, 100_000, 4_000_000


class Inputs:
    def __init__(
        self, statement: PrivateStatement, plan: ExecutionPlan, source: Source, stage: StageSession
    ) -> None:
        self._statement, self._plan, self._source, self._stage = statement, plan, source, stage
        self.rows: dict[int, Sequence[Row]] = {}
        self.public: dict[int, Sequence[Row]] = {}
        self.noisy: dict[int, Sequence[Row]] = {}  # Each release's rows, in full.
        self.findings: dict[int, Findings] = {}
        self.pending = dict(statement.query.inputs)  # In order: releases, and what waits for them.
        self.replayed: bytes | None = None  # The stored answer that the releases came from.
        self._room = MAX_INPUT_BYTES

    async def work_on_rows(self, work: Callable[..., _T], *arguments: object) -> _T:
        """In the analyst's thread if the rows are many or long, so that nobody else waits for it."""
        if sum(map(len, self.rows.values())) > _FEW_ROWS or MAX_INPUT_BYTES - self._room > _FEW_BYTES:
            return await in_turn(self._statement.analyst, work, *arguments)
        return work(*arguments)

    async def _count_bytes(self, records: list[Any]) -> list[Row]:
        if len(records) > _FEW_ROWS:
            rows, size = await in_turn(self._statement.analyst, taken_apart, records, self._room)
        else:
            rows, size = taken_apart(records, self._room)
        self._room -= size
        return rows

    async def read_public(self) -> None:
        """Everything that needs no charge."""
        if self._plan.public:
            async with self._statement.public_reader(self._source) as reader:
                for input_id, sql in self._plan.public.items():
                    width = len(self._statement.query.inputs[input_id].types)
                    bounded = within_bytes(sql, width, self._room, is_printed=True)
                    self._keep(input_id, await self._count_bytes(await reader.read_public_records(bounded)))
        for input_id, step in self.pending.items():
            if isinstance(step.origin, Staged) and step.origin.query.holes <= self.rows.keys():
                await self.derive(input_id)
        if self._plan.private and MAX_INPUT_BYTES - self._room > _MANY_BYTES:
            # If the stage has no room for them, that shows now, for free.
            query = self._statement.query
            await self._stage.rehearse(await self.work_on_rows(query.fill, query.outer, self.rows), ())
        self.public = dict(self.rows)
        self.pending = {
            input_id: step for input_id, step in self.pending.items() if input_id not in self.public
        }

    async def derive(self, input_id: int) -> Sequence[Row]:
        """An input that is not a release. Requires: those before it are known."""
        step, rows = self._statement.query.inputs[input_id], list[Row]()
        if isinstance(step.origin, Staged):
            sql = await self.work_on_rows(self._statement.query.fill, step.origin.query, self.rows)
            bounded = within_bytes(sql, len(step.types), self._room, is_printed=False)
            records = list(await self._stage.evaluate(bounded, 1 + len(step.types), MAX_INPUT_ROWS + 1))
            rows += await self._count_bytes(records)
        elif isinstance(step.origin, OwnView):
            rows += await self._source.read_own(step.origin.table, self._statement.analyst, self._plan.rho)
        self._keep(input_id, rows)
        return rows

    def keep_release(self, input_id: int, asked: Release, rows: Sequence[Row], found: Findings) -> None:
        """A noisy row has every margin. The input has those that the query reads."""
        self.noisy[input_id], self.findings[input_id] = rows, found
        width = len(asked.keys or ()) + len(asked.aggregates)
        self._keep(
            input_id, [[*row[:width], *(row[width + output] for output in asked.margins)] for row in rows]
        )

    async def reconcile(self) -> None:
        """Make the figures agree. Answers are stored as they were before, and so replay to the same."""
        for family in self._plan.families:
            members = {
                input_id: Member(
                    self._plan.private[input_id].spec, self.findings[input_id], self.noisy[input_id]
                )
                for input_id in family.keys
            }
            for input_id, rows in (await asyncio.to_thread(reconciled, family, members)).items():
                self.keep_release(
                    input_id, self._plan.private[input_id].release, rows, self.findings[input_id]
                )

    def _keep(self, input_id: int, rows: Sequence[Row]) -> None:
        if len(rows) > MAX_INPUT_ROWS:
            raise TooLarge(
                f"the query needs more than {MAX_INPUT_ROWS:,} public rows or released groups at once",
                hint="Narrow it with WHERE, or use coarser groups.",
            )
        self.rows[input_id] = rows
