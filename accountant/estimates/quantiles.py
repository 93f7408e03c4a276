"""Plan the searches for quantiles, and read their results. It sees only noisy and public values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from math import ceil, isinf, sqrt
from typing import Self

import numpy as np

from pgveil.accountant.estimates.buckets import Buckets, Integers
from pgveil.accountant.estimates.probes import NOT_FOUND, STEPS_TO_A_FLOAT, Found, Probes
from pgveil.accountant.measurements import Floats
from pgveil.model.grid import Axis
from pgveil.model.release import QuantileTarget

# A search's steps. More of them go deeper, and fewer are each clearer.
_FEWEST_STEPS, _USUAL_STEPS = 14, 26
_THINNEST_TAIL = 0.02  # That gets a larger share of the cost for being thin.

# These two are in the σ of one step.
_CLEARLY = 3
_LEAST_ROOM = 1.5  # A search for a rank that is nearer to an end would stray into empty buckets.

# A margin reaches the ranks that are this far to each side, in the σ of one count at the search's whole cost.
_STRAY = 3.2
_DOUBT = 0.42  # The chance, by the probes, that those ranks lie further out still.

_LEANS = 1.5  # In σ: what the score of the people who were scaled down must pass, to move a figure.
_SHIFT_ERROR = 0.7  # Those who lose the most values may lean further than all who lose any.
_MORE_LOST = 2  # Times as many values may have been lost as the histogram shows.


def shares_of(targets: Sequence[QuantileTarget]) -> list[Fraction]:
    """Of the cost. Values lie further apart in a tail, so an error in rank matters more there."""
    tails = (max(_THINNEST_TAIL, min(each.fraction, 1 - each.fraction)) for each in targets)
    needs = [round(10 * sqrt((1 - tail) / tail)) for tail in tails]
    return [Fraction(need, sum(needs)) for need in needs]


def steps_to_a_quantile(room: float, is_exact: bool) -> int:
    """`room` is how far its rank is from the nearer end, in the σ of one count at the search's whole cost."""
    if is_exact:
        return 2 * STEPS_TO_A_FLOAT  # It may lie between two values.
    return round(min(max(_FEWEST_STEPS, (max(0, room) / _CLEARLY) ** 2), _USUAL_STEPS))


@dataclass(frozen=True, slots=True)
class QuantileSearch:
    """The score is the values up to a bucket, less the fraction of them all. Arrays are by group."""

    target: QuantileTarget
    buckets: Buckets
    sigma: float  # Of one step's score.
    steps: int
    rows: Floats  # The noisy number of values, as they are weighted.
    per_row: Floats  # What one of them adds to the score.
    is_exact: bool
    shift: Floats | float = 0  # What scaling people down is thought to have added to the score,
    bias: Floats | float = 0  # and how far off that may be.

    @property
    def _place(self) -> Floats:
        """The rank from 1, in ascending order."""
        fraction, size = self.target.fraction, np.rint(self.rows).clip(1)
        place = 1 + fraction * (size - 1) if self.target.interpolate else np.ceil(fraction * size).clip(1)
        return np.asarray(size + 1 - place if self.target.descending else place)

    def _level(self, rank: Floats) -> Floats:
        rows = rank - 0.5 - self.target.from_below * np.rint(self.rows).clip(1)
        return np.asarray(rows * self.per_row + self.shift)

    @property
    def levels(self) -> tuple[Floats, Floats]:
        """The scores at the two ends of the margin. Searching for them in turn finds the quantile too."""
        slack = np.hypot(_STRAY * self.sigma / sqrt(self.steps), self.bias)
        return self._level(np.floor(self._place)) - slack, self._level(np.ceil(self._place)) + slack

    def middle(self, probes: Probes) -> Integers:
        return probes.reaching(self._level(np.rint(self._place)), 0.5)

    def allowing_for(self, lost: Floats, per_weight: Floats, leaning: Floats, sigma: float) -> Self:
        """Make up for values that were scaled away. `leaning` is the noisy score of those who lost them."""
        tail = min(self.target.fraction, 1 - self.target.fraction)
        most = (1 - tail) * self.rows.clip(0) * self.per_row * lost / (1 - lost)
        seen = (per_weight * (np.abs(leaning) - _LEANS * sigma)).clip(0, most)
        bias = (_SHIFT_ERROR * per_weight * np.hypot(leaning, sigma)).clip(0, _MORE_LOST * most)
        return replace(self, shift=-np.sign(leaning) * seen, bias=bias)

    def read(self, probes: Probes, below_zero: Floats | None) -> list[Found]:
        """`below_zero` is the score of the last negative bucket, if there are such."""
        place = self._place
        if self.is_exact:
            ranks, chances = (np.floor(place), np.ceil(place)), (0.5, 0.5)
        else:
            ranks, chances = (np.rint(place), np.rint(place)), (0.42, 0.58)
        lower, upper = (probes.values(self._level(rank), *chances) for rank in ranks)
        values = lower + _distance(lower, upper) * (place % 1)
        low, high = self.levels
        margins = np.maximum(
            _distance(lower, self._ends(probes, low, _DOUBT, -1)),
            _distance(upper, self._ends(probes, high, 1 - _DOUBT, 1)),
        )
        is_rough = np.isinf(margins) | (margins > self._scale(probes, values, below_zero) / 2)
        is_found = np.minimum(place - 0.5, self.rows - place + 0.5) * self.per_row > _LEAST_ROOM * self.sigma
        columns = (each.tolist() for each in (values, margins, is_rough, is_found))
        return [
            Found(value, margin, rough) if found else NOT_FOUND
            for value, margin, rough, found in zip(*columns, strict=True)
        ]

    def _ends(self, probes: Probes, levels: Floats, chance: float, side: int) -> Floats:
        found = probes.reaching(levels, chance).tolist()
        return np.array([self.buckets.value(each) + side * self.buckets.blur(each) for each in found])

    def _scale(self, probes: Probes, values: Floats, below_zero: Floats | None) -> Floats:
        """What a margin is judged by: the value's size, or the spread if 0 means nothing to these values."""
        size, fraction = self.rows * self.per_row, self.target.from_below
        bulk = (self._ends(probes, (each - fraction) * size, 0.5, 0) for each in (0.16, 0.84))
        spread = np.maximum(*(_distance(values, each) for each in bulk))
        if self.buckets.grid.axis is not Axis.NUMBERS:
            return spread
        is_signed = below_zero is not None and below_zero + fraction * size > _CLEARLY * self.sigma
        return np.maximum(np.abs(values), np.where(is_signed, spread, 0))


def _distance(one: Floats, other: Floats) -> Floats:
    """An infinity is no distance from itself."""
    return np.abs(np.subtract(one, other, out=np.zeros(len(one)), where=one != other))


def print_quantile(value: float, decimals: int | None) -> bytes:
    if isinf(value):
        return b"Infinity" if value > 0 else b"-Infinity"
    shortest = Decimal(repr(value))  # Without the digits that only a float8's rounding gave it.
    return (f"{shortest.normalize():zf}" if decimals is None else f"{shortest:z.{decimals}f}").encode()


def print_margin(width: float, decimals: int | None) -> bytes:
    """Rounded up, and no further than float error would take it."""
    exact = Decimal(f"{width:.12g}")
    decimals = 3 - exact.adjusted() if decimals is None else decimals
    return print_quantile(float(Decimal(ceil(exact.scaleb(decimals))).scaleb(-decimals)), max(0, decimals))
