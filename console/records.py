"""Search the ledger and the event log, a page at a time or as CSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from datetime import date, datetime
from typing import Any

from pgveil.console import changes
from pgveil.console.blocks import Cell
from pgveil.console.history import History
from pgveil.console.snapshot import Period, Row, Snapshot, open_snapshot
from pgveil.console.wording import count, moment, number, setting

EXPORTED_ROWS = 5000  # At a time.

_LAST_ID = 2**63 - 1
_SHOWN_CHARACTERS = 600
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")  # With their full-width forms.
# An altered row may have a time that Python cannot hold.
_TIME = "least(greatest(at, '1970-01-01Z'), '9000-01-01Z') AS at"
_LEDGER_ROWS = f"""
    SELECT id, {_TIME}, analyst, address, query, tables, kind, mechanisms, epsilon, rho, delta, reused_from,
           encode(hash, 'hex') AS hash, settles, weight, charges_all,
           nullif(periods, 'empty')::text AS periods,
           (SELECT id FROM pgveil._charges s WHERE s.settles = l.id) AS settled_by
    FROM pgveil._charges l"""
# A table is given by its name, with or without its schema.
_NAMES_TABLE = """EXISTS (SELECT FROM unnest(tables) AS name
                          WHERE %(table)s IN (name, substr(name, strpos(name, '.') + 1)))"""


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    heading: str
    note: str
    source: str  # It has the columns id, at, kind and tables.
    who: str
    text: str  # What a search for text looks through.
    kinds: tuple[str, ...]
    columns: tuple[str, ...]
    cells: Callable[[Row], list[Cell]]


@dataclass(frozen=True, slots=True)
class RecordSearch:
    text: str = ""
    who: str = ""
    table: str = ""
    kind: str = ""
    first: date | None = None
    last: date | None = None


@dataclass(frozen=True, slots=True)
class Page:
    rows: list[Row]  # The newest first.
    newer: int  # How many matches come before these.
    matches: int

    @property
    def has_older(self) -> bool:
        return self.newer + len(self.rows) < self.matches


def statement(query: str, note: str = "") -> Cell:
    if (more := len(query) - _SHOWN_CHARACTERS) > 0:
        note = f"{count(more, 'more character')} in the CSV. {note}"
    return Cell(query[:_SHOWN_CHARACTERS], "code", note=note)


def _names(names: list[Any]) -> str:
    return ", ".join(map(str, names))


def _charge(row: Row) -> list[Cell]:
    facts = [_names(row.tables), row.kind]
    facts += [f"reuses charge {row.reused_from}"] if row.reused_from else []
    return [
        Cell(str(row.id), "number", link=f"/ledger/{row.id}"),
        Cell(moment(row.at), "time"),
        Cell(row.analyst, note=row.address or ""),
        statement(row.query, " · ".join(filter(None, facts))),
        Cell(number(row.ceiling_rho), "number", note=f"ε = {number(row.epsilon)}" if row.epsilon else ""),
        Cell(number(row.rho), "number"),
    ]


def particulars(row: Row) -> dict[str, Cell]:
    """All of a row of the ledger, unrounded."""
    facts = {
        "When": Cell(moment(row.at)),
        "Analyst": Cell(row.analyst, note=row.address or ""),
        "Statement": Cell(row.query, "code"),
        "Tables": Cell(_names(row.tables)),
        "Kind": Cell(row.kind, note=_names(row.mechanisms)),
        "ε": Cell(setting(row.epsilon) if row.epsilon else "", note="The most that it was allowed."),
        "ρ": Cell(setting(row.rho)),
        "δ": Cell(setting(row.delta)),
        "Periods": Cell(row.periods or "", note=f"Each pays ρ times {row.weight}."),
        "Other periods": Cell("Each pays ρ" if row.charges_all else ""),
        "Settled by": _other_row(row.settled_by, "That row gives back what this one did not use."),
        "Settles": _other_row(row.settles, "This row gives back what that one did not use."),
        "Reuses": _other_row(row.reused_from, "So it counts for the analyst, and not for the database."),
        "Hash": Cell(row.hash, "code"),
    }
    return {label: cell for label, cell in facts.items() if cell.text}


def _other_row(number: int | None, meaning: str) -> Cell:
    return Cell(f"Row {number}" if number else "", note=meaning, link=f"/ledger/{number}")


def _in_plain_words(event: Row) -> Cell:
    revision = History([]).revision_of(event)
    words = changes.describe(revision)
    return Cell(f"{changes.subject(revision)}: {words}", note=event.message) if words else Cell(event.message)


def _event(row: Row) -> list[Cell]:
    is_trouble = row.kind in ("refusal", "rollback", "incident")
    return [
        Cell(moment(row.at), "time"),
        Cell(row.kind, "warn" if is_trouble else "text", note=row.sqlstate or ""),
        Cell(row.actor, note=row.address or ""),
        _in_plain_words(row) if row.kind == "policy" else Cell(row.message),
        statement(row.query or ""),
    ]


LEDGER = Record(
    "ledger",
    "The ledger: one row for each charge",
    "A statement reserves a ceiling before it reads, and a later row of the ledger gives back what it did "
    "not use. Its cost depends on its noisy figures, so only the ceiling is a guarantee for it alone.",
    f"""SELECT id, {_TIME}, analyst, address, query, tables, kind, mechanisms, epsilon, rho, delta,
               reused_from, (SELECT encode(hash, 'hex') FROM pgveil._charges c WHERE c.id = s.id) AS hash,
               ceiling_rho, settled_by
        FROM pgveil.statements s""",
    "analyst",
    "concat_ws(' ', query, analyst, address, kind)",
    ("counts", "sums", "quantiles", "vectors", "recorded"),
    ("Row", "When", "Analyst", "Statement", "Ceiling, ρ", "Cost, ρ"),
    _charge,
)
EVENTS = Record(
    "events",
    "Refusals, changes of policy and publications",
    "",
    """SELECT id, at, kind, actor, address, message, detail ->> 'sqlstate' AS sqlstate,
              detail ->> 'query' AS query, detail ->> 'times' AS times,
              pgveil._event_tables(kind, detail) AS tables, detail FROM pgveil.events""",
    "actor",
    "concat_ws(' ', message, query, actor, address, kind, sqlstate)",
    ("refusal", "policy", "publication", "incident", "rollback"),
    ("When", "Kind", "Who", "What", "Statement"),
    _event,
)


def ledger_row(snapshot: Snapshot, number: int) -> Row | None:
    return next(iter(snapshot.rows(f"{_LEDGER_ROWS} WHERE id = %(id)s", id=number)), None)


def hashed_row(snapshot: Snapshot, digits: str) -> Row | None:
    query = f"{_LEDGER_ROWS} WHERE starts_with(encode(hash, 'hex'), %(digits)s) LIMIT 1"
    return next(iter(snapshot.rows(query, digits=digits)), None)


def _matching(record: Record, search: RecordSearch) -> tuple[str, dict[str, Any]]:
    """A FROM and WHERE clause, and its values."""
    period = Period.of_days(search.first, search.last)
    conditions = {
        f"strpos(lower({record.text}), lower(%(text)s)) > 0": search.text,
        f"{record.who} = %(who)s": search.who,
        _NAMES_TABLE: search.table,
        "kind = %(kind)s": search.kind,
        "at >= %(since)s AND at < %(until)s": period != Period(),
    }
    where = " AND ".join(condition for condition, is_asked in conditions.items() if is_asked)
    return f"FROM ({record.source}) AS record WHERE {where or 'true'}", asdict(search) | asdict(period)


def find(
    snapshot: Snapshot,
    record: Record,
    search: RecordSearch,
    most: int,
    *,
    before: int | None,
    after: int | None,
) -> Page:
    """The matches next to an id, or else the newest. Rows that arrive meanwhile move no page."""
    matching, values = _matching(record, search)
    bounds = {"after": after, "before": _LAST_ID if before is None else before}
    nearest = "id < %(before)s ORDER BY id DESC" if after is None else "id > %(after)s ORDER BY id"
    query = f"SELECT * FROM (SELECT * {matching} AND {nearest} LIMIT {most}) AS page ORDER BY id DESC"
    rows = snapshot.rows(query, **values, **bounds)
    query = f"SELECT count(*) FILTER (WHERE id > %(top)s), count(*) AS matches {matching}"
    [(newer, matches)] = snapshot.rows(query, **values, top=rows[0].id if rows else _LAST_ID)
    return Page(rows, newer, matches)


def export(dsn: str, record: Record, search: RecordSearch) -> Iterator[str]:
    """All that matches. No connection is held between parts, so a slow reader costs the database nothing."""
    matching, values = _matching(record, search)
    query = f"SELECT * {matching} AND id < %(before)s ORDER BY id DESC LIMIT {EXPORTED_ROWS}"

    def read(before: int) -> tuple[list[str], list[Row]]:
        with open_snapshot(dsn) as snapshot:
            cursor = snapshot.connection.execute(query, values | {"before": before})
            return [column.name for column in cursor.description or ()], cursor.fetchall()

    fields, rows = read(_LAST_ID)
    yield "\ufeff" + _lines([fields, *rows])  # The mark tells spreadsheets that it is UTF-8.
    while len(rows) == EXPORTED_ROWS:
        _, rows = read(rows[-1].id)
        yield _lines(rows)


def _lines(rows: list[Row]) -> str:
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(map(_field, row) for row in rows)
    return out.getvalue()


def _field(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, list):
        value = _names(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
