"""Guess who lies at the top of a noisy histogram, where noise hides them. Post-processing, and so free."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from pgveil.accountant.measurements import Floats
from pgveil.model.release import bin_edge

_GUESSES = 64
_BODY_BINS, _TAIL_BINS, CROWD_BINS = 12, 16, 24
_STEPS = np.arange(-_BODY_BINS, _TAIL_BINS + 1)
_POWER_LAW = 10  # How much likelier each is taken to be than a curve that bends.

# Parabolas in the logarithm of the count: a power law has no bend, a lognormal a little, a light tail much.
# Those whose mass is still growing far out are left out.
_SHAPES = [
    (slope, bend)
    for slope in (*np.arange(0.05, 1, 0.04), *np.geomspace(1, 8, 20))
    for bend in (0, 0.01, 0.02, 0.03, 0.045, 0.07, 0.1, 0.17, 0.3)
    if slope + 20 * bend > 0.33
]
# The last is the sheer cliff that many real values end in.
_CURVES = np.array([*(np.exp(-slope * _STEPS - bend * _STEPS**2) for slope, bend in _SHAPES), _STEPS == 0])
_PRIOR = np.log([*(1 if bend else _POWER_LAW for _, bend in _SHAPES), 150])
# Where more people have shown no outliers, curves that are still high at eight times the top are unlikely.
_LIGHT_PRIOR = _PRIOR - 8 * (_CURVES[:, _BODY_BINS + 6] > 0.003)

# A curve may hold from any of these depths in the body. The smoother the data, the more they tell.
_WINDOWS = np.array([[0], [2], [4], [8], [_BODY_BINS]]) + _STEPS >= 0
_NO_ROOM = 1e-3  # Not 0, since noise can make any bin the top.
_ROUGHNESS = 0.05  # By which the counts of a smooth body still stray from their curve.


# A second hump above the top: how many bins up, how many wide, and how large beside the people who are seen.
_CROWDS = np.array(list(product(range(3, 19), (0.7, 1.5, 3), (0.02, 0.04, 0.07, 0.12, 0.2, 0.35))))
# How likely one is taken to be among so many σ of people. Among fewer, less of the shape has been seen.
_CROWD_CHANCE, _CROWD_VIEW, _MOST_CHANCE = 0.06, 50, 0.35


def guess_tails(people: Floats, sigma: float, top: int, room: Floats, *, is_light: bool = False) -> Floats:
    """Equally likely guesses, given the histogram, at the people in each bin from `top` up."""
    return np.pad(
        _smooth_tails(people, sigma, top, _CURVES * room, _LIGHT_PRIOR if is_light else _PRIOR),
        ((0, 0), (0, CROWD_BINS - _TAIL_BINS)),
    )


def room_for_whole_numbers(top_bin: int, step: int) -> Floats:
    """By bin around that one, how many it holds for its width. Those up to 1.4 and 2.8 hold none."""
    edges = [bin_edge(top_bin + step * each) for each in range(-_BODY_BINS - 1, _TAIL_BINS + 1)]
    return np.asarray(np.diff(np.floor(edges)) / np.diff(edges)).clip(_NO_ROOM)


def beside_tails(people: Floats, top: int, tails: Floats) -> Floats:
    """The counts from `top` up that those guesses leave unexplained."""
    return np.asarray(np.pad(people, (0, CROWD_BINS))[top : top + CROWD_BINS + 1] - np.median(tails, axis=0))


def guess_crowds(unexplained: Floats, sigma: float, people_seen: float) -> Floats:
    """Likewise, at a second hump. Most guesses have none."""
    centres, widths, sizes = _CROWDS.T[:, :, None]
    shapes = np.exp(-(((np.arange(CROWD_BINS + 1) - centres) / widths) ** 2) / 2)
    crowds = people_seen * sizes * shapes / shapes.sum(axis=1, keepdims=True)
    priors = np.exp(-centres[:, 0] / 8)
    fits = (crowds @ unexplained - (crowds**2).sum(axis=1) / 2) / sigma**2
    chance = min(_MOST_CHANCE, _CROWD_CHANCE * (_CROWD_VIEW * sigma / people_seen) ** 2)
    evidence = np.append(np.log(1 - chance), np.log(chance * priors / priors.sum()) + fits)
    return np.vstack([np.zeros(CROWD_BINS + 1), crowds])[_draw(evidence)]


def _draw(evidence: Floats) -> NDArray[np.intp]:
    """Positions at evenly spread quantiles of the distribution whose logarithm that is."""
    chances = np.exp(evidence - evidence.max()).cumsum()
    return np.asarray(np.searchsorted(chances, (np.arange(_GUESSES) + 0.5) / _GUESSES * chances[-1]))


def _smooth_tails(people: Floats, sigma: float, top: int, curves: Floats, prior: Floats) -> Floats:
    seen = np.pad(people, (_BODY_BINS, _TAIL_BINS))[top : top + len(_STEPS)]
    variance = sigma**2 + (seen.clip(0) + (_ROUGHNESS * seen) ** 2) * (_STEPS <= 0)
    weights = _WINDOWS / variance
    overlap = (weights * seen) @ curves.T
    heights = overlap.clip(0) / (weights @ curves.T**2)  # Least squares, by window and curve.
    misfit = (weights @ seen**2)[:, None] - heights * overlap
    # A count outside the window could have been anything up to its size, so explaining it earns that much.
    explained = _WINDOWS @ np.log1p(seen.clip(0) / variance**0.5)
    picks = _draw(prior + explained[:, None] - misfit / 2)
    tails: Floats = heights.ravel()[picks, None] * curves[picks % len(curves), _BODY_BINS:]
    # The clearer the top bin's own count, the less a curve has to say about it.
    tails[:, 0] += (people[top] - tails[:, 0]) * (1 - sigma**2 / variance[_BODY_BINS])
    return tails
