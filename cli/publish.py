"""The `pgveil publish` command."""

from pathlib import Path

import click

from pgveil.cli import options
from pgveil.model.errors import SetupError


@click.command(hidden=True)
@options.database
@click.argument("specification", metavar="SPEC.toml", type=options.FILE)
def publish(database: str, specification: Path) -> None:
    """Write a k-anonymous copy of a protected table."""
    raise SetupError("publishing is not available yet")
