"""Turn a release's exact totals into measurements: weigh groups, learn bounds, clip, add noise, select."""

from collections.abc import Mapping, Sequence, Set
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple, assert_never

from pgveil.accountant.measurements import (
    ClippingBound,
    Measurement,
    NoisyRelease,
    ReleasedGroup,
    joined,
)
from pgveil.accountant.mechanisms.calibration import Calibration, is_gate
from pgveil.accountant.mechanisms.candidates import Candidates
from pgveil.accountant.mechanisms.clipping import (
    CLIPPED_SENSITIVITY,
    clip,
    measure_totals,
    measure_vectors,
)
from pgveil.accountant.mechanisms.distinct import measure_distinct
from pgveil.accountant.mechanisms.known_keys import Key, known_keys
from pgveil.accountant.mechanisms.learning import BoundLearner, Hints
from pgveil.accountant.mechanisms.noise import Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.quantiles import measure_quantiles
from pgveil.accountant.mechanisms.rests import rests
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.model.exact import ExactGroup, ExactTotals
from pgveil.model.release import (
    DistinctValues,
    Mode,
    Quantiles,
    ReleaseSpec,
    Totals,
)

ByGroup = Sequence[Sequence[Measurement]]


class _Scope(NamedTuple):
    """Which groups were measured, in public terms: comparing the candidates would tell who is among them."""

    keys: Set[Key]  # Those that had passed, or else those that were known.
    has_all_candidates: bool


def _scope_of(passed: Sequence[ExactGroup]) -> _Scope:
    return _Scope({tuple(group.key) for group in passed}, has_all_candidates=False)


class _Measured(NamedTuple):
    """A measure's totals so far. Those of groups that have not passed are private."""

    scope: _Scope
    bounds: Sequence[ClippingBound]
    precision: float  # One over the variance, in multiples of the sensitivity.
    totals: ByGroup


def release(
    spec: ReleaseSpec, calibration: Calibration, exact: ExactTotals, odometer: Odometer
) -> NoisyRelease:
    """Run each of a release's mechanisms once.

    Ensures: `calibration.rho`-zCDP, but for the selection's δ. Noisy outputs decide how the cost is
    divided, but never what it adds up to.
    """
    return Rounds(spec, exact, odometer).run(calibration)


class Rounds:
    """Runs a release's mechanisms as often as it is asked, and averages what measures the same number."""

    def __init__(
        self, spec: ReleaseSpec, exact: ExactTotals, odometer: Odometer, hints: Hints | None = None
    ) -> None:
        self._spec, self._exact, self._odometer = spec, exact, odometer
        self._learner = BoundLearner(spec, exact, odometer, hints or Hints())
        self._candidates: Candidates | None = None
        self._measured: dict[int, _Measured] = {}  # By measure of totals.

    def run(self, calibration: Calibration) -> NoisyRelease:
        """Ensures: as `release`. Each round is paid for in full, and the averages are post-processing."""
        if selection := calibration.selection:
            return self._grouped(calibration, selection)
        learner, groups = self._learner, self._exact.groups[:1]
        learner.learn(calibration, None)
        for number, measure in enumerate(self._spec.measures):
            # Half of a total comes first, so that the rest of its cost can look into a surprising excess.
            if isinstance(measure, Totals) and learner.wants_sample(number):
                noise = learner.look(measure.contributions[0], Fraction(1, 2))
                learner.look_into(number, self._totals(number, groups, [0], _scope_of(groups), noise)[0][0])
        released = self._released(groups, [None], {})
        return NoisyRelease(
            self._spec, released, [*self._learner.bounds], None, histograms={**self._learner.histograms}
        )

    def _grouped(self, calibration: Calibration, selection: Selection) -> NoisyRelease:
        exact, odometer = self._exact, self._odometer
        known = calibration.domain and known_keys(
            calibration.domain, exact.groups, selection.min_group_size, calibration.calendars, odometer
        )
        earlier = (
            self._candidates if self._candidates and self._candidates.known == (known or set()) else None
        )
        self._candidates = candidates = Candidates(exact, known or set(), selection, odometer, earlier)
        self._learner.learn(calibration, candidates)
        # Only totals have a flat zone, and only they can be gates. The other measures wait for the selection.
        early = {
            number: self._totals_of_all(number, candidates, as_gates=bool(selection.gates))
            for number, measure in enumerate(self._spec.measures)
            if is_gate(self._spec, measure) and (selection.gates or known)
        }

        def groups_at(places: Sequence[int]) -> list[ReleasedGroup]:
            return self._released(
                [candidates.groups[at] for at in places],
                [candidates.weights[at] for at in places],
                {number: [by_group[at] for at in places] for number, by_group in early.items()},
            )

        released = groups_at(candidates.passed)
        hidden = groups_at(candidates.hidden) if known else []  # With known keys, every measure is early.
        assert calibration.withheld is not None
        people, withheld = candidates.count_people(calibration.withheld)
        needed = candidates.people_needed(people)
        return NoisyRelease(
            self._spec,
            released,
            [*self._learner.bounds],
            needed,
            withheld,
            people,
            hidden,
            {**self._learner.histograms},
        )

    def _released(
        self,
        groups: Sequence[ExactGroup],
        weights: Sequence[Measurement | None],
        early: Mapping[int, ByGroup],
    ) -> list[ReleasedGroup]:
        measures = self._spec.measures
        if measures and isinstance(measures[0], Mode):
            return [ReleasedGroup(group.key, None, ()) for group in self._choose_modes(groups)]
        by_measure = [
            early[number] if number in early else self._measure(number, groups)
            for number in range(len(measures))
        ]
        return [
            ReleasedGroup(group.key, weight, measurements)
            for group, weight, *measurements in zip(groups, weights, *by_measure, strict=True)
        ]

    def _totals(
        self,
        number: int,
        groups: Sequence[ExactGroup],
        flat_zones: Sequence[int],
        scope: _Scope,
        noise: Noise,
    ) -> ByGroup:
        """By contribution, and then by group."""
        of = [
            self._learner.bounded(contribution) for contribution in self._spec.measures[number].contributions
        ]
        entries = [group.totals.get(number, ()) for group in groups]
        if multiple := of[0].bound.multiple:
            entries = [rests(each, multiple) for each in entries]
        totals = measure_totals(entries, flat_zones, of, noise, self._odometer)
        bounds, precision = [each.bound for each in of], noise.split(len(of)).sigma ** -2
        if (earlier := self._measured.get(number)) and (earlier.scope, earlier.bounds) == (scope, bounds):
            totals, precision = list(map(joined, earlier.totals, totals)), precision + earlier.precision
        self._measured[number] = _Measured(scope, bounds, precision, totals)
        if len(of) == 1:
            self._learner.begun[self._spec.measures[number].contributions[0]] = bounds[0], precision
        return totals

    def _totals_of_all(self, number: int, candidates: Candidates, *, as_gates: bool) -> ByGroup:
        scope = _Scope(candidates.known, has_all_candidates=True)
        flattened = self._totals(
            number,
            candidates.groups,
            candidates.flat_zones,
            scope,
            self._learner.calibration.measures[number],
        )
        return list(zip(*map(candidates.gate if as_gates else candidates.restore, flattened), strict=True))

    def _measure(self, number: int, groups: Sequence[ExactGroup]) -> ByGroup:
        measure, noise, odometer = (
            self._spec.measures[number],
            self._learner.calibration.measures[number],
            self._odometer,
        )
        of = [self._learner.bounded(contribution) for contribution in measure.contributions]
        match measure:
            case Totals(as_vector=True):
                return measure_vectors([group.totals[number] for group in groups], of, noise, odometer)
            case Totals():
                return list(
                    zip(
                        *self._totals(number, groups, [0] * len(groups), _scope_of(groups), noise),
                        strict=True,
                    )
                )
            case DistinctValues():
                return measure_distinct(
                    [group.kept_values[number] for group in groups], of[0], noise, odometer
                )
            case Quantiles():
                (at,), values = measure.contributions, [group.buckets[number] for group in groups]
                learned = self._learner.histograms.get(at), self._learner.bounds[at]
                return measure_quantiles(values, measure, self._spec, of[0], learned, noise, odometer)
            case Mode():
                raise AssertionError("a mode is a release of its own")
            case _:
                assert_never(measure)

    def _choose_modes(self, groups: Sequence[ExactGroup]) -> list[ExactGroup]:
        """Among groups that differ only in their last key, one. Requires: they are sorted by key."""
        bound = self._learner.bounded(0).bound
        contests = [list(rivals) for _, rivals in groupby(groups, lambda group: group.key[:-1])]
        scores = [[clip(group.totals[0], [bound.bin])[0] for group in rivals] for rivals in contests]
        winners = self._odometer.choose(
            self._learner.calibration.measures[0].rho, scores, CLIPPED_SENSITIVITY
        )
        return [rivals[winner] for rivals, winner in zip(contests, winners, strict=True)]
