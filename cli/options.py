"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.decorators import FC

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def option(flag: str, *names: str, **details: Any) -> Callable[[FC], FC]:
    """Every option is also an environment variable."""
    variable = f"PGVEIL_{flag.removeprefix('--').replace('-', '_').upper()}"
    return click.option(flag, *names, envvar=variable, show_envvar=True, **details)


database = option("--database", required=True, metavar="DSN", help="The source.")
listen = option(
    "--listen",
    default="127.0.0.1:6543",
    show_default=True,
    metavar="HOST:PORT",
    help="Where analysts connect.",
)
console = option("--console", metavar="HOST:PORT", help="Where to serve the steward's web pages.")
console_token = option(
    "--console-token", metavar="TOKEN", help="The console's token, in place of a random one."
)
