"""The bounded SQL's part in count(DISTINCT x)."""

from dataclasses import replace

from pgveil.model.release import UNIT, Count, DistinctValues, Estimator, Measured
from pgveil.rewriter.bounded.builder import SpecBuilder
from pgveil.rewriter.bounded.kept import Kept
from pgveil.rewriter.bounded.per_person import nested, select
from pgveil.rewriter.bounded.totals import TotalKind
from pgveil.rewriter.plan import OutputAggregate

_OCTAVES = 31  # Of a value's weight, in people, that are told apart.


def decompose(aggregate: OutputAggregate, builder: SpecBuilder) -> Estimator:
    bound = builder.stated_bound(aggregate, 0)
    total = builder.count(aggregate.arguments[0], aggregate.label, TotalKind.DISTINCT, bound)
    total = replace(total, mechanism=builder.noise_level.mechanism)
    return Count(Measured(builder.measure(DistinctValues((builder.contribution(total),)))))


def entries(kept: Kept) -> tuple[list[str], str, list[str]]:
    """An entry's numbers, what they are read from, and what they are grouped by."""
    at = kept.at
    # Under a bound, each person keeps the first of their values. The start varies, to avoid overlap.
    place = f"(n + abs(start % total{at})) % total{at} + 1"
    first_kept = f"min({kept.bin_of(f' * (({place})::float8 / total{at})')}) AS bin"
    # Each of someone's values weighs at most 1 over their norm.
    edge = f"'{kept.spec.contributions[at].bound!r}'::float8 * 2 ^ ({kept.bin_of('')} / 2::float8)"
    weight = f"floor({UNIT} / GREATEST({edge}, 1))::int"
    people = f"(SELECT *, hash_array(values{at}) AS start, {weight} AS weight FROM norms OFFSET 0) people"
    source = f"FROM {people}, unnest(values{at}) WITH ORDINALITY v(value, n)"
    values = select([*kept.keys, first_kept, "sum(weight) AS weight"], source, [*kept.keys, "value"])
    heights = ",".join(str(UNIT << octave) for octave in range(_OCTAVES))
    octave = f"width_bucket(weight, '{{{heights}}}'::int8[])"
    return ["bin", "count(*)", octave, "sum(weight)::int8"], f"FROM {nested(values)} v", ["bin", octave]
