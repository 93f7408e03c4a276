"""Quantiles by noisy binary search over public buckets. No stored value is ever returned."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import ceil, floor

from pgveil.accountant.noise import Gaussian
from pgveil.accountant.totals import Entries, Estimate, Limit, add_noise, worth
from pgveil.model.release import BUCKETS_PER_OCTAVE, LEAST_OCTAVE, Quantiles, Search

# In σ. A search for a rank nearer to either end could be led astray into empty buckets.
_LEAST_RANK = 4.5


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


def estimate_quantiles(
    groups: Sequence[Entries], measure: Quantiles, limit: Limit, noise: Gaussian, fine: bool
) -> list[Sequence[Estimate]]:
    """Ensures: `noise.rho`-zCDP, as a sequence of counts that each have the bound of the whole count."""
    histograms = [Histogram(entries, limit) for entries in groups]
    sides = [2 if fine and search.interpolate else 1 for search in measure.searches]
    step = noise.split(1 + sum(sides) * measure.bits)
    sizes = [max(0, round(each.value)) for each in add_noise([h.total for h in histograms], limit, step)]
    least = max(1, ceil(_LEAST_RANK * step.sigma * limit.size))
    columns = []
    for search, runs in zip(measure.searches, sides, strict=True):
        places = [min(max(least, _place(search, size)), size + 1 - least) for size in sizes]
        roundings = (floor, ceil) if runs == 2 else (round,)
        ends = [
            _find(histograms, sizes, list(map(to_rank, places)), measure, limit, step)
            for to_rank in roundings
        ]
        columns.append(
            [
                Estimate(
                    low + (high - low) * (place % 1), 0, trusted=size >= 2 * least - 1 and not limit.guessed
                )
                for low, high, place, size in zip(ends[0], ends[-1], places, sizes, strict=True)
            ]
        )
    return list(zip(*columns, strict=True))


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
    step: Gaussian,
) -> list[float]:
    """In each group, the value of the first bucket that reaches the rank."""
    buckets = [-(2 ** (measure.bits - 1))] * len(histograms)
    # Counting from the nearer end keeps the noise of the size out of it.
    from_top = [2 * rank > size for rank, size in zip(ranks, sizes, strict=True)]
    for half in (2**bit for bit in reversed(range(measure.bits))):
        exact = [
            each.count(low + half - 1, top)
            for each, low, top in zip(histograms, buckets, from_top, strict=True)
        ]
        for at, count in enumerate(add_noise(exact, limit, step)):
            if (sizes[at] - count.value if from_top[at] else count.value) < ranks[at] - 0.5:
                buckets[at] += half
    return [_shortest_in(bucket) if measure.logarithmic else bucket for bucket in buckets]


def _shortest_in(bucket: int) -> float:
    """The number with the fewest digits, so that 2024 and 0.05 come back as they are."""
    if bucket <= 0:
        return -_shortest_in(-bucket) if bucket else 0.0
    low, high = (2 ** (at / BUCKETS_PER_OCTAVE + LEAST_OCTAVE) * (1 + 1e-9) for at in (bucket - 1, bucket))
    roundings = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(6))
    return next(value for value in roundings if low < value <= high)
