"""The log's lines, which all of pgveil's processes write alike. None holds a private value."""

import json
import logging
import re
import traceback
from dataclasses import dataclass
from datetime import UTC, datetime

LEVELS, FORMATS = ("debug", "info", "warning", "error"), ("text", "json")

_NEEDS_NO_QUOTES = re.compile(r"[\w.,:/@+-]+")


@dataclass(frozen=True, slots=True)
class LogOptions:
    level: str = "warning"
    format: str = "text"

    def apply(self) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(_JsonLines() if self.format == "json" else _TextLines())
        # Below a warning, libraries log what passes through them.
        level = logging.getLevelNamesMapping()[self.level.upper()]
        logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
        logging.getLogger("pgveil").setLevel(level)
        for name in ("asyncpg", "asyncpg.pool"):  # We report its faults.
            logging.getLogger(name).disabled = True


def log_event(log: logging.Logger, level: int, event: str, **fields: str | float | None) -> None:
    """A line with named fields. Those that are None are left out."""
    known = {name: value for name, value in fields.items() if value is not None}
    log.log(level, event, extra={"fields": known})


class _TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record), record.levelname, _message(record)]
        for name, value in getattr(record, "fields", {}).items():
            words.append(f"{name}={value if _NEEDS_NO_QUOTES.fullmatch(str(value)) else json.dumps(value)}")
        return " ".join(words)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": _message(record)}
        return json.dumps(line | getattr(record, "fields", {}))


def _message(record: logging.LogRecord) -> str:
    """Of an exception, only its type and place: its own text could hold a private value."""
    message = record.getMessage()
    if record.name == "asyncio":  # Its further lines print tasks, with their exceptions and arguments.
        message = message.partition("\n")[0].partition("(")[0]
    if record.exc_info and (fault := record.exc_info[1]):
        frames = "".join(traceback.format_tb(fault.__traceback__))
        message += f"\nTraceback of {type(fault).__name__}:\n{frames.rstrip()}"
    return message
