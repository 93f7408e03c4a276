"""Give back what lies above a bound C, up to STRETCH times C. docs/bounds.md has the reasons.

A total is measured with an *excess*. Total + STRETCH * excess is the total under the bound STRETCH * C,
with that bound's noise. But the excess is mostly foreseeable, from the histogram and from the other groups,
so each group's own measurement of it is trusted only as far as it has to be.
"""

from collections.abc import Sequence
from math import asin, atan, cos, hypot, inf, sin
from typing import NamedTuple

import numpy as np

from pgveil.accountant.measurements import Floats, LearnedBound, Measurement, Tail
from pgveil.model.release import bin_edge

STRETCH_BINS = 4
STRETCH = bin_edge(STRETCH_BINS)

# How far groups' excess ratios may differ, as a share of the ratio. Each is as likely, before they are seen.
_DIFFERENCES = np.array([0.005, 0.015, 0.04, 0.08, 0.13, 0.2, 0.3, 0.6])
_WITH_A_TAIL = 0.2  # The least, where the counts fade out and the tail may be heavy.
# The shares that are far from what is foreseen, before they are seen: of groups, and of all groups together.
_OUTLIERS, _WRONG_FORECASTS = 0.06, 0.01
# One day is seldom the home of the large people, as one department can be. And a light tail has none.
_RARE_OUTLIERS = 0.005
# The powers of its people's mean total with which a group's excess ratio may grow. Each is as likely.
_POWERS = np.array([0, 1, 1.5, 2])
_STANDS_OUT = 2.5  # In σ, for that mean to differ from everyone's.
_LEAST_TILT = 0.5  # A group with a low mean can still have a tail of its own.


def turn(size: float) -> tuple[float, float]:
    """A unit vector (x, y), where x + STRETCH * y is that many bounds, kept between 1 and STRETCH."""
    angle = asin(min(size, STRETCH) / hypot(1, STRETCH)) - atan(1 / STRETCH) if size > 1 else 0
    return cos(angle), sin(angle)


def differences(fading: float, *, is_light: bool) -> Floats:
    return np.asarray(np.maximum(_DIFFERENCES, 0 if is_light else _WITH_A_TAIL * fading**2))


class Surprise(NamedTuple):
    """How much more excess there is in all than the histogram let expect."""

    people: float = 0  # In bounds.
    sigma: float = inf
    taken: float = 0  # How much of it the estimates have taken in.


class Excess(NamedTuple):
    value: Floats  # By group.
    variance: Floats
    trust: Floats  # How far it follows the group's own measurement, and not its total.
    surprise: Surprise = Surprise()


def first_surprise(measured: Measurement, bound: LearnedBound) -> Surprise:
    """Of a lone total that is only partly measured, whichever side its large people are on."""
    kept, size = bound.mass / (1 + STRETCH * bound.excess_ratio), measured.bound.size
    sigma = hypot(measured.sigma, bound.excess_ratio_sigma * kept)
    return Surprise((abs(measured.excess or 0) - bound.excess_ratio * kept) / size, sigma / size)


def estimate_excess(
    measured: Sequence[Measurement],
    masses: Floats,
    bound: LearnedBound,
    reach: float,
    weights: Sequence[Measurement],
    *,
    is_signed: bool,
    is_series: bool,
) -> Excess:
    """Empirical Bayes. `masses` are what the totals would be if their values did not cancel."""
    totals, excesses = np.array([(each.value, each.excess) for each in measured]).T
    groups, noise, sizes = len(measured), measured[0].sigma ** 2, abs(totals)
    signs = np.copysign(np.ones(groups), totals if is_signed else totals.sum())
    in_all, cancelled = max(sizes.sum(), noise**0.5), (masses - sizes).clip(0)
    foreseen = (bound.excess_ratio_sigma * in_all) ** 2 + (bound.excess_ratio * cancelled.sum()) ** 2 / groups
    beyond = float(signs @ excesses - bound.excess_ratio * in_all)
    overall = _shrink(np.array([beyond]), np.array([foreseen]), groups * noise, _WRONG_FORECASTS, is_signed)
    ratio = max(-inf if is_signed else 0, bound.excess_ratio + overall.value[0] / in_all)
    deviation, size = (foreseen + groups * noise) ** 0.5, measured[0].bound.size
    side = -1 if is_signed and beyond < 0 else 1  # Signed values can have large people on either side.
    surprise = Surprise(side * beyond / size, deviation / size, side * float(overall.value[0]) / size)
    if groups == 1:
        return Excess(ratio * totals, overall.variance, overall.trust, surprise)
    chance = bound.excess_chance * masses * measured[0].bound.size / max(1, reach) + (ratio * cancelled) ** 2
    assert bound.tail is not None
    tilts = _tilts(sizes, noise**0.5, () if is_signed else weights)
    tilt, variance = _best_fit(
        signs * excesses, ratio * sizes, tilts, chance, abs(ratio) * masses, noise, bound.tail
    )
    deviations = signs * excesses - ratio * sizes * tilt
    own = _shrink(
        deviations,
        variance,
        noise,
        _RARE_OUTLIERS if is_series or bound.tail.is_light else _OUTLIERS,
        is_signed,
    )
    value = ratio * sizes * tilt + own.value
    of_ratio = overall.variance * ((1 - own.trust) * sizes * tilt / in_all) ** 2
    return Excess(
        signs * (value if is_signed else value.clip(0)), own.variance + of_ratio, own.trust, surprise
    )


def _tilts(sizes: Floats, sigma: float, weights: Sequence[Measurement]) -> Floats:
    """By power and group, its excess ratio beside everyone's. The large people raise their group's mean."""
    people = np.array([max(0, each.value) for each in weights])
    if not (people.sum() and sizes.sum()):
        return np.ones((1, len(sizes)))
    mean = sizes.sum() / people.sum()
    noise, more = hypot(weights[0].sigma, sigma / mean), sizes / mean - people  # Both in usual people.
    more *= 1 - 1 / np.maximum(1, (more / noise / _STANDS_OUT) ** 2)
    tilts = (1 + more / (people + weights[0].sigma / 3)) ** _POWERS[:, None]
    return np.asarray(tilts * sizes.sum() / (tilts @ sizes)[:, None]).clip(_LEAST_TILT)


def _best_fit(
    excesses: Floats, usual: Floats, tilts: Floats, chance: Floats, expected: Floats, noise: float, tail: Tail
) -> tuple[Floats, Floats]:
    """Each group's tilt, and the variance of what is real of its deviation from that.

    The tilts and the differences are weighed by how well they fit.
    """
    apart, raised = differences(tail.fading, is_light=tail.is_light)[:, None, None], tilts.clip(1)
    variances = chance * raised + (apart * expected * raised) ** 2 + noise  # By difference, power and group.
    fits = -(np.log(variances) + (excesses - usual * tilts) ** 2 / variances).sum(axis=2) / 2
    chances = np.exp(fits - fits.max())
    chances /= chances.sum()
    tilt = chances.sum(axis=0) @ tilts
    within = 1 / np.tensordot(chances, 1 / variances) - noise
    return tilt, within.clip(0) + chances.sum(axis=0) @ (usual * (tilts - tilt)) ** 2


def _shrink(measured: Floats, variance: Floats, noise: float, outliers: float, is_signed: bool) -> Excess:
    """What is real of deviations, most of which have that variance, while about that share are outliers."""
    usual, outlying = variance + noise, variance + np.maximum(16 * noise, measured**2) + noise
    odds = np.sqrt(usual / outlying) * np.exp((measured**2 / 2 * (1 / usual - 1 / outlying)).clip(max=200))
    if not is_signed:  # An excess cannot be far below a small forecast.
        odds *= (measured > 0) | (measured**2 > 25 * usual)
    share = np.full(len(measured), outliers)
    for _ in range(8):  # Expectation-maximisation, with the usual share as ten more observations.
        chances = share * odds / (share * odds + 1 - share)
        # Each goes by the others, or a lucky one would vouch for itself.
        share = (chances.sum() - chances + 10 * outliers) / (len(measured) + 9)
    low, high = 1 - noise / usual, 1 - noise / outlying
    trust = low + chances * (high - low)
    notable = (chances - 0.05).clip(0) / 0.95  # A margin may miss once in twenty.
    variance = (low + notable * (high - low)) * noise + notable * (1 - notable) * (
        (high - low) * measured
    ) ** 2
    return Excess(trust * measured, variance, trust)
