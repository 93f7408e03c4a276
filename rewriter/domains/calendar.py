"""Calendar buckets. The source finds them itself, by putting samples through the query's own expression.

So time zones, weeks and formats are PostgreSQL's own. The samples are closer together than a bucket is long.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta

from pgveil.model.domains import MAX_KNOWN_KEYS
from pgveil.rewriter.domains.facts import Limit
from pgveil.rewriter.domains.known import unnested
from pgveil.rewriter.domains.ranges import field_name
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, Constant, Expr, Values, written
from pgveil.rewriter.safety.zones import UTC_NAMES
from pgveil.rewriter.scalar.calls import cast
from pgveil.rewriter.types import MOMENTS, Type

_TICK, _SECOND, _MINUTE = timedelta(microseconds=1), timedelta(seconds=1), timedelta(minutes=1)
_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
_WEEK, _MONTH, _YEAR = 7 * _DAY, 31 * _DAY, 366 * _DAY
_UNITS = {
    **{b"second": _SECOND, b"minute": _MINUTE, b"hour": _HOUR, b"day": _DAY, b"week": _WEEK},
    **{b"month": _MONTH, b"quarter": 3 * _MONTH, b"year": _YEAR, b"decade": 10 * _YEAR},
}
_YEAR_FIELDS = {b"year": _YEAR, b"isoyear": _YEAR, b"decade": 10 * _YEAR}

# Each pattern of to_char: how long it stays the same, and after how long its values have all been seen.
_CYCLE = 28 * _YEAR  # Every kind of year, after every kind that it can follow.
_PATTERNS: dict[bytes, tuple[timedelta, timedelta | None]] = {
    **dict.fromkeys((b"YYYY", b"YYY", b"YY", b"Y", b"IYYY", b"IYY", b"IY"), (_YEAR, None)),
    **dict.fromkeys((b"MONTH", b"MON", b"MM", b"RM", b"Q"), (_MONTH, _YEAR)),
    **dict.fromkeys((b"DDD", b"DD", b"WW", b"W"), (_DAY, 2 * _YEAR)),
    b"IW": (_WEEK, _CYCLE),
    **dict.fromkeys((b"DAY", b"DY", b"ID", b"D"), (_DAY, _WEEK)),
    **dict.fromkeys((b"HH24", b"HH12", b"HH", b"AM", b"PM"), (_HOUR, _DAY)),
    b"MI": (_MINUTE, _DAY),
}
_NAMES = (b"Month", b"Mon", b"Day", b"Dy")
# In reverse order, each pattern comes before those that it begins with.
_TOKEN = re.compile(
    rb'"[^"\\]*"|[-:., /_()]|FM|TM|TH|00|01|(' + b"|".join(sorted(_PATTERNS, reverse=True)) + b")"
)
_STRIDE = re.compile(rb"(?:(\d{1,5}) days? ?)?(?:(\d{2,6}):(\d\d):(\d\d))?")

_FIRST, _LAST = datetime(1900, 1, 1), datetime(2100, 12, 31)
_MOST_SAMPLES = 200_000
# Since then, every zone is whole quarters of an hour from UTC, and no change of clocks has split a day.
_REGULAR_ZONES = datetime(2012, 1, 1)
_TIMESTAMP = Type("timestamp")


@dataclass(frozen=True, slots=True)
class Bucket:
    """An expression that stays the same while `moment` runs through about `length` of time."""

    moment: Expr
    length: timedelta
    is_converted: bool = False  # On the way, it changes between an instant and a local time.
    is_moved: bool = False  # By an interval, or into another zone than the session's.
    is_regular: bool = True  # Its edges are where the clock's own hours or days have theirs.


@dataclass(frozen=True, slots=True)
class Samples:
    """Values of a bucket's moment."""

    rows: Expr
    conditions: Sequence[Expr]  # On the moment. The samples that fail them are to be left out.
    buckets: int
    is_complete: bool
    is_open: bool = False


class Calendar:
    def __init__(self, values: Values, zone: str, now: datetime | None) -> None:
        self._values, self._zone, self._now = values, zone, now

    def buckets(self, expr: Expr) -> Iterator[Bucket]:
        """One for each moment that it is made from, the nearest first."""
        if expr.type.kind == "date":
            yield Bucket(expr, _DAY)
        if not isinstance(expr, Call) or not (length := self._length(expr)):
            return
        moment = next(each for each in expr.arguments if _is_moment(each))
        is_binned = expr.function.name == "date_bin"
        is_zoned = len(expr.arguments) == 3 and not is_binned
        is_converted = is_zoned or (moment.type.kind == "timestamptz" and not is_binned and self._has_zone)
        bucket = Bucket(moment, length, is_converted, is_zoned, is_regular=not is_binned)
        yield bucket
        while inner := self._before_conversion(bucket):
            yield (bucket := inner)

    @property
    def _has_zone(self) -> bool:
        return self._zone not in UTC_NAMES

    def _length(self, call: Call) -> timedelta | None:
        name, first = call.function.name, call.arguments[0] if call.arguments else None
        if sum(map(_is_moment, call.arguments)) != 1:
            return None
        if name is Form.CAST:
            return _DAY if call.type.kind == "date" else None
        if name == "date_trunc":
            return _UNITS.get(field_name(call, self._values))
        if name in ("extract", "date_part"):
            return _YEAR_FIELDS.get(field_name(call, self._values))
        if name == "to_char":
            return min((length for length, _ in self._patterns(call)), default=None)
        if name == "date_bin" and (stride := _STRIDE.fullmatch(self._text(first))):
            days, hours, minutes, seconds = (int(each or 0) for each in stride.groups())
            return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        return None

    def _text(self, constant: Expr | None) -> bytes:
        return (self._values[constant] if isinstance(constant, Constant) else None) or b""

    def _patterns(self, to_char: Call) -> list[tuple[timedelta, timedelta | None]]:
        """None at all if the format has anything that is not understood."""
        form = self._text(to_char.arguments[1])
        spelt = ((token, form[token.start() : token.end()]) for token in _TOKEN.finditer(form.upper()))
        # In any other mix of cases, a pattern falls apart into shorter ones.
        tokens = [
            token for token, text in spelt if not token[1] or text in (token[1], token[1].lower(), *_NAMES)
        ]
        is_understood = sum(len(token[0]) for token in tokens) == len(form)
        return [_PATTERNS[token[1]] for token in tokens if token[1]] if is_understood else []

    def _before_conversion(self, bucket: Bucket) -> Bucket | None:
        call = bucket.moment
        if not isinstance(call, Call) or call.type.kind == "date":
            return None
        varying = [each for each in call.arguments if not isinstance(each, Constant)]
        if len(varying) != 1 or not _is_moment(inner := varying[0]):
            return None
        name = call.function.name
        if name is Form.CAST:
            changes = self._has_zone and "timestamptz" in (call.type.kind, inner.type.kind)
            return replace(bucket, moment=inner, is_converted=bucket.is_converted or changes)
        if name == "timezone":
            return replace(bucket, moment=inner, is_converted=True, is_moved=True)
        if name in ("+", "-"):
            return replace(bucket, moment=inner, is_converted=True, is_moved=True, is_regular=False)
        return None

    def cycle(self, to_char: Call) -> tuple[Expr, int] | None:
        """Timestamps that give every text of a format without a year, and about how many texts those are."""
        patterns = self._patterns(to_char)
        periods = {period for _, period in patterns if period}
        if (
            not _is_moment(to_char.arguments[0])
            or not patterns
            or any(period is None for _, period in patterns)
        ):
            return None
        period = _CYCLE if _WEEK in periods and max(periods) > _WEEK else max(periods)
        step = min(_DAY, *(length for length, _ in patterns))
        if period // step > _MOST_SAMPLES:
            return None
        start = datetime(2000, 1, 1)
        texts = min(period, _YEAR) // min(length for length, _ in patterns)
        return _rows(_series(start, start + period, step, _TIMESTAMP), ["NULL"], (), _TIMESTAMP), texts

    def samples(self, bucket: Bucket, limits: Sequence[Limit]) -> Samples | None:
        lows, highs, exact = list[datetime](), list[datetime](), list[Limit]()
        for limit in limits:
            if (stated := self._stated(bucket.moment, limit)) is None:
                continue
            low, high, is_exact = stated
            if "<" not in limit.operator:
                lows.append(low)
            if ">" not in limit.operator:
                highs.append(high)
            if is_exact and (limit.value == bucket.moment or (bucket.is_regular and not bucket.is_moved)):
                exact.append(limit)
        if lows and highs and (closed := self._closed(bucket, max(lows), min(highs), exact)):
            return closed
        if bucket.length >= _DAY:
            return _open(bucket, max([_FIRST, *lows]), min([_LAST, *highs]))
        if lows and not highs and self._now:  # "Since an hour ago" mostly ends now.
            until = written(
                "until", f"{{0}} <= '{self._now}+00'::timestamptz", (bucket.moment,), Type("bool")
            )
            if recent := self._closed(bucket, max(lows), self._now, exact):
                return replace(recent, conditions=[*recent.conditions, until], is_complete=False)
        return None

    def _stated(self, moment: Expr, limit: Limit) -> tuple[datetime, datetime, bool] | None:
        """Where a limit puts the moment, but for time zones, and whether samples may be tested against it.

        They may if it cuts at its constant, which is itself a sample, or between two of the session's days.
        """
        text, is_before = self._text(limit.constant).decode("latin-1"), limit.operator == "<"
        if limit.value == moment:
            length, is_exact = timedelta(0), True
        elif bucket := next((each for each in self.buckets(limit.value) if each.moment == moment), None):
            length, is_exact = bucket.length, bucket.length >= _DAY and not bucket.is_moved
            if not bucket.is_regular:
                return None
        else:
            local = Bucket(limit.value, _DAY)
            while local.moment != moment and (inner := self._before_conversion(local)):
                local = inner
            if local.moment != moment or not local.is_regular:
                return None
            length, is_exact = timedelta(0), False
        if isinstance(limit.value, Call) and limit.value.function.name in ("extract", "date_part"):
            if field_name(limit.value, self._values) != b"year":
                return None
            text += "-01-01"
        elif limit.constant.type.kind not in MOMENTS:
            return None
        if not re.fullmatch(r"[1-8]\d{3}-\d\d-\d\d( [-+:.\d]+)?", text):
            return None
        stated = datetime.fromisoformat(text).replace(tzinfo=None)
        return stated, stated + length - (_TICK if is_before or length else timedelta(0)), is_exact

    def _closed(
        self, bucket: Bucket, low: datetime, high: datetime, exact: Sequence[Limit]
    ) -> Samples | None:
        kind = bucket.moment.type
        step = _DAY if kind.kind == "date" else min(bucket.length, 6 * _HOUR)
        is_converted = bucket.is_converted or (self._has_zone and any(map(_mixes_kinds, exact)))
        if is_converted and step <= _HOUR:
            step = min(step, 15 * _MINUTE)
        margin = 2 * _DAY if step >= _MINUTE else _DAY  # For the zone in which the ends are written.
        first = (
            datetime.combine(low - margin, time()) if step >= _MINUTE else low.replace(microsecond=0) - margin
        )
        buckets = max(1, (high - low) // bucket.length + 1)
        if (high + margin - first) // step > _MOST_SAMPLES or buckets > MAX_KNOWN_KEYS:
            return None
        # A bucket that an end cuts short may lie between two samples, but then it has the end itself.
        ends = [_as_moment(each.constant, kind) for each in exact if each.constant.type.kind in MOMENTS]
        near = [
            f"{{{at}}} + interval '{ticks} microseconds'" for at in range(len(ends)) for ticks in (-1, 0, 1)
        ]
        rows = _rows(_series(first, high + margin, step, kind), near, ends, kind)
        is_even = (
            low >= _REGULAR_ZONES
            and bucket.is_regular
            and bucket.length >= (_HOUR if bucket.is_moved else _MINUTE)
        )
        is_complete = kind.kind == "date" or not is_converted or is_even
        return Samples(rows, [each.condition for each in exact], buckets, is_complete)


def _as_moment(constant: Constant, kind: Type) -> Expr:
    return cast(written(Form.SAME, "{0}", (constant,), constant.type), kind.bare)


def _is_moment(value: Expr) -> bool:
    return value.type.kind in MOMENTS and not isinstance(value, Constant)


def _mixes_kinds(limit: Limit) -> bool:
    return limit.value.type.kind != "timestamptz" and limit.constant.type.kind == "timestamptz"


def _open(bucket: Bucket, low: datetime, high: datetime) -> Samples:
    """Its ends are whole days, so that the SQL stays the same while now() moves."""
    noon, kind = time(12), bucket.moment.type
    first, last = datetime.combine(low, noon), datetime.combine(high, noon)
    step = _DAY if bucket.length < _MONTH else 28 * _DAY
    if bucket.length == _WEEK and bucket.is_regular:
        step = _WEEK
    sql = f"{_series(first, last, step, _TIMESTAMP)} || timestamp '{last}'"
    rows = _rows(sql, ["NULL"] if (low, high) == (_FIRST, _LAST) else [], (), kind)
    return Samples(rows, (), max(1, (last - first) // bucket.length), is_complete=False, is_open=True)


def _series(first: datetime, last: datetime, step: timedelta, kind: Type) -> str:
    """An array. Instants are counted off in UTC, where no clock changes."""
    name, zone = ("timestamptz", "+00") if kind.kind == "timestamptz" else ("timestamp", "")
    ends = f"{name} '{first}{zone}', {name} '{last}{zone}'"
    return f"ARRAY(SELECT generate_series({ends}, interval '{step // _SECOND} seconds'))"


def _rows(series: str, more: Sequence[str], arguments: Sequence[Expr], kind: Type) -> Expr:
    array = kind.array.sql
    return unnested(f"({series})::{array} || ARRAY[{', '.join(more)}]::{array}", arguments, kind.bare)
