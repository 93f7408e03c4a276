"""Learn how much one person may contribute, from a noisy histogram of people by the norm of their vector.

docs/bounds.md derives the rule.
"""

from dataclasses import replace
from functools import lru_cache
from math import hypot
from typing import NamedTuple

import numpy as np

from pgveil.accountant.estimates.excess import STRETCH, STRETCH_BINS, differences, turn
from pgveil.accountant.estimates.tails import beside_tails, guess_crowds, guess_tails, room_for_whole_numbers
from pgveil.accountant.measurements import Beyond, Floats, LearnedBound, NoisyHistogram, Tail
from pgveil.model.release import ZERO_BIN, bin_edge

# In σ. On the longest grid, empty bins pass the first bar about once in 500,000 histograms.
CERTAINLY_PEOPLE = 6.0
_PROBABLY_PEOPLE = 3.0

_NEARLY_ALL = 0.98
_DEEPEST = 24  # Bins below the top of the histogram that a bound may lie.
# Losses larger than the bound are the hardest to estimate, and so worth more noise: this much more, once
# the histogram shows so many σ of people that their tail is more than a guess.
_GIANT_WEIGHT, _CLEAR_VIEW = 4, 600
_SKEW = 2  # A few people's losses pass their mean by this much more than a normal variable would.
_HIGH = 0.88  # The quantile of the guessed losses that is taken as one deviation above their median.
_BEYOND = 1.3  # In norms of the top bin: how far off the loss of each of those just beyond it may be.
_FADING = 5  # In σ: the most that the top bin of a smooth tail usually holds.
_FURTHER = 0.4  # The power of their size by which people's reach grows.
_STEEPEST = 4  # In the logarithm of the count, from one bin to the next.
_UNLEARNED = 3  # In groups: what it costs to learn how far they differ.
_IN_DOUBT = 0.12  # Of the mass.
_FAR = 3  # Bins past a fading top, where its own tail has all but ended.
_GIANTS = 7  # And where people are ten times as large.
_FEW = 100  # In σ: among fewer people, a tenth of them could hide in the histogram's noise.
_RARE = 0.1  # Where a tail holds fewer people than this, it is too unlikely to allow for.
# How far off a histogram may be about the excess. It knows only norms, which are totals in one group.
_DOUBT_IN_ONE, _DOUBT_IN_SEVERAL = 0.12, 0.4


def people_seen(histogram: NoisyHistogram) -> float:
    return _people_in(histogram, occupied(histogram))


def highest_bin(histogram: NoisyHistogram) -> int:
    """Requires: it shows someone."""
    return histogram.grid[occupied(histogram)[-1]]


def has_outliers(histogram: NoisyHistogram) -> bool:
    """Whether its top lies so far above nearly everyone that a noisier one would miss who is there."""
    if not (bins := occupied(histogram)):
        return True
    people = np.cumsum(histogram.people[bins])
    return bool(
        (len(bins) - 1 - np.argmax(people >= _NEARLY_ALL * people[-1])) * histogram.grid.step > STRETCH_BINS
    )


def is_in_doubt(bound: LearnedBound, histogram: NoisyHistogram) -> bool:
    """Whether guesses at the tail have left a wide margin, or a bound far above everyone who is seen."""
    if not occupied(histogram):
        return False
    return bound.loss_noise > _IN_DOUBT or bound.bin >= highest_bin(histogram) + STRETCH_BINS


def _people_in(histogram: NoisyHistogram, bins: range) -> float:
    return max(float(histogram.people[bins].sum()), histogram.sigma) if bins else 0.0


def choose_bound(
    histogram: NoisyHistogram,
    sigma: float,
    groups: int = 1,
    reach: float = 1,
    *,
    with_excess: bool = False,
    clamped: bool = False,
    is_count: bool = False,
    is_whole: bool = False,
    may_stretch: bool = True,
    begun: tuple[int, float] | None = None,
    lowest: int = ZERO_BIN,
) -> LearnedBound | None:
    """The bound C with the least expected error, or None if the histogram shows nobody.

    Each of the groups gets noise of deviation sigma * C. A norm of 1 comes to `reach` over all of them.
    `begun` is a bin that has been measured already, and the lower sigma that going on with it would give.
    `is_whole` says that every norm is a whole number.
    """
    if not (bins := occupied(histogram)):
        return None
    guesses = _Guesses(histogram, bins, clamped, lowest, is_whole)
    if is_count:
        guesses.spread_over(groups, reach)
    else:
        guesses.gather(reach)
    sigmas = guesses.by_bound(sigma, begun)
    # The excess pays where many groups share its estimate. Otherwise it is kept to test for unseen people.
    if with_excess and may_stretch and groups > 1 and 1 < histogram.sigma < guesses.people / _FEW:
        squared_errors = guesses.errors(STRETCH, sigmas, groups, reach) + guesses.excess_errors(
            sigmas, groups, reach
        )
    else:
        squared_errors = guesses.errors(1, sigmas, groups, reach)
    # By the logarithm, so that an unlikely heavy tail does not outweigh all the other guesses.
    return guesses.learned(int(np.argmin(np.log(squared_errors).sum(axis=0))), with_excess)


class _Turned(NamedTuple):
    """By guess and bound."""

    total: Floats
    excess: Floats
    doubt: Floats  # The variance of the excess as a forecast,
    chance: Floats  # and among other samples of people with that total.


class _Guesses:
    """Equally likely guesses at the people in each bin, and what each candidate bound would do to them."""

    def __init__(
        self, histogram: NoisyHistogram, bins: range, clamped: bool, lowest: int, is_whole: bool
    ) -> None:
        self._sigma, self._clamped, self._top = histogram.sigma, clamped, len(bins) - 1
        self.people, self._is_familiar = _people_in(histogram, bins), histogram.is_familiar
        self._body, self._step = histogram.people[bins[:-1]], histogram.grid.step
        self._is_light = self._is_familiar and not has_outliers(histogram)
        room = room_for_whole_numbers(histogram.grid[bins[-1]], self._step) if is_whole else np.ones(1)
        self._smooth = guess_tails(histogram.people, histogram.sigma, bins[-1], room, is_light=self._is_light)
        self._unexplained = beside_tails(histogram.people, bins[-1], self._smooth)
        crowds = 0 if self._is_familiar else guess_crowds(self._unexplained, histogram.sigma, self.people)
        tails = self._smooth + crowds
        self._assume(tails)
        self._bins = histogram.grid[bins[0]] + histogram.grid.step * np.arange(self._counts.shape[1])
        self._candidates = self._bins[max(0, self._top - _DEEPEST) :]
        self._candidates = self._candidates[self._candidates >= min(lowest, self._bins[-1])]
        self._bounds = bin_edge(1) ** self._candidates
        self._edges = bin_edge(1) ** self._bins[:, None]
        self._norms = self._edges * bin_edge(-histogram.grid.step) ** (
            1 - _places(self._counts, histogram.sigma)
        )
        # 1 if the counts fade into the noise, so that about σ people can lie beyond them. 0 for a cliff.
        self._fading = min(1, _FADING * self._sigma / max(self._sigma, tails[0, 0]))
        self._further = np.ones_like(self._norms)  # By bin, its people's reach beside the usual one.

    def spread_over(self, groups: int, reach: float) -> None:
        """People with more rows are in more groups, so what they lose comes to more."""
        norms = self._norms[: self._top + 1]
        masses = self._likely.mean(axis=0)[: self._top + 1] * norms[:, 0]
        sizes = self._norms * masses.sum() / (masses @ norms)
        self._further = np.minimum(1 + (reach - 1) * sizes**_FURTHER, max(reach, groups**0.5)) / reach

    def gather(self, reach: float) -> None:
        """The sums at a fading top mostly come of one large value, which is in one group."""
        self._further[self._top :] = reach**-self._fading

    def _assume(self, tails: Floats) -> None:
        self._counts = np.hstack([np.tile(self._body, (len(tails), 1)), tails])  # By guess and bin.
        # Without the far ends of tails, which hold too few people to allow for.
        self._likely = self._counts.clip(0) * (np.cumsum(self._counts[:, ::-1], axis=1)[:, ::-1] > _RARE)

    def _tail(self) -> Tail:
        bins = range(int(self._bins[self._top]), int(self._bins[-1]) + 1, self._step)

        def beyond(position: int) -> Beyond:
            expected, high = np.quantile(self._smooth[:, position:].sum(axis=1), [0.5, _HIGH]).tolist()
            return Beyond(bins[position], expected, high - expected)

        far, giants = beyond(1 + round(_FAR * self._fading)), beyond(_GIANTS)
        return Tail(
            bins,
            self._unexplained,
            self._sigma,
            float(self._fading),
            far,
            giants,
            self._is_familiar,
            self._is_light,
        )

    def by_bound(self, sigma: float, begun: tuple[int, float] | None) -> Floats:
        bin, lower = begun or (0, sigma)
        return np.where(self._candidates == bin, lower, sigma)

    def _each_loses(self, stretch: float) -> Floats:
        """By bin and bound. A limit L keeps L / edge of someone above it, or L itself if they are clamped."""
        kept = stretch * self._bounds / (self._norms if self._clamped else self._edges)
        return np.asarray(self._norms * (1 - kept).clip(0))

    def errors(self, stretch: float, sigma: Floats, groups: int, reach: float) -> Floats:
        """By guess and bound, the squared error of a group's total from noise and clipping."""
        each_loses = self._each_loses(stretch)
        giants = self._likely @ (each_loses - stretch * self._bounds).clip(0) ** 2
        weight = _GIANT_WEIGHT * min(1, self.people / self._sigma / _CLEAR_VIEW)
        bias = (self._counts @ (each_loses * self._further)).clip(0) ** 2 + weight**2 * giants
        return np.asarray(
            bias * (reach / groups) ** 2 + self._likely @ each_loses**2 / groups + (sigma * self._bounds) ** 2
        )

    def _turned(self) -> "_Turned":
        turns = np.array([turn(bin_edge(above)) for above in range(STRETCH_BINS + 1)]).T
        clipped = self._norms * (self._bounds / self._edges).clip(max=1)
        to_total, to_excess = (
            clipped * turns[:, (self._bins[:, None] - self._candidates).clip(0, STRETCH_BINS)]
        )
        # It is the place within a bin that is in doubt, so the doubt goes by the people's whole size.
        in_doubt = (self._counts @ to_excess).clip(0)
        if self._clamped:
            to_total = np.where(to_excess > 0, to_total * self._bounds / clipped, to_total)
            to_excess = (np.minimum(self._norms, STRETCH * self._bounds) - to_total) / STRETCH
        excess, seen = (self._counts @ (to_excess * self._further)).clip(0), self._top + 1
        doubt = _DOUBT_IN_ONE if self._clamped else _DOUBT_IN_SEVERAL
        middle, high = np.quantile(excess, [0.5, _HIGH], axis=0)
        of_tail = (high - middle) ** 2 + (self._sigma * self._fading * to_excess[seen + 1]) ** 2
        of_body = self._sigma**2 * (to_excess[:seen] ** 2).sum(axis=0)
        totals = np.maximum(self._counts.clip(0) @ to_total, to_total[self._top])
        strays = to_excess - np.median(excess / totals, axis=0) * to_total
        chance = self._likely @ strays**2
        return _Turned(totals, excess, (doubt * in_doubt) ** 2 + of_body + of_tail, chance)

    def excess_errors(self, sigma: Floats, groups: int, reach: float) -> Floats:
        """Likewise, from what is left unknown of the group's excess."""
        total, excess, doubt, chance = self._turned()
        noise, foreseen = (sigma * self._bounds) ** 2, doubt * reach**2
        apart = np.resize(differences(self._fading, is_light=self._is_light), len(excess))[:, None]
        own = chance / groups + (apart * excess * reach / groups) ** 2
        shared = foreseen * noise / (foreseen + groups * noise) / groups
        trust = own / (own + noise)
        trust += (trust.max(axis=0) - trust) * _UNLEARNED / (groups + _UNLEARNED)
        # An excess that is foreseen from the total has the total's noise too.
        of_total = ((1 + STRETCH * (1 - trust) * excess / total) ** 2 - 1) * noise
        return np.asarray(STRETCH**2 * (trust * noise + (1 - trust) ** 2 * shared) + of_total)

    def learned(self, best: int, with_excess: bool) -> LearnedBound:
        """By medians, so that an unlikely heavy tail does not outweigh all the other guesses."""
        each_loses = self._each_loses(STRETCH if with_excess else 1)[:, best]
        mass = max(float(np.median(self._counts.clip(0) @ self._norms)), self._norms[self._top, 0])
        if with_excess:  # Crowds are weighed later, once the excess has had its say.
            self._assume(self._smooth)
        loss, high = np.quantile((self._counts @ (each_loses * self._further[:, 0])).clip(0), [0.5, _HIGH])
        beyond = self._sigma * self._fading**3 * self._norms[self._top, 0] * _BEYOND
        beyond *= min(1, self._further[self._top, 0])
        loss_noise = hypot(high - loss, beyond, *(self._sigma * each_loses[: self._top]))
        loss_chance = _SKEW * np.median(self._likely @ each_loses**2) ** 0.5
        bound = LearnedBound(
            bin=int(self._candidates[best]),
            people=self.people,
            mass=mass,
            loss=float(loss / mass),
            loss_noise=loss_noise / mass,
            loss_chance=float(loss_chance / mass),
            squares=float(np.median(self._likely @ (self._norms[:, 0] - each_loses) ** 2)),
        )
        if not with_excess:
            return bound
        total, excess, doubt, chance = (float(np.median(each[:, best])) for each in self._turned())
        return replace(
            bound,
            excess_ratio=excess / total,
            excess_ratio_sigma=doubt**0.5 / total,
            excess_chance=chance / total / float(self._bounds[best]),
            tail=self._tail(),
        )


def _places(counts: Floats, sigma: float) -> Floats:
    """How far up each bin its people lie: midway, and lower where the counts fall steeply."""
    typical = np.median(counts, axis=0).clip(0) + sigma / 10 + 1e-9
    falls = (-np.gradient(np.log(typical))).clip(1e-3, _STEEPEST)
    return np.asarray(1 / falls - 1 / np.expm1(falls))[:, None]


@lru_cache(maxsize=1000)
def occupied(histogram: NoisyHistogram) -> range:
    """Find the highest run of bins that noise cannot explain, then follow it both ways while it lasts."""
    people, peaks = histogram.people / histogram.sigma, []
    for width in (1, 2, 4, 8, 16):
        runs = np.convolve(people, np.ones(width))[width - 1 :]
        for start in np.flatnonzero(runs > CERTAINLY_PEOPLE * width**0.5)[-1:]:
            peaks.append(int(start + np.argmax(people[start : start + width])))
    if not peaks:
        return range(0)
    evidence = people[max(peaks) :].clip(0, 1e3) ** 2 - _PROBABLY_PEOPLE**2
    top = max(peaks) + int(np.argmax(np.cumsum(evidence)))
    return range(top - int(np.argmax(np.cumsum(people[top::-1].clip(max=1e3) - 0.5))), top + 1)
