"""The noisy histogram of people by their norm, from which a bound is learned."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np

from pgveil.accountant.estimates.bounds import people_seen
from pgveil.accountant.estimates.history import History, sharpened
from pgveil.accountant.measurements import ClippingBound, Measurement, NoisyHistogram
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.release import ZERO_BIN

# In σ: with so many people in a histogram, a closer look would cost more than it gains.
_PLENTY = 150


def noisy_histogram(
    people_by_bin: Mapping[int, int], grid: range, noise: Gaussian, odometer: Odometer
) -> NoisyHistogram:
    """Count the people in every bin of the grid, the empty ones too.

    Requires: each person is in one bin, and `grid` is public. Ensures: `noise.rho`-zCDP.
    """
    counts = [0] * len(grid)
    for bin, people in people_by_bin.items():
        if bin != ZERO_BIN:
            counts[min(bisect_left(grid, bin), len(grid) - 1)] += people
    return NoisyHistogram(grid, np.array(odometer.add_noise(noise, counts, 1)), noise.sigma)


def look_at_histogram(
    people_by_bin: Mapping[int, int],
    grid: range,
    looks: Sequence[Gaussian],
    odometer: Odometer,
    histogram: NoisyHistogram | None = None,
    history: History | None = None,
) -> tuple[NoisyHistogram, int]:
    """A histogram, and how many looks it took: a second if it shows few people, and a third if nobody.

    It takes none if the histogram that it is given is better than two would be, and one if that agrees
    with its `history`.
    """
    if histogram and histogram.sigma < looks[1].sigma and people_seen(histogram):
        return histogram, 0
    histogram, taken = look_again(histogram, people_by_bin, grid, looks[0], odometer), 1
    if history and (sharper := sharpened(histogram, history)):
        return sharper, taken
    for look, enough in zip(looks[1:], (_PLENTY, 0), strict=True):
        if people_seen(histogram) > enough * histogram.sigma:
            break
        histogram = look_again(histogram, people_by_bin, grid, look, odometer)
        taken += 1
    return histogram, taken


def count_from(
    people_by_bin: Mapping[int, int], lowest: int, noise: Gaussian, odometer: Odometer
) -> Measurement:
    """The people in that bin or above. Requires: each person is in one bin. Ensures: `noise.rho`-zCDP."""
    people = sum(count for bin, count in people_by_bin.items() if bin >= lowest)
    (noisy,) = odometer.add_noise(noise, [people], 1)
    return Measurement(noisy, noise.sigma, ClippingBound(0), None)


def look_again(
    earlier: NoisyHistogram | None,
    people_by_bin: Mapping[int, int],
    grid: range,
    noise: Gaussian,
    odometer: Odometer,
) -> NoisyHistogram:
    fresh = noisy_histogram(people_by_bin, grid, noise, odometer)
    return earlier.joined(fresh) if earlier else fresh
