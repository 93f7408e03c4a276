"""Divide a question's time into what is closed and what is not, and choose the buckets to buy."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

from pgveil.accountant.store.series import Pick, Series
from pgveil.model.domains import KeyValues
from pgveil.model.spans import BEGINNING, END, Span, after, ceil_to, floor_to, nests, without

# In days. A total over a window that may slide is bought in parts that the next day's window can use.
_BY_DAYS, _BY_MONTHS = 92, 400
_EARLIEST = date(1900, 1, 1)


@dataclass(frozen=True, slots=True)
class Window:
    """A question's time, on the session's clock."""

    start: datetime | None
    end: datetime | None
    lower: str  # Names for the tests that give those two.
    upper: str
    grain: str | None  # That it groups by.
    adds_up: bool  # Over time.
    moves: bool  # Its tests read the clock.
    closed_until: date

    @property
    def closed(self) -> Span:
        """Its whole closed days, or its whole closed buckets if those do not add up. It may be empty."""
        first = self.start.date() + timedelta(self.start.time() != time()) if self.start else BEGINNING
        past, unit = min(self.end.date() if self.end else END, self.closed_until), self._least_unit
        return Span(ceil_to(first, unit), floor_to(past, unit))

    @property
    def _least_unit(self) -> str:
        return "day" if self.adds_up or not self.grain else self.grain

    @property
    def head(self) -> Span | None:
        """What it has of the day or bucket that it starts in."""
        if not self.start or self.start == datetime.combine(self.closed.start, time()):
            return None
        return Span(self.start.date(), self.closed.start, None, self.lower)

    def tail(self, start: date) -> Span | None:
        if self.end and self.end <= datetime.combine(start, time()):
            return None
        end = self.end.date() + timedelta(self.end.time() != time()) if self.end else END
        return Span(start, end, self.grain, self.upper)

    @property
    def is_useful(self) -> bool:
        """Whether any of it can be kept. A figure that does not add up must then be all closed."""
        if self.closed.start >= self.closed.end:
            return False
        return self.adds_up or bool(self.grain) or not (self.head or self.tail(self.closed.end))

    @property
    def _is_live(self) -> bool:
        return self.moves or self.closed.end >= self.closed_until - timedelta(1)

    @property
    def _unit(self) -> str | None:
        """That its missing buckets are bought in."""
        if self.grain or not (self._is_live and self.adds_up and self.start):
            return self.grain
        days = (self.closed.end - self.closed.start).days
        return "day" if days <= _BY_DAYS else "month" if days <= _BY_MONTHS or self.moves else None

    def tail_start(self, missing: Sequence[Span]) -> date:
        """A running bucket is bought whole, again and again, unless days of it are at hand.

        That costs no more than buying each day of it, and leaves less noise once it has closed.
        """
        end = self.closed.end
        if not (self._is_live and self.adds_up and missing and missing[-1].end == end):
            return end
        units = [self._unit or "month", *(["month"] if self._unit in ("quarter", "year") else [])]
        return next((floor_to(end, unit) for unit in units if missing[-1].start <= floor_to(end, unit)), end)

    def to_buy(self, missing: Span) -> list[Span]:
        """Whole buckets, and what is left at either end."""
        if not (unit := self._unit):
            return [missing]
        first, past = min(ceil_to(missing.start, unit), missing.end), floor_to(missing.end, unit)
        past = max(first, past)
        ragged = "day" if self._is_live and self.adds_up else None
        parts = Span(missing.start, first, ragged), Span(first, past, unit), Span(past, missing.end, ragged)
        return [each for each in parts if each.start < each.end]


@dataclass(frozen=True, slots=True)
class Schedule:
    picks: Mapping[str, Sequence[Pick]]  # By number.
    to_buy: Sequence[Span]  # In order.
    lacking: Set[str]  # The numbers that any of those is for.
    grain: str | None

    def _spans(self) -> tuple[list[Span], list[Span]]:
        """That make up the number that has the fewest at hand: those, and the others."""
        held = [pick.span for pick in min(self.picks.values(), key=len)]
        return held, list(self.to_buy)

    @property
    def parts_per_figure(self) -> float:
        """About how many cells of time are added up."""
        labels = [label for spans in self._spans() for span in spans for label in _some_labels(span)]
        return len(labels) / (len({floor_to(each, self.grain) for each in labels}) if self.grain else 1)

    @property
    def is_mostly_held(self) -> bool:
        held, missing = (sum(len(_some_labels(span)) for span in spans) for spans in self._spans())
        return held > missing


def _some_labels(span: Span) -> list[date]:
    """Of a span with an open end, one stands for all."""
    if span.start == BEGINNING:
        return [span.end - timedelta(1)]
    return [span.start] if span.end == END else [*span.labels()]


def schedule(window: Window, numbers: Sequence[str], held: Sequence[Series]) -> Schedule:
    """Requires: `held` is in the order in which it was measured."""
    own = {name: [each for each in held if not name or name in each.table.rhos] for name in numbers}
    closed = window.closed
    missing = _merged([span for each in own.values() for span in _cover(closed, window, each)[1]])
    begun = (
        span for each in held for span in each.spans if _is_tail(span, window) and span.start >= closed.start
    )
    # What is closed and at hand stays as it is, so an earlier tail serves only for the days that are not.
    starts = [
        span.start
        for span in begun
        if span.start == closed.end
        or (missing and missing[-1].start <= span.start < closed.end == missing[-1].end)
    ]
    closed = closed._replace(end=starts[0] if starts else window.tail_start(missing))
    picks, gaps, ends, lacking = {}, list[Span](), set[Span](), set[str]()
    for name, series in own.items():
        picks[name], uncovered = _cover(closed, window, series)
        for end in filter(None, (window.head, window.tail(closed.end))):
            found = (
                Pick(each, span) for each in series for span in each.spans if _stands_for(span, end, window)
            )
            if pick := next(found, None):
                picks[name].append(pick)
            else:
                ends.add(end)
                lacking.add(name)
        gaps += uncovered
        lacking |= {name} if uncovered else set()
    to_buy = [*ends, *(span for gap in _merged(gaps) for span in window.to_buy(gap))]
    return Schedule(picks, sorted(to_buy, key=lambda span: span.start), lacking, window.grain)


def _merged(spans: Sequence[Span]) -> list[Span]:
    merged = list[Span]()
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def _is_tail(span: Span, window: Window) -> bool:
    tail = window.tail(span.start)
    return bool(tail and _stands_for(span, tail, window))


def _stands_for(span: Span, end: Span, window: Window) -> bool:
    """Of a head or a tail, which are cut short by the same tests."""
    if (span.start, span.end, span.limits) != (end.start, end.end, end.limits):
        return False
    return span.unit == end.unit or (
        window.adds_up and (not end.unit or bool(span.unit and nests(span.unit, end.unit)))
    )


def _cover(wanted: Span, window: Window, held: Sequence[Series]) -> tuple[list[Pick], list[Span]]:
    """The closed spans that make up what is wanted, and what they leave. The oldest win, and so stay."""
    picks, missing = list[Pick](), [wanted] if wanted.start < wanted.end else []
    for series in held:
        for span in (each for each in series.spans if each.is_closed):
            for gap in list(missing):
                if part := _part_of(span, gap, window):
                    picks.append(Pick(series, part))
                    missing = without(missing, part)
    return picks, missing


def _part_of(span: Span, gap: Span, window: Window) -> Span | None:
    """As much of the span as lies in the gap, in parts that each lie in one bucket of the grain."""
    grain = window.grain
    if not (part := span.overlap(gap)):
        return None
    if span.unit:
        part = part._replace(start=ceil_to(part.start, span.unit), end=floor_to(part.end, span.unit))
        fits = (not grain or nests(span.unit, grain)) if window.adds_up else span.unit == grain
        return part if fits and part.start < part.end else None
    if not window.adds_up:
        return span if span == window.closed and not grain else None
    is_in_bucket = not grain or (span.start != BEGINNING and span.end <= after(span.start, grain))
    return span if part == span and is_in_bucket else None


def labels_of(spans: Sequence[Span], position: int, today: date) -> KeyValues:
    """The values of a piece's last key. Rows after today are left to the threshold."""
    labels = list[date]()
    for span in spans:
        if span.unit and span.start == BEGINNING:
            span = span._replace(start=floor_to(_EARLIEST, span.unit))
        labels += (
            span._replace(end=max(today, span.start) + timedelta(1)).labels()
            if span.end == END
            else span.labels()
        )
    is_open = bool(spans[0].unit) and spans[0].start == BEGINNING
    is_complete = not is_open and not (spans[-1].unit and spans[-1].end == END)
    return KeyValues((position,), [(each.isoformat().encode(),) for each in labels], is_open, is_complete)
