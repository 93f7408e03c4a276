"""Totals that are measured less a multiple of a count, with the real SQL's profiles and seeded noise."""

import numpy as np
import pytest

from pgveil.accountant.mechanisms import learning
from support.accuracy import compare, load_people, seed_the_noise
from support.engine import many_answers
from support.proxy import deploy


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        load_people(deployed.steward, "marks", np.random.default_rng(3), 6000, rows_each=6)
        # In one group the marks are higher, and in another a third of them are missing.
        deployed.steward.execute(
            "UPDATE marks SET g = g % 3, "
            "even = CASE WHEN g % 3 <> 1 OR mild > 50 THEN 100 + even + 30 * (g % 3) END"
        )
        yield deployed.steward


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    seed_the_noise(monkeypatch, 1)


def errors_and_cover(steward, sql):
    truth, errors, margins = compare(steward, sql, many_answers(steward, sql, 50))
    return np.median(abs(errors / truth), axis=0), (abs(errors) <= margins).mean(axis=0)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*), sum(even), avg(even) FROM marks",
        "SELECT g, count(*), sum(even), avg(even) FROM marks GROUP BY 1",
    ],
)
def test_an_average_of_many_rows_each_has_far_less_error_and_honest_margins(steward, monkeypatch, sql):
    errors, covered = errors_and_cover(steward, sql)
    monkeypatch.setattr(learning, "may_follow", lambda *_: False)
    apart, _ = errors_and_cover(steward, sql)
    assert errors[-1] < 0.7 * apart[-1]
    assert errors.sum() < 0.85 * apart.sum()  # The sum alone can lose, since it takes on the counts' noise.
    assert (covered >= 0.9).all()


def test_a_total_with_a_tail_of_its_own_is_measured_by_itself(steward):
    answers = many_answers(steward, "SELECT count(*), sum(wild) FROM marks", 10)
    assert not any(bound.rest for answer in answers for bound in answer.bounds)
