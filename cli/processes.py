"""Run the proxy's processes, and do what signals ask: SIGINT stops, SIGTERM drains, SIGHUP reloads."""

import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial

import click
import uvloop
from psycopg.conninfo import make_conninfo

from pgveil.cli.supervisor import Child, Supervisor
from pgveil.console.alerting import AlertMonitor
from pgveil.console.orders import Console
from pgveil.engine.address import address, parse_dsn
from pgveil.engine.rebuilds import Rebuilds
from pgveil.model.errors import SetupError
from pgveil.model.logs import LogOptions, log_event
from pgveil.proxy.frontend.listener import Listener
from pgveil.proxy.server import Server, Service, serve
from pgveil.proxy.workers import WorkerOrders, work

log = logging.getLogger(__name__)

_WORKER = (sys.executable, "-P", "-c", "from pgveil.cli.main import main; main()", "worker")
_CONSOLE = (sys.executable, "-P", "-m", "pgveil.console.server")


class FirstProcess:
    """It owns the stage, watches alerts and rebuilds, and keeps the other workers and the console up."""

    def __init__(self, service: Service, console: Console | None, logs: LogOptions) -> None:
        self._service, self._console, self._logs = service, console, logs
        self._address = service.listener.address
        self._conninfo = make_conninfo(**{"application_name": "pgveil console", **parse_dsn(service.dsn)})
        self._server: Server | None = None
        self._workers: list[Supervisor] = []
        self._children: list[Supervisor] = []  # With the console.
        self._beside: list[asyncio.Task[None]] = []

    def run(self, greeting: str, *, stops_at_hangup: bool = False) -> None:
        job = serve(self._service, partial(self._start_the_rest, greeting))
        _run(job, self._drain, None if stops_at_hangup else self._reload)

    def _start_the_rest(self, greeting: str, server: Server) -> None:
        self._server = server
        numbers = range(1, self._service.board.workers)
        self._workers = [Supervisor(partial(self._worker, number, server)) for number in numbers]
        self._children = list(self._workers)
        if self._console:
            self._children.append(Supervisor(partial(self._pages, self._console)))
        alerts = AlertMonitor(self._conninfo, f"the proxy at {self._address} on {socket.gethostname()}")
        rebuilds = Rebuilds(address(self._service.dsn, "--database"))
        for job in (alerts.run(), rebuilds.run(), *(child.run() for child in self._children)):
            self._beside.append(task := asyncio.create_task(job))
            task.add_done_callback(_report_failure)
        log_event(log, logging.INFO, "ready", address=self._address, workers=self._service.board.workers)
        click.echo(greeting)

    def _worker(self, number: int, server: Server) -> Child:
        orders = WorkerOrders.of(number, self._service, server.stage)
        inherited = (orders.socket, orders.board.descriptor)
        return Child("a worker", _WORKER, (orders, self._logs), inherited, signal.SIGTERM)

    def _pages(self, console: Console) -> Child:
        """It has nothing to save, so it is simply killed."""
        board = self._service.board
        orders = (self._conninfo, console, board, self._logs)
        return Child("the console", _CONSOLE, orders, (console.socket, board.descriptor), signal.SIGKILL)

    async def _drain(self) -> None:
        """The workers' sessions need our stage until they end."""
        if self._server:
            log_event(log, logging.INFO, "draining", seconds=self._service.limits.drain_timeout)
            await asyncio.gather(self._server.drain(), *(worker.retire() for worker in self._workers))

    def _reload(self) -> None:
        if not self._service.listener.tls:
            log.warning("got SIGHUP, but has no certificate to reload")
        elif _reload_certificate(self._service.listener):
            log_event(log, logging.INFO, "certificate_reloaded")
            for child in self._children:
                child.send(signal.SIGHUP)


def run_worker() -> None:
    orders: WorkerOrders
    logs: LogOptions
    orders, logs = pickle.load(sys.stdin.buffer)
    logs.apply()
    service, ready = orders.service(), list[Server]()

    async def drain() -> None:
        for server in ready:
            server.stop_accepting()
            await server.drain()

    _run(work(orders, service, ready.append), drain, partial(_reload_certificate, service.listener))


def _reload_certificate(listener: Listener) -> bool:
    try:
        listener.reload_certificate()
    except SetupError as error:
        log.error("keeping the old certificate: %s", error)
        return False
    return True


def _run(
    job: Coroutine[None, None, None],
    drain: Callable[[], Awaitable[None]],
    reload: Callable[[], object] | None,
) -> None:
    """Until the job ends or is stopped. A second SIGTERM does not wait for the first."""

    async def run() -> None:
        loop, task, draining = asyncio.get_running_loop(), asyncio.create_task(job), None

        def stop(*_: object) -> None:
            if not task.cancelling():
                task.cancel()

        def drain_and_stop() -> None:
            nonlocal draining
            if draining:
                stop()
            else:
                draining = asyncio.ensure_future(drain())
                draining.add_done_callback(stop)

        loop.add_signal_handler(signal.SIGINT, stop)
        loop.add_signal_handler(signal.SIGTERM, drain_and_stop)
        loop.add_signal_handler(signal.SIGHUP, reload or stop)
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(run())  # On its way out it cancels any tasks beside the job.


def _report_failure(task: "asyncio.Task[None]") -> None:
    """The proxy goes on without it."""
    if not task.cancelled() and (fault := task.exception()):
        log.error("internal error in alerts, the console or the keeping of a worker", exc_info=fault)
