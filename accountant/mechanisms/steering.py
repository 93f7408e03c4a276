"""Measure a release in rounds, until its figures meet their target or its ceiling is spent.

Noisy values alone decide each round's cost, which the odometer allows. docs/guarantee.md has the argument.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import inf, sqrt

from pgveil.accountant.cost import LEAST_RHO, Cost
from pgveil.accountant.estimates.bounds import has_outliers
from pgveil.accountant.estimates.history import History, is_worth_sharpening, sharpened
from pgveil.accountant.estimates.margins import TWO_SIDED
from pgveil.accountant.measurements import Measurement, NoisyHistogram, NoisyRelease, Outcome, Verdict
from pgveil.accountant.mechanisms.calibration import calibrate, has_margins, is_gate
from pgveil.accountant.mechanisms.histogram import noisy_histogram
from pgveil.accountant.mechanisms.learning import Hints
from pgveil.accountant.mechanisms.noise import Gaussian
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.release import Rounds
from pgveil.accountant.mechanisms.sizing import fewest_people, first_histogram, size_up
from pgveil.model.domains import KeyDomain
from pgveil.model.exact import ExactTotals
from pgveil.model.release import MAX_ROUNDS, ReleaseSpec
from pgveil.model.target import Target

_LEAST_GROWTH, _GROWTH_AFTER_FORECAST, _MOST_GROWTH = 1.25, 2.5, 4.0
_FINE_GROWTH, _FINE_ROUNDS = 1.1, 5  # The least, while there are rounds to spare.
_LEAST_GROWTH_AFRESH = 4.0  # Of a measure whose rounds cannot be averaged.
_NEARLY_ALL = Fraction(2, 3)  # Of what is left. A round that needs more takes all of it.
_QUICK_SEARCH = Fraction(1, 8)  # Of the ceiling, for the groups and again for a count of those left out.
_MANY = 200  # In σ at the ceiling. Among fewer people, a quick search would not be the end of it.
_OF_A_BOUND = 2  # Times what a count of people needs, since most people add less than the bound.
_FAR_MORE = 16  # A look for outliers reaches eight times its own people, so this is twice as many.
_OF_TARGET = 0.2  # For the doubt about clipping.
_TRIAL = Fraction(1, 16)


@dataclass(frozen=True, slots=True)
class Aim:
    """All of it is public, or follows from measurements that the analyst has paid for."""

    target: Target
    judge: Callable[[Outcome], Verdict]
    groups: int = 1  # About how many the statement asks for.
    held: float = 0  # The ρ of earlier measurements of the same numbers, which the judge averages in.
    searched_among: float = inf  # Its keys need no search unless there are more people than this.
    inspected_among: Mapping[int, float] = field(default_factory=dict)  # Likewise for outliers.
    histograms: Mapping[int, NoisyHistogram] = field(default_factory=dict)  # Remembered, by contribution.
    history: Mapping[int, History] = field(default_factory=dict)  # Those of other times or people.
    is_part: bool = False  # Of a larger sum, which needs it however few its people are.
    worst_error: float = inf  # It gives up early if even the ceiling would leave more.

    def familiar(self, people: float) -> dict[int, float]:
        """Those that have shown no outliers among far more people than these, as `Hints` has them."""
        found = (at for at, reach in self.inspected_among.items() if _FAR_MORE * people <= reach)
        return dict.fromkeys(found, _OF_TARGET * self.target.error)


def measure_to_target(
    spec: ReleaseSpec,
    ceiling: Cost,
    domain: KeyDomain | None,
    exact: ExactTotals,
    aim: Aim,
    odometer: Odometer,
) -> Outcome:
    """Ensures: it spends at most `ceiling`."""
    return _Steering(spec, ceiling, domain, exact, aim, odometer).run()


class _Steering:
    def __init__(
        self,
        spec: ReleaseSpec,
        ceiling: Cost,
        domain: KeyDomain | None,
        exact: ExactTotals,
        aim: Aim,
        odometer: Odometer,
    ) -> None:
        self._spec, self._ceiling, self._domain, self._exact = spec, ceiling, domain, exact
        self._aim, self._odometer, self._before = aim, odometer, odometer.spent
        self._rounds, self._in_rounds = 0, Fraction()

    @property
    def _spent(self) -> Fraction:
        return self._odometer.spent.rho - self._before.rho

    @property
    def _left(self) -> Fraction:
        return self._ceiling.rho - self._spent

    def run(self) -> Outcome:
        spec, aim, ceiling = self._spec, self._aim, self._ceiling.rho
        people, is_hopeless = size_up(spec, self._exact, ceiling, self._odometer)
        if is_hopeless and not aim.is_part:
            rounds = Rounds(spec, self._exact, self._odometer)
            noisy = self._round(rounds, min(LEAST_RHO, ceiling / 64))
            noisy = replace(noisy, threshold=noisy.threshold and fewest_people(ceiling))
            return Outcome(noisy, people, float(self._spent), is_hopeless=True)
        needs_search = people.value > aim.searched_among
        may_count = spec.max_groups == 1 and people.value > _MANY * Gaussian(ceiling).sigma
        first, has_history = self._first_round(people.value), any(each.alike for each in aim.history.values())
        if may_count and not has_history and self._is_averaged:
            first = min(first, ceiling * _QUICK_SEARCH)  # A filter may have left them all in a few groups.
        if not has_margins(spec) or spec.noise_level.is_negligible or (needs_search and not may_count):
            first = ceiling
        if aim.worst_error < inf:
            first = min(first, ceiling * _TRIAL)
        remembered = (
            self._histograms(people.value) if first < ceiling * _NEARLY_ALL or has_history else aim.histograms
        )
        hints = Hints(remembered, aim.history, aim.familiar(people.value))
        rounds = Rounds(spec, self._exact, self._odometer, hints)
        noisy, leaves_nobody, most_growth = self._round(rounds, first), False, _MOST_GROWTH
        while self._left and self._rounds < MAX_ROUNDS:
            outcome = self._outcome(noisy, people, leaves_nobody=leaves_nobody)
            shortfall, error, lacks_groups = aim.judge(outcome)
            so_far = aim.held + float(self._in_rounds)  # The first looks do not lower the noise.
            must_search = needs_search and not leaves_nobody
            if shortfall <= 1 and not must_search:
                return outcome
            if self._rounds == 1 and error * sqrt(so_far / (aim.held + float(ceiling))) > aim.worst_error:
                return outcome
            if (must_search or lacks_groups) and may_count and self._rounds == 1 and self._left > ceiling / 2:
                look = ceiling * _QUICK_SEARCH
                noisy = self._round(rounds, look if must_search else look / 8, for_withheld=look)
                leaves_nobody = bool(noisy.withheld and noisy.withheld.value < 2 * noisy.withheld.sigma)
                continue
            growth = max(self._least_growth, min(shortfall, most_growth))
            # Once a forecast has been paid for, a much larger one is likely to be a margin's bad luck.
            most_growth = _MOST_GROWTH if growth == _MOST_GROWTH else _GROWTH_AFTER_FORECAST
            if self._rounds == MAX_ROUNDS - 1:  # It has grown slower than foreseen, and has no more chances.
                growth = max(_LEAST_GROWTH_AFRESH, min(shortfall, 1e6) ** 3)
            noisy = self._round(rounds, self._left if must_search else Fraction(so_far * (growth - 1)))
        return self._outcome(noisy, people, leaves_nobody=leaves_nobody)

    @property
    def _is_averaged(self) -> bool:
        return all(is_gate(self._spec, measure) for measure in self._spec.measures)

    @property
    def _least_growth(self) -> float:
        if not self._is_averaged:
            return _LEAST_GROWTH_AFRESH
        return _FINE_GROWTH if self._rounds < _FINE_ROUNDS else _LEAST_GROWTH

    def _first_round(self, people: float) -> Fraction:
        """Somewhat less than a count of that many people would need."""
        aim, spec = self._aim, self._spec
        each = max(1, people) / (aim.groups if spec.max_groups == 1 else sqrt(aim.groups))
        sigma = aim.target.error * each / TWO_SIDED
        if aim.target.minds_sampling:
            sigma = min(sigma, sqrt(each) / 2)
        totals = sum(_OF_A_BOUND if each.grid else 1 for each in spec.contributions)
        needed = max(1, totals) / (2 * sigma**2) if sigma else inf
        if not self._is_averaged:  # Its first round is of no use to the next.
            needed *= 8
        needed = max(needed - aim.held, aim.held * (_LEAST_GROWTH - 1), float(LEAST_RHO - self._spent))
        return max(Fraction(min(needed, float(self._ceiling.rho))), self._ceiling.rho / 16384)

    def _histograms(self, people: float) -> dict[int, NoisyHistogram]:
        histograms = dict(self._aim.histograms)
        learned = [at for at, each in enumerate(self._spec.contributions) if each.grid]
        for at in (at for at in learned if at not in histograms):
            if (history := self._aim.history.get(at, History())).alike:
                histograms |= self._closer_look(at, history, Gaussian(self._ceiling.rho / 4 / len(learned)))
                continue
            histograms[at] = first_histogram(
                self._exact,
                self._spec,
                at,
                people,
                self._ceiling.rho / len(learned),
                self._odometer,
                seeks_outliers=self._seeks_outliers(at, people),
                history=history,
            )
        return histograms

    def _seeks_outliers(self, at: int, people: float) -> bool:
        return people > self._aim.inspected_among.get(at, 0)

    def _closer_look(self, at: int, history: History, noise: Gaussian) -> dict[int, NoisyHistogram]:
        grid = self._spec.contributions[at].grid
        if not (grid and is_worth_sharpening(history, noise.sigma)):
            return {}
        fresh = noisy_histogram(self._exact.histograms.get(at, {}), grid, noise, self._odometer)
        return {at: sharpened(fresh, history) or fresh}

    def _round(self, rounds: Rounds, rho: Fraction, for_withheld: Fraction = Fraction()) -> NoisyRelease:
        """Each takes its part of δ, since each tests the groups again."""
        left = self._left - for_withheld
        cost = self._ceiling * ((left if rho > left * _NEARLY_ALL else rho) / self._ceiling.rho)
        calibration = calibrate(self._spec, cost, self._domain)
        if for_withheld and calibration.withheld:
            calibration = replace(calibration, withheld=Gaussian(calibration.withheld.rho + for_withheld))
        self._rounds, self._in_rounds = self._rounds + 1, self._in_rounds + cost.rho
        return rounds.run(calibration)

    def _outcome(self, noisy: NoisyRelease, people: Measurement, *, leaves_nobody: bool) -> Outcome:
        # A histogram at least as good as the look for outliers.
        clear = Gaussian(self._ceiling.rho / 33 / max(1, len(noisy.histograms))).sigma
        plain = [
            at
            for at, each in noisy.histograms.items()
            if each.sigma < clear and not has_outliers(each)
            if self._seeks_outliers(at, people.value) or not each.is_familiar  # Or its clarity is borrowed.
        ]
        is_searched = leaves_nobody or not self._left
        return Outcome(noisy, people, float(self._spent), self._rounds, is_searched, plain, leaves_nobody)
