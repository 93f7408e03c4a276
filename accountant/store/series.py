"""What a table of some spans of time has for one question."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import inf, log2, prod
from statistics import median
from typing import NamedTuple

from pgveil.accountant.estimates.history import History
from pgveil.accountant.estimates.margins import margin
from pgveil.accountant.measurements import NoisyHistogram
from pgveil.accountant.store.combining import added, decimals_of, overlap, overlapping, rounded, together
from pgveil.accountant.store.spreading import is_far_noisier, own_share
from pgveil.accountant.store.tables import Cell, Gap, Table, Timed
from pgveil.model.question import Adding, Key, Question
from pgveil.model.release import Value
from pgveil.model.spans import END, Span, without

LABEL = "label"  # The axis that has the first day of each part of a table's spans.

_ABOUT_AS_LARGE = 0.8


class Pin(NamedTuple):
    """The values of an axis that some of a question's tests ask for."""

    values: Sequence[Value]
    tests: frozenset[str]


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    table: Table
    timed: Timed
    cells: Mapping[Value, Mapping[Key, Cell]]  # By label, and then by the question's other axes.
    gap: Gap
    is_poor: bool  # Its bound is too high for these rows, so they must be measured by themselves.
    spans: Sequence[Span] = ()  # That may be used.


class Pick(NamedTuple):
    series: Series
    span: Span


def series_in(table: Table, rows: Question, pins: Mapping[str, Pin], worst_error: float) -> Series | None:
    """None unless it is of the question's rows. `rows` is the question, without its time."""
    places = {axis.name: at for at, axis in enumerate(table.axes)}
    own = [LABEL, *(axis.name for axis in rows.axes)]
    asked = {
        name: pin.values for name, pin in pins.items() if name in places and not pin.tests <= table.tests
    }
    if not table.timed or places.keys() != {*own, *asked}:
        return None
    if table.tests.union(*(pins[name].tests for name in asked)) != rows.tests:
        return None
    wanted = {(name, value) for name, values in asked.items() for value in values}
    gap = next((each for each in table.gaps if each.pins is not None and {*each.pins} <= wanted), None)
    if not gap:
        return None
    cells = _cells_with(table, wanted)
    parts = defaultdict[Key, list[Cell]](list)
    for key, cell in cells.items():
        parts[tuple(key[places[name]] for name in own)].append(cell)
    listed = prod(len(values) for name, values in asked.items() if name not in own)
    if any(len(each) < listed for each in parts.values()):
        return None
    merged = {key: _merged(each, rows) for key, each in parts.items()}
    is_spread, first = len(gap.pins or ()) < len(asked), {*table.timed.asked}
    is_poor = listed > 1 and not _adds_up(parts.values(), rows)
    if (
        wanted != first
    ):  # A closed bucket is never topped up, so a sibling's must be about as good as its own.
        is_large = bool(first) and _people(merged) >= _ABOUT_AS_LARGE * _people(_cells_with(table, first))
        if not (table.timed.is_full or is_large):
            return None
        is_poor |= (
            is_spread and _typical_error(merged) > worst_error and is_far_noisier(cells.values(), table.rhos)
        )
    by_label = defaultdict[Value, dict[Key, Cell]](dict)
    for (label, *others), cell in merged.items():
        by_label[label][tuple(others)] = cell
    if is_spread:
        gap = gap._replace(
            people=own_share(gap.people, cells.values(), _cells_with(table, {*(gap.pins or ())}).values())
        )
    return Series(table, table.timed, dict(by_label), gap, is_poor)


def _cells_with(table: Table, pins: Set[tuple[str, Value]]) -> dict[Key, Cell]:
    """Those that have one of the values of each axis that is pinned."""
    pinned = [(at, axis.name) for at, axis in enumerate(table.axes) if axis.name in dict(pins)]
    return {
        key: cell for key, cell in table.cells.items() if all((name, key[at]) in pins for at, name in pinned)
    }


def _merged(cells: Sequence[Cell], question: Question) -> Cell:
    if len(cells) == 1:
        return cells[0]
    decimals, numbers = decimals_of(question), {}
    for name, adding, _ in (each for each in question.numbers.values() if each.name in cells[0].numbers):
        parts = [rounded(cell.numbers[name], decimals.get(name)) for cell in cells]
        numbers[name] = overlapping(parts) if adding is Adding.AT_MOST else added(parts)
    return together(cells, numbers)


def _adds_up(parts: Iterable[Sequence[Cell]], question: Question) -> bool:
    """Counts of people do, where those who may be in two cells are few beside the noise."""
    if any(each.adding not in (Adding.ALL, Adding.AT_MOST) for each in question.numbers.values()):
        return False
    counts = {each.name for each in question.numbers.values() if each.adding is Adding.AT_MOST}
    figures = [
        [cell.numbers[name] for cell in cells]
        for cells in parts
        for name in counts & cells[0].numbers.keys()
        if any(cell.is_shown for cell in cells)
    ]
    return median([overlap(each) - added(each).estimate.sigma for each in figures] or [0]) <= 0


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
