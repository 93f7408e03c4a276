"""Print noisy totals as the aggregates that were asked for, with margins. Post-processing, and so free."""

from collections.abc import Mapping, Sequence
from math import floor, hypot, isfinite, log10, sqrt
from typing import NamedTuple, assert_never

from pgveil.accountant.margins import TWO_SIDED, margin
from pgveil.accountant.totals import Estimate
from pgveil.model.release import Count, Figure, First, Mean, Moment, Noisy, People, Quantile, Sum, Value

_LARGEST_COUNT = 9e18
_CLEARLY, _SURELY = 4.5, 6  # In σ.


class NoisyGroup(NamedTuple):
    people: Estimate
    measures: Sequence[Sequence[Estimate]]


class Shown(NamedTuple):
    figure: Value = None
    margin: Value = None


def present(figure: Figure, group: NoisyGroup) -> Shown:
    def read(noisy: Noisy) -> Estimate:
        return group.measures[noisy.measure][noisy.position]

    match figure:
        case People():
            return _count(group.people)
        case Count(count):
            return _count(read(count))
        case Sum(total, values):
            return _sum(figure, read(total), values and read(values))
        case Mean(total, count, centre):
            return _mean(read(total), read(count), centre)
        case Moment(function, noisy_sums):
            sums = {name: read(noisy) for name, noisy in noisy_sums.items()}
            if (moment := _moment(function, sums)) is None:
                return Shown()
            is_spread = function.startswith(("var", "stddev"))
            return Shown(
                _digits(moment, 8), _digits(_spread_margin(function, sums), 8) if is_spread else None
            )
        case Quantile(noisy, decimals):
            return _quantile(read(noisy), decimals)
        case First(candidates):
            return Shown(next((value for value, count in candidates if _is_someone(read(count))), None))
        case _:
            assert_never(figure)


def _is_someone(count: Estimate) -> bool:
    return count.value > max(0.5, count.reach(_CLEARLY))


def _can_divide(count: Estimate) -> bool:
    return count.trusted and count.value > max(0.5, count.reach(3))


def _count(count: Estimate) -> Shown:
    if not count.trusted:
        return Shown(None if _is_someone(count) else b"0")
    return Shown(
        *(_print(min(max(0, each), _LARGEST_COUNT), 0) for each in (count.value, margin((1, count))))
    )


def _sum(figure: Sum, total: Estimate, count: Estimate | None) -> Shown:
    of_nothing = (
        count
        and count.trusted
        and count.value + count.reach(_SURELY) < 1
        and abs(total.value) <= total.reach(_SURELY)
    )
    if of_nothing or not total.trusted:
        return Shown()
    decimals = _decimals(total.sigma) if figure.decimals is None else figure.decimals
    both = total.value, margin((1, total))
    return Shown(*(_print(min(max(-figure.largest, each), figure.largest), decimals) for each in both))


def _mean(total: Estimate, count: Estimate, centre: float) -> Shown:
    if not (total.trusted and _can_divide(count)):
        return Shown()
    mean = total.value / count.value
    decimals = _decimals(hypot(total.sigma, mean * count.sigma) / count.value)
    width = margin((1, total), (-mean, count)) / count.value
    return Shown(_print(centre + mean, decimals), _print(width, decimals))


def _quantile(found: Estimate, decimals: int | None) -> Shown:
    def show(value: float, digits: int) -> Value:
        return _digits(value, digits) if decimals is None else _print(value, decimals)

    if not found.trusted:
        return Shown()
    return Shown(show(found.value, 12), show(TWO_SIDED * found.sigma, 4) if isfinite(found.sigma) else None)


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
    varies = {name: about_mean[name] > _spread_noise(sums, name) for name in ("xx", "yy") if name in sums}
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
    """The most that noise and rounding add to Σx² - (Σx)² / n."""
    mean, rounding = sums[squares[0]].value / sums["n"].value, 6e-8 * sums[squares].value
    of_squares, of_values, of_count = (sums[name].reach(_SURELY) for name in (squares, squares[0], "n"))
    return hypot(of_squares, 2 * mean * of_values, mean**2 * of_count, rounding)


def _spread_margin(function: str, sums: Mapping[str, Estimate]) -> float:
    n = sums["n"].value
    divisor, mean = n if function.endswith("_pop") else n - 1, sums["x"].value / n
    variance = max(0, sums["xx"].value - mean**2 * n) / divisor
    width = margin((1, sums["xx"]), (-2 * mean, sums["x"]), (mean**2 - variance, sums["n"])) / divisor
    if function.startswith("var"):
        return width
    return (sqrt(variance + width) - sqrt(max(0, variance - width))) / 2 if variance > width else sqrt(width)


def _decimals(sigma: float) -> int:
    """Enough that rounding is nothing beside the noise."""
    return min(max(0, 2 - floor(log10(sigma))), 40) if sigma else 0


def _print(value: float, decimals: int) -> bytes:
    return f"{value:z.{decimals}f}".encode()


def _digits(value: float, digits: int) -> bytes:
    return f"{value:z.{digits}g}".encode()
