"""Choose the groups that may be shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import sqrt
from statistics import NormalDist

from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.release import SENSITIVITY, UNIT

# In people. Covers float error, and the one grid step by which the discrete tail can pass the normal one.
_ROUNDING = 1e-6


@dataclass(frozen=True, slots=True)
class Selection:
    """Weighted Gaussian thresholding (Gopi et al. 2020), shifted by k - 1 to cover the exact HAVING.

    Requires: someone in t <= max_groups groups gives each at most min(1, weight_norm / sqrt(t)), and the
    groups on offer are exactly those with at least `min_group_size` people.
    Ensures: `select` is `delta`-approximate `noise.rho`-zCDP.
    """

    noise: Gaussian
    delta: Fraction
    min_group_size: int
    max_groups: int
    weight_norm: int

    @property
    def sigma(self) -> float:
        """In people."""
        return self.noise.sigma * self._people_per_sensitivity

    @property
    def threshold(self) -> float:
        """The noisy weight that a group must pass."""
        heights, fewest = [], 1
        while fewest <= self.max_groups:
            # One height covers every t of a short run: the largest weight with the deepest tail.
            most = min(self.max_groups, fewest + fewest // 4)
            weight = min(1.0, self.weight_norm / sqrt(fewest))
            heights.append(weight - self.sigma * NormalDist().inv_cdf(float(self.delta) / most))
            fewest = most + 1
        return (max(heights) + self.min_group_size - 1) * (1 + 1e-12) + _ROUNDING

    def select(self, weights: Sequence[int], odometer: Odometer) -> dict[int, float]:
        """The positions of the groups that pass, each with its noisy weight in people."""
        threshold, scale = self.threshold, self._people_per_sensitivity
        odometer.spend(delta=self.delta)
        noisy = odometer.add_noise(self.noise, weights, self.weight_norm * SENSITIVITY)
        return {group: weight * scale for group, weight in enumerate(noisy) if weight * scale > threshold}

    @property
    def _people_per_sensitivity(self) -> float:
        return self.weight_norm * SENSITIVITY / UNIT
