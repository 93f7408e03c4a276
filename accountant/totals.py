"""Clip totals to their bounds, and add noise."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache, lru_cache
from math import erfc, isqrt, log, sqrt
from typing import NamedTuple

from pgveil.accountant.noise import Laplace, Noise
from pgveil.model.release import L1_SENSITIVITY, SENSITIVITY, UNIT, ZERO_CELL, edge

_FACTOR_BITS = 64
CLIPPED_SENSITIVITY = SENSITIVITY << _FACTOR_BITS
CLIPPED_L1_SENSITIVITY = L1_SENSITIVITY << _FACTOR_BITS

Entries = Sequence[Sequence[int]]


class Limit(NamedTuple):
    """The bound that a part is clipped to."""

    cell: int
    unit: float = 1
    guessed: bool = False  # None could be learned, so a figure made with it can be far off.

    @property
    def size(self) -> float:
        """In the part's own terms."""
        return 0.0 if self.cell == ZERO_CELL else edge(self.cell) * self.unit


class Estimate(NamedTuple):
    value: float
    sigma: float
    trusted: bool = True
    laplace: bool = False
    loss: float = 0.0  # What clipping is thought to have taken off,
    doubt: float = 0.0  # and the deviation of that.

    def reach(self, sigmas: float) -> float:
        """What its noise passes as rarely as Gaussian noise passes that many σ."""
        return self.sigma * (-log(erfc(sigmas / sqrt(2))) / sqrt(2) if self.laplace else sigmas)


def clip(entries: Entries, bounds: Sequence[int]) -> list[int]:
    """One group's totals, with everyone scaled by min(1, bound / edge) for the part where that is least.

    Where entries count their people by sign, someone above the bound adds exactly the bound instead.

    Ensures: over all groups, one person moves each total by at most CLIPPED_SENSITIVITY in L2 norm, since
    they are in one cell of each part and no entry is multiplied by more than 2**_FACTOR_BITS. Likewise in L1.
    """
    totals = [0] * len(bounds)
    for entry in entries:
        heights = [cell - bound for cell, bound in zip(entry, bounds, strict=False)]
        excess = max(0, *heights)
        if excess and (signs := entry[2 * len(bounds) :]):
            totals[0] += signs[0] * (UNIT << _FACTOR_BITS)
            continue
        for part, height in enumerate(heights):
            totals[part] += entry[len(bounds) + part] * _factor(excess - height)
    return totals


@cache
def _factor(cells_below: int) -> int:
    """edge(-cells_below), rounded down onto a grid of _FACTOR_BITS bits."""
    return isqrt((1 << 2 * _FACTOR_BITS) >> cells_below)


@lru_cache(maxsize=1024)
def worth(cell: int, limit: Limit) -> int:
    """What one counted value adds, on the scale of `clip`, for someone whose norm is in that cell."""
    return int(UNIT * _factor(max(0, cell, limit.cell)) / Fraction(limit.unit))


def count_kept(entries: Entries, limit: Limit) -> int:
    """One group's distinct values, once each person keeps only as many as the bound allows.

    Ensures: what one person keeps has a norm of at most the bound, and only that can be new.
    """
    return sum(values for cell, values in entries if cell <= limit.cell) * worth(limit.cell, limit)


def add_noise(exact: Sequence[int], limit: Limit, noise: Noise, trusted: bool = True) -> list[Estimate]:
    laplace = isinstance(noise, Laplace)
    sensitivity = CLIPPED_L1_SENSITIVITY if laplace else CLIPPED_SENSITIVITY
    size = limit.size * (sensitivity / (UNIT << _FACTOR_BITS))
    sigma = noise.sigma * size
    return [Estimate(value * size, sigma, trusted, laplace) for value in noise.release(exact, sensitivity)]


def estimate_totals(groups: Sequence[Entries], limits: Sequence[Limit], noise: Noise) -> list[list[Estimate]]:
    """By part, and then by group."""
    clipped = [clip(entries, [limit.cell for limit in limits]) for entries in groups]
    trusted, each = not any(limit.guessed for limit in limits), noise.split(len(limits))
    return [
        add_noise([totals[at] for totals in clipped], limit, each, trusted) for at, limit in enumerate(limits)
    ]


def estimate_vectors(
    groups: Sequence[Entries], limits: Sequence[Limit], noise: Noise
) -> list[Sequence[Estimate]]:
    """Requires: the parts have one stated bound, which holds for their joint norm."""
    flat = add_noise(
        [total for entries in groups for total in clip(entries, [0] * len(limits))], limits[0], noise
    )
    return [flat[start : start + len(limits)] for start in range(0, len(flat), len(limits))]


def estimate_distinct(groups: Sequence[Entries], limit: Limit, noise: Noise) -> list[Estimate]:
    return add_noise([count_kept(entries, limit) for entries in groups], limit, noise, not limit.guessed)
