"""The options that several commands share."""

from pathlib import Path

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

database = click.option(
    "--database", envvar="PGVEIL_DATABASE", show_envvar=True, required=True, metavar="DSN", help="The source."
)
listen = click.option(
    "--listen",
    envvar="PGVEIL_LISTEN",
    show_envvar=True,
    default="127.0.0.1:6543",
    show_default=True,
    metavar="HOST:PORT",
    help="Where analysts connect.",
)
