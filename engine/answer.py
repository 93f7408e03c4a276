"""Answer a statement, from a stored answer or by paying for one.

The order that protects privacy is in `_buy` and `_release`: charge, read, add noise, wait, store.
A statement with a target keeps it too, in `purchase.py`.
"""

import asyncio

from pgveil.accountant.estimates.notice import describe_cost, describe_stored, findings
from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.accountant.ledger.records import NewAnswer, Purchase, Receipt, StoredAnswer
from pgveil.accountant.mechanisms.calibration import calibrate, can_use_known_keys
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import release
from pgveil.engine.answer_cache import Answer, cache_for
from pgveil.engine.holds import Watch
from pgveil.engine.inputs import Inputs
from pgveil.engine.known_keys import key_domain
from pgveil.engine.purchase import Buyer
from pgveil.engine.readers import Reader
from pgveil.engine.source import Source
from pgveil.engine.stage_session import StageSession
from pgveil.engine.statement import ExecutionPlan, PrivateStatement, charge_for
from pgveil.engine.targeted import TargetedAnswer
from pgveil.engine.timing_guard import TimingGuard
from pgveil.model.errors import BudgetExhausted
from pgveil.rewriter.digests import rows_digest
from pgveil.rewriter.plan import Staged


async def answer(
    statement: PrivateStatement, plan: ExecutionPlan, source: Source, stage: StageSession, watch: Watch
) -> tuple[Inputs, str | None]:
    """The inputs, and if any were private the notice's line on their cost."""
    inputs = Inputs(statement, plan, source, stage)
    await inputs.read_public()
    if plan.private:
        private = await inputs.work_on_rows(_PrivateAnswer, statement, plan, source, inputs, watch)
        cost = await private.answer()
        await inputs.reconcile()
        return inputs, cost
    for input_id in inputs.pending:
        await inputs.derive(input_id)
    return inputs, None


async def answer_again(
    body: bytes,
    statement: PrivateStatement,
    plan: ExecutionPlan,
    source: Source,
    stage: StageSession,
    watch: Watch,
) -> str | None:
    """The notice's line on the cost, if that is still the analyst's answer. Requires: no public inputs."""
    inputs = Inputs(statement, plan, source, stage)
    return await _PrivateAnswer(statement, plan, source, inputs, watch).confirm(body)


class _PrivateAnswer:
    """Its methods fill the inputs and return the notice's first line."""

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
            if statement.reuse and statement.target and (notice := await self._targeted(None).derive()):
                return notice
        # A held statement keeps its reader and its lock, whose release would set it apart from the others.
        async with statement.reader(self._source) as reader, self._watch.private():
            if not statement.reuse:
                return await self._buy(reader, reuse=False)
            # Whoever held it may have paid for this very answer, or for its siblings.
            await reader.lock(
                await self._targeted(reader).lock_key() if statement.target else self._cache.key
            )
            stored = await self._recall()
            try:
                return await self._replay_current(stored) or await self._buy(
                    reader, reuse=not (stored and stored.is_current)
                )
            except BudgetExhausted:
                if stored and (notice := await self._replay(stored, paid_now=False)):
                    return notice
                raise

    async def confirm(self, body: bytes) -> str | None:
        async with self._watch.private():
            stored = await self._recall()
        is_same = stored and stored.is_current and stored.body == body
        return self._note_use(stored, paid_now=False) if stored and is_same else None

    async def _buy(self, reader: Reader, *, reuse: bool) -> str:
        statement, ledger, key = self._statement, self._source.ledger, self._cache.key
        guards = await self._timing_guards(reader)
        if statement.target:
            return await self._targeted(reader).buy(
                Buyer(statement, self._plan, self._source, reader, self._watch, guards)
            )
        shared_key = key if reuse and not self._has_staged_step() else None
        # 1. Charge. Committed first and never refunded: a failure or a timeout can depend on the data too.
        receipt = await ledger.charge(charge_for(statement, self._plan), shared_key, statement.timezone)
        if receipt.stored:
            notice = await self._replay(receipt.stored, paid_now=True)
            assert notice, "only a step on the stage can differ"
            return notice
        clock_lag, odometer = statement.clock_lag(), Odometer(receipt.cost)
        fresh = Answer(releases={}, staged=[], findings={})
        async with self._watch.paid():
            for input_id in self._inputs.pending:
                if input_id in self._plan.private:
                    await self._release(input_id, reader, guards[input_id], receipt, odometer, fresh)
                else:
                    await self._derive(input_id, fresh)
            # 5. Store, before the analyst sees anything.
            await self._watch.wait_for_reports()
            stored = NewAnswer(key, self._cache.pack(fresh), clock_lag=clock_lag, is_shared=True)
            await ledger.settle(receipt, receipt.cost, Purchase(), stored)
        return describe_cost(statement.epsilon, receipt.balance)

    async def _release(
        self,
        input_id: int,
        reader: Reader,
        guard: TimingGuard,
        receipt: Receipt,
        odometer: Odometer,
        fresh: Answer,
    ) -> None:
        bounded = self._plan.private[input_id]
        cost = self._plan.share(bounded, receipt.cost)
        domain = (
            await key_domain(bounded, self._statement, reader, self._inputs.rows)
            if can_use_known_keys(bounded.spec, cost.rho)
            else None
        )
        mechanisms = calibrate(bounded.spec, cost, domain)
        if len(self._inputs.rows) > len(self._inputs.public):  # It may join to earlier answers.
            await guard.weigh(self._inputs.rows)
        sql = await self._inputs.work_on_rows(bounded.sql, self._inputs.rows)
        with self._watch.reading(reader, receipt):
            # 2. Read. These exact records go to the accountant, and nowhere else.
            records = await guard.read(sql, self._inputs.rows)
            # 3. Add noise.
            noisy = await self._watch.compute(
                reader, receipt, lambda: release(bounded.spec, mechanisms, bounded.totals(records), odometer)
            )
            rows = await asyncio.to_thread(noisy_rows, noisy)
            # 4. Wait, so that the time of the read does not show.
            await guard.wait(noisy, rows)
        fresh.releases[input_id], fresh.findings[input_id] = rows, findings(noisy)
        self._inputs.keep_release(input_id, bounded.release, rows, fresh.findings[input_id])

    async def _timing_guards(self, reader: Reader) -> dict[int, TimingGuard]:
        """One for each release. A release that one person could slow too much is refused here, for free."""
        guards = {}
        for input_id, bounded in self._plan.private.items():
            guard = TimingGuard(bounded, self._plan.skips[input_id], self._statement, reader)
            await guard.weigh(self._inputs.public)
            guards[input_id] = guard
        return guards

    def _targeted(self, reader: Reader | None) -> TargetedAnswer:
        return TargetedAnswer(
            self._statement, self._plan, self._source, reader, self._inputs, self._cache, self._derive
        )

    def _has_staged_step(self) -> bool:
        """Another's answer may not fit what the stage computes for us, and that shows only once paid for."""
        return any(isinstance(step.origin, Staged) for step in self._inputs.pending.values())

    async def _derive(self, input_id: int, fresh: Answer) -> None:
        await self._watch.check()  # The analyst can see what the stage runs.
        rows = await self._inputs.derive(input_id)
        if isinstance(self._inputs.pending[input_id].origin, Staged):
            fresh.staged.append(rows_digest(rows))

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
        for input_id, step in self._inputs.pending.items():
            if bounded := self._plan.private.get(input_id):
                self._inputs.keep_release(
                    input_id, bounded.release, kept.releases[input_id], kept.findings[input_id]
                )
                continue
            rows = await self._inputs.derive(input_id)
            if isinstance(step.origin, Staged) and rows_digest(rows) not in kept.staged:
                return None
        self._inputs.replayed = stored.body
        return self._note_use(stored, paid_now=paid_now)

    def _note_use(self, stored: StoredAnswer, *, paid_now: bool) -> str:
        if not paid_now:
            self._source.ledger.uses.note(self._statement.analyst, self._cache.key)
        cost = self._statement.epsilon if paid_now else None
        return describe_stored(stored, cost, has_target=bool(self._statement.target))
