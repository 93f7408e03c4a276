"""Lines of combinations, and what it would mean to cut each after any of its combinations."""

from collections.abc import Sequence

import numpy as np

from pgveil.publisher.arrays import Flags, Floats, Ints, renumber, run_starts
from pgveil.publisher.criteria import Criteria, Distribution
from pgveil.publisher.domains import Domain, total_penalty
from pgveil.publisher.frequencies import Contingency, FrequencySet

_BINS = 24
_ORDERED_UNDERSTATEMENT = 0.8


class Lines:
    """`members` are combinations, line after line, and `line` numbers the line of each, from 0.

    A head runs from the start of a line to one of its combinations, and its tail is the rest.
    """

    def __init__(self, frequencies: FrequencySet, members: Ints, line: Ints) -> None:
        self._frequencies, self.members, self.line = frequencies, members, line
        self.starts = run_starts(line)
        self.ends = np.append(self.starts[1:], len(line)) - 1
        self.head_rows, self.tail_rows = self._sums(frequencies.rows[members])

    def losses(self, domains: Sequence[Domain]) -> tuple[Floats, Floats]:
        """Of each head and tail, as a class."""
        leaves = self._frequencies.leaves.take(self.members, axis=1)
        # Lifting each line above the last makes a running maximum start afresh there.
        lift = self.line * (int(leaves.max()) + 1)
        rising, falling = leaves + lift, leaves - lift
        heads = total_penalty(
            domains,
            np.minimum.accumulate(falling, axis=1) + lift,
            np.maximum.accumulate(rising, axis=1) - lift,
        )
        tails = total_penalty(
            domains,
            np.minimum.accumulate(rising[:, ::-1], axis=1) - lift[::-1],
            np.maximum.accumulate(falling[:, ::-1], axis=1) + lift[::-1],
        )
        return heads * self.head_rows, np.roll(tails[::-1], -1) * self.tail_rows

    def large_and_diverse(self, criteria: Criteria) -> tuple[Flags, Flags]:
        people, sensitive = self._frequencies.people, self._frequencies.sensitive
        sizes = self._distinct(people) if people else (self.head_rows, self.tail_rows)
        heads, tails = (size >= criteria.k for size in sizes)
        if criteria.l and sensitive:
            in_heads, in_tails = self._distinct(sensitive, ignoring=criteria.null)
            return heads & (in_heads >= criteria.l), tails & (in_tails >= criteria.l)
        return heads, tails

    def distances(self, histograms: "Histograms") -> Floats:
        """An estimate, for whichever of head and tail is further from the source."""
        heads, tails = self._sums(histograms.counts.take(self.members, axis=1))
        return np.maximum(
            histograms.distances(heads, self.head_rows), histograms.distances(tails, self.tail_rows)
        )

    def best(self, losses: Floats) -> tuple[Floats, Flags]:
        """Each line's least loss, and the combinations that its cut leaves in the tail."""
        least = np.minimum.reduceat(losses, self.starts)
        places = np.arange(len(losses))
        cuts = np.minimum.reduceat(np.where(losses == least[self.line], places, len(places)), self.starts)
        return least, places > cuts[self.line]

    def _sums(self, amounts: Ints) -> tuple[Ints, Ints]:
        running = np.cumsum(amounts, axis=-1, dtype=amounts.dtype)
        before = running[..., self.starts] - amounts[..., self.starts]
        return running - before.take(self.line, axis=-1), running[..., self.ends].take(
            self.line, axis=-1
        ) - running

    def _distinct(self, counts: Contingency, ignoring: int = -1) -> tuple[Ints, Ints]:
        """A head has a value from the first place where the line has it, and a tail until the last."""
        count = len(self.members)
        places = np.full(len(self._frequencies), -1)
        places[self.members] = np.arange(count)
        entries = np.flatnonzero((places[counts.group] >= 0) & (counts.value != ignoring))
        places = places[counts.group[entries]]
        pairs = renumber(self.line[places] * (int(counts.value.max()) + 1) + counts.value[entries])
        first, last = np.full(pairs.max(initial=-1) + 1, count), np.zeros(pairs.max(initial=-1) + 1, int)
        np.minimum.at(first, pairs, places)
        np.maximum.at(last, pairs, places)
        return self._sums(np.bincount(first, minlength=count))[0], self._sums(
            np.bincount(last, minlength=count)
        )[1]


class Histograms:
    """Each combination's sensitive values in a few bins. Distances are exact if no values share a bin."""

    def __init__(self, sensitive: Contingency, source: Distribution) -> None:
        values = len(source.shares)
        count = min(values, _BINS)
        # Shared bins can make a distance look smaller, down to about this share of what it is.
        self.understatement = max((count / values) ** 0.5, _ORDERED_UNDERSTATEMENT if source.ordered else 0)
        bins = np.arange(values) * count // values
        if not source.ordered:
            bins[np.argsort(-source.shares, kind="stable")] = np.arange(values) % count
        self.counts: Ints = np.zeros((count, sensitive.group.max() + 1), np.int32)
        np.add.at(self.counts, (bins[sensitive.value], sensitive.group), sensitive.rows)
        self._shares: Floats = np.bincount(bins, source.shares).astype(np.float32)
        self._weights: Floats = np.full(count, 0.5, np.float32)
        if source.ordered:
            self.counts, self._shares = (
                np.cumsum(self.counts, axis=0, dtype=np.int32),
                np.cumsum(self._shares),
            )
            self._weights = (np.bincount(bins) / max(values - 1, 1)).astype(np.float32)

    def distances(self, counts: Ints, rows: Ints) -> Floats:
        sizes = np.maximum(rows, 1).astype(np.float32)
        gaps = np.abs(counts.astype(np.float32) / sizes - self._shares[:, None])
        return np.where(rows > 0, np.einsum("i,ij", self._weights, gaps), 0)
