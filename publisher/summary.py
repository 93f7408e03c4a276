"""What a copy loses, and what risk it leaves."""

from dataclasses import dataclass

from pgveil.publisher.arrays import Ints
from pgveil.publisher.frequencies import FrequencySet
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


def summarise(frequencies: FrequencySet, recoding: Recoding) -> Summary:
    groups = recoding.classes - SUPPRESSED  # The suppressed combinations are group 0.
    sizes, total = frequencies.rows_in(groups)[1:], int(frequencies.rows.sum())
    suppressed = total - int(sizes.sum())
    return Summary(
        rows=total - suppressed,
        suppressed=suppressed,
        classes=len(sizes),
        losses=tuple((recoding.losses(frequencies.rows) / total).tolist()),
        discernibility=int(sizes @ sizes) + suppressed * total,
        before=Risk.of(
            frequencies.rows,
            frequencies.people.distinct(len(frequencies)) if frequencies.people else frequencies.rows,
        ),
        after=Risk.of(sizes, frequencies.people_in(groups)[1:]),
    )
