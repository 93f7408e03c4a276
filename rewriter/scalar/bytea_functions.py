"""The allow-list's functions of bytea."""

from collections.abc import Iterator

from pgveil.rewriter.function import Form, Function
from pgveil.rewriter.scalar.guards import MAX_TEXT_BYTES, searchable, short
from pgveil.rewriter.scalar.signatures import define
from pgveil.rewriter.types import STRINGS

_LONGEST_PRINTED = 4 * MAX_TEXT_BYTES + 2  # A byte can become `\377`.


def bytea_functions() -> Iterator[Function]:
    for name in ("length", "octet_length"):
        yield define(name, "bytea", "int4")
    yield define("||", "bytea bytea", "bytea", only_if=short("{0}", "{1}"), longest=2 * MAX_TEXT_BYTES)
    for name in ("substr", "substring"):
        yield define(name, "bytea int4", "bytea")
        yield define(name, "bytea int4 int4", "bytea", only_if="{2} >= 0")
    yield define("position", "bytea bytea", "int4", only_if=searchable("{0}", "{1}"))
    yield define("get_byte", "bytea int4", "int4", only_if="{1} >= 0 AND {1} < octet_length({0})")
    yield define("md5", "bytea", "text", only_if=short("{0}"), longest=32)
    yield define("sha256", "bytea", "bytea", only_if=short("{0}"), longest=32)
    yield define("encode", "bytea text", "text", only_if=short("{0}"), fixed=(1,), longest=_LONGEST_PRINTED)


def bytea_casts() -> Iterator[Function]:
    for target in STRINGS:
        sql = f"{{0}}::{target}"
        yield define(Form.CAST, "bytea", target, only_if=short("{0}"), sql=sql, longest=_LONGEST_PRINTED)
