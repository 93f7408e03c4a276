"""Count distinct values. docs/guarantee.md has the proofs."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from math import isqrt

from pgveil.accountant.estimates.distinct import Rung, is_clear, is_confirmed, octaves, settle, settled_margin
from pgveil.accountant.estimates.margins import TWO_SIDED, Estimate
from pgveil.accountant.measurements import ClippingBound, Measurement
from pgveil.accountant.mechanisms.clipping import CLIPPED_UNIT, Bounded, measure
from pgveil.accountant.mechanisms.noise import Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.exact import KeptValues
from pgveil.model.release import UNIT

# Of the cost: the clipped count, the rungs, and one more count of whichever suits each group.
_FIRST, _LADDER, _LAST = Fraction(62, 100), Fraction(8, 100), Fraction(30, 100)
_MOST_RUNGS = 4


def count_kept(entries: Sequence[KeptValues], bound: ClippingBound) -> int:
    """One group's distinct values, once each person keeps only as many as the bound allows.

    Ensures: someone with n values here and the norm N moves it by at most CLIPPED_UNIT * n / N.
    They keep no more than the share bound / N, and only what they keep can be new.
    """
    return sum(entry.count for entry in entries if entry.bin <= bound.bin) * _per_value(bound)


@lru_cache(maxsize=64)
def _per_value(bound: ClippingBound) -> int:
    return int(isqrt(CLIPPED_UNIT**2 >> max(0, bound.bin)) / Fraction(bound.unit))


def count_shared(entries: Sequence[KeptValues], octave: int) -> int:
    """The weights of one group's values, each cut off at 2 to that power.

    Requires: someone with the norm N gives each of their values a weight of at most UNIT / N.
    Ensures: the same as `count_kept`, since they raise no other value's weight.
    """
    total = sum(entry.weight if entry.octave <= octave else entry.count * UNIT << octave for entry in entries)
    return total * (CLIPPED_UNIT // UNIT)


def measure_distinct(
    groups: Sequence[Sequence[KeptValues]], of: Bounded, noise: Noise, odometer: Odometer
) -> list[Sequence[Measurement]]:
    """Each step takes one of the two counts above from each group. Noisy values alone choose which.

    Requires: the norms are those that the noise needs. Ensures: `noise.rho`-zCDP.
    """

    def count(at_octaves: Sequence[int | None], share: Fraction) -> list[Measurement]:
        """In each group at that rung, or else clipped."""
        exact = [
            count_kept(entries, of.bound) if octave is None else count_shared(entries, octave)
            for entries, octave in zip(groups, at_octaves, strict=True)
        ]
        noisy = measure(
            exact, of._replace(bound=ClippingBound(0)), replace(noise, rho=noise.rho * share), odometer
        )
        return [
            _scaled(each, of.bound.size, of.bound)
            if octave is None
            else _scaled(each, 2.0**-octave, each.bound)
            for each, octave in zip(noisy, at_octaves, strict=True)
        ]

    clipped = count([None] * len(groups), _FIRST)
    firsts = list(map(Estimate.of, clipped))
    chosen, left = list[Rung | None]([None] * len(groups)), _LADDER + _LAST
    if not all(map(is_clear, firsts)):
        heights = octaves(replace(noise, rho=noise.rho * _LADDER / _MOST_RUNGS).sigma, _MOST_RUNGS)
        ladder = [count([octave] * len(groups), _LADDER / len(heights)) for octave in heights]
        chosen = [
            None if is_clear(first) else settle(list(map(Rung, heights, map(Estimate.of, counts))), first)
            for first, *counts in zip(firsts, *ladder, strict=True)
        ]
        left = _LAST
    lasts = count([rung and rung.next_octave for rung in chosen], left)
    return [
        [_settled(first, rung, last) if rung else first.joined(last)]
        for first, rung, last in zip(clipped, chosen, lasts, strict=True)
    ]


def _scaled(measured: Measurement, factor: float, bound: ClippingBound) -> Measurement:
    return measured._replace(value=measured.value * factor, sigma=measured.sigma * factor, bound=bound)


def _settled(clipped: Measurement, rung: Rung, closer: Measurement) -> Measurement:
    count = Estimate.of(closer)
    if not is_confirmed(rung, count):
        return clipped
    widening = settled_margin(count, Estimate.of(clipped)) / count.noise_limit(TWO_SIDED)
    return closer._replace(sigma=closer.sigma * widening, is_rough=False)
