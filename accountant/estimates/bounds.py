"""Learn how much one person may contribute, from a noisy histogram of people by the norm of their vector.

docs/bounds.md derives the rule.
"""

from math import hypot

import numpy as np

from pgveil.accountant.estimates.tails import guess_tails
from pgveil.accountant.measurements import LearnedBound, NoisyHistogram
from pgveil.model.release import bin_edge

# In σ. On the longest grid, empty bins pass the first bar about once in 500,000 histograms.
_CERTAINLY_PEOPLE = 6.0
_PROBABLY_PEOPLE = 3.0

_DEEPEST = 24  # Bins below the top of the histogram that a bound may lie.
# Losses larger than the bound are the hardest to estimate, and so worth more noise: this much more, once
# the histogram shows so many σ of people that their tail is more than a guess.
_GIANT_WEIGHT, _CLEAR_VIEW = 8, 600
_SKEW = 3  # A few people's losses pass their mean by this much more than a normal variable would.
_RARE = 0.1  # Where a tail holds fewer people than this, it is too unlikely to allow for.


def people_seen(histogram: NoisyHistogram) -> float:
    return _people_in(histogram, _occupied(histogram))


def _people_in(histogram: NoisyHistogram, bins: range) -> float:
    return max(float(histogram.people[bins].sum()), histogram.sigma) if bins else 0.0


def choose_bound(
    histogram: NoisyHistogram, sigma: float, groups: int = 1, reach: float = 1, *, clamped: bool = False
) -> LearnedBound | None:
    """The bound C with the least expected error, or None if the histogram shows nobody.

    Each of the groups gets noise of deviation sigma * C. A norm of 1 comes to `reach` over all of them.
    """
    if not (bins := _occupied(histogram)):
        return None
    people = _people_in(histogram, bins)
    tails, body = guess_tails(histogram.people, histogram.sigma, bins[-1]), histogram.people[bins[:-1]]
    guesses = np.hstack([np.tile(body, (len(tails), 1)), tails])
    grid = histogram.grid[bins[0]] + histogram.grid.step * np.arange(guesses.shape[1])
    edges, candidates = bin_edge(1) ** grid, grid[max(0, len(body) - _DEEPEST) :]
    norms, bounds = (
        edges * bin_edge(-histogram.grid.step) ** 0.5,
        bin_edge(1) ** candidates,
    )  # Midway up each bin.
    # What one person loses, by bin and bound: a bound C keeps C, or else C / edge of a bin above it.
    each_loses = norms[:, None] * (1 - bounds / (norms if clamped else edges)[:, None]).clip(0)
    losses = (guesses @ each_loses).clip(0)
    likely = guesses.clip(0) * (np.cumsum(guesses[:, ::-1], axis=1)[:, ::-1] > _RARE)
    tail_variance, giants = likely @ each_loses**2, likely @ (each_loses - bounds).clip(0) ** 2
    bias = losses**2 + (_GIANT_WEIGHT * min(1, people / histogram.sigma / _CLEAR_VIEW)) ** 2 * giants
    squared_errors = bias * (reach / groups) ** 2 + tail_variance / groups + (sigma * bounds) ** 2
    # By the logarithm, so that an unlikely heavy tail does not outweigh all the other guesses.
    best = int(np.argmin(np.log(squared_errors).sum(axis=0)))
    # Medians, for the same reason. A normal variable passes its own by one deviation 16% of the time.
    loss, high = np.quantile(losses[:, best], [0.5, 0.84])
    mass = max(float(np.median(guesses.clip(0) @ norms)), norms[len(body)])
    loss_noise = hypot(high - loss, *(histogram.sigma * each_loses[: len(body), best]))
    shares = (
        float(each / mass) for each in (loss, loss_noise, _SKEW * np.median(tail_variance[:, best]) ** 0.5)
    )
    return LearnedBound(int(candidates[best]), round(3 * histogram.sigma), people, mass, *shares)


def _occupied(histogram: NoisyHistogram) -> range:
    """Find the highest run of bins that noise cannot explain, then follow it both ways while it lasts."""
    people, peaks = histogram.people / histogram.sigma, []
    for width in (1, 2, 4, 8, 16):
        runs = np.convolve(people, np.ones(width))[width - 1 :]
        for start in np.flatnonzero(runs > _CERTAINLY_PEOPLE * width**0.5)[-1:]:
            peaks.append(int(start + np.argmax(people[start : start + width])))
    if not peaks:
        return range(0)
    evidence = people[max(peaks) :].clip(0, 1e3) ** 2 - _PROBABLY_PEOPLE**2
    top = max(peaks) + int(np.argmax(np.cumsum(evidence)))
    return range(top - int(np.argmax(np.cumsum(people[top::-1].clip(max=1e3) - 0.5))), top + 1)
