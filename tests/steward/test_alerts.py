import json
from datetime import UTC, datetime, timedelta

import pytest

from support.clock import set_clock

START = datetime(2030, 3, 1, 12, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def ledger(steward):
    set_clock(steward.connection, START)
    steward.run("SELECT pgveil.configure('total_epsilon', 100), pgveil.create_analyst('ana', 'pw')")
    return steward


def spend(ledger, share, analyst="ana", tables="{t}"):
    """That share of the analyst's budget."""
    ledger.run(
        "SELECT pgveil.charge(analyst, 'q', rho_limit * %s::numeric, true, tables => %s) FROM pgveil.budgets "
        "WHERE analyst = %s",
        *(share, tables, analyst),
    )


def refuse(ledger, times, analyst="ana"):
    ledger.run(
        "SELECT pgveil.record_refusals(%s)",
        json.dumps([{"analyst": analyst, "message": "no", "times": times}]),
    )


def active(ledger, kind):
    return dict(ledger.rows("SELECT subject, message FROM pgveil.alerts WHERE active AND kind = %s", kind))


def check(ledger, **drift):
    return ledger.rows("SELECT * FROM pgveil.check_alerts(%s)", json.dumps(drift))


def test_a_budget_is_nearly_spent_from_four_fifths_until_it_renews(ledger):
    ledger.run("SELECT pgveil.set_budget('ana', 4, '30 days')")
    spend(ledger, 0.79)
    assert not active(ledger, "budget")
    spend(ledger, 0.02)
    assert active(ledger, "budget") == {"ana": 'analyst "ana" has used 81% of their budget'}
    set_clock(ledger.connection, START + 30 * DAY)
    assert not active(ledger, "budget")


def test_a_suspended_analyst_s_budget_is_no_news(ledger):
    spend(ledger, 0.9)
    ledger.run("SELECT pgveil.configure_analyst('ana', 'suspended', true)")
    assert not active(ledger, "budget")


def test_the_database_s_budget_has_its_own_alert(ledger):
    ledger.run("SELECT pgveil.configure('total_epsilon', 4)")
    spend(ledger, 0.7)
    assert not active(ledger, "cap")
    spend(ledger, 0.2)
    assert "90%" in active(ledger, "cap")["database"]


def test_an_analyst_who_cannot_pay_is_blocked_until_the_budget_renews(ledger):
    ledger.run("SELECT pgveil.set_budget('ana', 4, '30 days')")
    spend(ledger, 0.9)
    assert not active(ledger, "blocked")
    spend(ledger, 0.1)
    assert "It renews at 2030-03-31 12:00:00 UTC" in active(ledger, "blocked")["ana"]
    set_clock(ledger.connection, START + 30 * DAY)
    assert not active(ledger, "blocked")


def test_with_a_target_a_little_is_enough_unless_the_analyst_asks_for_more(ledger):
    spend(ledger, 0.995)
    assert not active(ledger, "blocked")
    with ledger.connection.transaction(force_rollback=True):
        ledger.run("SELECT pgveil.configure_analyst('ana', 'target_error', 'off')")
        assert active(ledger, "blocked")
    ledger.run(
        """SELECT pgveil.record_refusals('[{"analyst": "ana", "message": "no", "sqlstate": "53400"}]')"""
    )
    assert active(ledger, "blocked")


def test_alerts_go_by_what_statements_settled_for(ledger):
    for _ in range(20):
        ledger.run("SELECT pgveil.settle(id, 0.0001) FROM pgveil.reserve('ana', 'q', 0.25, true)")
        assert check(ledger) == []
    ledger.run("SELECT pgveil.reserve('ana', 'fails', 0.25, true)")
    assert {kind for _, kind, _ in check(ledger)} == {"budget", "fast_spending"}


def test_a_share_of_nothing_blocks_only_someone_who_asks_for_it(ledger):
    ledger.run("SELECT pgveil.set_shares('ana', counts => 1)")
    assert not active(ledger, "blocked")
    error = ledger.refused("53400", "SELECT pgveil.charge('ana', 'q', 0.01, false, kind => 'sums')")
    refusal = {"analyst": "ana", "message": error.message_primary, "sqlstate": "53400"}
    ledger.run("SELECT pgveil.record_refusals(%s)", json.dumps([refusal]))
    assert "their share for sums is left" in active(ledger, "blocked")["ana"]


def test_a_failed_check_is_an_alert_until_the_row_is_put_back(ledger):
    spend(ledger, 0.01)
    ledger.run("ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only; UPDATE pgveil.ledger SET query = 'x'")
    assert (
        ledger.rows("SELECT * FROM pgveil.check_ledger() EXCEPT SELECT * FROM pgveil.verify_ledger()") == []
    )
    assert "row 1 was altered" in active(ledger, "ledger_check")["ledger"]
    ledger.run("UPDATE pgveil.ledger SET query = 'q'; SELECT pgveil.check_ledger()")
    assert not active(ledger, "ledger_check")


def test_a_newcomer_spends_fast_at_a_quarter_of_the_budget_in_an_hour(ledger):
    spend(ledger, 0.2)
    assert not active(ledger, "fast_spending")
    set_clock(ledger.connection, START + HOUR / 2)
    spend(ledger, 0.1)
    assert "30% of their budget within an hour" in active(ledger, "fast_spending")["ana"]
    set_clock(ledger.connection, START + HOUR)
    assert not active(ledger, "fast_spending")


def test_a_dashboard_s_daily_burst_is_usual_and_three_times_that_is_not(ledger):
    ledger.run("SELECT pgveil.set_budget('ana', 4, '1 day')")
    spend(ledger, 0.3)
    for day in range(1, 5):
        set_clock(ledger.connection, START + day * DAY)
        spend(ledger, 0.3)
        assert check(ledger) == []
    spend(ledger, 0.65)
    assert "3 times their usual day" in active(ledger, "fast_spending")["ana"]


def test_a_run_of_refusals_counts_those_that_a_row_stands_for(ledger):
    for times in (1, 1, 7):
        refuse(ledger, times)
    refuse(ledger, 5, "bob")
    assert not active(ledger, "refusals")
    refuse(ledger, 1)
    assert active(ledger, "refusals") == {"ana": 'analyst "ana" was refused 10 times in 10 minutes'}
    set_clock(ledger.connection, START + HOUR / 6)
    assert not active(ledger, "refusals")


def test_a_ledger_that_went_backwards_is_an_alert_until_the_loss_is_recorded(ledger):
    with ledger.connection.transaction(force_rollback=True):
        spend(ledger, 0.01)
        mark = json.dumps(ledger.value("SELECT pgveil.witness('{}')"))
    ledger.run("SELECT pgveil.witness(%s)", mark)
    assert "record_missing_spend" in active(ledger, "rollback")["ledger"]
    ledger.run("SELECT pgveil.record_missing_spend()")
    assert not active(ledger, "rollback")


def test_one_proxy_s_drift_outlasts_another_s_silence_but_not_its_own(ledger):
    check(ledger, first="too quiet")
    assert [message for _, _, message in check(ledger)] == ["too quiet"]
    set_clock(ledger.connection, START + HOUR)
    assert check(ledger) == []


def test_an_alert_is_recorded_once_at_its_worst_and_can_come_back(ledger):
    for minute, times in [(0, 30), (5, 10), (11, 0), (20, 0), (30, 12)]:
        set_clock(ledger.connection, START + timedelta(minutes=minute))
        refuse(ledger, times)
        assert check(ledger) == check(ledger)
    assert ledger.rows("SELECT raised_at, cleared_at, active, message FROM pgveil.alerts ORDER BY 1") == [
        (START, START + HOUR / 3, False, 'analyst "ana" was refused 40 times in 10 minutes'),
        (START + HOUR / 2, None, True, 'analyst "ana" was refused 12 times in 10 minutes'),
    ]


def test_the_summary_agrees_with_the_ledger_however_far_behind_it_is(ledger):
    totals = """SELECT date_trunc('day', at, 'UTC'), analyst, tables, sum(charges), sum(rho), sum(cap_rho),
                       sum(cap_delta) FROM pgveil.{} GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"""
    ledger.run("SET LOCAL TimeZone = 'Asia/Kathmandu'")
    many_tables = ledger.value("SELECT array_agg(md5(n::text))::text FROM generate_series(1, 500) n")
    for step in range(24):
        set_clock(ledger.connection, START + 6 * step * HOUR)
        spend(ledger, 0.001, tables=many_tables if step % 5 else "{}")
        if step % 3 == 0:
            check(ledger)
        assert ledger.rows(totals.format("_spend")) == ledger.rows(totals.format("_costs"))
    assert ledger.value("SELECT count(*) FROM pgveil._summary") < 18


def test_proxies_that_check_at_once_neither_wait_nor_repeat_an_alert(host, owner):
    owner.run("SELECT pgveil.create_analyst('ana', 'pw')")
    refuse(owner, 10)
    spend(owner, 0.01)
    first, second = (host.member(owner.database, "pgveil_proxy") for _ in range(2))
    with first.connection.transaction():
        raised = check(first)
        assert (len(raised), check(second)) == (1, [])
    assert check(second) == raised
    assert owner.value("SELECT sum(charges) FROM pgveil._spend") == 1
