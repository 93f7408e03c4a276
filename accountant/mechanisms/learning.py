"""Learn each contribution's bound, from looks that its measure pays for. docs/bounds.md has the rule."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from math import inf, sqrt
from typing import NamedTuple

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
)
from pgveil.accountant.mechanisms.calibration import Calibration
from pgveil.accountant.mechanisms.candidates import Candidates
from pgveil.accountant.mechanisms.centring import count_negatives, is_worth_centring, lowest_value
from pgveil.accountant.mechanisms.clipping import (
    Bounded,
    has_excess,
)
from pgveil.accountant.mechanisms.histogram import count_from, look_again, look_at_histogram
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.rests import people_by_rest
from pgveil.model.exact import ExactTotals
from pgveil.model.release import (
    ZERO_BIN,
    Mechanism,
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


class Hints(NamedTuple):
    """By contribution, what earlier measurements tell."""

    histograms: Mapping[int, NoisyHistogram] = {}  # Of these very people.
    history: Mapping[int, History] = {}  # Of others like them.
    # Those that have shown no outliers among far more people, with the doubt about clipping that the
    # target can bear, as a share of the total.
    familiar: Mapping[int, float] = {}


class BoundLearner:
    """Serves one release, through all its rounds. Ensures: a look leaves `calibration.rho` as it was."""

    calibration: Calibration

    def __init__(self, spec: ReleaseSpec, exact: ExactTotals, odometer: Odometer, hints: Hints) -> None:
        self._spec, self._exact, self._odometer = spec, exact, odometer
        self.histograms, self._history, self._familiar = dict(hints.histograms), hints.history, hints.familiar
        self.bounds: list[LearnedBound | None] = [LearnedBound(0)] * len(spec.contributions)
        self._ranges: dict[int, Range] = {}  # Of the contributions that are centred.
        self._rests: dict[int, tuple[float, NoisyHistogram]] = {}  # By contribution, with their multiple.
        self._beyond: dict[tuple[int, int], Measurement] = {}  # By contribution, the people from a bin up.
        self.begun: dict[int, tuple[ClippingBound, float]] = {}  # The bound and precision of earlier rounds.

    def learn(self, calibration: Calibration, candidates: Candidates | None) -> None:
        self.calibration = calibration
        histograms = self.histograms
        for number, looks in self.calibration.histograms.items():
            people, grid = self._exact.histograms.get(number, {}), self._spec.contributions[number].grid
            assert grid is not None
            earlier = histograms.get(number)
            history = None if earlier else self._history.get(number)
            histograms[number], taken = look_at_histogram(
                people, grid, looks, self._odometer, earlier, history
            )
            self.calibration = self.calibration.after_looks(self._spec, number, taken)
        for number in self.calibration.histograms:
            histogram = clearest(histograms[number], self._history.get(number, History()))
            self.bounds[number] = self._choose_bound(number, histogram, candidates)
            if self._look_closer(number):
                self.bounds[number] = self._choose_bound(number, histograms[number], candidates)
        for number, measure in enumerate(self._spec.measures):
            if candidates and isinstance(measure, Totals):
                self._count_far_people(number, candidates)
        followers = [number for number in range(len(self._spec.measures)) if leaders(self._spec, number)]
        gains = {
            number: gain for number in followers if (gain := self._follow(number, candidates)) is not None
        }
        if gains:
            self.calibration = self.calibration.reshared(weights(self._spec, gains))

    def _look_closer(self, at: int) -> bool:
        """At a histogram of many people that took one look at most, if that left its tail in doubt."""
        bound, grid, looks = (
            self.bounds[at],
            self._spec.contributions[at].grid,
            self.calibration.histograms[at],
        )
        if not (bound and grid):
            return False
        is_worth_it = len(looks) == 1 and is_in_doubt(bound, self.histograms[at])
        # A light tail is soon settled, so it is worth a look as soon as it stands in the target's way.
        if not (is_worth_it or (len(looks) <= 1 and bound.loss_noise > self._familiar.get(at, inf))):
            return False
        people, look = self._exact.histograms.get(at, {}), self.look(at, _CLOSER_SHARE)
        self.histograms[at] = look_again(self.histograms[at], people, grid, look, self._odometer)
        return True

    def _count_far_people(self, number: int, candidates: Candidates) -> None:
        """The excess would show them too, but it is spread over the groups, and each adds its noise."""
        at = self._spec.measures[number].contributions[0]
        if not (bound := self._with_counts(at)):
            return
        groups = candidates.extent(bound.people)[0]
        for share in _FAR_SHARES if groups > 1 else ():
            noise = self.calibration.measures[number].sigma * sqrt(groups)
            if not (bound and bound.tail) or is_settled(bound, noise):
                break
            bound = self._count_from(at, bound.tail.far.bin, share)
        self._count_giants(number, Surprise(), _GIANTS_SHARE)

    def wants_sample(self, number: int) -> bool:
        """Whether a lone total's excess could show people whom its histogram has not."""
        bound = self._with_counts(self._spec.measures[number].contributions[0])
        return bool(bound and bound.tail and bound.tail.sigma > 1)

    def look_into(self, number: int, half: Measurement) -> None:
        """Requires: `half` is the total, measured with half of its cost."""
        if bound := self.bounds[self._spec.measures[number].contributions[0]]:
            self._count_giants(number, first_surprise(half, bound.rest or bound), _GIANTS_OF_HALF)

    def _count_giants(self, number: int, surprise: Surprise, share: Fraction) -> None:
        """The other witnesses tell that people are above the top, but not how far."""
        at = self._spec.measures[number].contributions[0]
        bound, sigma = self.bounds[at], Gaussian(self.calibration.measures[number].rho * share).sigma
        if bound and bound.tail and may_have_giants(bound, self.bounded(at).bound, surprise, sigma):
            self._count_from(at, bound.tail.giants.bin, share)

    def _count_from(self, at: int, lowest: int, share: Fraction) -> LearnedBound | None:
        fresh = count_from(self._exact.histograms.get(at, {}), lowest, self.look(at, share), self._odometer)
        earlier = self._beyond.get((at, lowest))
        self._beyond[at, lowest] = earlier.joined(fresh) if earlier else fresh
        return self._with_counts(at)

    def _with_counts(self, at: int) -> LearnedBound | None:
        """Tell a bound's tail of the counts so far. None if it has no tail."""
        if not ((bound := self.bounds[at]) and (tail := bound.tail)):
            return None
        far, giants = (
            each._replace(counted=self._beyond.get((at, each.bin))) for each in (tail.far, tail.giants)
        )
        self.bounds[at] = replace(bound, tail=tail._replace(far=far, giants=giants))
        return self.bounds[at]

    def _follow(self, number: int, candidates: Candidates | None) -> int | None:
        """Learn a bound on a measure less a multiple of its count. By how many bins it is lower, if it is."""
        spec = self._spec
        (at,), (counted,) = (spec.measures[each].contributions for each in (number, leaders(spec, number)[0]))
        own, count, grid = self.bounds[at], self.bounds[counted], spec.contributions[at].grid
        sigma = Gaussian(self.calibration.measures[number].rho * _RESTS_SHARE).sigma
        multiple, histogram = self._rests.get(at, (0, None))
        if not (own and count and grid and (histogram or may_follow(own, count, sigma))):
            return None
        if not histogram or sigma < histogram.sigma / 2:
            multiple = multiple or own.mass / count.mass
            people = people_by_rest(self._exact.profiles.get(at, {}), multiple)
            histogram = look_again(histogram, people, grid, self.look(at, _RESTS_SHARE), self._odometer)
            self._rests[at] = multiple, histogram
        whole = self._chooser(at, self.histograms[at], candidates)(may_stretch=False) or own
        rest = self._chooser(at, histogram, candidates, multiple)(
            may_stretch=False, clamped=False, lowest=whole.bin - _MOST_GAIN
        )
        if not (rest and is_gain(whole, rest)):
            return None
        self.bounds[at] = replace(own, rest=rest)
        return whole.bin - rest.bin

    def _learn_range(self, contribution: int, bound: LearnedBound) -> None:
        grid = self._spec.contributions[contribution].grid
        assert grid is not None
        below_zero, high = self._exact.negatives.get(contribution, {}), bin_edge(bound.bin)
        low: float | None = 0
        if people := count_negatives(below_zero, self.look(contribution, _COUNT_SHARE), self._odometer):
            low = lowest_value(below_zero, grid, people, self.look(contribution, _LOOK_SHARE), self._odometer)
        if low is not None and -low < high:
            self._ranges[contribution] = low, high

    def look(self, contribution: int, share: Fraction) -> Gaussian:
        self.calibration = self.calibration.with_look(self._spec, contribution, share)
        return self.calibration.histograms[contribution][-1]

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
            for measure, noise in zip(spec.measures, self.calibration.measures, strict=True)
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
            is_whole=contribution in spec.counts and spec.max_groups == 1 and not multiple,
            begun=self._going_on(contribution, multiple, sigma),
        )

    def _going_on(self, contribution: int, multiple: float, sigma: float) -> tuple[int, float] | None:
        """The bin of the earlier rounds, and the noise that one more under it would leave."""
        bound, precision = self.begun.get(contribution, (None, 0))
        if not bound or bound.multiple != multiple or bound.is_guess:
            return None
        return bound.bin, (precision + sigma**-2) ** -0.5

    def bounded(self, number: int) -> Bounded:
        contribution, learned = self._spec.contributions[number], self.bounds[number]
        if learned and learned.rest:
            return Bounded(contribution, ClippingBound(learned.rest.bin, multiple=self._rests[number][0]))
        return Bounded(
            contribution,
            ClippingBound(
                learned.bin if learned else 0, contribution.bound, not learned, self._ranges.get(number)
            ),
        )
