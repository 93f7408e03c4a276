"""How far an output aggregate may be from the truth: a 95% half-width, from noisy values alone."""

from collections.abc import Sequence
from math import erfc, exp, hypot, isnan, log, sqrt
from typing import NamedTuple

from pgveil.accountant.measurements import LearnedBound, Measurement
from pgveil.model.release import Mechanism

_ONE_SIDED, TWO_SIDED = 1.645, 1.96


class Estimate(NamedTuple):
    """A measurement, with what is known of its error."""

    value: float
    sigma: float
    is_usable: bool = True  # It is not, if its bound was a guess.
    law: Mechanism = Mechanism.GAUSSIAN
    loss: float = 0.0  # What clipping is thought to have taken off,
    loss_sigma: float = 0.0  # and the deviation of that.

    @staticmethod
    def of(measured: Measurement) -> "Estimate":
        is_usable = not (measured.bound.is_guess or isnan(measured.value))
        return Estimate(measured.value, measured.sigma, is_usable, measured.law)

    def noise_limit(self, sigmas: float) -> float:
        """What its noise passes as rarely as Gaussian noise passes that many σ."""
        if self.law is Mechanism.LAPLACE:
            return self.sigma * -log(erfc(sigmas / sqrt(2))) / sqrt(2)
        return self.sigma * sigmas


def with_losses(
    totals: Sequence[Estimate], bound: LearnedBound, weights: Sequence[float] | None
) -> list[Estimate]:
    """Share out among the groups what the histogram says that clipping took. `weights` are in people."""
    sizes = [abs(total.value) for total in totals]
    # Where values of both signs cancel, a group stands to lose more than its total shows.
    shares, in_all = [1.0], sum(sizes) or 1
    if weights is not None:
        shares = [
            min(weight / bound.people, size / in_all) for weight, size in zip(weights, sizes, strict=True)
        ]
    masses = [
        max(size / (1 - min(bound.loss, 0.9)), share * bound.mass)
        for size, share in zip(sizes, shares, strict=True)
    ]
    everyone = max(bound.mass, sum(masses))
    return [
        total._replace(
            loss=bound.loss * mass * (-1 if total.value < 0 else 1),
            loss_sigma=hypot(
                bound.loss_noise * mass, bound.loss_chance * bound.mass * (mass / everyone) ** 0.5
            ),
        )
        for total, mass in zip(totals, masses, strict=True)
    ]


def margin(*terms: tuple[float, Estimate]) -> float:
    """Of a number that moves with each of these estimates by its factor."""
    bias = abs(sum(factor * each.loss for factor, each in terms))
    deviation = hypot(
        *(factor * hypot(each.noise_limit(TWO_SIDED) / TWO_SIDED, each.loss_sigma) for factor, each in terms)
    )
    # Within 1% of the normal distribution's own answer. As the bias grows, only one side can miss.
    return (
        bias + deviation * (_ONE_SIDED + (TWO_SIDED - _ONE_SIDED) * exp(-4 * bias / deviation))
        if deviation
        else bias
    )
