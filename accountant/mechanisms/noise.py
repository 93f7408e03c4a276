"""The one source of noise: OpenDP's exact samplers."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import isqrt, sqrt

from opendp.domains import atom_domain, vector_domain
from opendp.measurements import make_gaussian, make_laplace, make_noisy_max
from opendp.measures import zero_concentrated_divergence
from opendp.metrics import l1_distance, l2_distance, linf_distance
from opendp.mod import enable_features

from pgveil.model.release import MAX_ENTRIES_PER_PERSON, MAX_GROUPS_PER_PERSON, SENSITIVITY, UNIT

SCALE = 2**40

enable_features("contrib")
_INTEGERS = vector_domain(atom_domain(T="i64"))
_add_gaussian = make_gaussian(_INTEGERS, l2_distance(T="i64"), float(SCALE))
_add_laplace = make_laplace(_INTEGERS, l1_distance(T="i64"), float(SCALE))


def draw(count: int) -> list[int]:
    """Fresh samples of the discrete Gaussian with σ = SCALE."""
    return list(_add_gaussian([0] * count)) if count else []


def draw_laplace(count: int) -> list[int]:
    """Fresh samples of the discrete Laplace with scale SCALE, so σ = √2 SCALE."""
    return list(_add_laplace([0] * count)) if count else []


@dataclass(frozen=True, slots=True)
class Gaussian:
    """Discrete Gaussian noise (Canonne, Kamath and Steinke 2020, theorem 14).

    Requires: one person changes at most MAX_ENTRIES_PER_PERSON entries of `exact`, by at most
    `sensitivity` in L2 norm.
    Ensures: each call to `release` is `rho`-zCDP.
    """

    rho: Fraction

    @property
    def _steps(self) -> int:
        """The sensitivity on the sampler's grid, less what rounding each entry onto that grid can add."""
        return isqrt(int(2 * self.rho * SCALE**2)) - isqrt(MAX_ENTRIES_PER_PERSON) - 1

    @property
    def sigma(self) -> float:
        """The noise's standard deviation, as a multiple of the sensitivity."""
        return SCALE / self._steps

    def split(self, runs: int) -> "Gaussian":
        """One that costs the same when it is run that many times, even adaptively."""
        return Gaussian(self.rho / runs)

    def release(self, exact: Sequence[int], sensitivity: int) -> list[float]:
        return _add(exact, draw(len(exact)), sensitivity, self._steps)


@dataclass(frozen=True, slots=True)
class Laplace:
    """Discrete Laplace noise. Its members mean what `Gaussian`'s do.

    Requires: one person changes at most MAX_GROUPS_PER_PERSON entries of `exact`, by at most
    `sensitivity` in L1 norm.
    Ensures: each call to `release` is `epsilon`-DP, and so `rho`-zCDP (Bun and Steinke 2016).
    """

    rho: Fraction

    @property
    def epsilon(self) -> float:
        return sqrt(2 * self.rho)

    @property
    def _steps(self) -> int:
        return isqrt(int(2 * self.rho * SCALE**2)) - MAX_GROUPS_PER_PERSON

    @property
    def sigma(self) -> float:
        return sqrt(2) * SCALE / self._steps

    def split(self, runs: int) -> "Laplace":
        return Laplace(self.rho / runs)

    def release(self, exact: Sequence[int], sensitivity: int) -> list[float]:
        return _add(exact, draw_laplace(len(exact)), sensitivity, self._steps)


Noise = Gaussian | Laplace


def _add(exact: Sequence[int], samples: Sequence[int], sensitivity: int, steps: int) -> list[float]:
    """The noisy values, as multiples of the sensitivity. Floats appear only after the noise."""
    return [
        (value * steps // sensitivity + noise) / steps for value, noise in zip(exact, samples, strict=True)
    ]


def choose(rho: Fraction, contests: Sequence[Sequence[int]], sensitivity: int) -> list[int]:
    """The exponential mechanism, once for each contest: the position of a winner with a high score.

    Requires: adding a person lowers no score, and raises all together by at most `sensitivity` in L2 norm.
    Ensures: `rho`-zCDP. A contest whose scores rise by at most d costs (d / scale)² / 8, and these add up.
    """
    space = _INTEGERS, linf_distance(T="i64", monotonic=True)
    winner = make_noisy_max(*space, zero_concentrated_divergence(), scale=SENSITIVITY / sqrt(8 * rho))
    return [winner([score * UNIT // sensitivity for score in scores]) for scores in contests]
