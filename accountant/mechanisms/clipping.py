"""Clip each person's totals to their bounds, and add noise."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from math import isqrt
from typing import NamedTuple

from pgveil.accountant.estimates.excess import STRETCH_BINS, turn
from pgveil.accountant.measurements import ClippingBound, Measurement
from pgveil.accountant.mechanisms.centring import clip_centred
from pgveil.accountant.mechanisms.known_keys import flatten
from pgveil.accountant.mechanisms.noise import Gaussian, Laplace, Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.exact import BinTotals
from pgveil.model.release import (
    FACTOR_BITS,
    L1_SENSITIVITY,
    SENSITIVITY,
    UNIT,
    Contribution,
    Mechanism,
    bin_edge,
)

CLIPPED_UNIT = UNIT << FACTOR_BITS  # What someone who is exactly at the bound adds to a clipped total.
CLIPPED_SENSITIVITY = SENSITIVITY << FACTOR_BITS
CLIPPED_L1_SENSITIVITY = L1_SENSITIVITY << FACTOR_BITS


class Bounded(NamedTuple):
    """A contribution, with the bound that it is clipped to."""

    contribution: Contribution
    bound: ClippingBound


def clip(entries: Sequence[BinTotals], bounds: Sequence[int]) -> list[int]:
    """One group's totals, with everyone scaled by the least min(1, bound / edge) of their contributions.

    Where entries count their people by sign, someone above the bound adds exactly the bound instead.

    Ensures: over all groups, one person moves each total by at most CLIPPED_SENSITIVITY in L2 norm, since
    they are in one bin of each contribution and no entry is multiplied by more than 2**FACTOR_BITS.
    Likewise in L1.
    """
    clipped = [0] * len(bounds)
    for entry in entries:
        heights = [bin - bound for bin, bound in zip(entry.bins, bounds, strict=True)]
        above = max(0, *heights)
        if above and entry.signs is not None:
            clipped[0] += entry.signs * CLIPPED_UNIT
            continue
        for position, height in enumerate(heights):
            clipped[position] += entry.totals[position] * _factor(above - height)
    return clipped


def clip_with_excess(entries: Sequence[BinTotals], bound: int) -> list[int]:
    """One group's total of one contribution, and its excess.

    Someone above the bound is scaled down to it, and then turned from the total towards the excess, by an
    angle that tells how far above it they were.

    Ensures: over all groups, one person moves the two together by at most CLIPPED_SENSITIVITY in L2 norm.
    Someone is short of their bin's edge by under 30%, which leaves their excess between 0 and the edge's.
    """
    total = excess = 0
    for entry in entries:
        above = entry.bins[0] - bound
        to_total, to_excess = _turned(min(above, STRETCH_BINS))
        if above <= 0 or entry.signs is None:
            total, excess = total + entry.totals[0] * to_total, excess + entry.totals[0] * to_excess
            continue
        # Each counts in the total as if at the bin's edge. The excess takes what they are short of that.
        at_edge = entry.signs * UNIT
        short = at_edge - entry.totals[0] if above <= STRETCH_BINS else 0
        total += at_edge * to_total
        excess += at_edge * to_excess - short * _factor(max(0, STRETCH_BINS - above))
    return [total, excess]


@cache
def _factor(bins_below: int) -> int:
    """bin_edge(-bins_below), rounded down onto a grid of FACTOR_BITS bits."""
    return isqrt((1 << 2 * FACTOR_BITS) >> bins_below)


@cache
def _turned(bins_above: int) -> tuple[int, int]:
    """Ensures: its norm is at most 2**FACTOR_BITS."""
    length = _factor(max(0, -bins_above))
    to_excess = int(turn(bin_edge(bins_above))[1] * length)
    return isqrt(length**2 - to_excess**2), to_excess


def measure(clipped: Sequence[int], of: Bounded, noise: Noise, odometer: Odometer) -> list[Measurement]:
    """Add noise to one clipped total for each group. Ensures: `noise.rho`-zCDP."""
    if isinstance(noise, Laplace):
        law, sensitivity = Mechanism.LAPLACE, CLIPPED_L1_SENSITIVITY
    else:
        law, sensitivity = Mechanism.GAUSSIAN, CLIPPED_SENSITIVITY
    size = of.bound.size * (sensitivity / CLIPPED_UNIT)
    sigma = noise.sigma * size
    noisy = odometer.add_noise(noise, clipped, sensitivity)
    return [Measurement(value * size, sigma, of.bound, of.contribution, law) for value in noisy]


def has_excess(contributions: Sequence[Contribution], noise: Noise) -> bool:
    """Of a measure of totals. Nobody is above a bound that is stated, and a turn lengthens the L1 norm."""
    return isinstance(noise, Gaussian) and len(contributions) == 1 and contributions[0].grid is not None


def measure_totals(
    groups: Sequence[Sequence[BinTotals]],
    flat_zones: Sequence[int],
    of: Sequence[Bounded],
    noise: Noise,
    odometer: Odometer,
) -> list[list[Measurement]]:
    """By contribution, and then by group. The contributions share the cost equally.

    Requires: there are no flat zones under Laplace noise.
    """
    bins = [each.bound.bin for each in of]

    def flat_and_noisy(clipped: Iterable[Sequence[int]], bounded: Bounded) -> list[Measurement]:
        flat = (
            flatten(each, zone * CLIPPED_SENSITIVITY) for each, zone in zip(clipped, flat_zones, strict=True)
        )
        return measure(list(chain.from_iterable(flat)), bounded, noise.split(len(of)), odometer)

    if has_excess([each.contribution for each in of], noise):
        ends = of[0].bound.ends
        pairs = (clip_centred(each, ends) if ends else clip_with_excess(each, bins[0]) for each in groups)
        noisy = flat_and_noisy(pairs, of[0])
        return [
            [
                total._replace(excess=excess.value)
                for total, excess in zip(noisy[::2], noisy[1::2], strict=True)
            ]
        ]
    clipped = [clip(entries, bins) for entries in groups]
    return [flat_and_noisy(([totals[at]] for totals in clipped), bounded) for at, bounded in enumerate(of)]


def measure_vectors(
    groups: Sequence[Sequence[BinTotals]], of: Sequence[Bounded], noise: Noise, odometer: Odometer
) -> list[Sequence[Measurement]]:
    """Requires: the contributions have one stated bound, which holds for their joint norm."""
    clipped = [total for entries in groups for total in clip(entries, [0] * len(of))]
    flat = measure(clipped, of[0], noise, odometer)
    return [flat[start : start + len(of)] for start in range(0, len(flat), len(of))]
