"""Large people whom the histogram cannot show, at the default ε and with seeded noise."""

import numpy as np
import pytest

from pgveil.accountant.estimates import clipping
from pgveil.accountant.estimates.rows import figures_in, noisy_rows
from pgveil.accountant.mechanisms import learning
from support.accuracy import compare, load_people, seed_the_noise
from support.engine import many_answers, many_purchases
from support.proxy import deploy

HUMP = "CASE WHEN id % 20 = 0 THEN 20 * mild ELSE 40 + even / 4 END"


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        for people in (1200, 3000):
            load_people(deployed.steward, f"t{people}", np.random.default_rng(4), people)
        yield deployed.steward


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    seed_the_noise(monkeypatch, 1)


def share_shown(answers):
    figures = [figures_in(row, 1)[0] for answer in answers for row in noisy_rows(answer)]
    return np.mean([not each.is_rough for each in figures])


@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize("sql", ["SELECT avg({}) FROM t1200", "SELECT g, avg({}) FROM t3000 GROUP BY 1"])
def test_a_hump_of_one_in_twenty_is_allowed_for_and_its_absence_too(steward, monkeypatch, sql, has_target):
    def ask(value):
        if has_target:
            return [each.release for each in many_purchases(steward, sql.format(value), 40)]
        return many_answers(steward, sql.format(value), 40, epsilon=0.5)

    answers = ask(HUMP)
    _, errors, margins = compare(steward, sql.format(HUMP), answers)
    assert (abs(errors) <= margins).mean() >= 0.9
    assert share_shown(answers) < 0.1
    assert share_shown(ask("40 + even / 4")) > 0.8
    monkeypatch.setattr(clipping, "unseen_loss", lambda *_: 0)
    assert share_shown(answers) > 0.5


def test_a_few_people_just_above_the_rest_do_not_pass_for_giants(steward, monkeypatch):
    load_people(steward, "t6000", np.random.default_rng(4), 6000)
    sql = "SELECT sum(CASE WHEN id % 100 = 0 THEN 100 + 3 * even ELSE 60 END) FROM t6000"
    with_count = share_shown(many_answers(steward, sql, 200, epsilon=0.5))
    monkeypatch.setattr(learning, "may_have_giants", lambda *_: False)
    without = share_shown(many_answers(steward, sql, 200, epsilon=0.5))
    assert 1 - with_count < (1 - without) / 2
