"""Count what the mechanisms cost as they run, and stop before that passes the charge."""

from collections.abc import Sequence
from fractions import Fraction

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms import noise
from pgveil.accountant.mechanisms.noise import Noise


class Overspent(Exception):
    """A fault of ours. The statement fails, and shows nothing."""


class Odometer:
    """Serves one charge. Every mechanism draws its noise through it.

    Ensures: all its outputs together are `charge.delta`-approximate `charge.rho`-zCDP, even if each
    mechanism's cost depends on the earlier outputs (Whitehouse et al. 2023).
    """

    def __init__(self, charge: Cost) -> None:
        self._charge = charge
        self.spent = Cost(Fraction(), Fraction())

    def add_noise(self, kind: Noise, exact: Sequence[int], sensitivity: int) -> list[float]:
        self.spend(rho=kind.rho)
        return kind.release(exact, sensitivity)

    def choose(self, rho: Fraction, contests: Sequence[Sequence[int]], sensitivity: int) -> list[int]:
        self.spend(rho=rho)
        return noise.choose(rho, contests, sensitivity)

    def for_other_people(self, cost: Cost) -> "Odometer":
        """One that adds nothing to this one's count, since a person's loss is in just one of the two.

        Requires: this one has spent `cost` on mechanisms that read nobody whom the new one's will.
        """
        if cost.rho > self.spent.rho or cost.delta > self.spent.delta:
            raise Overspent
        return Odometer(cost)

    def spend(self, *, rho: Fraction = Fraction(), delta: Fraction = Fraction()) -> None:
        spent = Cost(self.spent.rho + rho, self.spent.delta + delta)
        if rho < 0 or delta < 0 or spent.rho > self._charge.rho or spent.delta > self._charge.delta:
            raise Overspent
        self.spent = spent
