"""Learn how much one person may contribute, from a noisy census of people by the norm of their vector.

Only `take_census` sees exact counts. The rest is post-processing: it decides accuracy, never privacy.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgveil.accountant.noise import Gaussian
from pgveil.model.release import ZERO_CELL, edge

Floats = NDArray[np.float64]

# In σ. On the longest grid, empty cells pass the first bar about once in 200,000 censuses.
_CERTAINLY_PEOPLE = 5.8
_PROBABLY_PEOPLE = 3.0

# Tails may thin out by these ratios from cell to cell. At 0.71 their mass would be infinite.
_TAIL_CELLS = 12
_TAIL_DECAYS = np.linspace(0, 0.6, 13)


@dataclass(frozen=True, slots=True)
class Bound:
    cell: int
    unseen: int = 0  # About how many people could lie above it without showing in the census.
    loss: float = 0.0  # The estimated share of all contributions that clipping removes.


@dataclass(frozen=True, slots=True)
class NoisyCensus:
    grid: range
    people: Floats
    sigma: float


def take_census(people_by_cell: Mapping[int, int], grid: range, noise: Gaussian) -> NoisyCensus:
    """Requires: each person is in one cell, and `grid` is public. Ensures: `noise.rho`-zCDP."""
    counts = [0] * len(grid)
    for cell, people in people_by_cell.items():
        if cell != ZERO_CELL:
            counts[min(max(cell, grid[0]), grid[-1]) - grid[0]] += people
    return NoisyCensus(grid, np.array(noise.release(counts, 1)), noise.sigma)


def choose_bound(census: NoisyCensus, noise_cost: float) -> Bound | None:
    """The bound with the least estimated error, or None if the census shows nobody.

    The squared error of a bound C is taken to be (clipping loss)² + (noise_cost * C)².
    """
    top = _last_occupied(census)
    if top is None:
        return None
    people = np.concatenate([census.people[: top + 1], _tail(census, top)])
    edges = np.array([edge(census.grid[0] + index) for index in range(len(people))])
    mass = people * edges * edge(-1) ** 0.5  # A typical norm lies midway up its cell.
    # Each bound C keeps C / edge of every cell above it.
    lost = _sums_above(mass) - edges * _sums_above(mass / edges)
    best = int(np.argmin(lost**2 + (noise_cost * edges) ** 2))
    return Bound(census.grid[0] + best, unseen=round(3 * census.sigma), loss=float(lost[best] / mass.sum()))


def _sums_above(values: Floats) -> Floats:
    return np.append(np.cumsum(values[::-1])[::-1][1:], 0.0)


def _last_occupied(census: NoisyCensus) -> int | None:
    """Find the highest run of cells that noise cannot explain, then follow it up while it stays above."""
    people, anchors = census.people, []
    for width in (1, 2, 4, 8):
        runs = np.convolve(people, np.ones(width))[width - 1 :]
        for start in np.flatnonzero(runs > _CERTAINLY_PEOPLE * census.sigma * width**0.5)[-1:]:
            anchors.append(int(start + np.argmax(people[start : start + width])))
    if not anchors:
        return None
    evidence = (people[max(anchors) :].clip(0) / census.sigma).clip(max=1e3) ** 2 - _PROBABLY_PEOPLE**2
    return max(anchors) + int(np.argmax(np.cumsum(evidence)))


def _tail(census: NoisyCensus, top: int) -> Floats:
    """People above the last occupied cell: geometric tails, each weighted by how well it fits the census."""
    seen = census.people[top + 1 : top + 1 + _TAIL_CELLS]
    tails = census.people[top] * _TAIL_DECAYS[:, None] ** np.arange(1, len(seen) + 1)
    misfit = (((tails - seen) / census.sigma) ** 2).sum(axis=1) / 2
    return np.asarray(np.average(tails, axis=0, weights=np.exp(misfit.min() - misfit)))
