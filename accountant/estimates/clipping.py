"""What clipping has done to each group's total, as far as noisy values tell."""

from collections.abc import Sequence

import numpy as np

from pgveil.accountant.estimates.crowds import unseen_loss
from pgveil.accountant.estimates.excess import STRETCH, estimate_excess
from pgveil.accountant.estimates.margins import TWO_SIDED, Estimate
from pgveil.accountant.measurements import Floats, LearnedBound, Measurement

_CANCELLING = 0.5  # Totals that come to less of their people's mass than this have values of both signs.
_BLIND = 0.3  # The doubt about a total's loss, as a share of it, from which little is known at all.
_ADDED_BACK = 2 / 3  # Of the guess at a light tail's loss, which tends to be high.
_TOP_HEAVY = 0.6  # From this excess ratio on, many of a group's people are past the stretch.


def unclipped(
    measured: Sequence[Measurement],
    bound: LearnedBound,
    weights: Sequence[Measurement],
    shown: float,
    is_series: bool,
) -> list[Estimate]:
    """One contribution's totals. `shown` is the share of all people who are in these groups."""
    totals, sigma = np.array([each.value for each in measured]), measured[0].sigma
    whole, bound = bound, bound.rest or bound  # Far above the others, a total is as large as its rest.
    stretched = 1 + STRETCH * bound.excess_ratio
    kept = bound.mass * (1 - min(bound.loss, 0.9)) / stretched
    is_signed = bool(measured[0].bound.multiple) or _is_signed(measured, kept * shown**2)
    weighed = np.array([each.value for each in weights])
    people = weighed.clip(0) / max(bound.people, weighed.sum()) if weights else None
    masses = _masses(abs(totals), kept, people, is_signed=is_signed)
    # The totals add up to more than the norms where people are in several groups.
    reach = max(float(masses.sum()), sigma) / kept
    loss, loss_noise = bound.loss * bound.mass * reach, bound.loss_noise * bound.mass * reach
    unseen = 0.0
    sigmas, exposures, risks = np.array([each.sigma for each in measured]), masses, np.zeros(len(totals))
    if measured[0].excess is not None:
        excess = estimate_excess(
            measured, masses, bound, reach, weights, is_signed=is_signed, is_series=is_series
        )
        ratios = abs(excess.value) / np.maximum(masses, 3 * sigma)
        totals = totals + STRETCH * excess.value
        sigmas = np.hypot(sigma * (1 + STRETCH * ratios * (1 - excess.trust)), STRETCH * excess.variance**0.5)
        unseen = unseen_loss(whole, measured[0].bound, excess.surprise, max(1, reach))
        # Those past the stretch are most likely in the groups that have many people near it.
        # But a ratio that is small beside everyone's, seen or unseen, singles out no group.
        usual = (bound.excess_ratio / 2) ** 2 + (unseen / STRETCH / max(masses.sum(), sigma)) ** 2
        exposures = masses * (ratios**2 + usual + 1e-12)
        risks = (STRETCH * abs(excess.value) * (ratios - _TOP_HEAVY).clip(0, 1)).clip(
            max=loss + 2 * loss_noise
        )
    shares = exposures / (exposures.sum() or 1)
    # Faster than a square root, since most groups have none of the few largest people.
    chances = bound.loss_chance * bound.mass * (shares * min(1, reach)) ** 0.75
    doubts = np.sqrt((loss_noise * shares) ** 2 + chances**2 + risks**2)
    # What is unseen is already a high guess, so it is as many deviations as a margin has.
    doubts = np.maximum(doubts, unseen / TWO_SIDED * np.maximum(shares, masses / (masses.sum() or 1)))
    # A loss that could be as large as the total could be several times as large.
    doubts *= 1 + ((doubts / np.maximum(masses * stretched, sigma) / _BLIND) ** 4).clip(max=7)
    losses, spreads = np.copysign(loss * shares, totals), masses * (stretched if is_signed else 0)
    if bound.tail and bound.tail.is_light and not is_signed:  # Elsewhere the guess is too poor to add.
        totals, doubts, losses = totals + _ADDED_BACK * losses, np.hypot(doubts, losses / 2), 0 * losses
    columns = zip(
        measured, *(each.tolist() for each in (totals, sigmas, losses, doubts, spreads)), strict=True
    )
    return [
        Estimate.of(each)._replace(value=value, sigma=sigma, loss=loss, loss_sigma=doubt, spread=spread)
        for each, value, sigma, loss, doubt, spread in columns
    ]


def _is_signed(measured: Sequence[Measurement], mass: float) -> bool:
    """Whether the values are clearly of both signs. `mass` is what the totals would otherwise add up to."""
    sigma, numbers = (
        measured[0].sigma,
        [number for each in measured for number in (each.value, each.excess or 0)],
    )
    in_all = sum(abs(each.value) for each in measured)
    return min(numbers) < -4 * sigma < 4 * sigma < max(numbers) or in_all + 2 * sigma < _CANCELLING * mass


def _masses(sizes: Floats, mass: float, shares: Floats | None, *, is_signed: bool) -> Floats:
    """What each total would be if its values did not cancel. `shares` are the groups', of all people."""
    if shares is None:
        return np.maximum(sizes, mass)
    return np.maximum(sizes, mass * (shares if is_signed else np.minimum(shares, sizes / (sizes.sum() or 1))))
