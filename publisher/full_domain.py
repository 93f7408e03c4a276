"""The point of the lattice that loses least, by branch and bound.

A point's loss is its labels' penalties, with a full penalty for each row of a class that fails. Every point
has a lower bound, and the search ends when no unvisited point's is below the best loss found. It starts as
the loss without suppression. Visiting a point raises it for all points below, whose classes are parts of this
one's and so must suppress at least:

- all of a class with too few people or values, and
- the share (d - t) / (1 - t) of a class at distance d > t: what stays is within t, and what goes within 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from pgveil.publisher.arrays import Flags, Ints, renumber
from pgveil.publisher.criteria import Criteria, Distribution
from pgveil.publisher.domains import Domain, Ranges
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.frequencies import FrequencySet
from pgveil.publisher.lattice import Lattice
from pgveil.publisher.recoding import SUPPRESSED, Recoding

MOST_POINTS = 5_000_000

Point = tuple[int, ...]


def full_domain(
    domains: Sequence[Domain],
    frequencies: FrequencySet,
    criteria: Criteria,
    allowance: int,
    advance: Callable[[float], None],
) -> Recoding:
    """`allowance` is how many rows may be suppressed. Requires: the whole table passes as one class."""
    lattice, frequencies = levelled(domains, frequencies)
    if lattice.size > MOST_POINTS:
        raise CannotPublish(
            f"the lattice has {lattice.size:,} points, and full-domain searches {MOST_POINTS:,} at most: "
            'use fewer levels or quasi-identifiers, or method = "local"'
        )
    recoding = Optimum(lattice, frequencies, criteria, allowance).find(advance)
    assert recoding
    return recoding


def levelled(domains: Sequence[Domain], frequencies: FrequencySet) -> tuple[Lattice, FrequencySet]:
    """With fixed levels in place of free ranges."""
    trees, leaves = [], frequencies.leaves.copy()
    for domain, own in zip(domains, leaves, strict=True):
        if isinstance(domain, Ranges):
            domain = domain.halved(np.bincount(own, frequencies.rows))
            own[:] = domain.leaves[own]
        trees.append(domain)
    return Lattice(trees), replace(frequencies, leaves=leaves)


class Optimum:
    def __init__(
        self, lattice: Lattice, frequencies: FrequencySet, criteria: Criteria, allowance: int
    ) -> None:
        self._lattice, self._frequencies, self._criteria, self._allowance = (
            lattice,
            frequencies,
            criteria,
            allowance,
        )
        self._plain = reduce(
            np.add.outer, lattice.losses(frequencies.leaves, frequencies.rows)
        )  # Nothing suppressed.
        self._extra = np.zeros(lattice.shape)  # The least that suppression adds. Infinite: ruled out.
        self._visited: set[Point] = set()
        self._least = math.inf
        self._best: tuple[Point, Flags] | None = None  # With the combinations that it keeps.

    def find(self, advance: Callable[[float], None], *, below: float = math.inf) -> Recoding | None:
        """None if no point loses less than `below`."""
        self._least = below
        plain, extra = self._plain.ravel(), self._extra.ravel()
        for done, index in enumerate(np.argsort(plain, kind="stable")):
            if plain[index] >= self._least:
                break
            if plain[index] + extra[index] < self._least:
                advance(done / len(plain))
                self._settle(tuple(map(int, np.unravel_index(index, self._lattice.shape))))
        return self._best and self._recoding(*self._best)

    def _recoding(self, point: Point, kept: Flags) -> Recoding:
        classes = np.full(len(self._frequencies), SUPPRESSED)
        classes[kept] = renumber(self._lattice.classes(point, self._frequencies)[kept])
        columns = self._lattice.nodes(point, self._frequencies, classes)
        return Recoding.of(
            classes,
            [tree.names(nodes) for tree, nodes in columns],
            [tree.penalties[nodes] for tree, nodes in columns],
        )

    def _settle(self, point: Point) -> None:
        """Rule it out from as high up as can be, which rules out the most with it, or else visit it."""
        chain = self._chain(point)
        low, high = 0, len(chain)
        while low < high:
            middle = (low + high) // 2
            if self._plain[point] + self._visit(chain[middle]) >= self._least:
                low = middle + 1
            else:
                high = middle

    def _chain(self, point: Point) -> list[Point]:
        """From the point to the top, by the steps that lose least."""
        chain = [point]
        while steps := [
            (*point[:column], level + 1, *point[column + 1 :])
            for column, level in enumerate(point)
            if level + 1 < self._lattice.shape[column]
        ]:
            chain.append(point := min(steps, key=self._plain.__getitem__))
        return chain

    def _visit(self, point: Point) -> float:
        """The least that suppression adds to the loss, here and at every point below."""
        if point not in self._visited and self._extra[point] < math.inf:
            self._visited.add(point)
            below = self._extra[tuple(slice(level + 1) for level in point)]
            np.maximum(below, self._evaluate(point), out=below)
        return float(self._extra[point])

    def _evaluate(self, point: Point) -> float:
        frequencies, criteria = self._frequencies, self._criteria
        classes = self._lattice.classes(point, frequencies)
        excess = criteria.excess(frequencies, classes)
        doomed = np.where(
            criteria.large_and_diverse(frequencies, classes), excess / (1 - (criteria.t or 0) or 1), 1
        )
        rows = frequencies.rows_in(classes)
        if np.sum(doomed * rows) > self._allowance:
            return math.inf
        nodes = self._lattice.nodes(point, frequencies, classes)
        if (kept := self._kept(classes, rows, doomed == 0)) is not None:
            penalties = sum(tree.penalties[each] for tree, each in nodes)
            loss = float(np.sum(np.where(kept, penalties, len(point)) * rows))
            if loss < self._least:
                self._least, self._best = loss, (point, kept[classes])
        return float(np.sum(doomed * rows * sum(1 - tree.ceilings[each] for tree, each in nodes)))

    def _kept(self, classes: Ints, rows: Ints, passing: Flags) -> Flags | None:
        """The classes that stay, or None if too few do. t must hold against what stays, too."""
        source, sensitive = self._criteria.source, self._frequencies.sensitive
        while passing.any() and rows[~passing].sum() <= self._allowance:
            if source is None or sensitive is None or passing.all():
                return passing
            copy = Distribution(sensitive.regroup(np.where(passing[classes], 0, -1)).shares(), source.ordered)
            too_far = (
                self._criteria.excess(self._frequencies, np.where(passing[classes], classes, -1), copy) > 0
            )
            if not too_far.any():
                return passing
            passing[np.flatnonzero(too_far)] = False
        return None
