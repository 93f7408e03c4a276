"""The ledger under budgets for each period of the data."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from support.clock import set_clock

SCHEMA = """
CREATE TABLE people (id int PRIMARY KEY, joined date);
CREATE TABLE events (person int REFERENCES people, at timestamptz, day date);
CREATE TABLE calls (person int REFERENCES people, at timestamptz);
SELECT pgveil.protect('people', 'id'), pgveil.set_time('events', 'at');
SELECT pgveil.create_analyst('ana', 'secret'), pgveil.create_analyst('bob', 'secret');
"""
MARCH, APRIL, MAY, JUNE = (f"[2030-0{month}-01,2030-0{month + 1}-01)" for month in (3, 4, 5, 6))
RHO = Decimal("0.01")


@pytest.fixture
def whole(steward):
    set_clock(steward.connection, datetime(2030, 5, 10, tzinfo=UTC))
    steward.run(SCHEMA)
    return steward


@pytest.fixture
def monthly(whole):
    configure(whole, "1 month")
    yield whole
    assert whole.value("SELECT ok FROM pgveil.verify_ledger()")


def configure(steward, period):
    steward.run("SELECT pgveil.configure('budget_period', %s::text)", period)


def call(function, days, rho=RHO, analyst="ana", *, replaces=False, charges_all=False, more=""):
    reach = json.dumps({"days": days, "replaces": replaces, "charges_all": charges_all})
    named = f"tables => '{{public.events}}', reach => '{reach}'{more}"
    return f"pgveil.{function}('{analyst}', 'q', {rho}, true, {named})"


def charge(steward, *arguments, **keywords):
    steward.run(f"SELECT FROM {call('charge', *arguments, **keywords)}")


def spent(steward, analyst=None):
    """From March to June, in hundredths."""
    query = "SELECT rho * 100 FROM pgveil._fullest(%s::daterange, %s, '-infinity')"
    return [steward.value(query, month, analyst) for month in (MARCH, APRIL, MAY, JUNE)]


@pytest.mark.parametrize(
    ("days", "options", "expected"),
    [
        ("[2030-04-05,2030-04-06)", {}, [0, 1, 0, 0]),
        (APRIL, {"replaces": True}, [0, 4, 0, 0]),
        ("[2030-03-31,2030-04-02)", {}, [4, 4, 0, 0]),
        ("[2030-05-09,)", {}, [0, 0, 1, 0]),
        ("[2040-01-01,2040-01-02)", {}, [0, 0, 1, 0]),
        ("(,)", {}, [4, 4, 4, 0]),
        ("empty", {"charges_all": True}, [1, 1, 1, 1]),
        (APRIL, {"replaces": True, "charges_all": True}, [1, 4, 1, 1]),
    ],
)
def test_what_each_month_pays(monthly, days, options, expected):
    charge(monthly, days, **options)
    assert spent(monthly) == spent(monthly, "ana") == expected
    assert monthly.value("SELECT lifetime_rho FROM pgveil.budgets WHERE analyst = 'ana'") == RHO


def test_an_open_end_on_a_months_last_day_reaches_the_next(monthly):
    set_clock(monthly.connection, datetime(2030, 5, 31, 12, tzinfo=UTC))
    charge(monthly, "[2030-05-31,)")
    assert spent(monthly) == [0, 0, 4, 4]


def test_a_full_month_refuses_whatever_reads_it_and_nothing_else(monthly):
    limit = monthly.value("SELECT rho_limit FROM pgveil.budgets WHERE analyst = 'ana'")
    charge(monthly, APRIL, limit - 3 * RHO)
    error = monthly.refused("53400", f"SELECT {call('charge', '[2030-03-01,2030-05-01)')}")
    assert "charged to 2030-03 to 2030-04, four times over" in error.message_hint
    charge(monthly, APRIL, 3 * RHO)
    for function in ("charge", "reserve"):
        monthly.refused("53400", f"SELECT {call(function, APRIL)}")
        monthly.refused("53400", f"SELECT {call(function, 'empty', charges_all=True)}")
    charge(monthly, MAY, limit)
    shown = "SELECT epsilon_spent, fullest_epsilon, round(lifetime_epsilon, 1) FROM pgveil.balance('ana', 1)"
    assert monthly.row(shown) == (4, 4, Decimal("5.9"))
    set_clock(monthly.connection, datetime(2030, 6, 1, tzinfo=UTC))
    assert monthly.row(shown) == (0, 4, Decimal("5.9"))


def test_the_cap_and_reservations_hold_for_each_month(monthly):
    monthly.run(
        "SELECT pgveil.configure('total_epsilon', 5), pgveil.configure_analyst('bob', 'reserved', true)"
    )
    charge(monthly, MAY, "0.25", "bob")
    for month in (APRIL, MAY):
        assert (
            "whole database"
            in monthly.refused("53400", f"SELECT {call('charge', month, '0.2')}").message_primary
        )
        charge(monthly, month, "0.1")
    charge(monthly, APRIL, "0.25", "bob")


def test_thresholds_never_take_more_than_half_of_a_months_delta(monthly):
    monthly.run("SELECT pgveil.configure('total_epsilon', 4)")
    for month in (MARCH, APRIL, MAY):
        charge(monthly, month, "0.07", replaces=True)
    deltas = [each for (each,) in monthly.rows("SELECT delta FROM pgveil.ledger")]
    assert len(set(deltas)) == 1
    assert monthly.value("SELECT delta_spent FROM pgveil.settings") == 2 * deltas[0] < Decimal("5e-7")


def test_the_ceiling_follows_the_fullest_month_that_is_charged_and_a_settlement_gives_back_alike(monthly):
    charge(monthly, APRIL, "0.27")
    assert monthly.value(f"SELECT charged_rho FROM {call('reserve', MAY)}") == RHO
    number, ceiling = monthly.row(f"SELECT id, charged_rho FROM {call('reserve', '[2030-03-01,2030-05-01)')}")
    assert RHO / 16 < ceiling < RHO / 3
    monthly.run("SELECT pgveil.settle(%s, 0.0001)", number)
    assert spent(monthly) == [Decimal("0.04"), Decimal("27.04"), 1, 0]


def test_a_renewal_refills_each_month_of_the_budget_but_not_of_the_cap(monthly):
    monthly.run("SELECT pgveil.set_budget('ana', 4, '1 day')")
    charge(monthly, APRIL, "0.25")
    set_clock(monthly.connection, datetime(2030, 5, 11, tzinfo=UTC))
    charge(monthly, APRIL, "0.25")
    assert (spent(monthly)[1], spent(monthly, "ana")[1]) == (50, 25)


def test_shares_hold_for_each_month(monthly):
    monthly.run("SELECT pgveil.set_shares('ana', counts => 1, sums => 1)")
    charge(monthly, APRIL, "0.1")
    assert "share" in monthly.refused("53400", f"SELECT {call('charge', APRIL, '0.1')}").message_primary
    charge(monthly, MAY, "0.1")


def test_a_purchase_is_adopted_only_for_the_same_periods(monthly):
    recipe = ", recipe => 'r'"
    number = monthly.value(f"SELECT id FROM {call('reserve', APRIL, more=recipe)}")
    purchase = json.dumps({"recipe": b"r".hex(), "parents": [], "clock_lag": 0, "measurements": []})
    monthly.run("SELECT pgveil.settle(%s, purchase => %s)", number, purchase)
    for month, is_adopted in [(MARCH, False), (APRIL, True)]:
        assert (
            monthly.value(f"SELECT is_adopted FROM {call('reserve', month, RHO, 'bob', more=recipe)}")
            is is_adopted
        )
    assert (spent(monthly), spent(monthly, "bob")) == ([1, 1, 0, 0], [1, 1, 0, 0])


def test_changing_the_setting_forgets_no_spend(whole):
    charge(whole, APRIL)
    configure(whole, "1 month")
    assert spent(whole) == spent(whole, "ana") == [4, 4, 4, 1]
    charge(whole, MARCH)
    charge(whole, APRIL)
    charge(whole, MAY)
    configure(whole, "3 months")
    assert spent(whole) == [5, 6, 6, 6]
    charge(whole, APRIL)
    configure(whole, "1 month")
    assert spent(whole) == [5, 9, 9, 1]
    configure(whole, None)
    assert whole.value("SELECT rho_spent FROM pgveil.settings") == 5 * RHO
    assert whole.value("SELECT rho_spent FROM pgveil.budgets WHERE analyst = 'ana'") == 5 * RHO
    assert whole.value("SELECT ok FROM pgveil.verify_ledger()")


def test_another_time_column_moves_rows_between_months_so_earlier_charges_count_for_all(monthly):
    charge(monthly, APRIL)
    monthly.run("SELECT pgveil.set_time('calls', 'at'), pgveil.set_time('events', 'at', '2 days')")
    assert spent(monthly) == [0, 1, 0, 0]
    monthly.run("SELECT pgveil.set_time('events', 'day')")
    charge(monthly, APRIL)
    assert spent(monthly) == [4, 5, 4, 0]


def test_the_call_says_how_much_weaker_it_is(monthly):
    assert "weaker than protecting the person" in monthly.notices[-1]
    assert "with a budget of 4 (17 in one year)" in monthly.notices[-1]
    assert monthly.policy().budget_months == 1


@pytest.mark.parametrize(
    "period", ["5 months", "30 days", "1 week", "2 years", "-1 month", "0", "monthly", "1 mon 1 day"]
)
def test_a_period_must_divide_a_year(monthly, period):
    error = monthly.refused("22023", "SELECT pgveil.configure('budget_period', %s::text)", period)
    assert "divide a year" in error.message_primary
    assert monthly.policy().budget_months == 1


@pytest.mark.parametrize(
    "damage",
    [
        f"UPDATE pgveil.ledger SET periods = '{MAY}'",
        "UPDATE pgveil.ledger SET weight = 1",
        "UPDATE pgveil._span_spend SET cap_rho = 0",
        "DELETE FROM pgveil._span_spend",
    ],
)
def test_the_check_of_the_ledger_covers_periods(whole, damage):
    configure(whole, "1 month")
    charge(whole, APRIL, replaces=True)
    whole.run(f"ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only; {damage}")
    assert whole.row("SELECT ok, first_bad_id IS NOT NULL FROM pgveil.verify_ledger()") == (False, True)


def plan(steward, charts=12, days=365, refresh="1 day", more=""):
    columns = "default_epsilon, first_epsilon, refresh::text, lasts_days"
    return steward.row(f"SELECT {columns} FROM pgveil.plan(1, {charts}, '{refresh}', {days}{more})")


def loads_paid(steward, charts, first, usual, weights):
    """How many loads get their ceilings, if each spends all of it. The ledger's own taper decides."""
    steward.run("""
        CREATE FUNCTION pg_temp.paid(rhos numeric[], weights int[]) RETURNS int LANGUAGE plpgsql AS $$
        DECLARE
            account pgveil._accounts := pgveil._account('ana', 1);
            ceiling numeric;
        BEGIN
            FOR place IN 1..cardinality(rhos) LOOP
                account.weight := weights[place];
                ceiling := pgveil._ceiling(account, rhos[place], NULL);
                IF ceiling = 0 THEN RETURN place - 1; END IF;
                account.rho_spent := account.rho_spent + ceiling * account.weight;
            END LOOP;
            RETURN cardinality(rhos);
        END $$
    """)
    first, usual = (steward.value("SELECT pgveil.rho(%s, 1e-6)", each) for each in (first, usual))
    rhos = [first] * charts + [usual] * charts * (len(weights) - 1)
    by_statement = [weight for weight in weights for _ in range(charts)]
    return steward.value("SELECT pg_temp.paid(%s, %s::int[])", rhos, by_statement) // charts


@pytest.mark.parametrize(("charts", "days", "every"), [(9, 365, 1), (12, 365, 2), (3, 90, 1), (40, 365, 5)])
def test_the_plans_settings_make_a_default_budget_last(whole, charts, days, every):
    usual, first, refresh, lasts = plan(whole, charts, days)
    assert refresh.startswith(f"{every} day")
    assert first > 2 * usual
    assert days <= lasts < 2.5 * days
    loads = loads_paid(whole, charts, first, usual, [1] * 1000)
    assert lasts <= loads * every <= lasts + 3 * every


def test_the_plan_lets_fine_charts_spend_what_coarse_ones_save(whole):
    query = """SELECT default_epsilon, target_error, refresh::text, lasts_days
               FROM pgveil.plan(1, 12, '1 day', 365, people => %s, groups => '{1,3,4,8}')"""
    few, some, many = (whole.row(query, people) for people in (70, 7000, 700_000))
    assert few[2] == "2 days"  # As if their number were not known.
    assert some[2] == many[2] == "1 day"
    assert min(some[3], many[3]) >= 365
    assert some[0] == Decimal("0.113") > many[0]  # Twice the rho that the finest chart needs.
    assert some[1] > many[1] == Decimal("0.02")


def test_the_plan_for_monthly_budgets_has_no_end(monthly):
    usual, first, refresh, lasts = plan(monthly, days=1095)
    assert (refresh, lasts) == ("1 day", None)
    assert first > usual > Decimal("0.12")
    month = [4] * 3 + [1] * 28 + [4] * 2
    assert loads_paid(monthly, 12, first, usual, month) == len(month)


def test_the_plan_divides_the_cap_among_analysts(monthly):
    query = "SELECT pgveil.rho(default_epsilon, 1e-6), refresh::text FROM pgveil.plan(10, 12, '1 day', 365)"
    rho, refresh = monthly.row(query)
    assert refresh == "1 day"
    assert 0.5 < 10 * 12 * 31 * rho / monthly.value("SELECT rho_limit FROM pgveil.settings") < 1


def test_without_a_time_the_first_load_is_like_any_other(whole):
    whole.run("SELECT pgveil.set_time('events', NULL)")
    usual, first, _, _ = plan(whole, 3, 30)
    assert usual == first


@pytest.mark.parametrize(
    "more",
    [", budget => 0", ", budget => NULL", ", window_days => 0", ", people => 0", ", groups => '{1,NULL}'"],
)
def test_the_plan_refuses_bad_arguments(whole, more):
    assert whole.refused("22023", f"SELECT pgveil.plan(1, 12, '1 day', 365{more})").message_hint
