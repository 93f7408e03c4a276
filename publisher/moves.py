"""Local search: moves that lower the loss of a set of classes, all of which pass before and after.

Each move is tried at many places at once, no two of which share a class.
"""

from collections.abc import Sequence

import numpy as np

from pgveil.publisher.arrays import Flags, Ints, combine, renumber, run_starts
from pgveil.publisher.criteria import Criteria
from pgveil.publisher.cuts import Histograms, Lines
from pgveil.publisher.domains import Domain, Ranges, total_penalty
from pgveil.publisher.frequencies import FrequencySet

_ORDERS, _REACH = 16, 4  # Neighbours are within this many places, in one of this many orders.
_TRIES = 16  # Neighbours that each combination of a dissolving class looks at.
_SPLITS = 60
_SLACK = 1e-9  # A move that only ties is made too, since it may open the way for another.


def extents(leaves: Ints, classes: Ints) -> tuple[Ints, Ints]:
    """Each class's first and last leaf, in each domain."""
    order = np.argsort(classes)
    leaves, starts = leaves.take(order, axis=1), run_starts(classes[order])
    return np.minimum.reduceat(leaves, starts, axis=1), np.maximum.reduceat(leaves, starts, axis=1)


class LocalSearch:
    def __init__(
        self, domains: Sequence[Domain], frequencies: FrequencySet, criteria: Criteria, classes: Ints
    ) -> None:
        self._domains, self._frequencies, self._criteria = domains, frequencies, criteria
        self._random = np.random.default_rng(0)  # So that a dry run foretells the real one.
        # Combinations that sort next to each other, under some order of the columns, are likely to be alike.
        self._orders = np.array(
            [
                np.argsort(combine(frequencies.leaves[self._random.permutation(len(domains))]))
                for _ in range(_ORDERS)
            ]
        )
        self._places = np.argsort(self._orders, axis=1)
        self._histograms = (
            criteria.source and frequencies.sensitive and Histograms(frequencies.sensitive, criteria.source)
        )
        self._set(classes)

    @property
    def loss(self) -> float:
        return float(self._loss.sum())

    def without(self, combinations: Ints) -> "LocalSearch":
        kept = np.delete(np.arange(len(self._frequencies)), combinations)
        return LocalSearch(self._domains, self._frequencies.take(kept), self._criteria, self.classes[kept])

    def split_up(self) -> None:
        """Cut large classes until three tries in a row cut none."""
        idle = 0
        for _ in range(_SPLITS):
            idle = 0 if self._split(at_random=idle > 0) else idle + 1
            if idle == 3:
                break

    def _split(self, *, at_random: bool) -> bool:
        """Cut each large class across its widest range, or a random column. False if none was cut."""
        count, k = len(self._loss), self._criteria.k
        widths = np.array(
            [each.penalty(*ends) for each, *ends in zip(self._domains, self._first, self._last, strict=True)]
        )
        ranged = np.array([[isinstance(domain, Ranges)] for domain in self._domains])
        widths *= self._random.random(widths.shape) ** 4 if at_random else ranged
        large = (self._rows >= 2 * k) & widths.any(axis=0)
        if not large.any():
            return False
        pools, columns = np.where(large, np.cumsum(large) - 1, -1), widths.argmax(axis=0)
        members = np.flatnonzero(large[self.classes])
        classes = self.classes[members]
        order = np.lexsort((self._frequencies.leaves[columns[classes], members], classes))
        lines = Lines(self._frequencies, members[order], pools[classes[order]])
        # What counts is the loss once both parts are cut up too, which shrinks with the classes they hold.
        shrinking = -1 / (np.count_nonzero(widths[:, large], axis=0)[lines.line] + 1)
        foreseen = sum(
            losses * np.maximum(rows // k, 1) ** shrinking
            for losses, rows in zip(
                lines.losses(self._domains), (lines.head_rows, lines.tail_rows), strict=True
            )
        )
        least, in_tail = lines.best(np.where(self._allowed(lines), foreseen, np.inf))
        self._cut(pools, lines, in_tail, least < np.inf)
        return len(self._loss) > count

    def recut(self) -> None:
        """Pool two neighbouring classes, or take one alone, and cut the pool where that loses least."""
        pools = self._pools()
        if pools.max() < 0:
            return
        lines = self._line_up(pools)
        allowed = self._allowed(lines)
        allowed[lines.ends] = True
        least, in_tail = lines.best(np.where(allowed, np.add(*lines.losses(self._domains)), np.inf))
        self._cut(pools, lines, in_tail, least <= np.bincount(pools + 1, self._loss)[1:] + _SLACK)

    def dissolve(self) -> None:
        """Hand each combination of a class to the neighbouring class that takes it most cheaply."""
        classes, count = self.classes, len(self._loss)
        combinations = np.flatnonzero(((self._loss > 0) & (self._random.random(count) < 0.5))[classes])
        proposal, prices = classes.copy(), np.full(len(classes), np.inf)
        leaves = self._frequencies.leaves.take(combinations, axis=1)
        for _ in range(_TRIES):
            hosts = classes[self._near(combinations)]
            first, last = self._first.take(hosts, axis=1), self._last.take(hosts, axis=1)
            penalty = total_penalty(self._domains, np.minimum(first, leaves), np.maximum(last, leaves))
            price = penalty * (self._rows[hosts] + self._frequencies.rows[combinations]) - self._loss[hosts]
            better = (price < prices[combinations]) & (hosts != classes[combinations])
            proposal[combinations[better]], prices[combinations[better]] = hosts[better], price[better]
        gain = self._loss - np.bincount(classes, prices)
        rank = np.where(gain > -_SLACK, np.argsort(np.argsort(-gain)), count)
        claims = rank.copy()  # The best move that needs each class.
        np.minimum.at(claims, proposal, rank[classes])
        wins = (
            (rank < count) & (claims == rank) & (np.bincount(classes, claims[proposal] != rank[classes]) == 0)
        )
        proposal = np.where(wins[classes], proposal, classes)
        # Combinations that widen one host in different columns cost more together than their prices.
        after = total_penalty(self._domains, *extents(self._frequencies.leaves, proposal))[renumber(proposal)]
        change = np.bincount(
            claims[classes], (after - self._penalty[classes]) * self._frequencies.rows, count + 1
        )
        self._adopt(proposal, claims, change <= _SLACK)

    def outliers(self, allowance: int) -> Ints:
        """Combinations that lose less if suppressed than they cost their classes, up to that many rows."""
        lines = self._line_up(np.arange(len(self._loss)))
        losses = lines.losses(self._domains)[0] + lines.tail_rows * len(self._domains)
        allowed = lines.large_and_diverse(self._criteria)[0] & (lines.tail_rows <= allowance)
        least, in_tail = lines.best(np.where(allowed, losses, np.inf))
        rows = np.bincount(lines.line, self._frequencies.rows[lines.members] * in_tail)
        order = np.argsort((least - self._loss) / np.maximum(rows, 1))
        chosen = np.zeros(len(rows), bool)
        chosen[order] = (np.cumsum(rows[order]) <= allowance) & (least < self._loss - _SLACK)[order]
        return lines.members[in_tail & chosen[lines.line]]

    def _set(self, classes: Ints) -> None:
        self.classes = renumber(classes)
        self._first, self._last = extents(self._frequencies.leaves, self.classes)
        self._rows = self._frequencies.rows_in(self.classes)
        self._penalty = total_penalty(self._domains, self._first, self._last)
        self._loss = self._penalty * self._rows

    def _allowed(self, lines: Lines) -> Flags:
        """The cuts after which head and tail both pass."""
        allowed: Flags = np.logical_and(*lines.large_and_diverse(self._criteria))
        if self._histograms and self._criteria.t is not None:
            caution = self._histograms.understatement ** (self._random.random(len(lines.starts)) ** 2)
            allowed &= lines.distances(self._histograms) <= self._criteria.t * caution[lines.line]
        return allowed

    def _cut(self, pools: Ints, lines: Lines, in_tail: Flags, wanted: Flags) -> None:
        proposal = self.classes.copy()
        proposal[lines.members] = len(pools) + 2 * lines.line + in_tail
        self._adopt(proposal, pools, wanted)

    def _adopt(self, proposal: Ints, places: Ints, wanted: Flags) -> None:
        """Make the wanted moves whose classes all pass. `places` gives each present class's move, or -1."""
        moves = places[self.classes]
        wanted = np.append(wanted, False)
        if self._criteria.t is not None:  # The moves see to k and l themselves.
            numbered = renumber(proposal)
            wanted[moves[~self._criteria.met(self._frequencies, numbered)[numbered]]] = False
        self._set(np.where(wanted[moves], proposal, self.classes))

    def _near(self, combinations: Ints) -> Ints:
        """A random neighbour of each."""
        order = self._random.integers(_ORDERS, size=len(combinations))
        step = self._random.integers(-_REACH, _REACH, len(combinations))
        places = self._places[order, combinations] + step + (step >= 0)
        return np.asarray(self._orders[order, np.clip(places, 0, len(self._frequencies) - 1)])

    def _pools(self) -> Ints:
        """Each class's pool, or -1. Pairs that would lose little more as one class come first."""
        count, penalty = len(self._loss), self._penalty
        combinations = self._random.integers(len(self._frequencies), size=4 * count)
        one, other = self.classes[combinations], self.classes[self._near(combinations)]
        worthwhile = (one != other) & (penalty[one] + penalty[other] > 0)
        one, other = one[worthwhile], other[worthwhile]
        joint = total_penalty(
            self._domains,
            np.minimum(self._first.take(one, axis=1), self._first.take(other, axis=1)),
            np.maximum(self._last.take(one, axis=1), self._last.take(other, axis=1)),
        )
        order = np.argsort(
            joint / (penalty[one] + penalty[other]) ** 2 * self._random.lognormal(0, 0.2, len(one))
        )
        pools = _matching(one[order], other[order], count)
        alone = np.flatnonzero((pools < 0) & (self._rows >= 2 * self._criteria.k) & (penalty > 0))
        pools[alone] = pools.max() + 1 + np.arange(len(alone))
        return pools

    def _line_up(self, pools: Ints) -> Lines:
        """Each pool's combinations by their distance from one of them, with random column weights."""
        members = self._random.permutation(np.flatnonzero(pools[self.classes] >= 0))
        line = pools[self.classes[members]]
        seeds = np.empty(pools.max() + 1, int)
        seeds[line] = members
        distance = np.zeros(len(members))
        for domain, leaves in zip(self._domains, self._frequencies.leaves, strict=True):
            weights = self._random.lognormal(size=len(seeds))
            distance += domain.penalty(leaves[seeds][line], leaves[members]) * weights[line]
        order = np.argsort(line + distance / (2 * distance.max() or 1))
        return Lines(self._frequencies, members[order], line[order])


def _matching(one: Ints, other: Ints, count: int) -> Ints:
    """Number pairs that share no member, preferring early ones. Each member's pair, or -1."""
    pairs, open_pairs = np.full(count, -1), np.arange(len(one))
    for _ in range(3):
        earliest = np.full(count, len(one))
        np.minimum.at(earliest, one[open_pairs], open_pairs)
        np.minimum.at(earliest, other[open_pairs], open_pairs)
        chosen = open_pairs[
            (earliest[one[open_pairs]] == open_pairs) & (earliest[other[open_pairs]] == open_pairs)
        ]
        pairs[one[chosen]] = pairs[other[chosen]] = pairs.max() + 1 + np.arange(len(chosen))
        open_pairs = open_pairs[(pairs[one[open_pairs]] < 0) & (pairs[other[open_pairs]] < 0)]
    return pairs
