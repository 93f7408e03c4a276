"""Earlier histograms stand in for a new one only where they fit it."""

import numpy as np
import pytest

from pgveil.accountant.estimates.history import History, is_model, is_novel, sharpened
from pgveil.accountant.measurements import NoisyHistogram

GRID = range(60)
HUMP = np.array([1, 3, 8, 16, 26, 27, 15, 4]) / 100


def histogram(people, sigma, seed, start=20, shape=HUMP):
    counts = np.random.default_rng(seed).normal(0, sigma, len(GRID))
    counts[start : start + len(shape)] += people * shape
    return NoisyHistogram(GRID, counts, sigma)


MODELS = [histogram(90_000, 50, start, start) for start in (17, 20, 23)]


def test_the_model_with_the_same_shape_lends_its_clarity():
    found = [sharpened(histogram(5000, 100, seed), History(models=MODELS)) for seed in range(50)]
    sharp = [each for each in found if each]
    assert len(sharp) > 40
    assert all(
        each.sigma < 10 and each.people[20:28] == pytest.approx(5000 * HUMP, rel=0.3) for each in sharp
    )


@pytest.mark.parametrize(
    "fresh",
    [
        {"people": 5000, "sigma": 100, "start": 21},
        {"people": 5000, "sigma": 100, "shape": np.concatenate([HUMP, np.zeros(6), [0.2]])},
        {"people": 500, "sigma": 100},
    ],
    ids=["one bin higher", "with a crowd above", "too noisy to tell"],
)
def test_people_who_may_differ_from_every_model_keep_their_own_histogram(fresh):
    assert not any(sharpened(histogram(seed=seed, **fresh), History(models=MODELS)) for seed in range(50))


def test_neither_a_heavy_tail_nor_a_poor_view_is_a_model():
    assert all(map(is_model, MODELS))
    assert not is_model(histogram(90_000, 5, 1, shape=0.4 * 0.6 ** np.arange(20)))
    assert not is_model(histogram(3000, 50, 1))


def test_only_a_new_shape_or_a_far_clearer_one_is_worth_keeping():
    assert not is_novel(histogram(60_000, 50, 1), MODELS)
    assert is_novel(histogram(60_000, 50, 1, start=30), MODELS)
    assert is_novel(histogram(90_000, 50, 1), [histogram(9000, 50, 2)])
