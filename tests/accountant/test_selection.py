from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms.candidates import Candidates
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.model.exact import ExactGroup, ExactTotals
from pgveil.model.release import MAX_GROUPS_PER_PERSON, UNIT


def weighed(selection, people, known=()):
    """Candidates of so many people each, and an empty one for each other known key."""
    groups = [ExactGroup([b"%06d" % at], n * UNIT, share=n * UNIT) for at, n in enumerate(people)]
    exact, keys = ExactTotals(groups, {}, sum(people) * UNIT), {(b"%06d" % at,) for at in known}
    return Candidates(exact, keys, selection, Odometer(Cost(Fraction(10**101), Fraction(1))))


def chance_of_showing_a_new_group(selection, threshold):
    """The worst case: someone in t groups is the k-th person in each of them."""
    t = np.arange(1, selection.max_groups + 1)
    weight = selection.min_group_size - 1 + np.minimum(1, selection.weight_norm / np.sqrt(t))
    return np.max(-np.expm1(t * stats.norm.logcdf((threshold - weight) / selection.sigma)))


@pytest.mark.parametrize("max_groups", [1, MAX_GROUPS_PER_PERSON])
@pytest.mark.parametrize("k", [1, 5, 1000])
@pytest.mark.parametrize(
    ("rho", "weight_norm"), [("1e-5", 1), ("0.0025", 1), ("40", 1), ("4000", 3), ("4e8", 317)]
)
def test_threshold_holds_delta_without_waste(rho, weight_norm, k, max_groups):
    selection = Selection(Gaussian(Fraction(rho)), 1e-9, k, max_groups, weight_norm)
    assert 0.5e-9 < chance_of_showing_a_new_group(selection, selection.threshold) <= 1e-9


def test_threshold_without_the_shift_would_not_hold_delta():
    selection = Selection(Gaussian(Fraction(1, 8)), 1e-8, 10, 1, 1)
    unshifted = replace(selection, min_group_size=1).threshold
    assert chance_of_showing_a_new_group(selection, unshifted) > 0.1


def test_groups_pass_as_often_as_the_threshold_says():
    selection = Selection(Gaussian(Fraction(1, 8)), 0.1, 5, 1, 1)
    passed = len(weighed(selection, [5] * 20_000).passed)
    assert stats.binomtest(passed, 20_000, 0.1).pvalue > 1e-10
    assert stats.binomtest(passed, 20_000, 0.14).pvalue < 1e-10


@pytest.mark.parametrize("rho", [10**8, 10**100])
def test_with_negligible_noise_k_people_are_withheld_and_one_more_are_shown(rho):
    selection = Selection(Gaussian(Fraction(rho)), 1e-20, 5, MAX_GROUPS_PER_PERSON, 317)
    assert weighed(selection, [5, 6]).passed == [1]
