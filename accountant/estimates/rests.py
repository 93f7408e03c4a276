"""Judge from noisy values whether a total is better measured less a multiple of a count."""

from collections.abc import Mapping
from fractions import Fraction
from math import hypot, sqrt

from pgveil.accountant.estimates.margins import Estimate
from pgveil.accountant.measurements import LearnedBound
from pgveil.model.release import Count, Mean, Measured, ReleaseSpec, Sum, Totals, bin_edge

_MORE_UNEVEN = 1.6  # Than the count is among people. A total beyond that has a tail of its own.
_CLEAR_VIEW = 20  # In σ of the look at the rests.
_MOST_OF_THEM = 0.7
_MOST_LEFT = 0.4  # Of the sum of squares.


def may_follow(total: LearnedBound, count: LearnedBound, sigma: float) -> bool:
    """Whether a look at the rests, with that noise, is worth its cost."""
    if not (total.mass and count.mass and total.people > _CLEAR_VIEW * sigma):
        return False
    return total.squares / total.mass**2 < _MORE_UNEVEN * count.squares / count.mass**2


def is_gain(total: LearnedBound, rest: LearnedBound) -> bool:
    """It must be a clear one, since a sum takes on its count's noise, and a rest helps no group to appear."""
    is_smaller = rest.bin < total.bin and rest.squares < _MOST_LEFT * total.squares
    return is_smaller and rest.people > _MOST_OF_THEM * total.people


def leaders(spec: ReleaseSpec, number: int) -> list[int]:
    """The measure that it follows, the one that that follows, and so on."""
    measure = spec.measures[number]
    if not (isinstance(measure, Totals) and measure.follows):
        return []
    return [measure.follows.measure, *leaders(spec, measure.follows.measure)]


def weights(spec: ReleaseSpec, gains: Mapping[int, int]) -> dict[int, Fraction]:
    """Of the cost, for the least sum of squared errors. `gains` are in bins, by the measures that follow.

    A measure's weight is its bound, times the root of the number of figures that have its noise.
    """

    def parts(number: int) -> list[int]:
        return [number, *parts(leaders(spec, number)[0])] if number in gains else [number]

    uses = [part for needed in _totals_needed(spec) for part in parts(needed.measure)]
    averaged = [each.total.measure for each in spec.outputs if isinstance(each, Mean)]
    found = {}
    for number in {part for follower in gains for part in parts(follower)}:
        weight = bin_edge(-gains.get(number, 0)) * sqrt(max(1, uses.count(number) + averaged.count(number)))
        found[number] = Fraction(weight).limit_denominator(100) or Fraction(1, 100)
    return found


def with_count(spec: ReleaseSpec, number: int, rest: Estimate, count: Estimate, multiple: float) -> Estimate:
    """The total itself. An average's keeps its count's error apart, since that cancels in the division."""
    # What is clipped off a rest can have either sign, but values stray further above their mean than below.
    total = rest._replace(value=rest.value + multiple * count.value, loss=abs(rest.loss), spread=0, luck=0)
    if any(isinstance(each, Mean) and each.total.measure == number for each in spec.outputs):
        return total._replace(centre=multiple)
    return total._replace(
        sigma=hypot(rest.sigma, multiple * count.sigma),
        loss=multiple * count.loss,
        loss_sigma=hypot(rest.loss, rest.loss_sigma, multiple * count.loss_sigma),
        luck=multiple * count.luck,
    )


def _totals_needed(spec: ReleaseSpec) -> list[Measured]:
    counts = [each.count for each in spec.outputs if isinstance(each, Count)]
    return counts + [each.total for each in spec.outputs if isinstance(each, Sum)]
