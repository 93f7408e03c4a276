"""Quantiles by noisy binary search over public buckets. No stored value is ever returned."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import ceil, floor, hypot, inf
from typing import NamedTuple

from pgveil.accountant.margins import TWO_SIDED
from pgveil.accountant.noise import Noise
from pgveil.accountant.totals import Entries, Estimate, Limit, add_noise, worth
from pgveil.model.release import BUCKETS_PER_OCTAVE, LEAST_OCTAVE, Quantiles, Search

# In σ. A search for a rank nearer to either end could be led astray into empty buckets.
_LEAST_RANK = 4.5

# In σ: how far from its rank a search may end.
_STRAY = 2


class Histogram:
    """One group's clipped counts. A person adds no more to any range of it than to the whole."""

    def __init__(self, entries: Entries, limit: Limit) -> None:
        entries = sorted(entries, key=lambda entry: entry[2])
        self._buckets = [bucket for _, _, bucket in entries]
        self._sums = [0, *accumulate(count * worth(cell, limit) for cell, count, _ in entries)]

    @property
    def total(self) -> int:
        return self._sums[-1]

    def count(self, bucket: int, above: bool) -> int:
        up_to = self._sums[bisect_right(self._buckets, bucket)]
        return self.total - up_to if above else up_to


class Found(NamedTuple):
    """Where a search ended, and the noisy number of values up to each bucket that it tried on the way."""

    bucket: int
    tried: dict[int, float]


def estimate_quantiles(
    groups: Sequence[Entries], measure: Quantiles, limit: Limit, noise: Noise, fine: bool, loss: float
) -> list[Sequence[Estimate]]:
    """Ensures: `noise.rho`-zCDP, as a sequence of counts that each have the bound of the whole count.

    `loss` is the share of the values that clipping is thought to remove.
    """
    histograms = [Histogram(entries, limit) for entries in groups]
    sides = [2 if fine and search.interpolate else 1 for search in measure.searches]
    step = noise.split(1 + sum(sides) * measure.bits)
    sizes = [max(0, round(each.value)) for each in add_noise([h.total for h in histograms], limit, step)]
    sigma = step.sigma * limit.size
    least = max(1, ceil(_LEAST_RANK * sigma))
    rows: list[list[Estimate]] = [[] for _ in groups]
    for search, runs in zip(measure.searches, sides, strict=True):
        places = [min(max(least, _place(search, size)), size + 1 - least) for size in sizes]
        nearest = [round(place) for place in places]
        ranks = [list(map(floor, places)), list(map(ceil, places))] if runs == 2 else [nearest]
        ends = [_find(histograms, sizes, each, measure, limit, step) for each in ranks]
        nearer_end = min(search.fraction, 1 - search.fraction)
        for at, (place, size) in enumerate(zip(places, sizes, strict=True)):
            low, high = (_value(end[at].bucket, measure) for end in (ends[0], ends[-1]))
            stray = hypot(_STRAY * sigma * hypot(1, nearer_end), loss * size * nearer_end, 0 if fine else 1)
            widths = (
                _width(end[at], rank[at], stray, measure) for end, rank in zip(ends, ranks, strict=True)
            )
            # A search that was kept away from the end says nothing of how far the end is.
            width = max(widths) if place == _place(search, size) else inf
            trusted = size >= 2 * least - 1 and not limit.guessed
            rows[at].append(Estimate(low + (high - low) * (place % 1), width / TWO_SIDED, trusted))
    return list(rows)


def _place(search: Search, size: int) -> float:
    """From 1, in ascending order."""
    place = 1 + search.fraction * (size - 1) if search.interpolate else max(1, ceil(search.fraction * size))
    return size + 1 - place if search.descending else place


def _find(
    histograms: Sequence[Histogram],
    sizes: Sequence[int],
    ranks: Sequence[int],
    measure: Quantiles,
    limit: Limit,
    step: Noise,
) -> list[Found]:
    """In each group, the first bucket that reaches the rank."""
    buckets = [-(2 ** (measure.bits - 1))] * len(histograms)
    tried: list[dict[int, float]] = [{} for _ in histograms]
    # Counting from the nearer end keeps the noise of the size out of it.
    from_top = [2 * rank > size for rank, size in zip(ranks, sizes, strict=True)]
    for half in (2**bit for bit in reversed(range(measure.bits))):
        exact = [
            each.count(low + half - 1, top)
            for each, low, top in zip(histograms, buckets, from_top, strict=True)
        ]
        for at, count in enumerate(add_noise(exact, limit, step)):
            up_to = tried[at][buckets[at] + half - 1] = (
                sizes[at] - count.value if from_top[at] else count.value
            )
            if up_to < ranks[at] - 0.5:
                buckets[at] += half
    return list(map(Found, buckets, tried))


def _width(found: Found, rank: int, stray: float, measure: Quantiles) -> float:
    """How far the value moves for `stray` ranks, judged by the counts that the search saw on each side."""
    value, above, below = _value(found.bucket, measure), [], []
    for bucket, count in sorted(found.tried.items()):
        if bucket < found.bucket:
            below.append((value - _value(bucket, measure), rank - 0.5 - count))
        else:
            above.append((_value(bucket, measure) - value, count - rank + 0.5))
    (least_above, likely_above), (least_below, likely_below) = (
        _crossing(above, stray),
        _crossing(below[::-1], stray),
    )
    # A side whose next try was far away overstates the distance, so the nearer guess is the better one.
    width = max(least_above, least_below, min(likely_above, likely_below))
    return hypot(width, value * (2 ** (1 / BUCKETS_PER_OCTAVE) - 1) if measure.logarithmic else 0)


def _crossing(outwards: Sequence[tuple[float, float]], stray: float) -> tuple[float, float]:
    """The distance at which the count has moved by `stray`: what is to be feared, and what is likely."""
    points = [(0.0, 0.0), *outwards, (inf, 2 * stray)]
    last = max(at for at, (_, moved) in enumerate(points) if moved < stray)
    (near, few), (far, many) = points[last : last + 2]
    # Values may stand apart, as whole numbers do. Then the next is up to twice as far as the last try.
    return min(far, 2 * near), near + (far - near) * (stray - few) / (many - few)


def _value(bucket: int, measure: Quantiles) -> float:
    return _shortest_in(bucket) if measure.logarithmic else bucket


@lru_cache(maxsize=4096)
def _shortest_in(bucket: int) -> float:
    """The number with the fewest digits, so that 2024 and 0.05 come back as they are."""
    if bucket <= 0:
        return -_shortest_in(-bucket) if bucket else 0.0
    low, high = (2 ** (at / BUCKETS_PER_OCTAVE + LEAST_OCTAVE) * (1 + 1e-9) for at in (bucket - 1, bucket))
    roundings = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(6))
    return next(value for value in roundings if low < value <= high)
