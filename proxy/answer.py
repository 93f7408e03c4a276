"""Compute a query's inputs. The order that protects privacy is here: plan, charge, read, add noise."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from pgveil.accountant.calibration import Cost, calibrate, resolution
from pgveil.accountant.notice import describe
from pgveil.accountant.release import NoisyRelease, release
from pgveil.model.errors import TooLarge
from pgveil.model.policy import Policy
from pgveil.model.release import Row
from pgveil.proxy.source import Source
from pgveil.rewriter.bounded import BoundedQuery, bound
from pgveil.rewriter.constants import trials
from pgveil.rewriter.plan import OwnBudget, PublicAggregation, PublicRows, Release, Values
from pgveil.rewriter.public import public_sql
from pgveil.rewriter.query import Query

MAX_INPUT_ROWS = 200_000


@dataclass(frozen=True, slots=True)
class Question:
    analyst: str
    text: str
    query: Query
    values: Values
    policy: Policy
    epsilon: Decimal
    timezone: str


@dataclass(frozen=True, slots=True)
class Work:
    """The SQL for the source, by input. Every refusal has been raised by the time that this exists."""

    rho: Decimal
    public: Mapping[int, str]
    private: Mapping[int, BoundedQuery]

    @property
    def thresholds(self) -> int:
        return sum(each.spec.min_group_size is not None for each in self.private.values())

    def share(self, cost: Cost) -> Cost:
        """One release's part of the statement's cost. Only those with a threshold use δ."""
        return Cost(cost.rho / len(self.private), cost.delta / max(1, self.thresholds))


async def plan(question: Question, source: Source) -> Work:
    rho = await source.ledger.price(question.epsilon, question.policy.delta)
    if trial := trials((each.origin for each in question.query.inputs), question.values):
        await source.read_public(trial, question.timezone)
    public, private = {}, {}
    for at, each in enumerate(question.query.inputs):
        if isinstance(each.origin, Release):
            k = question.policy.min_group_size
            private[at] = bound(each.origin, question.values, k, resolution(Fraction(rho)))
        elif isinstance(each.origin, PublicRows | PublicAggregation):
            public[at] = public_sql(each.origin, question.values, MAX_INPUT_ROWS + 1)
    return Work(rho, public, private)


async def answer(question: Question, work: Work, source: Source) -> tuple[list[Sequence[Row]], str | None]:
    """The rows of each input, and the notice if any were private."""
    rows: list[Sequence[Row]] = [() for _ in question.query.inputs]
    for at, sql in work.public.items():
        rows[at] = _within_limit(await source.read_public(sql, question.timezone))
    notice = None
    if work.private:
        # Committed first and never refunded: a failure or a timeout can depend on the data too.
        cost, balance = await source.ledger.charge(
            question.analyst, question.text, work.rho, work.thresholds > 0
        )
        releases = [
            await _release(each, work.share(cost), source, question) for each in work.private.values()
        ]
        for at, released in zip(work.private, releases, strict=True):
            rows[at] = _within_limit(released.rows)
        notice = describe(question.epsilon, balance, releases, question.query.totals_groups)
    for at, each in enumerate(question.query.inputs):
        if isinstance(each.origin, OwnBudget):
            left = await source.ledger.balance(question.analyst, work.rho)
            rows[at] = [
                [str(n).encode() for n in (left.epsilon_limit, left.epsilon_spent, left.queries_left)]
            ]
    return rows, notice


async def _release(bounded: BoundedQuery, cost: Cost, source: Source, question: Question) -> NoisyRelease:
    mechanisms = calibrate(bounded.spec, cost)
    records = await source.read_private(bounded.sql, question.timezone)
    return await asyncio.to_thread(lambda: release(bounded.spec, mechanisms, bounded.totals(records)))


def _within_limit(rows: Sequence[Row]) -> Sequence[Row]:
    if len(rows) > MAX_INPUT_ROWS:
        raise TooLarge(
            f"the query needs more than {MAX_INPUT_ROWS:,} public rows or released groups at once",
            hint="Narrow it with a WHERE on that table alone, or use coarser groups.",
        )
    return rows
