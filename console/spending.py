"""What was spent in a period, by whom and on what."""

from collections import defaultdict
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import accumulate, zip_longest
from math import ceil
from typing import Literal

from pgveil.console import charts
from pgveil.console.blocks import Cell, Chart, Paragraph, Section, table
from pgveil.console.snapshot import Period, Row, Snapshot
from pgveil.console.wording import number

_DAY = timedelta(days=1)
_LEAST_POINTS, _MOST_POINTS = 3, 120
_NOTES = {
    "analyst": "It includes stored answers that someone else paid for first.",
    "table": "A statement counts in full for each table that it reads.",
}


def sections(snapshot: Snapshot, period: Period) -> list[Section]:
    first = snapshot.total(period).first
    if first is None:
        return [Section("Spend", [Paragraph("Nothing was charged in this period.", "quiet")])]
    end = max(first, min(period.until, snapshot.now))
    step = _step(first, end, snapshot.now)
    return [_section(snapshot, by, period, step, end) for by in ("analyst", "table")]


def _step(first: datetime, end: datetime, now: datetime) -> timedelta:
    if (now.date() - first.date()).days > 1:  # Older spend is summed up by the day.
        return _DAY * max(1, ceil((end - first) / _DAY / _MOST_POINTS))
    return timedelta(minutes=max(1, ceil((end - first) / timedelta(minutes=_MOST_POINTS))))


def _section(
    snapshot: Snapshot, by: Literal["analyst", "table"], period: Period, step: timedelta, end: datetime
) -> Section:
    title, rows = f"Spend by {by}", snapshot.spend(by, period, step)
    if not rows:
        return Section(title, [Paragraph("No charge in this period names a table.", "quiet")], half=True)
    bins: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        bins[row.name].append(row)
    rho = {name: sum((row.rho for row in own), Decimal()) for name, own in bins.items()}
    names = sorted(bins, key=lambda name: (-rho[name], name))
    start = rows[0].at
    span = start, max(rows[-1].at + step, start + step * max(_LEAST_POINTS, ceil((end - start) / step)))
    drawn = tuple(_line(snapshot, bins[name], step, *span) for name in names[: len(charts.COLOURS)])
    legend = [
        [
            Cell(name, colour=colour),
            Cell(f"{sum(row.charges for row in bins[name]):,}", "number"),
            Cell(number(rho[name]), "number"),
            Cell(number(epsilon), "number"),
        ]
        for name, epsilon, colour in zip_longest(
            names, snapshot.epsilons([rho[name] for name in names]), charts.COLOURS[: len(names)]
        )
    ]
    blocks = [
        Chart(charts.lines(drawn), f"ε spent over time, by {by}"),
        table([by.title(), "Charges", "ρ", "ε"], legend),
        Paragraph(
            f"Counted from the period's start. ε is a gauge here, and no guarantee. {_NOTES[by]}", "quiet"
        ),
    ]
    return Section(title, blocks, half=True)


def _line(
    snapshot: Snapshot, bins: list[Row], step: timedelta, start: datetime, end: datetime
) -> charts.Line:
    """It rises across each bin that has charges, and is flat in between."""
    points = [(start, 0.0)]
    for row, epsilon in zip(bins, snapshot.epsilons(list(accumulate(row.rho for row in bins))), strict=True):
        points += [(row.at, points[-1][1]), (row.at + step, float(epsilon))]
    return (*points, (end, points[-1][1]))
