"""Hierarchy files in ARX's format: a line for each value, then its labels from the most specific up."""

import csv
import io
import unicodedata
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

from pgveil.publisher.domains import ANYTHING
from pgveil.publisher.errors import CannotPublish

_SEPARATORS = "\t;,"  # The earlier ones are less likely to be part of a label.

Line = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Hierarchy:
    path: Path
    lines: dict[int, Line]  # By line number. All are equally long, and leave out the final `*`.

    @property
    def height(self) -> int:
        """The levels between the values and `*`."""
        return len(next(iter(self.lines.values()))) - 1

    def ancestors(self, meaning: Callable[[str], Hashable]) -> dict[Hashable, Line]:
        """The labels above each value. Spellings with the same `meaning` are one value."""
        parents: dict[tuple[int, Hashable], tuple[str, int]] = {}
        for number, line in self.lines.items():
            for level, parent in enumerate(line[1:]):
                node = line[level] if level else meaning(line[0])
                known, where = parents.setdefault((level, node), (parent, number))
                if known != parent:
                    raise CannotPublish(
                        f'{self.path}: "{line[level]}" has two parents, '
                        f'"{known}" on line {where} and "{parent}" on line {number}'
                    )
        return {meaning(line[0]): line[1:] for line in self.lines.values()}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CannotPublish(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CannotPublish(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_hierarchy(path: Path) -> Hierarchy:
    text = unicodedata.normalize("NFC", read_text(path))
    if "\0" in text:
        raise CannotPublish(f"{path} holds a NUL character, which PostgreSQL's text cannot")
    try:
        readings = [_split(text, separator) for separator in _SEPARATORS]
    except csv.Error as error:
        raise CannotPublish(f"{path} is not a CSV file: {error}") from None
    lines = max(readings, key=lambda reading: sum(len(line) > 1 for line in reading.values()))
    if not any(len(line) > 1 for line in lines.values()):
        raise CannotPublish(f"{path} has no line such as value;group;*, with commas, semicolons or tabs")
    for number, line in lines.items():
        if "" in line[1:]:
            raise CannotPublish(f"{path}, line {number}: field {line.index('', 1) + 1} is empty")
    lines = {
        number: line[:-1] if line[1:] and line[-1] == ANYTHING else line for number, line in lines.items()
    }
    width = max(map(len, lines.values()))
    # A short branch keeps its last label until `*`.
    return Hierarchy(path, {number: line + line[-1:] * (width - len(line)) for number, line in lines.items()})


def _split(text: str, separator: str) -> dict[int, Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    lines = {}
    for record in reader:
        fields = [field.strip() for field in record]
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            lines[reader.line_num] = tuple(fields)
    return lines
