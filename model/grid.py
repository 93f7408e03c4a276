"""The public values among which a quantile is sought. The bounded SQL counts values in the grid's units."""

from dataclasses import dataclass
from enum import Enum, auto

# A coarse grid has every whole number of units up to 2 ** (COARSE_BITS + 1), and then steps of under 0.1%.
COARSE_BITS = 10

# A search for a minimum or maximum counts no further than this many people from the end.
MOST_PEOPLE_BEYOND = 4096


class Axis(Enum):
    NUMBERS = auto()
    DAYS = auto()  # Both since 2000. Their first and last values stand for the infinities.
    SECONDS = auto()


@dataclass(frozen=True, slots=True)
class Grid:
    axis: Axis
    low: float
    high: float
    decimals: int | None  # That no value has more of.
    is_fine: bool  # It tells apart all that a float8 does.

    @property
    def units_in_one(self) -> float:
        if self.axis is Axis.SECONDS and not self.is_fine:
            return 1 / 3600
        return 2.0**100 if self.decimals is None else 10.0**self.decimals
