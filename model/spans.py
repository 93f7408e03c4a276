"""Spans of whole days on the session's clock, and the calendar's buckets in them."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from typing import NamedTuple

UNITS = ("day", "week", "month", "quarter", "year")
_MONTHS = {"month": 1, "quarter": 3, "year": 12}

# These stand for no start and no end, and are the edge of every bucket.
BEGINNING, END = date.min, date.max


def floor_to(day: date, unit: str) -> date:
    """The first day of its bucket."""
    if unit == "day" or day in (BEGINNING, END):
        return day
    if unit == "week":
        return day - timedelta(day.weekday())
    return date(day.year, day.month - (day.month - 1) % _MONTHS[unit], 1)


def after(day: date, unit: str) -> date:
    """The first day of the next bucket."""
    longest = {"day": 1, "week": 7}.get(unit) or 31 * _MONTHS[unit]
    return floor_to(floor_to(day, unit) + timedelta(longest), unit)


def ceil_to(day: date, unit: str) -> date:
    return day if floor_to(day, unit) == day else after(day, unit)


def nests(fine: str, coarse: str) -> bool:
    """Whether each bucket of the one lies in a single bucket of the other."""
    return fine in ("day", coarse) or (
        "week" not in (fine, coarse) and UNITS.index(fine) < UNITS.index(coarse)
    )


class Span(NamedTuple):
    start: date
    end: date  # The first day after it.
    unit: str | None = None  # Each of its buckets is measured apart. None: it is one block.
    # A span is *closed* if its rows are all there. Otherwise this names the tests that cut it short.
    limits: str | None = None

    @property
    def is_closed(self) -> bool:
        return self.limits is None

    def overlap(self, other: "Span") -> "Span | None":
        start, end = max(self.start, other.start), min(self.end, other.end)
        return self._replace(start=start, end=end) if start < end else None

    def labels(self) -> Iterator[date]:
        """The first day of each part that is measured apart. Requires: it has a start."""
        label = self.start
        while label < self.end:
            yield label
            label = after(label, self.unit) if self.unit else END


def without(spans: Sequence[Span], taken: Span) -> list[Span]:
    before = (each._replace(end=min(each.end, taken.start)) for each in spans)
    return sorted(
        (
            each
            for each in (*before, *(each._replace(start=max(each.start, taken.end)) for each in spans))
            if each.start < each.end
        ),
        key=lambda each: each.start,
    )
