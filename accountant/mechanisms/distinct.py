"""Count distinct values."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from math import isqrt

from pgveil.accountant.measurements import ClippingBound, Measurement
from pgveil.accountant.mechanisms.clipping import CLIPPED_UNIT, Bounded, measure
from pgveil.accountant.mechanisms.noise import Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.exact import KeptValues


@lru_cache(maxsize=1024)
def value_weight(bin: int, bound: ClippingBound) -> int:
    """What one counted value adds, on the scale of `clip`, for someone whose norm is in that bin."""
    return int(isqrt(CLIPPED_UNIT**2 >> max(0, bin, bound.bin)) / Fraction(bound.unit))


def count_kept(entries: Sequence[KeptValues], bound: ClippingBound) -> int:
    """One group's distinct values, once each person keeps only as many as the bound allows.

    Ensures: what one person keeps has a norm of at most the bound, and only that can be new.
    """
    return sum(entry.count for entry in entries if entry.bin <= bound.bin) * value_weight(bound.bin, bound)


def measure_distinct(
    groups: Sequence[Sequence[KeptValues]], of: Bounded, noise: Noise, odometer: Odometer
) -> list[Sequence[Measurement]]:
    counts = [count_kept(entries, of.bound) for entries in groups]
    return [[each] for each in measure(counts, of, noise, odometer)]
