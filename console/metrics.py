"""The state of the ledger, for Prometheus. Proxies that share a ledger all give the same numbers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pgveil.console.audit import ALERT_KINDS
from pgveil.console.snapshot import Period, Snapshot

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
class _Metrics(Collector):
    snapshot: Snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot, settings = self.snapshot, self.snapshot.settings
        yield CounterMetricFamily("pgveil_charges", "Rows in the ledger.", snapshot.charges)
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


def render(snapshot: Snapshot) -> bytes:
    return generate_latest(_Metrics(snapshot))
