"""What the budget bought, and what would make it go further. No figure here is from a private row."""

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
    charges: int
    what: str
    call: str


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


def _savings(snapshot: Snapshot, period: Period, spent: Decimal) -> Section:
    savings = [
        _Saving(
            row.rho,
            row.charges,
            f"A longer time between fresh answers for {row.analyst}, who paid again for the same statements",
            f"pgveil.configure_analyst({_literal(row.analyst)}, 'refresh', '30 days')",
        )
        for row in snapshot.repeats(period)
    ]
    rows: list[list[Cell | str]] = [
        [
            saving.what,
            Cell(saving.call, "code"),
            Cell(f"{saving.charges:,}", "number"),
            Cell(number(saving.rho), "number"),
            _share(saving.rho, spent),
        ]
        for saving in sorted(savings, reverse=True)[:_MOST_ROWS]
    ]
    columns = ["Declaration", "How", "Charges", "Saves up to, ρ", "Of the spend"]
    listed = table(columns, rows, "Nothing was spent that a declaration would have saved.")
    return Section("What would have saved most", [listed])
