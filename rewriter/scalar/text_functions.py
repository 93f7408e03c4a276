"""The allow-list's functions of text and of jsonb."""

from collections.abc import Iterator, Sequence
from itertools import product

from pgveil.rewriter.function import Function, Guard
from pgveil.rewriter.scalar.guards import (
    CHARACTER_BYTES,
    MAX_FORMATTED_BYTES,
    MAX_PADDED_LENGTH,
    MAX_STRING_BYTES,
    MAX_TEXT_BYTES,
    MAX_VALUE_BYTES,
    modest,
    printable,
    searchable,
    short,
    when,
)
from pgveil.rewriter.scalar.signatures import BY_FORMAT, CONSTANTS_ONLY, define
from pgveil.rewriter.types import FLOATS, STRINGS

PATTERN_MATCHES = ("~~", "!~~", "~~*", "!~~*")
REGEX_MATCHES = ("~", "!~", "~*", "!~*")
PADS = ("lpad", "rpad")

_TRIMS = ("btrim", "ltrim", "rtrim")
SEARCHES = ("position", "strpos", *_TRIMS, "split_part", "translate", "replace")


def text_functions() -> Iterator[Function]:
    for family in (_strings, _searches, _patterns, _formats, _jsonb):
        yield from family()


def concatenation(name: str, kinds: Sequence[str]) -> Function:
    """concat or concat_ws, which take any number of strings and booleans."""
    sizes = [f"COALESCE(octet_length({{{at}}}), 0)::int8" for at, kind in enumerate(kinds) if kind in STRINGS]
    fits = f"{' + '.join(sizes) or 0} <= {MAX_TEXT_BYTES}"
    if name == "concat_ws":
        fits += f" AND {sizes[0]} * {len(kinds)} <= {MAX_STRING_BYTES}"
    return _of_short_text(name, " ".join(kinds), fits)


def _of_short_text(name: str, parameters: str, only_if: str) -> Function:
    return define(name, parameters, "text", only_if=only_if, longest=MAX_VALUE_BYTES)


def _strings() -> Iterator[Function]:
    yield _of_short_text("||", "text text", short("{0}", "{1}"))
    for name in ("lower", "upper", "initcap", "reverse", *_TRIMS):
        yield _of_short_text(name, "text", short("{0}"))
    yield define("md5", "text", "text", only_if=short("{0}"), longest=32)
    for name, kind in product(
        ("length", "char_length", "character_length", "octet_length"), ("text", "bpchar")
    ):
        yield define(name, kind, "int4")
    for name in ("left", "right", "substr", "substring"):
        yield define(name, "text int4", "text")
    for name in ("substr", "substring"):
        yield define(name, "text int4 int4", "text", only_if="{2} >= 0")
    yield define("substring", "text text text", "text", CONSTANTS_ONLY)
    # Other multibyte encodings give no number to a character outside ASCII.
    numbered = "getdatabaseencoding() = 'UTF8' OR octet_length(left({0}, 1)) <= 1"
    yield define("ascii", "text", "int4", only_if=numbered)


def _searches() -> Iterator[Function]:
    found = searchable("{0}", "{1}")
    yield define("starts_with", "text text", "bool")
    for name in ("position", "strpos"):
        yield define(name, "text text", "int4", only_if=found)
    for name in _TRIMS:
        yield _of_short_text(name, "text text", found)
    yield _of_short_text("split_part", "text text int4", f"{found} AND {{2}} <> 0")
    yield _of_short_text("translate", "text text text", f"{found} AND {short('{2}')}")
    # It may add no more than `||` with a constant could, or nested calls would multiply the text's length.
    matches = "(octet_length({0}) - octet_length(replace({0}, {1}, ''))) / GREATEST(octet_length({1}), 1)"
    growth = f"({matches})::int8 * (octet_length({{2}}) - octet_length({{1}}))"
    yield _of_short_text("replace", "text text text", when(found, f"{growth} <= {MAX_STRING_BYTES}"))


def _patterns() -> Iterator[Function]:
    for name, kind in product(PATTERN_MATCHES, ("text", "bpchar")):
        # ILIKE makes a lower-case copy.
        yield define(name, f"{kind} text", "bool", only_if=short("{0}") if "*" in name else "", fixed=(1,))
    yield define("like_escape", "text text", "text", CONSTANTS_ONLY)
    for name, kind in product(REGEX_MATCHES, ("text", "bpchar")):
        yield define(
            name, f"{kind} text", "bool", only_if=f"octet_length({{0}}) <= {MAX_STRING_BYTES}", fixed=(1,)
        )
    for parameters in ("text", "text text"):
        yield define("similar_to_escape", parameters, "text", CONSTANTS_ONLY)


def _formats() -> Iterator[Function]:
    """`constants.py` limits these lengths and formats."""
    for name, result in (("to_date", "date"), ("to_timestamp", "timestamptz"), ("to_number", "numeric")):
        yield define(name, "text text", result, BY_FORMAT, fixed=(1,))
    padded = CHARACTER_BYTES * MAX_PADDED_LENGTH
    for name in PADS:
        yield define(name, "text int4", "text", only_if=short("{0}"), fixed=(1,), longest=padded)
        yield define(name, "text int4 text", "text", only_if=short("{0}", "{2}"), fixed=(1,), longest=padded)
    for kind in ("int4", "int8", "numeric", *FLOATS):
        in_range = modest("{0}") if kind == "numeric" else ""
        yield define(
            "to_char",
            f"{kind} text",
            "text",
            only_if=in_range,
            guard=Guard.OVERFLOW,
            fixed=(1,),
            longest=MAX_FORMATTED_BYTES,
        )


def _jsonb() -> Iterator[Function]:
    for step, key in (("->", "text"), ("->", "int4"), ("#>", "text[]")):
        yield define(step, f"jsonb {key}", "jsonb", fixed=(1,))
        yield define(f"{step}>", f"jsonb {key}", "text", only_if=printable(f"{{0}} {step} {{1}}"), fixed=(1,))
    for name, operand in (("?", "text"), ("?|", "text[]"), ("?&", "text[]"), ("@>", "jsonb")):
        yield define(name, f"jsonb {operand}", "bool", fixed=(1,))
    yield define("jsonb_typeof", "jsonb", "text", longest=len("boolean"))
    yield define("jsonb_array_length", "jsonb", "int4", only_if="jsonb_typeof({0}) = 'array'")
    yield define("||", "jsonb jsonb", "jsonb", CONSTANTS_ONLY)
