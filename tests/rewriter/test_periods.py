"""Which periods of the data a release reads."""

from datetime import date

import pytest

from pgveil.engine.statement import charge_for
from pgveil.model.reach import Reach
from support.engine import planned
from support.proxy import deploy

SCHEMA = """
CREATE TABLE users (id int PRIMARY KEY, country text, joined date NOT NULL);
CREATE TABLE orders (id int PRIMARY KEY, user_id int NOT NULL REFERENCES users, at timestamptz, amount int);
CREATE TABLE items (order_id int NOT NULL REFERENCES orders, quantity int);
CREATE TABLE visits (user_id int NOT NULL REFERENCES users, day date);
CREATE TABLE staff (id int PRIMARY KEY);
SELECT pgveil.protect('users', 'id'), pgveil.protect('staff', 'id');
SELECT pgveil.set_time('orders', 'at'), pgveil.set_time('visits', 'day');
SELECT pgveil.configure('budget_period', '1 month');
"""
MARCH = "at >= '2020-03-01' AND at < '2020-04-01'"
MAR, APR, MAY, FEB = (date(2020, month, 1) for month in (3, 4, 5, 2))
ONE, ALL = Reach(MAR, APR), Reach(date.min, date.max)
BY_USER = "JOIN users u ON u.id = user_id"


@pytest.fixture(scope="module")
def module_shop(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        deployed.steward.execute("SET TimeZone = UTC")
        yield deployed.steward


@pytest.fixture
def shop(module_shop):
    with module_shop.transaction(force_rollback=True):
        yield module_shop


def reach_of(steward, sql):
    return charge_for(*planned(steward, sql, 5)).reach


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (MARCH, ONE),
        ("'2020-03-05' <= at AND '2020-03-06'::date > at", ONE),
        ("at BETWEEN '2020-03-01' AND '2020-03-31 23:59:59.999999'", ONE),
        ("at BETWEEN '2020-03-01' AND '2020-04-01'", Reach(MAR, MAY)),
        ("at > '2020-02-29 23:59:59.999999' AND at < '2020-04-01 09:00+09'", ONE),
        ("at >= '2020-03-01 00:00+01' AND at < '2020-04-01'", Reach(FEB, APR)),
        ("at::date = '2020-03-31'", ONE),
        ("date(at) > '2020-02-29' AND date(at) <= '2020-03-31'", ONE),
        ("date_trunc('month', at) = '2020-03-01'", ONE),
        ("date_trunc('quarter', at) = '2020-01-01'", Reach(date(2020, 1, 1), APR)),
        ("date_trunc('week', at) = '2020-03-30'", Reach(MAR, MAY)),
        ("date_trunc('century', at) = '2020-03-01'", Reach(MAR, date.max)),
        ("at::timestamp < '2020-04-01'", Reach(date.min, APR)),
        ("at >= '2020-03-01'", Reach(MAR, date.max)),
        ("at >= '2020-03-09' AND at < '2020-03-09'", ONE),
        ("at >= '0044-03-15 BC' AND at < 'infinity'", ALL),
        ("at < NULL", ALL),
        (f"({MARCH}) OR amount > 1", ALL),
        (f"NOT ({MARCH})", ALL),
        ("coalesce(at, '2020-03-05') = '2020-03-05'", ALL),
        ("at + interval '1 year' = '2020-03-05'", ALL),
    ],
)
def test_limits(shop, condition, expected):
    assert reach_of(shop, f"SELECT count(*) FROM orders WHERE {condition}") == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (f"orders {BY_USER} WHERE {MARCH} AND country = 'x'", ONE),
        (f"orders LEFT {BY_USER} WHERE {MARCH}", ONE),
        (f"items JOIN orders o ON o.id = order_id WHERE {MARCH}", ONE),
        (f"orders o LEFT JOIN items ON o.id = order_id WHERE {MARCH}", ONE),
        (f"orders o WHERE {MARCH} AND NOT EXISTS (SELECT FROM items WHERE order_id = o.id)", ONE),
        (f"users u WHERE EXISTS (SELECT FROM orders WHERE user_id = u.id AND {MARCH})", ONE),
        (f"(SELECT user_id, at FROM orders) o WHERE {MARCH}", ONE),
        (f"(SELECT user_id FROM orders WHERE {MARCH} GROUP BY 1 HAVING count(*) > 2) o", ONE),
        ("visits WHERE day > '2020-02-29' AND day <= '2020-03-31'", ONE),
        ("items", ALL),
        (f"orders JOIN visits USING (user_id) WHERE {MARCH}", ALL),
        (f"orders a JOIN orders b USING (user_id) WHERE {MARCH.replace('at ', 'a.at ')}", ALL),
        (f"(SELECT user_id, min(at) AS at FROM orders GROUP BY 1) o WHERE {MARCH}", ALL),
        (f"(SELECT DISTINCT ON (user_id) at FROM orders ORDER BY user_id, at) o WHERE {MARCH}", ALL),
        (
            "(SELECT at, rank() OVER (PARTITION BY user_id ORDER BY at) n FROM orders) o "
            f"WHERE {MARCH} AND n = 1",
            ALL,
        ),
        (
            f"orders o WHERE {MARCH} AND amount > (SELECT avg(amount) FROM orders WHERE user_id = o.user_id)",
            ALL,
        ),
        (f"orders LEFT {BY_USER} AND {MARCH}", ALL),
        (f"users u LEFT JOIN orders ON u.id = user_id AND {MARCH}", Reach(MAR, APR, True, True)),
        (
            f"users u WHERE NOT EXISTS (SELECT FROM orders WHERE user_id = u.id AND {MARCH})",
            Reach(MAR, APR, True, True),
        ),
        (
            f"users u, LATERAL (SELECT count(*) n FROM orders WHERE user_id = u.id AND {MARCH}) o "
            "WHERE n = 0",
            Reach(MAR, APR, True, True),
        ),
        (
            f"(SELECT id FROM users UNION ALL SELECT user_id FROM orders WHERE {MARCH}) o",
            Reach(MAR, APR, True, True),
        ),
        ("users", Reach(charges_all=True)),
        ("staff", Reach(charges_all=True)),
    ],
)
def test_shapes(shop, rows, expected):
    assert reach_of(shop, f"SELECT count(*) FROM {rows}") == expected


def test_every_release_of_a_statement_counts(shop):
    visits = "SELECT count(*) FROM visits WHERE day = '2020-04-02'"
    assert reach_of(shop, f"SELECT count(*), ({visits}) FROM orders WHERE {MARCH}") == Reach(MAR, MAY)


def test_a_subquery_in_an_aggregate_counts(shop):
    visits = "(SELECT count(*) FROM visits WHERE user_id = o.user_id)"
    assert reach_of(shop, f"SELECT sum({visits}) FROM orders o WHERE {MARCH}") == ALL


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
def test_the_sessions_zone_does_not_move_the_periods(shop, zone):
    shop.execute(f"SET LOCAL TimeZone = '{zone}'")
    expected = Reach(FEB, APR) if zone == "Asia/Tokyo" else Reach(MAR, MAY)
    assert reach_of(shop, f"SELECT count(*) FROM orders WHERE {MARCH}") == expected
    assert reach_of(shop, "SELECT count(*) FROM orders WHERE at::date = '2020-03-01'") == Reach(FEB, APR)
    assert reach_of(shop, "SELECT count(*) FROM orders WHERE at::date = '2020-03-15'") == ONE
    assert reach_of(shop, "SELECT count(*) FROM visits WHERE day = '2020-03-01'") == ONE


def test_a_timed_row_that_others_lead_through_goes_by_their_period(shop):
    shop.execute("SELECT pgveil.set_time('users', 'joined')")
    assert reach_of(shop, f"SELECT count(*) FROM orders {BY_USER} WHERE {MARCH} GROUP BY country") == ONE
    assert reach_of(shop, "SELECT count(*) FROM users WHERE joined = '2020-03-05'") == ONE
    either = f"users u LEFT JOIN orders ON u.id = user_id AND {MARCH} WHERE joined = '2020-03-05'"
    assert reach_of(shop, f"SELECT count(*) FROM {either}") == Reach(MAR, APR, replaces=True)


def test_longer_periods_and_none(shop):
    shop.execute("SELECT pgveil.configure('budget_period', '3 months')")
    assert reach_of(shop, f"SELECT count(*) FROM orders WHERE {MARCH}") == Reach(date(2020, 1, 1), APR)
    shop.execute("SELECT pgveil.configure('budget_period', 'off')")
    assert reach_of(shop, f"SELECT count(*) FROM orders WHERE {MARCH}") is None
