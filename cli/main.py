"""The `pgveil` command."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
import psycopg
import uvloop

from pgveil.cli import options
from pgveil.cli.demo import demo_database, welcome
from pgveil.cli.publish import publish
from pgveil.model.errors import SetupError
from pgveil.proxy import server
from pgveil.proxy.login import Tls
from pgveil.proxy.source import parse_dsn
from pgveil.sql.migrate import migrate

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.group()
@click.version_option(package_name="pgveil")
def pgveil() -> None:
    """Answer ordinary SQL about people, with differential privacy."""


pgveil.add_command(publish)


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
@click.option(
    "--tls-cert", envvar="PGVEIL_TLS_CERT", show_envvar=True, type=options.FILE, help="PEM certificate chain."
)
@click.option(
    "--tls-key", envvar="PGVEIL_TLS_KEY", show_envvar=True, type=options.FILE, help="Its private key."
)
def serve(database: str, listen: str, tls_cert: Path | None, tls_key: Path | None) -> None:
    """Run the proxy."""
    if bool(tls_cert) != bool(tls_key):
        raise SetupError("--tls-cert and --tls-key go together")
    listener = _listener(listen, Tls(tls_cert, tls_key) if tls_cert and tls_key else None)
    _run(database, listener, lambda: click.echo(f"pgveil is listening on {listener.address}"))


@pgveil.command()
@options.listen
def demo(listen: str) -> None:
    """Run the proxy in front of a sample clinic, which is thrown away on exit."""
    listener = _listener(listen, None)
    click.echo("Generating a clinic with 50,000 patients...", err=True)
    with demo_database() as clinic:
        _run(clinic.steward_url, listener, lambda: click.echo(welcome(clinic, listener.address)))


def _listener(address: str, tls: Tls | None) -> server.Listener:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise SetupError(f'--listen takes HOST:PORT, such as 127.0.0.1:6543, not "{address}"')
    return server.Listener(host.strip("[]"), int(port), tls)


def _run(dsn: str, listener: server.Listener, on_ready: Callable[[], None]) -> None:
    async def until_stopped() -> None:
        serving = asyncio.create_task(server.serve(dsn, listener, on_ready))
        for stop in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(
                stop, lambda: serving.cancelling() or serving.cancel()
            )
        with suppress(asyncio.CancelledError):
            await serving

    uvloop.run(until_stopped())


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
