"""What the histograms of earlier spans of time say about a new one's. Post-processing, and so free."""

from typing import NamedTuple

import numpy as np

from pgveil.accountant.estimates.bounds import CERTAINLY_PEOPLE, highest_bin, occupied, people_seen
from pgveil.accountant.measurements import NoisyHistogram
from pgveil.model.release import bin_edge

_AGEING = 1.005  # By which an earlier histogram's noise grows with each use.
_MOST_SHARPENING = 20  # Beside one fresh look.
_DRIFT, _CHANGE = 0.1, 4.5  # The share by which a bin may differ, and the σ by which a change shows.
_CLEAR_VIEW, _SHARP_VIEW = 40, 150  # In σ of people.
_ENOUGH_LOOKS = 4


class History(NamedTuple):
    alike: NoisyHistogram | None = None  # Of spans as long as this one.
    other: NoisyHistogram | None = None  # Of any other, such as a dashboard's first load.


def sharpened(fresh: NoisyHistogram, history: History) -> NoisyHistogram | None:
    """With the earlier ones averaged in. None if there are none, or if people have changed."""
    if not (history.alike and (bins := occupied(history.alike))):
        return None
    shape = history.alike.people[bins]
    if (scale := float(shape @ fresh.people[bins] / (shape @ shape))) <= 0:
        return None
    expected = scale * history.alike.people
    sigma = max(_AGEING * scale * history.alike.sigma, fresh.sigma / _MOST_SHARPENING)
    surprises = (fresh.people - expected) / np.sqrt(fresh.sigma**2 + sigma**2 + (_DRIFT * expected) ** 2)
    if occupied(NoisyHistogram(fresh.grid, surprises, _CHANGE / CERTAINLY_PEOPLE)):
        return None
    return fresh.joined(NoisyHistogram(fresh.grid, expected, sigma, is_familiar=True))


def is_worth_sharpening(history: History, sigma: float) -> bool:
    """By a close look with that noise. A few of those save much in all the later spans."""
    alike = history.alike
    return bool(alike and _view(alike) < _SHARP_VIEW and _ENOUGH_LOOKS * alike.sigma**2 > sigma**2)


def clearest(own: NoisyHistogram, history: History) -> NoisyHistogram:
    """To choose a bound by. Among few people a tail could hide, unless an earlier histogram rules it out."""
    earlier = max(filter(None, history), key=_view, default=None)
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
