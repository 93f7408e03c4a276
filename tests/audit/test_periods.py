"""Remove one person's month. What leaves the source may move only as far as that month was charged for."""

from dataclasses import replace
from datetime import date
from itertools import product

import pytest

from pgveil.model.release import SENSITIVITY
from pgveil.rewriter import periods, time_spans
from support.engine import planned
from support.neighbours import largest_move, shared_groups
from support.proxy import deploy

# Person 1 is in every group in every month. Person 2 has a March alone, and person 3 moves between groups.
SCHEMA = """
SET TimeZone = UTC;
CREATE TABLE users AS
SELECT id, id % 2 AS plan, date '2020-02-01' + id % 80 AS joined FROM generate_series(1, 200) id;
ALTER TABLE users ADD PRIMARY KEY (id);
CREATE TABLE orders (id serial PRIMARY KEY, user_id int NOT NULL REFERENCES users,
                     at timestamptz, shop int, amount int);
INSERT INTO orders (user_id, at, shop, amount)
SELECT id, timestamptz '2020-02-01' + (id * 7 + n * 17) % 90 * interval '1 day', (id + n) % 2, id % 9 + n
FROM users, generate_series(1, 5) n WHERE id > 3 AND id % 10 > 0
UNION ALL SELECT 1, at, shop, 1000
FROM generate_series(timestamptz '2020-02-01 02:00', '2020-04-30 22:00', '20 hours') at,
     generate_series(0, 1) shop
UNION ALL VALUES (1, NULL::timestamptz, 0, 5), (2, '2020-03-31 23:59:59.999999', 0, 500),
                 (3, '2020-02-29 20:00', 0, -900), (3, '2020-03-02', 1, 2000), (3, '2020-04-01', 1, 7);
CREATE TABLE items (order_id int NOT NULL REFERENCES orders ON DELETE CASCADE, quantity int);
INSERT INTO items SELECT id, amount FROM orders, generate_series(1, 2);
SELECT pgveil.protect('users', 'id'), pgveil.set_time('orders', 'at'), pgveil.set_time('users', 'joined');
SELECT pgveil.configure('budget_period', '1 month');
"""
REMOVE = """
DELETE FROM orders WHERE user_id = {person} AND date_trunc('month', at, 'UTC') = '{month} 00:00Z';
DELETE FROM users u WHERE id = {person} AND date_trunc('month', joined::timestamp) = '{month}'
                      AND NOT EXISTS (SELECT FROM orders WHERE user_id = u.id)
"""
MARCH = "at >= '2020-03-01' AND at < '2020-04-01'"
HAS_ORDER = f"EXISTS (SELECT FROM orders WHERE user_id = u.id AND {MARCH})"
FIRST = "(SELECT DISTINCT ON (user_id) at, shop FROM orders ORDER BY user_id, at) o"
QUERIES = [
    f"SELECT shop, count(*), sum(amount) FROM orders WHERE {MARCH} GROUP BY 1",
    "SELECT count(*) FROM orders WHERE at BETWEEN '2020-03-01' AND '2020-04-01'",
    "SELECT sum(amount) FROM orders WHERE date_trunc('week', at) = '2020-03-30'",
    "SELECT count(*) FROM orders WHERE at::date = '2020-03-01'",
    f"SELECT plan, sum(amount) FROM orders JOIN users u ON u.id = user_id WHERE {MARCH} GROUP BY 1",
    f"SELECT sum(quantity) FROM items JOIN orders o ON o.id = order_id WHERE {MARCH}",
    "SELECT sum(quantity) FROM items",
    f"SELECT count(*) FROM users u WHERE {HAS_ORDER}",
    f"SELECT {HAS_ORDER}, count(*) FROM users u WHERE joined < '2020-03-01' GROUP BY 1",
    f"SELECT shop IS NULL, count(DISTINCT u.id) FROM users u LEFT JOIN orders ON user_id = u.id AND {MARCH} "
    "GROUP BY 1",
    f"SELECT shop, count(*) FROM {FIRST} WHERE {MARCH} GROUP BY 1",
    f"SELECT shop, count(*) FROM {FIRST} GROUP BY 1",
    "SELECT count(*) FROM users WHERE joined >= '2020-02-01' AND joined < '2020-03-01'",
]
PEOPLE = (1, 2, 3, 10)
MONTHS = [date(2020, month, 1) for month in (2, 3, 4)]


@pytest.fixture(scope="module")
def shop(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        yield deployed.steward


def price(reach, month):
    """How many times ρ the month pays. tests/steward/test_budget_periods.py checks the ledger's side."""
    if not reach.since <= month < reach.until:
        return 0
    return 4 if reach.replaces or (reach.until - reach.since).days > 31 else 1


def squared_move(spec, one, other):
    """Of the groups that both have. One that a single person brings past the floor is the threshold's job."""
    keys = {tuple(group.key) for group in other.groups}
    one = replace(one, groups=[group for group in one.groups if tuple(group.key) in keys])
    weights = sum((new.weight - old.weight) ** 2 for old, new in shared_groups(one, other))
    return max(largest_move(spec, one, other), weights / SENSITIVITY**2)


def moves(shop, queries, zone):
    """For each query, person and month: the squared move in sensitivities, and the price."""
    shop.execute("SELECT set_config('TimeZone', %s, false)", [zone])
    reads = []
    for query in queries:
        _, plan = planned(shop, query, 1)
        ((input_id, bounded),) = plan.private.items()
        sql = bounded.sql({})
        reads.append((query, bounded, sql, plan.reaches[input_id], bounded.totals(shop.execute(sql))))
    for person, month in product(PEOPLE, MONTHS):
        with shop.transaction(force_rollback=True):
            shop.execute(REMOVE.format(person=person, month=month))
            for query, bounded, sql, reach, before in reads:
                move = squared_move(bounded.spec, bounded.totals(shop.execute(sql)), before)
                yield (query, person, month), move, price(reach, month)


@pytest.mark.parametrize(("zone", "queries"), [("UTC", QUERIES), ("Asia/Tokyo", QUERIES[:4])])
def test_no_month_loses_more_than_it_pays(shop, zone, queries):
    found = list(moves(shop, queries, zone))
    assert not [case for case, move, paid in found if move > paid]
    assert {query for (query, _, _), move, _ in found if move} == set(queries)


def _every_column_passes(number, select):
    return {periods.output_column(number, at, value): value for at, value in enumerate(select.columns)}


@pytest.mark.parametrize(
    ("module", "name", "fault", "query", "zone"),
    [
        (periods, "_passed_through", _every_column_passes, QUERIES[10], "UTC"),
        (time_spans, "_end_of_unit", lambda until, _: until, QUERIES[2], "UTC"),
        (time_spans, "_MOST_HOURS_FROM_UTC", 0, QUERIES[3], "Asia/Tokyo"),
    ],
    ids=["a first visit is limited like a row", "a week ends with its month", "the zone is ignored"],
)
def test_a_planted_fault_is_caught(shop, monkeypatch, module, name, fault, query, zone):
    monkeypatch.setattr(module, name, fault)
    assert any(move > paid for _, move, paid in moves(shop, [query], zone))


def test_a_replacement_at_the_price_of_a_removal_is_caught(shop, monkeypatch):
    query = f"SELECT {HAS_ORDER}, count(*) FROM users u GROUP BY 1"
    with shop.transaction(force_rollback=True):
        shop.execute("SELECT pgveil.set_time('users', NULL)")
        assert all(move <= paid for (_, person, _), move, paid in moves(shop, [query], "UTC") if person < 10)
        monkeypatch.setattr(periods, "_needs", lambda *_: True)
        assert any(move > paid for (_, person, _), move, paid in moves(shop, [query], "UTC") if person < 10)
