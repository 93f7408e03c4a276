"""Stored measurements: who holds them, who may adopt them, and which are forgotten first."""

from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest

from pgveil.accountant.ledger.records import NewAnswer
from pgveil.model.errors import BudgetExhausted, ClientError
from support.clock import set_clock
from support.ledger import RHO, cost, measured, open_desk, wanting
from support.proxy import deploy

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
DAY = timedelta(days=1)


@pytest.fixture(scope="module")
def office(server):
    with deploy(server) as deployed:
        yield deployed


@pytest.fixture
def desk(office):
    """On an empty store, at noon."""
    set_clock(office.steward, NOON)
    office.steward.execute("DELETE FROM pgveil._purchases WHERE is_permanent")
    run(office, "SELECT pgveil.forget_answers('-100 years'), pgveil.configure('store_size', '1GB')")
    run(office, "SELECT pgveil.configure('total_epsilon', 1e22)")
    run(office, "UPDATE pgveil._total_spend SET charged_at = '-infinity' RETURNING 1")
    with open_desk(office) as opened:
        yield opened
    assert run(office, "SELECT ok FROM pgveil.verify_ledger()") == [(True,)]


@pytest.fixture
def ana(office):
    return office.create_analyst(4)


@pytest.fixture
def bob(office):
    return office.create_analyst(4)


def run(office, sql, *parameters):
    return office.steward.execute(sql, parameters or None).fetchall()


def test_holdings_are_the_analysts_own_by_topic_and_filters_oldest_first(desk, ana, bob):
    first = desk.buy(
        ana, measured(b"ab", filters=[b"b", b"a"]), measured(b"none"), measured(b"u", topic=b"u")
    )
    desk.buy(ana, measured(b"b", filters=[b"b"]), measured(b"teaches", filters=[b"z"], teaches=True))
    desk.buy(bob, measured(b"bob's"))
    assert desk.bodies(ana) == desk.bodies(ana, filters=[b"a"]) == [b"none", b"teaches"]
    assert desk.bodies(ana, filters=[b"a", b"b", b"c"]) == [b"ab", b"none", b"b", b"teaches"]
    assert desk.bodies(ana, topics=[b"u", b"t"]) == [b"none", b"u", b"teaches"]
    assert desk.bodies(ana, topics=[]) == []
    (held,) = desk.holdings(ana, topics=[b"u"]).measurements
    assert (held.charge, held.topic, held.at) == (first, b"u", NOON)


def test_holdings_last_for_the_refresh_period_by_the_statements_clock(office, desk, ana):
    desk.buy(ana, measured(b"at noon"))
    desk.buy(ana, measured(b"by yesterday's clock"), clock_lag=timedelta(hours=13))
    set_clock(office.steward, NOON + timedelta(hours=11))
    assert (desk.bodies(ana), desk.bodies(ana, zone="Asia/Tokyo")) == ([b"at noon"], [])
    set_clock(office.steward, NOON + timedelta(hours=12))
    assert desk.bodies(ana) == []


def test_closed_measurements_outlive_the_period_the_size_limit_and_forgetting(office, desk, ana, bob):
    first, second = date(2029, 12, 30), date(2029, 12, 31)
    desk.buy(ana, measured(b"first", closed_until=first), measured(b"open"))
    desk.buy(
        ana, measured(b"second", closed_until=second), measured(bytes(2 << 20), b"u", closed_until=second)
    )
    assert len(desk.holdings(ana, since=second).current) == 3
    set_clock(office.steward, NOON + 400 * DAY)
    run(office, "SELECT pgveil.forget_answers(), pgveil.configure('store_size', '1MB')")
    desk.buy(ana, measured(b"today"))
    assert desk.bodies(ana) == [b"first", b"second", b"today"]
    assert desk.bodies(bob) == []
    found = desk.holdings(ana, since=first, zone="Asia/Tokyo")
    assert {each.body: each.key in found.current for each in found.measurements} == {
        b"second": False,
        b"today": True,
    }
    assert found.local_now == (NOON + 400 * DAY).replace(hour=21, tzinfo=None)


def test_a_search_reads_few_of_20000_closed_measurements(office, desk, ana):
    days = [NOON.date() - back * DAY for back in range(20_000)]
    desk.buy(ana, *(measured(b"day", closed_until=day) for day in days))
    set_clock(office.steward, NOON + 2 * DAY)
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = '_holdings'"
    with office.steward.transaction():
        ((before,),) = run(office, read)
        search = "SELECT length(keys) / 16 FROM pgveil.holdings(%s, 1, '{t}', '{}', 'UTC', since => %s)"
        assert run(office, search, ana, days[30]) == [(30,)]
        assert run(office, read)[0][0] - before < 100


def test_a_suspended_analyst_holds_nothing(office, desk, ana):
    run(office, "SELECT pgveil.configure_analyst(%s, 'suspended', true)", ana)
    with pytest.raises(ClientError, match="suspended"):
        desk.holdings(ana)


def test_a_body_is_fetched_once(office, desk, ana):
    desk.buy(ana, measured(b"same"), measured(b"same"))
    first = desk.holdings(ana).measurements
    run(office, "UPDATE pgveil._measurements SET body = 'never read' RETURNING 1")
    assert desk.holdings(ana).measurements == first
    assert first[0].key != first[1].key


def test_a_search_reads_few_of_10000_measurements_on_its_topic(office, desk, ana):
    search = "SELECT pgveil.holdings(%s, 1, '{t}', '{common, 77}', 'UTC')"
    for _ in range(10):  # Enough for PostgreSQL to settle on a plan for the empty store.
        run(office, search, ana)
    desk.buy(ana, *(measured(b"%d" % n, filters=[b"%d" % n, b"common"]) for n in range(10_000)))
    assert desk.bodies(ana, filters=[b"common", b"77"]) == [b"77"]
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = '_holdings'"
    with office.steward.transaction():
        ((before,),) = run(office, read)
        run(office, search, ana)
        assert run(office, read) == [(before + 1,)]


def test_adopting_costs_the_settled_price_and_nothing_of_the_cap(office, desk, ana, bob):
    original = desk.reserve(ana, b"r")
    price = cost("0.001", original.cost.delta)
    desk.settle(original, price, recipe=b"r", measurements=[measured(b"m")])
    cap = run(office, "SELECT rho_spent, delta_spent FROM pgveil.settings")
    assert desk.bodies(bob) == []

    receipt = desk.reserve(bob, b"r")

    assert (receipt.is_adopted, receipt.cost) == (True, price)
    assert desk.holdings(bob).measurements == desk.holdings(ana).measurements
    assert run(office, "SELECT rho_spent, delta_spent FROM pgveil.settings") == cap
    assert run(office, "SELECT lifetime_rho FROM pgveil.budgets WHERE analyst = %s", bob) == [(price.rho,)]
    statement = "SELECT reused_from, rho, ceiling_rho FROM pgveil.statements WHERE analyst = %s"
    assert run(office, statement, bob) == [(original.id, price.rho, RHO)]
    assert not any(desk.reserve(holder, b"r").is_adopted for holder in (ana, bob))


def test_a_purchase_is_adopted_only_after_those_that_shaped_it(desk, ana, bob):
    parent = desk.buy(ana, measured(b"bound"), recipe=b"first")
    desk.buy(ana, measured(b"top-up"), recipe=b"second", parents=[parent])
    adopted = [desk.reserve(bob, recipe).is_adopted for recipe in (b"second", b"first", b"second")]
    assert (adopted, desk.bodies(bob)) == ([False, True, True], [b"bound", b"top-up"])


@pytest.mark.parametrize("price", ["0.00003", RHO])
def test_adoption_goes_by_the_original_ceiling_whatever_the_price(office, desk, ana, bob, price):
    desk.buy(ana, recipe=b"r", price=price)
    assert not desk.reserve(bob, b"r", rho="0.0059").is_adopted
    assert not desk.reserve(office.create_analyst("0.4"), b"r").is_adopted
    assert desk.reserve(bob, b"r").is_adopted


def test_a_spent_cap_still_allows_adoption(office, desk, ana, bob):
    desk.buy(ana, measured(b"m"), recipe=b"r")
    run(office, "SELECT pgveil.configure('total_epsilon', 0.01)")
    with pytest.raises(BudgetExhausted, match="whole database"):
        desk.reserve(bob, b"other")
    assert desk.reserve(bob, b"r").is_adopted


def test_an_old_purchase_or_one_by_a_lagging_clock_is_not_adopted(office, desk, ana, bob):
    desk.buy(ana, measured(b"m"), recipe=b"lagging", clock_lag=timedelta(seconds=1))
    desk.buy(ana, measured(b"m"), recipe=b"old")
    assert not desk.reserve(bob, b"lagging").is_adopted
    set_clock(office.steward, NOON + DAY / 2)
    assert not desk.reserve(bob, b"old").is_adopted


def test_a_kept_answer_is_free_and_as_old_as_its_oldest_measurement(office, desk, ana):
    morning = NOON - timedelta(hours=3)
    desk.run(desk.ledger.keep(ana, NewAnswer(b"q", b"first", morning)))
    desk.run(desk.ledger.keep(ana, NewAnswer(b"q", b"second", morning, timedelta(minutes=1))))
    desk.run(desk.ledger.keep(ana, NewAnswer(b"stale", b"", morning, timedelta(hours=13))))
    stored = desk.recall(ana, b"q")
    assert (stored.body, stored.at, stored.is_current) == (b"second", morning, True)
    assert not desk.recall(ana, b"stale").is_current
    assert run(office, "SELECT answers FROM pgveil.store") == [(2,)]
    assert run(office, "SELECT FROM pgveil.ledger WHERE analyst = %s", ana) == []
    set_clock(office.steward, NOON + DAY)
    assert not desk.recall(ana, b"q").is_current


def test_only_answers_that_say_so_are_shared(desk, ana, bob):
    desk.run(desk.ledger.keep(ana, NewAnswer(b"kept", b"a", is_shared=True)))
    desk.settle(desk.reserve(ana), cost(0), NewAnswer(b"settled", b"a"))
    exact = desk.run(desk.ledger.charge(wanting(ana), None, "UTC"))
    desk.settle(exact, exact.cost, NewAnswer(b"exact", b"a", is_shared=True))
    for question in (b"kept", b"settled", b"exact"):
        assert (desk.recall(ana, question).body, desk.recall(bob, question)) == (b"a", None)
        receipt = desk.run(desk.ledger.charge(wanting(bob), question, "UTC"))
        assert bool(receipt.stored) == (question == b"exact")


def test_forgetting_answers_forgets_measurements(office, desk, ana):
    desk.buy(ana, measured(b"old"))
    set_clock(office.steward, NOON + timedelta(hours=2))
    desk.buy(ana, measured(b"new"))
    assert desk.bodies(ana) == [b"old", b"new"]
    run(office, "SELECT pgveil.forget_answers('1 hour')")
    assert desk.bodies(ana) == [b"new"]


def test_a_full_store_forgets_the_least_useful_first(office, desk, ana):
    def buy(name, price, kilobytes=190):
        return desk.buy(ana, measured(name.ljust(kilobytes * 1000)), price=price)

    def left():
        bodies = run(
            office, "SELECT body FROM pgveil._measurements UNION ALL SELECT body FROM pgveil._answers"
        )
        assert run(office, "SELECT bytes <= store_size FROM pgveil.store") == [(True,)]
        return {body.rstrip() for (body,) in bodies}

    run(office, "SELECT pgveil.configure('store_size', '1MB')")
    buy(b"past", RHO)
    set_clock(office.steward, NOON + DAY)
    desk.run(desk.ledger.keep(ana, NewAnswer(b"q", b"free".ljust(190_000))))
    buy(b"cheap", "0.0002")
    used = buy(b"used", "0.0001")
    buy(b"dear", "0.003")
    for _ in range(5):
        desk.ledger.uses.note(ana, charges=[used])
    desk.run(desk.ledger.uses.record())
    assert left() == {b"past", b"free", b"cheap", b"used", b"dear"}
    buy(b"small", "0.00015", kilobytes=100)
    assert left() == {b"free", b"cheap", b"used", b"dear", b"small"}
    buy(b"large", "0.003", kilobytes=400)
    assert left() == {b"used", b"dear", b"small", b"large"}
    buy(b"too large", RHO, kilobytes=1000)
    assert left() == {b"used", b"dear", b"small", b"large"}


def test_free_answers_are_tallied_by_day_and_analyst(office, desk, ana):
    desk.run(desk.ledger.keep(ana, NewAnswer(b"q", b"a")))
    for moment, times in ((NOON, 2), (NOON, 1), (NOON + DAY, 1)):
        set_clock(office.steward, moment)
        for _ in range(times):
            desk.ledger.uses.note(ana, b"q")
        desk.run(desk.ledger.uses.record())
    tally = run(office, "SELECT day, statements FROM pgveil.free_answers WHERE analyst = %s ORDER BY 1", ana)
    assert tally == [(NOON.date(), 3), (NOON.date() + DAY, 1)]
    assert run(office, "SELECT uses FROM pgveil._answers") == [(4,)]


@pytest.mark.parametrize("size", ["10kB", "lots", "-5GB", None])
def test_a_store_size_must_be_a_size(office, size):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="at least 1MB"):
        run(office, "SELECT pgveil.configure('store_size', %s::text)", size)
