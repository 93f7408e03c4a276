"""Divide a release's cost among its mechanisms. Nothing here sees data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from math import isqrt

from pgveil.accountant.cost import Cost
from pgveil.accountant.mechanisms.noise import Gaussian, Laplace, Noise
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.model.domains import KeyDomain
from pgveil.model.grid import Axis
from pgveil.model.release import (
    MAX_GROUPS_PER_PERSON,
    WEIGHT,
    Count,
    DistinctValues,
    FirstPresent,
    Mean,
    Measure,
    Measured,
    Mechanism,
    Mode,
    NoiseLevel,
    Quantiles,
    ReleaseSpec,
    Thresholded,
    Totals,
    Ungrouped,
)

# Of a grouped release's cost. Its weights get a glance if its totals can select the groups too.
_GLANCE, _LEAST_FOR_WEIGHTS, _WEIGHTS_ALONE = Fraction(1, 25), Fraction(1, 4), Fraction(2, 5)
_WITHHELD_SHARE, _CALENDAR_SHARE = Fraction(1, 40), Fraction(1, 50)
# What each look at a histogram costs, of what one total gets. Only small tables need more than the first.
_LOOKS = (Fraction(1, 10), Fraction(1, 5), Fraction(7, 20))
_SEARCH_WEIGHT = 2  # Beside 1 for each total.
_DIVISOR_WEIGHT = Fraction(1, 2)  # An average of one row each suffers more from its sum than from its count.


@dataclass(frozen=True, slots=True)
class Calibration:
    """The noise of each of a release's mechanisms."""

    selection: Selection | None
    histograms: Mapping[int, tuple[Gaussian, ...]]  # By contribution, each look that may be taken.
    measures: tuple[Noise, ...]  # Each measure splits its own.
    withheld: Gaussian | None = None  # Counts the people whose groups are not shown.
    domain: KeyDomain | None = None
    calendars: tuple[Gaussian, ...] = ()  # Each finds the years of one of the domain's open calendars.

    @property
    def rho(self) -> Fraction:
        looks = (look for looks in self.histograms.values() for look in looks)
        noises = [
            self.selection and self.selection.noise,
            self.withheld,
            *self.calendars,
            *looks,
            *self.measures,
        ]
        return sum((noise.rho for noise in noises if noise), Fraction())

    def after_looks(self, spec: ReleaseSpec, contribution: int, looks: int) -> "Calibration":
        """With no more looks at that histogram, whose cost goes to its measure. Ensures: the same `rho`."""
        saved, measures = sum(look.rho for look in self.histograms[contribution][looks:]), list(self.measures)
        payer = _payer(spec, contribution)
        measures[payer] = replace(measures[payer], rho=measures[payer].rho + saved)
        return replace(
            self,
            histograms={**self.histograms, contribution: self.histograms[contribution][:looks]},
            measures=tuple(measures),
        )

    def with_look(self, spec: ReleaseSpec, contribution: int, share: Fraction) -> "Calibration":
        """With one more look, last in its list, at a share of its measure's cost. Ensures: the same `rho`."""
        payer, measures = _payer(spec, contribution), list(self.measures)
        look = Gaussian(measures[payer].rho * share)
        measures[payer] = replace(measures[payer], rho=measures[payer].rho - look.rho)
        looks = (*self.histograms[contribution], look)
        return replace(self, histograms={**self.histograms, contribution: looks}, measures=tuple(measures))

    def reshared(self, weights: Mapping[int, Fraction]) -> "Calibration":
        """With the cost of those measures divided anew. Ensures: the same `rho`."""
        each = sum(self.measures[number].rho for number in weights) / sum(weights.values(), Fraction())
        measures = (
            replace(noise, rho=each * weights[number]) if number in weights else noise
            for number, noise in enumerate(self.measures)
        )
        return replace(self, measures=tuple(measures))


def noise_level(rho: Fraction, mechanism: Mechanism) -> NoiseLevel:
    """Weights grow only once selection's noise is a small fraction of a person, and all reach 1."""
    weight_norm = min(max(1, isqrt(int(rho)) // 32), isqrt(MAX_GROUPS_PER_PERSON) + 1)
    return NoiseLevel(weight_norm, is_negligible=rho >= 500, mechanism=mechanism)


def can_use_known_keys(spec: ReleaseSpec, rho: Fraction) -> bool:
    """Only while the flat zone, of k - 1 people, is no wider than the noise."""
    return (
        isinstance(spec.selection, Thresholded)
        and not spec.selection.needs_diversity
        and all(is_gate(spec, measure) for measure in spec.measures)
        and 2 * rho * max(1, spec.selection.min_group_size - 1) ** 2 <= 1
    )


def is_gate(spec: ReleaseSpec, measure: Measure) -> bool:
    """Whether it can be measured for every candidate, and select groups."""
    return isinstance(measure, Totals) and not measure.as_vector and not _is_laplace(spec, measure)


def has_margins(spec: ReleaseSpec) -> bool:
    """Whether its margins tell when enough has been spent. Any other release takes its whole ceiling."""

    def has_margin(measure: Measure) -> bool:
        if isinstance(measure, Quantiles):
            return not measure.is_extreme and measure.grid.axis is Axis.NUMBERS
        return isinstance(measure, DistinctValues) or is_gate(spec, measure)

    return all(map(has_margin, spec.measures)) and not any(
        isinstance(each, FirstPresent) for each in spec.outputs
    )


def calibrate(spec: ReleaseSpec, cost: Cost, domain: KeyDomain | None = None) -> Calibration:
    """Ensures: together, the mechanisms cost at most `cost`."""
    selection, withheld, calendars, left = None, None, list[Gaussian](), cost.rho
    domain = domain if can_use_known_keys(spec, cost.rho) else None
    if isinstance(spec.selection, Thresholded):
        withheld = Gaussian(left * _WITHHELD_SHARE)
        if domain and (open_ones := sum(factor.is_open for factor in domain.factors)):
            calendars = [Gaussian(left * _CALENDAR_SHARE / open_ones)] * open_ones
        left -= sum(noise.rho for noise in (withheld, *calendars))
        selection = _selection(spec, spec.selection, Cost(left, cost.delta))
        left -= selection.noise.rho
    weights = _weights(spec)
    each = left / (sum(weights) or 1)
    rhos = [each * weight for weight in weights]
    learned = [at for measure in spec.measures for at in measure.contributions if spec.contributions[at].grid]
    histograms = dict.fromkeys(learned, tuple(Gaussian(each * look) for look in _LOOKS))
    for contribution in histograms:
        rhos[_payer(spec, contribution)] -= each * sum(_LOOKS)
    measures = (
        Laplace(rho) if _is_laplace(spec, measure) else Gaussian(rho)
        for measure, rho in zip(spec.measures, rhos, strict=True)
    )
    return Calibration(selection, histograms, tuple(measures), withheld, domain, tuple(calendars))


def _selection(spec: ReleaseSpec, groups: Thresholded, cost: Cost) -> Selection:
    gates, share = 0, _WEIGHTS_ALONE if spec.measures else Fraction(1)
    as_count = 1 if WEIGHT in _shown_counts(spec) else _DIVISOR_WEIGHT if WEIGHT in _divisors(spec) else 0
    if as_count:
        share = max(_LEAST_FOR_WEIGHTS, as_count / (as_count + sum(_weights(spec), Fraction())))
    elif not (groups.needs_diversity or spec.noise_level.is_negligible):
        gates = sum(2 * len(measure.contributions) for measure in spec.measures if is_gate(spec, measure))
        share = _GLANCE if gates else share
    weight_norm = spec.noise_level.weight_norm if spec.max_groups > 1 else 1
    noise = Gaussian(cost.rho * share)
    return Selection(noise, cost.delta, groups.min_group_size, groups.max_groups, weight_norm, gates)


def shares_of_cost(spec: ReleaseSpec) -> dict[int, float]:
    """By measure, with the looks at its histograms. The weights have theirs if they serve as a count."""
    calibration = calibrate(spec, Cost(Fraction(1), Fraction(1)))
    for contribution in calibration.histograms:
        calibration = calibration.after_looks(spec, contribution, 0)
    shares = {number: float(noise.rho) for number, noise in enumerate(calibration.measures)}
    return shares | (
        {WEIGHT.measure: float(calibration.selection.noise.rho)} if calibration.selection else {}
    )


def mechanism_names(spec: ReleaseSpec) -> list[str]:
    """Each kind of mechanism that the release runs, once."""
    names = ["gaussian threshold"] if isinstance(spec.selection, Thresholded) else []
    names += ["gaussian histogram" for contribution in spec.contributions if contribution.grid]
    return list(dict.fromkeys([*names, *(mechanism_name(spec, measure) for measure in spec.measures)]))


def mechanism_name(spec: ReleaseSpec, measure: Measure) -> str:
    match measure:
        case Mode():
            return "exponential choice"
        case Quantiles():
            return "gaussian search"
    return "laplace noise" if _is_laplace(spec, measure) else "gaussian noise"


def _is_laplace(spec: ReleaseSpec, measure: Measure) -> bool:
    """Only if the SQL bounds it all in L1. Gaussian noise is safe either way, as L2 is at most L1."""
    return all(spec.contributions[at].mechanism is Mechanism.LAPLACE for at in measure.contributions)


def _payer(spec: ReleaseSpec, contribution: int) -> int:
    """The measure whose share pays for a histogram. Its weight is at least 1 for each of those."""
    return next(at for at, measure in enumerate(spec.measures) if contribution in measure.contributions)


def _shown_counts(spec: ReleaseSpec) -> set[Measured]:
    return {each.count for each in spec.outputs if isinstance(each, Count)}


def _divisors(spec: ReleaseSpec) -> set[Measured]:
    return {each.count for each in spec.outputs if isinstance(each, Mean)}


def _weights(spec: ReleaseSpec) -> list[Fraction]:
    divisors = _divisors(spec) - _shown_counts(spec) - {WEIGHT}
    alone = {each.measure for each in divisors if len(spec.measures[each.measure].contributions) == 1}
    # Beside a learned bound it matters less still, unless it has to choose the groups.
    means = [each for each in spec.outputs if isinstance(each, Mean)]
    is_minor = (isinstance(spec.selection, Ungrouped) or WEIGHT in _shown_counts(spec)) and all(
        spec.contributions[spec.contribution_of(each.total)].grid for each in means
    )
    return [
        _DIVISOR_WEIGHT / (2 if is_minor else 1)
        if at in alone and not spec.contributions[measure.contributions[0]].grid
        else Fraction(_weight(measure))
        for at, measure in enumerate(spec.measures)
    ]


def _weight(measure: Measure) -> int:
    if isinstance(measure, Quantiles):
        return _SEARCH_WEIGHT * len(measure.targets)
    return len(measure.contributions) if isinstance(measure, Totals) and not measure.as_vector else 1
