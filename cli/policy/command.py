"""The `pgveil policy` commands."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import click
import psycopg

from pgveil.cli import options
from pgveil.cli.policy.difference import Change, difference
from pgveil.cli.policy.document import Document, label, read_document, write_document
from pgveil.cli.policy.enact import enact
from pgveil.cli.policy.state import Connection, State
from pgveil.engine.address import parse_dsn
from pgveil.model.errors import SetupError
from pgveil.sql import release

_PROBLEMS, _DIFFERS = 1, 3  # Exit codes. 2 is a wrong command line.
# So that a file means the same to everyone. With YMD, a date such as 01/02/2028 is an error.
_BEGIN = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO, YMD'; SET LOCAL IntervalStyle = postgres;
SELECT pgveil._hold_policy(), pgveil._check_keys();
SELECT pgveil._check_public_table(target) FROM pgveil._due_public_tables() AS target
"""


@click.group()
def policy() -> None:
    """Keep tables, settings and analysts in a file."""


@policy.command()
@options.database
@click.argument(
    "path", metavar="[FILE.toml]", required=False, type=click.Path(dir_okay=False, path_type=Path)
)
def export(database: str, path: Path | None) -> None:
    """Write the policy, without passwords, to the file or to standard output."""
    with _connect(database) as connection, _holding_policy(connection, keep=False):
        content = write_document(State.read(connection).document()).encode()
    if not path:
        click.echo(content, nl=False)
        return
    try:
        path.write_bytes(content)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


@policy.command()
@options.database
@options.option("--manifest", type=options.FILE, help="dbt's target/manifest.json, to follow its lineage.")
@click.argument("path", metavar="[FILE.toml]", required=False, type=options.FILE)
def check(database: str, manifest: Path | None, path: Path | None) -> None:
    """Show what the file would change, and what is wrong with it or, without one, with the database's policy.

    Changes nothing. Exits with 1 if something is wrong, or else with 3 if the file differs.
    """
    from pgveil.cli.policy import dbt  # Here, since the proxy's processes need no sqlglot.

    document = read_document(path) if path else Document({}, None, None)
    project = dbt.read_manifest(manifest) if manifest else None
    with _connect(database) as connection:
        with _holding_policy(connection, keep=False):
            outcome = _try(connection, document)
        tables = sorted(outcome.after.tables.items())
        problems = [f"{label(name)} is closed: {each.problem}" for name, each in tables if each.problem]
        if project is not None:
            declared = {name: each.policy for name, each in tables if each.is_declared}
            problems += dbt.findings(connection, project, declared)
    if path:
        outcome.show()
    for problem in problems:
        click.echo(f"Problem: {problem}")
    if problems:
        sys.exit(_PROBLEMS)
    click.echo("No problems found.")
    sys.exit(_DIFFERS if outcome.changes else 0)


@policy.command()
@options.database
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.argument("path", metavar="FILE.toml", type=options.FILE)
def apply(database: str, yes: bool, path: Path) -> None:
    """Show what the file would change, ask, and make the changes in one transaction."""
    document = read_document(path)
    with _connect(database) as connection:
        # No lock is held while the steward reads.
        with _holding_policy(connection, keep=False):
            shown = _try(connection, document)
        shown.show()
        shown.check_closes_nothing()
        if not shown.changes:
            return
        if not yes and not _is_confirmed():
            raise SetupError("nothing was changed. To apply the file without being asked, give --yes")
        with _holding_policy(connection, keep=True):
            outcome = _try(connection, document)
            outcome.check_closes_nothing()
            if outcome.changes != shown.changes:
                raise SetupError("the database has changed meanwhile, so nothing was applied. Run this again")
            connection.execute("SELECT pgveil._note_closures()")
    click.echo("Applied.")
    if new := sorted(outcome.after.analysts.keys() - outcome.before.analysts.keys()):
        click.echo(f"To let them log in, call pgveil.set_password for {', '.join(new)}.")


def _is_confirmed() -> bool:
    try:
        return click.confirm("Apply?")
    except click.Abort:
        click.echo()
        return False


@contextmanager
def _connect(database: str) -> Iterator[Connection]:
    settings = parse_dsn(database)
    settings["client_encoding"] = "utf8"
    try:
        with psycopg.connect(**settings, autocommit=True, prepare_threshold=None) as connection:
            if problem := release.schema_problem(connection):
                raise SetupError(problem)
            yield connection
    except psycopg.errors.InsufficientPrivilege as error:
        reason = error.diag.message_primary
        raise SetupError(f"{reason}: connect as the database's owner or a member of pgveil_admin") from None
    except psycopg.Error as error:
        raise SetupError(error.diag.message_primary or str(error)) from None


@contextmanager
def _holding_policy(connection: Connection, *, keep: bool) -> Iterator[None]:
    """A transaction in which rebuilt tables have been followed, and no other steward changes anything."""
    with connection.transaction(force_rollback=not keep):
        connection.execute(_BEGIN)
        yield


@dataclass(frozen=True, slots=True)
class _Outcome:
    before: State
    after: State
    changes: Sequence[Change]
    warnings: Sequence[str]

    def show(self) -> None:
        for whose, changes in groupby(self.changes, key=lambda change: change.whose):
            click.echo(whose)
            for change in changes:
                click.echo(f"  {'OPENS' if change.opens else '':5}  {change.what}")
        opening = sum(change.opens for change in self.changes)
        count = f"{len(self.changes)} change{'' if len(self.changes) == 1 else 's'}"
        click.echo(f"{count}, {opening} marked OPENS." if self.changes else "The database has this policy.")
        for warning in self.warnings:
            click.echo(f"Warning: {warning}", err=True)

    def check_closes_nothing(self) -> None:
        """A table that was closed already does not stand in the way."""
        was_closed = {name for name, table in self.before.tables.items() if table.problem}
        for name, table in sorted(self.after.tables.items()):
            if table.problem and name not in was_closed:
                raise SetupError(f"nothing was changed, since {label(name)} would be closed: {table.problem}")


def _try(connection: Connection, document: Document) -> _Outcome:
    warnings: dict[str, str] = {}  # Of those on the cap, only the last still holds.

    def on_notice(notice: psycopg.errors.Diagnostic) -> None:
        text = ". ".join(filter(None, (notice.message_primary, notice.message_hint)))
        if notice.severity_nonlocalized == "WARNING" and not text.startswith("declared, but closed"):
            warnings["cap" if "total_epsilon" in text else text] = text

    before = State.read(connection)
    connection.add_notice_handler(on_notice)
    try:
        enact(connection, document, before)
    finally:
        connection.remove_notice_handler(on_notice)
    after = State.read(connection)
    return _Outcome(before, after, difference(before, after), list(warnings.values()))
