"""A privacy loss, in approximate zero-concentrated differential privacy."""

from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True, slots=True)
class Cost:
    rho: Fraction
    delta: Fraction
