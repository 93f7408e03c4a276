"""The ledger's client without a proxy around it, with the privileges of one."""

import asyncio
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import asyncpg

from pgveil.accountant.cost import Cost
from pgveil.accountant.ledger.client import Ledger
from pgveil.accountant.ledger.records import Charge, NewMeasurement, Purchase

RHO = Decimal("0.006")


def wanting(analyst, rho=RHO, kind="counts", thresholds=True):
    return Charge(analyst, "SELECT", Decimal(rho), thresholds, Decimal("0.5"), kind, "", ["public.t"], [])


def cost(rho, delta=0):
    return Cost(Fraction(rho), Fraction(delta))


def measured(body, topic=b"t", filters=(), teaches=False, closed_until=None):
    return NewMeasurement(topic, filters, teaches, body, closed_until)


class Desk:
    """One worker's client. `run` waits for one of its calls."""

    def __init__(self, run, ledger):
        self.run, self.ledger = run, ledger

    def reserve(self, analyst, recipe=None, **charge):
        return self.run(self.ledger.reserve(wanting(analyst, **charge), recipe, "UTC"))

    def settle(self, receipt, used, answer=None, **purchase):
        return self.run(self.ledger.settle(receipt, used, Purchase(**purchase), answer))

    def buy(self, analyst, *measurements, recipe=None, price="0.001", rho=RHO, **purchase):
        receipt = self.reserve(analyst, rho=rho)
        self.settle(receipt, cost(price), recipe=recipe, measurements=measurements, **purchase)
        return receipt.id

    def holdings(self, analyst, topics=(b"t",), filters=(), zone="UTC", **options):
        return self.run(self.ledger.holdings(analyst, RHO, topics, filters, zone, **options))

    def bodies(self, analyst, **search):
        return [each.body for each in self.holdings(analyst, **search).measurements]

    def recall(self, analyst, question):
        return self.run(self.ledger.recall(analyst, RHO, question, "UTC", timedelta()))


def proxy_pool(deployment):
    return asyncpg.create_pool(deployment.dsn, min_size=1, server_settings={"role": "pgveil_proxy"})


@contextmanager
def open_desk(deployment):
    async def connect():
        return await proxy_pool(deployment)

    with asyncio.Runner() as runner:
        pool = runner.run(connect())
        try:
            yield Desk(runner.run, Ledger(pool))
        finally:
            runner.run(pool.close())
