"""Print noisy totals as the aggregates that were asked for, with margins. Post-processing, and so free."""

from collections.abc import Sequence
from math import floor, hypot, isfinite, log10
from typing import NamedTuple, assert_never

from pgveil.accountant.estimates.margins import SURELY, TWO_SIDED, Estimate, can_divide, margin
from pgveil.accountant.estimates.moments import moment
from pgveil.accountant.estimates.quantiles import print_margin, print_quantile
from pgveil.model.release import (
    WEIGHT,
    Count,
    Estimator,
    FirstPresent,
    Mean,
    Measured,
    Moment,
    Quantile,
    Sum,
    Value,
)

LARGEST_COUNT = 9e18
_CLEARLY = 4.5  # In σ.

# A figure is rough once its margin passes this share of its size.
_ROUGH = 0.5
OF_SPREAD = 0.4  # A signed figure near zero is judged as if it were this share of its values' usual size.


class GroupEstimates(NamedTuple):
    weight: Estimate | None
    measures: Sequence[Sequence[Estimate]]

    def read(self, noisy: Measured) -> Estimate:
        found = self.weight if noisy == WEIGHT else self.measures[noisy.measure][noisy.position]
        assert found is not None
        return found


class Shown(NamedTuple):
    value: Value = None
    margin: Value = None  # NULL beside a value: not even that can be told.
    is_rough: bool = False  # It is mostly noise or clipping, so it is NULL where it is finally shown.


_UNKNOWN = Shown(is_rough=True)


def present(estimator: Estimator, group: GroupEstimates) -> Shown:
    read = group.read
    match estimator:
        case Count(count, at_most):
            return _count(read(count), at_most and read(at_most))
        case Sum(total, values):
            return _sum(estimator, read(total), values and read(values))
        case Mean(total, count):
            return _mean(estimator, read(total), read(count))
        case Moment(statistic, sums):
            if not (found := moment(statistic, {name: read(noisy) for name, noisy in sums.items()})):
                return _UNKNOWN
            return Shown(_digits(found[0], 8), _digits(found[1], 8), _is_rough(*found))
        case Quantile(noisy, decimals):
            return _quantile(read(noisy), decimals)
        case FirstPresent(candidates):
            return Shown(next((value for value, count in candidates if _is_someone(read(count))), None))
        case _:
            assert_never(estimator)


def _is_rough(value: float, width: float, spread: float = 0) -> bool:
    return width > _ROUGH * max(abs(value), OF_SPREAD * spread)


def _is_someone(count: Estimate) -> bool:
    return count.value > max(0.5, count.noise_limit(_CLEARLY))


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(low, value), high)


def _count(count: Estimate, at_most: Estimate | None) -> Shown:
    most = _clamp(at_most.value, 0, LARGEST_COUNT) if at_most and at_most.is_usable else LARGEST_COUNT
    value, width = _clamp(count.value, 0, most), margin((1, count))
    if not count.is_usable:
        return Shown(_print(value if _is_someone(count) else 0, 0), None, is_rough=True)
    if at_most and count.value > most:
        width = max(width, margin((1, at_most)))
    # Within a half, a whole number is right.
    is_rough = width >= 0.5 and _is_rough(value, width) if count.is_rough is None else count.is_rough
    return Shown(_print(value, 0), _print(min(width, LARGEST_COUNT), 0), is_rough)


def _sum(estimator: Sum, total: Estimate, count: Estimate | None) -> Shown:
    is_counted = count is not None and count.is_usable
    if (
        count
        and is_counted
        and count.value + count.noise_limit(SURELY) < 1
        and abs(total.value) <= total.noise_limit(SURELY)
    ):
        return Shown()
    if not total.is_usable:
        return _UNKNOWN
    (low, high), largest = estimator.of_values, estimator.largest
    value = _clamp(total.value, 0 if low >= 0 else -largest, 0 if high <= 0 else largest)
    if count and can_divide(count):  # So that it agrees with its average.
        value = _clamp(_clamp(value, low * count.value, high * count.value), -largest, largest)
    decimals = _decimals(total.sigma) if estimator.decimals is None else estimator.decimals
    width = margin((1, total), (total.centre, count)) if count else margin((1, total))
    return Shown(
        _print(value, decimals), _print(min(width, largest), decimals), _is_rough(value, width, total.spread)
    )


def _mean(estimator: Mean, total: Estimate, count: Estimate) -> Shown:
    if not (total.is_usable and can_divide(count)):
        return _UNKNOWN
    mean, (low, high) = total.value / count.value, estimator.of_values
    decimals = _decimals(hypot(total.sigma, (total.centre - mean) * count.sigma) / count.value)
    value = _clamp(estimator.centre + mean, low, high)
    width = min(
        margin((1, total), (total.centre - mean, count)) / count.value, max(high - value, value - low)
    )
    # A centred total is signed even if its values are not, and a stated bound tells nothing of their spread.
    spread = total.spread / count.value if not estimator.centre else 0
    if low < 0 < high and not spread:
        spread = min(-low, high) / 4 if isfinite(high - low) else 0
    # A total that follows its count shares that one's noise, so the margin can be narrow even over nobody.
    is_rough = _is_rough(value, width, spread) or not _is_someone(count)
    return Shown(_print(value, decimals), _print(width, decimals), is_rough)


def _quantile(found: Estimate, decimals: int | None) -> Shown:
    if not found.is_usable:
        return _UNKNOWN
    width = TWO_SIDED * found.sigma
    shown_margin = print_margin(width, decimals) if isfinite(width) else None
    return Shown(print_quantile(found.value, decimals), shown_margin, bool(found.is_rough))


def _decimals(sigma: float) -> int:
    """Enough that rounding is nothing beside the noise."""
    return min(max(0, 2 - floor(log10(sigma))), 40) if sigma else 0


def _print(value: float, decimals: int) -> bytes:
    return f"{value:z.{decimals}f}".encode()


def _digits(value: float, digits: int) -> bytes:
    return f"{value:z.{digits}g}".encode()
