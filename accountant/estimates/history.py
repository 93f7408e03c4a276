"""What the histograms of earlier spans of time, or of other people, say about a new one's. It is free."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgveil.accountant.estimates.bounds import (
    CERTAINLY_PEOPLE,
    has_outliers,
    highest_bin,
    occupied,
    people_seen,
)
from pgveil.accountant.measurements import Floats, NoisyHistogram
from pgveil.model.release import bin_edge

_AGEING = 1.005  # By which an earlier histogram's noise grows with each use.
_MOST_SHARPENING = 20  # Beside one fresh look.
_DRIFT, _CHANGE = 0.1, 4.5  # The share by which a bin may differ, and the σ by which a change shows.
_CLEAR_VIEW, _SHARP_VIEW = 40, 150  # In σ of people.
_ENOUGH_LOOKS = 4
_TELLING_VIEW, _MODEL_VIEW = 20, 100  # To tell shapes apart, and to stand for other people's.
_MISFIT = 2  # In deviations of χ².
_CLEARER, _FOR_CLARITY = (
    1.5,
    4,
)  # How much less noise a model must have, and what a factor of e is worth in χ².


class History(NamedTuple):
    alike: NoisyHistogram | None = None  # Of spans as long as this one.
    other: NoisyHistogram | None = None  # Of any other, such as a dashboard's first load.
    models: Sequence[NoisyHistogram] = ()  # Of the same measure under other filters. Any may be alike.


def sharpened(fresh: NoisyHistogram, history: History) -> NoisyHistogram | None:
    """With an earlier one averaged in. None if there is none, or if these people are unlike those."""
    if history.alike:
        expected = _scaled_to(fresh, history.alike)
    else:
        expected = _closest(fresh, history.models, fresh.sigma / _CLEARER)
    if not expected or occupied(
        NoisyHistogram(fresh.grid, _surprises(fresh, expected), _CHANGE / CERTAINLY_PEOPLE)
    ):
        return None
    return fresh.joined(expected)


def is_model(histogram: NoisyHistogram) -> bool:
    """Whether it could stand for others. A heavy tail differs too much from one filter to the next."""
    return _view(histogram) >= _MODEL_VIEW and not has_outliers(histogram)


def is_novel(histogram: NoisyHistogram, models: Sequence[NoisyHistogram]) -> bool:
    """Whether none of those has its shape and at most twice its noise."""
    return not _closest(histogram, models, 2 * histogram.sigma)


def _closest(
    fresh: NoisyHistogram, models: Sequence[NoisyHistogram], most_noise: float
) -> NoisyHistogram | None:
    """Of those that fit it, scaled to its people."""
    if not models or _view(fresh) < _TELLING_VIEW:
        return None
    fitting, own = dict[float, NoisyHistogram](), occupied(fresh)
    for each in (each for each in models if each.grid == fresh.grid):
        if (expected := _scaled_to(fresh, each)) and expected.sigma < most_noise:
            bins = np.union1d(own, occupied(each))
            misfit = (_surprises(fresh, expected)[bins] ** 2).sum()
            if misfit < len(bins) + _MISFIT * (2 * len(bins)) ** 0.5:
                fitting[misfit + _FOR_CLARITY * np.log(expected.sigma)] = expected
    return fitting[min(fitting)] if fitting else None


def _scaled_to(fresh: NoisyHistogram, earlier: NoisyHistogram) -> NoisyHistogram | None:
    if not (bins := occupied(earlier)):
        return None
    shape = earlier.people[bins]
    if (scale := float(shape @ fresh.people[bins] / (shape @ shape))) <= 0:
        return None
    sigma = max(_AGEING * scale * earlier.sigma, fresh.sigma / _MOST_SHARPENING)
    return NoisyHistogram(fresh.grid, scale * earlier.people, sigma, is_familiar=True)


def _surprises(fresh: NoisyHistogram, expected: NoisyHistogram) -> Floats:
    """In σ, by bin."""
    variances = fresh.sigma**2 + expected.sigma**2 + (_DRIFT * expected.people) ** 2
    return np.asarray((fresh.people - expected.people) / np.sqrt(variances))


def is_worth_sharpening(history: History, sigma: float) -> bool:
    """By a close look with that noise. A few of those save much in all the later spans."""
    alike = history.alike
    return bool(alike and _view(alike) < _SHARP_VIEW and _ENOUGH_LOOKS * alike.sigma**2 > sigma**2)


def clearest(own: NoisyHistogram, history: History) -> NoisyHistogram:
    """To choose a bound by. Among few people a tail could hide, unless an earlier histogram rules it out."""
    earlier = max(filter(None, (history.alike, history.other)), key=_view, default=None)
    if not earlier or _view(own) >= min(_CLEAR_VIEW, _view(earlier)):
        return own
    if people_seen(own) and highest_bin(own) > highest_bin(earlier):
        return own
    scale = max(_mass(own) / _mass(earlier), own.sigma / people_seen(earlier))
    return NoisyHistogram(earlier.grid, scale * earlier.people, scale * earlier.sigma)


def _view(histogram: NoisyHistogram) -> float:
    return people_seen(histogram) / histogram.sigma


def _mass(histogram: NoisyHistogram) -> float:
    return sum(max(0.0, histogram.people[at]) * bin_edge(histogram.grid[at]) for at in occupied(histogram))
