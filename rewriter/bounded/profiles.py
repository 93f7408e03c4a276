"""The bounded SQL's part in measuring a total from a multiple of a count: each person's `Profile`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import log

from pgveil.model.release import (
    LEAST_ANGLE,
    RATIO_STEPS,
    ZERO_BIN,
    Estimator,
    Mean,
    Measure,
    Measured,
    Mechanism,
    ReleaseSpec,
    Totals,
    bin_edge,
)
from pgveil.rewriter.bounded.totals import PersonTotal, TotalKind

_TINY = f"'{bin_edge(ZERO_BIN)!r}'::float8"


def with_counts_to_follow(
    measures: Sequence[Measure], totals: Sequence[PersonTotal], outputs: Sequence[Estimator]
) -> list[Measure]:
    """An average's sum follows its count, and any other total count(*), where both bounds are learned."""
    uses = Counter(at for measure in measures for at in measure.contributions)
    plain = {
        Measured(number): totals[measure.contributions[0]]
        for number, measure in enumerate(measures)
        if isinstance(measure, Totals)
        and uses[measure.contributions[0]] == 1
        and _is_plain([totals[at] for at in measure.contributions])
    }
    rows = next((number for number, total in plain.items() if total.value is None), None)
    counts = {each.total: each.count for each in outputs if isinstance(each, Mean)}
    followers = {number.measure: counts.get(number, rows) for number in plain if number != rows}
    followers = {number: count for number, count in followers.items() if count in plain}
    return [
        replace(measure, follows=followers.get(number)) if isinstance(measure, Totals) else measure
        for number, measure in enumerate(measures)
    ]


def _is_plain(totals: Sequence[PersonTotal]) -> bool:
    return len(totals) == 1 and all(
        each.kind in (TotalKind.COUNT, TotalKind.SUM)
        and each.bound is None
        and each.mechanism is Mechanism.GAUSSIAN
        for each in totals
    )


def counts_followed(spec: ReleaseSpec) -> dict[int, int]:
    """By contribution, that of its count."""
    return {
        measure.contributions[0]: spec.contribution_of(measure.follows)
        for measure in spec.measures
        if isinstance(measure, Totals) and measure.follows
    }


def ratio_and_angle(at: int, count: int, *, one_group_each: bool) -> list[str]:
    """From two norms, and the dot product of the vectors. A count's norm is 0, or else at least 1."""
    along = f"dot{at} / GREATEST(norm{count}, 1)"
    ratio = f"ln(GREATEST({along} / GREATEST(norm{count}, 1), {_TINY})) * {RATIO_STEPS / log(2)!r}"
    sine_squared = f"GREATEST(1 - ({along} / GREATEST(norm{at}, {_TINY})) ^ 2, {2.0**LEAST_ANGLE!r})"
    angle = str(ZERO_BIN) if one_group_each else f"ceil(ln({sine_squared}) * {1 / log(2)!r} - 1e-9)::int"
    return [f"ceil({ratio} - 1e-9)::int AS ratio{at}", f"{angle} AS angle{at}"]
