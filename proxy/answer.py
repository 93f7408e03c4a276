"""Answer a question. The order that protects privacy is here: charge, read, add noise, wait."""

import asyncio
from collections.abc import Mapping, Sequence

from pgveil.accountant.estimates.notice import Findings, describe, describe_stored, findings, remarks
from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.accountant.ledger.client import Receipt, StoredAnswer
from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import release
from pgveil.model.errors import BudgetExhausted
from pgveil.model.release import Row
from pgveil.proxy.holds import Watch
from pgveil.proxy.inputs import Evaluate, Inputs
from pgveil.proxy.pace import Pace
from pgveil.proxy.question import Question, Work, bill
from pgveil.proxy.readers import Reader
from pgveil.proxy.source import Source
from pgveil.proxy.stored import Answer, shelf_for
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.digests import rows_digest
from pgveil.rewriter.plan import Staged


async def answer(
    question: Question, work: Work, source: Source, evaluate: Evaluate, watch: Watch
) -> tuple[Mapping[int, Sequence[Row]], str | None]:
    """The rows of each input, and the notice if any were private."""
    inputs = Inputs(question, work, source, evaluate)
    await inputs.read_public()
    if work.private:
        return inputs.rows, await _Private(question, work, source, inputs, watch).answer()
    for at in inputs.pending:
        await inputs.derive(at)
    return inputs.rows, None


class _Private:
    """Its methods fill the inputs and return the notice."""

    def __init__(self, question: Question, work: Work, source: Source, inputs: Inputs, watch: Watch) -> None:
        self._question, self._work, self._source, self._inputs = question, work, source, inputs
        self._shelf, self._watch = shelf_for(question, work, inputs.public), watch

    async def answer(self) -> str:
        question = self._question
        async with self._watch.private():
            if question.reuse and (notice := await self._replay_current(await self._recall())):
                return notice
        # A held statement keeps its reader and its lock, whose release would set it apart from the others.
        async with question.reader(self._source) as reader, self._watch.private():
            if not question.reuse:
                return await self._buy(reader, reuse=False)
            await reader.lock(self._shelf.key)  # Whoever held it may have paid for this very answer.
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
        question, ledger, key = self._question, self._source.ledger, self._shelf.key
        # Someone else's answer may not fit what the stage computes for us, and that shows only once paid for.
        reuse = reuse and not any(isinstance(each.origin, Staged) for each in self._inputs.pending.values())
        paces = {
            at: Pace(each.hardened, self._work.efforts[at], question, reader)
            for at, each in self._work.private.items()
        }
        for pace in paces.values():
            await pace.weigh(self._inputs.public)
        # Committed first and never refunded: a failure or a timeout can depend on the data too.
        receipt = await ledger.charge(bill(question, self._work), key if reuse else None, question.timezone)
        if receipt.stored:
            notice = await self._replay(receipt.stored, paid_now=True)
            assert notice, "only a step on the stage can differ"
            return notice
        async with self._watch.paid():
            fresh = await self._measure(reader, receipt, paces)
        return describe(question.epsilon, receipt.balance, self._remarks(fresh), question.query.totals_groups)

    async def _measure(self, reader: Reader, receipt: Receipt, paces: Mapping[int, Pace]) -> Answer:
        """Computes the answer and stores it."""
        clock_lag = self._question.clock_lag()
        released, found, staged = dict[int, Sequence[Row]](), dict[int, Findings](), list[str]()
        odometer = Odometer(receipt.cost)
        for at, each in self._inputs.pending.items():
            if bounded := self._work.private.get(at):
                found[at], released[at] = await self._release(bounded, reader, receipt, odometer, paces[at])
                self._inputs.keep_release(at, bounded.release, released[at])
            else:
                await self._watch.check()  # The analyst can see what the stage runs.
                rows = await self._inputs.derive(at)
                if isinstance(each.origin, Staged):
                    staged.append(rows_digest(rows))
        fresh = Answer(released, staged, found)
        await self._watch.wait_for_reports()
        await self._source.ledger.store(receipt, self._shelf.key, self._shelf.pack(fresh), clock_lag)
        return fresh

    async def _release(
        self, bounded: BoundedQuery, reader: Reader, receipt: Receipt, odometer: Odometer, pace: Pace
    ) -> tuple[Findings, Sequence[Row]]:
        mechanisms = calibrate(bounded.spec, self._work.share(bounded, receipt.cost))
        if len(self._inputs.rows) > len(self._inputs.public):  # It may join to earlier answers.
            await pace.weigh(self._inputs.rows)
        with self._watch.reading(reader, receipt):
            records = await pace.read(bounded.sql(self._inputs.rows), by_shard=bounded.sharded)
            noisy = await self._watch.compute(
                reader, receipt, lambda: release(bounded.spec, mechanisms, bounded.totals(records), odometer)
            )
            rows = await asyncio.to_thread(noisy_rows, noisy)
            await pace.wait(noisy, rows)
        return findings(noisy), rows

    async def _recall(self) -> StoredAnswer | None:
        question = self._question
        return await self._source.ledger.recall(
            question.analyst, self._work.rho, self._shelf.key, question.timezone, question.clock_lag()
        )

    async def _replay_current(self, stored: StoredAnswer | None) -> str | None:
        return await self._replay(stored, paid_now=False) if stored and stored.is_current else None

    async def _replay(self, stored: StoredAnswer, *, paid_now: bool) -> str | None:
        """None if a step between releases now gives other rows, as one with random() would."""
        kept = self._shelf.unpack(stored.body)
        for at, each in self._inputs.pending.items():
            if bounded := self._work.private.get(at):
                self._inputs.keep_release(at, bounded.release, kept.releases[at])
            elif rows_digest(await self._inputs.derive(at)) not in kept.staged and isinstance(
                each.origin, Staged
            ):
                return None
        cost = self._question.epsilon if paid_now else None
        return describe_stored(stored, cost, self._remarks(kept), self._question.query.totals_groups)

    def _remarks(self, answer: Answer) -> list[str]:
        return remarks([(each.spec, answer.findings[at]) for at, each in self._work.private.items()])
