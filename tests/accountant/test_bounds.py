"""The rule is post-processing, so most of these tests hand it a census with seeded noise."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from pgveil.accountant.bounds import NoisyCensus, choose_bound, take_census
from pgveil.accountant.noise import Gaussian
from pgveil.model.release import ZERO_CELL, edge

GRID = range(ZERO_CELL + 1, 260)
SIGMA = 4.67  # Of a whole statement at ε = 1.
SHAPES = {
    "heavy tail": lambda random, n: random.lognormal(0, 1.5, n),
    "uniform": lambda random, n: random.uniform(0, 1e6, n),
    "tiny": lambda random, n: random.gamma(5, 1e-9, n),
}


def cells_of(norms):
    return np.ceil(2 * np.log2(norms)).astype(int)


def noisy_census(random, norms):
    exact = np.bincount(cells_of(norms) - GRID[0], minlength=len(GRID))
    return NoisyCensus(GRID, exact + random.normal(0, 2 * SIGMA, len(GRID)), 2 * SIGMA)


@pytest.mark.parametrize("people", [1000, 20_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_error_of_a_sum_is_under_twice_that_of_the_best_fixed_bound(shape, people):
    random = np.random.default_rng(1)
    norms, sigma = SHAPES[shape](random, people), SIGMA / np.sqrt(0.75)
    fixed = np.quantile(norms, 1 - np.geomspace(1e-6, 0.5, 50))
    best = min(np.hypot(np.maximum(norms - bound, 0).sum(), bound * SIGMA) for bound in fixed)
    errors = []
    for _ in range(200):
        bound = edge(choose_bound(noisy_census(random, norms), sigma).cell)
        loss = (norms * (1 - np.minimum(1, bound / 2 ** (cells_of(norms) / 2)))).sum()
        errors.append(np.hypot(loss, bound * sigma))
    assert np.sqrt(np.mean(np.square(errors))) < 2 * best


def test_noise_alone_gives_no_bound():
    random = np.random.default_rng(2)
    assert not any(choose_bound(noisy_census(random, np.ones(3)), SIGMA) for _ in range(1000))


def test_a_distant_crowd_of_large_contributors_is_not_clipped():
    random = np.random.default_rng(3)
    norms = np.concatenate([np.ones(10_000), np.full(300, 1e6)])
    assert 1e6 <= edge(choose_bound(noisy_census(random, norms), SIGMA).cell) <= 3e6


def test_every_cell_gets_noise_and_nobody_falls_off_the_grid():
    people = Counter({-500: 1000, 2: 2000, 500: 3000, ZERO_CELL: 4000})
    census = take_census(people, range(5), Gaussian(Fraction(1, 2)))
    assert census.people == pytest.approx([1000, 0, 2000, 0, 3000], abs=7)
    assert all(count != round(count) for count in census.people)


@pytest.mark.parametrize("sigma", [1e-3, 1e-5, 1e-50])
@pytest.mark.parametrize("largest", [[], [3e7], [1e3, 1e20]])
@pytest.mark.parametrize("clamped", [False, True])
def test_with_negligible_noise_nobody_is_clipped(sigma, largest, clamped):
    random = np.random.default_rng(4)
    cells = cells_of(np.concatenate([random.lognormal(0, 1.5, 5000), largest]))
    people = np.bincount(cells - GRID[0], minlength=len(GRID)) + random.normal(0, sigma, len(GRID))
    assert (
        choose_bound(NoisyCensus(GRID, people, sigma), sigma, groups=1000, clamped=clamped).cell
        == cells.max()
    )


def test_a_grid_of_paired_cells_counts_each_person_once_in_the_cell_above_them():
    census = take_census(
        {-9: 100, 1: 200, 2: 300, 3: 400, 99: 500}, range(0, 7, 2), Gaussian(Fraction(10**6))
    )
    assert census.people == pytest.approx([100, 500, 400, 500], abs=0.1)
