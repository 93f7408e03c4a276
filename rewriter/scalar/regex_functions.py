"""The allow-list's functions that find where a regular expression matches."""

import re
from collections.abc import Iterator, Sequence

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Function
from pgveil.rewriter.scalar.guards import MAX_STRING_BYTES, searchable, when
from pgveil.rewriter.scalar.linear_patterns import check_linear
from pgveil.rewriter.scalar.patterns import MAX_ATOMS, check_regex
from pgveil.rewriter.scalar.signatures import define

_IS_SHORT = f"octet_length({{0}}) <= {MAX_STRING_BYTES}"


def regex_functions() -> Iterator[Function]:
    yield define("substring", "text text", "text", only_if=_IS_SHORT, fixed=(1,))
    every_group = MAX_ATOMS * (MAX_STRING_BYTES + 8)
    for count in (2, 3):
        parameters, fixed = " ".join(["text"] * count), tuple(range(1, count))
        yield define("regexp_like", parameters, "bool", only_if=_IS_SHORT, fixed=fixed)
        yield define(
            "regexp_match", parameters, "text[]", only_if=_IS_SHORT, fixed=fixed, longest=every_group
        )
    for count in (3, 4):
        parameters, fixed = " ".join(["text"] * count), tuple(range(1, count))
        # It may add no more than `replace` may.
        added = f"octet_length({define('regexp_replace', parameters, 'text').sql}) - octet_length({{0}})"
        fits = when(f"{_IS_SHORT} AND {searchable('{0}', '{2}')}", f"{added} <= {MAX_STRING_BYTES}")
        yield define(
            "regexp_replace", parameters, "text", only_if=fits, fixed=fixed, longest=2 * MAX_STRING_BYTES
        )


def takes_regex(function: Function) -> bool:
    is_substring = function.name == "substring" and function.parameters == ("text", "text")
    return is_substring or function.name in ("regexp_like", "regexp_match", "regexp_replace")


def check_call(function: Function, constants: Sequence[bytes]) -> None:
    """`constants` are the arguments after the text: the pattern, any replacement, and any flags."""
    pattern, *rest = constants
    replacement = rest.pop(0) if function.name == "regexp_replace" else None
    flags = rest[0] if rest else b""
    if not re.fullmatch(rb"g?[ic]?g?", flags):
        raise Unsupported(
            f"these flags of {function.name} are not supported on private rows", hint="Use g and i."
        )
    check_regex(pattern)
    if function.name != "regexp_like":
        check_linear(
            pattern,
            ignores_case=b"i" in flags or (function.parameters[0] == "citext" and b"c" not in flags),
            every_match=b"g" in flags,
            reads_groups=replacement is None or bool(re.search(rb"\\[1-9]", replacement)),
        )
