"""Analysts see nothing of each other: not through stored answers, and not on the stage."""

import re
import time
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from support.clock import set_clock
from support.proxy import deploy, eventually, sqlstate

TABLES = """
CREATE TABLE patients AS
SELECT id, 20 + id % 60 AS age, id % 3 = 1 AS smoker, now() AS at FROM generate_series(1, 2000) id;
ALTER TABLE patients ADD PRIMARY KEY (id);
CREATE TABLE visits AS
SELECT id AS patient, n, 10 + id * n % 90 AS cost FROM patients, generate_series(0, 3) n;
ALTER TABLE visits ADD FOREIGN KEY (patient) REFERENCES patients;
CREATE TABLE offers (id int, ends timestamptz);
SELECT pgveil.protect('patients', person => 'id'), pgveil.expose('offers');
"""
STALE_SECONDS = 1.1


@pytest.fixture(scope="module")
def clinic(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            yield deployed


@pytest.fixture
def pair(clinic):
    """Two analysts, with stored answers on and none stored yet."""
    clinic.steward.execute("SELECT pgveil.forget_answers('-100 years')")
    set_clock(clinic.steward, datetime(2030, 6, 5, 12, tzinfo=UTC))
    options = "-c TimeZone=UTC -c pgveil.epsilon=1e9"
    with clinic.connect(options=options) as ana, clinic.connect(options=options) as bob:
        yield ana, bob


def rows(connection, sql, parameters=None):
    return connection.execute(sql, parameters).fetchall()


def was_stored(connection):
    return "was stored at" in connection.notices[-1]


def labels(notice):
    return re.findall(r"% for (.+?\))", notice)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sum({0}) FROM (SELECT cost AS {0} FROM visits) v",
        "SELECT avg({0}), count({0}) FROM visits {0}(p, n, {0})",
        "WITH {0}({0}) AS (SELECT sum(cost) FROM visits GROUP BY patient) SELECT sum({0} * 2) FROM {0}",
        "SELECT stddev({0}) FROM (SELECT cost AS {0} FROM visits) v",
        "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY {0}) FROM (SELECT cost AS {0} FROM visits) v",
    ],
)
def test_a_shared_answer_comes_in_the_readers_own_words(clinic, pair, sql):
    ana, bob = pair
    assert rows(ana, sql.format("merger")) == rows(bob, sql.format("mine"))
    assert "merger" in ana.notices[-1]
    assert bob.notices[-1].splitlines()[1:] == ana.notices[-1].replace("merger", "mine").splitlines()[1:]
    assert was_stored(bob)
    assert not [
        body for (body,) in rows(clinic.steward, "SELECT body FROM pgveil._answers") if b"merger" in body
    ]


def test_a_shared_answer_keeps_neither_the_order_nor_the_spelling_of_its_aggregates(pair):
    ana, bob = pair
    ana.execute("SELECT sum(cost), sum(n), every(n > 0) FROM visits")
    bob.execute("SELECT bool_and(n > 0), sum(n), sum(cost) FROM visits")
    assert was_stored(bob)
    assert "every" not in bob.notices[-1]
    for connection, order in ((ana, ["sum(cost)", "sum(n)"]), (bob, ["sum(n)", "sum(cost)"])):
        assert [each for each in labels(connection.notices[-1]) if each.startswith("sum")] == order
    limit = re.compile(r"[\d.]+% for sum\(cost\)")
    assert limit.findall(ana.notices[-1]) == limit.findall(bob.notices[-1]) != []


@pytest.mark.parametrize(
    "clock",
    [
        "now()",
        "current_timestamp",
        "localtimestamp",
        "'now'::timestamptz",
        "' NOW '::text::timestamptz",
        "('n' || 'ow')::timestamptz",
        "least(statement_timestamp(), ('n' || 'ow')::timestamptz)",
        "(SELECT now())",
    ],
)
def test_an_answer_from_an_open_transactions_clock_reaches_nobody_else(clinic, pair, clock):
    ana, bob = pair
    sql = f"SELECT count(*) FROM patients WHERE at > {clock} - interval '1 second'"
    with ana.transaction():
        clinic.steward.execute("UPDATE patients SET at = now()")
        time.sleep(STALE_SECONDS)
        assert rows(ana, sql) == rows(ana, sql) == [(2000,)]
    assert clinic.charges(ana) == 1
    assert rows(bob, sql) == [(0,)]


def test_nor_does_one_through_a_prepared_statement_a_cursor_or_a_slow_subquery(clinic, pair):
    ana, bob = pair
    sql = "SELECT count(*) FROM patients WHERE at > now() - interval '1 second' AND age > {}"
    slow = sql.format("(SELECT n FROM (SELECT 2 + length(pg_sleep({})::text)) s(n))")
    ana.execute(f"PREPARE recent AS {sql.format(0)}")
    clinic.steward.execute("UPDATE patients SET at = now() + interval '0.05 seconds'")
    with ana.transaction():
        assert rows(ana, slow.format(STALE_SECONDS)) == rows(ana, "EXECUTE recent") == [(2000,)]
        ana.execute(f"DECLARE held CURSOR WITH HOLD FOR {sql.format(1)}")
    for question in (sql.format(0), sql.format(1), slow.format(0)):
        assert rows(bob, question) == [(0,)]


def test_an_answer_is_dated_by_its_clock_and_ends_with_that_clocks_period(clinic, pair):
    ana, _ = pair
    sql = "SELECT count(*) FROM patients WHERE at < current_date"
    set_clock(clinic.steward, datetime(2030, 6, 6, tzinfo=UTC) + timedelta(seconds=1))
    with ana.transaction():
        time.sleep(STALE_SECONDS)
        ana.execute(sql)
        ana.execute(sql)
        assert "stored at 2030-06-05 23:59" in ana.notices[-1]
        assert clinic.charges(ana) == 1
    set_clock(clinic.steward, datetime(2030, 6, 6, 12, tzinfo=UTC))
    ana.execute(sql)
    assert clinic.charges(ana) == 2


@pytest.mark.parametrize("clock", ["now()", "current_date", "'today'::date", "'now'::text::timestamp"])
def test_a_dashboard_on_the_clock_is_free_to_repeat_and_is_shared(clinic, pair, clock):
    ana, bob = pair
    sql = f"SELECT count(*) FROM patients WHERE at > {clock} - interval '7 days'"
    bob.execute("SET extra_float_digits = 3")

    def shared():
        """It is not, if the machine stalls for a second before the charge."""
        clinic.steward.execute("SELECT pgveil.forget_answers('-100 years')")
        ana.execute(sql)
        bob.execute(sql)
        return was_stored(bob)

    eventually(shared)
    charges = clinic.charges(ana)
    with ana.transaction():
        ana.execute(sql)
    assert clinic.charges(ana) == charges


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("extra_float_digits = -14", "concat('now()', pi())"),
        ("extra_float_digits = -14", "concat('today', pi())"),
        ("extra_float_digits = -14", "(pi() + 0 * date_part('day', now()))::text"),
        ("DateStyle = German", "left(current_date::text, 5)"),
        ("IntervalStyle = iso_8601", "(now() - now())::text"),
    ],
)
def test_a_setting_cannot_plant_an_answer(clinic, pair, setting, text):
    ana, bob = pair
    sql = f"SELECT CASE WHEN age > 0 THEN {text} END, count(*) FROM patients GROUP BY 1"
    ana.execute(f"SET {setting}")
    (own,) = rows(bob, f"SELECT {text}, 2000")
    assert rows(ana, sql) != [own]
    assert rows(bob, sql) == [own]


@pytest.mark.parametrize("clock", ["now()", "'now'::text::timestamptz"])
def test_an_open_transaction_does_not_hold_a_row_filters_clock(clinic, clock):
    clinic.steward.execute("SELECT pgveil.set_filter('offers', %s)", [f"ends > {clock}"])
    with clinic.connect() as ana, ana.transaction():
        clinic.steward.execute("TRUNCATE offers; INSERT INTO offers VALUES (1, now()), (2, 'infinity')")
        assert rows(ana, "SELECT id FROM offers") == [(2,)]


@pytest.fixture
def busy(clinic):
    """An analyst in an open transaction, who holds a lock on a table."""
    with clinic.connect(application_name="merger") as ana, ana.transaction():
        ana.execute("SELECT count(*) FROM visits")
        yield ana


SESSIONS = [
    "SELECT pid FROM pg_stat_activity",
    "SELECT pid FROM pg_catalog.pg_stat_get_activity(NULL)",
    "SELECT (pg_stat_get_activity(pid)).pid FROM unnest(%(pids)s::int[]) pid",
    "SELECT pid FROM pg_locks",
    "SELECT pid FROM pg_lock_status()",
    "SELECT pid FROM pg_stat_ssl",
    "SELECT pid FROM pg_stat_gssapi",
    "SELECT pg_stat_get_backend_pid(id) FROM pg_stat_get_backend_idset() id",
    "SELECT pid FROM generate_series(0, 600) id, pg_stat_get_backend_pid(id) pid WHERE pid > 0",
]


@pytest.mark.parametrize("sql", SESSIONS)
def test_the_stage_shows_an_analyst_their_own_sessions_and_no_others(clinic, busy, sql):
    with clinic.connect() as bob, clinic.connect(bob.info.user) as second, second.transaction():
        own = {bob.info.backend_pid, second.info.backend_pid}
        assert {pid for (pid,) in rows(bob, sql, {"pids": [busy.info.backend_pid, *own]})} == own


def test_no_function_of_the_statistics_tells_another_session_from_none(clinic, busy):
    functions = """SELECT proname FROM pg_proc WHERE proargtypes[0] = 'int'::regtype AND pronargs = 1
                   AND proname ~ 'pg_(stat_get|.*blocking|cancel)'"""
    with clinic.connect() as bob:
        ((own,),) = rows(bob, "SELECT * FROM pg_stat_get_backend_idset()")
        names = [name for (name,) in rows(bob, functions)]
        assert len(names) > 20
        for name in names:
            sql = f"SELECT count(DISTINCT ARRAY(SELECT {name}(n)::text)) FROM unnest(%s::int[]) n"
            numbers = [busy.info.backend_pid, *{*range(40)} - {own, bob.info.backend_pid}]
            if name.startswith("pgveil_"):
                assert sqlstate(bob, sql, [numbers]) == "42501"
            else:
                assert rows(bob, sql, [numbers]) == [(1,)], name
        assert rows(bob, "SELECT pg_terminate_backend(%s)", [busy.info.backend_pid]) == [(False,)]
        counters = "SELECT max(numbackends + sessions + xact_commit + active_time) FROM pg_stat_database"
        assert rows(bob, counters) == [(0,)]
    assert rows(busy, "SELECT application_name FROM pg_stat_activity") == [("merger",)]


def test_every_view_of_the_statistics_still_works_and_names_nobody_else(clinic, busy):
    with clinic.connect() as bob:
        for (view,) in rows(bob, "SELECT viewname FROM pg_views WHERE viewname ~ '^pg_(stat|locks)'"):
            shown = str(rows(bob, f"SELECT v::text FROM {view} v"))
            assert "merger" not in shown
            assert not re.search(rf"\b{busy.info.user}\b", shown)


def test_an_analyst_can_end_their_own_session(clinic):
    with clinic.connect() as ana, clinic.connect(ana.info.user) as second:
        assert rows(ana, "SELECT pg_terminate_backend(%s, 10000)", [second.info.backend_pid]) == [(True,)]
        with pytest.raises(psycopg.OperationalError):
            second.execute("SELECT")
