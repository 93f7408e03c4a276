"""Digests for the keys of caches. Some are stored, so none depends on a class's name or on `repr`."""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from hashlib import sha256

from pgveil.model.release import Row


def digest(*parts: object) -> str:
    """Of JSON's own types and those in `_encoded`. Any other is an error."""
    return sha256(_ENCODER.encode(parts).encode()).hexdigest()


def rows_digest(rows: Iterable[Row]) -> str:
    """The same for any order of the rows."""
    # As `digest` of the sorted list, but row by row: one long call would stop every other thread.
    running, separator = sha256(b"[["), ""
    for text in sorted(json.dumps(row, default=_encoded) for row in map(tuple, rows)):
        running.update(f"{separator}{json.dumps(text)}".encode())
        separator = ", "
    running.update(b"]]")
    return running.hexdigest()


def _encoded(value: object) -> object:
    match value:
        case bytes():
            return {"bytes": value.hex()}
        case Decimal() | Fraction():
            return {"number": str(value)}
        case date():
            return {"date": value.isoformat()}
        case Enum():
            return {"choice": value.name}
        case _ if is_dataclass(value):
            return {"fields": [getattr(value, each.name) for each in fields(value)]}
    raise TypeError(f"a {type(value).__name__} has no encoding")


_ENCODER = json.JSONEncoder(default=_encoded, sort_keys=True, check_circular=False)
