"""The client of the ledger, which lives in the source database and does the arithmetic itself."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import chain, count
from typing import Any

import asyncpg

from pgveil.accountant.cost import Cost
from pgveil.accountant.ledger.batches import Batches
from pgveil.accountant.ledger.database import Pool
from pgveil.model.errors import BudgetExhausted, ClientError

_REMEMBERED_PRICES = 1000
_FOR_THE_ANALYST = ("28000", "42501", "53400", "55000")  # With a hint, these are the ledger's own words.
_ON_HOLD = "PV001"


class OnHold(Exception):
    """The ledger gives this analyst no private answer. It is not for showing: see engine/holds.py."""


@dataclass(frozen=True, slots=True)
class Balance:
    epsilon_limit: Decimal
    epsilon_spent: Decimal
    queries_left: int


@dataclass(frozen=True, slots=True)
class Charge:
    """What the ledger records of a statement."""

    analyst: str
    query: str
    rho: Decimal
    thresholds: bool
    epsilon: Decimal
    kind: str
    address: str
    tables: Sequence[str]
    mechanisms: Sequence[str]


@dataclass(frozen=True, slots=True)
class StoredAnswer:
    at: datetime
    body: bytes
    balance: Balance
    is_current: bool = True  # From the analyst's running refresh period.


@dataclass(frozen=True, slots=True)
class Receipt:
    id: int
    analyst: str
    cost: Cost
    balance: Balance
    stored: StoredAnswer | None  # Someone else's answer, which the charge bought in place of a fresh one.


class Ledger:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._charges = Batches[Sequence[Any], asyncpg.Record](partial(self._call_for_each, "charge"))
        self._stores = Batches[tuple[bytes, str, int, bytes, timedelta], None](self._store_all)
        self._prices: dict[tuple[Decimal, Decimal], Decimal] = {}
        # How far the ledger had come, and each analyst's lifetime ρ, so that going backwards shows.
        self._mark: Mapping[str, Any] = {"charges": 0}
        self._lifetimes: dict[str, Decimal] = {}

    async def price(self, epsilon: Decimal, delta: Decimal) -> Decimal:
        """The ρ of a statement that is (epsilon, delta)-DP when taken alone."""
        if (rho := self._prices.get((epsilon, delta))) is None:
            rho = Decimal(await self._pool.fetchval("SELECT pgveil.rho($1, $2)", epsilon, delta))
            if len(self._prices) < _REMEMBERED_PRICES:
                self._prices[epsilon, delta] = rho
        return rho

    async def charge(self, charge: Charge, question: bytes | None, zone: str) -> Receipt:
        """Ensures: the cost is durably in the ledger when this returns. A question allows a stored answer."""
        arguments = (
            *(
                charge.analyst,
                charge.query,
                charge.rho,
                charge.thresholds,
                charge.epsilon,
                charge.kind,
                charge.address,
            ),
            *(charge.tables, charge.mechanisms, question, zone, json.dumps(self._mark)),
        )
        with _passing_on_refusals():
            delta, limit, spent, left, mark, answered_at, body, _ = await self._charges.submit(arguments)
        mark, balance = json.loads(mark), Balance(limit, spent, left)
        self._remember(mark)
        stored = StoredAnswer(answered_at, body, balance) if answered_at else None
        return Receipt(
            mark["charges"], charge.analyst, Cost(Fraction(charge.rho), Fraction(delta)), balance, stored
        )

    async def recall(
        self, analyst: str, rho: Decimal, question: bytes, zone: str, clock_lag: timedelta
    ) -> StoredAnswer | None:
        """The newest answer that the analyst has paid for."""
        found = await self._call("recall", analyst, rho, question, zone, json.dumps(self._mark), clock_lag)
        for limit, spent, left, answered_at, body, is_current, _ in found:
            return StoredAnswer(answered_at, body, Balance(limit, spent, left), is_current)
        return None

    async def store(self, receipt: Receipt, question: bytes, body: bytes, clock_lag: timedelta) -> None:
        """`clock_lag` is how long before the charge the question read the clock."""
        with _passing_on_refusals():
            await self._stores.submit((question, receipt.analyst, receipt.id, body, clock_lag))

    async def held(self, analysts: Collection[str]) -> list[str]:
        """Those of them who are on hold."""
        return list(await self._pool.fetchval("SELECT pgveil.held($1)", list(analysts)))

    async def quote(self, analyst: str, rho: Decimal) -> Cost:
        """What a charge of `rho` would buy now."""
        (balance,) = await self._call("balance", analyst, rho)
        return Cost(Fraction(rho), Fraction(balance["delta"]))

    async def witness(self) -> None:
        """Learn of other proxies' charges. If the ledger has lost some, tell it what they came to."""
        sent = self._mark
        seen = json.dumps({**sent, "analysts": self._lifetimes}, default=str)
        ((mark, _),) = await self._call("witness", seen)
        if self._mark is sent:  # After a restore, the new mark can be the lower one.
            self._mark = {"charges": -1}
        self._remember(json.loads(mark))

    def _remember(self, mark: Mapping[str, Any]) -> None:
        for analyst, rho in mark["analysts"].items():
            self._lifetimes[analyst] = max(Decimal(rho), self._lifetimes.get(analyst, Decimal()))
        if mark["charges"] > self._mark["charges"]:
            self._mark = {**mark, "analysts": {}}

    async def _call(self, function: str, *arguments: object) -> list[asyncpg.Record]:
        with _passing_on_refusals():
            return await self._pool.fetch(*_statement(function, [arguments]))

    async def _store_all(
        self, answers: Sequence[tuple[bytes, str, int, bytes, timedelta]]
    ) -> list[Exception | None]:
        """In the order of the rows that they lock, so that two proxies do not deadlock."""
        ordered = [(charge, question, *rest) for question, _, charge, *rest in sorted(answers)]
        results = zip(ordered, await self._call_for_each("store_answer", ordered), strict=True)
        failures = {charge: result for (charge, *_), result in results if isinstance(result, Exception)}
        return [failures.get(charge) for _, _, charge, *_ in answers]

    async def _call_for_each(
        self, function: str, calls: Sequence[Sequence[Any]]
    ) -> Sequence[asyncpg.Record | Exception]:
        """In one transaction. If that fails then each alone, so that nobody's refusal is another's."""
        results = list[asyncpg.Record | Exception]()
        # On the same connection, so that nothing is repeated after a commit whose reply was lost.
        async with self._pool.acquire() as connection:
            if len(calls) > 1:
                with suppress(asyncpg.PostgresError):
                    return await connection.fetch(*_statement(function, calls))
            for arguments in calls:
                try:
                    results += await connection.fetch(*_statement(function, [arguments]))
                except Exception as error:
                    results.append(error)
        return results


def _statement(function: str, calls: Sequence[Sequence[Any]]) -> list[Any]:
    """The SQL and its arguments. Not `fetchmany`, which can leave its transaction open when cancelled."""
    numbers = count(1)
    selects = (
        f"SELECT *, {at} AS place FROM pgveil.{function}({', '.join(f'${next(numbers)}' for _ in arguments)})"
        for at, arguments in enumerate(calls)
    )
    return [f"{' UNION ALL '.join(selects)} ORDER BY place", *chain(*calls)]


@contextmanager
def _passing_on_refusals() -> Iterator[None]:
    try:
        yield
    except asyncpg.PostgresError as error:
        if error.sqlstate == _ON_HOLD:
            raise OnHold from None
        if error.sqlstate not in _FOR_THE_ANALYST or not error.hint:
            raise
        refusal = BudgetExhausted if error.sqlstate == BudgetExhausted.sqlstate else ClientError
        raise refusal(error.args[0], hint=error.hint, sqlstate=error.sqlstate) from None
