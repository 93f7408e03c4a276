import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest

RHO = "pgveil.rho(%s::numeric, 1e-6)"
LEFT = "epsilon_limit, epsilon_spent, queries_left"
CHARGE = f"SELECT delta, {LEFT} FROM pgveil.charge(%s, 'the query', {RHO}, true)"
BALANCE = f"SELECT {LEFT} FROM pgveil.balance(%s, {RHO})"


def create(steward, name, epsilon, renews=None):
    steward.run("SELECT pgveil.create_analyst(%s, 'pw', %s, %s)", name, epsilon, renews)


def let_pass(steward, time):
    steward.run("UPDATE pgveil._analysts SET renews_from = renews_from - %s::interval", time)
    steward.run("UPDATE pgveil._analysts SET renewed_earlier = renewed_earlier - %s::interval", time)
    steward.run("UPDATE pgveil._analyst_spend SET charged_at = charged_at - %s::interval", time)


@pytest.mark.parametrize("epsilon", [0.05, 1, 0.123456789, 1e9, 1e100])
def test_a_budget_has_room_for_exactly_one_statement_of_its_size(steward, epsilon):
    steward.run("SELECT pgveil.configure('total_epsilon', %s)", epsilon)
    create(steward, "ana", epsilon)
    limit = Decimal(str(epsilon))
    assert steward.row(BALANCE, "ana", epsilon) == (limit, 0, 1)
    assert steward.row(CHARGE, "ana", epsilon)[1:] == (limit, limit, 0)
    steward.refused("53400", CHARGE, "ana", 0.001)
    assert steward.row("SELECT epsilon_spent, lifetime_epsilon FROM pgveil.budgets") == (limit, limit)
    assert steward.value("SELECT epsilon_spent FROM pgveil.settings") == limit


def test_a_budget_of_four_buys_47_statements_at_one_half(steward):
    create(steward, "ana", 4)
    assert [steward.row(CHARGE, "ana", 0.5)[3] for _ in range(47)] == list(range(46, -1, -1))
    steward.refused("53400", CHARGE, "ana", 0.5)
    assert steward.row("SELECT max(id), sum(rho), sum(delta) FROM pgveil.ledger") == steward.row(
        "SELECT 47, rho_spent, delta_spent FROM pgveil.settings"
    )


def test_the_ledger_records_what_the_charge_returned(steward):
    create(steward, "ana", 4)
    cap = steward.value("SELECT rho_limit FROM pgveil.settings")
    first = steward.value("SELECT delta FROM pgveil.charge('ana', 'one', 0.1, true)")
    second = steward.value("SELECT delta FROM pgveil.charge('ana', 'two', 0.02, false)")
    third = steward.value("SELECT delta FROM pgveil.charge('ana', 'three', 0.05, true)")
    half = Decimal("5e-7")
    assert first / (half * Decimal("0.1") / (2 * cap)) == pytest.approx(1, abs=1e-11)
    assert third / ((half - first) * Decimal("0.05") / (2 * (cap - Decimal("0.12")))) == pytest.approx(
        1, abs=1e-11
    )
    assert second == 0
    assert steward.rows("SELECT analyst, query, rho::text, delta FROM pgveil.ledger ORDER BY at") == [
        ("ana", "one", "0.1", first),
        ("ana", "two", "0.02", 0),
        ("ana", "three", "0.05", third),
    ]


def test_delta_outlasts_a_cap_that_is_spent_and_raised_again_and_again(steward):
    create(steward, "ana", 1e100)
    for power in range(1, 100):
        steward.run("SELECT pgveil.configure('total_epsilon', %s)", f"1e{power}")
        assert steward.value("""
            SELECT c.delta > 0 FROM pgveil.settings, pgveil.charge('ana', 'q', rho_limit - rho_spent, true) c
        """)
    assert steward.value("SELECT sum(delta) < 5e-7 FROM pgveil.ledger")


def test_a_tiny_charge_under_a_vast_cap_gets_some_delta_and_a_saturated_count(steward):
    steward.run("SELECT pgveil.configure('total_epsilon', '1e100'), pgveil.configure('delta', '1e-100')")
    create(steward, "ana", 1e100)
    delta, left = steward.row(
        "SELECT delta, queries_left FROM pgveil.charge('ana', 'q', pgveil.rho(1e-300, 1e-100), true)"
    )
    assert (delta > 0, left) == (True, 2**63 - 1)


def test_the_cap_binds_all_analysts_together_and_never_renews(steward):
    steward.run("SELECT pgveil.configure('total_epsilon', '1')")
    create(steward, "ana", 4, "1 day")
    create(steward, "bob", 4, "1 day")
    steward.run(CHARGE, "ana", 1)
    let_pass(steward, "2 days")
    assert steward.row(BALANCE, "bob", 0.5) == (4, 0, 0)
    error = steward.refused("53400", CHARGE, "bob", 0.5)
    assert "whole database" in error.message_primary
    assert "No pgveil.epsilon" in error.message_hint


def test_a_refusal_names_the_largest_epsilon_that_fits_and_the_renewal(steward):
    create(steward, "ana", 1, "30 days")
    steward.run(CHARGE, "ana", 0.5)
    error = steward.refused("53400", CHARGE, "ana", 1)
    assert re.search(r'"ana".*0\.5 of 1 is spent', error.message_primary)
    renews_at = steward.value("SELECT renews_at FROM pgveil.budgets")
    assert f"{renews_at.astimezone(UTC):%Y-%m-%d %H:%M}" in error.message_hint
    fits = Decimal(re.search(r"epsilon = (\S+)", error.message_hint)[1])
    steward.refused("53400", CHARGE, "ana", fits + Decimal("0.001"))
    steward.run(CHARGE, "ana", fits)


def test_renewal_restores_the_budget_on_a_fixed_schedule_and_keeps_lifetime_spend(steward):
    create(steward, "ana", 1, "30 days")
    steward.run(CHARGE, "ana", 1)
    let_pass(steward, "29 days")
    steward.refused("53400", CHARGE, "ana", 1)
    let_pass(steward, "70 days")
    assert steward.row("SELECT epsilon_spent, lifetime_epsilon FROM pgveil.budgets") == (0, 1)
    steward.run(CHARGE, "ana", 1)
    steward.refused("53400", CHARGE, "ana", 1)
    renews_at, periods = steward.row("SELECT renews_at, lifetime_rho / rho_limit FROM pgveil.budgets")
    assert periods == 2
    assert abs(renews_at - datetime.now(UTC) - timedelta(days=21)) < timedelta(hours=2)


def test_monthly_renewal_follows_the_calendar(steward):
    create(steward, "ana", 1, "1 month")
    steward.run("UPDATE pgveil._analysts SET renews_from = '1990-01-01 00:00+00'")
    steward.run("SET LOCAL timezone = 'Pacific/Honolulu'")
    assert steward.value("""
        SELECT renews_at AT TIME ZONE 'UTC'
               = date_trunc('month', statement_timestamp() AT TIME ZONE 'UTC') + '1 month'
        FROM pgveil.budgets
    """)


def test_changing_the_schedule_neither_refunds_nor_undoes_a_renewal(steward):
    create(steward, "ana", 1, "1 day")
    steward.run(CHARGE, "ana", 1)
    steward.run("SELECT pgveil.set_budget('ana', 1, renews => '2 days')")
    steward.refused("53400", CHARGE, "ana", 1)
    let_pass(steward, "3 days")
    steward.run("SELECT pgveil.set_budget('ana', 1, renews => NULL)")
    steward.run(CHARGE, "ana", 1)
    let_pass(steward, "300 days")
    steward.refused("53400", CHARGE, "ana", 1)


def test_dropping_and_creating_an_analyst_is_no_refund(steward):
    create(steward, "ana", 1)
    steward.run(CHARGE, "ana", 1)
    steward.run("SELECT pgveil.drop_analyst('ana')")
    assert (steward.rows("TABLE pgveil.budgets"), steward.policy().verifiers) == ([], {})
    assert steward.value("SELECT analyst FROM pgveil.ledger") == "ana"
    steward.refused("28000", CHARGE, "ana", 1)
    steward.refused("28000", BALANCE, "ana", 1)
    create(steward, "ana", 1)
    steward.refused("53400", CHARGE, "ana", 1)


def test_a_budget_lowered_below_its_spend_shows_the_true_spend(steward):
    create(steward, "ana", 4)
    steward.run(CHARGE, "ana", 2)
    steward.run("SELECT pgveil.set_budget('ana', 1)")
    assert steward.row(BALANCE, "ana", 0.5) == (1, 2, 0)


def test_delta_cannot_shrink_below_what_is_spent(steward):
    create(steward, "ana", 10)
    steward.run(CHARGE, "ana", 10)
    assert "above" in steward.refused("22023", "SELECT pgveil.configure('delta', '5e-7')").message_hint
    assert (
        "total_epsilon" in steward.refused("22023", "SELECT pgveil.configure('delta', '9e-7')").message_hint
    )
    steward.run("SELECT pgveil.configure('total_epsilon', 11), pgveil.configure('delta', '9e-7')")
    assert steward.value("SELECT rho_limit = pgveil.rho(10, 9e-7) FROM pgveil.budgets")


@pytest.mark.parametrize("rho", ["0", "-1", "NaN", "Infinity", "-Infinity", None])
def test_rho_must_be_positive_and_finite(steward, rho):
    create(steward, "ana", 4)
    steward.refused("22023", "SELECT pgveil.charge('ana', 'q', %s, true)", rho)
    steward.refused("22023", "SELECT pgveil.balance('ana', %s)", rho)


@pytest.mark.parametrize("edit", ["UPDATE {} SET rho = 0", "DELETE FROM {}", "TRUNCATE {}"])
def test_not_even_its_owner_can_edit_the_ledger(steward, edit):
    assert "append-only" in steward.refused("42501", edit.format("pgveil.ledger")).message_primary


@pytest.mark.parametrize("shared", ["analyst", "cap"])
def test_of_30_racing_charges_one_fits(host, owner, shared):
    names = ["ana"] * 30 if shared == "analyst" else ["ana", "bob", "cy"] * 10
    for name in set(names):
        create(owner, name, 1)
    if shared == "cap":
        owner.run("SELECT pgveil.configure('total_epsilon', '1')")
    proxy, barrier = host.role("IN ROLE pgveil_proxy"), threading.Barrier(30)

    def race(client, name):
        barrier.wait()
        try:
            client.run(CHARGE, name, 1)
        except psycopg.Error as error:
            return error.sqlstate
        return "paid"

    clients = [host.connect(owner.database, proxy) for _ in names]
    with ThreadPoolExecutor(30) as pool:
        assert sorted(pool.map(race, clients, names)) == ["53400"] * 29 + ["paid"]
    assert owner.value("SELECT count(*) FROM pgveil.ledger") == 1


def test_a_charge_that_waited_sees_the_one_before_it(host, owner):
    create(owner, "ana", 1)
    second = host.connect(owner.database, owner.user)
    with ThreadPoolExecutor(1) as pool, owner.connection.transaction():
        owner.run(CHARGE, "ana", 1)
        refusal = pool.submit(second.refused, "53400", CHARGE, "ana", 1)
        while not refusal.done() and not owner.value("SELECT bool_or(NOT granted) FROM pg_locks"):
            pass
    refusal.result()


def test_a_steward_s_open_transaction_does_not_hold_up_charges(host, owner):
    create(owner, "ana", 1)
    proxy = host.member(owner.database, "pgveil_proxy")
    proxy.run("SET lock_timeout = 1000")
    with owner.connection.transaction():
        owner.run("SELECT pgveil.set_budget('ana', 2), pgveil.configure('total_epsilon', '20')")
        assert proxy.row(CHARGE, "ana", 0.5)[1] == 1


def test_a_charge_is_flushed_even_without_synchronous_commit(owner):
    create(owner, "ana", 4)
    owner.run("SET synchronous_commit = off")
    for _ in range(5):
        written = owner.value(
            "SELECT pg_current_wal_insert_lsn() FROM pgveil.charge('ana', 'q', 0.001, false)"
        )
        assert owner.value("SELECT pg_current_wal_flush_lsn() > %s", written)
    assert owner.value("SHOW synchronous_commit") == "off"
