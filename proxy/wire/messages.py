"""Messages of PostgreSQL's protocol, version 3.0. A message is kept whole: its kind, length and body."""

import codecs
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from pgveil.model.errors import ClientError, ProtocolViolation, Unsupported

VERSION = 3 << 16
CANCEL_REQUEST, SSL_REQUEST, GSS_REQUEST = 80877102, 80877103, 80877104

AUTH_SASL, AUTH_SASL_CONTINUE, AUTH_SASL_FINAL = 10, 11, 12

_CODECS = {
    "SQL_ASCII": "utf-8",
    "UNICODE": "utf-8",  # The one alias that PostgreSQL reports as the client wrote it.
    "SJIS": "cp932",  # PostgreSQL's has Microsoft's characters.
}
# Python's codec reads a backslash as a yen sign, so we would not see the statement that the stage sees.
_MISREAD = ("SHIFT_JIS_2004",)


class BodyReader:
    """The fields of one message's body, in order."""

    def __init__(self, message: bytes, start: int = 5) -> None:
        self._message, self._at = message, start

    def take(self, count: int) -> bytes:
        if not 0 <= count <= len(self._message) - self._at:
            raise ProtocolViolation("a message is shorter than its fields")
        self._at += count
        return self._message[self._at - count : self._at]

    def string(self) -> bytes:
        return self.take(self._message.find(0, self._at) - self._at + 1 or -1)[:-1]

    def uint(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def value(self) -> bytes | None:
        length = int.from_bytes(self.take(4), signed=True)
        return None if length == -1 else self.take(length)

    def rest(self) -> bytes:
        return self.take(len(self._message) - self._at)


def message(kind: bytes, *body: bytes) -> bytes:
    joined = b"".join(body)
    return kind + (len(joined) + 4).to_bytes(4) + joined


SYNC, FLUSH = message(b"S"), message(b"H")
READY_AND_IDLE = message(b"Z", b"I")
SUSPENDED, COPY_DONE = message(b"s"), message(b"c")
TEXT, BINARY = b"\0\1\0\0", b"\0\1\0\1"  # As the result formats of a Bind.
ROW_KINDS = (b"D", b"d")  # A DataRow, and a row of a COPY.
NAME_BYTES = 63  # PostgreSQL tells statements and portals apart by no more than this.
HEADER = struct.Struct("!BI")


class Run(NamedTuple):
    """Whole messages that each hold a row, one after another."""

    messages: bytes
    rows: int


def after(messages: bytes, start: int, count: int) -> int:
    """Where so many messages end."""
    for _ in range(count):
        start += 1 + HEADER.unpack_from(messages, start)[1]
    return start


def plain_formats(formats: bytes) -> bytes:
    """One spelling for the result formats of a Bind that mean the same."""
    codes = {formats[at : at + 2] for at in range(2, len(formats), 2)} or {bytes(2)}
    return b"\0\1" + codes.pop() if len(codes) == 1 else formats


def is_binary_copy(response: bytes) -> bool:
    return response[5] == 1


class Bind(NamedTuple):
    portal: bytes
    statement: bytes
    parameters: bytes = bytes(4)  # Their formats and values, as the client encoded them.
    result_formats: bytes = bytes(2)

    @staticmethod
    def decode(bind: bytes) -> "Bind":
        reader = BodyReader(bind)
        portal, statement, rest = reader.string(), reader.string(), reader.rest()
        reader = BodyReader(rest, 0)
        reader.take(2 * reader.uint(2))
        for _ in range(reader.uint(2)):
            reader.value()
        formats = reader.rest()
        return Bind(portal, statement, rest[: len(rest) - len(formats)], formats)

    def encode(self) -> bytes:
        return message(b"B", self.portal, b"\0", self.statement, b"\0", self.parameters, self.result_formats)


def parse(name: bytes, sql: bytes, types: Sequence[int] = ()) -> bytes:
    return message(b"P", name, b"\0", sql, b"\0", struct.pack(f"!H{len(types)}I", len(types), *types))


def query(sql: bytes) -> bytes:
    return message(b"Q", sql, b"\0")


def describe(what: bytes, name: bytes) -> bytes:
    return message(b"D", what, name, b"\0")


def close(what: bytes, name: bytes) -> bytes:
    return message(b"C", what, name, b"\0")


def execute(portal: bytes) -> bytes:
    return message(b"E", portal, b"\0", bytes(4))


def startup(parameters: Mapping[bytes, bytes]) -> bytes:
    return message(b"", VERSION.to_bytes(4), *(b"%b\0%b\0" % pair for pair in parameters.items()), b"\0")


def startup_parameters(reader: BodyReader) -> dict[bytes, bytes]:
    return {name: reader.string() for name in iter(reader.string, b"")}


def authentication(step: int, data: bytes = b"") -> bytes:
    return message(b"R", step.to_bytes(4), data)


def parameter_types(description: bytes) -> list[int]:
    reader = BodyReader(description)
    return [reader.uint(4) for _ in range(reader.uint(2))]


class FieldDescription(NamedTuple):
    name: bytes
    type: int
    typmod: int


def columns(description: bytes) -> list[FieldDescription]:
    reader = BodyReader(description)
    return [
        FieldDescription(reader.string(), *struct.unpack("!6xI2xi2x", reader.take(18)))
        for _ in range(reader.uint(2))
    ]


def values(data_row: bytes) -> list[bytes | None]:
    reader = BodyReader(data_row)
    return [reader.value() for _ in range(reader.uint(2))]


def _report(kind: bytes, fields: Mapping[bytes, bytes]) -> bytes:
    return message(kind, *(b"%b%b\0" % field for field in fields.items() if field[1]), b"\0")


def error(problem: ClientError, codec: str = "utf-8", severity: str = "ERROR") -> bytes:
    """The one place where our errors become a message."""
    fields = {b"S": severity, b"V": severity, b"C": problem.sqlstate, b"M": problem.message}
    fields |= {b"H": problem.hint, b"P": str(problem.position or "")}
    return _report(b"E", {name: text.encode(codec, "replace") for name, text in fields.items()})


def notice(text: str, codec: str) -> bytes:
    return _report(
        b"N", {b"S": b"NOTICE", b"V": b"NOTICE", b"C": b"00000", b"M": text.encode(codec, "replace")}
    )


def read_error(report: bytes, codec: str) -> ClientError:
    fields = {kind: text.decode(codec, "replace") for kind, text in _fields(report).items()}
    return ClientError(fields[b"M"], sqlstate=fields[b"C"])


def _fields(report: bytes) -> dict[bytes, bytes]:
    return {field[:1]: field[1:] for field in iter(BodyReader(report).string, b"")}


def move_position(report: bytes, offset: int | None) -> bytes:
    """An error whose position is moved on by `offset` characters, or removed if that is None."""
    fields = _fields(report)
    if b"P" in fields:
        fields[b"P"] = b"" if offset is None else b"%d" % (int(fields[b"P"]) + offset)
    return _report(report[:1], fields)


@cache
def python_codec(encoding: str) -> str:
    """Python's name for one of PostgreSQL's encodings."""
    name = _CODECS.get(encoding) or encoding.replace("WIN", "cp").replace("KOI8", "koi8_")
    if encoding not in _MISREAD:
        with suppress(LookupError):
            return codecs.lookup(name).name
    raise Unsupported(f"encoding {encoding} is not supported", hint="Connect with UTF8.")
