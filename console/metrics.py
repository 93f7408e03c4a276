"""For Prometheus: the state of this proxy, and of the ledger, which proxies may share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import psycopg
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pgveil.console.audit import ALERT_KINDS
from pgveil.console.health import Health
from pgveil.console.snapshot import Period, Snapshot, open_snapshot
from pgveil.model.status import StatusBoard

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PATIENCE_SECONDS = 5  # Prometheus waits for 10.
_OF_THE_DATABASE = {
    "total_epsilon": ("epsilon_limit", "The cap on all analysts together."),
    "epsilon_spent": ("epsilon_spent", "Spent by all analysts together."),
    "rho_limit": ("rho_limit", "The cap, as the cost that adds up."),
    "rho_spent": ("rho_spent", "The spend, as the cost that adds up."),
    "delta": ("delta_limit", "Delta for the whole database."),
    "delta_spent": ("delta_spent", "Delta used by group thresholds."),
}
_OF_AN_ANALYST = {
    "epsilon_limit": "The analyst's budget.",
    "epsilon_spent": "Spent since the last renewal.",
    "lifetime_epsilon": "Spent in all.",
    "rho_limit": "The budget, as the cost that adds up.",
    "rho_spent": "The spend since the last renewal, as the cost that adds up.",
}


@dataclass(frozen=True)
class _Collected(Collector):
    metrics: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.metrics


def render(dsn: str, board: StatusBoard, health: Health) -> bytes:
    """The proxy's own metrics matter most while the database is down, so that does not fail the scrape."""
    of_ledger: list[Metric] = []
    if source_is_up := health.source().is_up:
        try:
            with open_snapshot(dsn) as snapshot:
                snapshot.connection.execute(f"SET LOCAL statement_timeout = '{_PATIENCE_SECONDS}s'")
                of_ledger = list(_of_ledger(snapshot))
        except psycopg.Error:
            source_is_up = False
    states = [
        GaugeMetricFamily("pgveil_up", "1 while /health says up.", health.is_up()),
        GaugeMetricFamily("pgveil_source_up", "1 while the ledger can be read and written.", source_is_up),
    ]
    return generate_latest(_Collected([*states, *_of_workers(board), *of_ledger]))


def _of_workers(board: StatusBoard) -> Iterator[Metric]:
    """Not added up: a worker that is replaced counts from zero again, and a sum would hide that."""
    reports = {str(worker): board.read(worker) for worker in range(board.workers)}
    alive = {worker: float(report is not None) for worker, report in reports.items()}
    yield _gauge("pgveil_worker_up", "0 while the worker is stuck or starting.", "worker", alive)
    families: dict[str, Metric] = {}
    for worker, report in reports.items():
        for name, meaning, kind, samples in report.metrics if report else ():
            family = families.setdefault(name, Metric(name, meaning, kind))
            for series, labels, value in samples:
                family.add_sample(series, {**labels, "worker": worker}, value)
    yield from families.values()


def _of_ledger(snapshot: Snapshot) -> Iterator[Metric]:
    settings = snapshot.settings
    yield CounterMetricFamily("pgveil_charges", "Charges in the ledger.", snapshot.charges)
    for column, (name, meaning) in _OF_THE_DATABASE.items():
        yield GaugeMetricFamily(f"pgveil_{name}", meaning, float(getattr(settings, column)))
    for column, meaning in _OF_AN_ANALYST.items():
        values = {budget.analyst: float(getattr(budget, column)) for budget in snapshot.budgets}
        yield _gauge(f"pgveil_analyst_{column}", meaning, "analyst", values)
    refused = snapshot.refusals(Period(since=settings.now - timedelta(hours=1)))
    refusals = {budget.analyst: float(refused.get(budget.analyst, 0)) for budget in snapshot.budgets}
    yield _gauge("pgveil_analyst_recent_refusals", "Refusals in the last hour.", "analyst", refusals)
    active = Counter(alert.kind for alert in snapshot.active_alerts)
    yield _gauge("pgveil_alerts", "Active alerts.", "kind", {kind: active[kind] for kind in ALERT_KINDS})


def _gauge(name: str, meaning: str, label: str, values: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
