"""The labels that a quasi-identifier can take, and what each loses.

A domain lines up a column's distinct values, its leaves, so that every label covers a run of them. The first
and the last leaf of a class then decide its label. A label's penalty is its NCP: 0 for
one value, and otherwise the share of the column's span, or of its distinct values, that it covers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from pgveil.publisher.arrays import Floats, Ints, combine, run_starts

ANYTHING = "*"
_TABULATED = 512  # Up to this many leaves, every pair's penalty is worked out in advance.
_HALVINGS = 10

Label = str | None


@dataclass(frozen=True)
class ValueDictionary:
    """A column's distinct values, in order."""

    texts: Sequence[Label]
    positions: Floats | None  # For numbers and dates. NaN for NULL and for what is not finite.

    def penalties(self, groups: Ints, members: Ints) -> Floats:
        """For each group of values, given as distinct pairs."""
        sizes = np.bincount(groups)
        shares: Floats = sizes / len(self.texts)
        if self.positions is not None:
            low, high = np.full(len(sizes), np.inf), np.full(len(sizes), -np.inf)
            np.fmin.at(low, groups, self.scale[members])
            np.fmax.at(high, groups, self.scale[members])
            unplaced = np.bincount(groups, np.isnan(self.scale[members])) > 0
            shares = np.where(unplaced, np.maximum(shares, high - low), high - low)
        return np.where(sizes > 1, shares, 0)

    @cached_property
    def scale(self) -> Floats:
        """The positions, from 0 to 1."""
        assert self.positions is not None
        halves = self.positions / 2  # Their differences cannot overflow.
        low, high = np.fmin.reduce(halves), np.fmax.reduce(halves)
        return np.asarray((halves - low) / (high - low or 1))


class Tree:
    """A hierarchy. Level 0 is the values themselves, and the last level is `*`."""

    def __init__(self, values: ValueDictionary, levels: Iterable[Iterable[Label]]) -> None:
        """`levels` has each value's label at the levels in between. Requires: they nest."""
        numbers: dict[Label, int] = {}
        count = len(values.texts)
        nodes = np.array(
            [
                np.fromiter((numbers.setdefault(label, len(numbers)) for label in level), np.int32)
                for level in (values.texts, *levels, [ANYTHING] * count)
            ]
        )
        self._labels = list(numbers)
        # To a reader, a label that stands at several levels covers all that it covers at any of them.
        in_order = np.sort(nodes, axis=0)
        fresh = np.diff(in_order, axis=0, prepend=np.int32(-1)) > 0
        self.penalties = values.penalties(in_order[fresh], np.nonzero(fresh)[1])
        self.penalties[numbers[ANYTHING]] = count > 1
        # The most that each label or any below it loses. A shared label can lose more than its parent.
        self.ceilings = self.penalties.copy()
        for children, parents in pairwise(nodes):
            np.maximum.at(self.ceilings, parents, self.ceilings[children])
        self.leaves = combine(nodes[::-1])  # Each value's leaf.
        self.nodes = nodes[:, np.argsort(self.leaves)]  # Each leaf's node, at each level.
        self._table: Floats | None = None
        if len(self) <= _TABULATED:
            self._table = self.penalty(*np.divmod(np.arange(len(self) ** 2), len(self)))

    def __len__(self) -> int:
        return len(self.leaves)

    def penalty(self, first: Ints, last: Ints) -> Floats:
        if self._table is None:
            return self.penalties[self._common(first, last)]
        return self._table.take(first * len(self) + last)

    def labels(self, first: Ints, last: Ints) -> list[Label]:
        return self.names(self._common(first, last))

    def names(self, nodes: Ints) -> list[Label]:
        return [self._labels[node] for node in nodes.tolist()]

    def _common(self, first: Ints, last: Ints) -> Ints:
        common: Ints = self.nodes[-1][first]
        for level in self.nodes[-2::-1]:
            own = level[first]
            common = np.where(own == level[last], own, common)
        return common


class Ranges:
    """Numbers or dates, of which any run can be a label."""

    def __init__(self, values: ValueDictionary) -> None:
        self._values = values
        self.leaves: Ints = np.arange(len(values.texts))

    def __len__(self) -> int:
        return len(self.leaves)

    def penalty(self, first: Ints, last: Ints) -> Floats:
        scale = self._values.scale
        # NaN, where an end has no position, gives way to 0 for one value and to 1 for `*`.
        return np.asarray(np.fmin(np.abs(scale.take(last) - scale.take(first)), first != last))

    def labels(self, first: Ints, last: Ints) -> list[Label]:
        texts, scale = self._values.texts, self._values.scale
        bounded = ~np.isnan(scale[first] + scale[last])
        return [
            texts[low] if low == high else f"{texts[low]}..{texts[high]}" if has_ends else ANYTHING
            for low, high, has_ends in zip(first.tolist(), last.tolist(), bounded.tolist(), strict=True)
        ]

    def halved(self, rows: Ints) -> Tree:
        """Fixed levels for the lattice: halves by the rows that each value has, quarters, and so on."""
        placed = ~np.isnan(self._values.scale)
        weights = rows * placed
        middles = (np.cumsum(weights) - weights / 2) / max(weights.sum(), 1)
        levels, finer = [], len(self)
        for halvings in range(_HALVINGS, -1 if not placed.all() else 0, -1):
            parts = np.where(placed, (middles * 2**halvings).astype(int), 2**halvings + self.leaves)
            first = run_starts(parts)
            if len(first) < finer:
                sizes, finer = np.diff(first, append=len(self)), len(first)
                levels.append(np.repeat(np.array(self.labels(first, first + sizes - 1), object), sizes))
        return Tree(self._values, levels)


Domain = Tree | Ranges


def total_penalty(domains: Sequence[Domain], first: Ints, last: Ints) -> Floats:
    """Of one row of each class, given the class's first and last leaf in each domain."""
    total = np.zeros(first.shape[1])
    for domain, low, high in zip(domains, first, last, strict=True):
        total += domain.penalty(low, high)
    return total
