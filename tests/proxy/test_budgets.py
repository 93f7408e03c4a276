"""What the steward sets for an analyst reaches their sessions, and what they do reaches the audit trail."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from pgveil.engine import refusals
from pgveil.model.errors import Forbidden
from support.clock import set_clock
from support.proxy import deploy, eventually, sqlstate

START = datetime(2030, 1, 1, 9, tzinfo=UTC)
TABLES = """
CREATE TABLE calls AS
SELECT n % 600 AS caller, n % 3 AS line, n % 50 AS minutes,
       timestamptz '2029-12-01 00:00+00' + n * interval '5 hours' AS at
FROM generate_series(1, 2400) n;
SELECT pgveil.protect('calls', person => 'caller');
"""
CHARTS = [
    f"SELECT {aggregate} FROM calls WHERE line <> {line} AND at >= %s AND at < %s"
    for aggregate in ("count(*)", "count(DISTINCT caller)", "sum(minutes)")
    for line in range(4)
]


@pytest.fixture(scope="module")
def office(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            yield deployed


def analyst_with(office, budget=4, **settings):
    set_clock(office.steward, START)
    name = office.create_analyst(budget)
    for setting, value in settings.items():
        office.steward.execute("SELECT pgveil.configure_analyst(%s, %s, %s)", [name, setting, value])
    return office.connect(name, options="-c TimeZone=UTC")


def load_dashboard(office, analyst, now, charts=CHARTS):
    set_clock(office.steward, now)
    return [analyst.execute(chart, [now - timedelta(days=30), now]).fetchall() for chart in charts]


def test_the_stewards_default_epsilon_holds_until_the_session_sets_its_own(office):
    with analyst_with(office, default_epsilon=0.2, max_epsilon=1) as ana:
        ana.execute("SELECT count(*) FROM calls")
        assert ana.execute("SELECT epsilon::float8 FROM pgveil.my_history").fetchall() == [(0.2,)]
        ana.execute("SET pgveil.epsilon = 2")
        assert sqlstate(ana, "SELECT count(*) FROM calls") == "53400"
        ana.execute("RESET pgveil.epsilon")
        assert ana.execute("SHOW pgveil.epsilon").fetchone() == ("0.2",)
        with office.connect(ana.info.user, epsilon=0.7) as own:
            assert own.execute("SHOW pgveil.epsilon").fetchone() == ("0.7",)


def test_a_dashboard_reloaded_all_day_with_a_moving_clock_costs_what_it_cost_once(office, full):
    with analyst_with(office, round_times=True) as ana:
        first = load_dashboard(office, ana, START)
        assert ana.notices[-1].endswith("period: 2029-12-02 00:00:00, 2030-01-01 00:00:00.")
        for reload in range(1, 100, 1 if full else 14):
            assert load_dashboard(office, ana, START + reload * timedelta(seconds=501.25)) == first
        assert office.charges(ana) == 12


def test_times_are_not_rounded_by_default_nor_where_a_window_would_close(office):
    with analyst_with(office) as exact, analyst_with(office, round_times=True) as rounding:
        for ana, length in ((exact, timedelta(days=2)), (rounding, timedelta(hours=2))):
            for minutes in (1, 2):
                ana.execute(CHARTS[0], [START - length, START + timedelta(minutes=minutes)])
            assert office.charges(ana) == 2
            assert "rounded" not in ana.notices[-1]


def test_rounding_follows_the_sessions_clock_and_leaves_other_constants_alone(office):
    sql = "SELECT count(*) FROM calls WHERE at >= {} AND at <> '2030-01-05 09:00+00'"
    with analyst_with(office, budget=1e12, round_times=True, refresh="7 days") as ana:
        ana.execute("SET TimeZone = 'Asia/Tokyo'; SET pgveil.epsilon = 1e9")
        answer = ana.execute(sql.format("'2030-01-03 23:00+00'")).fetchone()
    assert answer == office.steward.execute(sql.format("'2029-12-31 00:00+09'")).fetchone()


def test_a_session_cannot_move_the_stewards_filter(office):
    def count_under(ana, condition):
        office.steward.execute("SELECT pgveil.set_filter('calls', %s)", [condition])
        office.connect().close()  # Logging in brings the proxy up to date.
        return sqlstate(ana, sql := "SELECT count(*) FROM calls") or ana.execute(sql).fetchone()[0]

    with analyst_with(office, budget=1e12, round_times=True) as ana:
        ana.execute("SET TimeZone = 'UTC+15'; SET pgveil.epsilon = 1e9; SET pgveil.reuse = off")
        assert count_under(ana, "at >= '2029-12-01 20:00+00'") == 2397
        assert count_under(ana, "at > now() - interval '500 years' AND at IS NOT NULL") == 2400
        for zoned in ("at > current_date", "at::date > '2030-01-01'", "at > date_trunc('day', now())"):
            assert count_under(ana, zoned) == "0A000"
        ana.execute("BEGIN")
        (began,) = ana.execute("SELECT now()::text").fetchone()
        assert count_under(ana, f"now() > '{began}' AND line >= 0") == 2400
    office.steward.execute("SELECT pgveil.set_filter('calls', NULL)")


def test_a_dashboard_set_up_as_planned_runs_for_as_long(server, full):
    charts, days = (CHARTS, 365) if full else (CHARTS[4:5], 90)
    with deploy(server) as office:
        office.steward.execute(TABLES)
        advice = "SELECT analyst_epsilon, total_epsilon FROM pgveil.plan(1, %s, '1 day', %s, epsilon => 0.1)"
        own, total = office.steward.execute(advice, [len(charts), days]).fetchone()
        office.steward.execute("SELECT pgveil.configure('total_epsilon', %s)", [total])
        with (
            office.serving(),
            analyst_with(office, own, default_epsilon=0.1, round_times=True, target_error="off") as ana,
        ):
            for day in range(days + 1):
                load_dashboard(office, ana, START + timedelta(days=day), charts)
            assert office.charges(ana) == (days + 1) * len(charts)
            assert ana.execute("SELECT queries_left FROM pgveil.my_budget").fetchone()[0] < 8 * len(charts)


def test_the_plan_foretells_the_group_size_that_explain_states(server):
    with deploy(server) as office:
        office.steward.execute(TABLES)
        total, group = office.steward.execute(
            "SELECT total_epsilon, least_group FROM pgveil.plan(2, 12, '1 day', 30)"
        ).fetchone()
        office.steward.execute("SELECT pgveil.configure('total_epsilon', %s)", [total])
        with office.serving(), analyst_with(office) as ana:
            plan = ana.execute("EXPLAIN SELECT line, count(*), sum(minutes) FROM calls GROUP BY 1").fetchall()
    assert int(re.search(r"needs about (\d+)", str(plan))[1]) == pytest.approx(group, rel=0.1)


def test_a_charge_says_who_asked_what_and_the_analyst_sees_only_their_own(office):
    sql = 'SELECT line, avg(minutes) AS "średnia" FROM calls GROUP BY 1'
    with analyst_with(office, expires="2031-01-01 00:00+00") as ana, analyst_with(office) as bob:
        ana.execute(sql)
        mine = ana.execute("SELECT query, epsilon, kind, tables, reused FROM pgveil.my_history").fetchall()
        assert mine == [(sql, Decimal("0.5"), "sums", "public.calls", False)]
        assert bob.execute("TABLE pgveil.my_history").fetchall() == []
        assert ana.execute("SELECT expires FROM pgveil.my_budget").fetchone() == (
            datetime(2031, 1, 1, tzinfo=UTC),
        )
        address, mechanisms = office.steward.execute(
            "SELECT address, mechanisms FROM pgveil.ledger WHERE analyst = %s", [ana.info.user]
        ).fetchone()
        assert (address, office.charges(ana)) == ("127.0.0.1", 1)
        assert "gaussian threshold" in mechanisms


def test_an_analyst_sees_net_costs_and_the_present_ceiling(office):
    budget = "SELECT queries_left, percent_left, ceiling_epsilon FROM pgveil.my_budget"
    with analyst_with(office) as ana:
        assert ana.execute(budget).fetchone() == (47, 100, Decimal("0.5"))
        office.steward.execute(
            "SELECT pgveil.settle(id, rho_limit * 0.99) FROM pgveil.reserve(%s, 'hard', 1, true, 7)",
            [ana.info.user],
        )
        left, percent, ceiling = ana.execute(budget).fetchone()
        assert (left, percent) == (0, 1)
        assert 0.06 < ceiling < 0.07  # A 49th of the rho is about an eighth of the epsilon.
        history = "SELECT query, round(rho / ceiling_rho, 6)::float8, epsilon FROM pgveil.my_history"
        assert ana.execute(history).fetchall() == [("hard", 0.99, 4)]


def test_free_answers_are_tallied_for_the_steward(office):
    tally = "SELECT sum(statements) FROM pgveil.free_answers WHERE analyst = %s"
    with analyst_with(office) as ana:
        for _ in range(3):
            ana.execute("SELECT count(*) FROM calls WHERE minutes > 41")
        eventually(lambda: office.steward.execute(tally, [ana.info.user]).fetchone() == (2,))


def test_a_refusal_becomes_an_event(office):
    with analyst_with(office) as ana:
        assert sqlstate(ana, "SELECT * FROM calls") == "42501"
        query = """SELECT kind, address, detail ->> 'query', detail ->> 'sqlstate' FROM pgveil.events
                   WHERE actor = %s"""
        events = eventually(lambda: office.steward.execute(query, [ana.info.user]).fetchall())
    assert events == [("refusal", "127.0.0.1", "SELECT * FROM calls", "42501")]


def test_a_flood_of_refusals_is_counted_and_not_stored(monkeypatch):
    noted = refusals.Refusals()
    for _ in range(1000):
        noted.note("ana", "::1", "x" * 10**5, Forbidden("no"))
    monkeypatch.setattr(refusals, "monotonic", lambda: float("inf"))
    rows = noted.take()
    assert (len(rows), sum(row["times"] for row in rows)) == (refusals.MAX_PER_MINUTE + 1, 1000)
    assert len(str(rows)) < 200_000
