"""The only ways in which names and values enter generated SQL."""

from collections.abc import Iterable
from itertools import islice

from pgveil.model.release import Value

# Bytes outside ASCII travel as escapes, so they mean the same under every client_encoding.
_ESCAPES = {ord("\\"): "\\\\", ord("'"): "''"} | {0xDC00 + byte: f"\\{byte:o}" for byte in range(128, 256)}
_BATCH_VALUES, _BATCH_BYTES = 500, 100_000


def identifier(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def literal(value: str | Value) -> str:
    """A string constant. It reads the same whatever standard_conforming_strings is."""
    if value is None:
        return "NULL"
    return f"E'{_escaped(value)}'"


def _escaped(value: str | bytes) -> str:
    text = value.decode("ascii", "surrogateescape") if isinstance(value, bytes) else value
    if text.isascii():
        return text.replace("\\", "\\\\").replace("'", "''")  # The same, and many times quicker.
    return text.translate(_ESCAPES)


def array_literal(values: Iterable[Value]) -> str:
    """Escaped in small batches, since one long call would stop every other thread."""
    remaining, parts = iter(values), []
    while batch := list(islice(remaining, _BATCH_VALUES)):
        present = [value for value in batch if value is not None]
        if sum(map(len, present)) > _BATCH_BYTES:
            parts += [_escaped(_element(value)) for value in batch]
        elif len(present) < len(batch) or b"\\" in (text := b"".join(present)) or b'"' in text:
            parts.append(_escaped(b",".join(map(_element, batch))))
        else:  # The same, and many times quicker.
            parts.append(_escaped(b'"%b"' % b'","'.join(present)))
    return f"E'{{{','.join(parts)}}}'"


def _element(value: Value) -> bytes:
    return b"NULL" if value is None else b'"' + value.replace(b"\\", b"\\\\").replace(b'"', b'\\"') + b'"'
