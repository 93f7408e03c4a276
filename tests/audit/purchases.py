"""What the planner buys for a sequence of statements, to be bought again on neighbouring databases."""

import asyncio
from typing import NamedTuple
from unittest import mock

from psycopg.conninfo import make_conninfo

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms import slices, steering
from pgveil.engine.planner import Order
from pgveil.engine.purchase import Buyer
from pgveil.engine.respond import respond
from pgveil.engine.source import open_source
from support.engine import ANALYST, DELTA, SourceAsStage, _prepare, policy_of


class Bought(NamedTuple):
    statement: str
    order: Order
    sql: str
    ceiling: Cost
    min_group_size: int

    @property
    def is_sliced(self):
        return bool(self.order.recipe.layout.slices)

    def read(self, steward):
        bounded, records = self.order.recipe.bounded, steward.execute(self.sql)
        return bounded.slices(records) if self.is_sliced else bounded.totals(records)

    def measure(self, exact, odometer):
        """The outcome for the people who are asked about, and those for the others."""
        recipe, aim = self.order.recipe, self.order.aim
        spec, ceiling, k = recipe.bounded.spec, self.ceiling, self.min_group_size
        if self.is_sliced:
            return slices.measure_slices(spec, ceiling, recipe.domains, exact, aim, k, odometer)
        return steering.measure_to_target(spec, ceiling, recipe.domains[0], exact, aim, odometer), None


def purchases(steward, sequences):
    """Each sequence has pairs of a statement and its settings, and starts with an empty store."""
    if ANALYST not in policy_of(steward).verifiers:
        steward.execute("SELECT pgveil.create_analyst(%s, 'never logs in', 1e3)", [ANALYST])
    bought, measure = [], Buyer.measure

    async def record(buyer, order, rho, guard, inputs):
        statement, sql = buyer._statement, order.recipe.bounded.sql(inputs)
        bought.append(Bought(statement.text, order, sql, Cost(rho, DELTA), statement.policy.min_group_size))
        return await measure(buyer, order, rho, guard, inputs)

    with mock.patch.object(Buyer, "measure", record), mock.patch("pgveil.engine.timing_guard.delay", _none):
        asyncio.run(_ask(steward, sequences))
    return bought


def _none(*_):
    return 0


async def _ask(steward, sequences):
    login = {name: getattr(steward.info, name) for name in ("host", "port", "dbname", "user", "password")}
    async with open_source(make_conninfo(**login)) as source:
        following = asyncio.create_task(source.holds.follow())  # Or a read that failed would wait for ever.
        try:
            for sequence in sequences:
                steward.execute("SELECT pgveil.forget_answers()")
                for sql, settings in sequence:
                    stage = SourceAsStage(steward, **settings)
                    await respond(await _prepare(steward, sql, stage), source, stage, asyncio.Future())
        finally:
            following.cancel()
