"""What a table of some spans of time has for one question."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, log2
from statistics import median
from typing import NamedTuple

from pgveil.accountant.estimates.history import History
from pgveil.accountant.estimates.margins import margin
from pgveil.accountant.measurements import NoisyHistogram
from pgveil.accountant.store.tables import Cell, Gap, Table, Timed
from pgveil.model.question import Axis, Key
from pgveil.model.release import Value
from pgveil.model.spans import END, Span, without

LABEL = "label"  # The axis that has the first day of each part of a table's spans.

_ABOUT_AS_LARGE = 0.8


class Pin(NamedTuple):
    """The one value of an axis that some of a question's tests ask for."""

    value: Value
    tests: frozenset[str]


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    table: Table
    timed: Timed
    cells: Mapping[Value, Mapping[Key, Cell]]  # By label, and then by the question's other axes.
    gap: Gap
    spans: Sequence[Span] = ()  # That may be used.


class Pick(NamedTuple):
    series: Series
    span: Span


def series_in(
    table: Table, tests: frozenset[str], axes: Sequence[Axis], pins: Mapping[str, Pin], worst_error: float
) -> Series | None:
    """None unless it is of the question's rows. `tests` and `axes` are the question's, but for its time."""
    places, own = (
        {axis.name: at for at, axis in enumerate(table.axes)},
        {LABEL, *(axis.name for axis in axes)},
    )
    lifted = places.keys() - own
    if not (table.timed and own <= places.keys() and lifted <= pins.keys()):
        return None
    if table.tests.union(*(pins[name].tests for name in lifted)) != tests:
        return None

    def cells_with(values: Mapping[str, Value]) -> dict[Key, Cell]:
        wanted = [(places[name], value) for name, value in values.items()]
        return {
            key: cell for key, cell in table.cells.items() if all(key[at] == value for at, value in wanted)
        }

    asked, first = {name: pins[name].value for name in lifted}, dict(table.timed.asked)
    cells = cells_with(asked)
    gap = next((each for each in table.gaps if each.pins is not None and {*each.pins} <= asked.items()), None)
    if not gap:
        return None
    if asked != first:  # A closed bucket is never topped up, so a sibling's must be about as good as its own.
        is_large = bool(first) and _people(cells) >= _ABOUT_AS_LARGE * _people(cells_with(first))
        is_spread = len(gap.pins or ()) < len(asked)
        if not (table.timed.is_full or is_large) or (is_spread and _typical_error(cells) > worst_error):
            return None
    by_label = defaultdict[Value, dict[Key, Cell]](dict)
    for key, cell in cells.items():
        by_label[key[places[LABEL]]][tuple(key[places[axis.name]] for axis in axes)] = cell
    return Series(table, table.timed, dict(by_label), gap)


def _people(cells: Mapping[Key, Cell]) -> float:
    return sum(cell.people for cell in cells.values() if cell.is_shown)


def _typical_error(cells: Mapping[Key, Cell]) -> float:
    estimates = [each.estimate for cell in cells.values() if cell.is_shown for each in cell.numbers.values()]
    errors = (margin((1, each)) / (abs(each.value) or 1) if each.is_usable else inf for each in estimates)
    return median([*errors] or [inf])


def with_spans(series: Series, reopened: Sequence[Span], *, is_current: bool) -> Series:
    """Those that still stand. A span that is not closed serves only for its refresh period."""
    spans = [each for each in series.timed.spans if each.is_closed or (is_current and not reopened)]
    for taken in reopened:
        spans = without([each for each in spans if each.unit or not each.overlap(taken)], taken)
    return replace(series, spans=spans)


def history_of(held: Sequence[Series], number: str, spans: Sequence[Span], grid: range) -> History:
    """The latest histograms of a number. Requires: `held` is in the order in which it was measured."""
    latest = dict[bool, NoisyHistogram]()
    for series in held:
        histogram = series.table.histograms.get((series.gap.pins or (), number))
        if histogram and histogram.grid == grid:
            latest[_lengths(series.timed.spans) == _lengths(spans)] = histogram
    return History(latest.get(True), latest.get(False))


def _lengths(spans: Sequence[Span]) -> list[tuple[int | None, bool]]:
    """Roughly, so that all months are alike."""
    return [
        (None if each.end == END else round(log2((each.end - each.start).days) + 0.3), each.is_closed)
        for each in spans
    ]
