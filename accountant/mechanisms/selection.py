"""The levels that a group's noisy numbers must pass for it to be shown."""

from dataclasses import dataclass
from fractions import Fraction
from math import inf, sqrt
from statistics import NormalDist

from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.model.release import SENSITIVITY, UNIT

# Covers float error, and the one grid step by which the discrete tail can pass the normal one.
_ROUNDING = 1e-6

# The share of releases in which noise may show a known key that nobody has.
_FALSE_ROWS = 0.008


@dataclass(frozen=True, slots=True)
class Selection:
    """Weighted Gaussian thresholding (Gopi et al. 2020), shifted by k - 1 to cover the exact HAVING.

    A group passes by its noisy weight, or by the size of any of its `gates`, which are noisy clipped totals.

    Requires: someone in t <= max_groups groups gives each at most min(1, weight_norm / sqrt(t)), and the
    groups on offer are exactly those with at least `min_group_size` people.
    Ensures: with probability 1 - `delta`, no group passes that one person has brought onto the offer.
    """

    noise: Gaussian  # Of the weights.
    delta: Fraction
    min_group_size: int
    max_groups: int
    weight_norm: int
    gates: int = 0
    earlier_sigma: float = inf  # Of the weights from earlier rounds, with which this round's are averaged.

    @property
    def sensitivity(self) -> int:
        return self.weight_norm * SENSITIVITY

    @property
    def fresh_sigma(self) -> float:
        """In people."""
        return self.noise.sigma * self.sensitivity / UNIT

    @property
    def sigma(self) -> float:
        """Of the average."""
        return self.fresh_sigma / sqrt(1 + (self.fresh_sigma / self.earlier_sigma) ** 2)

    @property
    def threshold(self) -> float:
        """The noisy weight that a group must pass."""
        heights, fewest, delta = [], 1, float(self.delta) / (2 if self.gates else 1)
        while fewest <= self.max_groups:
            # One height covers every t of a short run: the largest weight with the deepest tail.
            most = min(self.max_groups, fewest + fewest // 4)
            weight = min(1.0, self.weight_norm / sqrt(fewest))
            heights.append(weight + self.sigma * _rarely_passed(delta / most))
            fewest = most + 1
        return _above(max(heights) + self.min_group_size - 1)

    def gate_level(self, sigma: float) -> float:
        """What a gate with that noise must pass in size. Both are multiples of its sensitivity."""
        chance = float(self.delta) / 2 / self.gates / self.max_groups
        return _above(self.min_group_size + sigma * _rarely_passed(chance / 2))

    def hiding_sigmas(self, keys: int) -> float:
        """In σ, the level for each number of that many known keys. It serves accuracy, not privacy."""
        return _rarely_passed(_FALSE_ROWS / max(1, keys) / (1 + 2 * self.gates))


def _rarely_passed(chance: float) -> float:
    return -NormalDist().inv_cdf(chance)


def _above(level: float) -> float:
    return level * (1 + 1e-12) + _ROUNDING
