"""The `pgveil` command."""

import asyncio
import logging
import re
import secrets
import signal
import socket
import sys
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

import click
import psycopg
import uvloop
from psycopg.conninfo import make_conninfo

from pgveil.cli import options
from pgveil.cli.demo import demo_database, welcome
from pgveil.cli.publish import publish
from pgveil.cli.report import report
from pgveil.cli.supervisor import Child, keep_running
from pgveil.console.alerting import AlertMonitor
from pgveil.console.orders import Console
from pgveil.engine.address import parse_dsn
from pgveil.model.errors import SetupError
from pgveil.proxy import server
from pgveil.proxy.frontend.listener import Listener
from pgveil.proxy.frontend.login import Tls
from pgveil.proxy.server import Service
from pgveil.proxy.stage.client import StageClient
from pgveil.proxy.workers import work, worker_orders
from pgveil.sql.migrate import migrate

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WORKER = (sys.executable, "-P", "-c", "from pgveil.cli.main import main; main()", "worker")
_CONSOLE = (sys.executable, "-P", "-m", "pgveil.console.server")
_DEMO_CONSOLE = "127.0.0.1:6544"


@click.group()
@click.version_option(package_name="pgveil")
def pgveil() -> None:
    """Answer ordinary SQL about people, with differential privacy."""


pgveil.add_command(publish)
pgveil.add_command(report)


def _show_warning(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized == "WARNING":
        parts = (notice.message_primary, notice.message_hint)
        click.echo("Warning: " + ". ".join(filter(None, parts)), err=True)


@pgveil.command()
@options.database
def init(database: str) -> None:
    """Install or upgrade schema pgveil. Safe to repeat."""
    try:
        with psycopg.connect(**parse_dsn(database), autocommit=True) as connection:
            connection.add_notice_handler(_show_warning)
            applied = migrate(connection)
    except psycopg.Error as error:
        raise SetupError(str(error)) from None
    click.echo(
        f"Schema pgveil is ready: applied {', '.join(applied)}."
        if applied
        else "Schema pgveil is up to date."
    )


@pgveil.command()
@options.database
@options.listen
@options.option("--tls-cert", type=options.FILE, help="PEM certificate chain.")
@options.option("--tls-key", type=options.FILE, help="Its private key.")
@options.option(
    "--replica", "replicas", multiple=True, metavar="DSN", help="A standby to read from. May be repeated."
)
@options.option("--workers", type=click.IntRange(1, 64), default=1, show_default=True, help="Processes.")
@options.console
@options.console_token
def serve(
    database: str,
    listen: str,
    replicas: tuple[str, ...],
    workers: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    console: str | None,
    console_token: str | None,
) -> None:
    """Run the proxy."""
    if bool(tls_cert) != bool(tls_key):
        raise SetupError("--tls-cert and --tls-key go together")
    tls = Tls(tls_cert, tls_key) if tls_cert and tls_key else None
    listener = Listener.bind("--listen", listen, tls)
    greeting, pages = f"pgveil is listening on {listener.address}", None
    if console:
        pages, invitation = _console(Listener.bind("--console", console, tls), console_token)
        greeting += f"\n{invitation}"
    _run(Service(database, replicas, listener), pages, greeting, workers)


@pgveil.command()
@options.listen
@options.console
@options.console_token
def demo(listen: str, console: str | None, console_token: str | None) -> None:
    """Run the proxy and its console in front of a sample clinic, which is thrown away on exit."""
    listener = Listener.bind("--listen", listen, None)
    try:
        for_pages = Listener.bind("--console", console or _DEMO_CONSOLE, None)
    except SetupError:
        if console:
            raise
        for_pages = Listener.bind("--console", "127.0.0.1:0", None)
    pages, invitation = _console(for_pages, console_token)
    click.echo("Generating a clinic with 50,000 patients...", err=True)
    with demo_database() as clinic:
        greeting = f"\n{invitation}\n{welcome(clinic, listener.address)}"
        _run(Service(clinic.steward_url, (), listener), pages, greeting)


@pgveil.command(hidden=True)
def worker() -> None:
    """One of the further processes that `serve --workers` starts."""
    _until_stopped(work())


def _console(listener: Listener, token: str | None) -> tuple[Console, str]:
    """And the line that says where it is. A token that was given to us is not printed."""
    if token and not re.fullmatch(r"[!-~]{16,1000}", token):
        raise SetupError("--console-token takes 16 to 1000 ASCII characters, without spaces")
    url = f"{'https' if listener.tls else 'http'}://{listener.address}/"
    if not token:
        token = secrets.token_hex(24)
        url += f"?token={token}"
    files = (str(listener.tls.files[0]), str(listener.tls.files[1])) if listener.tls else (None, None)
    return Console(listener.socket.detach(), token, *files), f"The steward's console is at {url}"


def _run(service: Service, console: Console | None, greeting: str, workers: int = 1) -> None:
    conninfo = make_conninfo(**{"application_name": "pgveil console", **parse_dsn(service.dsn)})
    beside: list[asyncio.Task[None]] = []

    def on_ready(stage: StageClient) -> None:
        jobs = [
            AlertMonitor(conninfo, f"the proxy at {service.listener.address} on {socket.gethostname()}").run()
        ]
        if console:  # It has nothing to save, so it is simply killed.
            pages = Child("the console", _CONSOLE, (conninfo, console), console.socket, signal.SIGKILL)
            jobs.append(keep_running(lambda: pages))
        jobs += [keep_running(lambda: _worker(service, stage)) for _ in range(workers - 1)]
        beside.extend(map(asyncio.create_task, jobs))
        for task in beside:
            task.add_done_callback(_report_failure)
        click.echo(greeting)

    _until_stopped(server.serve(service, on_ready))


def _worker(service: Service, stage: StageClient) -> Child:
    orders = worker_orders(service, stage)
    return Child("a worker", _WORKER, orders, orders.socket, signal.SIGTERM)


def _until_stopped(job: Coroutine[None, None, None]) -> None:
    async def run() -> None:
        task = asyncio.create_task(job)
        for stop in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(stop, lambda: task.cancelling() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(run())  # On its way out it cancels any tasks beside the job.


def _report_failure(task: "asyncio.Task[None]") -> None:
    """The proxy goes on without it."""
    if not task.cancelled():
        logging.error(
            "internal error in alerts, the console or the keeping of a worker", exc_info=task.exception()
        )


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in ("asyncpg", "asyncpg.pool"):  # We report its faults.
        logging.getLogger(name).disabled = True
    for stop in _STOP_SIGNALS:  # Until the event loop takes over, unwind so that servers are stopped.
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        pgveil()
    except SetupError as error:
        sys.exit(f"pgveil: {' '.join(str(error).split())}")
