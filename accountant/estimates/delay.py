"""How long to hold an answer back. It reads only noisy and public values, and the time already taken."""

from collections.abc import Sequence
from functools import partial
from secrets import SystemRandom

from pgveil.accountant.measurements import NoisyRelease
from pgveil.model.release import (
    ZERO_BIN,
    Count,
    Estimator,
    Quantile,
    Quantiles,
    ReleaseSpec,
    Row,
    Sum,
    Ungrouped,
    Value,
)

_MARGINS_IN_5_SIGMA = 2.55

# A shift of d under a uniform delay of width w lets a guess be right with probability 1/2 + d / 2w.
_WIDTH_PER_SHIFT = 8
_SHARE_OF_TIME, _LEAST_WIDTH = 0.2, 0.002

_uniform = SystemRandom().uniform


def is_nearly_empty(release: NoisyRelease, rows: Sequence[Row]) -> bool:
    """Whether noise alone could explain all that the release shows."""
    spec = release.spec
    learned = (
        bound
        for contribution, bound in zip(spec.contributions, release.bounds, strict=True)
        if contribution.grid
    )
    if any(bound and bound.bin != ZERO_BIN for bound in learned):
        return False
    if not isinstance(spec.selection, Ungrouped):
        return not rows
    (row,) = rows
    return not any(map(partial(_shows_people, spec), spec.outputs, row, row[len(spec.outputs) :]))


def _shows_people(spec: ReleaseSpec, estimator: Estimator, value: Value, margin: Value) -> bool:
    if isinstance(estimator, Quantile):  # A minimum or maximum has a value only among nearly 5σ of people.
        measure = spec.measures[estimator.value.measure]
        return isinstance(measure, Quantiles) and measure.is_extreme and value is not None
    if not isinstance(estimator, Count | Sum):
        return False
    return bool(value and margin) and abs(float(value or 0)) > _MARGINS_IN_5_SIGMA * float(margin or 0)


def delay(taken: float, deadline: float, one_person: float) -> float:
    """Seconds more: up to the deadline, and then at random. `one_person` is the most that a person adds."""
    held = max(taken, deadline)
    return held - taken + _uniform(0, _SHARE_OF_TIME * held + _LEAST_WIDTH + _WIDTH_PER_SHIFT * one_person)
