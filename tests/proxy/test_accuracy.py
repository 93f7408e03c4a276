"""Margins, the choice of mechanism and EXPLAIN, as an analyst meets them."""

import re
from datetime import timedelta
from math import sqrt

import numpy as np
import psycopg
import pytest
from scipy import stats

MEDIAN = "percentile_disc(0.5) WITHIN GROUP (ORDER BY {})"


def explained(analyst, sql):
    return "\n".join(line for (line,) in analyst.execute(f"EXPLAIN {sql}"))


def test_a_margin_has_the_type_of_its_aggregate_and_vanishes_with_the_noise(analyst):
    aggregates = [
        *("count(*)", "count(DISTINCT word)", "sum(whole)", "sum(single)", "avg(share)", "var_pop(double)"),
        *("stddev(whole)", "pgveil.bounded(sum(small), 500)", MEDIAN.format("whole")),
    ]
    cursor = analyst.execute(
        f"SELECT {', '.join(f'{each}, pgveil.margin({each})' for each in aggregates)} FROM events"
    )
    row, types = cursor.fetchone(), [column.type_code for column in cursor.description]
    assert types[1::2] == types[::2]
    assert all(
        0 <= margin <= abs(aggregate) / 1000 for aggregate, margin in zip(row[::2], row[1::2], strict=True)
    )


def test_the_margin_of_a_moment_in_time_is_a_length_of_time(shop, analyst):
    margins = ", ".join(
        f"pgveil.margin({MEDIAN.format(each)})" for each in ("day", "moment", "instant", "span")
    )
    assert analyst.execute(f"SELECT {margins} FROM events").fetchone() == (0, *[timedelta()] * 3)
    with shop.connect(epsilon=100) as noisy:
        days, *hours, _ = noisy.execute(f"SELECT {margins} FROM events").fetchone()
    assert isinstance(days, int)
    assert min(hours) >= timedelta(minutes=30)  # They are sought to the nearest hour.


def test_each_margin_goes_with_its_own_aggregate_in_any_clause(shop):
    sql = """SELECT pgveil.margin(sum(income)), count(*), sum(income), pgveil.margin(count(*)),
                    pgveil.margin(percentile_cont(ARRAY[0.4, 0.6]) WITHIN GROUP (ORDER BY age))
             FROM census GROUP BY ROLLUP (sex) HAVING pgveil.margin(count(*)) < count(*)
             ORDER BY pgveil.margin(sum(income))"""
    with shop.connect(epsilon=20) as analyst:
        rows = analyst.execute(sql).fetchall()
    assert len(rows) == 3
    assert [row[0] for row in rows] == sorted(row[0] for row in rows)
    assert all(
        of_count < 10 < count < of_sum < total and len(ages) == 2
        for of_sum, count, total, of_count, ages in rows
    )


def test_margins_are_free_even_of_a_stored_answer(shop):
    with shop.connect(epsilon="1.0101") as analyst:
        analyst.execute("SET pgveil.reuse = on")
        aggregates = analyst.execute("SELECT count(*), sum(age) FROM census").fetchone()
        sql = "SELECT pgveil.margin(sum(age)), count(*), sum(age), pgveil.margin(count(*)) FROM census"
        of_sum, *again, of_count = analyst.execute(sql).fetchone()
        assert (tuple(again), shop.charges(analyst)) == (aggregates, 1)
    assert of_count == round(1.96 / sqrt(0.0234))
    assert of_sum > 50 * of_count


def test_an_aggregate_that_says_nothing_of_the_truth_has_no_margin(shop):
    sql = "SELECT pgveil.margin(percentile_disc(1) WITHIN GROUP (ORDER BY age)) FROM census"
    with shop.connect(epsilon=1) as analyst:
        assert analyst.execute(sql).fetchall() == [(None,)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT pgveil.margin(max(age)) FROM census",
        "SELECT pgveil.margin(corr(age, income)) FROM census",
        "SELECT pgveil.margin(mode() WITHIN GROUP (ORDER BY age)) FROM census",
        "SELECT pgveil.margin(pgveil.bounded(min(age), 1)) FROM census",
        "SELECT pgveil.margin(sum(age) / count(*)) FROM census",
        "SELECT pgveil.margin(pgveil.margin(sum(age))) FROM census",
        "SELECT pgveil.margin(sum(sex) OVER ()) FROM census GROUP BY sex",
        "SELECT pgveil.margin(sex) FROM census GROUP BY sex",
        "SELECT n % 2, pgveil.margin(sum(n)) FROM (SELECT count(*) n FROM census GROUP BY sex) t GROUP BY 1",
        "SELECT avg(m) FROM (SELECT pgveil.margin(sum(whole)) m FROM events GROUP BY pid) t",
        "SELECT pgveil.margin(count(*)) FROM nation",
        "SELECT pgveil.margin(current_date)",
    ],
)
def test_other_margins_are_refused_with_a_hint_and_for_free(shop, analyst, sql):
    before = shop.charges(analyst)
    with pytest.raises(psycopg.errors.FeatureNotSupported) as refusal:
        analyst.execute(sql)
    assert refusal.value.diag.message_hint
    assert shop.charges(analyst) == before


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT flag, count(*), count(DISTINCT pid), sum(whole), round(avg(share), 1) FROM events GROUP BY 1",
        "SELECT flag, count(DISTINCT word), bool_or(whole > 5), stddev(small)::int FROM events GROUP BY 1",
        "SELECT sex, count(*), sum(age), sum(age) FILTER (WHERE sex = 1) FROM census GROUP BY 1",
    ],
)
def test_with_negligible_laplace_noise_the_answer_is_postgresqls(shop, sql):
    with shop.connect(epsilon="1e12") as analyst:
        analyst.execute("SET pgveil.mechanism = Laplace")
        assert set(analyst.execute(sql)) == set(shop.steward.execute(sql))


def test_laplace_noise_has_the_epsilon_that_explain_shows_for_the_same_charge(deployment):
    deployment.steward.execute("INSERT INTO staff SELECT n, '', 1 FROM generate_series(1001, 50000) n")
    sql = "SELECT pgveil.bounded(sum(0.001 + pay - pay), 1000) - 0.1 FROM staff GROUP BY id % 500"
    with deployment.serving(), deployment.connect(epsilon=8) as analyst:
        analyst.execute("SET pgveil.rough_figures = show")
        gaussian = np.array([row for _ in range(24) for row in analyst.execute(sql)], dtype=float).ravel()
        analyst.execute("SET pgveil.mechanism = laplace")
        errors = np.array([row for _ in range(24) for row in analyst.execute(sql)], dtype=float).ravel()
        epsilon = float(re.search(r"laplace noise at epsilon ([\d.]+)", explained(analyst, sql))[1])
        ((rho,),) = deployment.steward.execute("SELECT DISTINCT rho::float8 FROM pgveil.ledger")

    def fits(samples, scale):
        return stats.kstest(samples, stats.laplace(0, scale).cdf).pvalue > 1e-9

    assert epsilon == pytest.approx(sqrt(2 * 0.6 * 0.975 * rho), rel=0.005)
    assert len(gaussian) == len(errors) == 24 * 500
    assert fits(errors, 1000 / epsilon)
    assert not fits(errors, 700 / epsilon)
    assert not fits(errors, 1400 / epsilon)
    assert not fits(gaussian, 1000 / epsilon)


def test_explain_shows_the_split_the_mechanisms_and_the_threshold_that_the_answer_then_has(shop):
    sql = f"""SELECT flag, avg(share), {MEDIAN.format("whole")}, mode() WITHIN GROUP (ORDER BY mood)
              FROM events GROUP BY 1"""
    with shop.connect(epsilon=1) as analyst:
        analyst.execute("SET pgveil.mechanism = laplace")
        plan = explained(analyst, sql)
        assert shop.charges(analyst) == 0
        analyst.execute(sql)
    assert re.match(r"Cost: epsilon 1 \(rho 0.02294, delta [\d.e-]+\)", plan)
    assert re.search(r"sum\(share\) and count\(share\): laplace noise at epsilon [\d.]+ to [\d.]+ each", plan)
    for expected in (
        "gaussian threshold",
        "gaussian histogram",
        "gaussian search",
        "exponential choice",
        "HAVING",
    ):
        assert expected in plan
    fewest, needed = (
        int(re.search(r"needs about (\d+) people", each)[1]) for each in (plan, analyst.notices[0])
    )
    assert fewest <= needed <= 2 * fewest  # People are in up to three groups.
    shares = re.findall(r"([\d.]+)(?: to ([\d.]+))?% of the cost for (the bound)?", plan)
    assert sum(float(least if bound else most or least) for least, most, bound in shares) == pytest.approx(
        100, abs=0.5
    )
