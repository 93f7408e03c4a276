"""A statement on declared tables, and the plan for answering it. All of this is free."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from operator import or_
from time import time
from typing import TypeVar

from cachetools import LRUCache

from pgveil.accountant.cost import Cost
from pgveil.accountant.ledger.records import Charge
from pgveil.accountant.mechanisms.calibration import mechanism_names, noise_level
from pgveil.engine.readers import Reader
from pgveil.engine.saved_answers import check_saved
from pgveil.engine.source import Source
from pgveil.engine.table_changes import still_fits
from pgveil.engine.turns import in_brief_turn, in_turn
from pgveil.model.agreement import Family
from pgveil.model.errors import ClientError
from pgveil.model.policy import Name, Policy
from pgveil.model.reach import Reach
from pgveil.model.release import Mechanism, Thresholded
from pgveil.model.target import Target
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.constants import trials
from pgveil.rewriter.fingerprint import SessionDigests
from pgveil.rewriter.outer.families import families
from pgveil.rewriter.periods import reach
from pgveil.rewriter.plan import AggregateKind, Public, Release, Scan, Values
from pgveil.rewriter.query import Query, Request
from pgveil.rewriter.render import Renderer, printing
from pgveil.rewriter.timing.skips import Skips, find_skips
from pgveil.rewriter.trees import nodes

_T = TypeVar("_T")

MAX_INPUT_ROWS = 200_000
REMEMBERED_STATEMENTS = 1024  # For so many, a worker keeps the work that a repeat need not do again.

_FINEST_TARGET = 0.001
_USUAL_SQL_CHARACTERS = 10_000

# By aggregate function. A statement is of the last kind that any of its aggregates has.
_KINDS = {
    "counts": (
        AggregateKind.COUNT,
        AggregateKind.COUNT_PEOPLE,
        AggregateKind.COUNT_DISTINCT,
        AggregateKind.FIRST_PRESENT,
        AggregateKind.LEAST_PRESENT,
        AggregateKind.GREATEST_PRESENT,
    ),
    "sums": (AggregateKind.SUM, AggregateKind.AVG, AggregateKind.MOMENT),
    "quantiles": (AggregateKind.PERCENTILE_CONT, AggregateKind.PERCENTILE_DISC),
    "vectors": (AggregateKind.VECTOR_SUM,),
}


@dataclass(frozen=True, slots=True)
class PrivateStatement:
    analyst: str
    address: str
    text: str
    request: Request
    query: Query
    values: Values
    rounded_limits: Sequence[str]  # The time limits among the values that were rounded down.
    policy: Policy
    epsilon: Decimal  # With a target, the most that it may spend.
    target: Target | None  # None: it spends exactly `epsilon`.
    mechanism: Mechanism
    reuse: bool
    shows_rough: bool  # Figures that are mostly noise are shown as they are, and not as NULL.
    timezone: str
    timeout: float | None  # In seconds.
    printing: Mapping[str, str]  # The settings that decide how its rows are printed.
    session: SessionDigests
    identity: str  # The same for a repeat of the very statement. Empty if it is too large to remember.
    clock: float | None  # The time that its constants have read, if any has. In seconds since 1970.
    is_small: bool  # Every pass over its plan is brief.

    async def work_on_plan(self, work: Callable[..., _T], *arguments: object) -> _T:
        """Requires: the time that it takes follows from the size of the plan, and from no number of rows."""
        return await (in_brief_turn if self.is_small else in_turn)(self.analyst, work, *arguments)

    def clock_lag(self) -> timedelta:
        """How far that clock is behind by now. The stage, whose clock it is, runs on this machine."""
        return timedelta(seconds=0 if self.clock is None else max(0, time() - self.clock))

    def reach(self, bounded: BoundedQuery) -> Reach:
        """The periods that a read is charged to. Without budget periods, all reads have the same."""
        if not (months := self.policy.budget_months):
            return Reach()
        return reach(bounded.release, bounded.values, self.policy.tables, self.timezone, months)

    def _tables_read(self) -> set[Name]:
        """Its own, those on their paths to the person, and the public ones that may list its keys."""
        tables, origins = self.policy.tables, tuple(each.origin for each in self.query.inputs.values())
        own = {node.table for node in nodes(origins) if isinstance(node, Scan)}
        owned = (tables[name].ownership for name in own)
        paths = {link.table for ownership in owned if ownership for link in ownership.path}
        if not any(isinstance(each, Release) and each.keys for each in origins):
            return own | paths
        parents = (tables.get(link.table) for name in own for link in tables[name].foreign_keys)
        return (
            own | paths | {each.name for each in parents if each and not each.ownership and not each.problem}
        )

    def reader(self, source: Source) -> AbstractAsyncContextManager[Reader]:
        """For reads that are paid for. Ensures: its tables are locked and unchanged, so it may be charged."""
        return self._lend(source, self._tables_read(), is_paid=True)

    def public_reader(self, source: Source) -> AbstractAsyncContextManager[Reader]:
        """It does not wait for private tables."""
        public = {name for name in self._tables_read() if not self.policy.tables[name].ownership}
        return self._lend(source, public, is_paid=False)

    def _lend(
        self, source: Source, tables: set[Name], *, is_paid: bool
    ) -> AbstractAsyncContextManager[Reader]:
        async def confirm() -> None:
            policy = await source.policy()
            if policy.version == self.policy.version:
                return
            for name in sorted(tables):
                if not still_fits(self.policy.tables[name], policy.tables.get(name), tables):
                    raise ClientError(
                        f'table "{name.name}" changed while the query ran',
                        hint="Try again. A charge that was made stays.",
                        sqlstate="55000",
                    )

        version = self.policy.version
        return source.readers.lend(self.analyst, self.timezone, version, confirm, tables, is_paid=is_paid)


@dataclass(frozen=True, slots=True)
class ExecutionPlan:
    """The SQL for the source, by input. Every refusal that needs no rows has been raised by now."""

    rho: Decimal
    public: Mapping[int, str]
    private: Mapping[int, BoundedQuery]
    skips: Mapping[int, Skips]
    families: Sequence[Family]  # The releases whose figures must agree.
    reaches: Mapping[int, Reach]  # Of each release.

    @property
    def thresholds(self) -> int:
        return sum(isinstance(each.spec.selection, Thresholded) for each in self.private.values())

    def share(self, bounded: BoundedQuery, cost: Cost) -> Cost:
        """One release's part of the statement's cost. Only those with a threshold use δ."""
        shares = sum(each.release.share for each in self.private.values())
        return Cost(cost.rho * bounded.release.share / shares, cost.delta / max(1, self.thresholds))


def _places_taken(plan: ExecutionPlan) -> int:
    """A short statement can have a very long plan, by way of views."""
    texts = (*plan.public.values(), *(each.sql({}) for each in plan.private.values()))
    return min(REMEMBERED_STATEMENTS, 1 + sum(map(len, texts)) // _USUAL_SQL_CHARACTERS)


_planned: LRUCache[str, ExecutionPlan] = LRUCache(REMEMBERED_STATEMENTS, getsizeof=_places_taken)


async def plan_execution(statement: PrivateStatement, source: Source) -> ExecutionPlan:
    check_saved(statement.query)
    if plan := _planned.get(statement.identity):
        return plan
    plan = await _plan_afresh(statement, source)
    if statement.identity:
        _planned[statement.identity] = plan
    return plan


async def _plan_afresh(statement: PrivateStatement, source: Source) -> ExecutionPlan:
    rho, inputs = await source.ledger.price(statement.epsilon, statement.policy.delta), statement.query.inputs
    origins = [each.origin for each in inputs.values()]
    if trial := await statement.work_on_plan(trials, origins, statement.values):
        async with statement.public_reader(source) as reader:
            await reader.read_public(trial)
    return await statement.work_on_plan(write_sql, statement, rho)


def _surely_spent(statement: PrivateStatement, rho: Decimal) -> Fraction:
    """A target makes noise negligible only if it is so small that the whole ceiling is spent on it."""
    may_stop_early = statement.target and statement.target.error >= _FINEST_TARGET
    return Fraction(min(rho, Decimal(1)) if may_stop_early else rho)


def write_sql(statement: PrivateStatement, rho: Decimal) -> ExecutionPlan:
    public, private = {}, {}
    for input_id, each in statement.query.inputs.items():
        if isinstance(each.origin, Release):
            k, allowed = (
                statement.policy.min_group_size,
                noise_level(_surely_spent(statement, rho), statement.mechanism),
            )
            private[input_id] = BoundedQuery(
                each.origin, statement.values, k, allowed, statement.policy.tables, statement.timezone
            )
        elif isinstance(each.origin, Public):
            exact = Renderer(statement.values, guarded=False).query(each.origin.select)
            public[input_id] = printing(exact, len(each.types), MAX_INPUT_ROWS + 1)
    skips = {
        input_id: find_skips(each.hardened, statement.policy.tables) for input_id, each in private.items()
    }
    return ExecutionPlan(
        rho,
        public,
        private,
        skips,
        list(families(statement.query.inputs, statement.values)),
        {input_id: statement.reach(each) for input_id, each in private.items()},
    )


def charge_for(statement: PrivateStatement, plan: ExecutionPlan, reads: Reach | None = None) -> Charge:
    """`reads` is for a statement that will read other periods than its releases ask for."""
    reads = reads or reduce(or_, plan.reaches.values(), Reach())
    releases = tuple(each.release for each in plan.private.values())
    tables = {".".join(node.table) for node in nodes(releases) if isinstance(node, Scan)}
    functions = {each.kind for release in releases for each in release.aggregates}
    kinds = {next(kind for kind, names in _KINDS.items() if name in names) for name in functions}
    return Charge(
        statement.analyst,
        statement.text,
        plan.rho,
        plan.thresholds > 0,
        statement.epsilon,
        max(kinds, key=list(_KINDS).index, default="counts"),
        statement.address,
        sorted(tables),
        sorted({name for each in plan.private.values() for name in mechanism_names(each.spec)}),
        reads if statement.policy.budget_months else None,
    )
