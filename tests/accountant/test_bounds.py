"""The rule is post-processing, so most of these tests hand it a histogram with seeded noise."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from pgveil.accountant.cost import Cost
from pgveil.accountant.estimates.bounds import choose_bound
from pgveil.accountant.measurements import NoisyHistogram
from pgveil.accountant.mechanisms.histogram import noisy_histogram
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.release import ZERO_BIN, bin_edge

PLENTY = Cost(Fraction(10**6), Fraction())
GRID = range(ZERO_BIN + 1, 260)
SIGMA = 4.67  # Of a whole statement at ε = 1.
SHAPES = {
    "heavy tail": lambda random, n: random.lognormal(0, 1.5, n),
    "uniform": lambda random, n: random.uniform(0, 1e6, n),
    "tiny": lambda random, n: random.gamma(5, 1e-9, n),
}


def bins_of(norms):
    return np.ceil(2 * np.log2(norms)).astype(int)


def seeded_histogram(random, norms):
    exact = np.bincount(bins_of(norms) - GRID[0], minlength=len(GRID))
    return NoisyHistogram(GRID, exact + random.normal(0, 2 * SIGMA, len(GRID)), 2 * SIGMA)


@pytest.mark.parametrize("people", [1000, 20_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_error_of_a_sum_is_under_twice_that_of_the_best_fixed_bound(shape, people):
    random = np.random.default_rng(1)
    norms, sigma = SHAPES[shape](random, people), SIGMA / np.sqrt(0.75)
    fixed = np.quantile(norms, 1 - np.geomspace(1e-6, 0.5, 50))
    best = min(np.hypot(np.maximum(norms - bound, 0).sum(), bound * SIGMA) for bound in fixed)
    errors = []
    for _ in range(200):
        bound = bin_edge(choose_bound(seeded_histogram(random, norms), sigma).bin)
        loss = (norms * (1 - np.minimum(1, bound / 2 ** (bins_of(norms) / 2)))).sum()
        errors.append(np.hypot(loss, bound * sigma))
    assert np.sqrt(np.mean(np.square(errors))) < 2 * best


def test_noise_alone_gives_no_bound():
    random = np.random.default_rng(2)
    assert not any(choose_bound(seeded_histogram(random, np.ones(3)), SIGMA) for _ in range(1000))


def test_a_distant_crowd_of_large_contributors_is_not_clipped():
    random = np.random.default_rng(3)
    norms = np.concatenate([np.ones(10_000), np.full(300, 1e6)])
    assert 1e6 <= bin_edge(choose_bound(seeded_histogram(random, norms), SIGMA).bin) <= 3e6


def test_every_bin_gets_noise_and_nobody_falls_off_the_grid():
    people = Counter({-500: 1000, 2: 2000, 500: 3000, ZERO_BIN: 4000})
    histogram = noisy_histogram(people, range(5), Gaussian(Fraction(1, 2)), Odometer(PLENTY))
    assert histogram.people == pytest.approx([1000, 0, 2000, 0, 3000], abs=7)
    assert all(count != round(count) for count in histogram.people)


@pytest.mark.parametrize("sigma", [1e-3, 1e-5, 1e-50])
@pytest.mark.parametrize("largest", [[], [3e7], [1e3, 1e20]])
@pytest.mark.parametrize("clamped", [False, True])
def test_with_negligible_noise_nobody_is_clipped(sigma, largest, clamped):
    random = np.random.default_rng(4)
    bins = bins_of(np.concatenate([random.lognormal(0, 1.5, 5000), largest]))
    people = np.bincount(bins - GRID[0], minlength=len(GRID)) + random.normal(0, sigma, len(GRID))
    assert (
        choose_bound(NoisyHistogram(GRID, people, sigma), sigma, groups=1000, clamped=clamped).bin
        == bins.max()
    )


def test_a_grid_of_paired_bins_counts_each_person_once_in_the_bin_above_them():
    histogram = noisy_histogram(
        {-9: 100, 1: 200, 2: 300, 3: 400, 99: 500},
        range(0, 7, 2),
        Gaussian(Fraction(10**6)),
        Odometer(PLENTY),
    )
    assert histogram.people == pytest.approx([100, 500, 400, 500], abs=0.1)
