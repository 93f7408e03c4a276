"""Purchases to a target, with their rounds, slices and top-ups, in lockstep on neighbouring databases."""

from fractions import Fraction

import pytest
from audit.lockstep import OutOfStep, in_lockstep
from audit.purchases import purchases

from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.release import Rounds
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
        ("SELECT count(*) FROM people WHERE plan = 'rare'", {}),
    ],
    [
        ("SELECT town, count(*) FROM people GROUP BY 1", LOOSE),
        ("SELECT town, sum(income) FROM people WHERE plan = 'pro' GROUP BY 1", LOOSE),
        ("SELECT town, sum(income) FROM people WHERE plan = 'pro' GROUP BY 1", TIGHT),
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


def test_whether_rounds_are_averaged_does_not_tell_which_known_keys_have_people(town):
    """At k = 1 no flat zone sets a known key apart. A calendar's years can differ between rounds."""
    (bounded,) = compile_releases(town.steward, "SELECT is_new, count(income) FROM people GROUP BY 1", 1)
    before, after = neighbours(town.steward, bounded, PEOPLE_WHO_JOIN["alone"])

    def two_rounds(exact, odometer):
        rounds, half = Rounds(bounded.spec, exact, odometer), COST * Fraction(1, 2)
        return [rounds.run(calibrate(bounded.spec, half, all_keys(each))) for each in (after, before)]

    assert in_lockstep(two_rounds, COST, before, after, seed=0).loss <= 1
