from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pgveil.accountant.cost import Cost
from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.accountant.mechanisms import noise
from pgveil.accountant.mechanisms.calibration import calibrate, mechanism_names
from pgveil.accountant.mechanisms.clipping import clip
from pgveil.accountant.mechanisms.odometer import Odometer, Overspent
from pgveil.accountant.mechanisms.release import release
from pgveil.model.exact import BinTotals, BucketCount, ExactGroup, ExactTotals, KeptValues
from pgveil.model.grid import Axis, Grid
from pgveil.model.release import (
    UNIT,
    Contribution,
    Count,
    DistinctValues,
    Mean,
    Measured,
    Mechanism,
    Mode,
    NoiseLevel,
    Quantiles,
    QuantileTarget,
    ReleaseSpec,
    Sum,
    Thresholded,
    Totals,
    Ungrouped,
)

LEARNED, PROVEN = Contribution("sum(x)", range(-10, 50)), Contribution("count(x)", None)
GROUPED = Thresholded(min_group_size=5, max_groups=1)
COARSE = NoiseLevel(1, is_negligible=False)
OUTPUTS = (
    Sum(Measured(0, 0), Measured(0, 1), 2, 1e300),
    Mean(Measured(0, 0), Measured(0, 1)),
    Count(Measured(1)),
)
SPEC = ReleaseSpec(GROUPED, COARSE, (LEARNED, PROVEN), (Totals((0, 1)), Totals((1,))), OUTPUTS)


def totals(**people):
    """Groups in which everyone has the value 8, which is the edge of bin 6."""
    groups = [
        ExactGroup(
            [key.encode()],
            n * UNIT,
            {0: [BinTotals([6, 0], [n * UNIT] * 2)], 1: [BinTotals([0], [n * UNIT])]},
            {},
            {},
        )
        for key, n in people.items()
    ]
    return ExactTotals(groups, {0: {6: sum(people.values())}})


def released(exact, rho, spec=SPEC):
    cost = Cost(Fraction(rho), Fraction(1, 10**12))
    return release(spec, calibrate(spec, cost), exact, Odometer(cost))


@st.composite
def specs(draw):
    contributions = draw(st.lists(st.sampled_from([LEARNED, PROVEN]), min_size=1, max_size=8))
    chosen = st.lists(st.integers(0, len(contributions) - 1), min_size=1, max_size=2).map(tuple).map(Totals)
    measures = draw(st.lists(chosen, min_size=1, max_size=8))
    return ReleaseSpec(
        draw(st.sampled_from([Ungrouped(), GROUPED])), COARSE, tuple(contributions), tuple(measures), ()
    )


@settings(derandomize=True, deadline=None)
@given(specs(), st.fractions(Fraction(1, 10**4), 10**9))
def test_the_mechanisms_add_up_to_exactly_the_charge(spec, rho):
    assert calibrate(spec, Cost(rho, Fraction(1, 10**9))).rho == rho


def record_spending(monkeypatch):
    """Each mechanism that runs, in order."""
    ran = []
    for kind in (noise.Gaussian, noise.Laplace):
        monkeypatch.setattr(
            kind, "release", lambda self, *rest, real=kind.release: ran.append(self) or real(self, *rest)
        )
    return ran


@pytest.mark.parametrize("mechanism", Mechanism)
@pytest.mark.parametrize("fine", [False, True])
def test_a_release_runs_mechanisms_that_cost_its_charge_and_no_more(monkeypatch, fine, mechanism):
    searches = (QuantileTarget(0.5, True, False), QuantileTarget(0.9, False, True))
    grid, end = Grid(Axis.NUMBERS, -1e30, 1e30, 0, fine), QuantileTarget(0, False, True)
    more = (Totals((2, 2), as_vector=True), DistinctValues((1,)))
    more += (Quantiles((2,), searches, grid), Quantiles((2,), (end,), grid), Quantiles((3,), searches, grid))
    contributions = (
        *(replace(contribution, mechanism=mechanism) for contribution in SPEC.contributions),
        PROVEN,
        SPEC.contributions[0],
    )
    spec = replace(
        SPEC, contributions=contributions, measures=SPEC.measures + more, noise_level=NoiseLevel(1, fine)
    )
    exact = totals(a=5000, b=3000)
    for group in exact.groups:
        group.totals[2] = [BinTotals([0, 0], [UNIT, UNIT])]
        group.kept_values[3] = [KeptValues(0, 7, 5, 7 * 20 * UNIT)]
        group.buckets.update(dict.fromkeys((4, 5, 6), (BucketCount(0, 900, 0),)))
    ran = record_spending(monkeypatch)
    released(exact, "0.02", spec)
    assert sum(each.rho for each in ran) == Fraction("0.02")
    laplace = mechanism is Mechanism.LAPLACE
    # Three totals, and a distinct count's two steps and four rungs.
    assert sum(isinstance(each, noise.Laplace) for each in ran) == 9 * laplace
    assert ("laplace noise" in mechanism_names(spec)) == laplace


@pytest.mark.parametrize(("people", "looks"), [(100_000, 1), (1000, 2), (0, 3)])
def test_fewer_people_take_more_looks_at_the_histogram_within_the_same_charge(monkeypatch, people, looks):
    spec = ReleaseSpec(
        Ungrouped(), COARSE, (Contribution("sum(x)", range(5, 9)), PROVEN), SPEC.measures[:1], ()
    )
    ran = record_spending(monkeypatch)
    released(totals(a=people), "0.02", spec)
    assert len(ran) == looks + 2
    assert sum(each.rho for each in ran) == Fraction("0.02")


@pytest.mark.parametrize("charged", [Cost(Fraction("0.0199"), Fraction(1)), Cost(Fraction(1), Fraction())])
def test_mechanisms_that_would_cost_more_than_was_charged_do_not_run(monkeypatch, charged):
    calibration, ran = (
        calibrate(SPEC, Cost(Fraction("0.02"), Fraction(1, 10**9))),
        record_spending(monkeypatch),
    )
    with pytest.raises(Overspent):
        release(SPEC, calibration, totals(a=5000), Odometer(charged))
    assert sum(each.rho for each in ran) <= charged.rho


def test_a_measurement_says_what_was_measured_with_which_bound_and_how_much_noise():
    (group,) = released(totals(a=50_000), "0.02").groups
    total, _ = group.measurements[0]
    assert (total.of, total.bound.size) == (LEARNED, 8)
    assert abs(total.value - 400_000) < 7 * total.sigma < 1000


def test_the_mode_is_chosen_as_the_exponential_mechanism_would_at_that_cost():
    """A lead of 4 at ρ = 1/128, which is a scale of 4, wins e times as often as it loses."""
    wins = sum(noise.choose(Fraction(1, 128), [[100, 104]] * 6000, sensitivity=1))
    assert stats.binomtest(wins, 6000, stats.logistic.cdf(1)).pvalue > 1e-10
    assert stats.binomtest(wins, 6000, stats.logistic.cdf(1.6)).pvalue < 1e-10


def test_the_mode_is_among_the_values_that_passed_selection():
    spec = ReleaseSpec(GROUPED, COARSE, (PROVEN,), (Mode((0,)),), ())
    sizes = {(b"a", b"x"): 9, (b"a", b"y"): 20, (b"b", b"x"): 5}
    groups = [
        ExactGroup(key, n * UNIT, {0: [BinTotals([0], [n * UNIT])]}, {}, {}) for key, n in sizes.items()
    ]
    assert noisy_rows(released(ExactTotals(groups, {}), 10**9, spec)) == [[b"a", b"y"]]


def test_rows_are_in_the_order_of_their_keys_and_not_the_sources():
    assert [row[0] for row in noisy_rows(released(totals(c=50, a=50, d=5, b=50), 10**9))] == [
        b"a",
        b"b",
        b"c",
    ]


def test_outputs_are_the_exact_ones_when_noise_is_negligible():
    ((_, total, mean, count, *_),) = noisy_rows(released(totals(a=50), 10**12))
    assert (total, count) == (b"400.00", b"50")
    assert float(mean) == pytest.approx(8, abs=1e-4)


def test_with_too_few_people_for_a_bound_outputs_are_null_and_counts_are_not_negative():
    ungrouped = ReleaseSpec(
        Ungrouped(), COARSE, (Contribution("sum(x)", range(6, 8)), PROVEN), SPEC.measures, SPEC.outputs
    )
    rows = [noisy_rows(released(totals(a=0), "0.006", ungrouped))[0] for _ in range(20)]
    assert sum(row[1:3] == [None, None] for row in rows) >= 19
    assert all(row[3].isdigit() for row in rows)


def test_where_people_are_counted_by_sign_each_one_above_the_bound_adds_exactly_the_bound():
    below, above = BinTotals([2], [UNIT]), BinTotals([9], [UNIT])
    (one,) = clip([BinTotals([4], [UNIT])], [4])
    assert clip([replace(below, signs=1), replace(above, signs=5 - 2)], [4]) == [one // 2 + 3 * one]
    assert clip([below, above], [4]) == [one // 2 + one]
