"""How long to hold an answer back. It reads only noisy and public values, and the time already taken."""

from secrets import SystemRandom

from pgveil.accountant.release import NoisyRelease
from pgveil.model.release import ZERO_CELL, Count, Figure, Sum, Value

_MARGINS_IN_5_SIGMA = 2.55

# A shift of d under a uniform delay of width w lets a guess be right with probability 1/2 + d / 2w.
_WIDTH_PER_SHIFT = 8
_SHARE_OF_TIME, _LEAST_WIDTH = 0.2, 0.002

_uniform = SystemRandom().uniform


def is_nearly_empty(release: NoisyRelease) -> bool:
    """Whether noise alone could explain all that the release shows."""
    spec = release.spec
    learned = (bound for part, bound in zip(spec.parts, release.bounds, strict=True) if part.grid)
    if any(bound and bound.cell != ZERO_CELL for bound in learned):
        return False
    if spec.min_group_size is not None:
        return not release.rows
    (row,) = release.rows
    return not any(map(_shows_people, spec.figures, row, row[len(spec.figures) :]))


def _shows_people(figure: Figure, value: Value, margin: Value) -> bool:
    if not isinstance(figure, Count | Sum):
        return False
    return bool(value and margin) and abs(float(value or 0)) > _MARGINS_IN_5_SIGMA * float(margin or 0)


def delay(taken: float, deadline: float, one_person: float) -> float:
    """Seconds more: up to the deadline, and then at random. `one_person` is the most that a person adds."""
    held = max(taken, deadline)
    return held - taken + _uniform(0, _SHARE_OF_TIME * held + _LEAST_WIDTH + _WIDTH_PER_SHIFT * one_person)
