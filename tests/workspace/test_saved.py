"""A step over a saved answer is judged as it would be in the statement that made the answer."""

import psycopg
import pytest

from support.proxy import sqlstate

REGIONS = "SELECT region AS key, count(*) AS n FROM patients GROUP BY 1"
TOWNS = "SELECT count(*) AS n, town AS key FROM patients GROUP BY 2"
ANSWERS = [
    REGIONS,
    TOWNS,
    f"{REGIONS} ORDER BY 2 DESC LIMIT 2",
    f"{REGIONS} ORDER BY 2 LIMIT 2",
    f"SELECT name AS key, n FROM regions LEFT JOIN ({TOWNS}) t ON key = name",
    "SELECT 'north' AS key, count(*) AS n FROM patients",
    "SELECT region AS key, round(avg(born - date '1950-01-01')) AS n FROM patients GROUP BY 1",
]
STEPS = [
    "SELECT key, n FROM {} ORDER BY 1",
    "SELECT sum(n) FROM {}",
    "SELECT count(*), avg(n) FROM {} WHERE n > 0",
    "SELECT name FROM regions WHERE name NOT IN (SELECT key FROM {}) ORDER BY 1",
    "SELECT name, coalesce(n, 0) FROM regions LEFT JOIN {} ON key = name ORDER BY 1",
    "SELECT region, count(*) FROM patients JOIN {} ON key = region GROUP BY 1 ORDER BY 1",
    "SELECT count(*) FROM patients JOIN {} ON key = region WHERE id < n",
    "SELECT count(*) FROM patients WHERE id IN (SELECT n FROM {})",
]


def outcome(connection, sql):
    try:
        return connection.execute(sql).fetchall()
    except psycopg.errors.FeatureNotSupported:
        return "refused"


@pytest.mark.parametrize("answer", ANSWERS)
def test_without_noise_a_step_gives_the_same_as_in_one_statement(ana, answer):
    ana.execute(f"CREATE TEMP TABLE first AS {answer}; CREATE TABLE saved AS TABLE first")
    for step in STEPS:
        assert outcome(ana, step.format("saved")) == outcome(ana, step.format(f"({answer}) a")), step


def test_with_noise_withheld_groups_refuse_steps_for_free(clinic, noisy):
    noisy.execute(f"CREATE TABLE towns AS {TOWNS}; CREATE TABLE by_region AS {REGIONS}")
    noisy.execute("CREATE VIEW big AS SELECT * FROM towns")
    assert noisy.execute("SELECT key FROM towns ORDER BY 1").fetchall() == [(f"city {n}",) for n in range(3)]
    with pytest.raises(psycopg.errors.FeatureNotSupported, match=r'"towns", and about 1\d% of the people'):
        noisy.execute("SELECT sum(n) FROM big")
    assert sqlstate(noisy, "SELECT avg(n) FROM by_region") == "0A000"
    assert (
        sqlstate(noisy, "SELECT count(*) FROM patients WHERE town NOT IN (SELECT key FROM towns)") == "0A000"
    )
    assert noisy.execute("SELECT sum(n) FROM by_region").fetchone()[0] == pytest.approx(6000, rel=0.05)
    filled = "SELECT coalesce(n, 0) FROM (VALUES ('hamlet 1')) v (key) LEFT JOIN towns USING (key)"
    assert noisy.execute(filled).fetchall() == [(None,)]
    assert clinic.charges(noisy) == 2


def test_a_gap_that_is_saved_cannot_be_filled_later(noisy):
    noisy.execute(f"""CREATE TEMP TABLE t AS
        SELECT key, n FROM (VALUES ('hamlet 1'), ('city 1')) v (key) LEFT JOIN ({TOWNS}) t USING (key)""")
    rows = noisy.execute("SELECT coalesce(n, 0) FROM t ORDER BY key").fetchall()
    assert rows == [(pytest.approx(1733, abs=200),), (None,)]
    assert sqlstate(noisy, "SELECT key FROM t WHERE n IS NULL") == "0A000"


def test_an_answer_that_was_narrowed_to_shown_groups_cannot_be_totalled(noisy):
    shown = f"SELECT town, count(*) AS n FROM patients WHERE town IN (SELECT key FROM ({TOWNS}) t) GROUP BY 1"
    noisy.execute(f"CREATE TEMP TABLE t AS {shown}")
    assert len(noisy.execute("TABLE t").fetchall()) == 3
    assert sqlstate(noisy, "SELECT sum(n) FROM t") == "0A000"


def test_a_list_of_groups_can_be_shown_but_not_saved(noisy):
    listed = f"SELECT array_agg(key) FROM ({TOWNS}) t"
    assert (sqlstate(noisy, f"CREATE TEMP TABLE t AS {listed}"), sqlstate(noisy, listed)) == ("0A000", None)


@pytest.mark.parametrize("saved_with", ["hide", "show"])
def test_rough_figures_stay_rough(noisy, saved_with):
    noisy.execute(f"SET pgveil.rough_figures = {saved_with}")
    noisy.execute("""CREATE TABLE t AS
        SELECT 'all' AS who, pgveil.bounded(sum(cost), 120) AS total FROM visits
        UNION ALL SELECT 'nobody', pgveil.bounded(sum(cost), 120) FROM visits WHERE cost < 0""")
    noisy.execute("CREATE TEMP TABLE doubled AS SELECT who, 2 * total AS total FROM t")
    noisy.execute("SET pgveil.rough_figures = hide")
    for table in ("t", "doubled"):
        shown = dict(noisy.execute(f"SELECT who, coalesce(total, 0) FROM {table}").fetchall())
        assert shown["nobody"] is None
        assert shown["all"] > 300_000
    (total,) = noisy.execute("SELECT sum(total) FROM t").fetchone()
    noisy.execute("SET pgveil.rough_figures = show")
    raw = dict(noisy.execute("TABLE t").fetchall())
    assert total == raw["all"] + raw["nobody"]


def test_a_saved_answer_has_the_answers_columns_and_order(ana):
    sql = """SELECT plan, born > %s AS young, ARRAY[count(*)] AS counts, count(*)::numeric(9, 1) AS n,
                    interval '-1 day 2 hours' AS span, date '2020-03-04' AS day
             FROM patients GROUP BY 1, 2 ORDER BY 1 DESC, 2"""
    ana.execute("SET DateStyle = 'ISO, DMY'")
    asked = ana.execute(sql, ["1960-01-01"])
    assert ana.execute(f"CREATE TEMP TABLE t AS {sql}", ["1960-01-01"]).statusmessage == "SELECT 4"
    saved = ana.execute("TABLE t")
    assert list(map(tuple, saved.description)) == list(map(tuple, asked.description))
    assert saved.fetchall() == asked.fetchall()
    with ana.cursor().copy("COPY t (plan) TO STDOUT") as copy:
        assert [row[0] for row in copy.rows()] == ["full", "full", "basic", "basic"]


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t VALUES ('west', 1)",
        "UPDATE t SET n = 0",
        "DELETE FROM t",
        "TRUNCATE t",
        "INSERT INTO plain TABLE t",
        "UPDATE plain SET n = (SELECT max(n) FROM t)",
        "SELECT query_to_xml('TABLE t', true, true, '')",
    ],
)
def test_nothing_gets_round_what_it_remembers(ana, sql):
    ana.execute(f"CREATE TEMP TABLE t AS {REGIONS}; CREATE TEMP TABLE plain (LIKE t)")
    assert sqlstate(ana, sql) == "0A000"
    assert len(ana.execute("TABLE t").fetchall()) == 3
