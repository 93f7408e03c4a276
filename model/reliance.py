"""What the later steps of a statement take for granted about a release."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple


class Need(IntEnum):
    """From the least to the greatest."""

    BLANKS = auto()  # That what stands in for a withheld group be blank, unless none is withheld.
    MOST = auto()  # That most of the people be in groups that are shown.
    WHOLE = auto()  # That few of all the people be in withheld groups.
    PARTS = auto()  # That hardly anyone be, since they could all belong to one part of the answer.
    EVERY_GROUP = auto()  # That nobody be.
    SMALLEST = auto()  # Likewise, and no later step can ask less: the smallest groups were picked.
    NO_NOISE = auto()  # That its counts be exact.

    @property
    def for_large_groups(self) -> "Need":
        """What is left of it where only a group's size could make its absence matter."""
        return Need.PARTS if self is Need.EVERY_GROUP else self


class Use(Enum):
    """What the step does, in the words of a refusal."""

    TOTALS = "totals groups"
    RANKS = "ranks groups"
    COUNTS = "counts or averages groups"
    FILTERS = "filters by a list of groups"
    LOOKS_UP = "looks up an aggregate of each row's own group"
    LOOKS_ACROSS = "looks up an aggregate of other rows for each row"
    LISTS = "looks up an aggregate for each of its rows"
    NEGATES = "tests for the absence of a group"
    FILLS = "fills in for absent groups"
    EQUATES = "looks for values that equal a noisy figure"


class Reliance(NamedTuple):
    input: int
    need: Need
    use: Use
    advice: str = ""  # For the end of a refusal's hint.
