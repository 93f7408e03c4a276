"""What a copy loses, and what risk it leaves."""

from dataclasses import dataclass

from pgveil.publisher.arrays import Ints
from pgveil.publisher.cells import Cells
from pgveil.publisher.recoding import SUPPRESSED, Recoding


@dataclass(frozen=True, slots=True)
class Risk:
    """The chance of naming a row's person, for someone who knows everybody's quasi-identifiers."""

    highest: float
    average: float
    alone: float  # The share of rows whose class has one person.

    @staticmethod
    def of(rows: Ints, people: Ints) -> "Risk":
        """From each class's counts."""
        shares = rows / rows.sum()
        return Risk(1 / int(people.min()), float(shares @ (1 / people)), float(shares[people == 1].sum()))


@dataclass(frozen=True, slots=True)
class Summary:
    rows: int  # In the copy.
    suppressed: int
    classes: int
    losses: tuple[float, ...]  # Each quasi-identifier's NCP. A suppressed row loses all.
    discernibility: int
    before: Risk
    after: Risk

    @property
    def ncp(self) -> float:
        return sum(self.losses) / len(self.losses)


def summarise(cells: Cells, recoding: Recoding) -> Summary:
    groups = recoding.classes - SUPPRESSED  # The suppressed cells are group 0.
    sizes, total = cells.rows_in(groups)[1:], int(cells.rows.sum())
    suppressed = total - int(sizes.sum())
    return Summary(
        rows=total - suppressed,
        suppressed=suppressed,
        classes=len(sizes),
        losses=tuple((recoding.losses(cells.rows) / total).tolist()),
        discernibility=int(sizes @ sizes) + suppressed * total,
        before=Risk.of(cells.rows, cells.people.distinct(len(cells)) if cells.people else cells.rows),
        after=Risk.of(sizes, cells.people_in(groups)[1:]),
    )
