"""Concurrent callers share a trip to the database, but never a result, a refusal or a charge."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import asyncpg
import pytest

from pgveil.accountant.ledger.batches import Batches
from pgveil.accountant.ledger.client import Ledger
from pgveil.accountant.ledger.records import Charge, NewAnswer, Purchase
from pgveil.model.errors import BudgetExhausted
from support.proxy import eventually

RHO = Decimal("0.02")


class Doubler:
    """Each run waits for a `release`."""

    def __init__(self):
        self.runs, self.gate, self.batches = [], asyncio.Semaphore(0), Batches(self.run)

    async def run(self, items):
        self.runs.append(items)
        await self.gate.acquire()
        return [ValueError(item) if item < 0 else 2 * item for item in items]

    async def submit(self, *items):
        callers = [asyncio.create_task(self.batches.submit(item)) for item in items]
        for _ in range(5):
            await asyncio.sleep(0)
        return callers

    def release(self):
        self.gate.release()


def test_who_arrives_during_a_run_shares_the_next():
    async def scenario():
        doubler = Doubler()
        callers = [*await doubler.submit(1), *await doubler.submit(2, -3), *await doubler.submit(4)]
        doubler.release()
        doubler.release()
        return doubler.runs, await asyncio.gather(*callers, return_exceptions=True)

    runs, (one, two, three, four) = asyncio.run(scenario())
    assert runs == [[1], [2, -3, 4]]
    assert (one, two, three.args, four) == (2, 4, (-3,), 8)


def test_a_caller_who_leaves_is_left_out_and_takes_nobody_along():
    async def scenario():
        doubler = Doubler()
        gone_during, stays = await doubler.submit(1, 2)
        gone_before, later = await doubler.submit(3, 4)
        gone_during.cancel()
        gone_before.cancel()
        doubler.release()
        doubler.release()
        return doubler.runs, await stays, await later

    assert asyncio.run(scenario()) == ([[1, 2], [4]], 4, 8)


def test_a_stuck_run_ends_with_its_last_caller():
    async def scenario():
        doubler = Doubler()
        for caller in [*await doubler.submit(1), *await doubler.submit(2)][::-1]:
            caller.cancel()
        await doubler.submit()
        (last,) = await doubler.submit(3)
        doubler.release()
        return doubler.runs, await asyncio.wait_for(last, 20)

    assert asyncio.run(scenario()) == ([[1], [3]], 6)


def test_a_run_that_never_ends_does_not_hold_up_the_next():
    async def run(items):
        if items == ["stuck"]:
            await asyncio.Event().wait()
        return items

    async def scenario():
        batches = Batches(run)
        stuck = asyncio.create_task(batches.submit("stuck"))
        await asyncio.sleep(0.01)
        return await asyncio.wait_for(batches.submit("next"), 20), stuck.done()

    assert asyncio.run(scenario()) == ("next", False)


def test_large_charges_that_are_cancelled_while_they_wait_leave_the_ledger_unlocked(deployment):
    analyst, steward = deployment.create_analyst(), deployment.steward
    waiting = "SELECT FROM pg_locks WHERE NOT granted"

    async def scenario():
        async with asyncpg.create_pool(deployment.dsn, min_size=1) as pool:
            ledger = Ledger(pool)
            large = Charge(analyst, "x" * 900_000, RHO, False, Decimal(1), "counts", "", [], [])
            with steward.transaction():
                steward.execute("SELECT pgveil._lock_spend()")
                charges = [asyncio.create_task(ledger.charge(large, None, "UTC")) for _ in range(16)]
                await asyncio.to_thread(eventually, lambda: steward.execute(waiting).rowcount)
                for charge in charges:
                    charge.cancel()
                await asyncio.wait(charges)
            return await asyncio.wait_for(ledger.charge(large, None, "UTC"), 20)

    assert asyncio.run(scenario()).analyst == analyst


def charge_at_once(deployment, analysts, then=None):
    async def scenario():
        async with asyncpg.create_pool(deployment.dsn, min_size=1) as pool:
            ledger = Ledger(pool)
            charges = (
                Charge(each, "SELECT", RHO, False, Decimal(1), "counts", "", [], []) for each in analysts
            )
            receipts = await asyncio.gather(
                *(ledger.charge(each, None, "UTC") for each in charges), return_exceptions=True
            )
            return await then(ledger, receipts) if then else receipts

    return asyncio.run(scenario())


def test_charges_made_at_once_share_a_commit(deployment):
    analysts = [deployment.create_analyst() for _ in range(3)]
    receipts = charge_at_once(deployment, analysts)
    rows = deployment.steward.execute("SELECT id, analyst, xmin FROM pgveil.ledger ORDER BY id").fetchall()
    assert [(each.id, each.analyst) for each in receipts] == [row[:2] for row in rows]
    assert len({row[2] for row in rows}) == 1


@pytest.mark.parametrize("order", ["rpp", "prp", "ppr"])
def test_a_refusal_is_the_refused_analysts_alone_and_nobody_pays_twice(deployment, order):
    named = {"r": deployment.create_analyst(), "p": deployment.create_analyst("1")}  # One charge fits.
    receipts = charge_at_once(deployment, [named[each] for each in order])
    assert isinstance(receipts.pop(order.rindex("p")), BudgetExhausted)
    rows = deployment.steward.execute("SELECT id, analyst FROM pgveil.ledger ORDER BY id").fetchall()
    assert [(each.id, each.analyst) for each in receipts] == rows


def test_answers_stored_at_once_each_keep_their_question(deployment):
    analyst, questions = deployment.create_analyst(), [b"c", b"a", b"b"]

    async def store_and_recall(ledger, receipts):
        pairs = zip(receipts, questions, strict=True)
        await asyncio.gather(
            *(ledger.settle(paid, paid.cost, Purchase(), NewAnswer(each, each * 2)) for paid, each in pairs)
        )
        return [(await ledger.recall(analyst, RHO, each, "UTC", timedelta())).body for each in questions]

    assert charge_at_once(deployment, [analyst] * 3, store_and_recall) == [b"cc", b"aa", b"bb"]


@pytest.mark.parametrize("is_suspended", [False, True])
def test_those_who_recall_at_once_each_get_what_is_their_own(deployment, is_suspended):
    ana, bob, cyd = (deployment.create_analyst() for _ in range(3))

    async def store_and_recall(ledger, receipts):
        for paid in receipts:
            await ledger.settle(paid, paid.cost, Purchase(), NewAnswer(b"q", paid.analyst.encode()))
        deployment.steward.execute(
            "SELECT pgveil.configure_analyst(%s, 'suspended', %s)", [bob, is_suspended]
        )
        recalls = (ledger.recall(each, RHO, b"q", "UTC", timedelta()) for each in (cyd, ana, bob, ana))
        return await asyncio.gather(*recalls, return_exceptions=True)

    unpaid, first, bobs, second = charge_at_once(deployment, [ana, bob], store_and_recall)
    assert (unpaid, first.body, second.body) == (None, ana.encode(), ana.encode())
    if is_suspended:
        assert bobs.sqlstate == "42501"
    else:
        assert bobs.body == bob.encode()
