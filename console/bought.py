"""What the budget bought, and what would make it go further. No figure here is from a private row."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple
from urllib.parse import urlencode

from pgveil.console import records
from pgveil.console.blocks import Cell, Paragraph, Section, Tiles, table
from pgveil.console.snapshot import Period, Row, Snapshot
from pgveil.console.wording import count, listing, number, percent

_MOST_ROWS = 10


class _Saving(NamedTuple):
    rho: Decimal
    times: int
    what: Cell
    how: Cell


def sections(snapshot: Snapshot, period: Period) -> list[Section]:
    dearest = snapshot.dearest_statements(period, _MOST_ROWS)
    spent = dearest[0].all_rho if dearest else Decimal()
    return [_answers(snapshot.answers(period)), _savings(snapshot, period, spent), _dearest(dearest, spent)]


def _share(part: Decimal | int, whole: Decimal | int, note: str = "") -> Cell:
    share = min(1, float(part / whole))
    return Cell(percent(share), share=share, note=note)


def _answers(analysts: list[Row]) -> Section:
    title = "Where answers came from"
    free, shared, measured = (
        sum(getattr(row, way) for row in analysts) for way in ("free", "shared", "measured")
    )
    if not (answers := free + shared + measured):
        return Section(title, [Paragraph("No private answer was given in this period.", "quiet")])
    tiles = {
        "Private answers": Cell(f"{answers:,}"),
        "From the store, free": _share(free, answers, count(free, "answer")),
        "From another's purchase": _share(shared, answers, count(shared, "answer")),
        "Newly measured": _share(measured, answers, count(measured, "answer")),
    }
    rows: list[list[Cell | str]] = [
        [
            Cell(row.analyst, link=f"/ledger?{urlencode({'who': row.analyst})}"),
            *(Cell(f"{each:,}", "number") for each in (row.free, row.shared, row.measured)),
            _share(row.free, row.free + row.shared + row.measured),
        ]
        for row in analysts
    ]
    note = (
        "A free answer is made from measurements that the analyst has already paid for. Another's purchase "
        "costs the analyst, but not the database."
    )
    columns = ["Analyst", "Free", "From another's", "Measured", "Share that was free"]
    return Section(title, [Tiles(tiles), table(columns, rows), Paragraph(note, "quiet")])


def _dearest(statements: list[Row], spent: Decimal) -> Section:
    rows: list[list[Cell | str]] = [
        [
            records.statement(row.query, listing(row.analysts)),
            Cell(f"{row.charges:,}", "number", link=f"/ledger?{urlencode({'q': row.query[:500]})}"),
            Cell(number(row.rho), "number"),
            _share(row.rho, spent),
        ]
        for row in statements
    ]
    listed = table(
        ["Statement", "Charges", "Cost, ρ", "Of the spend"], rows, "Nothing was charged in this period."
    )
    return Section("The statements that cost most", [listed])


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _possible_savings(snapshot: Snapshot, period: Period) -> Iterator[_Saving]:
    for row in snapshot.repeats(period):
        call = f"pgveil.configure_analyst({_literal(row.analyst)}, 'refresh', '30 days')"
        why = "They paid again for the same statements on later days. Their answers would then be older."
        yield _Saving(
            row.rho, row.charges, Cell(f"A longer refresh for {row.analyst}", note=why), Cell(call, "code")
        )
    of_columns = snapshot.savings(period)
    ranges = {each.name: each.ranges or {} for each in snapshot.tables} if of_columns else {}
    for row in (row for row in of_columns if row.table in ranges):
        name = f"{row.table}.{row.column}"
        if row.declaration == "values":
            what = Cell(
                f"Known values of {name}", note="Finding its groups cost more than the figures needed."
            )
            why = "With pgveil.set_values smaller groups appear, but other values are still looked for."
            how = Cell("Make it an enum, or give it a foreign key to a public table", note=why)
            yield _Saving(row.rho, row.reads, what, how)
        elif row.column not in ranges[row.table]:
            what = Cell(f"A range for {name}", note="Its bounds had to be learned. A wide range saves less.")
            call = f"pgveil.set_range({_literal(row.table)}, {_literal(row.column)}, LOW, HIGH)"
            yield _Saving(row.rho, row.reads, what, Cell(call, "code"))


def _savings(snapshot: Snapshot, period: Period, spent: Decimal) -> Section:
    savings = sorted(_possible_savings(snapshot, period), key=lambda saving: -saving.rho) if spent else []
    rows: list[list[Cell | str]] = [
        [
            each.what,
            each.how,
            Cell(f"{each.times:,}", "number"),
            Cell(number(each.rho), "number"),
            _share(each.rho, spent),
        ]
        for each in savings[:_MOST_ROWS]
    ]
    columns = ["Declaration", "How", "Times", "Could save, ρ", "Of the spend"]
    listed = table(columns, rows, "Nothing was spent that a declaration would have saved.")
    note = (
        "These are estimates, from the ledger and noisy values, and they can overlap. Declare what you "
        "know of a column without looking at its rows: analysts learn what you declare."
    )
    return Section("What would have saved most", [listed, Paragraph(note, "quiet")] if rows else [listed])
