"""Print noisy totals as the aggregates that were asked for. Post-processing, and so free."""

from collections.abc import Sequence
from math import floor, hypot, log10
from typing import NamedTuple, assert_never

from pgveil.model.release import Count, Figure, Mean, People, Sum, Value

_LARGEST_COUNT = 9e18


class Estimate(NamedTuple):
    value: float
    sigma: float


class NoisyGroup(NamedTuple):
    people: float
    measures: Sequence[Sequence[Estimate]]


def present(figure: Figure, group: NoisyGroup) -> Value:
    match figure:
        case People():
            return _count(group.people)
        case Count(measure):
            return _count(group.measures[measure][0].value if group.measures[measure] else 0)
        case Sum(measure):
            return _sum(figure, *group.measures[measure]) if group.measures[measure] else None
        case Mean(measure):
            return _mean(*group.measures[measure]) if group.measures[measure] else None
        case _:
            assert_never(figure)


def _count(value: float) -> Value:
    return _print(min(max(0, value), _LARGEST_COUNT), 0)


def _sum(figure: Sum, total: Estimate, count: Estimate | None = None) -> Value:
    if count and count.value + 6 * count.sigma < 1 and abs(total.value) <= 6 * total.sigma:
        return None  # Surely a sum of nothing.
    value = min(max(-figure.largest, total.value), figure.largest)
    return _print(value, _decimals(total.sigma) if figure.decimals is None else figure.decimals)


def _mean(total: Estimate, count: Estimate) -> Value:
    if count.value < max(0.5, 3 * count.sigma) or count.value + 6 * count.sigma < 1:
        return None  # The ratio would be mostly noise.
    mean = total.value / count.value
    return _print(mean, _decimals(hypot(total.sigma, mean * count.sigma) / count.value))


def _decimals(sigma: float) -> int:
    """Enough that rounding is nothing beside the noise."""
    return min(max(0, 2 - floor(log10(sigma))), 40) if sigma else 0


def _print(value: float, decimals: int) -> bytes:
    return f"{value:z.{decimals}f}".encode()
