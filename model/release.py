"""What the bounded SQL and the accountant agree on: a release's specification and its exact totals.

A person has one vector for each *part* (a count or a sum), with an entry for each group. The SQL puts that
vector in the *cell* of a logarithmic grid that its norm fits under, and divides it by the cell's edge.
The norm is L2, or L1 for Laplace noise. docs/guarantee.md has the argument.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

# People in more groups than this are left out.
MAX_GROUPS_PER_PERSON = 100_000

MAX_FIGURES = 100
MAX_ENTRIES_PER_PERSON = MAX_GROUPS_PER_PERSON * MAX_FIGURES  # In what one mechanism adds noise to.

# A vector whose norm is its cell's edge comes back with this norm.
UNIT = 2**30

# The most that one person moves a part's totals. The slack covers float error in the norm (under 2), and
# rounding each of up to MAX_ENTRIES_PER_PERSON totals to an integer (under 3163).
SENSITIVITY = UNIT + 4096

# The same in the L1 norm, where rounding can add 1 for each of a person's groups.
L1_SENSITIVITY = SENSITIVITY + MAX_GROUPS_PER_PERSON

# The lowest cell, which holds the vectors that are zero or as good as.
ZERO_CELL = -180

# Quantiles of numbers are sought among buckets whose edges are the powers of 2 to 1 / BUCKETS_PER_OCTAVE.
# Bucket 0 holds what is under 2 to the LEAST_OCTAVE in size, and negative buckets mirror the positive ones.
BUCKETS_PER_OCTAVE = 1024
LEAST_OCTAVE = -100

# A value as PostgreSQL prints it, in the database's encoding. None is NULL.
Value = bytes | None
Row = Sequence[Value]


def edge(cell: int) -> float:
    """The largest norm in a cell."""
    return float(2 ** (cell / 2))


class Mechanism(StrEnum):
    GAUSSIAN = "gaussian"
    LAPLACE = "laplace"


@dataclass(frozen=True, slots=True)
class Resolution:
    """What the statement's cost and settings allow the SQL to ask for. Public, like them."""

    spread: int  # Someone in t groups gives each the weight min(1, spread / sqrt(t)).
    fine: bool  # The noise is small enough to tell one row from none.
    mechanism: Mechanism = Mechanism.GAUSSIAN  # As the analyst asked.


@dataclass(frozen=True, slots=True)
class Part:
    label: str
    grid: range | None  # The cells that its bound is learned from.
    bound: float = 1  # Without a grid: proven by keys, or stated. Cells are then multiples of it.
    mechanism: Mechanism = Mechanism.GAUSSIAN  # Of every measure that it is in.


@dataclass(frozen=True, slots=True)
class Totals:
    """Parts that are scaled by one factor for each person, so that their ratios are weighted means.

    An entry is each part's cell, then each part's total.
    """

    parts: tuple[int, ...]
    as_vector: bool = False  # They share one bound on their joint norm, and so one mechanism.
    # One part, and each person in one group. An entry then ends with its people above zero less those below.
    clamped: bool = False


@dataclass(frozen=True, slots=True)
class Commonest:
    """As for Totals, with one count. It picks one value of the last key for each value of the others."""

    parts: tuple[int]


@dataclass(frozen=True, slots=True)
class DistinctValues:
    """An entry is a cell, and the number of values that someone first keeps under that bound."""

    parts: tuple[int]


@dataclass(frozen=True, slots=True)
class Search:
    fraction: float
    interpolate: bool
    descending: bool


@dataclass(frozen=True, slots=True)
class Quantiles:
    """An entry is a cell, a count and a bucket: the values of the people in that cell, by size."""

    parts: tuple[int]
    searches: tuple[Search, ...]
    logarithmic: bool  # Or else a bucket is a whole number.

    @property
    def bits(self) -> int:
        """Buckets lie in the signed range of this many bits."""
        return 19 if self.logarithmic else 25


Measure = Totals | Commonest | DistinctValues | Quantiles


class Noisy(NamedTuple):
    """One of the numbers that a measure gives for each group."""

    measure: int
    position: int = 0


@dataclass(frozen=True, slots=True)
class People:
    """The noisy count that selected the group. Only where each person is in one group."""


@dataclass(frozen=True, slots=True)
class Count:
    count: Noisy


@dataclass(frozen=True, slots=True)
class Sum:
    total: Noisy
    count: Noisy | None  # Of its values, to tell a sum of nothing from a sum of zero.
    decimals: int | None  # None: as many as the noise leaves meaningful.
    largest: float  # That the result's type can hold.


@dataclass(frozen=True, slots=True)
class Mean:
    total: Noisy
    count: Noisy
    centre: float = 0  # That was taken off each value.


@dataclass(frozen=True, slots=True)
class Moment:
    function: str  # As PostgreSQL names it: var_pop, corr, regr_slope and so on.
    sums: Mapping[str, Noisy]  # Of those it needs among n, x, y, xx, yy and xy.


@dataclass(frozen=True, slots=True)
class Quantile:
    value: Noisy
    decimals: int | None


@dataclass(frozen=True, slots=True)
class First:
    """The first of some constants that people clearly have."""

    candidates: tuple[tuple[Value, Noisy], ...]


Figure = People | Count | Sum | Mean | Moment | Quantile | First


@dataclass(frozen=True, slots=True)
class ReleaseSpec:
    min_group_size: int | None  # None: no GROUP BY, so always one row.
    max_groups: int  # That one person can be in.
    resolution: Resolution
    parts: tuple[Part, ...]
    measures: tuple[Measure, ...]
    figures: tuple[Figure, ...]
    remarks: tuple[str, ...] = ()  # For the notice.


@dataclass(frozen=True, slots=True, repr=False)
class ExactGroup:
    key: Row
    weight: int  # Of its people, in 1/UNIT. Less, if it is short of diversity.
    entries: Sequence[Sequence[Sequence[int]]]  # By measure.


@dataclass(frozen=True, slots=True, repr=False)
class ExactTotals:
    """Private. Only the accountant may look inside."""

    groups: Sequence[ExactGroup]  # Those that passed the HAVING.
    census: Mapping[tuple[int, int], int]  # People by part and cell, before the HAVING.
