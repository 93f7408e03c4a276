"""The bounded SQL's part in quantiles, min and max."""

from pgveil.model.errors import ClientError
from pgveil.model.release import (
    BUCKETS_PER_OCTAVE,
    LEAST_OCTAVE,
    Estimator,
    Measured,
    Quantile,
    Quantiles,
    QuantileTarget,
)
from pgveil.rewriter.bounded.kept import Kept
from pgveil.rewriter.bounded.parts import Parts
from pgveil.rewriter.bounded.per_person import nested, select
from pgveil.rewriter.bounded.totals import MAX_MEASURE_DIGITS, TotalKind
from pgveil.rewriter.plan import AggregateKind, Expr, OutputAggregate, written
from pgveil.rewriter.scalar.precision import precision
from pgveil.rewriter.types import INT4, INTEGERS, MOMENTS, NUMERIC

_PERCENTILES = (AggregateKind.PERCENTILE_CONT, AggregateKind.PERCENTILE_DISC)


def decompose(aggregate: OutputAggregate, parts: Parts) -> Estimator:
    (value,) = aggregate.arguments
    siblings = [
        each
        for each in parts.release.aggregates
        if each.kind in _PERCENTILES
        and (each.arguments, each.bounds) == (aggregate.arguments, aggregate.bounds)
    ]
    targets = tuple(dict.fromkeys(_target(each, parts) for each in siblings))
    bound = parts.stated_bound(aggregate, 0)
    total = parts.count(bucket(value), f"the values in {aggregate.label}", TotalKind.BUCKETS, bound)
    measure = parts.measure(Quantiles((parts.contribution(total),), targets, value.type.kind not in MOMENTS))
    target = _target(aggregate, parts)
    decimals = None if target.interpolate else precision(value, parts.values).scale
    return Quantile(Measured(measure, targets.index(target)), decimals)


def _target(aggregate: OutputAggregate, parts: Parts) -> QuantileTarget:
    fraction = parts.number(aggregate.parameters[0])
    if not 0 <= fraction <= 1:
        raise ClientError(f"percentile value {fraction:g} is not between 0 and 1", sqlstate="22003")
    return QuantileTarget(fraction, aggregate.kind is AggregateKind.PERCENTILE_CONT, aggregate.descending)


def entries(measure: Quantiles, kept: Kept) -> tuple[list[str], str, list[str]]:
    """An entry's numbers, what they are read from, and what they are grouped by."""
    values = select(
        [*kept.keys, f"{kept.bin_of('')} AS bin", f"unnest(values{kept.at}) AS bucket"], "FROM norms"
    )
    return ["bin", "count(*)", "bucket"], f"FROM {nested(values)} v", ["bin", "bucket"]


def bucket(value: Expr) -> Expr:
    """A number's logarithmic bucket, or days or hours since 2000. NULL if infinite or out of range."""
    if value.type.kind in ("date", "timestamp", "timestamptz"):
        seconds = 86400 if value.type.kind == "date" else 3600
        whole = f"floor((extract(epoch FROM {{0}}) - 946684800) / {seconds})"
        sql = f"CASE WHEN isfinite({{0}}) THEN LEAST(GREATEST({whole}, -2e6), 16e6)::int END"
    else:
        size = f"ln(GREATEST(abs({{0}}), 1e-40)::float8) / ln(2::float8) - {LEAST_OCTAVE}"
        step = f"GREATEST(ceil(({size}) * {BUCKETS_PER_OCTAVE} - 1e-6), 0)::int"
        within = f"{{0}} > -1e{MAX_MEASURE_DIGITS} AND {{0}} < 1e{MAX_MEASURE_DIGITS}"
        value = written("widen", "{0}::numeric", (value,), NUMERIC) if value.type.kind in INTEGERS else value
        sql = f"CASE WHEN {within} THEN sign({{0}})::int * {step} END"
    return written("bucket", sql, (value,), INT4)
