"""The `pgveil` command."""

import re
import secrets
import signal
import sys
from pathlib import Path
from typing import Any

import click
import psycopg

from pgveil.cli import options
from pgveil.cli.demo import demo_database, welcome
from pgveil.cli.policy.command import policy
from pgveil.cli.processes import FirstProcess, run_worker
from pgveil.cli.publish import publish
from pgveil.cli.report import report
from pgveil.console.orders import Console
from pgveil.engine.address import address, parse_dsn
from pgveil.model.errors import SetupError
from pgveil.model.logs import LogOptions
from pgveil.model.status import StatusBoard
from pgveil.proxy.frontend.listener import Listener
from pgveil.proxy.frontend.login import Tls
from pgveil.proxy.limits import MAX_WORKERS, Limits
from pgveil.proxy.server import Service
from pgveil.sql.migrate import migrate

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DEMO_CONSOLE = "127.0.0.1:6544"


@click.group()
@click.version_option(package_name="pgveil")
def pgveil() -> None:
    """Answer ordinary SQL about people, with differential privacy."""


pgveil.add_command(policy)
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
        with psycopg.connect(**parse_dsn(database), autocommit=True, prepare_threshold=None) as connection:
            connection.add_notice_handler(_show_warning)
            applied = migrate(connection)
    except psycopg.Error as error:
        raise SetupError(str(error)) from None
    click.echo(
        f"Schema pgveil is ready: applied {', '.join(applied)}."
        if applied
        else "Schema pgveil is up to date."
    )
    try:
        address(database, "--database")
    except SetupError as unsupported:  # Not an error here, since `serve` may be given another DSN.
        click.echo(f"Warning: {unsupported}", err=True)


@pgveil.command()
@options.database
@options.listen
@options.option("--tls-cert", type=options.FILE, help="PEM certificate chain.")
@options.option("--tls-key", type=options.FILE, help="Its private key.")
@options.option(
    "--replica", "replicas", multiple=True, metavar="DSN", help="A standby to read from. May be repeated."
)
@options.option(
    "--shard", "shards", multiple=True, metavar="DSN", help="A foreign server's database. May be repeated."
)
@options.option(
    "--workers", type=click.IntRange(1, MAX_WORKERS), default=1, show_default=True, help="Processes."
)
@options.console
@options.console_token
@options.log_level("info")
@options.log_format
@options.limits
def serve(
    database: str,
    listen: str,
    replicas: tuple[str, ...],
    shards: tuple[str, ...],
    workers: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    console: str | None,
    console_token: str | None,
    log_level: str,
    log_format: str,
    **limits: Any,
) -> None:
    """Run the proxy. SIGTERM lets running statements finish, and SIGHUP reloads the certificate."""
    (logs := LogOptions(log_level, log_format)).apply()
    if bool(tls_cert) != bool(tls_key):
        raise SetupError("--tls-cert and --tls-key go together")
    tls = Tls(tls_cert, tls_key) if tls_cert and tls_key else None
    listener = Listener.bind("--listen", listen, tls)
    greeting, pages = f"pgveil is listening on {listener.address}", None
    if console:
        pages, invitation = _console(Listener.bind("--console", console, tls), console_token)
        greeting += f"\n{invitation}"
    service = Service(database, replicas, shards, listener, Limits(**limits), StatusBoard.create(workers))
    FirstProcess(service, pages, logs).run(greeting)


@pgveil.command()
@options.listen
@options.console
@options.console_token
@options.log_level("warning")
def demo(listen: str, console: str | None, console_token: str | None, log_level: str) -> None:
    """Run the proxy and its console in front of a sample clinic, which is thrown away on exit."""
    (logs := LogOptions(log_level)).apply()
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
        service = Service(clinic.steward_url, (), (), listener, Limits(), StatusBoard.create(workers=1))
        FirstProcess(service, pages, logs).run(greeting, stops_at_hangup=True)


@pgveil.command(hidden=True)
def worker() -> None:
    """One of the further processes that `serve --workers` starts."""
    run_worker()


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


def main() -> None:
    LogOptions().apply()
    for stop in _STOP_SIGNALS:  # Until the event loop takes over, unwind so that servers are stopped.
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        pgveil()
    except SetupError as error:
        sys.exit(f"pgveil: {' '.join(str(error).split())}")
