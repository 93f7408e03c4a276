"""Run the generated SQL with and without one person, and measure how far each mechanism's input moves."""

import itertools
import math
from fractions import Fraction

from pgveil.accountant.calibration import Cost, calibrate
from pgveil.accountant.noise import Laplace
from pgveil.accountant.quantiles import Histogram
from pgveil.accountant.totals import CLIPPED_L1_SENSITIVITY, CLIPPED_SENSITIVITY, Limit, clip, count_kept
from pgveil.model.policy import Policy
from pgveil.model.release import (
    SENSITIVITY,
    UNIT,
    ZERO_CELL,
    DistinctValues,
    Mechanism,
    Quantiles,
    Resolution,
)
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.catalog import Catalog, Context
from pgveil.rewriter.constants import constants
from pgveil.rewriter.person_work import estimate_time
from pgveil.rewriter.plan import Release
from pgveil.rewriter.public_sizes import PublicSizes
from pgveil.rewriter.query import compile_query
from pgveil.rewriter.render import printed
from pgveil.rewriter.statements import split

_CELLS = (ZERO_CELL, -20, 0, 1, 6, 20, 21, 90, 260)


def policy_of(steward):
    return Policy.from_json(steward.execute("SELECT pgveil.policy()::text").fetchone()[0])


def compile_releases(steward, sql, k, spread=1, mechanism=Mechanism.GAUSSIAN):
    """Of a query whose releases need nothing from the stage."""
    catalog = Catalog(policy_of(steward))
    context = Context(catalog, dict.fromkeys(catalog.bare_names, "public"), ())
    origins = [each.origin for each in compile_query(split(sql)[0].tree, context).inputs.values()]
    values = {c: steward.execute(f"SELECT {printed(f'({c.sql})')}").fetchone()[0] for c in constants(origins)}
    zone = steward.info.parameter_status("TimeZone")
    resolution = Resolution(spread, fine=False, mechanism=mechanism)
    return [
        BoundedQuery(each, values, k, resolution, catalog.tables, zone)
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
        pairs = [(old.entries[at], new.entries[at]) for old, new in shared_groups(before, after)]
        for cell, other in itertools.product(_CELLS, (None, 0, 40)):
            wanted = [cell, *[cell if other is None else other] * len(measure.parts)]
            bounds = [wanted[n] if spec.parts[part].grid else 0 for n, part in enumerate(measure.parts)]
            moves = [_move(measure, *pair, bounds, spec.parts[measure.parts[0]].bound) for pair in pairs]
            by_part = [_squared_norm(part, noises[at]) for part in zip(*moves, strict=True)]
            squares += [sum(by_part)] if getattr(measure, "as_vector", False) else by_part
    return max(squares)


def _squared_norm(moves, noise):
    if isinstance(noise, Laplace):
        return Fraction(sum(map(abs, moves)), CLIPPED_L1_SENSITIVITY) ** 2
    return Fraction(sum(move**2 for move in moves), CLIPPED_SENSITIVITY**2)


def _move(measure, old, new, bounds, unit):
    limit = Limit(bounds[0], unit)
    if isinstance(measure, DistinctValues):
        return [count_kept(new, limit) - count_kept(old, limit)]
    if isinstance(measure, Quantiles):
        was, now = Histogram(old, limit), Histogram(new, limit)
        questions = itertools.product({entry[2] for entry in (*old, *new)} | {2**30}, (False, True))
        return [max(abs(now.count(*question) - was.count(*question)) for question in questions)]
    return [now - was for was, now in zip(clip(old, bounds), clip(new, bounds), strict=True)]


def assert_within_sensitivity(spec, before, after):
    assert largest_move(spec, before, after) <= 1
    for part in range(len(spec.parts)):
        cells = {key for key in (*before.census, *after.census) if key[0] == part}
        assert sum(abs(after.census[cell] - before.census[cell]) for cell in cells) <= 1
    if spec.min_group_size:
        gains = [new.weight - old.weight for old, new in shared_groups(before, after)]
        known = {tuple(group.key) for group in before.groups}
        floor = (spec.min_group_size - 1) * UNIT
        firsts = [group.weight - floor for group in after.groups if tuple(group.key) not in known]
        assert math.hypot(*gains) <= SENSITIVITY
        assert sum(gain > 0 for gain in gains) + len(firsts) <= spec.max_groups
        assert all(first <= UNIT / math.sqrt(len(firsts)) for first in firsts)
