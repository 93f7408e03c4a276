"""Cheap looks that tell how much a release will need, and whether any cost could answer it."""

from fractions import Fraction
from math import ceil

from pgveil.accountant.estimates.bounds import people_seen
from pgveil.accountant.estimates.history import History, sharpened
from pgveil.accountant.measurements import ClippingBound, Measurement, NoisyHistogram
from pgveil.accountant.mechanisms.histogram import look_again
from pgveil.accountant.mechanisms.known_keys import flatten
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.model.exact import ExactTotals
from pgveil.model.release import UNIT, ReleaseSpec, Thresholded

# Of the ceiling.
_FIRST_LOOK, _MOST_FOR_PEOPLE, _MOST_FOR_HISTOGRAMS = Fraction(1, 16384), Fraction(1, 8), Fraction(1, 16)
_FOR_OUTLIERS = Fraction(1, 32)

# In σ of a count at the ceiling. With fewer people, even that count would have a margin of over a fifth.
_HOPELESS = 9
_SMALL_GROUP = 2
_CLEAR_VIEW, _GLIMPSE = 100, 30  # In σ of a histogram.


def count_people(exact: ExactTotals, noise: Gaussian, odometer: Odometer, beyond: int = 0) -> Measurement:
    """Everyone, or those past the first so many of each group.

    Requires: `beyond` is 0, or no withheld group has more people, so that those add 0 either way.
    Ensures: `noise.rho`-zCDP, since one person's shares add up to at most 1.
    """
    shares = (
        sum(flatten([group.share], beyond * UNIT)[0] for group in exact.groups) if beyond else exact.people
    )
    (people,) = odometer.add_noise(noise, [shares], UNIT)
    return Measurement(people, noise.sigma, ClippingBound(0), None)


def fewest_people(ceiling: Fraction) -> float:
    """That are worth a ceiling. Where the noise is under one person, even none is an answer."""
    least_noise = Gaussian(ceiling).sigma
    return _HOPELESS * least_noise if least_noise > 1 else 0


def size_up(
    spec: ReleaseSpec, exact: ExactTotals, ceiling: Fraction, odometer: Odometer
) -> tuple[Measurement, bool]:
    """About how many people there are, and whether they are too few for the ceiling to show anything."""
    beyond, selection = 0, spec.selection
    # A group that is withheld for want of diversity can have any size.
    if isinstance(selection, Thresholded) and spec.max_groups == 1 and not selection.needs_diversity:
        beyond = max(selection.min_group_size - 1, ceil(_SMALL_GROUP * Gaussian(ceiling).sigma))
    needed, spent = fewest_people(ceiling) - beyond, ceiling * _FIRST_LOOK
    people = count_people(exact, Gaussian(spent), odometer, beyond)
    while people.value - 3 * people.sigma < needed and spent < ceiling * _MOST_FOR_PEOPLE and needed > 0:
        people = people.joined(count_people(exact, Gaussian(spent), odometer, beyond))
        spent *= 2
        # Among the noisiest looks, one would be that low by chance too often.
        if people.sigma < needed / 2 and people.value + 2 * people.sigma < needed:
            return people, True
    return people, False


def first_histogram(
    exact: ExactTotals,
    spec: ReleaseSpec,
    contribution: int,
    people: float,
    ceiling: Fraction,
    odometer: Odometer,
    *,
    seeks_outliers: bool,
    history: History,
) -> NoisyHistogram:
    """One that shows so many people clearly. The noise of a cheap one could hide a few very large people."""
    grid, by_bin = spec.contributions[contribution].grid, exact.histograms.get(contribution, {})
    assert grid is not None
    least, most = ceiling * (_FOR_OUTLIERS if seeks_outliers else _FIRST_LOOK), ceiling * _MOST_FOR_HISTOGRAMS
    view = _GLIMPSE if history.models else _CLEAR_VIEW
    spent = min(max(least, Fraction((1.1 * view / max(1, people)) ** 2 / 2)), most)
    histogram = look_again(None, by_bin, grid, Gaussian(spent), odometer)
    while True:
        sharpest = sharpened(histogram, history) or histogram
        if people_seen(sharpest) >= _CLEAR_VIEW * sharpest.sigma or 2 * spent > most:
            return sharpest
        histogram = look_again(histogram, by_bin, grid, Gaussian(spent), odometer)
        spent *= 2
