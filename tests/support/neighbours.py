"""Run the generated SQL with and without one person, and measure how far each mechanism's input moves."""

import itertools
import math
from collections import Counter
from fractions import Fraction

from pgveil.accountant.estimates.buckets import Buckets
from pgveil.accountant.measurements import ClippingBound
from pgveil.accountant.mechanisms.calibration import mechanism_name
from pgveil.accountant.mechanisms.clipping import (
    CLIPPED_L1_SENSITIVITY,
    CLIPPED_SENSITIVITY,
    clip,
)
from pgveil.accountant.mechanisms.distinct import count_kept, count_shared
from pgveil.accountant.mechanisms.quantiles import weight_norm
from pgveil.accountant.mechanisms.ranks import Ranks, Values, leverage
from pgveil.accountant.mechanisms.rests import people_by_rest, rests
from pgveil.model.release import (
    RATIO_STEPS,
    SENSITIVITY,
    UNIT,
    ZERO_BIN,
    DistinctValues,
    Quantiles,
    Thresholded,
)
from support.lockstep import assert_in_lockstep

_BINS = (ZERO_BIN, -20, 0, 1, 6, 20, 21, 90, 260)


def neighbours(steward, bounded, add_person, sql=None):
    """The exact totals without the person and with them."""
    sql = sql or bounded.sql({})
    before = bounded.totals(steward.execute(sql))
    with steward.transaction(force_rollback=True):
        steward.execute(add_person)
        return before, bounded.totals(steward.execute(sql))


def shared_groups(before, after):
    new = {tuple(group.key): group for group in after.groups}
    return [(group, new[tuple(group.key)]) for group in before.groups]  # Nobody changes a key's spelling.


def largest_move(spec, before, after):
    """Over every measure and many choices of bounds, as a squared multiple of the sensitivity.

    The norm is the one that the measure's noise needs.
    """
    squares = [0]
    for at, measure in enumerate(spec.measures):
        pairs = shared_groups(before, after)
        in_l1 = mechanism_name(spec, measure) == "laplace noise"
        for bin, other in itertools.product(_BINS, (None, 0, 40)):
            wanted = [bin, *[bin if other is None else other] * len(measure.contributions)]
            bounds = [
                wanted[n] if spec.contributions[contribution].grid else 0
                for n, contribution in enumerate(measure.contributions)
            ]
            moves = [_move(spec, at, *pair, bounds, len(pairs)) for pair in pairs]
            by_part = [_squared_norm(contribution, in_l1) for contribution in zip(*moves, strict=True)]
            squares += [sum(by_part)] if getattr(measure, "as_vector", False) else by_part
    return max(squares)


def _squared_norm(moves, in_l1):
    if in_l1:
        return Fraction(sum(map(abs, moves)), CLIPPED_L1_SENSITIVITY) ** 2
    return Fraction(sum(move**2 for move in moves), CLIPPED_SENSITIVITY**2)


def _move(spec, at, old, new, bounds, groups):
    """A mechanism that chooses what to ask of each group is given whatever moves that group most."""
    measure = spec.measures[at]
    limit = ClippingBound(bounds[0], spec.contributions[measure.contributions[0]].bound)
    if isinstance(measure, DistinctValues):
        old, new = old.kept_values[at], new.kept_values[at]
        rungs = (abs(count_shared(new, octave) - count_shared(old, octave)) for octave in (0, 1, 3, 9, 30))
        return [max(abs(count_kept(new, limit) - count_kept(old, limit)), *rungs)]
    if isinstance(measure, Quantiles):
        values = [Values(each.buckets[at], Buckets(measure.grid)) for each in (old, new)]
        if measure.is_extreme:
            move = _move_of_an_end(measure, *values) / weight_norm(spec, groups)
        else:
            move = _move_of_a_rank(measure, *values, limit)
        return [move * Fraction(CLIPPED_SENSITIVITY, SENSITIVITY)]
    return [
        now - was for was, now in zip(clip(old.totals[at], bounds), clip(new.totals[at], bounds), strict=True)
    ]


def _places(measure, old, new):
    """Where a search could look: the buckets at which either side's score changes, or 200 of them."""
    buckets = Buckets(measure.grid)
    places = sorted({buckets.first, *old.buckets.tolist(), *new.buckets.tolist()} - {buckets.last})
    return [*places[:: 1 + len(places) // 200], *places[-1:]]


def _move_of_an_end(measure, old, new):
    was, now, is_max = (
        Ranks(old.buckets, old.counts),
        Ranks(new.buckets, new.counts),
        measure.targets[0].descending,
    )
    moves = (abs(now.beyond(at, is_max) - was.beyond(at, is_max)) for at in _places(measure, old, new))
    return Fraction(max(abs(now.total - was.total), *moves))


def _move_of_a_rank(measure, old, new, limit):
    moves, bound = [], max(0, limit.bin)
    for weigh, target in itertools.product((Values.scaled, Values.above), measure.targets):
        was, now = (weigh(each, bound, limit.unit) for each in (old, new))
        fraction = Fraction(target.from_below)
        scores = (now.past(at, fraction) - was.past(at, fraction) for at in _places(measure, old, new))
        moves += [abs(now.total - was.total), Fraction(max(map(abs, scores)), leverage(fraction))]
    return max(moves)


def assert_rests_within_sensitivity(spec, before, after):
    """For multiples near each of the person's own ratios, where the least slack is left, and for others."""
    for number, measure in enumerate(spec.measures):
        if not getattr(measure, "follows", None):
            continue
        was, now = (Counter(each.profiles[measure.contributions[0]]) for each in (before, after))
        near = [
            2 ** ((each.ratio + step) / RATIO_STEPS) for each in now - was for step in (-3, -1, -0.5, 0, 2)
        ]
        for multiple in (1e-20, 1, 37.5, 1e25, *near):
            bins = people_by_rest(now, multiple)
            bins.subtract(people_by_rest(was, multiple))
            assert sum(map(abs, bins.values())) <= 1
            for bound in (*(+bins), 0):
                totals = [
                    [clip(rests(group.totals[number], multiple), [bound])[0] for group in pair]
                    for pair in shared_groups(before, after)
                ]
                assert _squared_norm([new - old for old, new in totals], in_l1=False) <= 1


def assert_within_sensitivity(spec, before, after):
    assert_rests_within_sensitivity(spec, before, after)
    assert largest_move(spec, before, after) <= 1
    assert_in_lockstep(spec, before, after)
    for contribution in range(len(spec.contributions)):
        was, now = (Counter(each.histograms.get(contribution)) for each in (before, after))
        assert sum(abs(now[bin] - was[bin]) for bin in {*was, *now}) <= 1
    if isinstance(spec.selection, Thresholded):
        gains = [new.weight - old.weight for old, new in shared_groups(before, after)]
        known = {tuple(group.key) for group in before.groups}
        floor = (spec.selection.min_group_size - 1) * UNIT
        firsts = [group.weight - floor for group in after.groups if tuple(group.key) not in known]
        assert math.hypot(*gains) <= SENSITIVITY
        assert sum(gain > 0 for gain in gains) + len(firsts) <= spec.max_groups
        assert all(first <= UNIT / math.sqrt(len(firsts)) for first in firsts)
