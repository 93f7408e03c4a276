"""Compute a query's inputs. The order that protects privacy is here: plan, charge, read, add noise."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from pgveil.accountant.calibration import Cost, calibrate, resolution
from pgveil.accountant.notice import describe
from pgveil.accountant.release import NoisyRelease, release
from pgveil.model.errors import TooLarge
from pgveil.model.policy import Policy
from pgveil.model.release import Mechanism, Row
from pgveil.proxy.source import Source
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.constants import trials
from pgveil.rewriter.plan import OwnBudget, Public, Release, Staged, Values
from pgveil.rewriter.query import Query
from pgveil.rewriter.render import Renderer, printing

MAX_INPUT_ROWS = 200_000

# Runs a query of so many columns on the stage, and gives at most so many rows.
Evaluate = Callable[[str, int, int], Awaitable[Sequence[Row]]]


@dataclass(frozen=True, slots=True)
class Question:
    analyst: str
    text: str
    query: Query
    values: Values
    policy: Policy
    epsilon: Decimal
    mechanism: Mechanism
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

    def share(self, bounded: BoundedQuery, cost: Cost) -> Cost:
        """One release's part of the statement's cost. Only those with a threshold use δ."""
        shares = sum(each.release.share for each in self.private.values())
        return Cost(cost.rho * bounded.release.share / shares, cost.delta / max(1, self.thresholds))


async def plan(question: Question, source: Source) -> Work:
    rho, inputs = await source.ledger.price(question.epsilon, question.policy.delta), question.query.inputs
    if trial := trials((each.origin for each in inputs.values()), question.values):
        await source.read_public(trial, question.timezone)
    public, private = {}, {}
    for at, each in inputs.items():
        if isinstance(each.origin, Release):
            k, allowed = question.policy.min_group_size, resolution(Fraction(rho), question.mechanism)
            private[at] = BoundedQuery(each.origin, question.values, k, allowed)
        elif isinstance(each.origin, Public):
            exact = Renderer(question.values, guarded=False).query(each.origin.select)
            public[at] = printing(exact, len(each.types), MAX_INPUT_ROWS + 1)
    return Work(rho, public, private)


async def answer(
    question: Question, work: Work, source: Source, evaluate: Evaluate
) -> tuple[Mapping[int, Sequence[Row]], str | None]:
    """The rows of each input, and the notice if any were private."""
    rows = {
        at: _within_limit(await source.read_public(sql, question.timezone)) for at, sql in work.public.items()
    }
    if work.private:
        # Committed first and never refunded: a failure or a timeout can depend on the data too.
        cost, balance = await source.ledger.charge(
            question.analyst, question.text, work.rho, work.thresholds > 0
        )
    releases = []
    for at, each in question.query.inputs.items():
        if bounded := work.private.get(at):
            releases.append(await _release(bounded, work.share(bounded, cost), rows, source, question))
            rows[at] = _within_limit(_columns(bounded.release, releases[-1].rows))
        elif isinstance(each.origin, Staged):
            sql = question.query.fill(each.origin.query, rows)
            rows[at] = _within_limit(await evaluate(sql, len(each.types), MAX_INPUT_ROWS + 1))
        elif isinstance(each.origin, OwnBudget):
            left = await source.ledger.balance(question.analyst, work.rho)
            rows[at] = [
                [str(n).encode() for n in (left.epsilon_limit, left.epsilon_spent, left.queries_left)]
            ]
    return rows, describe(
        question.epsilon, balance, releases, question.query.totals_groups
    ) if releases else None


async def _release(
    bounded: BoundedQuery,
    cost: Cost,
    earlier: Mapping[int, Sequence[Row]],
    source: Source,
    question: Question,
) -> NoisyRelease:
    mechanisms = calibrate(bounded.spec, cost)
    records = await source.read_private(bounded.sql(earlier), question.timezone)
    return await asyncio.to_thread(lambda: release(bounded.spec, mechanisms, bounded.totals(records)))


def _columns(asked: Release, rows: Sequence[Row]) -> Sequence[Row]:
    """A noisy row has every margin. The input has those that the query reads."""
    width = len(asked.keys or ()) + len(asked.aggregates)
    return [[*row[:width], *(row[width + at] for at in asked.margins)] for row in rows]


def _within_limit(rows: Sequence[Row]) -> Sequence[Row]:
    if len(rows) > MAX_INPUT_ROWS:
        raise TooLarge(
            f"the query needs more than {MAX_INPUT_ROWS:,} public rows or released groups at once",
            hint="Narrow it with WHERE, or use coarser groups.",
        )
    return rows
