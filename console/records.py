"""Search the ledger and the event log, a page at a time or as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from datetime import date, datetime

from pgveil.console.blocks import Cell
from pgveil.console.books import Books, Period, Row
from pgveil.console.wording import count, moment, number

PAGE_ROWS = 50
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
class Search:
    text: str = ""
    analyst: str = ""
    first: date | None = None
    last: date | None = None
    before: int = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Page:
    rows: list[list[Cell]]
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
        Cell(row.kind, "warn" if row.kind in ("refusal", "rollback") else "text", note=row.sqlstate or ""),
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


def _parts(record: Record, search: Search) -> tuple[str, str, dict[str, object]]:
    """The candidates from the newest on, the test of their text, and the values for both."""
    period = Period.of_days(search.first, search.last)
    candidates = f"""
        SELECT * FROM ({record.source}) AS record
        WHERE id < %(before)s {"AND at >= %(since)s AND at < %(until)s" if period != Period() else ""}
              {f"AND {record.who} = %(analyst)s" if search.analyst else ""}
        ORDER BY id DESC"""
    matches = f"strpos(lower({record.text}), lower(%(text)s)) > 0" if search.text else "true"
    return candidates, matches, asdict(search) | asdict(period)


def page(books: Books, record: Record, search: Search) -> Page:
    candidates, matches, values = _parts(record, search)
    query = f"""SELECT * FROM ({candidates} LIMIT {SEARCHED_ROWS}) AS newest
                WHERE {matches} ORDER BY id DESC LIMIT {PAGE_ROWS + 1}"""
    found = books.rows(query, **values)
    rows = [record.cells(row) for row in found[:PAGE_ROWS]]
    if len(found) > PAGE_ROWS:
        return Page(rows, found[PAGE_ROWS - 1].id)
    if search.text:
        for unread in books.rows(
            f"SELECT id FROM ({candidates}) AS c OFFSET {SEARCHED_ROWS} LIMIT 1", **values
        ):
            return Page(rows, unread.id + 1, is_cut_short=True)
    return Page(rows, None)


def export(books: Books, record: Record, search: Search) -> Iterator[str]:
    """All that matches. The byte order mark tells spreadsheets that it is UTF-8."""
    candidates, matches, values = _parts(record, search)
    with books.connection.cursor("export") as cursor:
        cursor.execute(f"SELECT * FROM ({candidates}) AS c WHERE {matches} ORDER BY id DESC", values)
        yield "\ufeff" + _lines([[column.name for column in cursor.description or ()]])
        while rows := cursor.fetchmany(2000):
            yield _lines(rows)


def _lines(rows: list[Row]) -> str:
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(map(_field, row) for row in rows)
    return out.getvalue()


def _field(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list):
        value = ", ".join(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
