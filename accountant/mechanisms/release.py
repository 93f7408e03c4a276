"""Turn a release's exact totals into measurements: weigh groups, learn bounds, clip, add noise, select."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import groupby
from math import inf, sqrt
from typing import NamedTuple, assert_never

from pgveil.accountant.estimates.bounds import choose_bound, is_in_doubt, people_seen
from pgveil.accountant.estimates.crowds import is_settled, may_have_giants
from pgveil.accountant.estimates.excess import Surprise, first_surprise
from pgveil.accountant.estimates.history import History, clearest
from pgveil.accountant.estimates.rests import is_gain, leaders, may_follow, weights
from pgveil.accountant.measurements import (
    ClippingBound,
    LearnedBound,
    Measurement,
    NoisyHistogram,
    NoisyRelease,
    ReleasedGroup,
    joined,
)
from pgveil.accountant.mechanisms.calibration import Calibration, is_gate
from pgveil.accountant.mechanisms.candidates import Candidates
from pgveil.accountant.mechanisms.centring import count_negatives, is_worth_centring, lowest_value
from pgveil.accountant.mechanisms.clipping import (
    CLIPPED_SENSITIVITY,
    Bounded,
    clip,
    has_excess,
    measure_totals,
    measure_vectors,
)
from pgveil.accountant.mechanisms.distinct import measure_distinct
from pgveil.accountant.mechanisms.histogram import count_from, look_again, look_at_histogram
from pgveil.accountant.mechanisms.known_keys import Key, known_keys
from pgveil.accountant.mechanisms.noise import Gaussian, Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.quantiles import measure_quantiles
from pgveil.accountant.mechanisms.rests import people_by_rest, rests
from pgveil.accountant.mechanisms.selection import Selection
from pgveil.model.exact import ExactGroup, ExactTotals
from pgveil.model.release import (
    ZERO_BIN,
    DistinctValues,
    Mechanism,
    Mode,
    Quantiles,
    Range,
    ReleaseSpec,
    Totals,
    bin_edge,
)

_SEES_ANYONE = 0.1  # A histogram with less noise than this would show one person.
_COUNT_SHARE, _LOOK_SHARE = Fraction(1, 16), Fraction(1, 10)  # Of a total's cost, to find its lower end.
_FAR_SHARES = tuple(Fraction(1, each) for each in (50, 16, 8, 4))  # For counts of those far above the top.
_GIANTS_SHARE, _GIANTS_OF_HALF = Fraction(1, 3), Fraction(4, 5)  # For a count of those further up still.
_CLOSER_SHARE = Fraction(1, 4)  # For one more look at a tail.
_RESTS_SHARE = Fraction(1, 12)  # And for the histogram of what is left beside a count.
_MOST_GAIN = 6  # In bins. A rest's excess then still reaches most of those whom its histogram missed.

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

    _calibration: Calibration

    def __init__(
        self,
        spec: ReleaseSpec,
        exact: ExactTotals,
        odometer: Odometer,
        histograms: Mapping[int, NoisyHistogram] | None = None,
        history: Mapping[int, History] | None = None,
        familiar: Mapping[int, float] | None = None,
    ) -> None:
        """`histograms` are of these very people, and `history` of others like them.

        The `familiar` contributions have shown no outliers among far more people. Each has the doubt about
        its clipping, as a share of the total, that the target can bear.
        """
        self._spec, self._exact, self._odometer, self._familiar = spec, exact, odometer, familiar or {}
        self._bounds: list[LearnedBound | None] = [LearnedBound(0)] * len(spec.contributions)
        self._ranges: dict[int, Range] = {}  # Of the contributions that are centred.
        self._histograms, self._history = dict(histograms or {}), dict(history or {})
        self._rests: dict[int, tuple[float, NoisyHistogram]] = {}  # By contribution, with their multiple.
        self._beyond: dict[tuple[int, int], Measurement] = {}  # By contribution, the people from a bin up.
        self._candidates: Candidates | None = None
        self._measured: dict[int, _Measured] = {}  # By measure of totals.

    def run(self, calibration: Calibration) -> NoisyRelease:
        """Ensures: as `release`. Each round is paid for in full, and the averages are post-processing."""
        self._calibration = calibration
        if selection := calibration.selection:
            return self._grouped(selection)
        self._learn_bounds(None)
        for number, measure in enumerate(self._spec.measures):
            if isinstance(measure, Totals):
                self._sample_excess(number)
        released = self._released(self._exact.groups[:1], [None], {})
        return NoisyRelease(self._spec, released, [*self._bounds], None, histograms={**self._histograms})

    def _grouped(self, selection: Selection) -> NoisyRelease:
        calibration, exact, odometer = self._calibration, self._exact, self._odometer
        known = calibration.domain and known_keys(
            calibration.domain, exact.groups, selection.min_group_size, calibration.calendars, odometer
        )
        earlier = (
            self._candidates if self._candidates and self._candidates.known == (known or set()) else None
        )
        self._candidates = candidates = Candidates(exact, known or set(), selection, odometer, earlier)
        self._learn_bounds(candidates)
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
            self._spec, released, [*self._bounds], needed, withheld, people, hidden, {**self._histograms}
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

    def _learn_bounds(self, candidates: Candidates | None) -> None:
        histograms = self._histograms
        for number, looks in self._calibration.histograms.items():
            people, grid = self._exact.histograms.get(number, {}), self._spec.contributions[number].grid
            assert grid is not None
            earlier = histograms.get(number)
            history = None if earlier else self._history.get(number)
            histograms[number], taken = look_at_histogram(
                people, grid, looks, self._odometer, earlier, history
            )
            self._calibration = self._calibration.after_looks(self._spec, number, taken)
        for number in self._calibration.histograms:
            histogram = clearest(histograms[number], self._history.get(number, History()))
            self._bounds[number] = self._choose_bound(number, histogram, candidates)
            if self._look_closer(number):
                self._bounds[number] = self._choose_bound(number, histograms[number], candidates)
        for number, measure in enumerate(self._spec.measures):
            if candidates and isinstance(measure, Totals):
                self._count_far_people(number, candidates)
        followers = [number for number in range(len(self._spec.measures)) if leaders(self._spec, number)]
        gains = {
            number: gain for number in followers if (gain := self._follow(number, candidates)) is not None
        }
        if gains:
            self._calibration = self._calibration.reshared(weights(self._spec, gains))

    def _look_closer(self, at: int) -> bool:
        """At a histogram of many people that took one look at most, if that left its tail in doubt."""
        bound, grid, looks = (
            self._bounds[at],
            self._spec.contributions[at].grid,
            self._calibration.histograms[at],
        )
        if not (bound and grid):
            return False
        is_worth_it = len(looks) == 1 and is_in_doubt(bound, self._histograms[at])
        # A light tail is soon settled, so it is worth a look as soon as it stands in the target's way.
        if not (is_worth_it or (len(looks) <= 1 and bound.loss_noise > self._familiar.get(at, inf))):
            return False
        people, look = self._exact.histograms.get(at, {}), self._look(at, _CLOSER_SHARE)
        self._histograms[at] = look_again(self._histograms[at], people, grid, look, self._odometer)
        return True

    def _count_far_people(self, number: int, candidates: Candidates) -> None:
        """The excess would show them too, but it is spread over the groups, and each adds its noise."""
        at = self._spec.measures[number].contributions[0]
        if not (bound := self._with_counts(at)):
            return
        groups = candidates.extent(bound.people)[0]
        for share in _FAR_SHARES if groups > 1 else ():
            noise = self._calibration.measures[number].sigma * sqrt(groups)
            if not (bound and bound.tail) or is_settled(bound, noise):
                break
            bound = self._count_from(at, bound.tail.far.bin, share)
        self._count_giants(number, Surprise(), _GIANTS_SHARE)

    def _sample_excess(self, number: int) -> None:
        """Half of a lone total is measured first, so that the rest can look into a surprising excess."""
        at, groups = self._spec.measures[number].contributions[0], self._exact.groups[:1]
        if (bound := self._with_counts(at)) and bound.tail and bound.tail.sigma > 1:
            half = self._look(at, Fraction(1, 2))
            ((measured,),) = self._totals(number, groups, [0], _scope_of(groups), half)
            self._count_giants(number, first_surprise(measured, bound.rest or bound), _GIANTS_OF_HALF)

    def _count_giants(self, number: int, surprise: Surprise, share: Fraction) -> None:
        """The other witnesses tell that people are above the top, but not how far."""
        at = self._spec.measures[number].contributions[0]
        bound, sigma = self._bounds[at], Gaussian(self._calibration.measures[number].rho * share).sigma
        if bound and bound.tail and may_have_giants(bound, self._bounded(at).bound, surprise, sigma):
            self._count_from(at, bound.tail.giants.bin, share)

    def _count_from(self, at: int, lowest: int, share: Fraction) -> LearnedBound | None:
        fresh = count_from(self._exact.histograms.get(at, {}), lowest, self._look(at, share), self._odometer)
        earlier = self._beyond.get((at, lowest))
        self._beyond[at, lowest] = earlier.joined(fresh) if earlier else fresh
        return self._with_counts(at)

    def _with_counts(self, at: int) -> LearnedBound | None:
        """Tell a bound's tail of the counts so far. None if it has no tail."""
        if not ((bound := self._bounds[at]) and (tail := bound.tail)):
            return None
        far, giants = (
            each._replace(counted=self._beyond.get((at, each.bin))) for each in (tail.far, tail.giants)
        )
        self._bounds[at] = replace(bound, tail=tail._replace(far=far, giants=giants))
        return self._bounds[at]

    def _follow(self, number: int, candidates: Candidates | None) -> int | None:
        """Learn a bound on a measure less a multiple of its count. By how many bins it is lower, if it is."""
        spec = self._spec
        (at,), (counted,) = (spec.measures[each].contributions for each in (number, leaders(spec, number)[0]))
        own, count, grid = self._bounds[at], self._bounds[counted], spec.contributions[at].grid
        sigma = Gaussian(self._calibration.measures[number].rho * _RESTS_SHARE).sigma
        multiple, histogram = self._rests.get(at, (0, None))
        if not (own and count and grid and (histogram or may_follow(own, count, sigma))):
            return None
        if not histogram or sigma < histogram.sigma / 2:
            multiple = multiple or own.mass / count.mass
            people = people_by_rest(self._exact.profiles.get(at, {}), multiple)
            histogram = look_again(histogram, people, grid, self._look(at, _RESTS_SHARE), self._odometer)
            self._rests[at] = multiple, histogram
        whole = self._chooser(at, self._histograms[at], candidates)(may_stretch=False) or own
        rest = self._chooser(at, histogram, candidates, multiple)(
            may_stretch=False, clamped=False, lowest=whole.bin - _MOST_GAIN
        )
        if not (rest and is_gain(whole, rest)):
            return None
        self._bounds[at] = replace(own, rest=rest)
        return whole.bin - rest.bin

    def _learn_range(self, contribution: int, bound: LearnedBound) -> None:
        grid = self._spec.contributions[contribution].grid
        assert grid is not None
        below_zero, high = self._exact.negatives.get(contribution, {}), bin_edge(bound.bin)
        low: float | None = 0
        if people := count_negatives(below_zero, self._look(contribution, _COUNT_SHARE), self._odometer):
            low = lowest_value(
                below_zero, grid, people, self._look(contribution, _LOOK_SHARE), self._odometer
            )
        if low is not None and -low < high:
            self._ranges[contribution] = low, high

    def _look(self, contribution: int, share: Fraction) -> Gaussian:
        self._calibration = self._calibration.with_look(self._spec, contribution, share)
        return self._calibration.histograms[contribution][-1]

    def _choose_bound(
        self, contribution: int, histogram: NoisyHistogram, candidates: Candidates | None
    ) -> LearnedBound | None:
        self._ranges.pop(contribution, None)
        if not people_seen(histogram):
            return LearnedBound(ZERO_BIN) if histogram.sigma < _SEES_ANYONE else None
        choose = self._chooser(contribution, histogram, candidates)
        if any(
            isinstance(measure, Totals) and measure.counted_by and contribution in measure.contributions
            for measure in self._spec.measures
        ):
            bound = choose(may_stretch=False)
            if bound and is_worth_centring(bound):
                self._learn_range(contribution, bound)
                return bound
        return choose()

    def _chooser(
        self, contribution: int, histogram: NoisyHistogram, candidates: Candidates | None, multiple: float = 0
    ) -> Callable[..., LearnedBound | None]:
        """`choose_bound`, with all that the release says of how the bound will be used."""
        spec, people = self._spec, max(1, people_seen(histogram))
        users = [
            (measure, noise)
            for measure, noise in zip(spec.measures, self._calibration.measures, strict=True)
            if contribution in measure.contributions
        ]
        sigma = min(noise.split(len(measure.contributions)).sigma for measure, noise in users)
        with_excess = all(
            isinstance(measure, Totals)
            and has_excess([spec.contributions[at] for at in measure.contributions], noise)
            for measure, noise in users
        )
        groups, weight = candidates.extent(people) if candidates else (1, people)
        is_l1 = spec.contributions[contribution].mechanism is Mechanism.LAPLACE
        # A vector of L2 norm 1 adds up to about √t over someone's t groups, and so do their weights.
        reach = min(max(1, weight / people), 1 if is_l1 else sqrt(min(groups, spec.max_groups)))
        clamped = all(isinstance(measure, Totals) and measure.clamped for measure, _ in users)
        return partial(
            choose_bound,
            replace(histogram, is_familiar=True) if contribution in self._familiar else histogram,
            sigma,
            groups,
            reach,
            with_excess=with_excess,
            clamped=clamped,
            is_count=contribution in spec.counts,
            begun=self._begun(contribution, multiple, sigma),
        )

    def _begun(self, contribution: int, multiple: float, sigma: float) -> tuple[int, float] | None:
        """The bin of the earlier rounds, and the noise that one more under it would leave."""
        for number, (_, bounds, precision, _) in self._measured.items():
            is_alike = bounds[0].multiple == multiple and not bounds[0].is_guess
            if self._spec.measures[number].contributions == (contribution,) and is_alike:
                return bounds[0].bin, (precision + sigma**-2) ** -0.5
        return None

    def _bounded(self, number: int) -> Bounded:
        contribution, learned = self._spec.contributions[number], self._bounds[number]
        if learned and learned.rest:
            return Bounded(contribution, ClippingBound(learned.rest.bin, multiple=self._rests[number][0]))
        return Bounded(
            contribution,
            ClippingBound(
                learned.bin if learned else 0, contribution.bound, not learned, self._ranges.get(number)
            ),
        )

    def _totals(
        self,
        number: int,
        groups: Sequence[ExactGroup],
        flat_zones: Sequence[int],
        scope: _Scope,
        noise: Noise,
    ) -> ByGroup:
        """By contribution, and then by group."""
        of = [self._bounded(contribution) for contribution in self._spec.measures[number].contributions]
        entries = [group.totals.get(number, ()) for group in groups]
        if multiple := of[0].bound.multiple:
            entries = [rests(each, multiple) for each in entries]
        totals = measure_totals(entries, flat_zones, of, noise, self._odometer)
        bounds, precision = [each.bound for each in of], noise.split(len(of)).sigma ** -2
        if (earlier := self._measured.get(number)) and (earlier.scope, earlier.bounds) == (scope, bounds):
            totals, precision = list(map(joined, earlier.totals, totals)), precision + earlier.precision
        self._measured[number] = _Measured(scope, bounds, precision, totals)
        return totals

    def _totals_of_all(self, number: int, candidates: Candidates, *, as_gates: bool) -> ByGroup:
        scope = _Scope(candidates.known, has_all_candidates=True)
        flattened = self._totals(
            number, candidates.groups, candidates.flat_zones, scope, self._calibration.measures[number]
        )
        return list(zip(*map(candidates.gate if as_gates else candidates.restore, flattened), strict=True))

    def _measure(self, number: int, groups: Sequence[ExactGroup]) -> ByGroup:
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
                learned = self._histograms.get(at), self._bounds[at]
                return measure_quantiles(values, measure, self._spec, of[0], learned, noise, odometer)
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
