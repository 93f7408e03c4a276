"""Turn a release's exact totals into noisy rows: select groups, learn bounds, clip, add noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import sqrt

from pgveil.accountant.bounds import Bound, choose_bound, take_census
from pgveil.accountant.calibration import Mechanisms
from pgveil.accountant.figures import NoisyGroup, present
from pgveil.accountant.noise import Gaussian, choose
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
    Quantiles,
    ReleaseSpec,
    Row,
    Totals,
)


@dataclass(frozen=True, slots=True)
class NoisyRelease:
    """Safe to show: every field is a function of the mechanisms' outputs."""

    spec: ReleaseSpec
    rows: list[Row]  # The keys, the figures, and then a margin for each figure.
    bounds: list[Bound | None]  # By part. None: too few people to learn it.
    threshold: float | None


def release(spec: ReleaseSpec, mechanisms: Mechanisms, exact: ExactTotals) -> NoisyRelease:
    """Ensures: `mechanisms.rho`-zCDP, but for the selection's δ. Each mechanism runs at most once."""
    selection = mechanisms.selection
    people = selection.select([group.weight for group in exact.groups]) if selection else {0: 0.0}
    # The source's order could depend on withheld groups.
    chosen = sorted(people, key=lambda index: [(v is None, v) for v in exact.groups[index].key])
    groups = [exact.groups[index] for index in chosen]
    bounds = [_learn_bound(spec, mechanisms, exact, part, len(groups)) for part in range(len(spec.parts))]
    limits = [
        Limit(bound.cell if bound else 0, part.bound, not bound)
        for bound, part in zip(bounds, spec.parts, strict=True)
    ]
    if spec.measures and isinstance(spec.measures[0], Commonest):
        rows = _commonest(groups, limits[0], mechanisms.measures[0])
    else:
        measures = [
            _estimate(
                measure,
                [group.entries[at] for group in groups],
                [limits[part] for part in measure.parts],
                noise,
                spec,
            )
            for at, (measure, noise) in enumerate(zip(spec.measures, mechanisms.measures, strict=True))
        ]
        noisy = (
            NoisyGroup(people[index], [measure[at] for measure in measures])
            for at, index in enumerate(chosen)
        )
        rows = [
            [*group.key, *(present(figure, each) for figure in spec.figures), *[None] * len(spec.figures)]
            for group, each in zip(groups, noisy, strict=True)
        ]
    return NoisyRelease(spec, rows, bounds, selection.threshold if selection else None)


def _learn_bound(
    spec: ReleaseSpec, mechanisms: Mechanisms, exact: ExactTotals, part: int, released: int
) -> Bound | None:
    grid = spec.parts[part].grid
    if grid is None:
        return Bound(0)
    people = {cell: count for (of_part, cell), count in exact.census.items() if of_part == part}
    census = take_census(people, grid, mechanisms.censuses[part])
    sigma = min(
        noise.split(len(measure.parts)).sigma
        for measure, noise in zip(spec.measures, mechanisms.measures, strict=True)
        if part in measure.parts
    )
    # Noise lands on every released group, while one person's loss is spread over those that they are in.
    groups = max(1, released)
    bound = choose_bound(census, noise_cost=sigma * groups / sqrt(min(groups, spec.max_groups)))
    would_see_anyone = census.sigma < 0.1
    return bound or (Bound(ZERO_CELL) if would_see_anyone else None)


def _estimate(
    measure: Measure, groups: Sequence[Entries], limits: Sequence[Limit], noise: Gaussian, spec: ReleaseSpec
) -> list[Sequence[Estimate]]:
    match measure:
        case Quantiles():
            return estimate_quantiles(groups, measure, limits[0], noise, spec.resolution.fine)
        case DistinctValues():
            return estimate_distinct(groups, limits[0], noise)
        case Totals(as_vector=True):
            return estimate_vectors(groups, limits, noise)
    return estimate_totals(groups, limits, noise)


def _commonest(groups: Sequence[ExactGroup], limit: Limit, noise: Gaussian) -> list[Row]:
    """Requires: the groups are sorted by key."""
    contests = [list(rivals) for _, rivals in groupby(groups, lambda group: group.key[:-1])]
    scores = [[clip(group.entries[0], [limit.cell])[0] for group in rivals] for rivals in contests]
    winners = choose(noise.rho, scores, CLIPPED_SENSITIVITY)
    return [rivals[winner].key for rivals, winner in zip(contests, winners, strict=True)]
