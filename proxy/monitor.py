"""Put one process's health and metrics on the status board, for the console's /health and /metrics."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from pgveil.model.errors import ClientError
from pgveil.model.status import Report, StatusBoard
from pgveil.proxy.frontend.acceptor import Acceptor
from pgveil.proxy.stage.follower import Follower

_REPORT_SECONDS = 0.5


class Monitor:
    def __init__(self, board: StatusBoard, worker: int, acceptor: Acceptor, follower: Follower) -> None:
        self._board, self._worker, self._acceptor, self._follower = board, worker, acceptor, follower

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
        try:
            self._follower.current()
            lacks_policy = False
        except ClientError:
            lacks_policy = True
        return {
            "policy": lacks_policy,
            "stage": not self._follower.stage.is_running,
            "draining": self._acceptor.is_draining,
        }

    def _gauges(self, faults: Mapping[str, bool]) -> Iterator[Metric]:
        yield _gauge("pgveil_fault", "1 while this keeps the worker from answering.", "kind", faults)
        yield _gauge("pgveil_connections", "Clients' connections.", "state", self._acceptor.count_by_state())


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], float(value))
    return gauge
