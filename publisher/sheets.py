"""A file's rows of cells, from CSV or from Excel. It knows nothing of what the cells mean."""

import csv
import io
import re
import warnings
from datetime import date, time
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from pgveil.model.files import read_bytes, read_text
from pgveil.publisher.domains import ANYTHING
from pgveil.publisher.errors import CannotPublish

_SEPARATORS = "\t;,|"  # The earlier ones are less likely to be part of a label.
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Row(NamedTuple):
    number: int
    cells: list[str]
    dates: frozenset[int] = frozenset()  # The cells that Excel holds as a date or a time.
    has_spaced_comma: bool = False  # Its commas separate cells, and only some have a space after them.


class Sheet(NamedTuple):
    rows: list[Row]  # None is empty.
    is_windows_1252: bool = False


def read_sheet(path: Path, name: str | None) -> Sheet:
    """`name` chooses among a workbook's sheets."""
    content = read_bytes(path)
    if content.startswith(_OLD_EXCEL):
        raise CannotPublish(f"{path} is an old or encrypted Excel file: save it as .xlsx or CSV")
    if content.startswith(_ZIP):
        return Sheet(_excel_rows(path, content, name))
    if name:
        raise CannotPublish(f"{path} is not an .xlsx file, so it has no sheet: leave sheet out")
    text, is_windows_1252 = read_text(path)
    return Sheet(_csv_rows(path, text), is_windows_1252)


def _csv_rows(path: Path, text: str) -> list[Row]:
    separators = _SEPARATORS
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to say it.
        separators, text = declared[1], text[declared.end() - 1 :]
    try:
        readings = {separator: _split(text, separator) for separator in separators}
    except csv.Error as error:
        raise CannotPublish(f"{path} is not a CSV file, or has a quote that is not closed: {error}") from None
    separator = max(readings, key=lambda each: _fit(readings[each]))
    for row in readings[separator]:
        if any("\n" in cell and separator in cell for cell in row.cells):
            raise CannotPublish(f'{path}, line {row.number}: a quote (") is opened and not closed')
    return readings[separator]


def _split(text: str, separator: str) -> list[Row]:
    # A quote that is still open at the end takes in the last line that is added here, and shows by that.
    lines = io.StringIO(f"{text}\n{separator}").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, number = [], 1
    for cells in reader:
        if any(map(str.strip, cells)):
            unquoted = re.sub(r'"[^"]*"', "_", lines[number - 1].strip())
            spaced = separator == "," and ", " in unquoted and bool(re.search(r",\S", unquoted))
            rows.append(Row(number, cells, has_spaced_comma=spaced))
        number = reader.line_num + 1
    return rows


def _fit(rows: list[Row]) -> tuple[int, int, int]:
    """With the right separator `*` is a cell of its own, and quotes are around whole cells."""
    split = [row.cells for row in rows if len(row.cells) > 1]
    return (
        sum(ANYTHING in map(str.strip, cells) for cells in split),
        sum(not any(cell.count('"') % 2 for cell in cells) for cells in split),
        len(split),
    )


def _excel_rows(path: Path, content: bytes, name: str | None) -> list[Row]:
    import openpyxl  # Here, since it takes as long to load as all the rest.

    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it passes over.
            book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except (BadZipFile, KeyError, OSError, SyntaxError, TypeError, ValueError):
        raise CannotPublish(f"{path} is not an .xlsx file, or is damaged: save it as .xlsx or CSV") from None
    sheets = {sheet.title: _rows_of(sheet) for sheet in book.worksheets}
    shown = [
        sheet.title
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and any(map(_has_several_cells, sheets[sheet.title]))
    ]
    listing = ", ".join(f'"{title}"' for title in shown)
    if name and name not in sheets:
        raise CannotPublish(f'{path} has no sheet "{name}": it has {listing}')
    if not name and len(shown) > 1:
        raise CannotPublish(f'{path} has the sheets {listing}: beside hierarchy, name one with sheet = "..."')
    return sheets[name or shown[0]] if name or shown else []


def _has_several_cells(row: Row) -> bool:
    """A sheet of notes has no such row."""
    return len(set(filter(None, row.cells))) > 1


def _rows_of(sheet: Any) -> list[Row]:
    """Each cell of a merged block has the block's value."""
    merged = {
        place: sheet.cell(block.min_row, block.min_col)
        for block in sheet.merged_cells.ranges
        for place in block.cells
    }
    rows = []
    for number, stored in enumerate(sheet.iter_rows(), 1):
        cells = [merged.get((number, column), cell) for column, cell in enumerate(stored, 1)]
        texts = [_as_shown(cell.value, cell.number_format) for cell in cells]
        if any(map(str.strip, texts)):
            dates = frozenset(place for place, cell in enumerate(cells) if cell.value and cell.is_date)
            rows.append(Row(number, texts, dates))
    return rows


def _as_shown(value: object, number_format: str) -> str:
    """Dates are in ISO's form. Of a number's format, only the zeros in front of a code count."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            text = str(value) if isinstance(value, int) else f"{value:.15g}"
            return text.zfill(len(number_format)) if set(number_format) == {"0"} else text
        case date() | time():
            return str(value).removesuffix(" 00:00:00")
        case _:
            return str(value)
