"""Print noisy totals as the aggregates that were asked for, with margins. Post-processing, and so free."""

from collections.abc import Mapping, Sequence
from math import floor, hypot, isfinite, log10, sqrt
from typing import NamedTuple, assert_never

from pgveil.accountant.estimates.margins import TWO_SIDED, Estimate, margin
from pgveil.model.release import (
    Count,
    Estimator,
    FirstPresent,
    Mean,
    Measured,
    Moment,
    Quantile,
    SelectionCount,
    Statistic,
    Sum,
    Value,
)

_LARGEST_COUNT = 9e18
_CLEARLY, _SURELY = 4.5, 6  # In σ.

_VARIANCES = (Statistic.VAR_POP, Statistic.VAR_SAMP)
_DEVIATIONS = (Statistic.STDDEV_POP, Statistic.STDDEV_SAMP)
_OF_POPULATION = (Statistic.VAR_POP, Statistic.STDDEV_POP, Statistic.COVAR_POP)


class GroupEstimates(NamedTuple):
    weight: Estimate | None
    measures: Sequence[Sequence[Estimate]]


class Shown(NamedTuple):
    value: Value = None
    margin: Value = None
    is_rough: bool = False  # It is mostly noise or clipping, so it is NULL where it is finally shown.


def present(estimator: Estimator, group: GroupEstimates) -> Shown:
    shown = _estimate(estimator, group)
    is_rough = shown.value and shown.margin and float(shown.margin) > abs(float(shown.value)) / 2
    return shown._replace(is_rough=bool(is_rough))


def _estimate(estimator: Estimator, group: GroupEstimates) -> Shown:
    def read(noisy: Measured) -> Estimate:
        return group.measures[noisy.measure][noisy.position]

    match estimator:
        case SelectionCount():
            assert group.weight is not None
            return _count(group.weight)
        case Count(count):
            return _count(read(count))
        case Sum(total, values):
            return _sum(estimator, read(total), values and read(values))
        case Mean(total, count, centre):
            return _mean(read(total), read(count), centre)
        case Moment(statistic, noisy_sums):
            sums = {name: read(noisy) for name, noisy in noisy_sums.items()}
            if (moment := _moment(statistic, sums)) is None:
                return Shown()
            is_spread = statistic in (*_VARIANCES, *_DEVIATIONS)
            return Shown(
                _digits(moment, 8), _digits(_spread_margin(statistic, sums), 8) if is_spread else None
            )
        case Quantile(noisy, decimals):
            return _quantile(read(noisy), decimals)
        case FirstPresent(candidates):
            return Shown(next((value for value, count in candidates if _is_someone(read(count))), None))
        case _:
            assert_never(estimator)


def _is_someone(count: Estimate) -> bool:
    return count.value > max(0.5, count.noise_limit(_CLEARLY))


def _can_divide(count: Estimate) -> bool:
    return count.is_usable and count.value > max(0.5, count.noise_limit(3))


def _count(count: Estimate) -> Shown:
    if not count.is_usable:
        return Shown(None if _is_someone(count) else b"0")
    return Shown(
        *(_print(min(max(0, each), _LARGEST_COUNT), 0) for each in (count.value, margin((1, count))))
    )


def _sum(estimator: Sum, total: Estimate, count: Estimate | None) -> Shown:
    of_nothing = (
        count
        and count.is_usable
        and count.value + count.noise_limit(_SURELY) < 1
        and abs(total.value) <= total.noise_limit(_SURELY)
    )
    if of_nothing or not total.is_usable:
        return Shown()
    decimals = _decimals(total.sigma) if estimator.decimals is None else estimator.decimals
    both = total.value, margin((1, total))
    return Shown(*(_print(min(max(-estimator.largest, each), estimator.largest), decimals) for each in both))


def _mean(total: Estimate, count: Estimate, centre: float) -> Shown:
    if not (total.is_usable and _can_divide(count)):
        return Shown()
    mean = total.value / count.value
    decimals = _decimals(hypot(total.sigma, mean * count.sigma) / count.value)
    width = margin((1, total), (-mean, count)) / count.value
    return Shown(_print(centre + mean, decimals), _print(width, decimals))


def _quantile(found: Estimate, decimals: int | None) -> Shown:
    def show(value: float, digits: int) -> Value:
        return _digits(value, digits) if decimals is None else _print(value, decimals)

    if not found.is_usable:
        return Shown()
    return Shown(show(found.value, 12), show(TWO_SIDED * found.sigma, 4) if isfinite(found.sigma) else None)


def _moment(statistic: Statistic, sums: Mapping[str, Estimate]) -> float | None:
    if not _can_divide(sums["n"]):
        return None
    n = sums["n"].value
    about_mean = {
        name: total.value - sums[name[0]].value * sums[name[1]].value / n
        for name, total in sums.items()
        if len(name) == 2
    }
    xx, yy, xy = (about_mean.get(name, 0.0) for name in ("xx", "yy", "xy"))
    # Where PostgreSQL tests a spread for zero, we test whether noise could explain it.
    varies = {name: about_mean[name] > _spread_noise(sums, name) for name in ("xx", "yy") if name in sums}
    divisor = n if statistic in _OF_POPULATION else n - 1
    match statistic:
        case Statistic.REGR_SXX | Statistic.REGR_SYY:
            return max(0, xx if statistic is Statistic.REGR_SXX else yy)
        case Statistic.REGR_SXY:
            return xy
        case Statistic.REGR_SLOPE | Statistic.REGR_R2 | Statistic.CORR if not varies["xx"]:
            return None
        case Statistic.REGR_SLOPE:
            return xy / xx
        case Statistic.REGR_R2 | Statistic.CORR if not varies["yy"]:
            return 1 if statistic is Statistic.REGR_R2 else None
        case Statistic.REGR_R2 | Statistic.CORR:
            correlation = min(max(-1, xy / sqrt(xx * yy)), 1)
            return correlation if statistic is Statistic.CORR else correlation**2
        case _ if divisor < 0.5:
            return None
        case Statistic.COVAR_POP | Statistic.COVAR_SAMP:
            return xy / divisor
    return sqrt(max(0, xx) / divisor) if statistic in _DEVIATIONS else max(0, xx) / divisor


def _spread_noise(sums: Mapping[str, Estimate], squares: str) -> float:
    """The most that noise and rounding add to Σx² - (Σx)² / n."""
    mean, rounding = sums[squares[0]].value / sums["n"].value, 6e-8 * sums[squares].value
    of_squares, of_values, of_count = (sums[name].noise_limit(_SURELY) for name in (squares, squares[0], "n"))
    return hypot(of_squares, 2 * mean * of_values, mean**2 * of_count, rounding)


def _spread_margin(statistic: Statistic, sums: Mapping[str, Estimate]) -> float:
    n = sums["n"].value
    divisor, mean = n if statistic in _OF_POPULATION else n - 1, sums["x"].value / n
    variance = max(0, sums["xx"].value - mean**2 * n) / divisor
    width = margin((1, sums["xx"]), (-2 * mean, sums["x"]), (mean**2 - variance, sums["n"])) / divisor
    if statistic in _VARIANCES:
        return width
    return (sqrt(variance + width) - sqrt(max(0, variance - width))) / 2 if variance > width else sqrt(width)


def _decimals(sigma: float) -> int:
    """Enough that rounding is nothing beside the noise."""
    return min(max(0, 2 - floor(log10(sigma))), 40) if sigma else 0


def _print(value: float, decimals: int) -> bytes:
    return f"{value:z.{decimals}f}".encode()


def _digits(value: float, digits: int) -> bytes:
    return f"{value:z.{digits}g}".encode()
