"""Hierarchy files in ARX's format: a line for each value, then its labels from the most specific up.

A title, a header or a note looks like any other line. So a line's faults count only once a value of the
column needs that line, which is for `matching.py` to find.
"""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from pgveil.publisher.domains import ANYTHING
from pgveil.publisher.errors import CannotPublish
from pgveil.publisher.sheets import Row, read_sheet

_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
_BRACKET = re.compile("[][(){}“”„]")
_FAILED_FORMULA = re.compile(r"#(N/A|NV|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|BEZUG!|WERT!)")
_FILL = "repeat the label on every line, or keep merged cells and save the file as .xlsx"


@dataclass(frozen=True, slots=True)
class Line:
    row: Row  # As it was written.
    value: str
    labels: tuple[str, ...]  # Without the final `*`.
    is_closed: bool  # It has the final `*`.
    blanks: int  # The empty cells that follow its labels.

    @property
    def number(self) -> int:
        return self.row.number

    def fault(self, most_labels: int, usual_labels: int) -> str | None:
        """What is wrong with it, beside lines that have so many labels."""
        if "" in self.labels:
            return f"field {self.labels.index('') + 2} is empty: {_FILL}"
        if not self.is_closed and (not self.labels or (self.blanks and len(self.labels) < most_labels)):
            return f'"{self.value}" lacks labels: {_FILL}. If it has no more, end the line with *'
        if self.row.dates - {0}:
            return "Excel has made a date of a label: format the column as text, and type the label again"
        if sum(len(_BRACKET.findall(label)) == 1 for label in self.labels) > 1 or (
            self.row.has_spaced_comma and len(self.labels) > usual_labels
        ):
            return f'a separator seems to cut a label in two, in {_listed(self.labels)}: put it in "quotes"'
        for place, label in enumerate(self.labels, 1):
            if _FAILED_FORMULA.fullmatch(label):
                return f'"{label}" is a formula that failed'
            if any(unicodedata.category(each) == "Cc" for each in label):
                return f"the label {label!r} has a control character"
            if label == ANYTHING and set(self.labels[place:]) - {ANYTHING}:
                return f"{_listed(self.labels[place:])} comes after *, which is the last label"
            if re.search(r"^\*\s*[;,|]|[;,|]\s*\*[;,|\s]*$", label):
                return f'"{label}" has a separator that the other lines do not use'
        return None


@dataclass(frozen=True, slots=True)
class Hierarchy:
    path: Path
    sheet: str | None
    lines: tuple[Line, ...]
    is_windows_1252: bool


def read_hierarchy(path: Path, sheet: str | None = None) -> Hierarchy:
    rows, is_windows_1252 = read_sheet(path, sheet)
    rows = [row._replace(cells=[tidy(cell) for cell in row.cells]) for row in rows]
    lines = tuple(map(_line, _values_first([row for row in rows if any(row.cells)])))
    if not any(line.labels or line.is_closed for line in lines):
        raise CannotPublish(f"{path} has no line such as value;group;*, with commas, semicolons or tabs")
    return Hierarchy(path, sheet, lines, is_windows_1252)


def tidy(text: str) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text).strip())


def _values_first(rows: list[Row]) -> list[Row]:
    """Without the empty columns of a margin, and turned round if `*` comes first."""
    margin = min((next(place for place, cell in enumerate(row.cells) if cell) for row in rows), default=0)
    rows = [
        row._replace(cells=row.cells[margin:], dates=frozenset(place - margin for place in row.dates))
        for row in rows
    ]
    starred = [row for row in rows if ANYTHING in row.cells]
    if len(starred) > len(rows) / 2 and all(row.cells[0] == ANYTHING != _filled(row)[-1] for row in starred):
        return [_turned(row) for row in rows]
    return rows


def _turned(row: Row) -> Row:
    cells = _filled(row)
    return row._replace(cells=cells[::-1], dates=frozenset(len(cells) - 1 - place for place in row.dates))


def _filled(row: Row) -> list[str]:
    """Up to the last cell that is not empty."""
    return row.cells[: max(place for place, cell in enumerate(row.cells, 1) if cell)]


def _line(row: Row) -> Line:
    value, *cells = _filled(row)
    labels = [" ".join(cell.split()) for cell in cells]
    blanks = len(row.cells) - 1 - len(labels)
    if ANYTHING not in labels or (labels[0] == ANYTHING != labels[-1]):
        return Line(row, value, tuple(labels), False, blanks)
    end = labels.index(ANYTHING)
    while labels[end + 1 : end + 2] == [ANYTHING]:
        end += 1
    # What follows is a remark, and may be a date.
    dates = frozenset(place for place in row.dates if place <= end)
    return Line(row._replace(dates=dates), value, tuple(labels[:end]), True, 0)


def _listed(labels: tuple[str, ...]) -> str:
    return ", ".join(f'"{label}"' for label in labels)
