"""Choose among counts of distinct values, from noisy values alone. Post-processing, and so free.

A *rung* counts a value in full if the people who have it weigh at least the rung's height, and else in part.
A higher rung has less noise, and misses more. The clipped count is below them all.
"""

from collections.abc import Sequence
from math import ceil, hypot, log2
from typing import NamedTuple

from pgveil.accountant.estimates.margins import TWO_SIDED, Estimate

_OCTAVES_APART = 2
_CLEARLY = 3  # In σ.
_GROWTH = 0.25  # Of a count, from one rung to the next.
_SMALL_NOISE, _SMALL_SHARE = 0.15, 0.005  # In values, and of the count. Nobody needs less.


class Rung(NamedTuple):
    octave: int  # Its height is 2 to this power.
    values: Estimate

    @property
    def next_octave(self) -> int:
        return max(0, self.octave - _OCTAVES_APART)


def is_clear(clipped: Estimate) -> bool:
    return clipped.is_usable and clipped.sigma < max(_SMALL_NOISE, _SMALL_SHARE * clipped.value)


def octaves(sigma: float, most: int) -> Sequence[int]:
    """Of the rungs, from the top. `sigma` is the noise at a height of 1, if all `most` are measured."""
    top = min(max(0, ceil(log2(sigma / _SMALL_NOISE))), 30)
    return range(top, -1, -_OCTAVES_APART)[:most]


def settle(rungs: Sequence[Rung], clipped: Estimate) -> Rung | None:
    """The highest rung that shows values, and than which none below shows more."""
    for at, rung in enumerate(rungs):
        below = [*(each.values for each in rungs[at + 1 :]), clipped]
        shows_values = rung.values.value > rung.values.noise_limit(_CLEARLY) + 0.5
        if shows_values and not any(_is_more(each, rung.values) for each in below):
            return rung
    return None


def is_confirmed(rung: Rung, closer: Estimate) -> bool:
    """Whether a closer look, a step further down, finds that the count has all but stopped growing."""
    growth = closer.value - rung.values.value - rung.values.noise_limit(1)
    return max(growth / _GROWTH, 2 * closer.noise_limit(TWO_SIDED)) < closer.value


def _is_more(lower: Estimate, higher: Estimate) -> bool:
    return lower.value - higher.value > hypot(lower.noise_limit(_CLEARLY), higher.noise_limit(_CLEARLY))


def settled_margin(count: Estimate, clipped: Estimate) -> float:
    """It allows for as many values of a few people each as the clipped count's noise could hide."""
    unseen = clipped.value - count.value + clipped.noise_limit(TWO_SIDED)
    return max(count.noise_limit(TWO_SIDED), unseen)
