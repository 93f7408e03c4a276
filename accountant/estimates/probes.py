"""Where a rising score reaches a level, judged from noisy looks at it. Post-processing, and so free.

This is probabilistic bisection (Horstein 1963). Each probe makes one side of it more likely, by more the
clearer it is. So a search halves its range while the answers are clear, and takes a wrong turn back.
"""

from math import inf, nan
from typing import NamedTuple

import numpy as np

from pgveil.accountant.estimates.buckets import Buckets, Integers
from pgveil.accountant.measurements import Floats

# A score that is z deviations above the level gives log odds of z * (_LINEAR + _SQUARE * |z|) that it is.
_LINEAR, _SQUARE = 0.9, 0.3
_CERTAIN = 14  # In σ. It outweighs any prior, and more would only cost a float its precision.

_LEAST_CHANCE = 1e-12

STEPS_TO_A_FLOAT = 72  # Clear probes that find any one bucket of a fine grid.


class Found(NamedTuple):
    value: float
    margin: float  # Infinite if it is not known.
    is_rough: bool


NOT_FOUND = Found(nan, inf, is_rough=True)  # The group is too small to search.


class Probes:
    """Of one search in each group. Every array has a row for each group."""

    def __init__(self, buckets: Buckets, groups: int, sigma: float) -> None:
        self._buckets, self._sigma = buckets, sigma
        self._knots, chances = buckets.prior()
        self._densities = np.log(np.diff(chances).clip(_LEAST_CHANCE) / np.diff(self._knots))
        # The prior's knots and the probes, in order. Each ends a stretch of equally likely buckets.
        self._edges = np.tile(self._knots, (groups, 1))
        self._scores = np.full(self._edges.shape, np.nan)

    def add(self, probed: Integers, scores: Floats) -> None:
        edges = np.column_stack([self._edges, probed])
        order = np.argsort(edges, axis=1, kind="stable")
        self._edges = np.take_along_axis(edges, order, axis=1)
        self._scores = np.take_along_axis(np.column_stack([self._scores, scores]), order, axis=1)

    def next(self, levels: Floats) -> Integers:
        """The bucket to probe: that by which the score is as likely to have reached the level as not."""
        start, width, part = self._locate(levels, 0.5)
        probed = start + np.rint(part * width).astype(np.int64)
        return np.clip(probed, self._buckets.first, max(self._buckets.first, self._buckets.last - 1))

    def reaching(self, levels: Floats, chance: float) -> Integers:
        """The first bucket by which the score has reached the level, with at least that chance."""
        start, width, part = self._locate(levels, chance)
        return np.asarray(start + np.ceil(part * width).astype(np.int64).clip(1, width))

    def values(self, levels: Floats, low: float, high: float) -> Floats:
        """The plainest values between those by which the level is reached with these two chances."""
        ends = (self.reaching(levels, chance).tolist() for chance in (low, high))
        return np.array(list(map(self._buckets.roundest, *ends)))

    def _locate(self, levels: Floats, chance: float) -> tuple[Integers, Integers, Floats]:
        """The stretch in which the chances add up to that much, and how far into it."""
        z = np.nan_to_num((self._scores[:, 1:] - levels[:, None]) / self._sigma).clip(-_CERTAIN, _CERTAIN)
        odds = z * (_LINEAR + _SQUARE * np.abs(z))
        evidence = np.cumsum(odds[:, ::-1], axis=1)[:, ::-1]  # Of the probes at or after a stretch's end.
        evidence += self._densities[np.searchsorted(self._knots, self._edges[:, 1:]) - 1]
        widths = np.diff(self._edges, axis=1)
        evidence[widths == 0] = -np.inf
        weights = widths * np.exp(evidence - evidence.max(axis=1, keepdims=True))
        up_to = np.cumsum(weights, axis=1)
        wanted = chance * up_to[:, -1]
        found = np.arange(len(levels)), np.argmax(up_to >= wanted[:, None], axis=1)
        return self._edges[found], widths[found], 1 - (up_to[found] - wanted) / weights[found]
