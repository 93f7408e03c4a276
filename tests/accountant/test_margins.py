"""Margins are post-processing, so these tests release the real SQL's totals many times, with seeded noise."""

import numpy as np
import pytest
from scipy import stats

from pgveil.accountant.estimates.margins import Estimate, margin
from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.model.release import Mechanism
from support.accuracy import compare, load_people, seed_the_noise
from support.engine import many_answers
from support.proxy import deploy

PEOPLE, DATA_SETS = 10_000, 8


@pytest.fixture(scope="module")
def steward(server):
    """Tables one0, one1 and so on have a row for each person, and many0 and so on have several."""
    random = np.random.default_rng(2027)
    with deploy(server) as deployed:
        for number in range(DATA_SETS):
            load_people(deployed.steward, f"one{number}", random, PEOPLE)
            load_people(deployed.steward, f"many{number}", random, PEOPLE, rows_each=2)
        yield deployed.steward


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    seed_the_noise(monkeypatch, 1)


def measure(steward, sql, runs, plain=None, **options):
    found = [
        compare(steward, (plain or sql).format(n), many_answers(steward, sql.format(n), runs, **options))
        for n in range(DATA_SETS)
    ]
    _, errors, margins = map(np.concatenate, zip(*found, strict=True))
    return np.abs(errors), margins


def assert_covers(errors, margins):
    covered = (errors <= margins).mean(axis=0)
    assert ((covered >= 0.9) & (covered <= 0.99)).all(), covered
    assert ((errors <= margins / 2).mean(axis=0) < 0.9).all()


@pytest.mark.parametrize(
    ("sql", "runs"),
    [
        ("SELECT count(*), sum(even) FROM one{}", 50),
        ("SELECT sum(skewed) FROM one{}", 50),
        ("SELECT avg(skewed) FROM one{}", 50),
        ("SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY skewed) FROM one{}", 50),
        ("SELECT g, count(*), variance(even), stddev(even) FROM one{} GROUP BY 1", 6),
        ("SELECT g, count(*), sum(skewed), avg(skewed) FROM many{} GROUP BY 1", 6),
    ],
)
def test_a_margin_covers_the_truth_90_to_99_times_in_100_and_half_of_it_does_not(steward, sql, runs):
    assert_covers(*measure(steward, sql, runs))


def test_margins_cover_under_laplace_noise(steward):
    sql = "SELECT g, count(*), sum(even), avg(skewed) FROM many{} GROUP BY 1"
    assert_covers(*measure(steward, sql, 6, mechanism=Mechanism.LAPLACE))


def test_margins_cover_under_a_stated_bound_that_clips_nobody(steward):
    sql = "SELECT g, pgveil.bounded(sum(even), 100) FROM one{} GROUP BY 1"
    assert_covers(*measure(steward, sql, 13, plain="SELECT g, sum(even) FROM one{} GROUP BY 1"))


def test_the_margin_of_a_lognormal_sum_is_under_30_percent_of_it(steward):
    answers = many_answers(steward, "SELECT sum(skewed) FROM one0", 100)
    assert all(
        float(width) < 0.3 * float(total) for answer in answers for total, width, _ in noisy_rows(answer)
    )


def test_a_margin_of_noise_alone_would_miss_what_clipping_takes(steward, monkeypatch):
    sql = "SELECT sum(skewed) FROM one{}"
    errors, margins = measure(steward, sql, 20, epsilon=0.1)
    monkeypatch.setattr(
        "pgveil.accountant.estimates.rows.unclipped", lambda totals, *_: list(map(Estimate.of, totals))
    )
    bare_errors, bare = measure(steward, sql, 20, epsilon=0.1)
    assert (bare_errors <= bare).mean() < 0.9 <= (errors <= margins).mean()


@pytest.mark.parametrize("loss", [0, 0.2, 0.5, 1, 5])
def test_a_margin_is_the_95_percent_point_of_noise_and_bias_together(loss):
    assert margin((1, Estimate(0, 1, loss=loss))) == pytest.approx(stats.foldnorm(loss).ppf(0.95), rel=0.01)


@pytest.mark.parametrize("rows_each", [1, 3])
def test_a_declared_range_centres_an_average_which_then_has_far_less_error(steward, monkeypatch, rows_each):
    monkeypatch.setattr(
        "pgveil.accountant.mechanisms.learning.may_follow", lambda *_: False
    )  # It centres too.
    table = f"ranged{rows_each}"
    load_people(steward, table, np.random.default_rng(5), 3000, rows_each)
    steward.execute(f"UPDATE {table} SET even = even + 1900")
    sql = f"SELECT avg(even) FROM {table}"
    _, before, _ = compare(steward, sql, many_answers(steward, sql, 50))
    steward.execute("SELECT pgveil.set_range(%s, 'even', 1900, 2000)", [table])
    steward.execute("SELECT pgveil.set_row_limit(%s, 30)", [table])
    _, after, margins = compare(steward, sql, many_answers(steward, sql, 50))
    assert np.median(abs(after)) < np.median(abs(before)) / 10
    assert (abs(after) <= margins).mean() >= 0.9


def test_a_wide_range_does_not_spoil_an_average_whose_bound_is_learned(steward):
    load_people(steward, "wide", np.random.default_rng(6), 3000, 3)
    steward.execute("SELECT pgveil.set_range('wide', 'even', 0, 1e6)")
    sql = "SELECT avg(even) FROM wide"
    _, errors, _ = compare(steward, sql, many_answers(steward, sql, 50))
    assert np.median(abs(errors)) < 5
