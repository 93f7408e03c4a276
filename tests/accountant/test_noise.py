"""Noise has no seed, so each check passes by chance except about once in a billion runs."""

from fractions import Fraction
from math import sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pgveil.accountant.mechanisms import noise
from pgveil.accountant.mechanisms.noise import Gaussian, Laplace
from pgveil.model.release import MAX_ENTRIES_PER_PERSON, MAX_GROUPS_PER_PERSON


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


def fits_laplace(samples, scale):
    size = stats.gamma(len(samples)).cdf(np.abs(samples).sum() / scale)
    return 1e-10 < size < 1 - 1e-10 and stats.kstest(samples, stats.laplace(0, scale).cdf).pvalue > 1e-10


@pytest.mark.parametrize("rho", [Fraction(1, 10**6), Fraction(2294, 10**5)])
def test_laplace_noise_has_the_scale_that_its_epsilon_implies_and_no_other(rho):
    laplace, scale = Laplace(rho), 1 / sqrt(2 * rho)
    samples = np.array(laplace.release([300] * 20_000, sensitivity=100)) - 3
    assert (laplace.epsilon, laplace.sigma) == pytest.approx((1 / scale, sqrt(2) * scale), rel=1e-4)
    assert fits_laplace(samples, scale)
    assert not fits_laplace(samples, scale * 0.87)
    assert not fits_laplace(samples, scale * 1.15)


def test_gaussian_noise_of_the_same_mean_size_does_not_pass_for_laplace_noise():
    assert not fits_laplace(np.array(noise.draw(30_000)), noise.SCALE * sqrt(2 / np.pi))


@pytest.mark.parametrize("draw", [noise.draw, noise.draw_laplace])
def test_samples_are_never_repeated(draw):
    samples = draw(50) + draw(50)
    assert len(set(samples)) == 100


@settings(derandomize=True, deadline=None)
@given(st.fractions(Fraction(1, 10**8), 10**100))
def test_sensitivity_on_the_samplers_grid_costs_at_most_rho(rho):
    steps = Gaussian(rho)._steps + Fraction(sqrt(MAX_ENTRIES_PER_PERSON))
    assert rho * Fraction(999, 1000) < steps**2 / (2 * noise.SCALE**2) <= rho


@settings(derandomize=True, deadline=None)
@given(st.fractions(Fraction(1, 10**8), 10**100))
def test_l1_sensitivity_on_the_samplers_grid_costs_at_most_rho(rho):
    epsilon = Fraction(Laplace(rho)._steps + MAX_GROUPS_PER_PERSON, noise.SCALE)
    assert rho * Fraction(999, 1000) < epsilon**2 / 2 <= rho
