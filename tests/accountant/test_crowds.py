"""Large people whom the histogram cannot show, at the default ε and with seeded noise."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest

from pgveil.accountant.estimates import bounds, clipping, excess
from pgveil.accountant.estimates.rows import figures_in, noisy_rows
from pgveil.accountant.mechanisms import learning, release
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


def test_the_group_with_a_high_mean_is_given_what_was_clipped(steward, monkeypatch):
    load_people(steward, "t30000", np.random.default_rng(4), 30_000)
    value = "CASE WHEN id % 33 = 0 THEN 10 ELSE 1 END * skewed"
    sql = f"SELECT CASE WHEN id % 33 = 0 THEN 8 ELSE g END, sum({value}) FROM t30000 GROUP BY 1"
    answers = many_answers(steward, sql, 30, epsilon=0.5)

    def bias_of_others_and_its_coverage():
        truth, errors, margins = compare(steward, sql, answers)
        is_dear = truth == truth.max()
        return np.median((errors / truth)[~is_dear]), (abs(errors) <= margins)[is_dear].mean()

    bias, covered = bias_of_others_and_its_coverage()
    assert abs(bias) < 0.02
    assert covered > 0.8
    monkeypatch.setattr(excess, "_POWERS", np.zeros(1))
    assert bias_of_others_and_its_coverage()[0] > 0.02


def test_one_day_is_less_often_taken_for_the_home_of_large_people_than_a_group_is(steward):
    day = "date '2030-01-01' + id % 3"
    for keys, is_series in {day: True, f"{day}, g": False, "g": False}.items():
        (answer,) = many_answers(steward, f"SELECT {keys}, sum(even) FROM t3000 GROUP BY {keys}", 1)
        assert answer.spec.is_series is is_series


def test_the_empty_bin_after_two_rows_is_not_taken_for_the_end_of_a_tail(steward, monkeypatch):
    people = np.repeat(np.arange(1000), np.random.default_rng(1).zipf(3.5, 1000))
    steward.execute("CREATE TABLE visits AS SELECT unnest(%s::int[]) AS id", [people.tolist()])
    steward.execute("SELECT pgveil.protect('visits', person => 'id')")
    sql = "SELECT count(*) FROM visits"
    answers = many_answers(steward, sql, 100, epsilon=0.5)
    _, errors, margins = compare(steward, sql, answers)
    assert (abs(errors) <= margins).mean() > 0.9
    assert share_shown(answers) > 0.7
    monkeypatch.setattr(bounds, "room_for_whole_numbers", lambda *_: np.ones(1))
    assert share_shown(many_answers(steward, sql, 100, epsilon=0.5)) < share_shown(answers) - 0.2


def test_what_was_clipped_is_added_back_only_where_the_tail_is_known_to_be_light(steward, monkeypatch):
    load_people(steward, "t20000", np.random.default_rng(4), 20_000, rows_each=4)
    sql = "SELECT id % 60, sum(even) FROM t20000 GROUP BY 1"
    monkeypatch.setattr(release, "Hints", lambda: learning.Hints(familiar={0: inf}))
    answers = many_answers(steward, sql, 50, epsilon=0.3)
    truth, errors, margins = compare(steward, sql, answers)
    assert abs(np.median(errors / truth)) < 0.01
    assert (abs(errors) <= margins).mean() > 0.93
    for answer in answers:
        answer.bounds[0] = replace(answer.bounds[0], tail=answer.bounds[0].tail._replace(is_light=False))
    assert np.median(compare(steward, sql, answers)[1] / truth) < -0.01
