"""Where a release's rows lie in time, if the steward has said when they happened."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo, available_timezones

from pgveil.model.policy import Name, Table
from pgveil.model.spans import BEGINNING, END, Span, after, ceil_to
from pgveil.rewriter.constants import constants, reads_clock
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Injected,
    Release,
    Scan,
    Select,
    SetOperation,
    Subquery,
    Values,
)
from pgveil.rewriter.sharing.buckets import as_bucket, common_grain, grain_of, uncast_moment
from pgveil.rewriter.sharing.naming import Naming, is_plain
from pgveil.rewriter.trees import column_position, columns_in, nodes
from pgveil.rewriter.types import MOMENTS

_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MOMENT = re.compile(r"(19|20)\d\d-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?([-+][:\d]+)?)?")
_ZONES = available_timezones()
_TICK = timedelta(microseconds=1)


@dataclass(frozen=True, slots=True)
class Timeline:
    moment: ColumnValue
    table: Table
    start: datetime | None  # On the session's clock.
    end: datetime | None  # The first instant after.
    lower: Mapping[str, Expr]  # The tests that give those two, by their names.
    upper: Mapping[str, Expr]
    keys: tuple[int, ...]  # The positions of those that follow from the moment.
    grain: str | None  # The longest bucket in which they all stay the same.

    @property
    def moves(self) -> bool:
        return any(map(reads_clock, constants((*self.lower.values(), *self.upper.values()))))


def find_timeline(naming: Naming, tables: Mapping[Name, Table]) -> Timeline | None:
    """None unless it limits or groups by the time, and later rows could change no bucket of it."""
    release, values = naming.release, naming.values
    if release.mode or not release.owner_facts or not _is_row_by_row(release, tables):
        return None
    timed = list(_timed_columns(release, naming.parts.tests, tables))
    if len(timed) != 1 or not _arrive_with(timed[0][1], [tables[each.table] for each in _scans(release)]):
        return None
    (moment, table), starts, ends = timed[0], dict[str, datetime](), dict[str, datetime]()
    for name, test in naming.tests.items():
        start, end = _limits(test, moment, values)
        starts, ends = starts | ({name: start} if start else {}), ends | ({name: end} if end else {})
    keys = {at: key for at, key in enumerate(release.keys or ()) if moment in columns_in(key)}
    grains = [
        grain_of(key, values) if is_plain(key) and columns_in(key) == [moment] else None
        for key in keys.values()
    ]
    rest = [test for name, test in naming.tests.items() if name not in starts | ends]
    if None in grains or not (keys or starts or ends):
        return None
    if any(
        map(reads_clock, constants((*rest, *naming.parts.core, *release.aggregates, *(release.keys or ()))))
    ):
        return None
    return Timeline(
        moment,
        table,
        max(starts.values(), default=None),
        min(ends.values(), default=None),
        {name: naming.tests[name] for name in starts},
        {name: naming.tests[name] for name in ends},
        tuple(keys),
        common_grain(grains),
    )


def _is_row_by_row(release: Release, tables: Mapping[Name, Table]) -> bool:
    """A step over a person's rows, such as their first visit, changes when they come again."""
    for node in nodes(release):
        if isinstance(node, ExactAggregate | Injected | SetOperation):
            return False
        if isinstance(node, Select) and (
            node.keys is not None or node.distinct_on or node.limit or node.offset
        ):
            return False
        if isinstance(node, Subquery) and not all(_is_attribute(tables[each.table]) for each in _scans(node)):
            return False
    return True


def _scans(root: object) -> list[Scan]:
    return [node for node in nodes(root) if isinstance(node, Scan)]


def _is_attribute(table: Table) -> bool:
    return not table.ownership or table.ownership.one_row_each


def _arrive_with(timed: Table, read: Sequence[Table]) -> bool:
    """Whether all the rows are there once the timed ones are. Each table is that one, above it, or below it.

    People's rows are not all there once they have joined, and a table with its own time arrives by that.
    """
    assert timed.ownership is not None
    above = {link.table for link in timed.ownership.path}
    for table in read:
        if not table.ownership or table is timed or table.name in above or _is_attribute(table):
            continue
        if (
            table.time
            or _is_attribute(timed)
            or all(link.table != timed.name for link in table.ownership.path)
        ):
            return False
    return _is_attribute(timed) or sum(table is timed for table in read) == 1


def _timed_columns(
    release: Release, tests: Sequence[Expr], tables: Mapping[Name, Table]
) -> Iterator[tuple[ColumnValue, Table]]:
    """Among those that its keys and tests read, also through subqueries that only pass them on."""
    items = {node.number: node for node in nodes(release.rows) if isinstance(node, Scan | Derived)}
    for column in columns_in((tuple(tests), release.keys or ())):
        stored: Expr = column
        while isinstance(stored, ColumnValue) and isinstance(item := items.get(stored.scan), Derived):
            assert isinstance(item.query, Select)
            stored = item.query.columns[column_position(stored)]
        if isinstance(stored, ColumnValue) and isinstance(item := items.get(stored.scan), Scan):
            table = tables[item.table]
            if (
                table.ownership
                and table.time
                and table.time.column == stored.name
                and column.type.kind in MOMENTS
            ):
                yield column, table


def _limits(test: Expr, moment: ColumnValue, values: Values) -> tuple[datetime | None, datetime | None]:
    """The first instant that the test keeps, and the first after those, as far as it is such a test."""
    if not isinstance(test, Call) or (operator := test.function.name) not in _MIRRORED:
        return None, None
    value, constant = test.arguments
    if isinstance(value, Constant):
        value, constant, operator = constant, value, _MIRRORED[operator]
    bucket = as_bucket(uncast_moment(value), values)
    if not isinstance(constant, Constant) or (bucket.moment if bucket else uncast_moment(value)) != moment:
        return None, None
    text = (values[constant] or b"").decode("latin-1")
    if not _MOMENT.fullmatch(text := f"{text}-01-01" if text.isdigit() else text):
        return None, None
    at = datetime.fromisoformat(text).replace(tzinfo=None)
    first, past = at, at + _TICK
    if bucket:
        first = _midnight(ceil_to(at.date() + timedelta(at.time() != time()), bucket.unit))
        past = _midnight(after(at.date(), bucket.unit))
    return {
        "=": (first, past),
        ">=": (first, None),
        ">": (past, None),
        "<": (None, first),
        "<=": (None, past),
    }[operator]


def _midnight(day: date) -> datetime:
    return datetime.combine(day, time())


def first_open_day(timeline: Timeline, now: datetime, zone: str, database_zone: str) -> date:
    """`now` is on the session's clock. Times without a zone may be on the database's, which can be behind."""
    assert timeline.table.time is not None
    if timeline.moment.type.kind != "timestamptz" and zone != database_zone:
        if {zone, database_zone} <= _ZONES:
            there = now.replace(tzinfo=ZoneInfo(zone)).astimezone(ZoneInfo(database_zone))
            now = min(now, there.replace(tzinfo=None))
        else:
            now -= timedelta(2)  # More than any two zones differ.
    return (now - timedelta(seconds=float(timeline.table.time.closes_after))).date()


def reopened(timeline: Timeline, first: int, zone: str) -> list[Span]:
    """The session's days that the steward has reopened, from that reopening on."""
    return [
        Span(_day(each.since, zone, is_end=False), _day(each.until, zone, is_end=True))
        for each in timeline.table.reopenings[first:]
    ]


def _day(moment: str | None, zone: str, *, is_end: bool) -> date:
    """Rounded outwards. A zone that is a bare offset takes two days more."""
    if moment is None:
        return END if is_end else BEGINNING
    at = datetime.fromisoformat(moment)
    if at.tzinfo:
        at = at.astimezone(ZoneInfo(zone)) if zone in _ZONES else at + timedelta(2 if is_end else -2)
    return at.date() + timedelta(is_end and at.time() != time())
