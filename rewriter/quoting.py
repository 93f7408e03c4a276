"""The only ways in which names and values enter generated SQL."""

from collections.abc import Iterable

from pgveil.model.release import Value

# Bytes outside ASCII travel as escapes, so they mean the same under every client_encoding.
_ESCAPES = {ord("\\"): "\\\\", ord("'"): "''"} | {0xDC00 + byte: f"\\{byte:o}" for byte in range(128, 256)}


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
    """Escaped value by value, since one long call would stop every other thread."""
    elements = (
        b"NULL" if value is None else b'"' + value.replace(b"\\", b"\\\\").replace(b'"', b'\\"') + b'"'
        for value in values
    )
    return f"E'{{{','.join(map(_escaped, elements))}}}'"
