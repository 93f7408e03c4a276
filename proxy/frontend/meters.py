"""What one process counts for Prometheus. No label holds anything that an analyst has typed."""

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Meters:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.statements = Histogram(
            "pgveil_statement_duration_seconds",
            "From a statement's arrival to the end of its reply.",
            ["tables"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.errors = Counter(
            "pgveil_errors", "Errors sent to analysts, refusals included.", ["sqlstate"], registry=registry
        )
        self.logins = Counter("pgveil_logins", "Attempts to log in.", ["outcome"], registry=registry)
        # A series that first appears at 1 has no rate.
        for tables in ("declared", "none"):
            self.statements.labels(tables)
        for sqlstate in ("0A000", "42501", "53400", "54000", "57014", "58000", "XX000"):
            self.errors.labels(sqlstate)
        for outcome in ("accepted", "password", "connections"):
            self.logins.labels(outcome)
