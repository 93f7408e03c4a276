"""The client of the ledger, which lives in the source database and does the arithmetic itself."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import asyncpg

from pgveil.accountant.calibration import Cost
from pgveil.model.errors import ClientError

# The ledger writes these errors for the analyst: a budget that is too small, an analyst who is gone.
_FOR_THE_ANALYST = (asyncpg.ConfigurationLimitExceededError, asyncpg.InvalidAuthorizationSpecificationError)
_REMEMBERED_PRICES = 1000


@dataclass(frozen=True, slots=True)
class Balance:
    epsilon_limit: Decimal
    epsilon_spent: Decimal
    queries_left: int


class Ledger:
    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool
        self._prices: dict[tuple[Decimal, Decimal], Decimal] = {}

    async def price(self, epsilon: Decimal, delta: Decimal) -> Decimal:
        """The ρ of a statement that is (epsilon, delta)-DP when taken alone."""
        if (rho := self._prices.get((epsilon, delta))) is None:
            rho = Decimal(await self._pool.fetchval("SELECT pgveil.rho($1, $2)", epsilon, delta))
            if len(self._prices) < _REMEMBERED_PRICES:
                self._prices[epsilon, delta] = rho
        return rho

    async def charge(self, analyst: str, query: str, rho: Decimal, thresholds: bool) -> tuple[Cost, Balance]:
        """Ensures: the cost is durably in the ledger when this returns."""
        delta, *balance = await self._call("pgveil.charge($1, $2, $3, $4)", analyst, query, rho, thresholds)
        return Cost(Fraction(rho), Fraction(delta)), Balance(*balance)

    async def balance(self, analyst: str, rho: Decimal) -> Balance:
        return Balance(*await self._call("pgveil.balance($1, $2)", analyst, rho))

    async def _call(self, function: str, *arguments: object) -> asyncpg.Record:
        try:
            (row,) = await self._pool.fetch(f"SELECT * FROM {function}", *arguments)
        except _FOR_THE_ANALYST as error:
            raise ClientError(error.args[0], hint=error.hint or "", sqlstate=error.sqlstate) from None
        return row
