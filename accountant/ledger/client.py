"""The client of the ledger, which lives in the source database and does the arithmetic itself."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date, timedelta
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction
from functools import lru_cache, partial
from itertools import chain, count, islice
from typing import Any

import asyncpg

from pgveil.accountant.cost import Cost
from pgveil.accountant.ledger.batches import Batches
from pgveil.accountant.ledger.database import Connection, Pool
from pgveil.accountant.ledger.records import (
    Balance,
    Charge,
    Holdings,
    NewAnswer,
    Purchase,
    Receipt,
    StoredAnswer,
)
from pgveil.accountant.ledger.savings import Savings
from pgveil.accountant.ledger.store import MeasurementCache, Uses, describe, unpack
from pgveil.model.errors import BudgetExhausted, ClientError
from pgveil.model.reach import Reach

_REMEMBERED_PRICES = 1000
_FOR_THE_ANALYST = ("28000", "42501", "53400", "55000")  # With a hint, these are the ledger's own words.
_ON_HOLD = "PV001"
_UPWARD = Context(prec=12, rounding=ROUND_CEILING)

_Rows = list[asyncpg.Record]
_Calls = Batches[Sequence[Any], _Rows]


class OnHold(Exception):
    """The ledger gives this analyst no private answer. It is not for showing: see engine/holds.py."""


class Ledger:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._charges, self._reservations = self._batches("charge"), self._batches("reserve")
        self._settlements, self._keeps = self._batches("settle"), self._batches("keep")
        self._recalls = _Calls(self._recall_all)
        self._measurements, self.uses = MeasurementCache(pool), Uses(pool)
        self.savings = Savings(pool)
        self._prices: dict[tuple[Decimal, Decimal], Decimal] = {}
        # How far the ledger had come, and each analyst's lifetime ρ, so that going backwards shows.
        self._mark: Mapping[str, Any] = {"charges": 0}
        self._lifetimes: dict[str, tuple[int, str]] = {}  # Each with the row at which it was so.

    async def price(self, epsilon: Decimal, delta: Decimal) -> Decimal:
        """The ρ of a statement that is (epsilon, delta)-DP when taken alone."""
        if (rho := self._prices.get((epsilon, delta))) is None:
            rho = Decimal(await self._pool.fetchval("SELECT pgveil.rho($1, $2)", epsilon, delta))
            if len(self._prices) < _REMEMBERED_PRICES:
                self._prices[epsilon, delta] = rho
        return rho

    async def charge(self, charge: Charge, question: bytes | None, zone: str) -> Receipt:
        """Ensures: the cost is durably in the ledger when this returns. A question allows a stored answer."""
        row = await self._pay(self._charges, charge, question, zone)
        stored = StoredAnswer(row["answered_at"], row["body"], _balance(row)) if row["answered_at"] else None
        return replace(_receipt(charge, charge.rho, row), stored=stored)

    async def reserve(self, charge: Charge, recipe: bytes | None, zone: str) -> Receipt:
        """Charge a ceiling of at most `charge.rho`. A recipe allows adopting someone else's purchase.

        Ensures: the receipt's cost is durably in the ledger when this returns, and stays unless settled.
        """
        row = await self._pay(self._reservations, charge, recipe, zone)
        return replace(_receipt(charge, row["charged_rho"], row), is_adopted=row["is_adopted"])

    async def settle(
        self, receipt: Receipt, used: Cost, purchase: Purchase, answer: NewAnswer | None
    ) -> Balance:
        """Release what a reservation did not use, and store what it bought. An exact charge stays whole.

        Requires: `used` covers all that was measured, and the timing delay is over.
        """
        if used.rho > receipt.cost.rho or used.delta > receipt.cost.delta:
            raise ValueError("a statement used more than it was charged")
        amounts = (None, None) if used == receipt.cost else (_rounded_up(used.rho), _rounded_up(used.delta))
        arguments: list[Any] = [receipt.id, *amounts, receipt.head, receipt.wanted]
        arguments += [describe(purchase), [each.body for each in purchase.measurements]]
        if answer:
            arguments += [answer.question, answer.body, answer.at, answer.clock_lag, answer.is_shared]
        balance = _balance(await self._write(self._settlements, arguments))
        return replace(balance, periods=receipt.balance.periods, weight=receipt.balance.weight)

    async def keep(self, analyst: str, answer: NewAnswer) -> None:
        """Store an answer that was derived for free. It is never shared."""
        await self._write(self._keeps, (analyst, answer.question, answer.body, answer.at, answer.clock_lag))

    async def recall(
        self, analyst: str, rho: Decimal, question: bytes, zone: str, clock_lag: timedelta
    ) -> StoredAnswer | None:
        """The newest answer that the analyst has paid for."""
        with _passing_on_refusals():
            rows = await self._recalls.submit((analyst, rho, question, zone, clock_lag))
        for row in rows:
            return StoredAnswer(row["answered_at"], row["body"], _balance(row), row["is_current"])
        return None

    async def holdings(
        self,
        analyst: str,
        rho: Decimal,
        topics: Sequence[bytes],
        filters: Sequence[bytes],
        zone: str,
        *,
        kind: str | None = None,
        since: date | None = None,
    ) -> Holdings:
        """The analyst's current measurements on these topics that teach, or have no filters but these.

        With them come the closed ones that end after `since`, whenever they were measured.
        Given the statement's kind, the ceiling heeds that kind's share.
        """
        seen = json.dumps(self._mark)
        (row,) = await self._call(
            "holdings", analyst, rho, list(topics), list(filters), zone, seen, kind, since
        )
        measurements = await self._measurements.load(row["keys"])
        current = frozenset(unpack(row["current_keys"]))
        return Holdings(Fraction(row["ceiling"]), _balance(row), measurements, row["local_now"], current)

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
        lifetimes = {analyst: rho for analyst, (_, rho) in self._lifetimes.items()}
        ((mark, _),) = await self._call("witness", json.dumps({**sent, "analysts": lifetimes}))
        if self._mark is sent:  # After a restore, the new mark can be the lower one.
            self._mark = {"charges": -1}
            self._lifetimes = {analyst: (-1, rho) for analyst, (_, rho) in self._lifetimes.items()}
        self._remember(json.loads(mark))

    def _remember(self, mark: Mapping[str, Any]) -> None:
        """Replies come in any order, and a settlement lowers a total: the later row counts."""
        for analyst, rho in mark["analysts"].items():
            if analyst not in self._lifetimes or mark["charges"] > self._lifetimes[analyst][0]:
                self._lifetimes[analyst] = mark["charges"], rho
        if mark["charges"] > self._mark["charges"]:
            self._mark = {**mark, "analysts": {}}

    def _batches(self, function: str) -> _Calls:
        return Batches(partial(self._write_all, function))

    async def _pay(self, calls: _Calls, charge: Charge, key: bytes | None, zone: str) -> asyncpg.Record:
        arguments = (
            *(charge.analyst, charge.query, charge.rho, charge.thresholds, charge.epsilon, charge.kind),
            *(charge.address, charge.tables, charge.mechanisms, key, zone, json.dumps(self._mark)),
            charge.reach and _describe_reach(charge.reach),
        )
        return await self._write(calls, arguments)

    async def _write(self, calls: _Calls, arguments: Sequence[Any]) -> asyncpg.Record:
        with _passing_on_refusals():
            (row,) = await calls.submit(arguments)
        if mark := row.get("mark"):
            self._remember(json.loads(mark))
        return row

    async def _call(self, function: str, *arguments: object) -> list[asyncpg.Record]:
        with _passing_on_refusals():
            return await self._pool.fetch(*_statement(function, [arguments]))

    async def _write_all(self, function: str, calls: Sequence[Sequence[Any]]) -> Sequence[_Rows | Exception]:
        # On one connection, so that nothing is repeated after a commit whose reply was lost.
        async with self._pool.acquire() as connection:
            return await _call_for_each(connection, function, calls)

    async def _recall_all(self, calls: Sequence[Sequence[Any]]) -> Sequence[_Rows | Exception]:
        """Those who ask the same share one call."""
        distinct, seen = list(dict.fromkeys(calls)), json.dumps(self._mark)
        arguments = [(*asked, seen, clock_lag) for *asked, clock_lag in distinct]
        found = dict(zip(distinct, await _call_for_each(self._pool, "recall", arguments), strict=True))
        return [found[each] for each in calls]


async def _call_for_each(
    connection: Connection, function: str, calls: Sequence[Sequence[Any]]
) -> Sequence[_Rows | Exception]:
    """In one transaction. If that fails then each alone, so that nobody's refusal is another's."""
    if len(calls) > 1:
        with suppress(asyncpg.PostgresError):
            by_call = [list[asyncpg.Record]() for _ in calls]
            for row in await connection.fetch(*_statement(function, calls)):
                by_call[row["place"]].append(row)
            return by_call
    results = list[_Rows | Exception]()
    for arguments in calls:
        try:
            results.append(await connection.fetch(*_statement(function, [arguments])))
        except Exception as error:
            results.append(error)
    return results


def _balance(row: asyncpg.Record) -> Balance:
    return Balance(
        row["epsilon_limit"], row["epsilon_spent"], row["queries_left"], row["rho_limit"], row["rho_left"]
    )


def _receipt(charge: Charge, rho: Decimal, row: asyncpg.Record) -> Receipt:
    mark, cost = json.loads(row["mark"]), Cost(Fraction(rho), Fraction(row["delta"]))
    balance = replace(_balance(row), periods=row["periods"], weight=row["weight"])
    return Receipt(mark["charges"], charge.analyst, cost, balance, bytes.fromhex(mark["head"]), charge.rho)


def _describe_reach(reach: Reach) -> str:
    since, until = ("" if day in (date.min, date.max) else day for day in (reach.since, reach.until))
    days = f"[{since},{until})" if reach.is_timed else "empty"
    return json.dumps({"days": days, "replaces": reach.replaces, "charges_all": reach.charges_all})


def _rounded_up(amount: Fraction) -> Decimal:
    return _UPWARD.divide(amount.numerator, amount.denominator)


def _statement(function: str, calls: Sequence[Sequence[Any]]) -> list[Any]:
    """The SQL and its arguments. Not `fetchmany`, which can leave its transaction open when cancelled."""
    return [_sql(function, tuple(map(len, calls))), *chain(*calls)]


@lru_cache
def _sql(function: str, widths: Sequence[int]) -> str:
    parameters = (f"${number}" for number in count(1))
    selects = (
        f"SELECT *, {at} AS place FROM pgveil.{function}({', '.join(islice(parameters, width))})"
        for at, width in enumerate(widths)
    )
    return " UNION ALL ".join(selects)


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
