"""Search the ledger and the event log, a page at a time or as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import date, datetime

from pgveil.console.blocks import Cell
from pgveil.console.snapshot import Period, Row, Snapshot, open_snapshot
from pgveil.console.wording import count, moment, number

EXPORTED_ROWS = 5000  # At a time.
SEARCHED_ROWS = 200_000  # For each page, so that a word that is nowhere does not take long to miss.

_SHOWN_CHARACTERS = 600
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")  # With their full-width forms.


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    source: str  # It has the columns id and at.
    who: str
    text: str  # What a search looks through.
    columns: tuple[str, ...]
    cells: Callable[[Row], list[Cell]]


@dataclass(frozen=True, slots=True)
class RecordSearch:
    text: str = ""
    analyst: str = ""
    first: date | None = None
    last: date | None = None
    before: int = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Page:
    fields: list[str]
    rows: list[Row]
    before: int | None  # Where the next page starts.
    is_cut_short: bool = False


def _statement(query: str, note: str = "") -> Cell:
    if (more := len(query) - _SHOWN_CHARACTERS) > 0:
        note = f"{count(more, 'more character')} in the CSV. {note}"
    return Cell(query[:_SHOWN_CHARACTERS], "code", note=note)


def _charge(row: Row) -> list[Cell]:
    facts = [", ".join(row.tables), row.kind, ", ".join(row.mechanisms)]
    facts += [f"reuses charge {row.reused_from}"] if row.reused_from else []
    return [
        Cell(str(row.id), "number"),
        Cell(moment(row.at), "time"),
        Cell(row.analyst, note=row.address or ""),
        _statement(row.query, " · ".join(filter(None, facts))),
        Cell(number(row.epsilon) if row.epsilon else "", "number"),
        Cell(number(row.rho), "number"),
    ]


def _event(row: Row) -> list[Cell]:
    return [
        Cell(moment(row.at), "time"),
        Cell(
            row.kind,
            "warn" if row.kind in ("refusal", "rollback", "incident") else "text",
            note=row.sqlstate or "",
        ),
        Cell(row.actor, note=row.address or ""),
        Cell(row.message),
        _statement(row.query or ""),
    ]


LEDGER = Record(
    "ledger",
    """SELECT id, at, analyst, address, query, tables, kind, mechanisms, epsilon, rho, delta, reused_from,
              encode(hash, 'hex') AS hash FROM pgveil._charges""",
    "analyst",
    "concat_ws(' ', query, analyst, address, kind, tables)",
    ("Charge", "When", "Analyst", "Statement", "ε", "ρ"),
    _charge,
)
EVENTS = Record(
    "events",
    """SELECT id, at, kind, actor, address, message, detail ->> 'sqlstate' AS sqlstate,
              detail ->> 'query' AS query, detail ->> 'times' AS times FROM pgveil.events""",
    "actor",
    "concat_ws(' ', message, query, actor, address, kind, sqlstate)",
    ("When", "Kind", "Who", "What", "Statement"),
    _event,
)


def find(snapshot: Snapshot, record: Record, search: RecordSearch, most: int) -> Page:
    """The newest matches."""
    period = Period.of_days(search.first, search.last)
    values = asdict(search) | asdict(period)
    candidates = f"""
        SELECT * FROM ({record.source}) AS record
        WHERE id < %(before)s {"AND at >= %(since)s AND at < %(until)s" if period != Period() else ""}
              {f"AND {record.who} = %(analyst)s" if search.analyst else ""}
        ORDER BY id DESC"""
    matches = f"strpos(lower({record.text}), lower(%(text)s)) > 0" if search.text else "true"
    cursor = snapshot.connection.execute(
        f"SELECT * FROM ({candidates} LIMIT {SEARCHED_ROWS}) AS newest "
        f"WHERE {matches} ORDER BY id DESC LIMIT {most + 1}",
        values,
    )
    fields, rows = [column.name for column in cursor.description or ()], cursor.fetchall()
    if len(rows) > most:
        return Page(fields, rows[:most], rows[most - 1].id)
    beyond = f"SELECT id FROM ({candidates}) AS older OFFSET {SEARCHED_ROWS} LIMIT 1"
    if search.text and (unread := snapshot.rows(beyond, **values)):
        return Page(fields, rows, unread[0].id + 1, is_cut_short=True)
    return Page(fields, rows, None)


def export(dsn: str, record: Record, search: RecordSearch) -> Iterator[str]:
    """All that matches. No connection is held between parts, so a slow reader costs the database nothing."""

    def read(before: int) -> Page:
        with open_snapshot(dsn) as snapshot:
            return find(snapshot, record, replace(search, before=before), EXPORTED_ROWS)

    page = read(search.before)
    yield "\ufeff" + _lines([page.fields, *page.rows])  # The mark tells spreadsheets that it is UTF-8.
    while page.before is not None:
        page = read(page.before)
        yield _lines(page.rows)


def _lines(rows: list[Row]) -> str:
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(map(_field, row) for row in rows)
    return out.getvalue()


def _field(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list):
        value = ", ".join(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
