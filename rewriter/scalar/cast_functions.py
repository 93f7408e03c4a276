"""The allow-list's casts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from pgveil.rewriter.function import Form, Function, Guard
from pgveil.rewriter.scalar.array_functions import array_casts
from pgveil.rewriter.scalar.bytea_functions import bytea_casts
from pgveil.rewriter.scalar.guards import (
    fit_float,
    fit_integer,
    fits_float,
    in_calendar,
    printable,
    spelt_as,
    when,
)
from pgveil.rewriter.scalar.json_functions import json_casts
from pgveil.rewriter.scalar.moment_text import read_moment
from pgveil.rewriter.scalar.money_functions import money_casts
from pgveil.rewriter.scalar.network_functions import network_casts
from pgveil.rewriter.scalar.signatures import SAFE, define
from pgveil.rewriter.types import FLOATS, INTEGERS, MOMENTS, NUMBERS, STRINGS

# The setting that decides how each of these kinds is written as text.
STYLES = {
    **dict.fromkeys(MOMENTS, "DateStyle"),
    **dict.fromkeys(FLOATS, "extra_float_digits"),
    "interval": "IntervalStyle",
    "bytea": "bytea_output",
    "money": "lc_monetary",
}

_WHOLE = "[-+]?[0-9]+"
_DECIMAL = "[-+]?(([0-9]+[.]?[0-9]*|[.][0-9]+)(e[-+]?0*[0-9]{1,3})?|inf|infinity)|nan"
_DIGITS = "[0-9](_?[0-9])*"
_WHOLE_16 = f"[-+]?({_DIGITS}|0x(_?[0-9a-f])+|0o(_?[0-7])+|0b(_?[01])+)"
_DECIMAL_16 = f"{_DECIMAL}|{_WHOLE_16}|[-+]?{_DIGITS}[.]({_DIGITS})?"
_TRUTH = "t|tr|tru|true|y|ye|yes|on|1|f|fa|fal|fals|false|n|no|of|off|0"
_UUID = "([0-9a-f]{4}-?){7}[0-9a-f]{4}"


def cast_functions() -> Iterator[Function]:
    for family in (_number_casts, _time_casts, _to_text, _from_text, _from_jsonb):
        yield from family()
    for family in (array_casts, bytea_casts, json_casts, money_casts, network_casts):
        yield from family()


def _cast(source: str, target: str, total: str = SAFE, *, only_if: str = "") -> Function:
    return define(Form.CAST, source, target, total, only_if=only_if, sql=f"{{0}}::{target}")


def _calendar_cast(source: str, target: str) -> Function:
    return replace(_cast(source, target, only_if=in_calendar("{0}")), guard=Guard.CALENDAR)


def _number_casts() -> Iterator[Function]:
    for source, target in product(NUMBERS, NUMBERS):
        if target in INTEGERS and NUMBERS.index(source) > NUMBERS.index(target):
            value = "{0}::float8" if source in FLOATS else "{0}"
            yield _cast(source, target, fit_integer(value, target, "" if source in INTEGERS else "round"))
        elif target in FLOATS and source in ("numeric", "float8") and source != target:
            yield _cast(source, target, fit_float("{0}", target))
        else:
            yield _cast(source, target)
    yield from (_cast("bool", "int4"), _cast("int4", "bool"))


def _time_casts() -> Iterator[Function]:
    for source, target in product(MOMENTS, MOMENTS):
        yield _calendar_cast(source, target)
    for source in ("timestamp", "timestamptz"):
        yield _calendar_cast(source, "time")
    yield from (_cast("time", "interval"), _cast("interval", "time", only_if="isfinite({0})"))


def _to_text() -> Iterator[Function]:
    for target in STRINGS:
        for source in (*STRINGS, *NUMBERS, "bool", "uuid", "date", "timestamp", "time", "interval"):
            yield _cast(source, target)
        yield _calendar_cast("timestamptz", target)
        yield _cast("enum", target, f"textin(enum_out({{0}}))::{target}")  # Not through a steward's cast.
        # The empty path undoes compression, so that the size is the true one.
        yield _cast("jsonb", target, only_if=printable("{0} #> ARRAY[]::text[]"))


def _from_text() -> Iterator[Function]:
    for source in STRINGS:
        whole = when(spelt_as("{0}", _WHOLE, since_16=_WHOLE_16), "{0}::numeric")
        for target in INTEGERS:
            yield _cast(source, target, fit_integer(whole, target))
        yield _cast(source, "numeric", only_if=spelt_as("{0}", _DECIMAL, since_16=_DECIMAL_16))
        for target in FLOATS:
            fits = when(spelt_as("{0}", _DECIMAL), fits_float("{0}::numeric", target))
            yield _cast(source, target, only_if=fits)
        for target in MOMENTS:
            yield read_moment(source, target)
        yield _cast(source, "bool", only_if=spelt_as("{0}", _TRUTH))
        yield _cast(source, "uuid", only_if=spelt_as("{0}", f"{_UUID}|[{{]{_UUID}[}}]", padding=""))


def _from_jsonb() -> Iterator[Function]:
    number = when("jsonb_typeof({0}) = 'number'", "{0}::numeric")
    yield _cast("jsonb", "numeric", number)
    for target in INTEGERS:
        yield _cast("jsonb", target, fit_integer(number, target, "round"))
    for target in FLOATS:
        yield _cast("jsonb", target, fit_float(number, target))
    yield _cast("jsonb", "bool", only_if="jsonb_typeof({0}) = 'boolean'")
