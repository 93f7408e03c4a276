"""Answer a statement. The order that protects privacy is here: charge, read, add noise, wait."""

import asyncio
from collections.abc import Mapping, Sequence

from pgveil.accountant.estimates.notice import Findings, describe, describe_stored, findings, remarks
from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.accountant.ledger.client import Receipt, StoredAnswer
from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import release
from pgveil.engine.answer_cache import Answer, cache_for
from pgveil.engine.holds import Watch
from pgveil.engine.inputs import Evaluate, Inputs
from pgveil.engine.readers import Reader
from pgveil.engine.source import Source
from pgveil.engine.statement import ExecutionPlan, PrivateStatement, charge_for
from pgveil.engine.timing_guard import TimingGuard
from pgveil.model.errors import BudgetExhausted
from pgveil.model.release import Row
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.digests import rows_digest
from pgveil.rewriter.plan import Staged


async def answer(
    statement: PrivateStatement, plan: ExecutionPlan, source: Source, evaluate: Evaluate, watch: Watch
) -> tuple[Mapping[int, Sequence[Row]], str | None]:
    """The rows of each input, and the notice if any were private."""
    inputs = Inputs(statement, plan, source, evaluate)
    await inputs.read_public()
    if plan.private:
        return inputs.rows, await _Private(statement, plan, source, inputs, watch).answer()
    for at in inputs.pending:
        await inputs.derive(at)
    return inputs.rows, None


class _Private:
    """Its methods fill the inputs and return the notice."""

    def __init__(
        self, statement: PrivateStatement, plan: ExecutionPlan, source: Source, inputs: Inputs, watch: Watch
    ) -> None:
        self._statement, self._plan, self._source, self._inputs = statement, plan, source, inputs
        self._cache, self._watch = cache_for(statement, plan, inputs.public), watch

    async def answer(self) -> str:
        statement = self._statement
        async with self._watch.private():
            if statement.reuse and (notice := await self._replay_current(await self._recall())):
                return notice
        # A held statement keeps its reader and its lock, whose release would set it apart from the others.
        async with statement.reader(self._source) as reader, self._watch.private():
            if not statement.reuse:
                return await self._buy(reader, reuse=False)
            await reader.lock(self._cache.key)  # Whoever held it may have paid for this very answer.
            stored = await self._recall()
            try:
                return await self._replay_current(stored) or await self._buy(
                    reader, reuse=not (stored and stored.is_current)
                )
            except BudgetExhausted:
                if stored and (notice := await self._replay(stored, paid_now=False)):
                    return notice
                raise

    async def _buy(self, reader: Reader, *, reuse: bool) -> str:
        statement, ledger, key = self._statement, self._source.ledger, self._cache.key
        # Someone else's answer may not fit what the stage computes for us, and that shows only once paid for.
        reuse = reuse and not any(isinstance(each.origin, Staged) for each in self._inputs.pending.values())
        guards = {
            at: TimingGuard(each.hardened, self._plan.skips[at], statement, reader)
            for at, each in self._plan.private.items()
        }
        for guard in guards.values():
            await guard.weigh(self._inputs.public)
        # Committed first and never refunded: a failure or a timeout can depend on the data too.
        receipt = await ledger.charge(
            charge_for(statement, self._plan), key if reuse else None, statement.timezone
        )
        if receipt.stored:
            notice = await self._replay(receipt.stored, paid_now=True)
            assert notice, "only a step on the stage can differ"
            return notice
        async with self._watch.paid():
            fresh = await self._measure(reader, receipt, guards)
        return describe(
            statement.epsilon, receipt.balance, self._remarks(fresh), statement.query.totals_groups
        )

    async def _measure(self, reader: Reader, receipt: Receipt, guards: Mapping[int, TimingGuard]) -> Answer:
        """Computes the answer and stores it."""
        clock_lag = self._statement.clock_lag()
        released, found, staged = dict[int, Sequence[Row]](), dict[int, Findings](), list[str]()
        odometer = Odometer(receipt.cost)
        for at, each in self._inputs.pending.items():
            if bounded := self._plan.private.get(at):
                found[at], released[at] = await self._release(bounded, reader, receipt, odometer, guards[at])
                self._inputs.keep_release(at, bounded.release, released[at])
            else:
                await self._watch.check()  # The analyst can see what the stage runs.
                rows = await self._inputs.derive(at)
                if isinstance(each.origin, Staged):
                    staged.append(rows_digest(rows))
        fresh = Answer(released, staged, found)
        await self._watch.wait_for_reports()
        await self._source.ledger.store(receipt, self._cache.key, self._cache.pack(fresh), clock_lag)
        return fresh

    async def _release(
        self, bounded: BoundedQuery, reader: Reader, receipt: Receipt, odometer: Odometer, guard: TimingGuard
    ) -> tuple[Findings, Sequence[Row]]:
        mechanisms = calibrate(bounded.spec, self._plan.share(bounded, receipt.cost))
        if len(self._inputs.rows) > len(self._inputs.public):  # It may join to earlier answers.
            await guard.weigh(self._inputs.rows)
        with self._watch.reading(reader, receipt):
            records = await guard.read(bounded.sql(self._inputs.rows), by_shard=bounded.sharded)
            noisy = await self._watch.compute(
                reader, receipt, lambda: release(bounded.spec, mechanisms, bounded.totals(records), odometer)
            )
            rows = await asyncio.to_thread(noisy_rows, noisy)
            await guard.wait(noisy, rows)
        return findings(noisy), rows

    async def _recall(self) -> StoredAnswer | None:
        statement = self._statement
        return await self._source.ledger.recall(
            statement.analyst, self._plan.rho, self._cache.key, statement.timezone, statement.clock_lag()
        )

    async def _replay_current(self, stored: StoredAnswer | None) -> str | None:
        return await self._replay(stored, paid_now=False) if stored and stored.is_current else None

    async def _replay(self, stored: StoredAnswer, *, paid_now: bool) -> str | None:
        """None if a step between releases now gives other rows, as one with random() would."""
        kept = self._cache.unpack(stored.body)
        for at, each in self._inputs.pending.items():
            if bounded := self._plan.private.get(at):
                self._inputs.keep_release(at, bounded.release, kept.releases[at])
            elif rows_digest(await self._inputs.derive(at)) not in kept.staged and isinstance(
                each.origin, Staged
            ):
                return None
        cost = self._statement.epsilon if paid_now else None
        return describe_stored(stored, cost, self._remarks(kept), self._statement.query.totals_groups)

    def _remarks(self, answer: Answer) -> list[str]:
        return remarks([(each.spec, answer.findings[at]) for at, each in self._plan.private.items()])
