"""What the bounded SQL and the accountant agree on: a release's specification and its exact totals.

A person has one vector for each *part* (a count or a sum), with an entry for each group. The SQL puts that
vector in the *cell* of a logarithmic grid that its L2 norm fits under, and divides it by the cell's edge.
docs/guarantee.md has the argument.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# People in more groups than this are left out.
MAX_GROUPS_PER_PERSON = 100_000

# A vector whose norm is its cell's edge comes back with this norm.
UNIT = 2**30

# The most that one person moves a part's totals. The slack covers float error in the norm (under 2), and
# rounding each of up to MAX_GROUPS_PER_PERSON totals to an integer (under 317).
SENSITIVITY = UNIT + 1024

# The lowest cell, which holds the vectors that are zero or as good as.
ZERO_CELL = -180

# A value as PostgreSQL prints it, in the database's encoding. None is NULL.
Value = bytes | None
Row = Sequence[Value]


def edge(cell: int) -> float:
    """The largest norm in a cell."""
    return float(2 ** (cell / 2))


@dataclass(frozen=True, slots=True)
class Resolution:
    """What the statement's cost allows the SQL to ask for. Public, like the cost."""

    spread: int  # Someone in t groups gives each the weight min(1, spread / sqrt(t)).
    null_sums: bool  # The noise is so small that a sum of nothing could be told from a sum of zero.


@dataclass(frozen=True, slots=True)
class Part:
    label: str
    grid: range | None  # The cells that its bound is learned from. None: structure proves a norm of 1.


@dataclass(frozen=True, slots=True)
class Measure:
    """Parts that are scaled by one factor for each person, so that their ratio is a weighted mean."""

    parts: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class People:
    """The noisy count that selected the group. Only where each person is in one group."""


@dataclass(frozen=True, slots=True)
class Count:
    measure: int


@dataclass(frozen=True, slots=True)
class Sum:
    """The measure's first part. A second one counts the values."""

    measure: int
    decimals: int | None  # None: as many as the noise leaves meaningful.
    largest: float  # That the result's type can hold.


@dataclass(frozen=True, slots=True)
class Mean:
    """The measure's first part over its second."""

    measure: int


Figure = People | Count | Sum | Mean


@dataclass(frozen=True, slots=True)
class ReleaseSpec:
    min_group_size: int | None  # None: no GROUP BY, so always one row.
    max_groups: int  # That one person can be in.
    spread: int
    parts: tuple[Part, ...]
    measures: tuple[Measure, ...]
    figures: tuple[Figure, ...]


@dataclass(frozen=True, slots=True, repr=False)
class ExactGroup:
    key: Row
    weight: int  # Of its people, in 1/UNIT.
    entries: Sequence[Sequence[Sequence[int]]]  # By measure: each entry is the parts' cells, then totals.


@dataclass(frozen=True, slots=True, repr=False)
class ExactTotals:
    """Private. Only the accountant may look inside."""

    groups: Sequence[ExactGroup]  # Those that passed the HAVING.
    census: Mapping[tuple[int, int], int]  # People by part and cell, before the HAVING.
