"""Answer a statement that has a target: derive each release from stored tables, and buy what is missing."""

from collections.abc import Awaitable, Callable
from fractions import Fraction

from pgveil.accountant.cost import LEAST_RHO, Cost
from pgveil.accountant.estimates.notice import describe_derived, describe_settled
from pgveil.accountant.ledger.records import NewAnswer, Purchase
from pgveil.accountant.store.tables import Table
from pgveil.engine.answer_cache import Answer, AnswerCache
from pgveil.engine.desk import Desk
from pgveil.engine.holdings import Holdings
from pgveil.engine.inputs import Inputs
from pgveil.engine.planner import Order, naming_of, siblings_key
from pgveil.engine.planners import AnyPlanner, planners
from pgveil.engine.purchase import Buyer
from pgveil.engine.readers import Reader
from pgveil.engine.sieves import BorrowedReader
from pgveil.engine.source import Source
from pgveil.engine.statement import ExecutionPlan, PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.errors import BudgetExhausted
from pgveil.rewriter.digests import digest
from pgveil.rewriter.fingerprint import Fingerprints
from pgveil.rewriter.plan import Staged

_WORTH_A_READ = Fraction(1, 8)  # Of a release's ceiling, once some of it has gone into another read.


class TargetedAnswer:
    """Its methods fill the inputs and return the notice's first line. `step` fills one that is no release."""

    def __init__(
        self,
        statement: PrivateStatement,
        plan: ExecutionPlan,
        source: Source,
        reader: Reader | None,
        inputs: Inputs,
        cache: AnswerCache,
        step: Callable[[int, Answer], Awaitable[None]],
    ) -> None:
        self._statement, self._plan, self._ledger, self._inputs = statement, plan, source.ledger, inputs
        self._cache, self._step = cache, step
        self._holdings, self._answer = Holdings(statement, plan, source), Answer({}, [], {})
        self._desk = Desk(statement, reader or BorrowedReader(statement, source), inputs.rows, self._holdings)
        self._used, self._parents = set[Table](), set[Table]()
        self._recipe: bytes | None = None
        self._is_short = self._is_hopeless = self._shows_figures = False

    async def lock_key(self) -> bytes:
        """The same for statements that one purchase could answer."""
        (first, *others), statement = self._inputs.pending, self._statement
        if others:
            return self._cache.key
        naming = await naming_of(self._plan.private[first], statement, self._inputs.public)
        return bytes.fromhex(await statement.work_on_plan(siblings_key, naming))

    async def derive(self) -> str | None:
        """None if anything has to be bought."""
        return await self._keep_free() if await self._fill_inputs(None) else None

    async def buy(self, buyer: Buyer) -> str:
        async with buyer.watch.paid():
            await self._fill_inputs(buyer)
            if buyer.receipt:
                return await self._settle(buyer)
        if not buyer.adoption:
            return await self._keep_free()
        if self._shows_figures:  # Otherwise its sibling was too small to be measured, and a repeat buys it.
            await self._ledger.keep(self._statement.analyst, self._new_answer())
        return describe_settled(buyer.adopted, buyer.adoption.balance, is_lowered=False, is_hopeless=False)

    async def _fill_inputs(self, buyer: Buyer | None) -> bool:
        for input_id in self._inputs.pending:
            if input_id not in self._plan.private:
                await self._step(input_id, self._answer)
                continue
            if not (planner := await self._settled_planner(input_id, buyer)):
                return False
            await self._keep(input_id, planner)
        return True

    async def _settled_planner(self, input_id: int, buyer: Buyer | None) -> AnyPlanner | None:
        """The one whose answer stands. None if it needs a buyer."""
        before, poor = buyer.spent if buyer else Fraction(), list[AnyPlanner]()
        async for planner in planners(self._plan.private[input_id], self._desk, self._share(input_id)):
            if planner.wanting is not None:
                if not buyer:
                    return None
                await self._improve(input_id, planner, buyer, before)
            if planner.wanting is None and not planner.gives_way:
                return planner
            if planner.wanting is None:
                poor.append(planner)
        if buyer and buyer.was_confined and not planner.derived.sources and not poor:
            raise BudgetExhausted(
                "the stored days cannot answer this statement, and it has not paid for their periods again",
                hint="SET pgveil.reuse = off to measure its whole range. The charge stays.",
            )
        # A poor sum of buckets is better than nothing, if it has left too little of the ceiling for another.
        return planner if planner.derived.sources or not poor else poor[0]

    def _share(self, input_id: int) -> Fraction:
        """Of the statement's ceiling."""
        return self._plan.share(self._plan.private[input_id], Cost(Fraction(1), Fraction())).rho

    async def _improve(self, input_id: int, planner: AnyPlanner, buyer: Buyer, before: Fraction) -> None:
        """Buy until the planner is content, or the release's share of the ceiling is spent since `before`."""
        rows = self._inputs.rows
        async for order in planner.orders():
            if not (guard := await buyer.guard(input_id, order, rows)):
                continue
            if not (receipt := buyer.receipt):
                if buyer.adopted > Fraction(self._plan.rho) * (1 - _WORTH_A_READ):
                    return
                try:
                    receipt = await buyer.reserve(None if buyer.adopted else self._name(input_id, order))
                except BudgetExhausted:
                    if not planner.is_tolerable:
                        raise
                    self._is_short = True
                    return
                if receipt.is_adopted:
                    await planner.consult(self._share(input_id))
                    if planner.wanting is not None and not planner.gives_way:
                        await self._improve(input_id, planner, buyer, before)
                    return
            ceiling = self._share(input_id) * receipt.cost.rho
            left = ceiling - (buyer.spent - before)
            if left < ceiling * _WORTH_A_READ:
                return
            tables = await buyer.measure(order, min(left, ceiling * order.share), guard, rows)
            self._parents.update(order.shaped_by)
            await planner.learn(order, tables)
            self._is_hopeless |= tables[0].is_hopeless
            if (
                planner.wanting is None
                or tables[0].is_hopeless
                or not (order.recipe.is_spread or order.is_search)
            ):
                return

    def _name(self, input_id: int, order: Order) -> bytes | None:
        """Of the statement's purchase, for others to adopt. It has the rest of the statement in it too."""
        statement, pending = self._statement, self._inputs.pending
        if not statement.reuse:
            return None
        prints = Fingerprints(statement.query.inputs, statement.values, self._inputs.rows, statement.session)
        later = sorted(prints.of_release(at).digest for at in self._plan.private if at > input_id)
        if later and any(isinstance(step.origin, Staged) for step in pending.values()):
            return None  # What the stage computes for another analyst may differ.
        terms = self._plan.rho.normalize(), self._share(input_id), statement.target
        self._recipe = bytes.fromhex(digest(order.name, terms, later))
        return self._recipe

    async def _keep(self, input_id: int, planner: AnyPlanner) -> None:
        derived = planner.derived
        rows, findings = await in_turn(self._statement.analyst, lambda: (derived.rows(), derived.findings()))
        self._answer.releases[input_id], self._answer.findings[input_id] = rows, findings
        self._inputs.keep_release(input_id, self._plan.private[input_id].release, rows, findings)
        self._used |= planner.used
        self._shows_figures |= derived.shows_anything

    def _new_answer(self) -> NewAnswer:
        body, oldest = self._cache.pack(self._answer), self._holdings.oldest(self._used, is_current=True)
        return NewAnswer(self._cache.key, body, oldest, self._statement.clock_lag())

    async def _keep_free(self) -> str:
        analyst, answer = self._statement.analyst, self._new_answer()
        oldest = self._holdings.oldest(self._used)
        assert oldest is not None
        if not self._is_short:
            await self._ledger.keep(analyst, answer)
        self._ledger.uses.note(analyst, charges=self._holdings.charges(self._used))
        return describe_derived(oldest, self._holdings.balance, is_short=self._is_short)

    async def _settle(self, buyer: Buyer) -> str:
        assert buyer.receipt is not None
        statement, ceiling = self._statement, buyer.receipt.cost.rho + buyer.adopted
        is_lowered = ceiling < Fraction(self._plan.rho) * Fraction(99, 100)
        is_starved = ceiling < Fraction(self._plan.rho) / 2 and not self._shows_figures
        # An earlier release's answer can shape a later one, so whoever adopts this needs its tables too.
        parents = self._holdings.charges(self._parents | self._used)
        measurements = await in_turn(statement.analyst, self._holdings.packed)
        is_whole = measurements and not buyer.adopted
        purchase = Purchase(self._recipe if is_whole else None, parents, statement.clock_lag(), measurements)
        balance = await buyer.settle(purchase, None if is_starved else self._new_answer())
        if is_starved:
            raise BudgetExhausted(
                "the privacy budget is nearly spent, and what is left is too little for so few people",
                hint="Ask about larger groups, or have the steward raise the budget. The charge stays.",
            )
        spent = max(buyer.spent, min(LEAST_RHO, buyer.receipt.cost.rho)) + buyer.adopted
        was_short = is_lowered and buyer.spent > buyer.receipt.cost.rho * Fraction(9, 10)
        return describe_settled(spent, balance, is_lowered=was_short, is_hopeless=self._is_hopeless)
