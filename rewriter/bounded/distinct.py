"""The bounded SQL's part in count(DISTINCT x)."""

from dataclasses import replace

from pgveil.model.release import Count, DistinctValues, Estimator, Measured
from pgveil.rewriter.bounded.kept import Kept
from pgveil.rewriter.bounded.parts import Parts
from pgveil.rewriter.bounded.per_person import nested, select
from pgveil.rewriter.bounded.totals import TotalKind
from pgveil.rewriter.plan import OutputAggregate


def decompose(aggregate: OutputAggregate, parts: Parts) -> Estimator:
    bound = parts.stated_bound(aggregate, 0)
    total = parts.count(aggregate.arguments[0], aggregate.label, TotalKind.DISTINCT, bound)
    total = replace(total, mechanism=parts.noise_level.mechanism)
    return Count(Measured(parts.measure(DistinctValues((parts.contribution(total),)))))


def entries(kept: Kept) -> tuple[list[str], str, list[str]]:
    """An entry's numbers, what they are read from, and what they are grouped by."""
    at = kept.at
    # Under a bound, each person keeps the first of their values. The start varies, to avoid overlap.
    place = f"(n + abs(start % total{at})) % total{at} + 1"
    first_kept = f"min({kept.bin_of(f' * (({place})::float8 / total{at})')}) AS bin"
    source = f"FROM norms, hash_array(values{at}) start, unnest(values{at}) WITH ORDINALITY v(value, n)"
    values = select([*kept.keys, first_kept], source, [*kept.keys, "value"])
    return ["bin", "count(*)"], f"FROM {nested(values)} v", ["bin"]
