"""Learn how much one person may contribute, from a noisy census of people by the norm of their vector.

Only `take_census` sees exact counts. The rest is post-processing: it decides accuracy, never privacy.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from math import hypot

import numpy as np

from pgveil.accountant.noise import Gaussian
from pgveil.accountant.tails import Floats, guess_tails
from pgveil.model.release import ZERO_CELL, edge

# In σ. On the longest grid, empty cells pass the first bar about once in 500,000 censuses.
_CERTAINLY_PEOPLE = 6.0
_PROBABLY_PEOPLE = 3.0

_DEEPEST = 24  # Cells below the top of the census that a bound may lie.
# Losses larger than the bound are the hardest to estimate, and so worth more noise: this much more, once
# the census shows so many σ of people that their tail is more than a guess.
_GIANT_WEIGHT, _CLEAR_VIEW = 8, 600
_SKEW = 3  # A few people's losses pass their mean by this much more than a normal variable would.
_RARE = 0.1  # Where a tail holds fewer people than this, it is too unlikely to allow for.


@dataclass(frozen=True, slots=True)
class Bound:
    """All but `cell` are estimates. The last three are shares of `mass`."""

    cell: int
    unseen: int = 0  # How many people could lie above it without showing in the census.
    people: float = 0.0
    mass: float = 0.0  # The sum of everyone's norm.
    loss: float = 0.0  # What clipping removes.
    doubt: float = 0.0  # The deviation of `loss` that comes of the census's noise,
    lumps: float = 0.0  # and of the chance of who is in the tail.


@dataclass(frozen=True, slots=True)
class NoisyCensus:
    grid: range
    people: Floats
    sigma: float

    def joined(self, other: "NoisyCensus") -> "NoisyCensus":
        """As good as one census at the cost of both."""
        mine, theirs = self.sigma**-2, other.sigma**-2
        people = self.people + (other.people - self.people) * theirs / (mine + theirs)
        return NoisyCensus(self.grid, people, (mine + theirs) ** -0.5)


def take_census(people_by_cell: Mapping[int, int], grid: range, noise: Gaussian) -> NoisyCensus:
    """Requires: each person is in one cell, and `grid` is public. Ensures: `noise.rho`-zCDP."""
    counts = [0] * len(grid)
    for cell, people in people_by_cell.items():
        if cell != ZERO_CELL:
            counts[min(bisect_left(grid, cell), len(grid) - 1)] += people
    return NoisyCensus(grid, np.array(noise.release(counts, 1)), noise.sigma)


def people_seen(census: NoisyCensus) -> float:
    return _people_in(census, _occupied(census))


def _people_in(census: NoisyCensus, cells: range) -> float:
    return max(float(census.people[cells].sum()), census.sigma) if cells else 0.0


def choose_bound(
    census: NoisyCensus, sigma: float, groups: int = 1, reach: float = 1, *, clamped: bool = False
) -> Bound | None:
    """The bound C with the least expected error, or None if the census shows nobody.

    Each of the groups gets noise of deviation sigma * C. A norm of 1 comes to `reach` over all of them.
    """
    if not (cells := _occupied(census)):
        return None
    people = _people_in(census, cells)
    tails, body = guess_tails(census.people, census.sigma, cells[-1]), census.people[cells[:-1]]
    guesses = np.hstack([np.tile(body, (len(tails), 1)), tails])
    grid = census.grid[cells[0]] + census.grid.step * np.arange(guesses.shape[1])
    edges, candidates = edge(1) ** grid, grid[max(0, len(body) - _DEEPEST) :]
    norms, bounds = edges * edge(-census.grid.step) ** 0.5, edge(1) ** candidates  # Midway up each cell.
    # What one person loses, by cell and bound: a bound C keeps C, or else C / edge of a cell above it.
    each_loses = norms[:, None] * (1 - bounds / (norms if clamped else edges)[:, None]).clip(0)
    losses = (guesses @ each_loses).clip(0)
    likely = guesses.clip(0) * (np.cumsum(guesses[:, ::-1], axis=1)[:, ::-1] > _RARE)
    lumps, giants = likely @ each_loses**2, likely @ (each_loses - bounds).clip(0) ** 2
    bias = losses**2 + (_GIANT_WEIGHT * min(1, people / census.sigma / _CLEAR_VIEW)) ** 2 * giants
    squared_errors = bias * (reach / groups) ** 2 + lumps / groups + (sigma * bounds) ** 2
    # By the logarithm, so that an unlikely heavy tail does not outweigh all the other guesses.
    best = int(np.argmin(np.log(squared_errors).sum(axis=0)))
    # Medians, for the same reason. A normal variable passes its own by one deviation 16% of the time.
    loss, high = np.quantile(losses[:, best], [0.5, 0.84])
    mass = max(float(np.median(guesses.clip(0) @ norms)), norms[len(body)])
    doubt = hypot(high - loss, *(census.sigma * each_loses[: len(body), best]))
    shares = (float(each / mass) for each in (loss, doubt, _SKEW * np.median(lumps[:, best]) ** 0.5))
    return Bound(int(candidates[best]), round(3 * census.sigma), people, mass, *shares)


def _occupied(census: NoisyCensus) -> range:
    """Find the highest run of cells that noise cannot explain, then follow it both ways while it lasts."""
    people, anchors = census.people / census.sigma, []
    for width in (1, 2, 4, 8, 16):
        runs = np.convolve(people, np.ones(width))[width - 1 :]
        for start in np.flatnonzero(runs > _CERTAINLY_PEOPLE * width**0.5)[-1:]:
            anchors.append(int(start + np.argmax(people[start : start + width])))
    if not anchors:
        return range(0)
    evidence = people[max(anchors) :].clip(0, 1e3) ** 2 - _PROBABLY_PEOPLE**2
    top = max(anchors) + int(np.argmax(np.cumsum(evidence)))
    return range(top - int(np.argmax(np.cumsum(people[top::-1].clip(max=1e3) - 0.5))), top + 1)
