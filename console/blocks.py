"""What pages and reports are made of. It holds plain text only, so no format can take it for markup."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Style = Literal["text", "number", "time", "code", "quiet", "good", "warn", "bad"]


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    style: Style = "text"
    share: float | None = None  # Drawn as a bar.
    colour: str | None = None  # Of its line in a chart.
    note: str = ""
    link: str = ""  # An address of the console.


@dataclass(frozen=True, slots=True)
class Paragraph:
    text: str
    style: Style = "text"
    link: str = ""
    kind: str = field(default="paragraph", init=False)


@dataclass(frozen=True, slots=True)
class Verdict:
    """The one thing that a reader must not miss."""

    text: str
    style: Style
    detail: str = ""
    kind: str = field(default="verdict", init=False)


@dataclass(frozen=True, slots=True)
class Steps:
    items: Sequence[str]
    kind: str = field(default="steps", init=False)


@dataclass(frozen=True, slots=True)
class Tiles:
    cells: dict[str, Cell]
    kind: str = field(default="tiles", init=False)


@dataclass(frozen=True, slots=True)
class Facts:
    """Each on a line, beside its label."""

    cells: dict[str, Cell]
    kind: str = field(default="facts", init=False)


@dataclass(frozen=True, slots=True)
class Chart:
    svg: str
    description: str
    kind: str = field(default="chart", init=False)


@dataclass(frozen=True, slots=True)
class TableBlock:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    kind: str = field(default="table", init=False)


Block = Paragraph | Verdict | Steps | Tiles | Facts | Chart | TableBlock


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    blocks: Sequence[Block]
    half: bool = False  # It shares a wide page with the next one.


def table(columns: Sequence[str], rows: Sequence[Sequence[Cell | str]], empty: str = "None.") -> Block:
    cells = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    return TableBlock(columns, cells) if rows else Paragraph(empty, "quiet")
