"""Clip each person's totals to their bounds, and add noise."""

from collections.abc import Sequence
from functools import cache
from math import isqrt
from typing import NamedTuple

from pgveil.accountant.measurements import ClippingBound, Measurement
from pgveil.accountant.mechanisms.noise import Laplace, Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.exact import BinTotals
from pgveil.model.release import L1_SENSITIVITY, SENSITIVITY, UNIT, Contribution, Mechanism

_FACTOR_BITS = 64
CLIPPED_UNIT = UNIT << _FACTOR_BITS  # What someone who is exactly at the bound adds to a clipped total.
CLIPPED_SENSITIVITY = SENSITIVITY << _FACTOR_BITS
CLIPPED_L1_SENSITIVITY = L1_SENSITIVITY << _FACTOR_BITS


class Bounded(NamedTuple):
    """A contribution, with the bound that it is clipped to."""

    contribution: Contribution
    bound: ClippingBound


def clip(entries: Sequence[BinTotals], bounds: Sequence[int]) -> list[int]:
    """One group's totals, with everyone scaled by the least min(1, bound / edge) of their contributions.

    Where entries count their people by sign, someone above the bound adds exactly the bound instead.

    Ensures: over all groups, one person moves each total by at most CLIPPED_SENSITIVITY in L2 norm, since
    they are in one bin of each contribution and no entry is multiplied by more than 2**_FACTOR_BITS.
    Likewise in L1.
    """
    clipped = [0] * len(bounds)
    for entry in entries:
        heights = [bin - bound for bin, bound in zip(entry.bins, bounds, strict=True)]
        excess = max(0, *heights)
        if excess and entry.signs is not None:
            clipped[0] += entry.signs * CLIPPED_UNIT
            continue
        for position, height in enumerate(heights):
            clipped[position] += entry.totals[position] * _factor(excess - height)
    return clipped


@cache
def _factor(bins_below: int) -> int:
    """bin_edge(-bins_below), rounded down onto a grid of _FACTOR_BITS bits."""
    return isqrt((1 << 2 * _FACTOR_BITS) >> bins_below)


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


def measure_totals(
    groups: Sequence[Sequence[BinTotals]], of: Sequence[Bounded], noise: Noise, odometer: Odometer
) -> list[Sequence[Measurement]]:
    """By group, and then by contribution. The contributions share the cost equally."""
    bins, each = [bounded.bound.bin for bounded in of], noise.split(len(of))
    clipped = [clip(entries, bins) for entries in groups]
    by_contribution = [
        measure([totals[position] for totals in clipped], bounded, each, odometer)
        for position, bounded in enumerate(of)
    ]
    return list(zip(*by_contribution, strict=True))


def measure_vectors(
    groups: Sequence[Sequence[BinTotals]], of: Sequence[Bounded], noise: Noise, odometer: Odometer
) -> list[Sequence[Measurement]]:
    """Requires: the contributions have one stated bound, which holds for their joint norm."""
    clipped = [total for entries in groups for total in clip(entries, [0] * len(of))]
    flat = measure(clipped, of[0], noise, odometer)
    return [flat[start : start + len(of)] for start in range(0, len(flat), len(of))]
