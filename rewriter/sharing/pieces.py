"""A release for some spans of another's time. Its last key labels each part by its first day."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta

from pgveil.model.spans import BEGINNING, END, Span, ceil_to, floor_to
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Constant, Expr, Filter, OutputAggregate, Release, Values, written
from pgveil.rewriter.scalar.calls import call, cast
from pgveil.rewriter.sharing.buckets import UNITS, Bucket
from pgveil.rewriter.sharing.naming import Naming
from pgveil.rewriter.sharing.rows import joined
from pgveil.rewriter.sharing.timeline import Timeline
from pgveil.rewriter.types import BOOL, Type

_DATE, _TIMESTAMP = Type("date"), Type("timestamp")


class Piece:
    """Requires: the spans are in order, and none overlaps another."""

    def __init__(
        self, naming: Naming, timeline: Timeline, spans: Sequence[Span], aggregates: Sequence[OutputAggregate]
    ) -> None:
        self._moment, self._spans, self._days = timeline.moment, spans, dict[Constant, bytes]()
        whole, is_limited = naming.release, bool(timeline.lower or timeline.upper)
        keys = [key for at, key in enumerate(whole.keys or ()) if at not in timeline.keys]
        rows, takes_nulls = whole.rows, spans[-1].end == END and not is_limited and timeline.moment.nullable
        for test in self._tests(takes_nulls=takes_nulls):
            rows = Filter(rows, test)
        label = self._label()
        is_own = isinstance(label, Constant) or naming.is_of_person(timeline.moment)
        self.release: Release = replace(
            whole,
            rows=rows,
            keys=(*keys, label),
            aggregates=tuple(aggregates),
            margins=(),
            one_group_each=whole.one_row_each or (is_own and all(map(naming.is_of_person, keys))),
        )
        self.keys_alone = replace(self.release, keys=tuple(keys), aggregates=())
        self.values: Values = {**naming.values, **self._days}

    def _day(self, day: date, kind: Type = _DATE) -> Constant:
        constant = Constant(f"'{day}'::{kind.sql}", kind)
        self._days[constant] = day.isoformat().encode()
        return constant

    def _compared(self, operator: str, day: date) -> Expr:
        """The source reads a midnight in the session's zone."""
        return call(operator, self._moment, self._day(day, self._moment.type.bare))

    def _within(self, start: date, end: date) -> list[Expr]:
        ends = ((">=", start), ("<", end))
        return [self._compared(operator, day) for operator, day in ends if day not in (BEGINNING, END)]

    def _tests(self, *, takes_nulls: bool) -> list[Expr]:
        """An index on the moment can serve them."""
        runs = list[tuple[date, date]]()
        for span in self._spans:
            runs.append((runs.pop()[0] if runs and runs[-1][1] == span.start else span.start, span.end))
        if runs == [(BEGINNING, END)]:
            return []
        ways = [joined(Form.AND, self._within(*run)) for run in runs]
        if takes_nulls:
            return [joined(Form.OR, [*ways, written("IS NULL", "{0} IS NULL", (self._moment,), BOOL)])]
        return [*self._within(runs[0][0], runs[-1][1]), *([joined(Form.OR, ways)] if runs[1:] else [])]

    def _label(self) -> Expr:
        *earlier, last = (part for span in self._spans for part in self._with_ends_apart(span))
        if not earlier:
            return self._label_in(last)
        labels = [self._label_in(span) for span in earlier]
        tests = [self._compared("<", span.end) for span in earlier]
        arms = " ".join(f"WHEN {{{len(labels) + at}}} THEN {{{at}}}" for at in range(1, len(labels) + 1))
        return written(
            Form.CASE, f"CASE {arms} ELSE {{0}} END", (self._label_in(last), *labels, *tests), _DATE
        )

    def _label_in(self, span: Span) -> Expr:
        if not span.unit or (span.start != BEGINNING and span.end != END and len([*span.labels()]) == 1):
            return self._day(span.start)
        if span.unit == "day":
            return Bucket(self._moment, "day").key
        return cast(call("date_trunc", UNITS[span.unit], cast(self._moment, _TIMESTAMP)), _DATE)

    def _with_ends_apart(self, span: Span) -> list[Span]:
        """So that no row's label lies outside its span.

        It could before a start in the middle of a bucket, or at an end where clocks go back at midnight.
        """
        if not span.unit:
            return [span]
        first = min(ceil_to(span.start, span.unit), span.end)
        last = span.end
        if span.end != END and self._moment.type.kind == "timestamptz":
            last = max(first, floor_to(span.end - timedelta(1), span.unit))
        parts = Span(span.start, first), Span(first, last, span.unit), Span(last, span.end)
        return [each for each in parts if each.start < each.end]
