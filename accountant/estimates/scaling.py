"""How far to scale people down for a quantile, judged from the noisy histogram of their numbers of values."""

from typing import NamedTuple

import numpy as np

from pgveil.accountant.estimates.buckets import Integers
from pgveil.accountant.measurements import Floats, LearnedBound, NoisyHistogram
from pgveil.model.release import bin_edge

_ERROR_PER_SIGMA = 2.5  # A search's error in rank, beside the noise of one count at the same cost.
# A tail has about this much more or less than its due of the values that are lost. Towards the middle we
# allow for more, since values lie close there and noise does less harm.
_LIKELY_SHIFT = 0.2
_UNKNOWN_LOSS = 0.25  # Where there are too few people to learn a bound, and each counts once.
_BINS_ABOVE = 2  # The learned bound, in which the histogram may still show people.


class Losses(NamedTuple):
    """The bounds to choose from, and what scaling people down to each takes away."""

    bins: Integers
    shares: Floats  # Of all values.
    per_weight: Floats  # For each unit of weight that those people keep.

    @staticmethod
    def of(histogram: NoisyHistogram | None, learned: LearnedBound | None) -> "Losses":
        if not (histogram and learned and learned.mass):
            return Losses(np.array([0]), np.array([0 if learned else _UNKNOWN_LOSS]), np.ones(1))
        grid, bins = np.array(histogram.grid), np.arange(max(0, learned.bin) + 1)
        seen = np.where(grid <= learned.bin + _BINS_ABOVE, histogram.people, 0)
        people = np.minimum.accumulate([seen[grid >= bin].sum() for bin in range(len(bins) + 1)])
        people, edges = people.clip(histogram.sigma), bin_edge(1) ** bins
        # Each rise of the bound lets in its height, for everyone who is above the last bound.
        kept = np.cumsum(people[:-1] * np.diff(edges, prepend=0))
        mass = kept[-1] / (1 - min(learned.loss, 0.9))
        return Losses(bins, 1 - kept / mass, (mass - kept) / (people[1:] * edges))

    @property
    def usual(self) -> int:
        """The position of the lowest bound that keeps most values. Under it a size stands out best."""
        return int(np.argmax(self.shares <= max(0.5, self.shares[-1])))

    def best(self, fraction: float, sizes: Floats, sigma: float) -> Integers:
        """For each group, the position of the bound with the least error in rank."""
        noise = _ERROR_PER_SIGMA * sigma * max(fraction, 1 - fraction) * bin_edge(1) ** self.bins
        strays = noise / np.outer(sizes.clip(1), 1 - self.shares)
        tail = min(fraction, 1 - fraction)
        errors = np.hypot(strays, (_LIKELY_SHIFT + tail) * tail * self.shares)
        positions: Integers = np.argmin(errors, axis=1)
        return positions
