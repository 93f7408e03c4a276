"""The exact scores that a search for a quantile adds noise to, and how far one person moves each."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from pgveil.accountant.estimates.buckets import Buckets, Integers
from pgveil.model.exact import BucketCount
from pgveil.model.grid import MOST_PEOPLE_BEYOND
from pgveil.model.release import UNIT, bin_edge


class Values:
    """One group's values, in order."""

    def __init__(self, entries: Sequence[BucketCount], buckets: Buckets) -> None:
        found = buckets.of(np.array([entry.bits for entry in entries], np.int64).view(np.float64))
        order = np.argsort(found)
        self.buckets = found[order]
        self.bins = np.array([entry.bin for entry in entries], np.int64)[order]
        self.counts = np.array([entry.count for entry in entries], np.int64)[order]

    def scaled(self, bound: int, unit: float) -> "Ranks":
        """Ensures: someone with n of these values and the norm N weighs at most UNIT * n / N."""
        return Ranks(self.buckets, self.counts * value_weights(self.bins.clip(bound), unit))

    def above(self, bound: int, unit: float) -> "Ranks":
        """The same, of only the people whom that bound scales down."""
        weights = np.where(self.bins > bound, value_weights(self.bins, unit), 0)
        return Ranks(self.buckets, self.counts * weights)


def value_weights(bins: Integers, unit: float) -> Integers:
    # A norm is at least 1, so only a bound under 1 could give a weight over UNIT.
    return np.asarray(UNIT / (unit * bin_edge(1) ** bins).clip(1), np.int64)


class Ranks:
    """One group's weighted values. Each score rises with the bucket."""

    def __init__(self, buckets: Integers, weights: Integers) -> None:
        self._buckets, self._sums = buckets, np.concatenate([[0], np.cumsum(weights)])
        self.total = int(self._sums[-1])

    def _up_to(self, bucket: int) -> int:
        return int(self._sums[self._buckets.searchsorted(bucket, side="right")])

    def past(self, bucket: int, fraction: Fraction) -> int:
        """The weight up to the bucket, less that fraction of it all, times the fraction's denominator.

        Ensures: someone of weight w moves it by at most w * leverage(fraction).
        """
        return self._up_to(bucket) * fraction.denominator - self.total * fraction.numerator

    def beyond(self, bucket: int, is_max: bool) -> int:
        """The weight past the bucket, as far as the source tells it, and negative for a maximum.

        Ensures: someone of weight w moves it by at most w.
        """
        most, up_to = MOST_PEOPLE_BEYOND * UNIT, self._up_to(bucket)
        return -min(most, self.total - up_to) if is_max else min(most, up_to)


def leverage(fraction: Fraction) -> int:
    return max(fraction.numerator, fraction.denominator - fraction.numerator)
