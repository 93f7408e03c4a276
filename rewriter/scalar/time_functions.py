"""The allow-list's functions of dates, times, timestamps and intervals."""

from collections.abc import Iterator

from pgveil.rewriter.function import Function, Guard
from pgveil.rewriter.scalar.guards import (
    INFINITE_INTERVALS,
    MAX_FORMATTED_BYTES,
    fullness,
    in_calendar,
    shift_fits,
    subtractable,
    when,
)
from pgveil.rewriter.scalar.signatures import CONSTANTS_ONLY, define
from pgveil.rewriter.types import MOMENTS

_TIMESTAMPS = ("timestamp", "timestamptz")


def time_functions() -> Iterator[Function]:
    for family in (_date_arithmetic, _time_arithmetic, _intervals, _calendar, _constructors):
        yield from family()


def _date_arithmetic() -> Iterator[Function]:
    for sign, (date, days) in (("+", "01"), ("+", "10"), ("-", "01")):
        day = f"({{{date}}} - date '2000-01-01')::int8 {sign} {{{days}}}"
        fits = f"CASE WHEN isfinite({{{date}}}) THEN {day} BETWEEN -2451545 AND 2145031948 ELSE true END"
        yield define(sign, "date int4" if date == "0" else "int4 date", "date", only_if=fits)
    yield define("-", "date date", "int4", only_if="isfinite({0}) AND isfinite({1})")
    for kind in MOMENTS:
        result = "timestamp" if kind == "date" else kind
        for sign in "+-":
            yield define(sign, f"{kind} interval", result, only_if=shift_fits("{0}", sign, "{1}"))
        yield define("+", f"interval {kind}", result, only_if=shift_fits("{1}", "+", "{0}"))
    for kind in _TIMESTAMPS:
        yield define("-", f"{kind} {kind}", "interval", only_if=subtractable("{0}", "{1}"))
        yield define("age", f"{kind} {kind}", "interval", only_if=subtractable("{0}", "{1}"))
        yield define("age", kind, "interval", only_if=subtractable("{0}", "current_date"))


def _time_arithmetic() -> Iterator[Function]:
    yield define("+", "date time", "timestamp", only_if=in_calendar("{0}"))
    yield define("+", "time date", "timestamp", only_if=in_calendar("{1}"))
    yield define("+", "interval time", "time", only_if="isfinite({0})")
    for sign in "+-":
        yield define(sign, "time interval", "time", only_if="isfinite({1})")
    yield define("-", "time time", "interval")


def _intervals() -> Iterator[Function]:
    first, second = fullness("{0}"), fullness("{1}")
    for sign in "+-":
        yield define(sign, "interval interval", "interval", only_if=f"{first} + {second} < 1")
    for name in ("-", "justify_days", "justify_hours", "justify_interval"):
        yield define(name, "interval", "interval", only_if=f"{first} < 0.9")
    for parameters, span, factor in (("interval float8", "{0}", "{1}"), ("float8 interval", "{1}", "{0}")):
        finite = f"abs({factor}) < 1 / ({fullness(span)} + 1e-308)"
        infinite = f"abs({factor}) = 'Infinity' AND {span} <> '0' AND {INFINITE_INTERVALS}"
        yield define("*", parameters, "interval", only_if=f"{finite} OR {infinite}")
    yield define("/", "interval float8", "interval", only_if=f"{first} < abs({{1}}) AND {{1}} <> 'NaN'")
    yield define("date_trunc", "text interval", "interval", fixed=(0,))
    yield define(
        "to_char", "interval text", "text", only_if=f"{first} < 1", fixed=(1,), longest=MAX_FORMATTED_BYTES
    )


def _calendar() -> Iterator[Function]:
    for kind in (*MOMENTS, "time", "interval"):
        yield define("extract", f"text {kind}", "numeric", fixed=(0,))
        in_range = in_calendar("{1}") if kind == "date" else ""  # This one goes through a timestamp.
        yield define(
            "date_part", f"text {kind}", "float8", only_if=in_range, guard=Guard.CALENDAR, fixed=(0,)
        )
    for kind, other in (_TIMESTAMPS, _TIMESTAMPS[::-1]):
        yield define(
            "date_trunc", f"text {kind}", kind, only_if=in_calendar("{1}"), guard=Guard.CALENDAR, fixed=(0,)
        )
        yield define("timezone", f"text {kind}", other, only_if=in_calendar("{1}"), fixed=(0,))
        yield define("timezone", f"interval {kind}", other, only_if=in_calendar("{1}"), fixed=(0,))
        binnable = f"{in_calendar('{1}')} AND {in_calendar('{2}')} AND {{0}} <= interval '500 years'"
        yield define("date_bin", f"interval {kind} {kind}", kind, only_if=binnable, fixed=(0, 2))
        yield define(
            "to_char",
            f"{kind} text",
            "text",
            only_if=in_calendar("{0}"),
            guard=Guard.CALENDAR,
            fixed=(1,),
            longest=MAX_FORMATTED_BYTES,
        )
    yield define(
        "date_trunc",
        "text timestamptz text",
        "timestamptz",
        only_if=in_calendar("{1}"),
        guard=Guard.CALENDAR,
        fixed=(0, 2),
    )
    for kind in (*MOMENTS, "interval"):
        yield define("isfinite", kind, "bool")


def _constructors() -> Iterator[Function]:
    in_range = "{0} BETWEEN -2.1e11 AND 9.2e12 OR abs({0}) = 'Infinity'"
    yield define("to_timestamp", "float8", "timestamptz", only_if=in_range)
    plausible = "{0} BETWEEN -4713 AND 5874896 AND {0} <> 0 AND {1} BETWEEN 1 AND 12 AND {2} BETWEEN 1 AND 31"
    day = "make_date({0}, {1}, 1) + ({2} - 1)"
    yield define(
        "make_date", "int4 int4 int4", "date", when(plausible, when(f"extract(day FROM {day}) = {{2}}", day))
    )
    clock = "int4 int4 float8"
    for name, parameters, result in (
        *((name, "", "timestamptz") for name in ("now", "transaction_timestamp", "statement_timestamp")),
        ("make_time", clock, "time"),
        ("make_timestamp", f"int4 int4 int4 {clock}", "timestamp"),
        ("make_timestamptz", f"int4 int4 int4 {clock}", "timestamptz"),
        ("make_timestamptz", f"int4 int4 int4 {clock} text", "timestamptz"),
    ):
        yield define(name, parameters, result, CONSTANTS_ONLY)
