"""Expiry, suspension, limits on one statement, reservations, shares and planning."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from support.clock import set_clock

CHARGE = "SELECT queries_left FROM pgveil.charge(%s, 'q', pgveil.rho(%s::numeric, 1e-6), true, kind => %s)"
NEW_YEAR = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def ana(steward):
    set_clock(steward.connection, NEW_YEAR)
    steward.run("SELECT pgveil.create_analyst('ana', 'pw', 4)")
    return steward


def configure(steward, setting, value, name="ana"):
    steward.run("SELECT pgveil.configure_analyst(%s, %s, %s)", name, setting, value)


def test_a_budget_expires_and_can_be_extended(ana):
    configure(ana, "expires", "2030-02-01 00:00+00")
    ana.run(CHARGE, "ana", 1, "counts")
    set_clock(ana.connection, NEW_YEAR + timedelta(days=31))
    assert "expired at 2030-02-01" in ana.refused("53400", CHARGE, "ana", 1, "counts").message_primary
    configure(ana, "expires", None)
    ana.run(CHARGE, "ana", 1, "counts")


def test_a_statement_cannot_cost_more_than_the_largest_epsilon(ana):
    configure(ana, "max_epsilon", 0.25)
    assert ana.value("SELECT default_epsilon FROM pgveil.budgets") == 0.25
    assert "0.25 or less" in ana.refused("53400", CHARGE, "ana", 0.26, "counts").message_hint
    ana.run(CHARGE, "ana", 0.25, "counts")
    ana.refused("22023", "SELECT pgveil.configure_analyst('ana', 'default_epsilon', 1)")


@pytest.mark.parametrize(
    ("setting", "value", "state"),
    [
        *(("default_epsilon", value, "22023") for value in ("0.01", "NaN", "Infinity", "-1", None)),
        *(("refresh", value, "22023") for value in ("0", "-1 day", "1 month", None)),
        ("max_epsilon", "0", "22023"),
        ("suspended", "perhaps", "22P02"),
        ("expires", "soon", "22007"),
        ("colour", "red", "42704"),
    ],
)
def test_a_bad_setting_changes_nothing(ana, setting, value, state):
    before = ana.rows("TABLE pgveil.budgets")
    ana.refused(state, "SELECT pgveil.configure_analyst('ana', %s, %s::text)", setting, value)
    assert ana.rows("TABLE pgveil.budgets") == before


def test_granting_more_than_the_cap_holds_names_the_cap_that_would(ana):
    for number in range(3):
        ana.run("SELECT pgveil.create_analyst(%s, 'pw', 4)", f"a{number}")
    assert ana.notices == []
    ana.run("SELECT pgveil.create_analyst('fifth', 'pw', 4)")
    needed = float(re.search(r"need total_epsilon = ([\d.]+)", ana.notices.pop())[1])
    ana.run("SELECT pgveil.configure('total_epsilon', %s)", needed * 0.98)
    assert ana.notices.pop()
    ana.run("SELECT pgveil.configure('total_epsilon', %s)", needed)
    assert ana.notices == []
    for (name,) in ana.rows("SELECT analyst FROM pgveil.budgets"):
        ana.run(CHARGE, name, 4, "counts")


def test_renewals_count_toward_the_cap_that_is_needed(ana):
    ana.run("SELECT pgveil.set_budget('ana', 4, renews => '30 days')")
    assert "need total_epsilon" in ana.notices.pop()
    configure(ana, "expires", "2030-04-01")
    assert ana.notices == []


def test_others_cannot_spend_a_reserved_budget(ana):
    configure(ana, "reserved", True)
    ana.run("SELECT pgveil.create_analyst('bob', 'pw', 10)")
    assert "the rest is reserved" in ana.refused("53400", CHARGE, "bob", 9.5, "counts").message_primary
    assert (
        "cannot hold"
        in ana.refused("53400", "SELECT pgveil.configure_analyst('bob', 'reserved', true)").message_primary
    )
    while ana.value(CHARGE, "bob", 1, "counts"):
        pass
    ana.run(CHARGE, "ana", 4, "counts")


def test_shares_limit_each_kind_and_rebalancing_follows_demand(ana):
    ana.run("SELECT pgveil.set_shares('ana', counts => 1, sums => 1, quantiles => 2)")
    assert "for vectors" in ana.refused("53400", CHARGE, "ana", 0.5, "vectors").message_primary
    for _ in range(11):
        ana.run(CHARGE, "ana", 0.5, "counts")
    assert "rebalance" in ana.refused("53400", CHARGE, "ana", 0.5, "counts").message_hint
    shares = ana.value("SELECT pgveil.rebalance('ana')")
    assert sum(shares.values()) == pytest.approx(1, abs=1e-5)
    assert (shares["sums"], shares["quantiles"], shares["vectors"]) == pytest.approx(
        (1 / 16, 1 / 8, 0), abs=1e-5
    )
    ana.run(CHARGE, "ana", 0.5, "counts")
    ana.run("SELECT pgveil.set_shares('ana')")
    ana.run(CHARGE, "ana", 0.5, "vectors")


@pytest.mark.parametrize("share", ["-1", "'NaN'", "'Infinity'", "NULL"])
def test_a_share_is_a_number_from_zero(ana, share):
    ana.refused("22023", f"SELECT pgveil.set_shares('ana', counts => 2, sums => {share})")


def test_a_plan_s_likely_budgets_go_by_what_statements_have_cost(steward):
    plan = """SELECT pgveil.rho(likely_analyst_epsilon, 1e-6) / statements,
                     likely_total_epsilon < total_epsilon
              FROM pgveil.plan(3, 12, '1 day', 30)"""
    assert steward.row("SELECT likely_total_epsilon FROM pgveil.plan(3, 12, '1 day', 30)") == (None,)
    steward.run("SELECT pgveil.create_analyst('bob', 'pw'), pgveil.record_spend('bob', 0.1, 'on a clone')")
    for used in ("0.0001", "0.0003"):
        steward.run(
            "SELECT pgveil.settle(id, %s::numeric) FROM pgveil.reserve('bob', 'q', 0.006, true)", used
        )
    each, is_less = steward.row(plan)
    assert (float(each), is_less) == (pytest.approx(1.5 * 0.0002, rel=0.02), True)


def test_a_refusal_offers_a_target_only_while_one_would_fit(steward):
    charge = "SELECT pgveil.charge('bob', 'q', %s::numeric, true)"
    steward.run("SELECT pgveil.create_analyst('bob', 'pw', 1)")
    assert "target_error" in steward.refused("53400", charge, 1).message_hint
    steward.run("SELECT pgveil.reserve('bob', 'takes all that is left', 1, true)")
    assert "target_error" not in steward.refused("53400", charge, 1).message_hint


def test_a_plan_s_budgets_buy_its_statements_and_little_more(steward):
    statements, own, total = steward.row(
        "SELECT statements, analyst_epsilon, total_epsilon FROM pgveil.plan(3, 12, '1 day', 30, 0.2)"
    )
    assert statements == 12 * 31
    for epsilon, needed in ((own, statements), (total, 3 * statements)):
        fit = steward.value("SELECT pgveil.rho(%s, 1e-6) / pgveil.rho(0.2, 1e-6)", epsilon)
        assert needed <= fit <= needed * 1.03
    assert steward.value("SELECT total_epsilon FROM pgveil.plan(3, 12, '1 day', 30, 0.2, true)") == own
    steward.refused("22023", "SELECT pgveil.plan(0, 12, '1 day', 30)")
