"""Turn a release's exact totals into measurements: select groups, learn bounds, clip, add noise."""

from collections.abc import Sequence
from itertools import groupby
from math import sqrt
from typing import assert_never

from pgveil.accountant.estimates.bounds import choose_bound, people_seen
from pgveil.accountant.measurements import (
    ClippingBound,
    LearnedBound,
    Measurement,
    NoisyHistogram,
    NoisyRelease,
    ReleasedGroup,
)
from pgveil.accountant.mechanisms.calibration import Calibration
from pgveil.accountant.mechanisms.clipping import (
    CLIPPED_SENSITIVITY,
    Bounded,
    clip,
    measure_totals,
    measure_vectors,
)
from pgveil.accountant.mechanisms.distinct import measure_distinct
from pgveil.accountant.mechanisms.histogram import look_at_histogram
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.quantiles import measure_quantiles
from pgveil.model.exact import ExactGroup, ExactTotals
from pgveil.model.release import ZERO_BIN, DistinctValues, Mechanism, Mode, Quantiles, ReleaseSpec, Totals

_SEES_ANYONE = 0.1  # A histogram with less noise than this would show one person.


def release(
    spec: ReleaseSpec, calibration: Calibration, exact: ExactTotals, odometer: Odometer
) -> NoisyRelease:
    """Run each of a release's mechanisms once.

    Ensures: `calibration.rho`-zCDP, but for the selection's δ. Noisy outputs decide how the cost is
    divided, but never what it adds up to.
    """
    return _Release(spec, calibration, exact, odometer).run()


class _Release:
    def __init__(
        self, spec: ReleaseSpec, calibration: Calibration, exact: ExactTotals, odometer: Odometer
    ) -> None:
        self._spec, self._calibration, self._exact, self._odometer = spec, calibration, exact, odometer
        self._bounds: list[LearnedBound | None] = [LearnedBound(0)] * len(spec.contributions)

    def run(self) -> NoisyRelease:
        selection = self._calibration.selection
        selected = self._select()
        groups = [group for group, _ in selected]
        self._learn_bounds([weight.value for _, weight in selected if weight])
        if self._spec.measures and isinstance(self._spec.measures[0], Mode):
            released = [ReleasedGroup(group.key, None, ()) for group in self._choose_modes(groups)]
        else:
            by_measure = [self._measure(number, groups) for number in range(len(self._spec.measures))]
            released = [
                ReleasedGroup(group.key, weight, measurements)
                for (group, weight), *measurements in zip(selected, *by_measure, strict=True)
            ]
        return NoisyRelease(self._spec, released, self._bounds, selection.threshold if selection else None)

    def _select(self) -> Sequence[tuple[ExactGroup, Measurement | None]]:
        """In the order of their keys, since the source's order could depend on withheld groups."""
        groups, selection = self._exact.groups, self._calibration.selection
        if selection is None:
            return [(groups[0], None)]
        passed = selection.select([group.weight for group in groups], self._odometer)
        bound = ClippingBound(0, selection.weight_norm)
        selected = [
            (groups[position], Measurement(weight, selection.sigma, bound, None))
            for position, weight in passed.items()
        ]
        return sorted(selected, key=lambda pair: [(value is None, value) for value in pair[0].key])

    def _learn_bounds(self, weights: Sequence[float]) -> None:
        histograms = {}
        for number, looks in self._calibration.histograms.items():
            people, grid = self._exact.histograms.get(number, {}), self._spec.contributions[number].grid
            assert grid is not None
            histograms[number], taken = look_at_histogram(people, grid, looks, self._odometer)
            self._calibration = self._calibration.after_looks(self._spec, number, taken)
        for number, histogram in histograms.items():
            self._bounds[number] = self._choose_bound(number, histogram, weights)

    def _choose_bound(
        self, contribution: int, histogram: NoisyHistogram, weights: Sequence[float]
    ) -> LearnedBound | None:
        spec = self._spec
        if not (people := people_seen(histogram)):
            return LearnedBound(ZERO_BIN) if histogram.sigma < _SEES_ANYONE else None
        users = [
            (measure, noise)
            for measure, noise in zip(spec.measures, self._calibration.measures, strict=True)
            if contribution in measure.contributions
        ]
        sigma = min(noise.split(len(measure.contributions)).sigma for measure, noise in users)
        clamped = all(isinstance(measure, Totals) and measure.clamped for measure, _ in users)
        groups, is_l1 = max(1, len(weights)), spec.contributions[contribution].mechanism is Mechanism.LAPLACE
        # A vector of L2 norm 1 adds up to about √t over someone's t groups, and so do their weights.
        reach = min(max(1, sum(weights) / people), 1 if is_l1 else sqrt(min(groups, spec.max_groups)))
        return choose_bound(histogram, sigma, groups, reach, clamped=clamped)

    def _bounded(self, number: int) -> Bounded:
        contribution, learned = self._spec.contributions[number], self._bounds[number]
        return Bounded(
            contribution, ClippingBound(learned.bin if learned else 0, contribution.bound, not learned)
        )

    def _measure(self, number: int, groups: Sequence[ExactGroup]) -> list[Sequence[Measurement]]:
        measure, noise, odometer = (
            self._spec.measures[number],
            self._calibration.measures[number],
            self._odometer,
        )
        of = [self._bounded(contribution) for contribution in measure.contributions]
        match measure:
            case Totals(as_vector=True):
                return measure_vectors([group.totals[number] for group in groups], of, noise, odometer)
            case Totals():
                return measure_totals([group.totals[number] for group in groups], of, noise, odometer)
            case DistinctValues():
                return measure_distinct(
                    [group.kept_values[number] for group in groups], of[0], noise, odometer
                )
            case Quantiles():
                learned = self._bounds[measure.contributions[0]]
                return measure_quantiles(
                    [group.buckets[number] for group in groups],
                    measure,
                    of[0],
                    noise,
                    odometer,
                    is_exact=self._spec.noise_level.is_negligible,
                    loss=learned.loss if learned else 0,
                )
            case Mode():
                raise AssertionError("a mode is a release of its own")
            case _:
                assert_never(measure)

    def _choose_modes(self, groups: Sequence[ExactGroup]) -> list[ExactGroup]:
        """Among groups that differ only in their last key, one. Requires: they are sorted by key."""
        bound = self._bounded(0).bound
        contests = [list(rivals) for _, rivals in groupby(groups, lambda group: group.key[:-1])]
        scores = [[clip(group.totals[0], [bound.bin])[0] for group in rivals] for rivals in contests]
        winners = self._odometer.choose(self._calibration.measures[0].rho, scores, CLIPPED_SENSITIVITY)
        return [rivals[winner] for rivals, winner in zip(contests, winners, strict=True)]
