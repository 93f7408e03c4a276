"""Quantiles, minima and maxima, by noisy searches over public buckets. docs/guarantee.md has the proofs."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from math import ceil, sqrt

import numpy as np

from pgveil.accountant.estimates.buckets import Buckets, Integers
from pgveil.accountant.estimates.extremes import (
    SCOUTING_STEPS,
    as_hints,
    middle_ranks,
    people_beyond,
    read_ends,
    steps_to_an_end,
)
from pgveil.accountant.estimates.margins import TWO_SIDED
from pgveil.accountant.estimates.probes import Found, Probes
from pgveil.accountant.estimates.quantiles import QuantileSearch, shares_of, steps_to_a_quantile
from pgveil.accountant.estimates.scaling import Losses
from pgveil.accountant.measurements import Floats, LearnedBound, Measurement, NoisyHistogram
from pgveil.accountant.mechanisms.clipping import Bounded
from pgveil.accountant.mechanisms.noise import Gaussian, Noise
from pgveil.accountant.mechanisms.odometer import Odometer
from pgveil.accountant.mechanisms.ranks import Ranks, Values, leverage, value_weights
from pgveil.model.exact import BucketCount
from pgveil.model.release import SENSITIVITY, UNIT, Quantiles, QuantileTarget, ReleaseSpec

_SIZE_SHARE, _CHECK_SHARE, _SCOUTING_SHARE = Fraction(1, 25), Fraction(1, 12), Fraction(1, 8)


def weight_norm(spec: ReleaseSpec, groups: int) -> int:
    """The most that one person's weights come to, in L2 norm, in so many groups."""
    return min(spec.noise_level.weight_norm, ceil(sqrt(min(groups, spec.max_groups))))


def measure_quantiles(
    groups: Sequence[Sequence[BucketCount]],
    measure: Quantiles,
    spec: ReleaseSpec,
    of: Bounded,
    learned: tuple[NoisyHistogram | None, LearnedBound | None],
    noise: Noise,
    odometer: Odometer,
) -> list[Sequence[Measurement]]:
    """By group, and then by target.

    Requires: the groups are public by now, and each entry's bin holds its people's L2 norms. For a minimum or
    maximum, someone in t groups has one value in each instead, of weight min(1, weight_norm / sqrt(t)).
    Ensures: `noise.rho`-zCDP, as a sequence of Gaussian mechanisms. Noisy values alone steer them.
    """
    if not groups:
        odometer.spend(rho=noise.rho)  # A round's δ is in proportion to its whole ρ.
        return []
    buckets = Buckets(measure.grid)
    values = [Values(entries, buckets) for entries in groups]
    searcher = _Searcher(values, buckets, odometer, is_exact=spec.noise_level.is_negligible)
    of_sizes, of_searches = Gaussian(noise.rho * _SIZE_SHARE), Gaussian(noise.rho * (1 - _SIZE_SHARE))
    if measure.is_extreme:
        is_max, norm = measure.targets[0].descending, weight_norm(spec, len(groups))
        by_target = [searcher.extreme(is_max, norm, of_sizes, of_searches)]
    else:
        losses, unit = Losses.of(*learned), of.contribution.bound
        sizes = searcher.sizes(losses, unit, of_sizes)
        by_target = [
            searcher.quantile(target, sizes, losses, unit, Gaussian(of_searches.rho * share))
            for target, share in zip(measure.targets, shares_of(measure.targets), strict=True)
        ]
    bound = of.bound._replace(is_guess=False)  # A search needs no more than a guess.
    return [
        [
            Measurement(value, margin / TWO_SIDED, bound, of.contribution, is_rough=rough)
            for value, margin, rough in row
        ]
        for row in zip(*by_target, strict=True)
    ]


class _Searcher:
    """Each step adds noise to one number for each group."""

    def __init__(
        self, values: Sequence[Values], buckets: Buckets, odometer: Odometer, *, is_exact: bool
    ) -> None:
        self._values, self._buckets, self._odometer, self._is_exact = values, buckets, odometer, is_exact

    def _noisy(self, exact: Sequence[int], sensitivity: int, noise: Gaussian) -> Floats:
        """In multiples of the sensitivity, less its allowance for rounding."""
        noisy = self._odometer.add_noise(noise, exact, sensitivity * SENSITIVITY)
        return np.multiply(noisy, SENSITIVITY / UNIT)

    def _probe(
        self,
        probes: Probes,
        at: Integers,
        scores: Sequence[Callable[[int], int]],
        sensitivity: int,
        step: Gaussian,
    ) -> Floats:
        exact = [score(bucket) for score, bucket in zip(scores, at.tolist(), strict=True)]
        noisy = self._noisy(exact, sensitivity, step)
        probes.add(at, noisy)
        return noisy

    def sizes(self, losses: Losses, unit: float, noise: Gaussian) -> Floats:
        """About how many values each group has. Where noise is negligible, exactly."""
        at = -1 if self._is_exact else losses.usual
        totals = [each.scaled(losses.bins[at], unit).total for each in self._values]
        per_row = max(1, value_weights(losses.bins, unit)[at]) / UNIT
        sizes: Floats = self._noisy(totals, 1, noise) / per_row / (1 - losses.shares[at])
        return sizes

    def quantile(
        self, target: QuantileTarget, sizes: Floats, losses: Losses, unit: float, noise: Gaussian
    ) -> Sequence[Found]:
        below, fraction = target.from_below, Fraction(target.from_below)
        chosen = np.full(len(sizes), -1) if self._is_exact else losses.best(below, sizes, noise.sigma)
        bounds, lost = losses.bins[chosen], losses.shares[chosen]
        rows, per_row = sizes * (1 - lost), value_weights(bounds, unit).clip(1) / UNIT / max(below, 1 - below)
        is_clipped = not self._is_exact and bool(lost.any())
        check = Gaussian(noise.rho * _CHECK_SHARE if is_clipped else Fraction())
        room = float(np.median(rows * per_row)) * min(below, 1 - below) / noise.sigma
        steps = steps_to_a_quantile(room, self._is_exact)
        step = Gaussian(noise.rho - check.rho).split(steps)
        search = QuantileSearch(target, self._buckets, step.sigma, steps, rows, per_row, self._is_exact)
        bounded = list(zip(self._values, bounds, strict=True))
        scores = [partial(each.scaled(bound, unit).past, fraction=fraction) for each, bound in bounded]
        probes, below_zero = Probes(self._buckets, len(scores), step.sigma), None
        probe = partial(self._probe, probes, scores=scores, sensitivity=leverage(fraction), step=step)
        for turn in range(steps):
            if is_clipped and turn == steps // 2:
                # Whether the people who were scaled down lie to one side of what has been found.
                found = zip(bounded, search.middle(probes).tolist(), strict=True)
                exact = [each.above(bound, unit).past(at, fraction) for (each, bound), at in found]
                leaning = self._noisy(exact, leverage(fraction), check)
                search = search.allowing_for(lost, losses.per_weight[chosen], leaning, check.sigma)
            if turn == 0 and self._buckets.may_be_signed:
                below_zero = probe(np.full(len(scores), -1))
            else:
                probe(probes.next(search.levels[turn % 2]))
        return search.read(probes, below_zero)

    def extreme(self, is_max: bool, norm: int, of_sizes: Gaussian, noise: Gaussian) -> Sequence[Found]:
        ranks = [Ranks(each.buckets, each.counts) for each in self._values]
        scores, side = [partial(each.beyond, is_max=is_max) for each in ranks], -1 if is_max else 1
        sizes = self._noisy([each.total for each in ranks], norm, of_sizes) * norm
        scouting = Gaussian(noise.rho * _SCOUTING_SHARE)
        steps = steps_to_an_end(noise.sigma * norm)
        step = Gaussian(noise.rho if self._is_exact else noise.rho - scouting.rho).split(steps)
        levels = np.full(len(ranks), side * people_beyond(step.sigma * norm) / norm)
        probes = Probes(self._buckets, len(ranks), step.sigma)
        if not self._is_exact:
            # The bulk of the values stands out from much more noise than their end, and says where to look.
            glance, bulk = scouting.split(SCOUTING_STEPS), side * middle_ranks(sizes) / norm
            scout = Probes(self._buckets, len(ranks), glance.sigma)
            for _ in range(SCOUTING_STEPS):
                at = scout.next(bulk)
                seen = self._probe(scout, at, scores, norm, glance)
                probes.add(at, as_hints(seen, glance.sigma, bulk, levels, step.sigma))
        for _ in range(steps):
            self._probe(probes, probes.next(levels), scores, norm, step)
        return read_ends(probes, levels, sizes, step.sigma * norm, is_max)
