"""Divide a release's cost among its mechanisms. Nothing here sees data."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from math import isqrt

from pgveil.accountant.noise import Gaussian
from pgveil.accountant.selection import Selection
from pgveil.model.release import (
    MAX_GROUPS_PER_PERSON,
    Commonest,
    Measure,
    Mechanism,
    Quantiles,
    ReleaseSpec,
    Resolution,
    Totals,
)

_SELECTION_SHARE = Fraction(2, 5)
_CENSUS_WEIGHT = Fraction(1, 3)  # Beside 1 for each total.
_SEARCH_WEIGHT = 2


@dataclass(frozen=True, slots=True)
class Cost:
    rho: Fraction
    delta: Fraction


@dataclass(frozen=True, slots=True)
class Mechanisms:
    selection: Selection | None
    censuses: Mapping[int, Gaussian]  # By part.
    measures: tuple[Gaussian, ...]  # Each measure splits its own.

    @property
    def rho(self) -> Fraction:
        noises = [*self.censuses.values(), *self.measures]
        return sum(
            (noise.rho for noise in noises), self.selection.noise.rho if self.selection else Fraction()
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
    learned = [index for index, part in enumerate(spec.parts) if part.grid]
    weight = sum(map(_weight, spec.measures)) + len(learned) * _CENSUS_WEIGHT
    return Mechanisms(
        selection,
        {part: Gaussian(left * _CENSUS_WEIGHT / weight) for part in learned},
        tuple(Gaussian(left * _weight(measure) / weight) for measure in spec.measures),
    )


def mechanism_names(spec: ReleaseSpec) -> list[str]:
    """Each kind of mechanism that the release runs, once."""
    names = ["gaussian threshold"] * (spec.min_group_size is not None)
    names += ["gaussian census" for part in spec.parts if part.grid]
    return list(dict.fromkeys([*names, *map(_name, spec.measures)]))


def _name(measure: Measure) -> str:
    if isinstance(measure, Commonest):
        return "exponential choice"
    return "gaussian search" if isinstance(measure, Quantiles) else "gaussian noise"


def _weight(measure: Measure) -> int:
    if isinstance(measure, Quantiles):
        return _SEARCH_WEIGHT * len(measure.searches)
    return len(measure.parts) if isinstance(measure, Totals) and not measure.as_vector else 1
