"""Local recoding: each class gets the tightest labels that cover its combinations.

Hierarchies are settled from the bottom up, ranges are then cut from the top down, and local search improves
on both. The effort is fixed by the number of combinations, so the result does not depend on the clock.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pgveil.publisher.arrays import Ints
from pgveil.publisher.climb import climb
from pgveil.publisher.criteria import Criteria
from pgveil.publisher.domains import Domain
from pgveil.publisher.frequencies import FrequencySet
from pgveil.publisher.full_domain import Optimum, levelled
from pgveil.publisher.moves import LocalSearch, extents
from pgveil.publisher.recoding import SUPPRESSED, Recoding

_BLOCK = 200_000  # Combinations that are searched together. It bounds the memory, and keeps the time linear.
_POINTS, _FEWEST_POINTS = 2500, 150
_ROUNDS, _FEWEST_ROUNDS = 120, 12
_ROOMS = (1, 3, 9)
_RIVAL_POINTS = 100_000
_FULL_EFFORT = 50_000  # With more combinations than this, points and rounds shrink in proportion.


def local(
    domains: Sequence[Domain],
    frequencies: FrequencySet,
    criteria: Criteria,
    allowance: int,
    advance: Callable[[float], None],
) -> Recoding:
    """`allowance` is how many rows may be suppressed. Requires: the whole table passes as one class."""
    if criteria.t is None:
        recoding = _recode(domains, frequencies, criteria, allowance, advance)
    else:
        # The search presses many classes against t. A checker could round one at exactly t past it,
        # and suppressing a row would shift the copy away from them.
        recoding = _recode(domains, frequencies, replace(criteria, t=criteria.t * (1 - 1e-6)), 0, advance)
    # Where a few odd rows spoil everything, full-domain can lose less by suppressing them all at once.
    if len(frequencies) <= _BLOCK:
        lattice, fixed = levelled(domains, frequencies)
        if lattice.size <= _RIVAL_POINTS:
            loss = float(recoding.losses(frequencies.rows).sum()) * (1 - 1e-9)
            return Optimum(lattice, fixed, criteria, allowance).find(lambda _: None, below=loss) or recoding
    return recoding


def _recode(
    domains: Sequence[Domain],
    frequencies: FrequencySet,
    criteria: Criteria,
    allowance: int,
    advance: Callable[[float], None],
) -> Recoding:
    effort = min(1, _FULL_EFFORT / len(frequencies))
    points, rounds = max(int(_POINTS * effort), _FEWEST_POINTS), max(int(_ROUNDS * effort), _FEWEST_ROUNDS)
    classes, done, ends = (
        np.full(len(frequencies), SUPPRESSED, np.int32),
        0,
        np.empty((2, len(domains), 0), np.int32),
    )
    for block, members in _blocks(
        domains, frequencies, criteria, np.arange(len(frequencies), dtype=np.int32)
    ):
        advance(done / len(frequencies))
        share = allowance * int(block.rows.sum()) // int(frequencies.rows.sum())
        search = min(_starts(domains, block, criteria, points), key=lambda each: each.loss)
        kept, found = _improve(search, block.rows, share, rounds)
        classes[members[kept]], done = ends.shape[2] + found, done + len(block)
        ends = np.concatenate([ends, extents(block.leaves[:, kept], found)], axis=2)
    columns = list(zip(domains, ends[0], ends[1], strict=True))
    return Recoding.of(
        classes,
        [domain.labels(first, last) for domain, first, last in columns],
        [domain.penalty(first, last) for domain, first, last in columns],
    )


def _blocks(
    domains: Sequence[Domain], frequencies: FrequencySet, criteria: Criteria, members: Ints
) -> Iterator[tuple[FrequencySet, Ints]]:
    """Parts that each pass as a class, and which of `members` their combinations are."""
    if len(frequencies) > _BLOCK:
        cuts = [
            (*_best_cut(*each), column)
            for column, each in enumerate(zip(domains, frequencies.leaves, strict=True))
        ]
        for merit, last, column in sorted(cuts, reverse=True):
            above = frequencies.leaves[column] > last
            if merit > 0 and criteria.met(frequencies, above.astype(np.int32)).all():
                for side in map(np.flatnonzero, (~above, above)):
                    yield from _blocks(domains, frequencies.take(side), criteria, members[side])
                return
    yield frequencies, members


def _best_cut(domain: Domain, leaves: Ints) -> tuple[float, int]:
    """Its merit, and the last leaf before it. A good cut is even, saves much, and parts unlike values."""
    counts = np.bincount(leaves)
    present = np.flatnonzero(counts)
    first, last = np.full_like(present, present[0]), np.full_like(present, present[-1])
    following = np.append(present[1:], present[-1])
    below = np.cumsum(counts[present]) / len(leaves)
    left = domain.penalty(first, present) * below + domain.penalty(following, last) * (1 - below)
    merits = (domain.penalty(first, last) - left + domain.penalty(present, following)) * below * (1 - below)
    return float(merits.max()), int(present[merits.argmax()])


def _starts(
    domains: Sequence[Domain], frequencies: FrequencySet, criteria: Criteria, points: int
) -> Iterator[LocalSearch]:
    """Settling hierarchies on larger classes loses more there, but leaves room for narrower ranges."""
    mixed = len(set(map(type, domains))) > 1
    for room in _ROOMS if mixed else _ROOMS[:1]:
        classes = climb(domains, frequencies, replace(criteria, k=criteria.k * room), points)
        search = LocalSearch(domains, frequencies, criteria, classes)
        search.split_up()
        yield search


def _improve(search: LocalSearch, rows: Ints, allowance: int, rounds: int) -> tuple[Ints, Ints]:
    """The combinations that stay, and their classes."""
    kept = np.arange(len(rows))
    for turn in range(rounds):
        if turn % 4 == 0:
            search.dissolve()
        search.recut()
        # Late, because a suppressed row never comes back.
        if allowance and turn % 2 and turn > rounds * 2 // 3 and len(gone := search.outliers(allowance)):
            allowance -= int(rows[kept[gone]].sum())
            kept, search = np.delete(kept, gone), search.without(gone)
    return kept, search.classes
