"""The `pgveil report` command."""

from datetime import datetime
from pathlib import Path

import click
import psycopg
from psycopg.conninfo import make_conninfo

from pgveil.cli import options
from pgveil.engine.address import parse_dsn
from pgveil.model.errors import SetupError
from pgveil.sql.release import schema_problem

_DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@options.database
@options.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html|FILE.pdf",
    help="Where to write it.",
)
@options.option("--from", "first", type=_DAY, metavar="DATE", help="The first day, in UTC, as 2030-01-01.")
@options.option("--to", "last", type=_DAY, metavar="DATE", help="The last day, which is included.")
def report(database: str, out: Path, first: datetime | None, last: datetime | None) -> None:
    """Write a report of what was released, for an auditor."""
    if out.suffix.lower() not in (".html", ".pdf"):
        raise SetupError("--out must end in .html or .pdf")
    if first and last and first > last:
        raise SetupError("--from is later than --to")
    # Imported here: the libraries that draw would slow the start of every command.
    from pgveil.console import html, pdf
    from pgveil.console.report import compose
    from pgveil.console.snapshot import Period, open_snapshot

    try:
        with open_snapshot(make_conninfo(**parse_dsn(database)), from_ledger=True) as snapshot:
            if problem := schema_problem(snapshot.connection):
                raise SetupError(problem)
            composed = compose(snapshot, Period.of_days(first and first.date(), last and last.date()))
    except psycopg.Error as error:
        raise SetupError(error.diag.message_primary or str(error)) from None
    is_pdf = out.suffix.lower() == ".pdf"
    content = pdf.render(composed) if is_pdf else html.render("report", report=composed).encode()
    try:
        out.write_bytes(content)
    except OSError as error:
        raise SetupError(f"cannot write {out}: {error.strerror}") from None
    click.echo(f"Wrote {out}.")
    if composed.problem:
        raise SetupError(f"the ledger failed its check: {composed.problem}")
