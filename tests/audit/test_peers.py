"""Faults that other systems have shipped. docs/audit.md names the test of each, here or elsewhere."""

import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from pgveil.accountant.mechanisms.noise import Gaussian, choose
from support.answers import assert_same_answer
from support.proxy import deploy, sqlstate

ROOT = Path(__file__).parents[2]
SCHEMA = """
CREATE TABLE staff AS SELECT id, id % 3 AS team, 100 AS pay FROM generate_series(1, 300) id;
ALTER TABLE staff ADD PRIMARY KEY (id);
CREATE TABLE trips AS SELECT id AS who, n % 4 AS km FROM staff, generate_series(1, 2 + (team + 1) % 3 * 3) n;
ALTER TABLE trips ADD FOREIGN KEY (who) REFERENCES staff;
SELECT pgveil.protect('staff', person => 'id');
"""


@pytest.fixture(scope="module")
def firm(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


def answers(firm, sql, samples, epsilon=1):
    with firm.connect(epsilon=epsilon) as analyst:
        return np.array([analyst.execute(sql).fetchone() for _ in range(samples)], dtype=float)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT km / 4, pgveil.bounded(count(*), 1) FROM trips GROUP BY 1",
        "SELECT km / 4, pgveil.bounded(count(*), 1) FROM (SELECT DISTINCT * FROM trips) t GROUP BY 1",
        "SELECT km, pgveil.bounded(count(*), 1) FROM trips GROUP BY ROLLUP (km) HAVING km IS NULL",
    ],
)
def test_groups_are_merged_before_clipping(firm, sql):
    with firm.connect() as analyst:
        assert [count for _, count in analyst.execute(sql)] == [300]


def test_count_and_count_distinct_do_not_share_noise_even_where_they_are_equal(firm):
    counts = answers(firm, "SELECT count(team * 1000 + id), count(DISTINCT team * 1000 + id) FROM staff", 20)
    assert len(set(counts[:, 0] - counts[:, 1])) > 2


@pytest.mark.parametrize(
    ("sql", "clause"),
    [
        ("SELECT count(km), count(DISTINCT km) FROM trips", "DISTINCT "),
        ("SELECT DISTINCT count(*) FROM staff GROUP BY team", "DISTINCT "),
        ("SELECT count(*), count(*) FILTER (WHERE km = 1) FROM trips", "FILTER (WHERE km = 1)"),
        ("SELECT km, count(*) FROM trips GROUP BY 1 ORDER BY 2 DESC, 1", "2 DESC, "),
        ("SELECT count(*) FROM staff JOIN trips ON who = id", "JOIN trips ON who = id"),
        ("SELECT count(*) FROM staff, trips WHERE who = id", ", trips WHERE who = id"),
    ],
)
def test_no_clause_is_ignored(firm, sql, clause):
    steward = firm.steward
    assert steward.execute(sql).fetchall() != steward.execute(sql.replace(clause, "")).fetchall()
    with firm.connect() as analyst:
        assert_same_answer(analyst.execute(sql), steward.execute(sql))


def test_a_count_can_pass_the_size_of_its_table(firm):
    assert answers(firm, "SELECT count(*) FROM staff", 40).max() > 300


def test_a_mean_is_divided_by_a_noisy_count(firm):
    sql = "SELECT pgveil.bounded(sum(pay), 100), pgveil.bounded(avg(pay), 100) FROM staff"
    totals, means = answers(firm, sql, 20).T
    assert np.ptp(totals / means) > 3


def test_the_exponential_mechanism_keeps_its_odds_at_huge_scores():
    """A lead of 4 at a scale of 4 wins e times as often as it loses, though exp(-1e9 / 4) is 0."""
    winners = choose(Fraction(1, 128), [[0, 10**9, 10**9 + 4]] * 1000, sensitivity=1)
    assert 0 not in winners
    assert stats.binomtest(winners.count(2), 1000, stats.logistic.cdf(1)).pvalue > 1e-9


def true_delta(epsilon, sigma):
    """Of the Gaussian mechanism at sensitivity 1: its two densities' hockey-stick divergence."""
    near, far = (stats.norm.logcdf(side / (2 * sigma) - epsilon * sigma) for side in (1, -1))
    return math.exp(near) - math.exp(epsilon + far)


@pytest.mark.parametrize("epsilon", [20, 100, 1000])
def test_noise_holds_delta_at_an_epsilon_where_the_classical_formula_does_not(firm, epsilon):
    with firm.connect(epsilon=epsilon) as analyst:
        analyst.execute("SELECT count(*) FROM staff")
        charged = "SELECT rho, s.delta::float8 FROM pgveil.ledger, pgveil.settings s WHERE analyst = %s"
        ((rho, delta),) = firm.steward.execute(charged, [analyst.info.user])
    classical = math.sqrt(2 * math.log(1.25 / delta)) / epsilon
    assert (
        true_delta(epsilon, Gaussian(Fraction(rho)).sigma)
        <= delta / 2
        < delta
        < true_delta(epsilon, classical)
    )


@pytest.mark.parametrize(
    ("sql", "refusal"),
    [
        ("DECLARE c CURSOR WITH HOLD FOR SELECT * FROM staff", "42501"),
        ("COPY staff TO STDOUT", "42501"),
        ("COPY (SELECT pay FROM staff) TO STDOUT", "42501"),
        ("EXPLAIN SELECT * FROM staff", "42501"),
        ("EXPLAIN ANALYZE SELECT count(*) FROM staff WHERE id = 7", "0A000"),
        ("WITH gone AS (DELETE FROM trips RETURNING km) SELECT count(*) FROM gone", "42501"),
        ("WITH same AS (UPDATE staff SET pay = pay RETURNING *) TABLE same", "42501"),
    ],
)
def test_no_wrapper_reaches_private_rows(firm, sql, refusal):
    with firm.connect() as analyst:
        assert sqlstate(analyst, sql) == refusal


def test_cursors_and_copy_are_charged_and_noisy(firm):
    count, fetched, copied = "SELECT count(*) FROM staff", set(), set()
    with firm.connect(epsilon="0.1") as analyst:
        for _ in range(8):
            with analyst.cursor("c", withhold=True) as cursor:
                fetched.add(cursor.execute(count).fetchone())
            with analyst.cursor().copy(f"COPY ({count}) TO STDOUT") as copy:
                copied.update(copy.rows())
        assert firm.charges(analyst) == 16
    assert min(len(fetched), len(copied)) > 1


@pytest.mark.parametrize(("grouping", "rows"), [("", 1), ("GROUP BY km", 0), ("GROUP BY ROLLUP (km)", 1)])
def test_an_empty_input_gives_the_shape_that_one_person_gives(firm, grouping, rows):
    figures = "count(*), count(DISTINCT km), sum(km), avg(km), max(km), stddev(km), bool_or(km = 1)"
    with firm.connect(epsilon=1) as analyst:
        nobody, one = (
            analyst.execute(f"SELECT {figures} FROM trips WHERE who = {who} {grouping}") for who in (0, 7)
        )
        assert list(map(tuple, nobody.description)) == list(map(tuple, one.description))
        assert (nobody.rowcount, one.rowcount, len(analyst.notices), firm.charges(analyst)) == (
            rows,
            rows,
            2,
            2,
        )


def test_every_test_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs/audit.md").read_text(encoding="utf-8"))
    assert named
    for path, name in named:
        assert f"def {name}(" in (ROOT / "tests" / path).read_text(encoding="utf-8")
