"""Sums and averages of intervals."""

from dataclasses import replace

from pgveil.rewriter.plan import Call, ColumnValue, ExactAggregate, Expr, written
from pgveil.rewriter.scalar.calls import call, cast
from pgveil.rewriter.scalar.guards import when
from pgveil.rewriter.trees import nodes
from pgveil.rewriter.types import INT8, NUMERIC, Type

INTERVAL = Type("interval")
DURATIONS = ("interval", "time")  # PostgreSQL adds up times of day as intervals.

_SECONDS = Type("numeric", (23, 6))  # It holds any interval's.
_DAY, _MONTH = 86_400, 30 * 86_400
_FIELDS = (
    "extract(year FROM {0}) * 12 + extract(month FROM {0})",
    "extract(day FROM {0})",
    "extract(hour FROM {0}) * 3600 + extract(minute FROM {0}) * 60 + extract(second FROM {0})",
)


def as_seconds(duration: Expr) -> Expr:
    """Its length as PostgreSQL compares intervals: a year is 360 days, where its epoch has 365.25."""
    length = f"(extract(epoch FROM {{0}}) - extract(year FROM {{0}}) * {int(5.25 * _DAY)})::{_SECONDS.sql}"
    return written("seconds", when("isfinite({0})", length), (cast(duration, INTERVAL),), _SECONDS)


def from_seconds(seconds: str, duration: Expr) -> str:
    """SQL for the stage. An age is spelt in years and months, anything else in days."""
    unit, length = ("month", _MONTH) if _is_age(duration) else ("day", _DAY)
    # In one piece, a sum over many people would overflow the interval's microseconds.
    whole = f"pg_catalog.div({seconds}, {length}) * interval '1 {unit}'"
    return f"({whole} + pg_catalog.justify_hours({seconds} % {length} * interval '1 second'))"


def _is_age(value: Expr) -> bool:
    return any(
        (isinstance(node, Call) and node.function.name == "age")
        or (isinstance(node, ColumnValue) and node.definition is not None and _is_age(node.definition))
        for node in nodes(value)
    )


def within_person(name: str, aggregate: ExactAggregate) -> Expr:
    """Months, days and time are added apart, as numerics, which overflow in no order of rows."""
    duration = cast(aggregate.arguments[0], INTERVAL)
    fields = [written("field", when("isfinite({0})", sql), (duration,), NUMERIC) for sql in _FIELDS]
    sums = tuple(
        replace(aggregate, sql="pg_catalog.sum({0})", arguments=(each,), type=NUMERIC) for each in fields
    )
    fits = "abs({0}) < 2.1e9 AND abs({1}) < 2.1e9 AND abs({2}) < 9.2e12"
    hours = "div({2}, 3600) * interval '1 hour' + make_interval(secs => {2} % 3600)"
    total = written(
        "interval", when(fits, f"make_interval(0, {{0}}::int4, 0, {{1}}::int4) + {hours}"), sums, INTERVAL
    )
    if name == "sum":
        return total
    return call(
        "/", total, replace(aggregate, sql="pg_catalog.count({0})", arguments=(fields[1],), type=INT8)
    )
