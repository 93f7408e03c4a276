"""The options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.decorators import FC

from pgveil.model.logs import FORMATS, LEVELS
from pgveil.proxy.limits import Limits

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
log_format = option(
    "--log-format",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="text",
    show_default=True,
    help="Lines of key=value, or of JSON.",
)


def log_level(default: str) -> Callable[[FC], FC]:
    return option(
        "--log-level",
        type=click.Choice(LEVELS, case_sensitive=False),
        default=default,
        show_default=True,
        help="The least that is logged.",
    )


class _Duration(click.ParamType[float]):
    name = "time"

    def __init__(self, least: float) -> None:
        self._least = least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not (found := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) *(s|min|h|)", str(value).strip())):
            self.fail(f'"{value}" is not a time such as 90s, 30min or 8h', param, ctx)
        seconds = float(found[1]) * {"min": 60, "h": 3600}.get(found[2], 1)
        if seconds < self._least:
            self.fail(f"it must be at least {self._least:g}s", param, ctx)
        return seconds


_LIMITS: dict[str, tuple[click.ParamType[Any], str]] = {
    "max_connections": (click.IntRange(1, 10_000), "For all analysts."),
    "max_analyst_connections": (click.IntRange(1, 10_000), "For one analyst."),
    "max_readers": (click.IntRange(4, 1000), "Queries on the source at once, for each worker."),
    "connection_memory": (click.IntRange(128, 2**20), "Megabytes on the stage, for each."),
    "login_timeout": (_Duration(least=1), "In seconds, or with a unit: 90s, 30min, 8h."),
    "statement_timeout": (_Duration(least=1), "An analyst can only shorten it."),
    "idle_timeout": (_Duration(least=0), "Ends a connection that sends nothing. 0 is never."),
    "drain_timeout": (_Duration(least=0), "How long SIGTERM waits for running statements."),
}


def limits(command: FC) -> FC:
    """An option for each field of `Limits`."""
    for name, (kind, meaning) in reversed(_LIMITS.items()):
        flag, default = f"--{name.replace('_', '-')}", getattr(Limits(), name)
        command = option(flag, type=kind, default=default, show_default=True, help=meaning)(command)
    return command
