"""Purchases to a target, with their rounds, slices and top-ups, in lockstep on neighbouring databases."""

from dataclasses import replace
from fractions import Fraction

import pytest
from audit.lockstep import OutOfStep, in_lockstep
from audit.purchases import purchases
from scipy import stats

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms import sizing, slices, steering
from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import Rounds
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.model.exact import ExactGroup, ExactSlices, ExactTotals
from pgveil.model.release import MAX_ROUNDS, MAX_SLICES, UNIT
from support.engine import compile_releases
from support.lockstep import COST, all_keys
from support.neighbours import neighbours
from support.proxy import deploy

K, PEOPLE = 5, 3000
# Each `rare` thing is one person short of k. Ward 2 is large, and one diagnosis short of being diverse.
SCHEMA = f"""
CREATE TABLE people (id int PRIMARY KEY, plan text, town text, is_new bool NOT NULL, income int);
CREATE TABLE visits (person int NOT NULL REFERENCES people, channel text, day date, cost numeric(8, 2));
CREATE TABLE stays (person int PRIMARY KEY REFERENCES people, ward int, diagnosis text);
INSERT INTO people
SELECT n, (ARRAY['free', 'free', 'pro', 'gold'])[1 + n % 4], 'town ' || n % 3, false, 100 + n % 29
FROM generate_series(1, {PEOPLE}) n;
UPDATE people SET plan = 'rare' WHERE id < {K};
UPDATE people SET town = 'rare', plan = 'pro' WHERE id > {PEOPLE} - {K} + 1;
INSERT INTO visits
SELECT id, (ARRAY['web', 'app'])[1 + (id / 7 + n) % 2], date '2023-01-01' + (id * 13 + n * 101) % 700,
       5 + id % 11
FROM people, generate_series(1, 1 + id % 3) n;
INSERT INTO stays SELECT id, id % 3, CASE WHEN id % 3 = 2 THEN 'flu' ELSE 'd' || id % 7 END FROM people;
ANALYZE;
SELECT pgveil.protect('people', person => 'id'), pgveil.set_sensitive('stays', 'diagnosis', 2),
       pgveil.configure('min_group_size', '{K}');
"""
_PERSON = """
INSERT INTO people VALUES (0, '{}', '{}', true, 1e9);
INSERT INTO visits
SELECT 0, (ARRAY['web', 'app', 'post'])[1 + n % 3], date '2022-06-01' + n * 9, 9e5
FROM generate_series(1, 150) n;
INSERT INTO stays VALUES (0, 2, 'gout')"""
PEOPLE_WHO_JOIN = {
    "asked about": _PERSON.format("pro", "town 1"),
    "in another slice": _PERSON.format("gold", "town 1"),
    "the k-th of a slice": _PERSON.format("rare", "town 1"),
    "the k-th of a group": _PERSON.format("pro", "rare"),
    "alone": _PERSON.format("own", "own"),
}

VISITS = "FROM visits JOIN people ON id = person"
MEDIAN = "percentile_cont(0.5) WITHIN GROUP (ORDER BY cost)"
LOOSE, TIGHT = {"target_error": 0.1}, {"target_error": 0.03}
SEQUENCES = [
    [
        ("SELECT count(*) FROM people WHERE plan = 'pro'", LOOSE),
        ("SELECT count(*) FROM people WHERE plan = 'pro'", TIGHT),
        ("SELECT avg(income) FROM people WHERE plan IN ('pro', 'free')", {}),
    ],
    [("SELECT count(*) FROM people WHERE plan = 'rare'", {})],
    [
        ("SELECT town, count(*) FROM people GROUP BY 1", LOOSE),
        ("SELECT town, sum(income) FROM people WHERE plan = 'pro' GROUP BY 1", LOOSE),
        ("SELECT is_new, count(*), avg(income) FROM people GROUP BY 1", LOOSE),
    ],
    [
        (f"SELECT channel, count(*) {VISITS} GROUP BY 1", LOOSE),
        (f"SELECT sum(cost) {VISITS} WHERE channel = 'web' AND plan = 'pro'", LOOSE),
        (f"SELECT date_trunc('year', day), sum(cost) {VISITS} WHERE plan = 'pro' GROUP BY 1", LOOSE),
        (f"SELECT count(DISTINCT day), {MEDIAN} {VISITS} WHERE plan = 'pro'", LOOSE),
    ],
    [("SELECT ward, count(*) FROM stays GROUP BY 1", LOOSE)],
    [("SELECT sum(income) FROM people WHERE plan = 'pro'", {"mechanism": "laplace", **LOOSE})],
    # No group is large enough for a search to run.
    [(f"SELECT day, {MEDIAN} {VISITS} WHERE plan = 'pro' GROUP BY 1", {})],
]


class Town:
    def __init__(self, steward):
        self.steward = steward
        steward.execute(SCHEMA)
        self.bought = purchases(steward, SEQUENCES)
        self._before = {each.sql: each.read(steward) for each in self.bought}

    def runs(self, person, seeds, bought=None):
        with self.steward.transaction(force_rollback=True):
            self.steward.execute(PEOPLE_WHO_JOIN[person])
            pairs = [(each, each.read(self.steward)) for each in bought or self.bought]
        for each, after in pairs:
            for seed in seeds:
                try:
                    yield each, in_lockstep(each.measure, each.ceiling, self._before[each.sql], after, seed)
                except OutOfStep as difference:
                    difference.add_note(f"{each.statement}, with seed {seed}")
                    raise


@pytest.fixture(scope="module")
def town(server):
    with deploy(server, total_epsilon="1e3") as deployed:
        yield Town(deployed.steward)


@pytest.mark.parametrize("person", PEOPLE_WHO_JOIN)
def test_a_purchase_costs_one_person_no_more_than_it_settles_for(town, full, person):
    for bought, run in town.runs(person, range(8 if full else 1)):
        assert run.largest_move <= 1, bought.statement
        assert run.loss <= 1, bought.statement


def test_the_purchases_take_every_path_and_one_person_can_lose_nearly_all_of_the_charge(town):
    runs = list(town.runs("asked about", [0]))
    assert any(bought.order.aim.held for bought, _ in runs), "none is a top-up"
    assert any(bought.order.recipe.is_spread for bought, _ in runs), "none has a lifted key"
    assert any(run.result[0].rounds > 1 for _, run in runs), "none has a second round"
    assert any(run.result[0].is_hopeless for _, run in runs), "none stops early"
    assert any(run.charged.rho < bought.ceiling.rho / 2 for bought, run in runs), "none is cheap"
    assert max(run.loss for _, run in runs) > 0.99
    assert max(run.loss for _, run in town.runs("in another slice", [0]) if run.result[1]) > 0.99


def wrap(patch, owner, name, wrapper):
    """The wrapper gets the original, and then its arguments."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **named: wrapper(original, *args, **named))


def first_looks_count_small_groups_in_full(patch):
    patch.setattr(sizing, "flatten", lambda numbers, _radius: numbers)


def first_looks_ignore_diversity(patch):
    def undiverse(size_up, spec, *args):
        if getattr(spec.selection, "needs_diversity", False):
            spec = replace(spec, selection=replace(spec.selection, needs_diversity=False))
        return size_up(spec, *args)

    wrap(patch, steering, "size_up", undiverse)


def the_true_count_sets_the_first_round(patch):
    wrap(
        patch,
        steering._Steering,
        "_first_round",
        lambda first, self, _: first(self, self._exact.people / UNIT),
    )


def only_the_last_round_is_paid_for(patch):
    def afresh(run, self, *args):
        self._odometer.spent = self._before
        return run(self, *args)

    wrap(patch, steering._Steering, "_round", afresh)


def other_slices_get_twice_the_cost(patch):
    patch.setattr(Odometer, "for_other_people", lambda *_: None)
    wrap(patch, slices, "_measure_others", lambda measure, spec, cost, *args: measure(spec, cost * 2, *args))


def slices_need_no_threshold(patch):
    class Open(Selection):
        threshold = -float("inf")

    patch.setattr(slices, "Selection", Open)


# With the person whom each gives away.
FAULTS = {
    first_looks_count_small_groups_in_full: "the k-th of a group",
    first_looks_ignore_diversity: "asked about",
    the_true_count_sets_the_first_round: "asked about",
    only_the_last_round_is_paid_for: "asked about",
    other_slices_get_twice_the_cost: "in another slice",
    slices_need_no_threshold: "the k-th of a slice",
}


@pytest.mark.parametrize("plant", FAULTS)
def test_the_same_runs_catch_a_planted_fault(town, monkeypatch, record_property, plant):
    plant(monkeypatch)
    try:
        runs = (run for _, run in town.runs(FAULTS[plant], range(2)))
        run = next((run for run in runs if max(run.loss, run.largest_move) > 1), None)
        assert run, "the fault went unnoticed"
        finding = f"a loss of {run.loss:.2f} times the charge, and a move of {run.largest_move:.2f}"
    except OutOfStep as difference:
        finding = str(difference)
    record_property("caught", [f"{plant.__name__.replace('_', ' ')}: {finding}"])


def test_whether_rounds_are_averaged_does_not_tell_which_known_keys_have_people(town, monkeypatch):
    """At k = 1 no flat zone sets a known key apart. A calendar's years can differ between rounds."""
    (bounded,) = compile_releases(town.steward, "SELECT is_new, count(income) FROM people GROUP BY 1", 1)
    before, after = neighbours(town.steward, bounded, PEOPLE_WHO_JOIN["alone"])

    def two_rounds(exact, odometer):
        rounds, half = Rounds(bounded.spec, exact, odometer), COST * Fraction(1, 2)
        return [rounds.run(calibrate(bounded.spec, half, all_keys(each))) for each in (after, before)]

    assert in_lockstep(two_rounds, COST, before, after, seed=0).loss <= 1
    wrap(
        monkeypatch,
        Rounds,
        "_totals",
        lambda totals, self, at, groups, zones, _, noise: totals(
            self, at, groups, zones, [each.key for each in groups], noise
        ),
    )
    with pytest.raises(OutOfStep):
        in_lockstep(two_rounds, COST, before, after, seed=0)


# One person could have brought any of so many groups or slices of exactly k people past the HAVING.
KTH_PEOPLE, LARGE_DELTA = 3000, Cost(Fraction(1, 2), Fraction(1, 30))


def chance_of_so_many(passed):
    return stats.binom.sf(passed - 1, KTH_PEOPLE, float(LARGE_DELTA.delta))


def test_groups_pass_in_any_round_within_delta_and_not_if_each_round_has_all_of_it(town, monkeypatch):
    (bounded,) = compile_releases(town.steward, "SELECT town, count(*) FROM people GROUP BY 1", K)
    groups = [ExactGroup((b"%d" % n,), K * UNIT, share=K * UNIT) for n in range(KTH_PEOPLE)]

    def ever_passed():
        rounds = Rounds(bounded.spec, ExactTotals(groups, {}), Odometer(LARGE_DELTA))
        each = calibrate(bounded.spec, LARGE_DELTA * Fraction(1, MAX_ROUNDS))
        return len({group.key for _ in range(MAX_ROUNDS) for group in rounds.run(each).groups})

    assert chance_of_so_many(ever_passed()) > 1e-9
    level = Selection.threshold.fget
    monkeypatch.setattr(
        Selection, "threshold", property(lambda self: level(replace(self, delta=LARGE_DELTA.delta)))
    )
    assert chance_of_so_many(ever_passed()) < 1e-9


def test_slices_pass_within_delta_and_not_without_the_shift(town, monkeypatch):
    (bounded,) = compile_releases(town.steward, "SELECT count(*) FROM people", K)
    nobody = bounded.totals([])
    others = {(b"%d" % n,): replace(nobody, people=K * UNIT) for n in range(KTH_PEOPLE)}
    exact = ExactSlices(nobody, others, KTH_PEOPLE * K * UNIT)

    def passed():
        (odometer := Odometer(LARGE_DELTA)).spend(rho=LARGE_DELTA.rho, delta=LARGE_DELTA.delta)
        aim = town.bought[0].order.aim
        return len(slices._measure_others(bounded.spec, LARGE_DELTA, None, exact, aim, K, odometer).measured)

    assert chance_of_so_many(MAX_SLICES) < 1e-9, "the limit on slices would hide a fault"
    assert chance_of_so_many(passed()) > 1e-9
    monkeypatch.setattr(slices, "Selection", lambda *args: replace(Selection(*args), min_group_size=1))
    assert chance_of_so_many(passed()) < 1e-9
