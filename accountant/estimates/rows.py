"""Write a release's measurements as the rows that the query reads."""

from collections.abc import Sequence
from math import copysign, hypot

from pgveil.accountant.estimates.clipping import unclipped
from pgveil.accountant.estimates.margins import Estimate
from pgveil.accountant.estimates.order import families, in_order
from pgveil.accountant.estimates.outputs import GroupEstimates, Shown, present
from pgveil.accountant.estimates.rests import leaders, with_count
from pgveil.accountant.measurements import NoisyRelease
from pgveil.model.release import NoiseLevel, Quantiles, ReleaseSpec, Row, Totals

_ROUGH = b"rough"


def noisy_rows(release: NoisyRelease) -> list[Row]:
    """For each group its keys, its output aggregates, their margins, and whether each is rough."""
    groups = zip(release.groups, group_estimates(release), strict=True)
    return [row_of(group.key, figures_of(release.spec, known)) for group, known in groups]


def group_estimates(release: NoisyRelease) -> list[GroupEstimates]:
    measures = len(release.spec.measures) if release.spec.outputs else 0
    by_measure = [_estimates(release, number) for number in range(measures)]
    for number in sorted(range(measures), key=lambda number: len(leaders(release.spec, number))):
        if release.groups and release.groups[0].measurements[number][0].bound.multiple:
            counts = by_measure[leaders(release.spec, number)[0]]
            by_measure[number] = [
                [with_count(release.spec, number, rest, count, group.measurements[number][0].bound.multiple)]
                for group, (rest,), (count,) in zip(release.groups, by_measure[number], counts, strict=True)
            ]
    return [
        GroupEstimates(group.weight and Estimate.of(group.weight), estimates)
        for group, *estimates in zip(release.groups, *by_measure, strict=True)
    ]


def figures_of(spec: ReleaseSpec, group: GroupEstimates) -> list[Shown]:
    ordered = group._replace(measures=in_order(families(spec), group.measures))
    shown = [present(estimator, ordered) for estimator in spec.outputs]
    return [each._replace(is_rough=_is_rough(each, spec.noise_level)) for each in shown]


def row_of(key: Row, figures: Sequence[Shown]) -> Row:
    flags = (_ROUGH if each.is_rough else None for each in figures)
    return [*key, *(each.value for each in figures), *(each.margin for each in figures), *flags]


def _is_rough(shown: Shown, noise: NoiseLevel) -> bool:
    """With noise, NULL is "too few to tell", and not "none". Without it, a figure near zero is zero."""
    return not noise.is_negligible and (shown.is_rough or shown.value is None)


def figures_in(row: Row, outputs: int) -> list[Shown]:
    """Read back one of `noisy_rows`."""
    values, margins, flags = (row[len(row) - block * outputs :][:outputs] for block in (3, 2, 1))
    return [
        Shown(value, margin, flag == _ROUGH)
        for value, margin, flag in zip(values, margins, flags, strict=True)
    ]


def _estimates(release: NoisyRelease, number: int) -> list[Sequence[Estimate]]:
    """One measure's, by group, with what clipping is thought to have taken off each."""
    measure = release.spec.measures[number]
    measured = [group.measurements[number] for group in release.groups]
    if isinstance(measure, Quantiles) or (isinstance(measure, Totals) and measure.as_vector):
        return [[Estimate.of(each) for each in measurements] for measurements in measured]
    bounds = [release.bounds[contribution] for contribution in measure.contributions]
    weights = [group.weight for group in release.groups if group.weight]
    everyone = release.people + (max(0, release.withheld.value) if release.withheld else 0)
    shown = release.people / everyone if everyone else float(not release.withheld)
    columns = []
    for position, bound in enumerate(bounds):
        column = [measurements[position] for measurements in measured]
        if bound and bound.mass and column:
            centre = sum(column[0].bound.ends or (0, 0)) / 2
            if centre and isinstance(measure, Totals) and measure.counted_by:
                column = [
                    each._replace(
                        value=each.value + centre * group.measurement(measure.counted_by).value, level=0
                    )
                    for each, group in zip(column, release.groups, strict=True)
                ]
            restored = unclipped(column, bound, weights, shown, release.spec.is_series)
            estimates = [each._replace(centre=centre) for each in restored]
        else:
            # Under a guessed bound most people may be in the excess, and a turn keeps the length.
            estimates = [
                Estimate.of(each._replace(value=copysign(hypot(each.value, each.excess or 0), each.value)))
                for each in column
            ]
        # The contributions are scaled by one factor, so one guessed bound spoils them all.
        columns.append([each._replace(is_usable=all(bounds)) for each in estimates])
    return [
        # Where a mechanism has judged its own error, no bound had a part in it.
        estimates if own[0].is_rough is None else [Estimate.of(own[0])]
        for own, *estimates in zip(measured, *columns, strict=True)
    ]
