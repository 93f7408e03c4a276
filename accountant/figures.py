"""Print noisy totals as the aggregates that were asked for. Post-processing, and so free."""

from collections.abc import Mapping, Sequence
from math import floor, hypot, log10, sqrt
from typing import NamedTuple, assert_never

from pgveil.accountant.totals import Estimate
from pgveil.model.release import Count, Figure, First, Mean, Moment, Noisy, People, Quantile, Sum, Value

_LARGEST_COUNT = 9e18
_CLEARLY = 4.5  # In σ.


class NoisyGroup(NamedTuple):
    people: float
    measures: Sequence[Sequence[Estimate]]


def present(figure: Figure, group: NoisyGroup) -> Value:
    def read(noisy: Noisy) -> Estimate:
        return group.measures[noisy.measure][noisy.position]

    match figure:
        case People():
            return _count(Estimate(group.people, 0))
        case Count(count):
            return _count(read(count))
        case Sum(total, values):
            return _sum(figure, read(total), values and read(values))
        case Mean(total, count):
            return _mean(read(total), read(count))
        case Moment(function, sums):
            moment = _moment(function, {name: read(noisy) for name, noisy in sums.items()})
            return None if moment is None else f"{moment:z.8g}".encode()
        case Quantile(noisy, decimals):
            value, _, trusted = read(noisy)
            return (
                None
                if not trusted
                else f"{value:z.12g}".encode()
                if decimals is None
                else _print(value, decimals)
            )
        case First(candidates):
            return next((value for value, count in candidates if _is_someone(read(count))), None)
        case _:
            assert_never(figure)


def _is_someone(count: Estimate) -> bool:
    return count.value > max(0.5, _CLEARLY * count.sigma)


def _can_divide(count: Estimate) -> bool:
    return count.trusted and count.value > max(0.5, 3 * count.sigma)


def _count(count: Estimate) -> Value:
    if not count.trusted:
        return None if _is_someone(count) else b"0"
    return _print(min(max(0, count.value), _LARGEST_COUNT), 0)


def _sum(figure: Sum, total: Estimate, count: Estimate | None) -> Value:
    of_nothing = (
        count and count.trusted and count.value + 6 * count.sigma < 1 and abs(total.value) <= 6 * total.sigma
    )
    if of_nothing or not total.trusted:
        return None
    value = min(max(-figure.largest, total.value), figure.largest)
    return _print(value, _decimals(total.sigma) if figure.decimals is None else figure.decimals)


def _mean(total: Estimate, count: Estimate) -> Value:
    if not (total.trusted and _can_divide(count)):
        return None
    mean = total.value / count.value
    return _print(mean, _decimals(hypot(total.sigma, mean * count.sigma) / count.value))


def _moment(function: str, sums: Mapping[str, Estimate]) -> float | None:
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
    varies = {name: about_mean[name] > 6 * _spread_noise(sums, name) for name in ("xx", "yy") if name in sums}
    divisor = n if function.endswith("_pop") else n - 1
    match function:
        case "regr_sxx" | "regr_syy" | "regr_sxy":
            return xy if function == "regr_sxy" else max(0, about_mean[function[-2:]])
        case "regr_slope" | "regr_r2" | "corr" if not varies["xx"]:
            return None
        case "regr_slope":
            return xy / xx
        case "regr_r2" | "corr" if not varies["yy"]:
            return 1 if function == "regr_r2" else None
        case "regr_r2" | "corr":
            correlation = min(max(-1, xy / sqrt(xx * yy)), 1)
            return correlation if function == "corr" else correlation**2
        case _ if divisor < 0.5:
            return None
        case "covar_pop" | "covar_samp":
            return xy / divisor
    return sqrt(max(0, xx) / divisor) if function.startswith("stddev") else max(0, xx) / divisor


def _spread_noise(sums: Mapping[str, Estimate], squares: str) -> float:
    """The σ of Σx² - (Σx)² / n, with what rounding can add."""
    values, count = sums[squares[0]], sums["n"]
    mean, rounding = values.value / count.value, 1e-8 * sums[squares].value
    return hypot(sums[squares].sigma, 2 * mean * values.sigma, mean**2 * count.sigma, rounding)


def _decimals(sigma: float) -> int:
    """Enough that rounding is nothing beside the noise."""
    return min(max(0, 2 - floor(log10(sigma))), 40) if sigma else 0


def _print(value: float, decimals: int) -> bytes:
    return f"{value:z.{decimals}f}".encode()
