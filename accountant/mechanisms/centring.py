"""Measure an average's values from the middle of their range, which halves what one person can add."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from pgveil.accountant.estimates.bounds import highest_bin, people_seen
from pgveil.accountant.estimates.excess import turn
from pgveil.accountant.measurements import LearnedBound
from pgveil.accountant.mechanisms.histogram import noisy_histogram
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.exact import BinTotals
from pgveil.model.release import FACTOR_BITS, UNIT, Range, bin_edge

_SCALE = 2**FACTOR_BITS
_LEAST_MEAN = 0.2  # Of the bound. Values that lie lower gain little, and have a tail that needs the stretch.
_SOMEONE = 1.7  # In σ.
_MOST_OF_THEM = 0.7


def is_worth_centring(bound: LearnedBound) -> bool:
    return bound.mass > _LEAST_MEAN * bound.people * bin_edge(bound.bin)


def count_negatives(people_by_bin: Mapping[int, int], noise: Gaussian, odometer: Odometer) -> float:
    """0 if noise could explain them."""
    (people,) = odometer.add_noise(noise, [sum(people_by_bin.values())], 1)
    return people if people > _SOMEONE * noise.sigma else 0


def lowest_value(
    people_by_bin: Mapping[int, int], grid: range, negatives: float, noise: Gaussian, odometer: Odometer
) -> float | None:
    """From the histogram of the people below zero. None unless it shows where most of them are."""
    histogram = noisy_histogram(people_by_bin, grid, noise, odometer)
    return -bin_edge(highest_bin(histogram)) if people_seen(histogram) > _MOST_OF_THEM * negatives else None


def clip_centred(entries: Sequence[BinTotals], ends: Range) -> list[int]:
    """One group's total of its values less the middle of the range, and its excess, in half-ranges.

    Requires: the range includes zero, each person is in one group, and an entry's values have one sign.
    Ensures: one person moves the two together by at most CLIPPED_SENSITIVITY in L2 norm.
    """
    total = excess = 0
    for entry in entries:
        people = entry.signs or 0
        of_total, of_person, to_total, to_excess = _factors(entry.bins[0], people < 0, ends)
        scaled = entry.totals[0] * of_total - abs(people) * of_person
        total, excess = total + scaled * to_total // _SCALE, excess + scaled * to_excess // _SCALE
    return [total, excess]


@lru_cache(maxsize=1000)
def _factors(bin: int, is_negative: bool, ends: Range) -> tuple[int, int, int, int]:
    """SENSITIVITY's slack covers their float error."""
    middle, half = (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2
    furthest = max(half, abs((-bin_edge(bin) if is_negative else bin_edge(bin)) - middle))
    to_total, to_excess = turn(furthest / half)
    shares = bin_edge(bin) / furthest, UNIT * middle / furthest, to_total, to_excess
    of_total, of_person, to_total, to_excess = (int(share * _SCALE) for share in shares)
    return of_total, of_person, to_total, to_excess
