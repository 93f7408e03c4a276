"""What a decomposition lends to the aggregates that have modules of their own."""

from collections.abc import Callable
from typing import NamedTuple

from pgveil.model.release import Measure, NoiseLevel
from pgveil.rewriter.bounded.totals import PersonTotal, TotalKind
from pgveil.rewriter.plan import Expr, OutputAggregate, Release, Values


class Parts(NamedTuple):
    release: Release
    values: Values
    noise_level: NoiseLevel
    total: Callable[[Expr | None, str, TotalKind, float | None], PersonTotal]  # From a label and a bound.
    number: Callable[[Expr], float]  # A constant's.
    stated_bound: Callable[[OutputAggregate, int], float | None]
    # These two add to the specification, and give the position there.
    contribution: Callable[[PersonTotal], int]
    measure: Callable[[Measure], int]
