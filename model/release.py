"""A release's specification: what the bounded SQL computes, and what the accountant makes of it.

A *contribution* is one person's count or sum, as a vector with an entry for each group. The SQL puts the
vector in the *bin* of a logarithmic grid that its norm fits under, and divides it by the bin's edge. The norm
is L2, or L1 for Laplace noise. A *measure* is what one mechanism adds noise to, and an *estimator* says how
an output aggregate follows from the noisy numbers. docs/guarantee.md has the argument.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from math import inf
from typing import NamedTuple

from pgveil.model.grid import Grid

# People in more groups than this are left out.
MAX_GROUPS_PER_PERSON = 100_000

MAX_ROUNDS = 10  # Of noise, after one read.
MAX_SLICES = 200  # That are measured beside the one that is asked about.

MAX_OUTPUTS = 100
MAX_ENTRIES_PER_PERSON = MAX_GROUPS_PER_PERSON * MAX_OUTPUTS  # In what one mechanism adds noise to.

# A vector whose norm is its bin's edge comes back with this norm.
UNIT = 2**30

# The most that one person moves a contribution's totals. The slack covers float error in the norm (under 2),
# and rounding each of up to MAX_ENTRIES_PER_PERSON totals to an integer (under 3163).
SENSITIVITY = UNIT + 4096

# The same in the L1 norm, where rounding can add 1 for each of a person's groups.
L1_SENSITIVITY = SENSITIVITY + MAX_GROUPS_PER_PERSON

# The accountant scales totals by factors that are whole multiples of 2 to minus this power.
FACTOR_BITS = 64

# The lowest bin, which holds the vectors that are zero or as good as.
ZERO_BIN = -180

# The grids of a `Profile`: so many ratios to an octave, and no angle below this one.
RATIO_STEPS, LEAST_ANGLE = 6, -6
ZERO_RATIO = ZERO_BIN // 2 * RATIO_STEPS  # It holds the ratios that are zero, or less.

# A value as PostgreSQL prints it, in the database's encoding. None is NULL.
Value = bytes | None
Row = Sequence[Value]


def key_order(key: Row) -> list[tuple[bool, Value]]:
    """Sorts keys by their bytes, with NULL last."""
    return [(value is None, value) for value in key]


def bin_edge(bin: int) -> float:
    """The largest norm in a bin."""
    return float(2 ** (bin / 2))


class Mechanism(StrEnum):
    GAUSSIAN = "gaussian"
    LAPLACE = "laplace"


@dataclass(frozen=True, slots=True)
class NoiseLevel:
    """What the SQL needs to know of the statement's cost and settings. Public, like them."""

    weight_norm: int  # Someone in t groups gives each the weight min(1, weight_norm / sqrt(t)).
    is_negligible: bool  # The noise is small enough to tell one row from none.
    mechanism: Mechanism = Mechanism.GAUSSIAN  # As the analyst asked.


# How the groups to show are selected.


@dataclass(frozen=True, slots=True)
class Ungrouped:
    """There is no key to hide, so there is always one row."""


@dataclass(frozen=True, slots=True)
class Thresholded:
    """A group is shown if its noisy numbers pass a threshold, which is lower if its key is known."""

    min_group_size: int
    max_groups: int  # That one person can be in.
    needs_diversity: bool = False  # Only its weight tells of that, so nothing else may select it.


GroupSelection = Ungrouped | Thresholded


# What is measured.


@dataclass(frozen=True, slots=True)
class Contribution:
    label: str
    grid: range | None  # The bins that its bound is learned from.
    bound: float = 1  # Without a grid: proven by keys, or stated. Bins are then multiples of it.
    mechanism: Mechanism = Mechanism.GAUSSIAN  # Of every measure that it is in.


@dataclass(frozen=True, slots=True)
class Totals:
    """Contributions that share one factor for each person, so that their ratios are weighted means."""

    contributions: tuple[int, ...]
    as_vector: bool = False  # They share one bound on their joint norm, and so one mechanism.
    clamped: bool = False  # One contribution, and each person in one group: clip to exactly the bound.
    # With one value each, the count of the values. They may then be measured from a centre.
    counted_by: "Measured | None" = None
    # With several rows each, a count that it may be about in proportion to. See `Profile`.
    follows: "Measured | None" = None


@dataclass(frozen=True, slots=True)
class Mode:
    """One count, by which one value of the last key is picked for each value of the others."""

    contributions: tuple[int]


@dataclass(frozen=True, slots=True)
class DistinctValues:
    contributions: tuple[int]


@dataclass(frozen=True, slots=True)
class QuantileTarget:
    fraction: float
    interpolate: bool
    descending: bool

    @property
    def from_below(self) -> float:
        return 1 - self.fraction if self.descending else self.fraction


@dataclass(frozen=True, slots=True)
class Quantiles:
    contributions: tuple[int]
    targets: tuple[QuantileTarget, ...]
    grid: Grid

    @property
    def is_extreme(self) -> bool:
        """A minimum or maximum, which ranks each person's own. It is then the only target."""
        return self.targets[0].fraction == 0


Measure = Totals | Mode | DistinctValues | Quantiles


# How output aggregates are estimated.


class Measured(NamedTuple):
    """One of the numbers that a measure gives for each group."""

    measure: int
    position: int = 0


# The noisy weight that selects a group. Where each person is in one group, it counts them.
WEIGHT = Measured(-1)

Range = tuple[float, float]
UNBOUNDED: Range = (-inf, inf)


@dataclass(frozen=True, slots=True)
class Count:
    count: Measured
    at_most: Measured | None = None  # A count that takes in all that this one does.


@dataclass(frozen=True, slots=True)
class Sum:
    total: Measured
    count: Measured | None  # Of its values, to tell a sum of nothing from a sum of zero.
    decimals: int | None  # None: as many as the noise leaves meaningful.
    largest: float  # That the result's type can hold.
    of_values: Range = UNBOUNDED


@dataclass(frozen=True, slots=True)
class Mean:
    total: Measured
    count: Measured
    centre: float = 0  # That was taken off each value.
    of_values: Range = UNBOUNDED


class Statistic(StrEnum):
    """The aggregates that follow from first and second moments, by PostgreSQL's names."""

    VAR_POP = auto()
    VAR_SAMP = auto()
    STDDEV_POP = auto()
    STDDEV_SAMP = auto()
    COVAR_POP = auto()
    COVAR_SAMP = auto()
    CORR = auto()
    REGR_SLOPE = auto()
    REGR_R2 = auto()
    REGR_SXX = auto()
    REGR_SYY = auto()
    REGR_SXY = auto()


@dataclass(frozen=True, slots=True)
class Moment:
    statistic: Statistic
    sums: Mapping[str, Measured]  # Of those it needs among n, x, y, xx, yy and xy.


@dataclass(frozen=True, slots=True)
class Quantile:
    value: Measured
    decimals: int | None
    family: int  # Those of the same values have the same, and are shown in order.


@dataclass(frozen=True, slots=True)
class FirstPresent:
    """The first of some constants that people clearly have."""

    candidates: tuple[tuple[Value, Measured], ...]


Estimator = Count | Sum | Mean | Moment | Quantile | FirstPresent


def numbers_in(estimator: Estimator) -> list[Measured]:
    """Those that its value follows from."""
    match estimator:
        case Count(number) | Quantile(number):
            return [number]
        case Sum(total, count) | Mean(total, count):
            return [total, count] if count else [total]
        case Moment(_, sums):
            return list(sums.values())
    return [count for _, count in estimator.candidates]


@dataclass(frozen=True, slots=True)
class ReleaseSpec:
    selection: GroupSelection
    noise_level: NoiseLevel
    contributions: tuple[Contribution, ...]
    measures: tuple[Measure, ...]
    outputs: tuple[Estimator, ...]
    remarks: tuple[str, ...] = ()  # For the notice.
    is_series: bool = False  # Its keys are all dates or times.

    def contribution_of(self, number: Measured) -> int:
        """Requires: it is not the weight."""
        measure = self.measures[number.measure]
        return measure.contributions[number.position if isinstance(measure, Totals) else 0]

    @property
    def counts(self) -> set[int]:
        """The contributions that are shown as counts, or that divide averages."""
        numbers = {each.count for each in self.outputs if isinstance(each, Count | Mean)} - {WEIGHT}
        return set(map(self.contribution_of, numbers))

    @property
    def max_groups(self) -> int:
        return 1 if isinstance(self.selection, Ungrouped) else self.selection.max_groups
