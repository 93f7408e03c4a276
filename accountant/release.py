"""Turn a release's exact totals into noisy rows: select groups, learn bounds, clip, add noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import isqrt, sqrt

from pgveil.accountant.bounds import Bound, choose_bound, take_census
from pgveil.accountant.calibration import Mechanisms
from pgveil.accountant.figures import Estimate, NoisyGroup, present
from pgveil.accountant.noise import Gaussian
from pgveil.model.release import SENSITIVITY, UNIT, ZERO_CELL, ExactGroup, ExactTotals, ReleaseSpec, Row, edge

_FACTOR_BITS = 64
CLIPPED_SENSITIVITY = SENSITIVITY << _FACTOR_BITS


@dataclass(frozen=True, slots=True)
class NoisyRelease:
    """Safe to show: every field is a function of the mechanisms' outputs."""

    spec: ReleaseSpec
    rows: list[Row]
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
    measures = [
        _estimate(groups, index, [bounds[part] for part in measure.parts], mechanisms.totals[index])
        for index, measure in enumerate(spec.measures)
    ]
    rows: list[Row] = []
    for position, index in enumerate(chosen):
        group = NoisyGroup(people[index], [measure[position] for measure in measures])
        rows.append([*exact.groups[index].key, *(present(figure, group) for figure in spec.figures)])
    return NoisyRelease(spec, rows, bounds, selection.threshold if selection else None)


def _learn_bound(
    spec: ReleaseSpec, mechanisms: Mechanisms, exact: ExactTotals, part: int, released: int
) -> Bound | None:
    grid = spec.parts[part].grid
    if grid is None:
        return Bound(0)
    people = {cell: count for (of_part, cell), count in exact.census.items() if of_part == part}
    census = take_census(people, grid, mechanisms.censuses[part])
    # Noise lands on every released group, while one person's loss is spread over those that they are in.
    groups = max(1, released)
    sigma = mechanisms.totals[0][0].sigma
    bound = choose_bound(census, noise_cost=sigma * groups / sqrt(min(groups, spec.max_groups)))
    would_see_anyone = census.sigma < 0.1
    return bound or (Bound(ZERO_CELL) if would_see_anyone else None)


def _estimate(
    groups: Sequence[ExactGroup], measure: int, bounds: Sequence[Bound | None], noises: Sequence[Gaussian]
) -> Sequence[Sequence[Estimate]]:
    """By group, the measure's noisy parts. There are none if a bound is missing."""
    cells = [bound.cell for bound in bounds if bound]
    if len(cells) < len(bounds):
        return [()] * len(groups)
    clipped = [clip(group.entries[measure], cells) for group in groups]
    columns = []
    for part, (cell, noise) in enumerate(zip(cells, noises, strict=True)):
        size = 0.0 if cell == ZERO_CELL else edge(cell) * SENSITIVITY / UNIT
        noisy = noise.release([totals[part] for totals in clipped], CLIPPED_SENSITIVITY)
        columns.append([Estimate(value * size, noise.sigma * size) for value in noisy])
    return list(zip(*columns, strict=True))


def clip(entries: Sequence[Sequence[int]], bounds: Sequence[int]) -> list[int]:
    """One group's totals, with everyone scaled by min(1, bound / edge) for the part where that is least.

    Ensures: over all groups, one person moves each total by at most CLIPPED_SENSITIVITY in L2 norm, since
    they are in one entry of each group and no entry is multiplied by more than 2**_FACTOR_BITS.
    """
    totals = [0] * len(bounds)
    for entry in entries:
        heights = [cell - bound for cell, bound in zip(entry, bounds, strict=False)]
        excess = max(0, *heights)
        for part, height in enumerate(heights):
            totals[part] += entry[len(bounds) + part] * _factor(excess - height)
    return totals


@cache
def _factor(cells_below: int) -> int:
    """edge(-cells_below), rounded down onto a grid of _FACTOR_BITS bits."""
    return isqrt((1 << 2 * _FACTOR_BITS) >> cells_below)
