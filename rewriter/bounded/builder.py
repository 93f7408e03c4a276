"""Collect the totals and measures that a release's aggregates need, each once."""

from decimal import Decimal

from pgveil.model.errors import ClientError, TooLarge
from pgveil.model.release import Measure, NoiseLevel
from pgveil.rewriter.bounded.totals import PersonTotal, TotalKind
from pgveil.rewriter.plan import ColumnValue, Constant, Expr, OutputAggregate, Release, Values

MAX_CONTRIBUTIONS = 200


class SpecBuilder:
    """`contribution` and `measure` add to the specification, and give the position there."""

    def __init__(self, release: Release, values: Values, noise_level: NoiseLevel) -> None:
        self.release, self.values, self.noise_level = release, values, noise_level
        self.totals: list[PersonTotal] = []
        self.measures: list[Measure] = []

    def count(
        self, value: Expr | None, label: str, kind: TotalKind = TotalKind.COUNT, bound: float | None = None
    ) -> PersonTotal:
        if kind in (TotalKind.COUNT, TotalKind.PRESENCE) and self.never_null(value):
            value = None
        if self.release.one_row_each:
            return PersonTotal(TotalKind.COUNT if kind is TotalKind.PRESENCE else kind, value, label)
        if bound is None and kind is not TotalKind.PRESENCE:
            bound = self.release.row_limit
        return PersonTotal(kind, value, label, bound=bound)

    def number(self, constant: Expr) -> float:
        assert isinstance(constant, Constant)
        return float(Decimal((self.values[constant] or b"NaN").decode()))

    def stated_bound(self, aggregate: OutputAggregate, at: int) -> float | None:
        if at >= len(aggregate.bounds):
            return None
        if not 1e-20 <= (bound := self.number(aggregate.bounds[at])) <= 1e30:
            raise ClientError(
                f"{bound:g} is no bound on one person's contribution",
                hint="Give a number from 1e-20 to 1e30.",
                sqlstate="22023",
            )
        return bound

    def never_null(self, value: Expr | None) -> bool:
        if isinstance(value, Constant):
            return self.values[value] is not None
        return value is None or (isinstance(value, ColumnValue) and not value.nullable)

    def contribution(self, total: PersonTotal) -> int:
        if total not in self.totals:
            self.totals.append(total)
        if len(self.totals) > MAX_CONTRIBUTIONS:
            raise TooLarge(f"a query may need {MAX_CONTRIBUTIONS} counts and sums", hint="Split it up.")
        return self.totals.index(total)

    def measure(self, measure: Measure) -> int:
        if measure not in self.measures:
            self.measures.append(measure)
        return self.measures.index(measure)
