"""A table's time, and reopening it."""

from decimal import Decimal

import pytest

from pgveil.engine.table_changes import still_fits
from pgveil.model.policy import Timing

SCHEMA = """
CREATE TABLE people (id int PRIMARY KEY, name text);
CREATE TABLE events (person int REFERENCES people, at timestamptz, day date, local timestamp, amount int);
CREATE TABLE holidays (day date);
SELECT pgveil.protect('people', 'id'), pgveil.expose('holidays');
"""


@pytest.fixture
def shop(steward):
    steward.run(SCHEMA)
    return steward


def last_event(shop):
    return shop.value("SELECT message FROM pgveil.events ORDER BY id DESC LIMIT 1")


def test_a_time_is_recorded_and_survives_another_declaration(shop):
    shop.change("SELECT pgveil.set_time('events', 'at')")
    assert last_event(shop) == "changed table public.events: closes_after = 1 day, time_column = at"
    assert shop.table("events").time == Timing("at", Decimal(86400))
    shop.change("SELECT pgveil.set_time('events', 'at', closes_after => '1.5 s')")
    shop.run("SELECT pgveil.reopen('events'), pgveil.protect('people', 'id')")
    events = shop.table("events")
    assert (events.time, events.reopenings) == (Timing("at", Decimal("1.5")), ((None, None),))
    assert shop.listed("events", "time_column") == "at"


def test_a_time_survives_a_rebuild(shop):
    shop.run("SELECT pgveil.set_time('events', 'at'), pgveil.reopen('events')")
    before = shop.table("events")
    shop.run("CREATE TABLE next (LIKE events); DROP TABLE events; ALTER TABLE next RENAME TO events")
    shop.run("SELECT pgveil._follow_rebuilds()")
    after = shop.table("events")
    assert (after.problem, after.time, after.reopenings) == (None, before.time, before.reopenings)


def test_changing_or_removing_the_time_reopens_everything_and_ends_no_statement(shop):
    before = shop.table("events")
    for column, reopenings in [("at", 0), ("at", 0), ("day", 1), (None, 2), (None, 2)]:
        shop.run("SELECT pgveil.set_time('events', %s)", column)
        assert shop.table("events").reopenings == ((None, None),) * reopenings
        assert still_fits(before, shop.table("events"), ())
    assert shop.table("events").time is None


@pytest.mark.parametrize(("column", "offset"), [("at", "+09:00"), ("day", ""), ("local", "")])
def test_a_range_is_reopened_in_the_stewards_zone(shop, column, offset):
    shop.run("SET LOCAL TimeZone = 'Asia/Tokyo'; SET LOCAL DateStyle = German")
    shop.run("SELECT pgveil.set_time('events', %s)", column)
    first, second = f"2030-01-05T00:00:00{offset}", f"2030-01-06T00:00:00{offset}"
    shop.change("SELECT pgveil.reopen('events', '2030-01-05', '2030-01-06')")
    assert last_event(shop) == f"table public.events was reopened from {first} until {second}"
    shop.change("SELECT pgveil.reopen('events', '-infinity', '2030-01-05')")
    assert shop.table("events").reopenings == ((first, second), (None, first))


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        ("42804", "set_time('events', 'amount')"),
        ("42703", "set_time('events', 'missing')"),
        ("22023", "set_time('events', 'day', '-1 second')"),
        ("22023", "set_time('events', 'day', NULL)"),
        ("22023", "set_time('events', 'day', '100 years')"),
        ("55000", "set_time('holidays', 'day')"),
        ("55000", "reopen('holidays')"),
        ("22023", "reopen('events', '2030-01-05', '2030-01-05')"),
        ("22023", "reopen('events', 'infinity')"),
        ("55000", "reopen('people', '2030-01-05')"),
    ],
)
def test_bad_arguments_change_nothing(shop, sqlstate, call):
    shop.run("SELECT pgveil.set_time('events', 'at')")
    before = shop.policy()
    assert shop.refused(sqlstate, f"SELECT pgveil.{call}").message_hint
    assert shop.policy() == before


@pytest.mark.parametrize("change", ["DROP at", "RENAME at TO moment", "ALTER at TYPE text"])
def test_a_table_that_loses_its_time_column_is_closed_until_the_steward_says_what_holds(shop, change):
    shop.run(f"SELECT pgveil.set_time('events', 'at'); ALTER TABLE events {change}")
    assert shop.table("events").problem == "its time column has changed"
    shop.run("SELECT pgveil.set_time('events', 'day')")
    assert shop.table("events").problem is None
