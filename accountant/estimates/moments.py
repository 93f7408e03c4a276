"""Variances, covariances and correlations, from noisy sums of deviations and of their products."""

from collections.abc import Mapping
from math import hypot, sqrt

from pgveil.accountant.estimates.margins import SURELY, Estimate, can_divide, margin
from pgveil.model.release import Statistic

Sums = Mapping[str, Estimate]  # Those that are needed among n, x, y, xx, yy and xy.

_DEVIATIONS = {Statistic.STDDEV_POP: Statistic.VAR_POP, Statistic.STDDEV_SAMP: Statistic.VAR_SAMP}
_OF_POPULATION = (Statistic.VAR_POP, Statistic.COVAR_POP)
_SIGNED = (Statistic.COVAR_POP, Statistic.COVAR_SAMP, Statistic.REGR_SXY, Statistic.REGR_SLOPE)
_STEP = 1e-3  # In σ, for derivatives.


def moment(statistic: Statistic, sums: Sums) -> tuple[float, float, float] | None:
    """Its value, its margin, and the size that it has to be judged by if that is larger than its own."""
    if not (all(each.is_usable for each in sums.values()) and can_divide(sums["n"])):
        return None
    if statistic in _DEVIATIONS:
        if not (found := moment(_DEVIATIONS[statistic], sums)):
            return None
        variance, width, _ = found
        deviation = sqrt(variance)
        return (
            deviation,
            max(sqrt(variance + width) - deviation, deviation - sqrt(max(0, variance - width))),
            0,
        )
    values = {name: each.value for name, each in sums.items()}
    # Where PostgreSQL tests a spread for zero, we test whether noise could explain it.
    flat = {name for name in ("xx", "yy") if name in sums and _about_mean(values, name) <= _noise(sums, name)}
    if (value := _formula(statistic, values, flat)) is None:
        return None

    def slope(name: str) -> float:
        step = max(_STEP * sums[name].sigma, 1e-9 * abs(values[name]))
        moved = _formula(statistic, values | {name: values[name] + step}, flat)
        return (moved - value) / step if step and moved is not None else 0

    width = margin(*((slope(name), each) for name, each in sums.items()))
    if statistic in _SIGNED:
        return value, width, abs(slope("xy")) * sums["xy"].spread
    if statistic in (Statistic.CORR, Statistic.REGR_R2):
        return min(max(-1, value), 1), width, 1
    return max(0, value), width, 0


def _about_mean(values: Mapping[str, float], product: str) -> float:
    return values[product] - values[product[0]] * values[product[1]] / values["n"] if product in values else 0


def _formula(statistic: Statistic, values: Mapping[str, float], flat: set[str]) -> float | None:
    xx, yy, xy = (_about_mean(values, name) for name in ("xx", "yy", "xy"))
    divisor = values["n"] - (statistic not in _OF_POPULATION)
    match statistic:
        case Statistic.REGR_SXX:
            return xx
        case Statistic.REGR_SYY:
            return yy
        case Statistic.REGR_SXY:
            return xy
        case Statistic.REGR_SLOPE | Statistic.REGR_R2 | Statistic.CORR if "xx" in flat:
            return None
        case Statistic.REGR_SLOPE:
            return xy / xx
        case Statistic.REGR_R2 | Statistic.CORR if "yy" in flat:
            return 1 if statistic is Statistic.REGR_R2 else None
        case Statistic.CORR:
            return xy / sqrt(xx * yy)
        case Statistic.REGR_R2:
            return xy**2 / (xx * yy)
        case _ if divisor < 0.5:
            return None
    return (xy if statistic in _SIGNED else xx) / divisor


def _noise(sums: Sums, squares: str) -> float:
    """The most that noise and rounding add to Σx² - (Σx)² / n."""
    mean, rounding = sums[squares[0]].value / sums["n"].value, 6e-8 * sums[squares].value
    of_squares, of_values, of_count = (sums[name].noise_limit(SURELY) for name in (squares, squares[0], "n"))
    return hypot(of_squares, 2 * mean * of_values, mean**2 * of_count, rounding)
