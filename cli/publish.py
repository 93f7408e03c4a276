"""The `pgveil publish` command."""

from collections.abc import Iterator
from pathlib import Path

import click
import psycopg

from pgveil.cli import options
from pgveil.engine.address import parse_dsn
from pgveil.model.errors import SetupError
from pgveil.publisher import publish as publisher
from pgveil.publisher.specification import read_specification
from pgveil.publisher.verification import Attained


@click.command()
@options.database
@options.option("--replace", is_flag=True, help="Drop an earlier copy of that name.")
@options.option("--dry-run", is_flag=True, help="Give the summary and write nothing.")
@click.argument("path", metavar="SPEC.toml", type=options.FILE)
def publish(database: str, replace: bool, dry_run: bool, path: Path) -> None:
    """Write a k-anonymous copy of a private table.

    The copy is not differentially private. Analysts see it only after pgveil.expose.
    """
    specification = read_specification(path)
    settings = parse_dsn(database)
    settings["client_encoding"] = "utf8"
    try:
        with psycopg.connect(**settings, autocommit=True) as connection:
            publication = publisher.publish(
                connection, specification, replace=replace, dry_run=dry_run, progress=_Progress()
            )
    except psycopg.Error as error:
        parts = (error.diag.message_primary or str(error), error.diag.message_detail)
        raise SetupError(": ".join(filter(None, parts))) from None
    click.echo("\n".join(_summary(publication)))
    for warning in publication.warnings:
        click.echo(f"Warning: {warning}", err=True)


class _Progress:
    """A line for each step, and for each tenth of a long one."""

    def __init__(self) -> None:
        self._step, self._tenths = "", 0

    def __call__(self, step: str, share: float) -> None:
        tenths = int(share * 10)
        if (step, tenths) != (self._step, self._tenths):
            self._step, self._tenths = step, tenths
            click.echo(f"{step}... {tenths}0%" if tenths else f"{step}...", err=True)


def _summary(publication: publisher.Publication) -> Iterator[str]:
    specification, summary = publication.specification, publication.summary
    asked = {"k": specification.k, "l": specification.l, "t": specification.t}
    targets = ", ".join(f"{name} = {value}" for name, value in asked.items() if value is not None)
    verb = "Published" if publication.measured else "Dry run, nothing written:"
    copy = ".".join(publication.copy)
    yield f"{verb} {specification.table} as {copy} ({specification.method}, {targets})\n"
    losses = dict(zip(specification.quasi_identifiers, summary.losses, strict=True))
    share = summary.suppressed / (summary.rows + summary.suppressed)
    lines = [
        ("Rows", f"{summary.rows:,}"),
        ("Suppressed rows", f"{summary.suppressed:,} ({share:.2%})"),
        *([("Filtered or ownerless rows", f"{publication.left_out:,}")] if publication.left_out else []),
        ("Classes", f"{summary.classes:,}"),
        ("Information loss (NCP)", f"{summary.ncp:.4f}"),
        *((f"  {name}", f"{loss:.4f}") for name, loss in losses.items()),
        ("Discernibility", f"{summary.discernibility:,}"),
        ("Re-identification risk", "before    after"),
        ("  highest", f"{summary.before.highest:<10.2%}{summary.after.highest:.2%}"),
        ("  average", f"{summary.before.average:<10.2%}{summary.after.average:.2%}"),
        ("  rows of one person alone", f"{summary.before.alone:<10.2%}{summary.after.alone:.2%}"),
        *([("Verified on the copy", _measures(publication.measured))] if publication.measured else []),
    ]
    width = max(len(name) for name, _ in lines)
    yield from (f"{name:{width}}  {value}" for name, value in lines)
    yield "\nThe copy is k-anonymous. It is not differentially private, and no budget accounts for it."
    if publication.measured:
        yield "Analysts cannot see it unless you declare it with pgveil.expose."


def _measures(measured: Attained) -> str:
    found = [f"k = {measured.k}"]
    if measured.l is not None:
        found.append(f"l = {measured.l}")
    if measured.t_source is not None:
        found.append(f"t = {measured.t_source:.4f} from the source and {measured.t_copy:.4f} from the copy")
    return ", ".join(found)
