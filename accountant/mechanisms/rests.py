"""Measure a total less a multiple of a count. Where the two rise together, what is left is far smaller.

The multiple is chosen after the read, so people are put in new bins by their profiles.
docs/guarantee.md has the proof.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import ceil, hypot, log2, sqrt

from pgveil.model.exact import BinTotals, Profile
from pgveil.model.release import FACTOR_BITS, RATIO_STEPS, ZERO_BIN, ZERO_RATIO, bin_edge

_SCALE = 2**FACTOR_BITS
_SLACK = 1e-3  # Of the two norms. It covers the source's float error, and its rounding of both totals.


def largest_rest(profile: Profile, multiple: float) -> float:
    """The most that the norm of s - multiple * c can be. Requires: the multiple is not negative."""
    total, count = bin_edge(profile.bin), bin_edge(profile.count_bin)
    largest = total + multiple * count
    slack = _SLACK * largest + 2 * bin_edge(ZERO_BIN)
    if profile.ratio > ZERO_RATIO:
        low, high = (2 ** ((profile.ratio - step) / RATIO_STEPS) for step in (1, 0))
        sine = bin_edge(profile.angle)
        # Each norm also bounds the other, by way of the ratio.
        count = min(count, total / low)
        total = min(total, high * count / sqrt(1 - sine**2)) if sine < 1 else total
        largest = min(largest, hypot(max(high - multiple, multiple - low) * count, sine * total))
    return largest + slack


def people_by_rest(profiles: Mapping[Profile, int], multiple: float) -> Counter[int]:
    """Ensures: each person is in one bin, which depends on nobody else."""
    people = Counter[int]()
    for profile, count in profiles.items():
        people[_rebinned(profile, multiple)[0]] += count
    return people


def rests(entries: Sequence[BinTotals], multiple: float) -> list[BinTotals]:
    """One group's totals less the multiple of its count.

    Ensures: over all groups, one person moves one bin's by at most SENSITIVITY, as in the source's own.
    """
    by_bin = Counter[int]()
    for entry in entries:
        assert entry.profile is not None
        bin, of_total, of_count = _rebinned(entry.profile, multiple)
        by_bin[bin] += entry.totals[0] * of_total - entry.count * of_count
    return [BinTotals([bin], [total // _SCALE]) for bin, total in by_bin.items()]


@lru_cache(maxsize=10_000)
def _rebinned(profile: Profile, multiple: float) -> tuple[int, int, int]:
    """The bin of the rest, and what turns the units of the total and of the count into that bin's."""
    bin = ceil(2 * log2(largest_rest(profile, multiple)))
    of_total, of_count = bin_edge(profile.bin - bin), multiple * bin_edge(profile.count_bin - bin)
    return bin, int(of_total * _SCALE), int(of_count * _SCALE)
