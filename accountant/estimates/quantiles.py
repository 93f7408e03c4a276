"""What a bucket stands for, and how far from its quantile a search may have ended."""

from collections.abc import Sequence
from functools import lru_cache
from math import hypot, inf
from typing import NamedTuple

from pgveil.model.release import BUCKETS_PER_OCTAVE, LEAST_OCTAVE, Quantiles


class Found(NamedTuple):
    """Where a search ended, and the noisy number of values up to each bucket that it tried on the way."""

    bucket: int
    tried: dict[int, float]


def search_width(found: Found, rank: int, stray: float, measure: Quantiles) -> float:
    """How far the value moves for `stray` ranks, judged by the counts that the search saw on each side."""
    value, above, below = bucket_value(found.bucket, measure), [], []
    for bucket, count in sorted(found.tried.items()):
        if bucket < found.bucket:
            below.append((value - bucket_value(bucket, measure), rank - 0.5 - count))
        else:
            above.append((bucket_value(bucket, measure) - value, count - rank + 0.5))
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


def bucket_value(bucket: int, measure: Quantiles) -> float:
    return _shortest_in(bucket) if measure.logarithmic else bucket


@lru_cache(maxsize=4096)
def _shortest_in(bucket: int) -> float:
    """The number with the fewest digits, so that 2024 and 0.05 come back as they are."""
    if bucket <= 0:
        return -_shortest_in(-bucket) if bucket else 0.0
    low, high = (2 ** (at / BUCKETS_PER_OCTAVE + LEAST_OCTAVE) * (1 + 1e-9) for at in (bucket - 1, bucket))
    roundings = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(6))
    return next(value for value in roundings if low < value <= high)
