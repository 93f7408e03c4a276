"""How far a figure may be from the truth: a 95% half-width, from noisy values alone, and so free."""

from collections.abc import Sequence
from math import exp, hypot

from pgveil.accountant.bounds import Bound
from pgveil.accountant.totals import Estimate

_ONE_SIDED, TWO_SIDED = 1.645, 1.96


def with_losses(totals: Sequence[Estimate], bound: Bound, weights: Sequence[float] | None) -> list[Estimate]:
    """Share out among the groups what the census says that clipping took. `weights` are in people."""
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
            doubt=hypot(bound.doubt * mass, bound.lumps * bound.mass * (mass / everyone) ** 0.5),
        )
        for total, mass in zip(totals, masses, strict=True)
    ]


def margin(*terms: tuple[float, Estimate]) -> float:
    """Of a figure that moves with each of these estimates by its factor."""
    bias = abs(sum(factor * each.loss for factor, each in terms))
    spread = hypot(*(factor * hypot(each.reach(TWO_SIDED) / TWO_SIDED, each.doubt) for factor, each in terms))
    # Within 1% of the normal distribution's own answer. As the bias grows, only one side can miss.
    return (
        bias + spread * (_ONE_SIDED + (TWO_SIDED - _ONE_SIDED) * exp(-4 * bias / spread)) if spread else bias
    )
