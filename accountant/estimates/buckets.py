"""Number a grid's values in order. A bucket holds all that is nearer to its value than to any other."""

from datetime import date
from math import copysign, inf, isinf

import numpy as np
from numpy.typing import NDArray

from pgveil.accountant.measurements import Floats
from pgveil.model.grid import COARSE_BITS, Axis, Grid

Integers = NDArray[np.int64]

_FLOAT_BITS = 52
_DAY = 86400
_ROUND_STEPS = {Axis.DAYS: (1,), Axis.SECONDS: (_DAY, 3600, 60, 1)}

# Where values tend to lie. A search for any other value only takes a few more steps to get there.
_DECADES = np.array([*range(-6, 14), 16, 19, 30])
_NEGATIVE, _ZERO = 0.25, 0.1
_CHANCE_BY_YEAR = {1900: 0.015, 1970: 0.135, 2010: 0.385, 2040: 0.935, 2100: 0.975}  # Of an earlier time.
_INFINITE = 0.004


class Buckets:
    """They are spaced as floats are: one for each unit at first, and then as many in each octave."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._is_time = grid.axis is not Axis.NUMBERS
        self._bits = _FLOAT_BITS if grid.is_fine or self._is_time else COARSE_BITS
        self._finite = tuple(self._number(np.array([grid.low, grid.high]) * grid.units_in_one).tolist())
        room = 1 if self._is_time else 0  # For the infinities.
        self.first: int = self._finite[0] - room
        self.last: int = self._finite[1] + room

    @property
    def may_be_signed(self) -> bool:
        return not self._is_time and self.first < 0 <= self.last

    def of(self, units: Floats) -> Integers:
        """What lies beyond the grid goes into the bucket at its end."""
        finite = self._number(np.nan_to_num(units, posinf=0, neginf=0)).clip(*self._finite)
        return np.select([units == inf, units == -inf], [self.last, self.first], finite)

    def _number(self, units: Floats) -> Integers:
        size = np.abs(units)
        octave = (np.frexp(size)[1] - self._bits - 1).clip(0)
        number: Integers = (octave.astype(np.int64) << self._bits) + np.rint(np.ldexp(size, -octave)).astype(
            np.int64
        )
        return np.asarray(np.where(units < 0, -number, number))

    def _octave(self, bucket: int) -> int:
        return max(0, (abs(bucket) >> self._bits) - 1)

    def value(self, bucket: int) -> float:
        if not self._finite[0] <= bucket <= self._finite[1]:
            return copysign(inf, bucket)
        octave = self._octave(bucket)
        return copysign((abs(bucket) - (octave << self._bits)) << octave, bucket) / self.grid.units_in_one

    def blur(self, bucket: int) -> float:
        """How far from the bucket's value another value in it can be."""
        octave = self._octave(bucket)
        holds_one_value = self.grid.axis is not Axis.SECONDS and octave == 0
        return 0 if self.grid.is_fine or holds_one_value else 2 ** (octave - 1) / self.grid.units_in_one

    def roundest(self, first: int, last: int) -> float:
        """The plainest value in these buckets, so that 2024 and 0.05 come back as they are."""
        value = self._roundest(first, last)
        return value if self._is_time else min(max(self.grid.low, value), self.grid.high)

    def _roundest(self, first: int, last: int) -> float:
        low, high = self.value(first) - self.blur(first), self.value(last) + self.blur(last)
        if low == high or isinf(low) or isinf(high):
            return self.value(first)
        middle = (low + high) / 2
        if self._is_time:
            roundings = [float(round(middle / step) * step) for step in _ROUND_STEPS[self.grid.axis]]
        else:
            roundings = [0.0, *(float(f"{middle:.{digits}e}") for digits in range(16))]
        return next((each for each in roundings if low <= each <= high), self.value(first))

    def prior(self) -> tuple[Integers, Floats]:
        """Some buckets, from before the first to the last, and the chance that a value lies up to each."""
        knots, chances = self._prior_of_times() if self._is_time else self._prior_of_numbers()
        inside = knots[(knots >= self.first) & (knots < self.last)]
        kept = np.unique([self.first - 1, *inside, self.last])
        # Of knots that share a bucket, the last counts.
        unique, ends = np.unique(knots[::-1], return_index=True)
        return kept, np.interp(kept, unique, chances[::-1][ends])

    def _prior_of_numbers(self) -> tuple[Integers, Floats]:
        sizes = self._number(10.0**_DECADES * self.grid.units_in_one)
        shares = np.cumsum(np.exp(-abs(_DECADES.clip(max=10) - 2.5) / 3) * (sizes > 0))
        sizes, shares = sizes[sizes > 0], shares[sizes > 0] / shares[-1]
        knots = np.concatenate([-sizes[::-1] - 1, [-1, 0], sizes])
        positive = _NEGATIVE + _ZERO + (1 - _NEGATIVE - _ZERO) * shares
        return knots, np.concatenate(
            [_NEGATIVE * (1 - shares[::-1]), [_NEGATIVE, _NEGATIVE + _ZERO], positive]
        )

    def _prior_of_times(self) -> tuple[Integers, Floats]:
        days = np.array([(date(year, 1, 1) - date(2000, 1, 1)).days for year in _CHANCE_BY_YEAR], float)
        years = self._number(days * (_DAY if self.grid.axis is Axis.SECONDS else 1) * self.grid.units_in_one)
        knots = np.array([self.first - 1, self.first, *years, self.last - 1, self.last])
        return knots, np.array([0, _INFINITE, *_CHANCE_BY_YEAR.values(), 1 - _INFINITE, 1])
