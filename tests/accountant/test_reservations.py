"""A ceiling is reserved before the read, and what was not used is released after it."""

import asyncio
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from subprocess import PIPE, Popen

import asyncpg
import pytest

from pgveil.accountant.ledger.client import OnHold
from pgveil.accountant.ledger.records import NewAnswer, Purchase
from pgveil.model.errors import BudgetExhausted, ClientError
from support.clock import set_clock
from support.ledger import RHO, cost, measured, open_desk, wanting
from support.proxy import deploy, eventually

LEAST = Decimal("3e-5")
VERIFY = "SELECT ok, first_bad_id FROM pgveil.verify_ledger()"


@pytest.fixture(scope="module")
def office(server):
    with deploy(server) as deployed:
        yield deployed


@pytest.fixture
def desk(office):
    with open_desk(office) as opened:
        yield opened
    assert row(office, VERIFY) == (True, None)


def row(office, sql, *parameters):
    return office.steward.execute(sql, parameters or None).fetchone()


def spent(office, analyst):
    """In this period, in all, and by the ledger's rows."""
    own = row(office, "SELECT rho_spent, lifetime_rho FROM pgveil.budgets WHERE analyst = %s", analyst)
    return own + row(office, "SELECT sum(rho) FROM pgveil.ledger WHERE analyst = %s", analyst)


def leave(office, analyst, rho):
    spend = "SELECT pgveil.record_spend(analyst, rho_limit - rho_spent - %s, 'elsewhere') FROM pgveil.budgets"
    row(office, f"{spend} WHERE analyst = %s", Decimal(rho), analyst)


def test_a_settlement_releases_what_was_not_used(office, desk):
    ana, cap = office.create_analyst(4), "SELECT rho_spent, delta_spent FROM pgveil.settings"
    rho, delta = row(office, cap)
    receipt = desk.reserve(ana)
    assert receipt.cost.rho == RHO
    assert receipt.cost.delta > 0
    assert spent(office, ana) == (RHO,) * 3

    balance = desk.settle(receipt, cost(Fraction(1, 3000)))

    net = Decimal("0.000333333333334")  # Rounded up.
    assert spent(office, ana) == (net,) * 3
    assert row(office, cap) == (rho + net, delta)
    assert balance.rho_left == balance.rho_limit - net
    assert balance.queries_left == receipt.balance.queries_left + 1
    statement = (
        "SELECT rho, delta, ceiling_rho, epsilon, settled_by FROM pgveil.statements WHERE analyst = %s"
    )
    assert office.steward.execute(statement, [ana]).fetchall() == [(net, 0, RHO, 0.5, receipt.id + 1)]
    summed = "SELECT sum(charges), sum(rho), sum(cap_delta) FROM pgveil._spend WHERE analyst = %s"
    assert row(office, summed, ana) == (1, net, 0)
    row(office, "SELECT pgveil.check_alerts()")
    assert row(office, summed, ana) == (1, net, 0)


@pytest.mark.parametrize(("wanted", "least"), [(RHO, LEAST), ("1e-6", Decimal("1e-6"))])
def test_a_scan_has_a_least_cost(office, desk, wanted, least):
    desk.settle(desk.reserve(ana := office.create_analyst(4), rho=wanted), cost(0))
    assert spent(office, ana) == (least,) * 3


def test_using_all_appends_nothing_and_an_exact_charge_stays_whole(office, desk):
    ana = office.create_analyst(4)
    reserved, exact = desk.reserve(ana), desk.run(desk.ledger.charge(wanting(ana), None, "UTC"))
    desk.settle(reserved, reserved.cost)
    desk.settle(exact, cost(0))
    assert row(office, "SELECT count(*), sum(rho) FROM pgveil.ledger WHERE analyst = %s", ana) == (2, 2 * RHO)


@pytest.mark.parametrize("uses_all", [False, True])
def test_a_charge_is_settled_once(office, desk, uses_all):
    receipt = desk.reserve(ana := office.create_analyst(4))
    desk.settle(receipt, receipt.cost if uses_all else cost("0.002"))
    before = spent(office, ana)
    with pytest.raises(asyncpg.PostgresError, match="already settled"):
        desk.settle(receipt, cost("0.001"))
    assert spent(office, ana) == before


def test_a_wrong_settlement_releases_nothing(office, desk):
    receipt = desk.reserve(ana := office.create_analyst(4))
    for too_much in (cost(1), cost(0, 1)):
        with pytest.raises(ValueError, match="more than it was charged"):
            desk.settle(receipt, too_much)
    with pytest.raises(asyncpg.PostgresError, match="negative"):
        desk.settle(receipt, cost(0, -1))
    with pytest.raises(ClientError, match="gone backwards"):  # As when a restore gave its id to another.
        desk.settle(replace(receipt, head=bytes(32)), cost(0))
    assert spent(office, ana) == (RHO,) * 3


RESERVE_AND_WAIT = """
import sys, types
from support.ledger import open_desk
with open_desk(types.SimpleNamespace(dsn=sys.argv[1])) as desk:
    print(desk.reserve(sys.argv[2]).id, flush=True)
    sys.stdin.read()
"""


def test_a_process_that_is_killed_before_it_settles_keeps_its_ceiling(office, desk):
    ana = office.create_analyst(4)
    command = [sys.executable, "-c", RESERVE_AND_WAIT, office.dsn, ana]
    with Popen(command, stdin=PIPE, stdout=PIPE, cwd=Path(__file__).parents[1]) as worker:
        charge = int(worker.stdout.readline())
        worker.kill()
    desk.buy(ana)
    assert row(office, "SELECT rho, settled_by FROM pgveil.statements WHERE id = %s", charge) == (RHO, None)
    assert spent(office, ana) == (RHO + Decimal("0.001"),) * 3


def test_a_settlement_that_is_cut_off_releases_and_stores_nothing(office, desk):
    """It has appended its row by then, and is waiting to store."""
    receipt = desk.reserve(ana := office.create_analyst(4))
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted AND relation = 'pgveil._measurements'::regclass"
    with ThreadPoolExecutor(1) as thread, office.steward.transaction():
        office.steward.execute("LOCK pgveil._measurements")
        settling = thread.submit(desk.settle, receipt, cost(0), measurements=[measured(b"m")])
        eventually(lambda: row(office, waiting))
        row(office, "SELECT pg_terminate_backend(%s)", *row(office, waiting))
        assert settling.exception()
    assert (spent(office, ana), desk.bodies(ana)) == ((RHO,) * 3, [])


def test_a_hold_keeps_the_ceiling_and_stores_nothing(office, desk):
    receipt = desk.reserve(ana := office.create_analyst(4))
    row(office, "SELECT pgveil.record_incident(%s, %s, '22012')", ana, receipt.id)
    for call in (
        lambda: desk.settle(receipt, cost(0), NewAnswer(b"q", b"a"), measurements=[measured(b"m")]),
        lambda: desk.run(desk.ledger.keep(ana, NewAnswer(b"q", b"a"))),
        lambda: desk.holdings(ana),
        lambda: desk.reserve(ana),
    ):
        with pytest.raises(OnHold):
            call()
    row(office, "SELECT pgveil.lift_hold(%s)", ana)
    assert (spent(office, ana), desk.bodies(ana), desk.recall(ana, b"q")) == ((RHO,) * 3, [], None)


@pytest.mark.parametrize(
    ("part_left", "part_reserved"),
    [
        ("0.9", 1),
        ("0.51", 1),
        ("0.2", 0.4112937),
        ("0.05", 0.1028234),
        ("0.01", 0.02056468),
        ("0.003", 1 / 128),
    ],
)
def test_the_ceiling_shrinks_in_the_second_half_of_a_budget(office, desk, part_left, part_reserved):
    ana = office.create_analyst(4)
    leave(office, ana, desk.holdings(ana).balance.rho_limit * Decimal(part_left))
    foretold, receipt = desk.holdings(ana).ceiling, desk.reserve(ana)
    assert foretold == receipt.cost.rho == pytest.approx(float(RHO) * part_reserved)
    own = "SELECT epsilon, pgveil.epsilon(rho, 1e-6) FROM pgveil.ledger WHERE id = %s"
    recorded, of_ceiling = row(office, own, receipt.id)
    assert recorded == (Decimal("0.5") if part_reserved == 1 else of_ceiling)


@pytest.mark.parametrize(("rho", "part_reserved"), [("0.002", 1), ("0.02", 0.4)])
def test_with_a_fifth_left_only_a_ceiling_that_fits_under_24_times_shrinks(office, desk, rho, part_reserved):
    ana = office.create_analyst(4)
    leave(office, ana, desk.holdings(ana).balance.rho_limit / 5)
    assert desk.reserve(ana, rho=rho).cost.rho == pytest.approx(float(rho) * part_reserved)


def test_the_last_of_a_budget_is_spent_down_to_the_least_cost(office, desk):
    leave(office, ana := office.create_analyst(4), "7e-5")
    for ceiling in (Fraction(RHO) / 128, Fraction("4e-5")):
        receipt = desk.reserve(ana)
        assert receipt.cost.rho == ceiling
        desk.settle(receipt, cost(0))
    assert desk.holdings(ana).ceiling == 0
    with pytest.raises(BudgetExhausted, match="budget of analyst"):
        desk.reserve(ana)


def test_the_ceiling_heeds_a_share_and_the_most_for_one_statement(office, desk):
    ana = office.create_analyst(4)
    row(office, "SELECT pgveil.set_shares(%s, counts => 99, sums => 1)", ana)
    share = Fraction(desk.holdings(ana).balance.rho_limit) / 100
    assert desk.holdings(ana, kind="sums").ceiling == share
    receipt = desk.reserve(ana, kind="sums")
    assert receipt.cost.rho == share
    with pytest.raises(BudgetExhausted, match="for sums"):
        desk.reserve(ana, kind="sums")
    desk.settle(receipt, cost("0.001"))
    assert desk.holdings(ana, kind="sums").ceiling == share - Fraction("0.001")
    row(office, "SELECT pgveil.configure_analyst(%s, 'max_epsilon', 0.1)", ana)
    assert desk.reserve(ana).cost.rho == row(office, "SELECT pgveil.rho(0.1, 1e-6)")[0]


def test_nothing_is_released_into_a_later_period(deployment):
    set_clock(deployment.steward, start := datetime(2030, 1, 1, tzinfo=UTC))
    row(deployment, "SELECT pgveil.create_analyst('ana', 'secret', 4, renews => '1 day')")
    with open_desk(deployment) as desk:
        earlier = desk.reserve("ana")
        set_clock(deployment.steward, start + timedelta(days=1))
        desk.reserve("ana")
        desk.settle(earlier, cost(0))
    assert spent(deployment, "ana") == (RHO, 2 * RHO, 2 * RHO)


@pytest.mark.parametrize("order", [("0.001", None), (None, "0.001"), (None, None)])
def test_a_commit_that_holds_a_settlement_is_durable_whatever_shares_it(office, desk, order):
    ana = office.create_analyst(4)
    receipts = [desk.reserve(ana) for _ in order]
    with office.steward.transaction():
        for receipt, used in zip(receipts, order, strict=True):
            row(office, "SELECT pgveil.settle(%s, %s::numeric)", receipt.id, used)
        assert row(office, "SHOW synchronous_commit") == ("on" if any(order) else "off",)


@pytest.mark.parametrize(
    "change", ["rho = rho - 0.0001", "delta = 0", "settles = NULL", "settles = settles - 1"]
)
def test_tampering_with_a_settlement_shows(office, desk, change):
    desk.reserve(ana := office.create_analyst(4))
    settlement = desk.buy(ana) + 1
    with office.steward.transaction(force_rollback=True):
        office.steward.execute("ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only")
        office.steward.execute(f"UPDATE pgveil.ledger SET {change} WHERE id = {settlement}")
        assert row(office, VERIFY) == (False, settlement)


def test_racing_workers_overspend_nothing_and_failures_keep_their_ceilings(deployment):
    """Four clients, each with several statements at once. Two budgets run out, and then the cap."""
    analysts = [deployment.create_analyst(budget) for budget in (1, 1, 4)]
    row(deployment, "SELECT pgveil.configure('total_epsilon', 2.5)")

    async def statements(ledger, analyst, choices):
        paid = Fraction()
        with suppress(BudgetExhausted):
            while True:
                receipt = await ledger.reserve(wanting(analyst), None, "UTC")
                used = receipt.cost
                if choices.random() < 0.8:  # The others are never settled.
                    used = cost(min(used.rho, Fraction(choices.randint(3, 400), 10**5)), used.delta)
                    await ledger.settle(receipt, used, Purchase(measurements=[measured(b"m")]), None)
                paid += used.rho
        return paid

    def worker(seed):
        async def all_at_once(ledger):
            return await asyncio.gather(
                *(statements(ledger, each, random.Random(seed)) for each in analysts * 2)
            )

        with open_desk(deployment) as desk:
            return sum(desk.run(all_at_once(desk.ledger)))

    with ThreadPoolExecutor(4) as workers:
        paid = sum(workers.map(worker, range(4)))

    at_every_row = """
        SELECT bool_and(own <= b.rho_limit), bool_and(everyones <= s.rho_limit),
               count(*) FILTER (WHERE rho < 0)
        FROM (SELECT analyst, rho, sum(rho) OVER (PARTITION BY analyst ORDER BY id) AS own,
                     sum(rho) OVER (ORDER BY id) AS everyones FROM pgveil.ledger) AS running
        JOIN pgveil.budgets b USING (analyst), pgveil.settings s"""
    within_budgets, within_cap, settlements = row(deployment, at_every_row)
    assert (within_budgets, within_cap, settlements > 10) == (True, True, True)
    total, cap = row(deployment, "SELECT rho_spent, rho_limit FROM pgveil.settings")
    assert paid == total > cap * Decimal("0.9")
    assert row(deployment, VERIFY) == (True, None)


def lose_rows_after(steward, last):
    """As a restore would, for the ledger and its totals."""
    steward.execute(f"""
        ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only;
        DELETE FROM pgveil.ledger WHERE id > {last};
        DELETE FROM pgveil._unsettled WHERE charge > {last};
        UPDATE pgveil._total_spend SET (rho, delta) = (SELECT sum(rho), sum(delta) FROM pgveil.ledger),
            (charges, head) = (SELECT id, hash FROM pgveil.ledger WHERE id = {last});
        UPDATE pgveil._analyst_spend
        SET (period_rho, lifetime_rho) = (SELECT sum(rho), sum(rho) FROM pgveil.ledger)
    """)


def test_a_restore_owes_what_was_settled_and_not_the_ceilings(deployment):
    ana = deployment.create_analyst(4)
    with open_desk(deployment) as desk:
        backed_up = desk.buy(ana) + 1
        desk.buy(ana, price="0.002")
        lose_rows_after(deployment.steward, backed_up)
        desk.run(desk.ledger.witness())
        with pytest.raises(ClientError, match="gone backwards"):
            desk.holdings(ana)
        missing = deployment.steward.execute("SELECT * FROM pgveil.record_missing_spend()").fetchall()
        assert missing == [(ana, Decimal("0.002"))]
        desk.run(desk.ledger.witness())
        desk.buy(ana)
    assert spent(deployment, ana) == (Decimal("0.004"),) * 3


def test_a_restore_that_keeps_a_ceiling_still_owes_the_lost_delta(office, desk):
    ana, totals = office.create_analyst(4), "SELECT rho_spent, delta_spent FROM pgveil.settings"
    receipt = desk.reserve(ana, thresholds=False)
    rho, _ = row(office, totals)
    with office.steward.transaction(force_rollback=True):
        with office.steward.transaction(force_rollback=True):
            row(office, "SELECT pgveil.settle(%s, 0)", receipt.id)
            row(office, "SELECT pgveil.charge(%s, 'lost', 0.001, true)", ana)
            (seen,), (_, delta) = row(office, "SELECT pgveil.witness('{}')"), row(office, totals)
        row(office, "SELECT pgveil.witness(%s)", json.dumps(seen))
        row(office, "SELECT count(*) FROM pgveil.record_missing_spend()")
        assert row(office, totals) == (rho, delta)
