"""A worker remembers its work on a statement, and a repeat still heeds all that has changed since."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from pgveil.rewriter.plan import Constant
from pgveil.rewriter.steady import is_steady
from pgveil.rewriter.types import Type
from support.clock import set_clock
from support.proxy import Proxy, deploy, eventually, sqlstate

TABLES = """
CREATE TABLE staff AS
SELECT id, id % 4 AS team, timestamptz '2020-01-01 00:00+00' + id * interval '1 hour' AS hired
FROM generate_series(1, 1000) id;
CREATE SCHEMA old;
CREATE TABLE old.staff AS SELECT * FROM staff WHERE id <= 100;
CREATE TABLE offices AS SELECT 'Bern' AS name;
SELECT pgveil.protect_rows('staff'), pgveil.protect_rows('old.staff'), pgveil.expose('offices');
"""
COUNT = "SELECT count(*) FROM staff"


@pytest.fixture(scope="module")
def firm(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            yield deployed


def count(connection, sql=COUNT, parameters=None):
    return connection.execute(sql, parameters).fetchone()[0]


@pytest.mark.parametrize(
    ("test", "change"),
    [
        ("true", "SET search_path = old"),
        ("hired < '2020-01-10'", "SET TimeZone = 'Asia/Tokyo'"),
        ("hired < '01/02/2020'", "SET DateStyle = 'ISO, DMY'"),
    ],
)
def test_a_repeat_is_read_under_the_sessions_present_settings(server, firm, test, change):
    sql = f"{COUNT} WHERE {test}"
    with firm.connect() as ana, server.connect(firm.database) as direct:
        before = count(direct, sql)
        assert count(ana, sql) == count(ana, sql) == before
        for connection in (ana, direct):
            connection.execute(change)
        assert count(ana, sql) == count(direct, sql) != before


def test_a_repeat_has_its_own_parameters(firm):
    with firm.connect() as ana:
        assert [count(ana, f"{COUNT} WHERE id <= %s", [most]) for most in (50, 60, 50)] == [50, 60, 50]


def test_a_repeat_finds_a_table_that_the_analyst_has_made_since(firm):
    with firm.connect() as ana:
        assert count(ana) == count(ana) == 1000
        ana.execute("CREATE TEMPORARY TABLE staff AS SELECT 1")
        assert count(ana) == 1


@pytest.mark.parametrize(
    ("now", "parameters"),
    [("now()", None), ("'now'::timestamptz", None), ("%s::text::timestamptz", ["Now"])],
)
def test_a_repeat_reads_the_clock_again(firm, now, parameters):
    with firm.connect() as ana:
        soon = count(ana, "SELECT now() + interval '1 second'")
        sql = f"{COUNT} WHERE {now} > '{soon}'"
        count(ana, sql, parameters)
        time.sleep(max(0, soon.timestamp() - time.time()))
        assert count(ana, sql, parameters) == 1000


def test_a_restriction_binds_the_next_repeat_on_every_proxy(firm):
    sql = f"{COUNT} WHERE team = 1"
    with Proxy(firm.dsn) as other, firm.connect() as ana, firm.connect(port=other.port) as bob:
        assert [count(each, sql) for each in (ana, bob, ana, bob)] == [250] * 4
        firm.steward.execute("SELECT pgveil.hide('staff', 'team')")
        try:
            assert all(sqlstate(each, sql) for each in (ana, bob))
        finally:
            firm.steward.execute("SELECT pgveil.show('staff', 'team')")
        eventually(lambda: not sqlstate(ana, sql))


@pytest.mark.parametrize(
    ("sql", "kind", "parameters", "expected"),
    [
        ("(E'unknown')::text", "text", b"", True),
        ("((E'2020-01-01')::date) + (1)", "date", b"", True),
        ("ARRAY[(1.5)::numeric(3, 1), NULL]::numeric[]", "numeric", b"", True),
        ("($1)::date", "date", b"2020-01-01", True),
        ("($1)::date", "date", b"TODAY", False),
        ("((E'today')::date) - ((E'2020-01-01')::date)", "int4", b"", False),
        (r"(E'{n\\ow}')::date[]", "date", b"", False),
        ("((E'no') || (E'w'))::date", "date", b"", False),
        ("current_date", "date", b"", False),
        ("pg_catalog.current_setting('bytea_output')", "text", b"", False),
    ],
)
def test_only_arithmetic_on_literals_and_parameters_is_steady(sql, kind, parameters, expected):
    assert is_steady(Constant(sql, Type(kind)), parameters) == expected


TEAMS = "SELECT team, count(*), sum(id) FROM staff GROUP BY 1 ORDER BY 1"


def thrice(connection, sql=TEAMS):
    """Enough for a worker to have remembered what it made of the stored answer."""
    first, *repeats = (connection.execute(sql).fetchall() for _ in range(3))
    assert repeats == [first, first]
    return first


def test_a_remembered_response_gives_way_to_an_answer_that_another_proxy_has_bought(firm):
    with Proxy(firm.dsn) as other, firm.connect(options="") as ana:
        before = thrice(ana)
        assert ana.notices[-1] == ana.notices[-2]
        firm.steward.execute("SELECT pgveil.forget_answers()")
        with firm.connect(ana.info.user, port=other.port, options="") as elsewhere:
            after = thrice(elsewhere)
        assert thrice(ana) == after != before


def test_a_remembered_response_tells_todays_budget_and_heeds_a_suspension(firm):
    with firm.connect(firm.create_analyst(4), options="-c pgveil.epsilon=0.5") as ana:
        thrice(ana)
        before = ana.notices[-1].splitlines()
        ana.execute(COUNT)
        ana.execute(TEAMS)
        after = ana.notices[-1].splitlines()
        assert (after[0] != before[0], after[1:]) == (True, before[1:])
        firm.steward.execute("SELECT pgveil.configure_analyst(%s, 'suspended', true)", [ana.info.user])
        assert sqlstate(ana, TEAMS) == "42501"


def test_a_remembered_response_ends_with_its_refresh_period(firm):
    with firm.connect(options="-c pgveil.epsilon=0.5") as ana:
        before = thrice(ana)
        set_clock(firm.steward, datetime.now(UTC) + timedelta(days=40))
        assert ana.execute(TEAMS).fetchall() != before
        assert firm.charges(ana) == 2


def test_public_rows_beside_a_stored_answer_are_read_afresh(firm):
    sql = "SELECT (SELECT count(*) FROM staff), (SELECT max(name) FROM offices)"
    with firm.connect(options="") as ana:
        assert thrice(ana, sql)[0][1] == "Bern"
        firm.steward.execute("UPDATE offices SET name = 'Rome'")
        assert ana.execute(sql).fetchone()[1] == "Rome"
