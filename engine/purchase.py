"""Pay for a statement that has a target, and carry out its planner's orders.

The order that protects privacy is here: reserve the ceiling, read, add noise, wait, and only then settle.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from operator import or_

from pgveil.accountant.cost import Cost
from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.accountant.ledger.records import Balance, NewAnswer, Purchase, Receipt
from pgveil.accountant.ledger.savings import Saving
from pgveil.accountant.measurements import NoisySlices, Outcome
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.slices import measure_slices
from pgveil.accountant.mechanisms.steering import measure_to_target
from pgveil.accountant.store.tables import Table
from pgveil.engine.holds import Watch
from pgveil.engine.planner import Order
from pgveil.engine.readers import Reader
from pgveil.engine.savings import savings
from pgveil.engine.source import Source
from pgveil.engine.statement import ExecutionPlan, PrivateStatement, charge_for
from pgveil.engine.timing_guard import TimingGuard
from pgveil.model.errors import TooLarge
from pgveil.model.reach import Reach
from pgveil.model.release import Row
from pgveil.rewriter.timing.skips import find_skips


class Buyer:
    """Serves one statement. `guards` are those of its own releases, which have been weighed."""

    def __init__(
        self,
        statement: PrivateStatement,
        plan: ExecutionPlan,
        source: Source,
        reader: Reader,
        watch: Watch,
        guards: Mapping[int, TimingGuard],
    ) -> None:
        self._statement, self._plan, self._ledger, self._reader = statement, plan, source.ledger, reader
        self.watch, self._guards = watch, guards
        self.receipt: Receipt | None = None  # Of the reservation.
        self._odometer = Odometer(Cost(Fraction(), Fraction()))
        self.adoption: Receipt | None = None  # Of someone else's measurements.
        self._reach = Reach()  # The periods that are reserved, or about to be.
        self.was_confined = False  # An order was turned down for reading outside them.

    @property
    def spent(self) -> Fraction:
        return self._odometer.spent.rho

    @property
    def adopted(self) -> Fraction:
        return self.adoption.cost.rho if self.adoption else Fraction()

    async def guard(
        self, input_id: int, order: Order, inputs: Mapping[int, Sequence[Row]]
    ) -> TimingGuard | None:
        """None if lifting would let one person slow the read too much, or it reads periods that it may not.

        The last order that gets a guard before `reserve` decides which periods are reserved.
        """
        bounded, statement = order.recipe.bounded, self._statement
        guard, asked = self._guards[input_id], self._plan.reaches[input_id]
        reach = await statement.work_on_plan(statement.reach, bounded)
        if order.recipe.lifts and not asked.covers(reach):
            return None
        if self.receipt and not self._reach.covers(reach):
            self.was_confined = True
            return None
        if bounded is not self._plan.private[input_id]:
            skips = await statement.work_on_plan(find_skips, bounded.hardened, statement.policy.tables)
            guard = TimingGuard(bounded, skips, replace(statement, values=bounded.values), self._reader)
        try:
            await guard.weigh(inputs)
        except TooLarge:
            if order.recipe.lifts:
                return None
            raise
        if not self.receipt:
            later = (each for at, each in self._plan.reaches.items() if at > input_id)
            self._reach = reduce(or_, later, reach)
        return guard

    async def reserve(self, recipe: bytes | None) -> Receipt:
        """1. Committed before any read, and kept whole if the statement fails: that can depend on the data.

        If the receipt is for someone else's measurements, nothing is reserved yet.
        """
        charge = charge_for(self._statement, self._plan, self._reach)
        rho = charge.rho - Decimal(self.adopted.numerator) / self.adopted.denominator
        receipt = await self._ledger.reserve(
            replace(charge, rho=rho, thresholds=True), recipe, self._statement.timezone
        )
        if receipt.is_adopted:
            self.adoption = receipt
        else:
            self.receipt, self._odometer = receipt, Odometer(receipt.cost)
        return receipt

    async def measure(
        self, order: Order, rho: Fraction, guard: TimingGuard, inputs: Mapping[int, Sequence[Row]]
    ) -> list[Table]:
        """It spends at most `rho` of the reservation."""
        assert self.receipt is not None
        recipe, reader, receipt, odometer = order.recipe, self._reader, self.receipt, self._odometer
        bounded, ceiling = recipe.bounded, receipt.cost * (rho / receipt.cost.rho)
        k = self._statement.policy.min_group_size
        assert self._reach.covers(await self._statement.work_on_plan(self._statement.reach, bounded))

        def add_noise() -> tuple[Outcome, NoisySlices | None]:
            if recipe.layout.slices:
                exact = bounded.slices(records)
                return measure_slices(bounded.spec, ceiling, recipe.domains, exact, order.aim, k, odometer)
            totals = bounded.totals(records)
            return measure_to_target(
                bounded.spec, ceiling, recipe.domains[0], totals, order.aim, odometer
            ), None

        def take_stock() -> tuple[list[Table], list[Saving]]:
            return order.tables(asked, others), savings(order, asked, self._statement.policy.tables)

        with self.watch.reading(reader, receipt):
            # 2. Read. These exact records go to the accountant, and nowhere else.
            records = await guard.read(bounded.sql(inputs), inputs)
            # 3. Add noise.
            asked, others = await self.watch.compute(reader, receipt, add_noise)
            rows = await asyncio.to_thread(noisy_rows, asked.release)
            # 4. Wait, so that the time of the read does not show.
            await guard.wait(asked.release, rows, asked.rounds)
        tables, saved = await asyncio.to_thread(take_stock)
        self._ledger.savings.note(saved)
        return tables

    async def settle(self, purchase: Purchase, answer: NewAnswer | None) -> Balance:
        """5. Before the reply, and after every wait, or another connection could time the read."""
        assert self.receipt is not None
        await self.watch.wait_for_reports()
        return await self._ledger.settle(self.receipt, self._odometer.spent, purchase, answer)
