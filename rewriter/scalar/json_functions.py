"""The allow-list's functions of json, which is stored as text and parsed again by each of them.

Parsing can fail on a stored document: on \\u0000, on half a surrogate pair, or by running out of stack.
"""

from collections.abc import Iterator

from pgveil.rewriter.function import Form, Function
from pgveil.rewriter.scalar.guards import MAX_JSON_CONTAINERS, MAX_TEXT_BYTES, pattern_literal, short, when
from pgveil.rewriter.scalar.signatures import define
from pgveil.rewriter.types import STRINGS

JSON_REGEXES = 2  # That the guards use.

_BACKSLASH = "[[.backslash.]]"
_ASCII = "00[1-7].|000[1-9a-f]"
_UNICODE = f"[1-9a-ce-f]...|0[1-9a-f]..|00[1-9a-f].|000[1-9a-f]|d[0-7]..|d[89ab]..{_BACKSLASH}ud[c-f].."
_STRING = f'"([^"[.backslash.]]|{_BACKSLASH}.)*"'
_HUGE_NUMBER = f'^([^"]|{_STRING})*([0-9]e[-+]?0*[1-9][0-9]{{3}}|[0-9]{{255}})'


def json_functions() -> Iterator[Function]:
    for step, key in (("->", "text"), ("->", "int4"), ("#>", "text[]")):
        for name, result in ((step, "json"), (f"{step}>", "text")):
            yield define(name, f"json {key}", result, only_if=_READABLE, fixed=(1,), longest=MAX_TEXT_BYTES)
    yield define("json_typeof", "json", "text", only_if=short("{0}::text"), longest=len("boolean"))
    yield define(
        "json_array_length", "json", "int4", only_if=when(shallow("{0}::text"), "json_typeof({0}) = 'array'")
    )


def json_casts() -> Iterator[Function]:
    for target in STRINGS:
        yield define(Form.CAST, "json", target, only_if=short("{0}::text"), sql=f"{{0}}::{target}")
    fits = when(_READABLE, f'{{0}}::text COLLATE "C" !~* {pattern_literal(_HUGE_NUMBER)}')
    # The 2 bytes of `1,` become 12.
    yield define(Form.CAST, "json", "jsonb", only_if=fits, sql="{0}::jsonb", longest=8 * MAX_TEXT_BYTES)


def shallow(text: str) -> str:
    """Whether a document's text is short, and cannot be nested deeply."""
    containers = f"octet_length({text}) - octet_length(replace(replace({text}, '[', ''), chr(123), ''))"
    return (
        f"CASE WHEN octet_length({text}) <= {MAX_JSON_CONTAINERS} THEN true "
        f"WHEN {short(text)} THEN {containers} <= {MAX_JSON_CONTAINERS} END"
    )


def _readable(text: str) -> str:
    """Only UTF8 has every character that an escape can name."""
    unicode, ascii_only = (
        pattern_literal(f"^([^[.backslash.]]|{_BACKSLASH}[^u]|{_BACKSLASH}u({codes}))*$")
        for codes in (_UNICODE, _ASCII)
    )
    escapes = f"CASE getdatabaseencoding() WHEN 'UTF8' THEN {unicode} ELSE {ascii_only} END"
    has_none = f"strpos({text}, chr(92) || 'u') = 0"
    return when(shallow(text), f'CASE WHEN {has_none} THEN true ELSE {text} COLLATE "C" ~* {escapes} END')


_READABLE = _readable("{0}::text")
