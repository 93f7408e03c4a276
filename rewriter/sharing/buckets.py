"""Days, weeks, months, quarters and years on the session's clock, however a statement spells them."""

import re
from collections.abc import Iterable, Sequence
from datetime import date
from typing import NamedTuple

from pgveil.model.release import Value
from pgveil.model.spans import Span, floor_to, nests
from pgveil.rewriter.domains.ranges import field_name
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Values, written
from pgveil.rewriter.scalar.calls import call, cast
from pgveil.rewriter.trees import columns_in, is_call
from pgveil.rewriter.types import MOMENTS, NUMBERS, TEXT, Type

_LENGTHS = {"day": "1 day", "week": "7 days", "month": "1 month", "quarter": "3 months", "year": "1 year"}
UNITS = {unit: Constant(f"'{unit}'", TEXT) for unit in _LENGTHS}
UNIT_VALUES: Values = {constant: unit.encode() for unit, constant in UNITS.items()}

_TIMESTAMP = Type("timestamp")
# Within which bucket each field of a moment stays the same.
_FIELDS = {
    **dict.fromkeys((b"day", b"dow", b"isodow", b"doy"), "day"),
    **dict.fromkeys((b"week", b"isoyear"), "week"),
    **{b"month": "month", b"quarter": "quarter", b"decade": "year"},
}
_FORMATS = {
    "month": rb'(YYYY|MM|Month|Mon|Q|FM|"Q"|[-/., ])*',
    "day": rb"(YYYY|MM|Month|Mon|DD|Day|Dy|FM|[-/., ])*",
}
_MOST_YEARS = 30


class Bucket(NamedTuple):
    moment: ColumnValue
    unit: str

    @property
    def key(self) -> Expr:
        """Requires: the values include UNIT_VALUES."""
        if self.unit == "year":
            return call("extract", UNITS["year"], self.moment)
        if self.unit == "day":
            return cast(self.moment, Type("date"))
        moment = cast(self.moment, _TIMESTAMP) if self.moment.type.kind == "date" else self.moment
        return call("date_trunc", UNITS[self.unit], moment)

    def ends(self, first_day: Expr) -> tuple[Expr, Expr]:
        """Its first and last value of the moment."""
        kind, after = self.moment.type.bare, f"({{0}} + interval '{_LENGTHS[self.unit]}')"
        tick = "1" if kind.kind == "date" else "interval '1 microsecond'"
        return (
            written("first", f"{{0}}::{kind.sql}", (first_day,), kind),
            written("last", f"{after}::{kind.sql} - {tick}", (first_day,), kind),
        )


def as_bucket(key: Expr, values: Values) -> Bucket | None:
    """If the key names the bucket that a column is in, by its first day or its year."""
    if isinstance(key, ColumnValue):
        return Bucket(key, "day") if key.type.kind == "date" else None
    if is_call(key, Form.CAST) and key.type.kind in NUMBERS and not key.type.modifiers:
        return as_bucket(key.arguments[0], values) if key.arguments[0].type.kind in NUMBERS else None
    if not isinstance(key, Call) or not _is_rising(key, values):
        return None
    inner = uncast_moment(key.arguments[-1])
    if is_call(key, Form.CAST) and isinstance(inner, Call):
        return as_bucket(inner, values)
    if not isinstance(inner, ColumnValue):
        return None
    if is_call(key, Form.CAST):
        return Bucket(inner, "day") if key.type.kind == "date" else None
    unit = field_name(key, values).decode("latin-1")
    return Bucket(inner, unit) if unit in UNITS else None


def uncast_moment(moment: Expr) -> Expr:
    """Without the casts that keep the time of day."""
    while is_call(moment, Form.CAST) and moment.type.kind != "date":
        moment = moment.arguments[0]
    return moment


def _is_rising(expr: Expr, values: Values) -> bool:
    """Whether it is a moment's column, or never falls as that rises."""
    if isinstance(expr, ColumnValue):
        return expr.type.kind in MOMENTS
    if not isinstance(expr, Call) or not expr.arguments or not _is_rising(expr.arguments[-1], values):
        return False
    name = expr.function.name
    if name is Form.CAST:
        return expr.type.kind in (NUMBERS if expr.arguments[0].type.kind in NUMBERS else MOMENTS)
    is_year = name in ("extract", "date_part") and field_name(expr, values) == b"year"
    return len(expr.arguments) == 2 and (is_year or name == "date_trunc")


def witnesses(expr: Expr, values: Values) -> list[Expr]:
    """If each of these is the same at both ends of a span of time, the expression is the same throughout.

    Requires: it is made of calls, constants and one moment's column.
    """
    if not columns_in(expr):
        return []
    if not isinstance(expr, Call) or _is_rising(expr, values):
        return [expr]
    varying = [each for each in expr.arguments if not isinstance(each, Constant)]
    if len(varying) == 1 and _is_rising(varying[0], values):
        if expr.function.name in ("<", "<=", ">", ">="):
            return [expr]
        if varying[0].type.kind in MOMENTS and (unit := _steady_within(expr, values)):
            return [written("bucket", f"date_trunc('{unit}', {{0}}::timestamp)", (varying[0],), _TIMESTAMP)]
    return [each for argument in varying for each in witnesses(argument, values)]


def grain_of(expr: Expr, values: Values) -> str | None:
    """The longest bucket in which it is sure to stay the same.

    Requires: it is made of calls, constants and one moment's column.
    """
    if bucket := as_bucket(expr, values):
        return bucket.unit
    if not isinstance(expr, Call):
        return None
    varying = [each for each in expr.arguments if columns_in(each)]
    is_field = len(varying) == 1 and isinstance(uncast_moment(varying[0]), ColumnValue)
    if is_field and varying[0].type.kind in MOMENTS and (unit := _steady_within(expr, values)):
        return unit
    return common_grain([grain_of(each, values) for each in varying])


def common_grain(units: Sequence[str | None]) -> str | None:
    known = [each for each in units if each]
    if not known or len(known) < len(units):
        return None
    return next((each for each in known if all(nests(each, other) for other in known)), "day")


def _steady_within(expr: Call, values: Values) -> str | None:
    if expr.function.name in ("extract", "date_part"):
        return _FIELDS.get(field_name(expr, values))
    if expr.function.name == "to_char" and isinstance(form := expr.arguments[1], Constant):
        return next(
            (unit for unit, each in _FORMATS.items() if re.fullmatch(each, values[form] or b"?")), None
        )
    return None


def first_day(value: Value) -> date | None:
    """Of a stored bucket, unless it is NULL or far off."""
    is_near = value and re.fullmatch(rb"[1-8]\d{3}-\d\d-\d\d", value)
    return date.fromisoformat(value.decode()) if value and is_near else None


def all_around(stored: Iterable[Value], unit: str) -> set[Value]:
    """Every bucket of the years that these lie in, and of the week on each side."""
    years = sorted({day.year for day in map(first_day, stored) if day})[-_MOST_YEARS:]
    spans = (Span(floor_to(date(year - 1, 12, 25), unit), date(year + 1, 1, 8), unit) for year in years)
    return {day.isoformat().encode() for span in spans for day in span.labels()}
