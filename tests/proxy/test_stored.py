"""A repeated question gets the same answer, and is paid for once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from support.clock import set_clock
from support.proxy import Proxy, deploy, eventually, sqlstate

TABLES = """
CREATE TYPE shift AS ENUM ('day', 'night');
CREATE TABLE teams AS SELECT n AS id, 'team ' || n AS name FROM generate_series(0, 3) n;
CREATE TABLE staff AS
SELECT id, id % 4 AS team, id % 3 AS grade, 1000 + id AS pay, (enum_range(NULL::shift))[1 + id % 2] AS shift
FROM generate_series(1, 4000) id;
ALTER TABLE staff ADD PRIMARY KEY (id);
ALTER TABLE teams ADD PRIMARY KEY (id);
CREATE TABLE trips AS
SELECT 1 + n % 4000 AS who, n % 97 AS km, timestamptz '2030-01-01 00:00+00' + n * interval '1 hour' AS at
FROM generate_series(1, 12000) n;
ALTER TABLE trips ADD FOREIGN KEY (who) REFERENCES staff;
SELECT pgveil.expose('teams'), pgveil.protect('staff', person => 'id');
"""
NOON = datetime(2030, 6, 5, 12, tzinfo=UTC)
FIXED_COST = "-c pgveil.epsilon=0.5"
TOTAL = "SELECT sum(pay), avg(pay) FROM staff"  # Two fresh answers never agree.


@pytest.fixture(scope="module")
def firm(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            yield deployed


@pytest.fixture(autouse=True)
def _afresh(firm):
    firm.steward.execute("SELECT pgveil.forget_answers('-100 years')")
    set_clock(firm.steward, NOON)


def connect(firm, analyst=None, options=""):
    """With the default settings."""
    return firm.connect(analyst, options=f"-c TimeZone=UTC {options}")


def rows(connection, sql, parameters=None):
    return connection.execute(sql, parameters).fetchall()


def database_spend(firm):
    return firm.steward.execute("SELECT rho_spent, delta_spent FROM pgveil.settings").fetchone()


def stored(firm):
    return firm.steward.execute("SELECT count(*) FROM pgveil._answers").fetchone()[0]


def test_a_repeat_is_free_on_any_proxy_and_does_not_read_the_source(server, firm):
    with connect(firm) as ana, Proxy(firm.dsn) as other, server.connect(firm.database) as locker:
        first = rows(ana, TOTAL)
        with firm.connect(ana.info.user, port=other.port, options="-c TimeZone=UTC") as again:
            with locker.transaction():
                locker.execute("LOCK staff")
                again.execute("SET statement_timeout = '20s'")
                assert rows(again, TOTAL) == first
            assert "stored at 2030-06-05 12:00:00 UTC, and is free" in again.notices[-1]
            assert again.notices[-1].splitlines()[1:] == ana.notices[-1].splitlines()[1:]
        assert firm.charges(ana) == 1


BASE = """SELECT shift, grade, count(*), sum(pay) FROM staff JOIN trips ON who = id
          WHERE pay > 1100 AND km IN (1, 2, 3, 4, 5, 6, 7, 8, 9) IS NOT NULL AND (grade < 5 OR km = 3)
          GROUP BY 1, 2 ORDER BY 1, 2"""
SAME = {
    "case and aliases": """select S.SHIFT a, grade b, COUNT(*) n, sum(s.pay) from public.staff s
        inner join trips t on (t.who = s.id) -- a comment
        where pay > 1100 and km in (1, 2, 3, 4, 5, 6, 7, 8, 9) is not null and (grade < 5 or km = 3)
        group by a, b order by a, b""",
    "order of everything": """SELECT shift, grade, n, total FROM (
        SELECT sum(pay) AS total, grade, count(*) AS n, shift FROM trips, staff
        WHERE (3 = km OR 5 > grade) AND km IN (9, 8, 7, 6, 5, 4, 3, 2, 1) IS NOT NULL
          AND id = who AND 1100 < pay
        GROUP BY grade, shift) q ORDER BY 1, 2""",
    "outer query": BASE.replace("ORDER BY", "HAVING sum(pay) / count(*) > 0 ORDER BY") + " LIMIT 50",
    "parameter": BASE.replace("1100", "%(pay)s"),
}


@pytest.mark.parametrize("spelling", SAME)
def test_spelling_does_not_make_a_new_question(firm, spelling):
    with connect(firm) as ana:
        first = rows(ana, BASE)
        assert len(first) == 6
        assert rows(ana, SAME[spelling], {"pay": 1100}) == first
        assert firm.charges(ana) == 1


def test_each_different_question_is_paid_for(firm):
    after = "SELECT count(*) FROM staff WHERE pay > (SELECT avg(pay) {} FROM staff)"
    self_join = "SELECT count(*) FROM trips a JOIN trips b ON a.who = b.who WHERE a.km < {}"
    questions = [
        *(f"SELECT count(*) FROM staff WHERE {test}" for test in ("pay > 2000", "pay >= 2000", "2000 > pay")),
        *(f"SELECT count(*) FROM staff WHERE team = 1 {word} grade = 1" for word in ("AND", "OR")),
        *(
            f"SELECT count(*) FROM staff WHERE team {test}"
            for test in ("IN (1, 2)", "NOT IN (1, 2)", "IN (1, 3)")
        ),
        *(
            f"SELECT sum({value}) FROM staff"
            for value in ("pay - team", "team - pay", "pay / 2", "pay / 2.0")
        ),
        *(
            f"SELECT count(*) FROM staff LEFT JOIN trips ON who = id {word} km = 1"
            for word in ("AND", "WHERE")
        ),
        *(f"SELECT count(*) FROM trips WHERE at > now() - interval '{n} days'" for n in (1, 2)),
        *(f"SELECT count(*) FROM staff JOIN (VALUES ({n})) v (n) ON n < team" for n in (1, 2)),
        *(after.format(factor) for factor in ("", "* 1.1")),
        *(self_join.format(other) for other in ("b.km", "a.km")),
        "SELECT count(DISTINCT who) FROM trips",
        "SELECT count(who) FROM trips",
    ]
    with connect(firm) as ana:
        for asked, sql in enumerate(questions, 1):
            ana.execute(sql)
            assert firm.charges(ana) == asked, sql
        for sql in questions:
            ana.execute(sql)
            assert firm.charges(ana) == len(questions), sql


def test_a_parameter_beside_the_clock_or_an_earlier_answer_is_part_of_the_question(firm):
    questions = (
        "SELECT count(*) FROM trips WHERE at > now() - %s * interval '1 day'",
        "SELECT count(*) FROM staff WHERE pay > (SELECT avg(pay) + %s FROM staff)",
    )
    with connect(firm) as ana:
        for sql in questions:
            for number in (1, 2, 1, 2):
                ana.execute(sql, [number])
        assert firm.charges(ana) == 4


def test_a_literal_beside_the_clock_is_read_in_the_sessions_style(firm):
    with connect(firm) as ana:
        for order in ("MDY", "DMY"):
            ana.execute(f"SET DateStyle = 'ISO, {order}'")
            ana.execute("SELECT count(*) FROM trips WHERE at < greatest(localtimestamp, '01/02/2030')")
        assert firm.charges(ana) == 2


def test_nobody_pays_for_an_answer_that_turns_out_not_to_fit(firm):
    with connect(firm) as ana, connect(firm) as bob:
        for analyst in (ana, bob):
            analyst.execute("SELECT count(*) FROM staff WHERE pay > (SELECT avg(pay) + random() FROM staff)")
        assert firm.charges(bob) == 1


def test_an_answer_is_not_reused_when_a_step_between_releases_gives_other_rows(firm):
    sql = "SELECT count(*) FROM staff WHERE pay > (SELECT avg(pay) * current_setting('my.n')::int FROM staff)"
    with connect(firm) as ana:
        ana.execute("SET pgveil.rough_figures = show")
        ana.execute("SET my.n = 0")
        assert rows(ana, sql)[0][0] > 3000
        ana.execute("SET my.n = 9")
        assert rows(ana, sql)[0][0] < 1000


@pytest.mark.parametrize("setting", ["pgveil.epsilon = 0.6", "pgveil.reuse = off", "TimeZone = 'Asia/Tokyo'"])
def test_some_settings_make_a_new_answer(firm, setting):
    with connect(firm) as ana:
        first = rows(ana, TOTAL)
        ana.execute(f"SET {setting}")
        second = rows(ana, TOTAL)
        ana.execute("SET pgveil.reuse = on")
        assert first != second == rows(ana, TOTAL)
        assert firm.charges(ana) == 2


@pytest.mark.parametrize(
    ("change", "undo", "is_new"),
    [
        ("UPDATE staff SET pay = pay + 1", "UPDATE staff SET pay = pay - 1", False),
        ("SELECT pgveil.hide('trips', 'km')", "SELECT pgveil.show('trips', 'km')", False),
        (
            "SELECT pgveil.configure('min_group_size', 6)",
            "SELECT pgveil.configure('min_group_size', 5)",
            True,
        ),
        ("SELECT pgveil.set_filter('staff', 'team > 0')", "SELECT pgveil.set_filter('staff', NULL)", True),
        (
            "SELECT pgveil.set_range('staff', 'pay', 0, 9)",
            "SELECT pgveil.set_range('staff', 'pay', NULL, NULL)",
            True,
        ),
        ("ALTER TYPE shift RENAME VALUE 'day' TO 'am'", "ALTER TYPE shift RENAME VALUE 'am' TO 'day'", True),
    ],
)
def test_only_the_policy_that_an_answer_depends_on_outdates_it(firm, change, undo, is_new):
    analyst = firm.create_analyst()
    for step in ("SELECT", change):
        firm.steward.execute(step)
        with connect(firm, analyst) as ana:  # Logging in brings the proxy up to date.
            ana.execute("SELECT shift, sum(pay) FROM staff GROUP BY 1")
            charges = firm.charges(ana)
    firm.steward.execute(undo)
    assert charges == 1 + is_new


def test_a_second_analyst_pays_for_it_but_the_database_does_not(firm):
    sql = "SELECT team, sum(pay) FROM staff GROUP BY 1 ORDER BY 1"
    names = None, None, firm.create_analyst(budget=0.1)
    ana, bob, poor = (connect(firm, name, FIXED_COST) for name in names)
    with ana, bob, poor:
        first, spent = rows(ana, sql), database_spend(firm)
        assert rows(bob, sql) == first == rows(bob, sql)
        assert "cost you epsilon 0.5" in bob.notices[0]
        assert sqlstate(poor, sql) == "53400"
        assert (firm.charges(bob), database_spend(firm)) == (1, spent)
    assert firm.steward.execute("SELECT ok FROM pgveil.verify_ledger()").fetchone() == (True,)


def test_ten_at_once_on_two_proxies_pay_once(firm):
    analyst, barrier = firm.create_analyst(), threading.Barrier(10)

    def ask(port):
        with firm.connect(analyst, port=port, options="") as connection:
            barrier.wait()
            return tuple(rows(connection, BASE))

    with Proxy(firm.dsn) as other, ThreadPoolExecutor(10) as pool, connect(firm, analyst) as ana:
        assert len(set(pool.map(ask, [firm.proxy.port, other.port] * 5))) == 1
        assert firm.charges(ana) == 1


def test_a_cancelled_question_does_not_block_its_repeat(server, firm):
    with connect(firm) as ana, server.connect(firm.database) as locker:
        with locker.transaction():
            locker.execute("LOCK staff")
            ana.execute("SET statement_timeout = 300")
            assert sqlstate(ana, TOTAL) == "57014"
        ana.execute("RESET statement_timeout")
        assert rows(ana, TOTAL) == rows(ana, TOTAL)
    eventually(
        lambda: (
            not rows(
                firm.steward,
                "SELECT FROM pg_locks JOIN pg_database d ON database = d.oid "
                "WHERE locktype = 'advisory' AND datname = current_database()",
            )
        )
    )


def test_a_new_period_brings_a_fresh_answer_and_without_budget_the_newest_paid_one(firm):
    with connect(firm, firm.create_analyst(budget=0.75), FIXED_COST) as ana, connect(firm) as bob:
        first = rows(ana, TOTAL)
        set_clock(firm.steward, NOON + timedelta(hours=11))
        assert rows(ana, TOTAL) == first
        set_clock(firm.steward, NOON + timedelta(hours=13))
        second = rows(ana, TOTAL)
        assert (second != first, stored(firm)) == (True, 1)
        set_clock(firm.steward, NOON + timedelta(days=9))
        assert rows(bob, TOTAL) != second == rows(ana, TOTAL)
        assert "too small for a fresh answer. This answer was stored at 2030-06-06 01:00" in ana.notices[-1]
        ana.execute("SET pgveil.reuse = off")
        assert sqlstate(ana, TOTAL) == "53400"


def test_a_suspended_or_expired_analyst_gets_no_stored_answer(firm):
    with connect(firm) as ana:
        first, configure = rows(ana, TOTAL), f"SELECT pgveil.configure_analyst('{ana.info.user}', %s, %s)"
        firm.steward.execute(configure, ["suspended", True])
        assert sqlstate(ana, TOTAL) == "42501"
        firm.steward.execute(configure, ["suspended", False])
        assert rows(ana, TOTAL) == first
        firm.steward.execute(configure, ["expires", "2030-06-01"])
        assert sqlstate(ana, TOTAL) == "53400"
        assert rows(ana, "SELECT queries_left FROM pgveil.my_budget") == [(0,)]
