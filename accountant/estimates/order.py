"""Show the quantiles, minimum and maximum of the same values in their order. Post-processing, and so free."""

from collections import defaultdict
from collections.abc import Sequence

from pgveil.accountant.estimates.margins import Estimate
from pgveil.model.release import Measured, Quantile, Quantiles, QuantileTarget, ReleaseSpec

Family = dict[Measured, QuantileTarget]


def families(spec: ReleaseSpec) -> list[Family]:
    found = defaultdict[int, Family](dict)
    for output in spec.outputs:
        if isinstance(output, Quantile):
            measure = spec.measures[output.value.measure]
            assert isinstance(measure, Quantiles)
            found[output.family][output.value] = measure.targets[output.value.position]
    return [family for family in found.values() if len(family) > 1]


def in_order(
    families: Sequence[Family], by_measure: Sequence[Sequence[Estimate]]
) -> Sequence[Sequence[Estimate]]:
    """One group's estimates. A rough one moves no other."""
    ordered = [list(estimates) for estimates in by_measure]
    for family in families:
        sound = {
            at: estimate
            for at in family
            if (estimate := by_measure[at.measure][at.position]).is_usable and not estimate.is_rough
        }
        for at, value in _sorted_values(family, sound).items():
            ordered[at.measure][at.position] = sound[at]._replace(value=value)
    return ordered


def _sorted_values(family: Family, sound: dict[Measured, Estimate]) -> dict[Measured, float]:
    """PostgreSQL's own quantiles are in order only among those of one kind."""
    values, kinds = dict[Measured, float](), defaultdict[tuple[bool, bool], list[Measured]](list)
    for at in sorted(sound, key=lambda at: family[at].from_below):
        fraction, interpolate, descending = family[at].fraction, family[at].interpolate, family[at].descending
        if fraction:
            kinds[interpolate, descending].append(at)
        else:
            values[at] = (max if descending else min)(each.value for each in sound.values())
    for places in kinds.values():
        values.update(zip(places, sorted(sound[at].value for at in places), strict=True))
    return values
