"""What a condition proves about a date or timestamp column. Every approximation widens."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

from pgveil.model.reach import period_end
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Values
from pgveil.rewriter.safety.zones import UTC_NAMES
from pgveil.rewriter.types import MOMENTS

_TICK = timedelta(microseconds=1)
_MOST_HOURS_FROM_UTC = 16  # Of any named zone, ever.
_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ISO = re.compile(rb"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?([-+]\d\d(:\d\d){0,2})?)?")
_MONTHS = {b"month": 1, b"quarter": 3, b"year": 12}
_WITHIN_A_DAY = (b"second", b"minute", b"hour", b"day")


@dataclass(frozen=True, slots=True)
class Span:
    """Moments in UTC if they are of a timestamptz, and otherwise as they read."""

    since: datetime = datetime.min  # These two stand for no limit, and so for NULL and infinity too.
    until: datetime = datetime.max  # Not included.

    def __and__(self, other: "Span") -> "Span":
        return Span(max(self.since, other.since), min(self.until, other.until))

    def widened(self, by: timedelta) -> "Span":
        return Span(_moved(self.since, -by), _moved(self.until, by))


def _moved(moment: datetime, by: timedelta) -> datetime:
    if moment not in (datetime.min, datetime.max):
        with suppress(OverflowError):
            return moment + by
        return datetime.min if by < timedelta() else datetime.max
    return moment


def _next_midnight(moment: datetime) -> datetime:
    """Unless it is one."""
    midnight = datetime.combine(moment.date(), time())
    return moment if moment in (midnight, datetime.max) else _moved(midnight, timedelta(days=1))


class Limits:
    """Reads comparisons with constants, as a session in `zone` has them evaluated."""

    def __init__(self, values: Values, zone: str) -> None:
        self._values = values
        # The source's zone data may differ from ours, so no offset is looked up. A POSIX name states its own.
        hours = max([_MOST_HOURS_FROM_UTC, *(int(each[:3]) + 2 for each in re.findall(r"[1-9]\d*", zone))])
        self._offset = timedelta(hours=0 if zone in UTC_NAMES else hours)

    def of(self, test: Expr) -> tuple[ColumnValue, Span] | None:
        """Ensures: where the test is true, the column is not NULL and lies in the span."""
        if not isinstance(test, Call) or test.function.name not in _MIRRORED or len(test.arguments) != 2:
            return None
        operator, (value, limit) = test.function.name, test.arguments
        if isinstance(value, Constant):
            operator, value, limit = _MIRRORED[operator], limit, value
        if not _is_moment(value) or not (found := self._moment(limit)):
            return None
        moment, is_instant = found
        span = Span(
            {"=": moment, ">=": moment, ">": moment + _TICK}.get(operator, datetime.min),
            {"=": moment + _TICK, "<=": moment + _TICK, "<": moment}.get(operator, datetime.max),
        )
        return self._inward(value, self._converted(span, is_instant, _is_instant(value)))

    def _moment(self, limit: Expr) -> tuple[datetime, bool] | None:
        """With whether it is in UTC, and not in the session's zone."""
        if not isinstance(limit, Constant) or not _is_moment(limit):
            return None
        if not _ISO.fullmatch(text := self._values[limit] or b""):
            return None
        try:
            moment = datetime.fromisoformat(text.decode())
        except ValueError:
            return None
        if not 1 < moment.year < datetime.max.year:
            return None
        if moment.tzinfo and _is_instant(limit):
            return moment.astimezone(UTC).replace(tzinfo=None), True
        return moment.replace(tzinfo=None), False

    def _converted(self, span: Span, is_instant: bool, wants_instant: bool) -> Span:
        return span if is_instant == wants_instant else span.widened(self._offset)

    def _inward(self, value: Expr, span: Span) -> tuple[ColumnValue, Span] | None:
        """From the span of a value to that of the column which it is made from."""
        if value.type.kind == "date":
            span = Span(_next_midnight(span.since), _next_midnight(span.until))
        if isinstance(value, ColumnValue):
            return value, span
        if not isinstance(value, Call) or not value.arguments or not _is_moment(inner := value.arguments[-1]):
            return None
        name, is_instant = value.function.name, _is_instant(value)
        if name in (Form.CAST, "date") and len(value.arguments) == 1 and value.type == value.type.bare:
            return self._inward(inner, self._converted(span, is_instant, _is_instant(inner)))
        if name == "date_trunc" and len(value.arguments) == 2 and isinstance(value.arguments[0], Constant):
            local = self._converted(span, is_instant, wants_instant=False)
            local = Span(local.since, _end_of_unit(local.until, self._values[value.arguments[0]] or b""))
            return self._inward(inner, self._converted(local, False, _is_instant(inner)))
        return None


def _end_of_unit(until: datetime, unit: bytes) -> datetime:
    """A moment is before this, if the start of its unit is before `until`."""
    if unit.lower() in _WITHIN_A_DAY:
        return _next_midnight(until)
    if unit.lower() == b"week":
        return _moved(until, timedelta(days=7))
    end = period_end(until, _MONTHS[unit.lower()]) if unit.lower() in _MONTHS else date.max
    return datetime.max if end == date.max else datetime.combine(end, time())


def _is_moment(value: Expr) -> bool:
    return value.type.kind in MOMENTS and not value.type.is_array


def _is_instant(value: Expr) -> bool:
    return value.type.kind == "timestamptz"
