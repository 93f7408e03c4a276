"""The `pgveil` command."""

import asyncio
import logging
import re
import secrets
import signal
import socket
import sys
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
from pgveil.console.process import Console
from pgveil.console.watch import Watch
from pgveil.model.errors import SetupError
from pgveil.proxy import server
from pgveil.proxy.login import Tls
from pgveil.proxy.source import parse_dsn
from pgveil.sql.migrate import migrate

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DEMO_CONSOLE = "127.0.0.1:6544"


@click.group()
@click.version_option(package_name="pgveil")
def pgveil() -> None:
    """Answer ordinary SQL about people, with differential privacy."""


pgveil.add_command(publish)
pgveil.add_command(report)


@pgveil.command()
@options.database
def init(database: str) -> None:
    """Install or upgrade schema pgveil. Safe to repeat."""
    try:
        with psycopg.connect(**parse_dsn(database), autocommit=True) as connection:
            applied = migrate(connection)
    except psycopg.Error as error:
        raise SetupError(str(error)) from None
    click.echo(
        f"Schema pgveil is ready: applied {len(applied)} migrations."
        if applied
        else "Schema pgveil is up to date."
    )


@pgveil.command()
@options.database
@options.listen
@options.option("--tls-cert", type=options.FILE, help="PEM certificate chain.")
@options.option("--tls-key", type=options.FILE, help="Its private key.")
@options.console
@options.console_token
def serve(
    database: str,
    listen: str,
    tls_cert: Path | None,
    tls_key: Path | None,
    console: str | None,
    console_token: str | None,
) -> None:
    """Run the proxy."""
    if bool(tls_cert) != bool(tls_key):
        raise SetupError("--tls-cert and --tls-key go together")
    tls = Tls(tls_cert, tls_key) if tls_cert and tls_key else None
    listener = _listener("--listen", listen, tls)
    greeting, pages = f"pgveil is listening on {listener.address}", None
    if console:
        pages, invitation = _console(_listener("--console", console, tls), console_token, tls_cert, tls_key)
        greeting += f"\n{invitation}"
    _run(database, listener, pages, greeting)


@pgveil.command()
@options.listen
@options.console
@options.console_token
def demo(listen: str, console: str | None, console_token: str | None) -> None:
    """Run the proxy and its console in front of a sample clinic, which is thrown away on exit."""
    listener = _listener("--listen", listen, None)
    try:
        for_pages = _listener("--console", console or _DEMO_CONSOLE, None)
    except SetupError:
        if console:
            raise
        for_pages = _listener("--console", "127.0.0.1:0", None)
    pages, invitation = _console(for_pages, console_token)
    click.echo("Generating a clinic with 50,000 patients...", err=True)
    with demo_database() as clinic:
        _run(clinic.steward_url, listener, pages, f"\n{invitation}\n{welcome(clinic, listener.address)}")


def _listener(flag: str, address: str, tls: Tls | None) -> server.Listener:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise SetupError(f'{flag} takes HOST:PORT, such as 127.0.0.1:6543, not "{address}"')
    try:
        return server.Listener(host.strip("[]"), int(port), tls)
    except SetupError as error:
        raise SetupError(str(error).replace("--listen", flag)) from None


def _console(
    listener: server.Listener, token: str | None, certificate: Path | None = None, key: Path | None = None
) -> tuple[Console, str]:
    """And the line that says where it is. A token that was given to us is not printed."""
    if token and not re.fullmatch(r"[!-~]{16,1000}", token):
        raise SetupError("--console-token takes 16 to 1000 ASCII characters, without spaces")
    url = f"{'https' if listener.tls else 'http'}://{listener.address}/"
    if not token:
        token = secrets.token_hex(24)
        url += f"?token={token}"
    files = (str(certificate), str(key)) if listener.tls else (None, None)
    return Console(listener.socket.detach(), token, *files), f"The steward's console is at {url}"


def _run(dsn: str, listener: server.Listener, console: Console | None, greeting: str) -> None:
    conninfo = make_conninfo(**{"application_name": "pgveil console", **parse_dsn(dsn)})
    beside: list[asyncio.Task[None]] = []

    def on_ready() -> None:
        watch = Watch(conninfo, f"the proxy at {listener.address} on {socket.gethostname()}")
        beside.append(asyncio.create_task(watch.run()))
        if console:
            beside.append(asyncio.create_task(console.run(conninfo)))
        for task in beside:
            task.add_done_callback(_report_failure)
        click.echo(greeting)

    async def until_stopped() -> None:
        serving = asyncio.create_task(server.serve(dsn, listener, on_ready))
        for stop in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(
                stop, lambda: serving.cancelling() or serving.cancel()
            )
        with suppress(asyncio.CancelledError):
            await serving

    uvloop.run(until_stopped())  # On its way out it cancels the tasks beside the proxy.


def _report_failure(task: "asyncio.Task[None]") -> None:
    """The proxy goes on without it."""
    if not task.cancelled():
        logging.error("internal error in alerts or the console", exc_info=task.exception())


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("asyncpg").disabled = logging.getLogger("asyncpg.pool").disabled = (
        True  # We report its faults.
    )
    for stop in _STOP_SIGNALS:  # Until the event loop takes over, unwind so that servers are stopped.
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        pgveil()
    except SetupError as error:
        sys.exit(f"pgveil: {' '.join(str(error).split())}")
