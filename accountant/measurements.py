"""What the mechanisms give. All of it is safe to show, and to compute with at no further cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgveil.model.release import (
    SENSITIVITY,
    UNIT,
    WEIGHT,
    ZERO_BIN,
    Contribution,
    Measured,
    Mechanism,
    Range,
    ReleaseSpec,
    Row,
    Value,
    bin_edge,
)

Floats = NDArray[np.float64]


class ClippingBound(NamedTuple):
    """The most that one person adds to a contribution."""

    bin: int
    unit: float = 1
    is_guess: bool = False  # None could be learned, so a total that is clipped to it can be far off.
    ends: Range | None = None  # If values are measured from the middle of this range, and not from zero.
    multiple: float = 0  # Of the count that it follows, which was taken off each person before clipping.

    @property
    def size(self) -> float:
        """In the contribution's own terms."""
        if self.ends:
            return (self.ends[1] - self.ends[0]) / 2
        return 0.0 if self.bin == ZERO_BIN else bin_edge(self.bin) * self.unit


class Measurement(NamedTuple):
    value: float
    sigma: float  # The standard deviation of its noise.
    bound: ClippingBound
    of: Contribution | None  # None: the group's weight, which selected it.
    law: Mechanism = Mechanism.GAUSSIAN
    excess: float | None = None  # With the same noise. It tells what the people above the bound add.
    level: float = 0  # That it had to pass for its group to be shown, if nothing before it had.
    is_rough: bool | None = None  # If its mechanism judges that. `sigma` then stands for all of its error.

    @property
    def sensitivity(self) -> float:
        return self.bound.size * SENSITIVITY / UNIT

    def joined(self, other: "Measurement") -> "Measurement":
        """As good as one measurement at the cost of both. Requires: they are of the same number."""
        if not self.sigma:  # Nobody has a value.
            return self
        share = self.sigma**2 / (self.sigma**2 + other.sigma**2)
        excess = self.excess and self.excess + ((other.excess or 0) - self.excess) * share
        value = self.value + (other.value - self.value) * share
        return self._replace(value=value, sigma=other.sigma * share**0.5, excess=excess)


def joined(earlier: Sequence[Measurement], fresh: Sequence[Measurement]) -> list[Measurement]:
    """Each with the earlier one of the same number, if there are any."""
    return [one.joined(other) for one, other in zip(earlier, fresh, strict=True)] if earlier else list(fresh)


@dataclass(frozen=True, slots=True, eq=False)
class NoisyHistogram:
    """People by the bin of their norm."""

    grid: range
    people: Floats
    sigma: float
    is_familiar: bool = False  # Those of earlier spans of time, or of far more people, had no outliers.

    def joined(self, other: "NoisyHistogram") -> "NoisyHistogram":
        """As good as one histogram at the cost of both."""
        mine, theirs = self.sigma**-2, other.sigma**-2
        people = self.people + (other.people - self.people) * theirs / (mine + theirs)
        return NoisyHistogram(
            self.grid, people, (mine + theirs) ** -0.5, self.is_familiar or other.is_familiar
        )


class Beyond(NamedTuple):
    """The people from one bin up."""

    bin: int
    expected: float  # How many a smooth tail has,
    doubt: float  # and the deviation of that.
    counted: Measurement | None = None


class Tail(NamedTuple):
    """What is known of the people from a histogram's top bin up."""

    bins: range
    unexplained: Floats  # The counts in those bins, less a smooth tail's.
    sigma: float
    fading: float  # 1 if the counts fade into the noise, and near 0 if they end in a cliff.
    far: Beyond  # Where its own tail has all but ended.
    giants: Beyond  # Where a few people would hold much of a total.
    is_familiar: bool = False
    is_light: bool = False  # It is familiar, and has no outliers.


@dataclass(frozen=True, slots=True)
class LearnedBound:
    """A bound, and what its histogram says of clipping to it. The three losses are shares of `mass`."""

    bin: int
    people: float = 0.0
    mass: float = 0.0  # The sum of everyone's norm.
    loss: float = 0.0  # What clipping removes.
    loss_noise: float = 0.0  # The deviation of `loss` that comes of the histogram's noise,
    loss_chance: float = 0.0  # and of the chance of who is in the tail.
    excess_ratio: float = 0.0  # What the excess should come to, over the total that it is measured with,
    excess_ratio_sigma: float = 0.0  # and the deviation of that.
    excess_chance: float = 0.0  # Its variance from who is in a group, over the group's total times the bound.
    squares: float = 0.0  # The sum of everyone's squared norm, which tells the sampling error.
    tail: Tail | None = None  # With an excess. The losses then leave out a crowd that the histogram missed.
    rest: "LearnedBound | None" = None  # If a multiple of a count is taken off: the bound on what is left.


class ReleasedGroup(NamedTuple):
    key: Row
    weight: Measurement | None  # In people. None without GROUP BY.
    measurements: Sequence[Sequence[Measurement]]  # By measure.

    def measurement(self, of: Measured) -> Measurement:
        return self.weight if self.weight and of == WEIGHT else self.measurements[of.measure][of.position]


@dataclass(frozen=True, slots=True)
class NoisyRelease:
    spec: ReleaseSpec
    groups: Sequence[ReleasedGroup]  # In the order of their keys.
    bounds: Sequence[LearnedBound | None]  # By contribution. None: too few people to learn it.
    threshold: float | None  # About how many people a group needed. None without GROUP BY.
    # The people in groups that are not shown. Someone in t groups counts 1/t in each. None without GROUP BY.
    withheld: Measurement | None = None
    people: float = 0  # About how many there are in the groups that are shown.
    hidden: Sequence[ReleasedGroup] = ()  # Those of known keys that are not shown. They count towards totals.
    histograms: Mapping[int, NoisyHistogram] = field(default_factory=dict)  # By contribution.


@dataclass(frozen=True, slots=True)
class Outcome:
    """A release, with what was learned on the way to it."""

    release: NoisyRelease
    people: Measurement  # Roughly.
    rho: float  # That it took.
    rounds: int = 1
    is_searched: bool = False  # A dearer one would find no more groups.
    without_outliers: Sequence[int] = ()  # The contributions whose histograms clearly show none.
    leaves_nobody: bool = False  # A close count found no people outside the groups that are shown.
    is_hopeless: bool = False  # It stopped early, since there are too few people.


class Verdict(NamedTuple):
    shortfall: float  # How many times the cost so far the target seems to need. At most 1: it is met.
    typical_error: float  # The median margin, as a fraction of its figure.
    lacks_groups: bool = False  # Some may be missing that a dearer release would show.


class NoisySlices(NamedTuple):
    """The people whom a statement's filter left out, by their values of the attributes that it tests."""

    measured: Mapping[tuple[Value, ...], Outcome]
    rest: Measurement  # The people whose slices are too small.
