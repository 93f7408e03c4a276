"""Run the generated SQL with and without one person, and measure how far each mechanism's input moves."""

import itertools
import math
from collections import Counter
from fractions import Fraction

from pgveil.accountant.cost import Cost
from pgveil.accountant.measurements import ClippingBound
from pgveil.accountant.mechanisms.calibration import calibrate
from pgveil.accountant.mechanisms.clipping import (
    CLIPPED_L1_SENSITIVITY,
    CLIPPED_SENSITIVITY,
    clip,
)
from pgveil.accountant.mechanisms.distinct import count_kept
from pgveil.accountant.mechanisms.noise import Laplace
from pgveil.accountant.mechanisms.quantiles import BucketCounts
from pgveil.model.policy import Policy
from pgveil.model.release import (
    SENSITIVITY,
    UNIT,
    ZERO_BIN,
    DistinctValues,
    Mechanism,
    NoiseLevel,
    Quantiles,
    Thresholded,
)
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.catalog import Catalog, Context
from pgveil.rewriter.constants import constants
from pgveil.rewriter.plan import Release
from pgveil.rewriter.query import compile_query
from pgveil.rewriter.render import printed
from pgveil.rewriter.syntax.statements import split
from pgveil.rewriter.timing.person_work import estimate_time
from pgveil.rewriter.timing.public_sizes import PublicSizes

_BINS = (ZERO_BIN, -20, 0, 1, 6, 20, 21, 90, 260)


def policy_of(steward):
    return Policy.from_json(steward.execute("SELECT pgveil.policy()::text").fetchone()[0])


def compile_releases(steward, sql, k, weight_norm=1, mechanism=Mechanism.GAUSSIAN):
    """Of a query whose releases need nothing from the stage."""
    catalog = Catalog(policy_of(steward))
    context = Context(catalog, dict.fromkeys(catalog.bare_names, "public"), ())
    origins = [each.origin for each in compile_query(split(sql)[0].tree, context).inputs.values()]
    values = {c: steward.execute(f"SELECT {printed(f'({c.sql})')}").fetchone()[0] for c in constants(origins)}
    zone = steward.info.parameter_status("TimeZone")
    noise_level = NoiseLevel(weight_norm, is_negligible=False, mechanism=mechanism)
    return [
        BoundedQuery(each, values, k, noise_level, catalog.tables, zone)
        for each in origins
        if isinstance(each, Release)
    ]


def time_estimate(steward, sql, answers=None):
    """`answers` collects what the source was asked about public tables."""
    (bounded,) = compile_releases(steward, sql, k=5)
    sizes, tables = PublicSizes(bounded._values, {}), policy_of(steward).tables
    sizes.answers = {} if answers is None else answers
    while True:
        estimate = estimate_time(bounded.hardened, bounded._values, tables, sizes)
        if not sizes.unanswered:
            return estimate
        sizes.answers |= {sql: steward.execute(sql).fetchone()[0] for sql in sizes.unanswered}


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
    squares, noises = [0], calibrate(spec, Cost(Fraction(1), Fraction())).measures
    for at, measure in enumerate(spec.measures):
        pairs = shared_groups(before, after)
        for bin, other in itertools.product(_BINS, (None, 0, 40)):
            wanted = [bin, *[bin if other is None else other] * len(measure.contributions)]
            bounds = [
                wanted[n] if spec.contributions[contribution].grid else 0
                for n, contribution in enumerate(measure.contributions)
            ]
            moves = [
                _move(measure, at, *pair, bounds, spec.contributions[measure.contributions[0]].bound)
                for pair in pairs
            ]
            by_part = [_squared_norm(contribution, noises[at]) for contribution in zip(*moves, strict=True)]
            squares += [sum(by_part)] if getattr(measure, "as_vector", False) else by_part
    return max(squares)


def _squared_norm(moves, noise):
    if isinstance(noise, Laplace):
        return Fraction(sum(map(abs, moves)), CLIPPED_L1_SENSITIVITY) ** 2
    return Fraction(sum(move**2 for move in moves), CLIPPED_SENSITIVITY**2)


def _move(measure, at, old, new, bounds, unit):
    limit = ClippingBound(bounds[0], unit)
    if isinstance(measure, DistinctValues):
        return [count_kept(new.kept_values[at], limit) - count_kept(old.kept_values[at], limit)]
    if isinstance(measure, Quantiles):
        old, new = old.buckets[at], new.buckets[at]
        was, now = BucketCounts(old, limit), BucketCounts(new, limit)
        questions = itertools.product({entry.bucket for entry in (*old, *new)} | {2**30}, (False, True))
        return [max(abs(now.count(*question) - was.count(*question)) for question in questions)]
    return [
        now - was for was, now in zip(clip(old.totals[at], bounds), clip(new.totals[at], bounds), strict=True)
    ]


def assert_within_sensitivity(spec, before, after):
    assert largest_move(spec, before, after) <= 1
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
