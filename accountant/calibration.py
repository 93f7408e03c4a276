"""Divide a release's cost among its mechanisms. Nothing here sees data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from math import isqrt

from pgveil.accountant.noise import Gaussian, Laplace, Noise
from pgveil.accountant.selection import Selection
from pgveil.model.release import (
    MAX_GROUPS_PER_PERSON,
    Commonest,
    Count,
    Mean,
    Measure,
    Mechanism,
    Quantiles,
    ReleaseSpec,
    Resolution,
    Totals,
)

_SELECTION_SHARE = Fraction(2, 5)
# What each look at a part's census costs, of what one total gets. Only small tables need more than the first.
_LOOKS = (Fraction(1, 10), Fraction(1, 5), Fraction(7, 20))
_SEARCH_WEIGHT = 2  # Beside 1 for each total.
_DIVISOR_WEIGHT = Fraction(1, 2)  # An average of one row each suffers more from its sum than from its count.


@dataclass(frozen=True, slots=True)
class Cost:
    rho: Fraction
    delta: Fraction


@dataclass(frozen=True, slots=True)
class Mechanisms:
    selection: Selection | None
    censuses: Mapping[int, tuple[Gaussian, ...]]  # By part, each look that may be taken.
    measures: tuple[Noise, ...]  # Each measure splits its own.

    @property
    def rho(self) -> Fraction:
        noises = [*(look for looks in self.censuses.values() for look in looks), *self.measures]
        return sum(
            (noise.rho for noise in noises), self.selection.noise.rho if self.selection else Fraction()
        )

    def after_looks(self, spec: ReleaseSpec, part: int, looks: int) -> "Mechanisms":
        """With no more looks at that part, whose cost goes back to its measure. Ensures: the same `rho`."""
        saved, measures = sum(look.rho for look in self.censuses[part][looks:]), list(self.measures)
        payer = _payer(spec, part)
        measures[payer] = replace(measures[payer], rho=measures[payer].rho + saved)
        return replace(
            self, censuses={**self.censuses, part: self.censuses[part][:looks]}, measures=tuple(measures)
        )


def resolution(rho: Fraction, mechanism: Mechanism) -> Resolution:
    """Weights grow only once selection's noise is a small fraction of a person, and all reach 1."""
    spread = min(max(1, isqrt(int(rho)) // 32), isqrt(MAX_GROUPS_PER_PERSON) + 1)
    return Resolution(spread, fine=rho >= 500, mechanism=mechanism)


def calibrate(spec: ReleaseSpec, cost: Cost) -> Mechanisms:
    """Ensures: together, the mechanisms cost at most `cost`."""
    selection, left = None, cost.rho
    if spec.min_group_size is not None:
        noise = Gaussian(left * _SELECTION_SHARE if spec.measures else left)
        spread = spec.resolution.spread if spec.max_groups > 1 else 1
        selection = Selection(noise, float(cost.delta), spec.min_group_size, spec.max_groups, spread)
        left -= noise.rho
    weights = _weights(spec)
    each = left / (sum(weights) or 1)
    rhos = [each * weight for weight in weights]
    learned = [at for measure in spec.measures for at in measure.parts if spec.parts[at].grid]
    censuses = dict.fromkeys(learned, tuple(Gaussian(each * look) for look in _LOOKS))
    for part in censuses:
        rhos[_payer(spec, part)] -= each * sum(_LOOKS)
    measures = (
        Laplace(rho) if _is_laplace(spec, measure) else Gaussian(rho)
        for measure, rho in zip(spec.measures, rhos, strict=True)
    )
    return Mechanisms(selection, censuses, tuple(measures))


def mechanism_names(spec: ReleaseSpec) -> list[str]:
    """Each kind of mechanism that the release runs, once."""
    names = ["gaussian threshold"] * (spec.min_group_size is not None)
    names += ["gaussian census" for part in spec.parts if part.grid]
    return list(dict.fromkeys([*names, *(mechanism_name(spec, measure) for measure in spec.measures)]))


def mechanism_name(spec: ReleaseSpec, measure: Measure) -> str:
    match measure:
        case Commonest():
            return "exponential choice"
        case Quantiles():
            return "gaussian search"
    return "laplace noise" if _is_laplace(spec, measure) else "gaussian noise"


def _is_laplace(spec: ReleaseSpec, measure: Measure) -> bool:
    """Only if the SQL bounds every part in L1. Gaussian noise is safe either way, as L2 is at most L1."""
    return all(spec.parts[at].mechanism is Mechanism.LAPLACE for at in measure.parts)


def _payer(spec: ReleaseSpec, part: int) -> int:
    """The measure whose share pays for a part's census. Its weight is at least 1 for each such part."""
    return next(at for at, measure in enumerate(spec.measures) if part in measure.parts)


def _weights(spec: ReleaseSpec) -> list[Fraction]:
    shown = {figure.count for figure in spec.figures if isinstance(figure, Count)}
    divisors = {figure.count for figure in spec.figures if isinstance(figure, Mean)} - shown
    alone = {each.measure for each in divisors if len(spec.measures[each.measure].parts) == 1}
    return [
        _DIVISOR_WEIGHT
        if at in alone and not spec.parts[measure.parts[0]].grid
        else Fraction(_weight(measure))
        for at, measure in enumerate(spec.measures)
    ]


def _weight(measure: Measure) -> int:
    if isinstance(measure, Quantiles):
        return _SEARCH_WEIGHT * len(measure.searches)
    return len(measure.parts) if isinstance(measure, Totals) and not measure.as_vector else 1
