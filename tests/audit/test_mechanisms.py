"""Each mechanism on the neighbours that strain it most, as it is and with a planted fault."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial

import pytest
from audit.lockstep import in_lockstep
from scipy import stats

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms import candidates, centring, clipping, known_keys, rests
from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.histogram import count_from
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import release
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.model.release import RATIO_STEPS
from support.engine import compile_releases
from support.lockstep import COST, all_keys, largest_squared_move
from support.neighbours import neighbours
from support.proxy import deploy

K = 5
# Ward 1 is one person short of k. Everyone has the most that a bound of 64 lets them have.
SCHEMA = f"""
CREATE TABLE people (id int PRIMARY KEY, ward int, born date, income numeric);
INSERT INTO people SELECT n, 0, '2001-01-01', 64 FROM generate_series(1, 30) n;
INSERT INTO people SELECT n, 1, '2002-01-01', 64 FROM generate_series(101, 99 + {K}) n;
CREATE TABLE crowd AS SELECT n AS id, n / {K} AS ward, 64 AS income FROM generate_series(0, {K} * 2000 - 1) n;
ALTER TABLE crowd ADD PRIMARY KEY (id);
CREATE TABLE stays AS SELECT n / 8 + 1 AS id, n % 2 AS ward, 64 AS fee FROM generate_series(0, 239) n;
CREATE TABLE town AS SELECT n AS id, n % 4 AS ward, 64 AS income FROM generate_series(1, 2000) n;
SELECT pgveil.protect('stays', person => 'id'), pgveil.protect('town', person => 'id');
SELECT pgveil.protect('people', person => 'id'), pgveil.protect('crowd', person => 'id')"""
THE_KTH = "INSERT INTO people VALUES (0, 1, '2002-01-01', 64)"


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        yield deployed.steward


def no_flat_zone(module):
    return lambda patch: patch.setattr(module, "flatten", lambda numbers, _radius: list(numbers))


def exact_shares(patch):
    count = candidates.Candidates.count_people

    def without_zones(self, noise):
        self.flat_zones = [0] * len(self.flat_zones)
        return count(self, noise)

    patch.setattr(candidates.Candidates, "count_people", without_zones)


def excess_beside_a_whole_total(patch):
    turned = clipping._turned
    patch.setattr(clipping, "_turned", lambda above: (turned(min(0, above))[0], turned(above)[1]))


def sign_ignored(patch):
    factors = centring._factors
    patch.setattr(centring, "_factors", lambda bin, _is_negative, ends: factors(bin, False, ends))


def profile_without(**fields):
    def plant(patch):
        rebinned = rests._rebinned
        patch.setattr(rests, "_rebinned", lambda profile, m: rebinned(profile._replace(**fields), m))

    return plant


CASES = {
    "flat zone of weights": (
        "SELECT ward, count(*) FROM people GROUP BY 1",
        THE_KTH,
        no_flat_zone(candidates),
    ),
    "flat zone of totals": (
        "SELECT ward, sum(income) FROM people GROUP BY 1",
        THE_KTH,
        no_flat_zone(clipping),
    ),
    "years in use": ("SELECT born, count(*) FROM people GROUP BY 1", THE_KTH, no_flat_zone(known_keys)),
    "withheld people": ("SELECT ward, count(*) FROM people GROUP BY 1", THE_KTH, exact_shares),
    "excess": (
        "SELECT sum(income) FROM people",
        "INSERT INTO people VALUES (0, 0, NULL, 1e6)",
        excess_beside_a_whole_total,
    ),
    "centring": (
        "SELECT avg(income) FROM people",
        "INSERT INTO people VALUES (0, 0, NULL, -64)",
        sign_ignored,
    ),
    "angle to the count": (
        "SELECT ward, avg(fee) FROM stays GROUP BY 1",
        "INSERT INTO stays VALUES (0, 0, 64 + 900), (0, 1, 64 - 900)",
        profile_without(angle=-20),
    ),
    "ratio to the count": (
        "SELECT count(*), avg(fee) FROM stays",
        "INSERT INTO stays VALUES (0, 0, 9000)",
        profile_without(ratio=6 * RATIO_STEPS),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_person_moves_an_input_by_its_sensitivity_and_by_more_with_a_planted_fault(
    steward, monkeypatch, record_property, name
):
    sql, person, plant = CASES[name]
    (bounded,) = compile_releases(steward, sql, K, rho=float(COST.rho))
    pair = neighbours(steward, bounded, person)
    domain = all_keys(*pair, is_open="born" in sql)
    assert 0.999 < largest_squared_move(bounded.spec, *pair, domain) <= 1
    plant(monkeypatch)
    move = math.sqrt(largest_squared_move(bounded.spec, *pair, domain))
    record_property("caught", [f"{name}: an input moves by {move:.2f} times its sensitivity"])
    assert move > 1.3


def test_half_a_total_and_a_count_of_giants_together_cost_one_person_no_more_than_the_charge(steward):
    sql = "SELECT sum(CASE WHEN id % 40 = 0 THEN 3 * income ELSE income END) FROM town"
    (bounded,) = compile_releases(steward, sql, K, rho=0.005)
    pair = neighbours(steward, bounded, "INSERT INTO town VALUES (0, 0, 1000000)")
    measure = partial(release, bounded.spec, calibrate(bounded.spec, COST))
    runs = [in_lockstep(measure, COST, *pair, seed=seed) for seed in range(20)]
    assert any(run.result.bounds[0].tail.giants.counted for run in runs)
    assert 0.99 < max(run.loss for run in runs) <= 1


def test_one_person_moves_the_count_of_far_people_by_one_and_by_more_if_the_true_top_places_it(
    steward, monkeypatch, record_property
):
    (bounded,) = compile_releases(steward, "SELECT ward, sum(income) FROM town GROUP BY 1", K, rho=0.005)
    pair = neighbours(steward, bounded, "INSERT INTO town VALUES (0, 0, 1000000)")

    def run():
        calibration = calibrate(bounded.spec, COST)
        return in_lockstep(partial(release, bounded.spec, calibration), COST, *pair, seed=1)

    honest = run()
    assert honest.result.bounds[0].tail.far.counted
    assert max(honest.largest_move, honest.loss) <= 1
    monkeypatch.setattr(
        "pgveil.accountant.mechanisms.learning.count_from",
        lambda people, _lowest, *rest: count_from(people, max(people), *rest),
    )
    move = run().largest_move
    record_property("caught", [f"far people: an input moves by {move:.2f} times its sensitivity"])
    assert move > 1.3


def test_groups_of_exactly_k_people_pass_by_their_totals_within_delta_and_not_without_the_shift(
    steward, monkeypatch
):
    """Any of them could have been brought past the HAVING by one person."""
    (bounded,) = compile_releases(steward, "SELECT ward, sum(income) FROM crowd GROUP BY 1", K, rho=0.1)
    exact, cost = bounded.totals(steward.execute(bounded.sql({}))), Cost(Fraction(1, 10), Fraction(1, 20))

    def chance_of_so_many():
        shown = release(bounded.spec, calibrate(bounded.spec, cost), exact, Odometer(cost)).groups
        return stats.binom.sf(len(shown) - 1, len(exact.groups), float(cost.delta))

    assert chance_of_so_many() > 1e-9
    level = Selection.gate_level
    monkeypatch.setattr(
        Selection, "gate_level", lambda self, sigma: level(replace(self, min_group_size=0), sigma)
    )
    assert chance_of_so_many() < 1e-9
