"""How far an output aggregate may be from the truth: a 95% half-width, from noisy values alone."""

from math import erfc, exp, hypot, isnan, log, sqrt
from typing import NamedTuple

from pgveil.accountant.measurements import Measurement
from pgveil.model.release import Mechanism

_ONE_SIDED, TWO_SIDED = 1.645, 1.96
SURELY = 6  # In σ.
_LUCK = 2  # In σ, at the level itself.


class Estimate(NamedTuple):
    """A measurement, with what is known of its error."""

    value: float
    sigma: float
    is_usable: bool = True  # It is not, if its bound was a guess.
    law: Mechanism = Mechanism.GAUSSIAN
    loss: float = 0.0  # What clipping is thought to have taken off,
    loss_sigma: float = 0.0  # and the deviation of that.
    spread: float = 0.0  # If its values are of both signs, about what their sizes add up to.
    centre: float = 0.0  # It includes this much of its count, and so of that one's noise.
    luck: float = 0.0  # How much of it may be the noise that got its group shown.
    is_rough: bool | None = None  # If its mechanism has judged that.

    @staticmethod
    def of(measured: Measurement) -> "Estimate":
        is_usable = not (measured.bound.is_guess or isnan(measured.value))
        estimate, room = (
            Estimate(measured.value, measured.sigma, is_usable, measured.law, is_rough=measured.is_rough),
            abs(measured.value) - measured.level,
        )
        if not (measured.level and measured.sigma and room > 0):
            return estimate
        # Of the groups just under a level, only those with lucky noise are shown.
        return estimate._replace(luck=_LUCK * measured.sigma * exp(-room / measured.sigma))

    def noise_limit(self, sigmas: float) -> float:
        """What its noise passes as rarely as Gaussian noise passes that many σ."""
        if self.law is Mechanism.LAPLACE:
            return self.sigma * -log(erfc(sigmas / sqrt(2))) / sqrt(2)
        return self.sigma * sigmas


def can_divide(count: Estimate) -> bool:
    return count.is_usable and count.value > max(0.5, count.noise_limit(3))


def margin(*terms: tuple[float, Estimate]) -> float:
    """Of a number that moves with each of these estimates by its factor."""
    bias = abs(sum(factor * each.loss for factor, each in terms))
    luck = max(abs(factor) * each.luck for factor, each in terms)
    deviation = hypot(
        *(factor * hypot(each.noise_limit(TWO_SIDED) / TWO_SIDED, each.loss_sigma) for factor, each in terms)
    )
    # Within 1% of the normal distribution's own answer. As the bias grows, only one side can miss.
    return luck + (
        bias + deviation * (_ONE_SIDED + (TWO_SIDED - _ONE_SIDED) * exp(-4 * bias / deviation))
        if deviation
        else bias
    )
