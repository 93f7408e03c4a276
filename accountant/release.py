"""Turn a release's exact totals into noisy rows: select groups, learn bounds, clip, add noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import sqrt

from pgveil.accountant.bounds import Bound, NoisyCensus, choose_bound, people_seen, take_census
from pgveil.accountant.calibration import Mechanisms
from pgveil.accountant.figures import NoisyGroup, present
from pgveil.accountant.margins import with_losses
from pgveil.accountant.noise import Gaussian, Noise, choose
from pgveil.accountant.quantiles import estimate_quantiles
from pgveil.accountant.totals import (
    CLIPPED_SENSITIVITY,
    Entries,
    Estimate,
    Limit,
    clip,
    estimate_distinct,
    estimate_totals,
    estimate_vectors,
)
from pgveil.model.release import (
    ZERO_CELL,
    Commonest,
    DistinctValues,
    ExactGroup,
    ExactTotals,
    Measure,
    Mechanism,
    Quantiles,
    ReleaseSpec,
    Row,
    Totals,
)

# In σ: with so many people in a census, a closer look would cost more than it gains.
_PLENTY = 150


@dataclass(frozen=True, slots=True)
class NoisyRelease:
    """Safe to show: every field is a function of the mechanisms' outputs."""

    spec: ReleaseSpec
    rows: list[Row]  # The keys, the figures, and then a margin for each figure.
    bounds: list[Bound | None]  # By part. None: too few people to learn it.
    threshold: float | None


def release(spec: ReleaseSpec, mechanisms: Mechanisms, exact: ExactTotals) -> NoisyRelease:
    """Ensures: `mechanisms.rho`-zCDP, but for the selection's δ. Each mechanism runs at most once.

    Noisy outputs decide how the cost is divided, but never what it adds up to.
    """
    selection = mechanisms.selection
    people = selection.select([group.weight for group in exact.groups]) if selection else {0: 0.0}
    # The source's order could depend on withheld groups.
    chosen = sorted(people, key=lambda index: [(v is None, v) for v in exact.groups[index].key])
    groups = [exact.groups[index] for index in chosen]
    weights = [people[index] for index in chosen] if selection else None
    bounds: list[Bound | None] = [Bound(0)] * len(spec.parts)
    censuses = {}
    for part, looks in mechanisms.censuses.items():
        cells = {cell: count for (of_part, cell), count in exact.census.items() if of_part == part}
        censuses[part], taken = _look(cells, spec.parts[part].grid or range(0), looks)
        mechanisms = mechanisms.after_looks(spec, part, taken)
    for part, census in censuses.items():
        bounds[part] = _learn_bound(spec, mechanisms, census, part, weights)
    if spec.measures and isinstance(spec.measures[0], Commonest):
        rows = _commonest(groups, _limit(spec, bounds, 0), mechanisms.measures[0])
    else:
        measures = [
            _estimate(spec, measure, [group.entries[at] for group in groups], bounds, noise, weights)
            for at, (measure, noise) in enumerate(zip(spec.measures, mechanisms.measures, strict=True))
        ]
        sigma = selection.sigma if selection else 0
        rows = [
            _row(spec, group.key, NoisyGroup(Estimate(people[index], sigma), estimates))
            for index, group, *estimates in zip(chosen, groups, *measures, strict=True)
        ]
    return NoisyRelease(spec, rows, bounds, selection.threshold if selection else None)


def _look(cells: Mapping[int, int], grid: range, looks: Sequence[Gaussian]) -> tuple[NoisyCensus, int]:
    """A census, and how many looks it took: a second if it shows few people, and a third if nobody."""
    census, taken = take_census(cells, grid, looks[0]), 1
    for look, enough in zip(looks[1:], (_PLENTY, 0), strict=True):
        if people_seen(census) > enough * census.sigma:
            break
        census, taken = census.joined(take_census(cells, grid, look)), taken + 1
    return census, taken


def _learn_bound(
    spec: ReleaseSpec, mechanisms: Mechanisms, census: NoisyCensus, part: int, weights: Sequence[float] | None
) -> Bound | None:
    if not (people := people_seen(census)):
        would_see_anyone = census.sigma < 0.1
        return Bound(ZERO_CELL) if would_see_anyone else None
    users = [pair for pair in zip(spec.measures, mechanisms.measures, strict=True) if part in pair[0].parts]
    sigma = min(noise.split(len(measure.parts)).sigma for measure, noise in users)
    clamped = all(isinstance(measure, Totals) and measure.clamped for measure, _ in users)
    groups, in_l1 = len(weights or [1]), spec.parts[part].mechanism is Mechanism.LAPLACE
    # A vector of L2 norm 1 adds up to about √t over someone's t groups, and so do their weights.
    reach = min(max(1, sum(weights or []) / people), 1 if in_l1 else sqrt(min(groups, spec.max_groups)))
    return choose_bound(census, sigma, groups, reach, clamped=clamped)


def _limit(spec: ReleaseSpec, bounds: Sequence[Bound | None], part: int) -> Limit:
    bound = bounds[part]
    return Limit(bound.cell if bound else 0, spec.parts[part].bound, not bound)


def _estimate(
    spec: ReleaseSpec,
    measure: Measure,
    groups: Sequence[Entries],
    bounds: Sequence[Bound | None],
    noise: Noise,
    weights: Sequence[float] | None,
) -> list[Sequence[Estimate]]:
    limits = [_limit(spec, bounds, part) for part in measure.parts]
    own = [bounds[part] or Bound(0) for part in measure.parts]
    match measure:
        case Quantiles():
            return estimate_quantiles(groups, measure, limits[0], noise, spec.resolution.fine, own[0].loss)
        case Totals(as_vector=True):
            return estimate_vectors(groups, limits, noise)
        case DistinctValues():
            parts = [estimate_distinct(groups, limits[0], noise)]
        case _:
            parts = estimate_totals(groups, limits, noise)
    parts = [
        with_losses(each, bound, weights) if bound.mass else each
        for each, bound in zip(parts, own, strict=True)
    ]
    return list(zip(*parts, strict=True))


def _row(spec: ReleaseSpec, key: Row, group: NoisyGroup) -> Row:
    shown = [present(figure, group) for figure in spec.figures]
    return [*key, *(each.figure for each in shown), *(each.margin for each in shown)]


def _commonest(groups: Sequence[ExactGroup], limit: Limit, noise: Noise) -> list[Row]:
    """Requires: the groups are sorted by key."""
    contests = [list(rivals) for _, rivals in groupby(groups, lambda group: group.key[:-1])]
    scores = [[clip(group.entries[0], [limit.cell])[0] for group in rivals] for rivals in contests]
    winners = choose(noise.rho, scores, CLIPPED_SENSITIVITY)
    return [rivals[winner].key for rivals, winner in zip(contests, winners, strict=True)]
