"""Noise has no seed, so each check passes by chance except about once in a billion runs."""

from fractions import Fraction
from math import sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pgveil.accountant import noise
from pgveil.accountant.noise import Gaussian
from pgveil.model.release import MAX_ENTRIES_PER_PERSON


def fits(samples, sigma):
    spread = stats.chi2(len(samples)).cdf(np.sum(np.square(samples)) / sigma**2)
    return 1e-10 < spread < 1 - 1e-10 and stats.kstest(samples, stats.norm(0, sigma).cdf).pvalue > 1e-10


@pytest.mark.parametrize("rho", [Fraction(1, 10**6), Fraction(2294, 10**5), Fraction(10**9)])
def test_noise_has_the_scale_that_its_cost_implies_and_no_other(rho):
    samples = np.array(Gaussian(rho).release([300] * 10_000, sensitivity=100)) - 3
    sigma = 1 / sqrt(2 * rho)
    assert fits(samples, sigma)
    assert not fits(samples, sigma * 0.87)
    assert not fits(samples, sigma * 1.15)


def test_samples_are_never_repeated():
    samples = noise.draw(50) + noise.draw(50)
    assert len(set(samples)) == 100


@settings(derandomize=True, deadline=None)
@given(st.fractions(Fraction(1, 10**8), 10**100))
def test_sensitivity_on_the_samplers_grid_costs_at_most_rho(rho):
    steps = Gaussian(rho)._steps + Fraction(sqrt(MAX_ENTRIES_PER_PERSON))
    assert rho * Fraction(999, 1000) < steps**2 / (2 * noise.SCALE**2) <= rho
