"""The `pgveil publish` command."""

import threading
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Self

import click
import psycopg

from pgveil.cli import options
from pgveil.engine.address import parse_dsn
from pgveil.model.errors import SetupError
from pgveil.publisher import publish as publisher
from pgveil.publisher.specification import read_specification
from pgveil.publisher.verification import Attained

_QUIET_SECONDS = 5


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
        with (
            psycopg.connect(**settings, autocommit=True, prepare_threshold=None) as connection,
            _Progress() as progress,
        ):
            publication = publisher.publish(
                connection, specification, replace=replace, dry_run=dry_run, progress=progress
            )
    except psycopg.Error as error:
        parts = (error.diag.message_primary or str(error), error.diag.message_detail)
        raise SetupError(": ".join(filter(None, parts))) from None
    click.echo("\n".join(_summary(publication)))
    for warning in publication.warnings:
        click.echo(f"Warning: {warning}", err=True)


class _Progress:
    """A line for each step and each tenth of one, and one whenever there has been none for a while."""

    def __init__(self) -> None:
        self._line, self._began, self._shown_at = "Checking...", monotonic(), monotonic()
        self._ended = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._ticker.join()

    def __call__(self, step: str, share: float) -> None:
        tenths = int(share * 10)
        if (line := f"{step}... {tenths}0%" if tenths else f"{step}...") != self._line:
            self._line = line
            self._show(line)

    def _tick(self) -> None:
        """Most steps are one long statement, which cannot say how far it is."""
        while not self._ended.wait(_QUIET_SECONDS / 10):
            if monotonic() - self._shown_at >= _QUIET_SECONDS:
                self._show(f"{self._line} ({monotonic() - self._began:.0f} s since the start)")

    def _show(self, line: str) -> None:
        self._shown_at = monotonic()
        click.echo(line, err=True)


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
        ("Columns left out", ", ".join(publication.dropped) or "none"),
        ("Classes", f"{summary.classes:,}"),
        ("Information loss (NCP)", f"{summary.ncp:.4f}"),
        *((f"  {name}", f"{loss:.4f}") for name, loss in losses.items()),
        ("Lost most", _lost_most(losses)),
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


def _lost_most(losses: dict[str, float]) -> str:
    if not (most := round(max(losses.values()), 4)):
        return "none lost anything"
    names = ", ".join(name for name, loss in losses.items() if round(loss, 4) == most)
    return f"{names}: on average, a label covers {most:.1%} of the column"


def _measures(measured: Attained) -> str:
    found = [f"k = {measured.k}"]
    if measured.l is not None:
        found.append(f"l = {measured.l}")
    if measured.t_source is not None:
        found.append(f"t = {measured.t_source:.4f} from the source and {measured.t_copy:.4f} from the copy")
    return ", ".join(found)
