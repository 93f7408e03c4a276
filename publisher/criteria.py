"""Whether classes are k-anonymous, l-diverse and t-close.

All three survive a union: two classes that pass also pass as one.
"""

from dataclasses import dataclass

import numpy as np

from pgveil.publisher.arrays import Flags, Floats, Ints, run_starts
from pgveil.publisher.frequencies import Contingency, FrequencySet

ROUNDING = 1e-10  # A distance that is exactly t can come out this much larger.


@dataclass(frozen=True, slots=True)
class Distribution:
    """The sensitive values' shares of a table's rows."""

    shares: Floats
    ordered: bool

    def distances(self, counts: Contingency, groups: int) -> Floats:
        """Each group's earth mover's distance from it."""
        sizes = np.bincount(counts.group, counts.rows, groups)[counts.group]
        if self.ordered:
            return np.bincount(counts.group, self._moved(counts, sizes), groups).astype(float)
        excess = np.maximum(counts.rows / sizes - self.shares[counts.value], 0)
        return np.bincount(counts.group, excess, groups).astype(float)

    def _moved(self, counts: Contingency, sizes: Ints) -> Floats:
        """The area between the two cumulative curves, from each of a group's values to its next.

        The group's curve is flat there and the table's rises, so they cross once at most.
        """
        curve = np.cumsum(self.shares[self.shares > 0])
        area = np.append(0, np.cumsum(curve))
        starts = run_starts(counts.group)
        running = np.cumsum(counts.rows)
        height = (
            running - np.repeat((running - counts.rows)[starts], np.diff(starts, append=len(sizes)))
        ) / sizes
        left = (np.cumsum(self.shares > 0) - 1)[counts.value]
        right = np.roll(left, -1)
        right[starts - 1] = len(curve)
        cross = np.clip(np.searchsorted(curve, height), left, right)
        moved: Floats = height * (2 * cross - left - right) + area[left] + area[right] - 2 * area[cross]
        moved[starts] += area[left[starts]]
        return moved / max(len(curve) - 1, 1)


@dataclass(frozen=True, slots=True)
class Criteria:
    k: int
    l: int | None = None  # noqa: E741
    t: float | None = None
    source: Distribution | None = None  # Given with t.
    null: int = -1  # The sensitive value that is NULL, which adds nothing to l.

    def large_and_diverse(self, frequencies: FrequencySet, classes: Ints) -> Flags:
        passes = frequencies.people_in(classes) >= self.k
        if self.l and frequencies.sensitive:
            counts = frequencies.sensitive.regroup(classes)
            passes &= np.bincount(counts.group[counts.value != self.null], minlength=len(passes)) >= self.l
        return passes

    def excess(self, frequencies: FrequencySet, classes: Ints, table: Distribution | None = None) -> Floats:
        """By how much each class is further than t from the table, by default the source. 0 if it is not."""
        count = int(classes.max()) + 1
        if self.t is None or self.source is None or frequencies.sensitive is None:
            return np.zeros(count)
        distances = (table or self.source).distances(frequencies.sensitive.regroup(classes), count)
        return np.maximum(distances - self.t - ROUNDING, 0)

    def met(self, frequencies: FrequencySet, classes: Ints) -> Flags:
        return self.large_and_diverse(frequencies, classes) & (self.excess(frequencies, classes) <= 0)
