"""Plan the search for a minimum or maximum, and read its result. It sees only noisy and public values.

The score is the people beyond a bucket, and negative for a maximum, so that it always rises.
"""

from collections.abc import Sequence
from math import inf

import numpy as np

from pgveil.accountant.estimates.probes import NOT_FOUND, STEPS_TO_A_FLOAT, Found, Probes
from pgveil.accountant.measurements import Floats
from pgveil.model.grid import MOST_PEOPLE_BEYOND

SCOUTING_STEPS, _USUAL_STEPS = 30, 16

# These are in the σ of one step.
_FROM_THE_END = 2.75  # The rank that stands for the end.
_INSIDE, _MAYBE_OUTSIDE = 3, 1.5  # What a glance from afar is taken to say of a bucket.

_CHANCES = 0.2, 0.45  # Between which a value is chosen: that it lies further out than that rank.
_FEW, _A_FEW_PEOPLE = 0.1, 20  # The share of a group that may lie beyond, and a number that does no harm.


def steps_to_an_end(sigma: float) -> int:
    """More than usual only while few people stay beyond. `sigma` is of one count at the whole cost."""
    return round(min(max(_USUAL_STEPS, (_A_FEW_PEOPLE / _FROM_THE_END / sigma) ** 2), STEPS_TO_A_FLOAT))


def people_beyond(sigma: float) -> float:
    """How many a search leaves beyond the end, if each step has that noise."""
    return max(0.5, _FROM_THE_END * sigma)


def middle_ranks(sizes: Floats) -> Floats:
    return np.asarray(sizes.clip(1, MOST_PEOPLE_BEYOND) / 2)


def as_hints(seen: Floats, seen_sigma: float, bulk: Floats, levels: Floats, sigma: float) -> Floats:
    """Scores for the search of an end, from noisier ones. Those can show people, but not their absence."""
    side = np.sign(levels)
    is_inside = side * seen > np.minimum(side * levels + _FROM_THE_END * seen_sigma, side * bulk)
    return np.asarray(levels + side * sigma * np.where(is_inside, _INSIDE, -_MAYBE_OUTSIDE))


def read_ends(probes: Probes, levels: Floats, sizes: Floats, sigma: float, is_max: bool) -> Sequence[Found]:
    """In doubt it takes the inner value, since beyond the last person all values look alike."""
    values = probes.values(levels, *sorted(each if is_max else 1 - each for each in _CHANCES))
    beyond = people_beyond(sigma)
    return [_judged(value, size, beyond) for value, size in zip(values.tolist(), sizes.tolist(), strict=True)]


def _judged(value: float, size: float, beyond: float) -> Found:
    if beyond < 1:  # The noise hides nobody.
        return Found(value, inf, is_rough=False) if size > beyond else NOT_FOUND
    if 2 * beyond > min(size, MOST_PEOPLE_BEYOND):
        return NOT_FOUND
    return Found(value, inf, is_rough=beyond > _FEW * size)
