"""Withheld groups never pass for the whole."""

from pathlib import Path

import psycopg
import pytest

from support.answers import assert_same_answer, titled
from support.proxy import deploy

CASES = titled(Path(__file__).with_name("withheld.sql"))

# 6,000 people. Three wards hold nearly all, and two more have three people each. Costs are each one's own.
SCHEMA = """
CREATE TABLE wards (id int PRIMARY KEY, name text);
INSERT INTO wards SELECT n, 'ward ' || n FROM generate_series(1, 6) n;
CREATE TABLE people (id int PRIMARY KEY, born date, smoker bool, town text, height float8);
INSERT INTO people
SELECT n, CASE WHEN n % 11 > 0 THEN date '1950-01-01' + n END, n % 2 = 0,
       (ARRAY['ash', 'elm', 'oak', NULL])[1 + n % 4], 150 + n % 40
FROM generate_series(1, 6000) n;
CREATE TABLE visits (
    id int PRIMARY KEY, person int NOT NULL REFERENCES people, ward int REFERENCES wards, cost numeric(8, 2));
INSERT INTO visits
SELECT n, n, CASE WHEN n <= 6 THEN 4 + n % 2 WHEN n % 6 < 3 THEN 1 WHEN n % 6 < 5 THEN 2 ELSE 3 END, n * 0.37
FROM generate_series(1, 6000) n;
CREATE TABLE doses (person int NOT NULL REFERENCES people, visit int NOT NULL REFERENCES visits);
INSERT INTO doses SELECT person, id FROM visits, generate_series(1, 2) WHERE id % 3 = 0;
SELECT pgveil.expose('wards'), pgveil.protect('people', person => 'id', same_person => '{doses.visit}');
ANALYZE;
"""


@pytest.fixture(scope="module")
def clinic(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


def outcome(clinic, analyst, sql):
    """The cursor, or how the statement was refused."""
    before = clinic.charges(analyst)
    try:
        return analyst.execute(sql)
    except psycopg.Error as error:
        if error.sqlstate not in ("0A000", "42501"):
            raise
        hint = error.diag.message_hint
    assert hint
    return "refused" if clinic.charges(analyst) == before else "unlucky"


@pytest.mark.parametrize(("title", "sql"), CASES)
def test_with_negligible_noise(clinic, title, sql):
    expected = title.split()[0]
    with clinic.connect(epsilon="1e12") as analyst:
        ours = outcome(clinic, analyst, sql)
        if expected == "right":
            assert not isinstance(ours, str)
            assert_same_answer(ours, clinic.steward.execute(sql))
        elif expected == "near":
            assert not isinstance(ours, str)
            rows = [list(map(float, row)) for row in ours]
            truth = [list(map(float, row)) for row in clinic.steward.execute(sql)]
            assert rows
            assert rows == [pytest.approx(row, rel=0.01) for row in truth[: len(rows)]]
        else:
            assert ours == expected


@pytest.mark.parametrize(("title", "sql"), CASES)
def test_at_the_default_epsilon(clinic, title, sql):
    expected = title.split()[1].rstrip(":")
    with clinic.connect(epsilon=0.5) as analyst:
        ours = outcome(clinic, analyst, sql)
        assert (ours if isinstance(ours, str) else "answered") == expected


def test_a_repeat_is_refused_alike_and_the_groups_are_then_free(clinic):
    groups = "SELECT least(id, 3000) AS k, count(*) AS n FROM people GROUP BY 1"
    with clinic.connect(options="") as analyst:
        refusals = []
        for _ in range(2):
            with pytest.raises(psycopg.errors.FeatureNotSupported, match="% of the people") as refusal:
                analyst.execute(f"SELECT sum(n) FROM ({groups}) t")
            refusals.append(str(refusal.value))
        assert refusals[0] == refusals[1]
        assert [key for key, _ in analyst.execute(groups)] == [3000]
        assert clinic.charges(analyst) == 1


def test_explain_says_what_a_total_needs(clinic):
    with clinic.connect(epsilon=0.5) as analyst:
        plan = analyst.execute("EXPLAIN SELECT sum(count(*)) OVER () FROM visits GROUP BY ward").fetchall()
    assert any("totals groups, so it is refused if over 5% of the people" in line for (line,) in plan)


def test_a_withheld_group_is_not_filled_in_as_zero(clinic):
    sql = """SELECT coalesce(n, 0), sum(coalesce(n, 0)) OVER (ORDER BY id)
             FROM wards LEFT JOIN (SELECT ward, pgveil.bounded(count(*), 1) n FROM visits GROUP BY 1) t
             ON ward = id ORDER BY id"""
    with clinic.connect(epsilon=0.5) as analyst:
        counts, running = zip(*analyst.execute(sql), strict=True)
    assert [count is None for count in counts] == [False, False, False, True, True, True]
    assert running[-1] == pytest.approx(sum(counts[:3]), rel=0.02)


def test_nor_is_it_on_a_spine(clinic):
    sql = """SELECT pgveil.bounded(count(v.id), 1), sum(pgveil.bounded(count(v.id), 1)) OVER (ORDER BY w.id),
                    pgveil.bounded(sum(coalesce(ward, 0)), 5)
             FROM wards w LEFT JOIN visits v ON ward = w.id GROUP BY w.id ORDER BY w.id"""
    with clinic.connect(epsilon=2) as analyst:
        counts, running, totals = zip(*analyst.execute(sql), strict=True)
    assert [count is None for count in counts] == [False, False, False, True, True, True]
    assert [total is None for total in totals] == [False, False, False, True, True, True]
    assert running[-1] == pytest.approx(sum(counts[:3]), rel=0.02)
