"""Budgets for each period of the data, as an analyst meets them."""

import asyncio
from datetime import UTC, date, datetime, timedelta
from unittest.mock import AsyncMock, Mock

import psycopg
import pytest

from pgveil.engine.purchase import Buyer
from pgveil.model.reach import Reach
from support import events
from support.clock import set_clock
from support.engine import planned
from support.ledger import cost
from support.proxy import SHOW_ROUGH, deploy

SCHEMA = """
CREATE TABLE users AS SELECT id, id % 3 AS plan FROM generate_series(1, 3000) id;
ALTER TABLE users ADD PRIMARY KEY (id);
CREATE TABLE events (user_id int NOT NULL REFERENCES users, day date NOT NULL);
INSERT INTO events SELECT id, day FROM users, unnest('{2020-03-05, 2020-04-05, 2021-03-05}'::date[]) AS day;
SELECT pgveil.protect('users', 'id'), pgveil.set_time('events', 'day');
SELECT pgveil.configure('budget_period', '1 month');
"""
SPEND_DECEMBER = """
SELECT pgveil.charge(analyst, 'q', rho_limit - (pgveil._fullest('[2029-12-01,2030-01-01)')).rho, false,
                     reach => '{"days": "[2029-12-01,2029-12-02)", "replaces": false, "charges_all": false}')
FROM pgveil.budgets
"""
PEOPLE = "SELECT count(DISTINCT user_id) FROM events WHERE day >= '{}' AND day < '{}'"
MARCH, APRIL, BOTH = (PEOPLE.format(f"2020-0{a}-01", f"2020-0{b}-01") for a, b in ("34", "45", "35"))


@pytest.fixture(scope="module")
def shop(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        set_clock(deployed.steward, datetime(2021, 3, 10, tzinfo=UTC))
        with deployed.serving():
            yield deployed


def charges(shop, analyst):
    query = "SELECT periods::text, weight, charges_all FROM pgveil.statements WHERE analyst = %s ORDER BY id"
    return shop.steward.execute(query, [analyst.info.user]).fetchall()


def test_a_month_that_is_spent_closes_and_the_others_stay_open(shop):
    with shop.connect(shop.create_analyst(1), epsilon=1) as analyst:
        assert analyst.execute(MARCH).fetchone()[0] == pytest.approx(3000, abs=60)
        assert "It is charged to 2020-03." in analyst.notices[-1]
        for sql in (MARCH, BOTH, "SELECT count(*) FROM users", "SELECT count(*) FROM events"):
            with pytest.raises(psycopg.errors.ConfigurationLimitExceeded, match="Each period of the data"):
                analyst.execute(sql)
        assert analyst.execute(APRIL).fetchone()[0] == pytest.approx(3000, abs=60)
        shown = "SELECT budget_period, epsilon_spent, fullest_epsilon, lifetime_epsilon FROM pgveil.my_budget"
        period, running, fullest, whole = analyst.execute(shown).fetchone()
        assert (period, running, fullest) == ("1 month", 0, 1)
        assert whole > 1.4


def test_a_target_pays_for_the_months_that_are_asked_about(shop):
    with shop.connect(shop.create_analyst(4), options="") as analyst:
        analyst.execute(SHOW_ROUGH)
        for sql in (MARCH, BOTH, "SELECT count(*) FROM events WHERE day >= '2021-03-01'"):
            assert analyst.execute(sql).fetchone()[0] == pytest.approx(3000, rel=0.2)
        assert "charged to 2020-03 to 2020-04, at four times" in analyst.notices[-2]
        assert charges(shop, analyst) == [
            ("[2020-03-01,2020-04-01)", 1, False),
            ("[2020-03-01,2020-05-01)", 4, False),
            ("[2021-03-01,2021-04-01)", 1, False),
        ]
    assert shop.steward.execute("SELECT ok FROM pgveil.verify_ledger()").fetchone() == (True,)


def test_explain_names_the_periods_before_they_pay(shop):
    with shop.connect(options="") as analyst:
        for sql, words in [
            (BOTH, "from 2020-03 to 2020-04."),
            ("SELECT count(*) FROM users", "every period"),
        ]:
            assert f"Periods: {words}" in str(analyst.execute(f"EXPLAIN {sql}").fetchall())


def test_no_order_reads_outside_the_periods_that_were_reserved(shop):
    (statement, plan), (_, wider) = (planned(shop.steward, sql, 5) for sql in (MARCH, BOTH))
    (input_id,) = plan.private
    asked, other = (Mock(recipe=Mock(bounded=each.private[input_id], lifts=())) for each in (plan, wider))
    source = Mock(ledger=Mock(reserve=AsyncMock(return_value=Mock(is_adopted=False, cost=cost(1)))))
    buyer = Buyer(statement, plan, source, Mock(), Mock(), {input_id: AsyncMock()})

    async def buy():
        assert await buyer.guard(input_id, asked, {})
        await buyer.reserve(None)
        assert await buyer.guard(input_id, other, {}) is None
        assert await buyer.guard(input_id, asked, {})

    asyncio.run(buy())
    assert source.ledger.reserve.call_args.args[0].reach == Reach(date(2020, 3, 1), date(2020, 4, 1))


def test_a_filter_on_the_time_is_not_lifted_into_other_periods(shop):
    with shop.connect(shop.create_analyst(4), options="") as analyst:
        analyst.execute(PEOPLE.format("2020-01-01", "2021-01-01").replace("DISTINCT user_id", "*"))
        assert charges(shop, analyst) == [("[2020-01-01,2021-01-01)", 4, False)]


@pytest.mark.parametrize(
    "upper_limit", [" AND at < %s", " AND %s::timestamptz IS NOT NULL"], ids=["closed", "open"]
)
def test_a_daily_chart_pays_one_month_once_even_if_its_window_has_a_spent_one(server, upper_limit):
    chart = events.chart("count(*)", "").replace(" AND at < %s", upper_limit)
    with deploy(server) as deployed, deployed.serving():
        steward = deployed.steward
        events.create_events(steward, days=5, joining=60)
        steward.execute("SELECT pgveil.configure('budget_period', '1 month')")
        with deployed.connect(deployed.create_analyst(4), options="-c TimeZone=UTC") as analyst:

            def load(day):
                events.arrive(steward, day - timedelta(1))
                set_clock(steward, events.midnight(day) + timedelta(hours=9))
                window = events.midnight(day - events.WINDOW), events.midnight(day)
                return dict(analyst.execute(chart, window).fetchall())

            first = load(date(2030, 1, 2))
            steward.execute(SPEND_DECEMBER)
            second = load(date(2030, 1, 3))
            assert second[date(2030, 1, 2)] > 0
            assert second[date(2029, 12, 20)] == first[date(2029, 12, 20)]
            assert charges(deployed, analyst)[::2] == [
                ("[2029-12-01,2030-02-01)", 4, False),
                ("[2030-01-01,2030-02-01)", 1, False),
            ]
            ceilings = "SELECT DISTINCT ceiling_rho FROM pgveil.statements WHERE query <> 'q'"
            assert len(steward.execute(ceilings).fetchall()) == 1
