"""A privacy loss, in approximate zero-concentrated differential privacy."""

from dataclasses import dataclass
from fractions import Fraction

# Of a scan, so that a default budget gives a stopwatch about 10,000 samples. The ledger enforces it.
LEAST_RHO = Fraction(3, 100_000)


@dataclass(frozen=True, slots=True)
class Cost:
    rho: Fraction
    delta: Fraction

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.rho - other.rho, self.delta - other.delta)

    def __mul__(self, share: Fraction) -> "Cost":
        return Cost(self.rho * share, self.delta * share)
