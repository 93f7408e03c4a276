"""Put one process's health and metrics on the status board, for the console's /health and /metrics."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from pgveil.engine.source import Source
from pgveil.model.status import Report, StatusBoard
from pgveil.proxy.frontend.acceptor import Acceptor
from pgveil.proxy.stage.follower import Follower

_REPORT_SECONDS = 0.5
_OF_A_POOL = {
    "limit": "The most connections to the source that the pool may have.",
    "open": "Its connections.",
    "busy": "Those that are in use.",
    "waiting": "Calls that wait for one.",
}


class Monitor:
    def __init__(
        self, board: StatusBoard, worker: int, acceptor: Acceptor, follower: Follower, source: Source
    ) -> None:
        self._board, self._worker, self._acceptor, self._follower = board, worker, acceptor, follower
        self._source = source

    async def run(self) -> NoReturn:
        try:
            while True:
                self.report()
                await asyncio.sleep(_REPORT_SECONDS)
        finally:
            with suppress(OSError):
                self._board.clear(self._worker)

    def report(self) -> None:
        faults = self._faults()
        families = [*self._acceptor.meters.registry.collect(), *self._gauges(faults)]
        metrics = [
            (each.name, each.documentation, each.type, [sample[:3] for sample in each.samples])
            for each in families
        ]
        with suppress(OSError):  # With a full disk we fall silent, and go on answering.
            self._board.write(self._worker, Report([name for name in faults if faults[name]], metrics))

    def _faults(self) -> dict[str, bool]:
        """Each thing that would keep a query on declared tables from being answered."""
        return {
            "policy": bool(self._follower.trouble),
            "stage": not self._follower.stage.is_running,
            "draining": self._acceptor.is_draining,
        }

    def _gauges(self, faults: Mapping[str, bool]) -> Iterator[Metric]:
        yield _gauge("pgveil_fault", "1 while this keeps the worker from answering.", "kind", faults)
        yield _gauge("pgveil_connections", "Clients' connections.", "state", self._acceptor.count_by_state())
        meaning = "Since the source last confirmed the policy that is in force."
        yield GaugeMetricFamily("pgveil_policy_age_seconds", meaning, self._follower.policy_age)
        pools = self._source.pools()
        for figure, meaning in _OF_A_POOL.items():
            values = {name: getattr(state, figure) for name, state in pools.items()}
            yield _gauge(f"pgveil_pool_{figure}", meaning, "pool", values)


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], float(value))
    return gauge
