"""What answers are worth at the default ε, with the truth beside them. The noise is seeded."""

import numpy as np
import pytest

from pgveil.accountant.estimates.rows import figures_in, noisy_rows
from support.accuracy import compare, load_people, seed_the_noise
from support.engine import many_answers
from support.proxy import deploy

SCHEMA = """
SELECT setseed(0.5);
CREATE TYPE plan AS ENUM ('free', 'small', 'unused', 'dropped');
CREATE TABLE members (id int PRIMARY KEY, plan plan NOT NULL, plan_name text, born int, balance numeric);
INSERT INTO members SELECT n, plan::plan, plan, 1950 + n % 50, 200 * random() - 100
FROM generate_series(1, 6000) n, LATERAL (SELECT CASE WHEN n <= 52 THEN 'small' ELSE 'free' END) p(plan);
CREATE TABLE visits (member int NOT NULL REFERENCES members, day date NOT NULL, ward text, cost int);
INSERT INTO visits SELECT 1 + n % 6000, date '2023-12-01' + floor(120 * random())::int, 'ward ' || n % 8, 100
FROM generate_series(1, 48000) n;
-- A few hundred people who come far more often than the others, all to one ward.
INSERT INTO visits SELECT 1 + n % 300, '2024-01-15', 'oncology', 900 FROM generate_series(1, 7500) n;
SELECT pgveil.protect('members', person => 'id');
ANALYZE"""


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        for people in (270, 1000, 10_000):
            load_people(deployed.steward, f"people{people}", np.random.default_rng(people), people)
        yield deployed.steward


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    seed_the_noise(monkeypatch, 1)


def ask(steward, sql, runs):
    return many_answers(steward, sql, runs, epsilon=0.5)


def keys(answer):
    return {group.key[0].decode() for group in answer.groups}


def figures(answers):
    return [
        each for one in answers for row in noisy_rows(one) for each in figures_in(row, len(one.spec.outputs))
    ]


def test_a_known_key_needs_fewer_people_than_another(steward):
    known = ask(steward, "SELECT plan, count(*) FROM members GROUP BY 1", 100)
    unknown = ask(steward, "SELECT plan_name, count(*) FROM members GROUP BY 1", 100)
    assert sum("small" in keys(each) for each in known) >= 95
    assert sum("small" in keys(each) for each in unknown) <= 60


def test_a_key_that_nobody_has_appears_in_under_one_answer_in_a_hundred(steward):
    answers = ask(steward, "SELECT plan, count(*) FROM members GROUP BY 1", 3000)
    assert 0 < sum(bool(keys(each) - {"free", "small"}) for each in answers) < 30


def test_every_day_of_an_open_range_appears(steward):
    sql = "SELECT day, count(*) FROM visits WHERE cost = 100 GROUP BY 1"
    answers = ask(steward, sql, 5)
    assert all(len(keys(each)) == 120 for each in answers)
    truth, errors, margins = compare(steward, sql, answers)
    assert np.median(abs(errors) / truth) < 0.08
    assert (abs(errors) <= margins).mean() >= 0.93


def test_noise_seldom_blanks_one_day_of_a_series(steward):
    sql = "SELECT day, count(*) FROM visits WHERE day >= '2024-02-01' AND day < '2024-03-01' GROUP BY 1"
    blanks = [sum(each.is_rough for each in figures([answer])) for answer in ask(steward, sql, 400)]
    assert sum(map(bool, blanks)) <= 16


def test_a_group_of_heavy_contributors_is_not_clipped_down_to_the_others(steward):
    sql = "SELECT ward, count(*) FROM visits GROUP BY 1"
    truth, errors, margins = compare(steward, sql, ask(steward, sql, 30))
    is_heavy = truth == 7500
    assert is_heavy.sum() == 30
    assert np.median(abs(errors[is_heavy])) < 750
    assert (abs(errors) <= margins).mean() >= 0.93


def test_the_people_in_withheld_groups_are_counted(steward):
    answers = ask(
        steward, "SELECT CASE WHEN id <= 4500 THEN 0 ELSE id / 10 END, count(*) FROM members GROUP BY 1", 40
    )
    assert np.mean([each.withheld.value for each in answers]) == pytest.approx(1500, abs=40)
    assert np.mean([each.people for each in answers]) == pytest.approx(4500, abs=40)


@pytest.mark.parametrize("people", [270, 1000, 10_000])
def test_a_second_hump_is_found_or_the_margin_allows_for_it(steward, people):
    sql = f"SELECT sum(CASE WHEN id % 5 = 0 THEN 20 * mild ELSE 40 + even / 4 END) FROM people{people}"
    truth, errors, margins = compare(steward, sql, answers := ask(steward, sql, 150))
    assert not (abs(errors) > margins).mean() > 0.07
    is_shown = np.array([[not each.is_rough] for each in figures(answers)])
    assert (abs(errors) > truth / 2)[is_shown].sum() <= 2
    assert people < 10_000 or is_shown.all()


def test_margins_cover_for_groups_that_appear_only_by_luck(steward):
    sql = "SELECT plan_name || id / 45, count(*) FROM members WHERE id >= 90 AND id < 5985 GROUP BY 1"
    _, errors, margins = compare(steward, sql, ask(steward, sql, 40))
    assert 100 < len(errors) < 0.3 * 131 * 40
    assert (abs(errors) <= margins).mean() >= 0.93


def test_centring_halves_the_error_of_an_average(steward, monkeypatch):
    sql = "SELECT avg(even) FROM people10000"
    _, centred, margins = compare(steward, sql, ask(steward, sql, 200))
    monkeypatch.setattr("pgveil.accountant.mechanisms.learning.is_worth_centring", lambda _: False)
    _, plain, _ = compare(steward, sql, ask(steward, sql, 200))
    assert np.median(abs(centred)) < 0.65 * np.median(abs(plain))
    assert (abs(centred) <= margins).mean() >= 0.93


@pytest.mark.parametrize("value", ["even - 10", "-even", "CASE WHEN id % 20 = 0 THEN -even ELSE even END"])
def test_values_below_zero_do_not_spoil_a_centred_average(steward, value):
    sql = f"SELECT g, avg({value}), sum({value}) FROM people10000 GROUP BY 1"
    _, errors, margins = compare(steward, sql, ask(steward, sql, 150))
    assert (abs(errors) <= margins).mean() >= 0.93


def test_an_average_near_zero_shows_if_its_values_are_of_both_signs(steward):
    shown = figures(ask(steward, "SELECT avg(balance) FROM members", 30))
    assert all(abs(float(each.value)) < 3 and not each.is_rough for each in shown)


@pytest.mark.parametrize(
    "figure", ["count(*)", "sum(cost)", "avg(cost)", "stddev(cost)", "count(DISTINCT member)"]
)
def test_too_few_to_tell_is_not_zero(steward, figure):
    assert all(
        each.is_rough for each in figures(ask(steward, f"SELECT {figure} FROM visits WHERE member = 7", 10))
    )


def test_figures_stay_in_their_range_and_under_the_count_of_all(steward):
    sql = """SELECT count(*), count(*) FILTER (WHERE born > 0), avg((born > 0)::int), sum((born < 0)::int)
             FROM members"""
    for answer in ask(steward, sql, 50):
        everyone, some, share, nobody = (float(each.value or 0) for each in figures([answer]))
        assert some <= everyone
        assert 0.9 < share <= 1
        assert nobody >= 0
