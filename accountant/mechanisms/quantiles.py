"""Quantiles by noisy binary search over public buckets. No stored value is ever returned."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import ceil, floor, hypot, inf, nan

from pgveil.accountant.estimates.margins import TWO_SIDED
from pgveil.accountant.estimates.quantiles import Found, bucket_value, search_width
from pgveil.accountant.measurements import ClippingBound, Measurement
from pgveil.accountant.mechanisms import clipping
from pgveil.accountant.mechanisms.clipping import Bounded
from pgveil.accountant.mechanisms.distinct import value_weight
from pgveil.accountant.mechanisms.noise import Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.exact import BucketCount
from pgveil.model.release import Quantiles, QuantileTarget

# In σ. A search for a rank nearer to either end could be led astray into empty buckets.
_LEAST_RANK = 4.5

# In σ: how far from its rank a search may end.
_STRAY = 2


class BucketCounts:
    """One group's clipped counts. A person adds no more to any range of them than to the whole."""

    def __init__(self, entries: Sequence[BucketCount], bound: ClippingBound) -> None:
        entries = sorted(entries, key=lambda entry: entry.bucket)
        self._buckets = [entry.bucket for entry in entries]
        self._sums = [0, *accumulate(entry.count * value_weight(entry.bin, bound) for entry in entries)]

    @property
    def total(self) -> int:
        return self._sums[-1]

    def count(self, bucket: int, above: bool) -> int:
        up_to = self._sums[bisect_right(self._buckets, bucket)]
        return self.total - up_to if above else up_to


def measure_quantiles(
    groups: Sequence[Sequence[BucketCount]],
    measure: Quantiles,
    of: Bounded,
    noise: Noise,
    odometer: Odometer,
    *,
    is_exact: bool,
    loss: float,
) -> list[Sequence[Measurement]]:
    """Search for each quantile in each group. Its value is NaN where a group has too few values.

    `loss` is the share of the values that clipping is thought to remove.
    Ensures: `noise.rho`-zCDP, as a sequence of counts that each have the bound of the whole count.
    """
    counts = [BucketCounts(entries, of.bound) for entries in groups]
    sides = [2 if is_exact and target.interpolate else 1 for target in measure.targets]
    step = noise.split(1 + sum(sides) * measure.bits)
    add_noise = partial(clipping.measure, of=of, noise=step, odometer=odometer)
    sizes = [max(0, round(each.value)) for each in add_noise([each.total for each in counts])]
    sigma = step.sigma * of.bound.size
    least = max(1, ceil(_LEAST_RANK * sigma))
    rows: list[list[Measurement]] = [[] for _ in groups]
    for target, runs in zip(measure.targets, sides, strict=True):
        places = [min(max(least, _place(target, size)), size + 1 - least) for size in sizes]
        nearest = [round(place) for place in places]
        ranks = [list(map(floor, places)), list(map(ceil, places))] if runs == 2 else [nearest]
        ends = [_find(counts, sizes, each, measure, add_noise) for each in ranks]
        nearer_end = min(target.fraction, 1 - target.fraction)
        for at, (place, size) in enumerate(zip(places, sizes, strict=True)):
            low, high = (bucket_value(end[at].bucket, measure) for end in (ends[0], ends[-1]))
            stray = hypot(
                _STRAY * sigma * hypot(1, nearer_end), loss * size * nearer_end, 0 if is_exact else 1
            )
            widths = (
                search_width(end[at], rank[at], stray, measure) for end, rank in zip(ends, ranks, strict=True)
            )
            # A search that was kept away from the end says nothing of how far the end is.
            width = max(widths) if place == _place(target, size) else inf
            value = low + (high - low) * (place % 1) if size >= 2 * least - 1 else nan
            rows[at].append(Measurement(value, width / TWO_SIDED, of.bound, of.contribution))
    return list(rows)


def _place(target: QuantileTarget, size: int) -> float:
    """From 1, in ascending order."""
    place = 1 + target.fraction * (size - 1) if target.interpolate else max(1, ceil(target.fraction * size))
    return size + 1 - place if target.descending else place


def _find(
    counts: Sequence[BucketCounts],
    sizes: Sequence[int],
    ranks: Sequence[int],
    measure: Quantiles,
    add_noise: Callable[[Sequence[int]], Sequence[Measurement]],
) -> list[Found]:
    """In each group, the first bucket that reaches the rank."""
    buckets = [-(2 ** (measure.bits - 1))] * len(counts)
    tried: list[dict[int, float]] = [{} for _ in counts]
    # Counting from the nearer end keeps the noise of the size out of it.
    from_top = [2 * rank > size for rank, size in zip(ranks, sizes, strict=True)]
    for half in (2**bit for bit in reversed(range(measure.bits))):
        exact = [
            each.count(low + half - 1, top) for each, low, top in zip(counts, buckets, from_top, strict=True)
        ]
        for at, count in enumerate(add_noise(exact)):
            up_to = tried[at][buckets[at] + half - 1] = (
                sizes[at] - count.value if from_top[at] else count.value
            )
            if up_to < ranks[at] - 0.5:
                buckets[at] += half
    return list(map(Found, buckets, tried))
