"""What the bounded SQL gives. It is private: only the mechanisms may look inside, and nothing prints it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pgveil.model.release import Row, Value


class Profile(NamedTuple):
    """How someone's vector s lies beside that of a count c. It bounds their s - mc, whatever m is."""

    bin: int
    count_bin: int
    ratio: int  # The multiple of c that is nearest to s is at most 2 ** (ratio / RATIO_STEPS).
    angle: int  # What is left of s beside that is at most bin_edge(angle) of it.


@dataclass(slots=True, repr=False)
class BinTotals:
    """The people of one group whose norms lie in the same bin, for each contribution of a measure."""

    bins: Sequence[int]
    totals: Sequence[int]  # Each divided by its bin's edge, in 1/UNIT.
    signs: int | None = None  # If the measure is clamped: the people above zero, less those below.
    profile: Profile | None = None  # If the measure follows a count: that of all these people,
    count: int = 0  # and their count, divided by its own bin's edge.


@dataclass(slots=True, repr=False)
class KeptValues:
    """The distinct values that someone first keeps once the bound is a bin's edge, and that weigh alike."""

    bin: int
    count: int
    octave: int  # Each weighs less than 2 to this power, in people. Unless that is 0, at least half as much.
    weight: int  # Of them all, in 1/UNIT.


@dataclass(slots=True, repr=False)
class BucketCount:
    """How often a value occurs among the people whose norms lie in a bin."""

    bin: int
    count: int  # For a minimum or maximum, the weight of the people whose own it is, in 1/UNIT.
    bits: int  # Of the value as a float8, in its grid's units.


@dataclass(frozen=True, slots=True, repr=False)
class ExactGroup:
    """Its entries are by the measure's position in the specification."""

    key: Row
    weight: int = 0  # Of its people, in 1/UNIT. Less, if it is short of diversity.
    totals: Mapping[int, Sequence[BinTotals]] = field(default_factory=dict)
    kept_values: Mapping[int, Sequence[KeptValues]] = field(default_factory=dict)
    buckets: Mapping[int, Sequence[BucketCount]] = field(default_factory=dict)
    share: int = 0  # Its people in 1/UNIT, where someone in t groups counts 1/t.


@dataclass(frozen=True, slots=True, repr=False)
class ExactTotals:
    groups: Sequence[ExactGroup]  # Those that passed the HAVING.
    histograms: Mapping[int, Mapping[int, int]]  # People by contribution and bin, before the HAVING.
    people: int = 0  # The sum of all groups' shares, before the HAVING.
    # Histograms of those below zero, where values may be measured from a centre.
    negatives: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    # People by their profile, for the contributions that follow a count.
    profiles: Mapping[int, Mapping[Profile, int]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, repr=False)
class ExactSlices:
    """A release's totals, apart for each value of some attributes of the person. Nobody is in two slices."""

    asked: ExactTotals  # Of the people whom the statement asks about.
    others: Mapping[tuple[Value, ...], ExactTotals] = field(
        default_factory=dict
    )  # Those of k people or more.
    other_people: int = 0  # The shares of all whom it does not ask about, in 1/UNIT.
