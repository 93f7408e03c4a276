"""Allow for large people whom the histogram did not show. Post-processing, and so free.

Crowds of many sizes and heights are weighed by three witnesses: the histogram's bins, the excess, and
counts of the people who are far above the top. docs/bounds.md has the reasons.
"""

from itertools import product
from math import hypot, log
from typing import NamedTuple

import numpy as np

from pgveil.accountant.estimates.excess import STRETCH, Surprise, turn
from pgveil.accountant.estimates.tails import CROWD_BINS
from pgveil.accountant.measurements import Beyond, ClippingBound, Floats, LearnedBound, Tail
from pgveil.model.release import bin_edge

# How many bins above the top a crowd lies, and how many it is wide.
_PLACES = np.array(list(product((1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18), (0.7, 1.5, 3))))
_SHAPES = np.exp(-(((np.arange(1, CROWD_BINS + 1) - _PLACES[:, :1]) / _PLACES[:, 1:]) ** 2) / 2)
_SHAPES /= _SHAPES.sum(axis=1, keepdims=True)
_SIZES = bin_edge(1) ** np.arange(-3, 9)  # In σ of the histogram.

# The chance of a crowd of one of those sizes in each place, before anything is seen.
_CHANCES = 0.06 / 48 * np.where(_PLACES[:, :1] > 6, 2, 1)
# It falls off below and above these shares of all people, and above this multiple of their mass.
_SMALL, _LARGE, _HEAVY = 0.05, 0.25, 3
_POOR_VIEW, _MOST_FOR_VIEW = 45, 2.5  # It rises below so many σ of people, up to this factor.
_OF_FAMILIAR = 0.003  # And it falls by this one where earlier spans of time have shown no crowd.
_COVERED = 0.93
_OWN_TAIL = 1.5  # A crowd that is surely there may have a tail that holds this much more again.

# A faint tail beyond a cliff has at most this share of the people, and is allowed for among this many σ.
_FAINT, _FEW = 0.015, 300

_NOTABLE = 0.025  # The share of the people in a crowd that is worth a count of its own.
_CLIFF = 0.5  # A top that fades less than this has no tail to speak of.
_BEYOND_DOUBT, _CLEARLY, _RULED_OUT, _WOULD_SHOW = 12, 4, 2.5, 1.5  # In σ.
_SPOILS, _IN_QUESTION = 0.2, 0.03  # A loss of this share of the mass, and the chance of one.


class _Crowds(NamedTuple):
    """By shape and size."""

    evidence: Floats  # The logarithm of its odds against there being none.
    heaviness: Floats  # What its mass has taken off that.
    losses: Floats  # In bounds.


def unseen_loss(learned: LearnedBound, bound: ClippingBound, surprise: Surprise, reach: float) -> float:
    """A high guess at what all totals together lack. A norm of 1 comes to `reach` over all of them."""
    assert learned.tail is not None
    taken, crowds = STRETCH * max(0, surprise.taken), _weigh(learned, bound, surprise, reach)
    of_crowd = _high_guess(
        (crowds.losses - taken).clip(0).ravel(), crowds.evidence.ravel(), crowds.heaviness.ravel()
    )
    return max(of_crowd, _faint_loss(learned.tail, learned.people, surprise) - taken) * bound.size


def _weigh(learned: LearnedBound, bound: ClippingBound, surprise: Surprise, reach: float) -> _Crowds:
    tail = learned.tail
    assert tail is not None
    counts, norms = _SIZES * tail.sigma, bin_edge(1) ** (np.array(tail.bins[1:]) - tail.bins.step / 2)
    heaviness = np.log1p((np.outer(_SHAPES @ norms, counts) / learned.mass / _HEAVY) ** 2)
    evidence = _prior(learned.people / tail.sigma, heaviness, tail.fading)
    evidence += log(_OF_FAMILIAR) if tail.is_familiar else 0
    evidence += _fit(_SHAPES @ tail.unexplained[1:], (_SHAPES**2).sum(axis=1), counts, tail.sigma)
    for beyond in (tail.far, tail.giants):
        if counted := beyond.counted:
            shares, sigma = _shares_from(tail, beyond), hypot(counted.sigma, beyond.doubt)
            evidence += _fit(shares * (counted.value - beyond.expected), shares**2, counts, sigma)
    in_bounds = (norms - sum(bound.ends or (0, 0)) / 2) / bound.size
    to_total, to_excess = np.array([turn(each) for each in in_bounds.tolist()]).T
    excess = _SHAPES @ to_excess * reach
    # People in the tail can be in far more groups than was foreseen, which is no sign of a crowd.
    of_reach = learned.excess_ratio * learned.mass / bin_edge(learned.bin) * (reach - 1) * tail.fading
    evidence += _fit(excess * surprise.people, excess**2, counts, hypot(surprise.sigma, 2 * of_reach))
    return _Crowds(evidence, heaviness, np.outer(_SHAPES @ (in_bounds - to_total).clip(0) * reach, counts))


def _shares_from(tail: Tail, beyond: Beyond) -> Floats:
    """By shape, of a crowd's people."""
    return np.asarray(_SHAPES[:, tail.bins.index(beyond.bin) - 1 :].sum(axis=1))


def is_settled(learned: LearnedBound, noise: float) -> bool:
    """Whether a closer count of those far above the top would tell little. `noise` is the whole excess's."""
    assert learned.tail is not None
    counted = learned.tail.far.counted
    if learned.tail.is_familiar and counted is None:
        return True
    crowd = _NOTABLE * learned.people
    of_forecast = learned.excess_ratio_sigma * learned.mass / bin_edge(learned.bin)
    of_excess = hypot(noise, of_forecast)
    if counted is None:  # A tail that is heavier than was guessed would pass for a crowd.
        return crowd > _BEYOND_DOUBT * noise and learned.tail.fading < _CLIFF
    if crowd - (counted.value - learned.tail.far.expected) > _RULED_OUT * counted.sigma:
        return True
    return crowd * hypot(1 / of_excess, 1 / counted.sigma) > _CLEARLY


def may_have_giants(learned: LearnedBound, bound: ClippingBound, surprise: Surprise, sigma: float) -> bool:
    """Whether a crowd that would spoil the figure is in question, and a count with that noise could tell."""
    tail = learned.tail
    assert tail is not None
    if tail.giants.counted and tail.giants.counted.sigma < 2 * sigma:
        return False
    crowds = _weigh(learned, bound, surprise, 1)
    odds = np.exp(crowds.evidence.clip(max=50))
    would_show = np.outer(_shares_from(tail, tail.giants), _SIZES * tail.sigma) > _WOULD_SHOW * sigma
    spoils = crowds.losses * bound.size > _SPOILS * learned.mass
    return bool(odds[would_show & spoils].sum() / (1 + odds.sum()) > _IN_QUESTION)


def _prior(view: float, heaviness: Floats, fading: float) -> Floats:
    """By shape and size, the logarithm of a crowd's odds against there being none.

    `view` is the number of people, in σ. Among fewer, less of their shape has been seen.
    """
    of_people, by_view = _SIZES / view, min(max(1, _POOR_VIEW / view) ** 2, _MOST_FOR_VIEW)
    # Beyond a fading top, a few more people are likelier to be its tail than a crowd.
    by_size = np.minimum(1, of_people / _SMALL) ** (1 + fading) / (1 + (of_people / _LARGE) ** 2)
    chances = _CHANCES * by_view * by_size * np.exp(-heaviness)
    return np.asarray(np.log(chances / (1 - chances.sum())))


def _fit(overlaps: Floats, squares: Floats, counts: Floats, sigma: float) -> Floats:
    """Likewise, of how much likelier what was seen is with the crowd than without."""
    return np.asarray((np.outer(overlaps, counts) - np.outer(squares, counts**2) / 2) / sigma**2)


def _high_guess(losses: Floats, evidence: Floats, heaviness: Floats) -> float:
    chance = 1 - 1 / (1 + np.exp(evidence.clip(max=50)).sum())
    if chance <= 1 - _COVERED:
        return 0
    # Heavy crowds are rare. But once there surely is a crowd, the margin must allow for any weight.
    order, evidence = np.argsort(losses), evidence + chance**4 * heaviness
    weights = np.exp(evidence[order] - evidence.max()).cumsum()
    place = np.searchsorted(weights, (1 - (1 - _COVERED) / chance) * weights[-1])
    return float(losses[order[place]] * (1 + _OWN_TAIL * chance**2))


def _faint_loss(tail: Tail, people: float, surprise: Surprise) -> float:
    """In bounds. A fading top has its smooth tail for this. Beyond a cliff, only the excess tells."""
    if tail.is_familiar:
        return 0
    excess = min(_FAINT * people, max(0, surprise.people) + surprise.sigma)
    return STRETCH * excess * (1 - tail.fading**3) * min(1, _FEW * surprise.sigma / people) ** 2
