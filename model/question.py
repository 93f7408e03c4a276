"""A release in the terms that stored measurements are found by. Its parts are named by digests.

Equal names mean equal things, however a statement spells them, and no name holds an analyst's words.
"""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from pgveil.model.release import Measured, ReleaseSpec, Value, key_order

Key = tuple[Value, ...]

SHORT_LIST = 4  # A test for up to so many values is served by whatever would serve each of them.

_DAY = re.compile(rb"(\d{4}-\d\d-\d\d)( [-+:\d]+)?")


class Axis(NamedTuple):
    """A group key."""

    name: str  # A calendar bucket's is the same for all its spellings: its moment's, a slash and its unit.
    spelling: str
    of_person: bool  # Nobody has two values of it.

    @property
    def moment(self) -> str | None:
        return self.name.partition("/")[0] if "/" in self.name else None

    def stored(self, value: Value) -> Value:
        """A bucket is known by its first day. An odd one, such as infinity, stays as it is printed."""
        if self.moment is None or value is None:
            return value
        day = _DAY.fullmatch(value + b"-01-01" if value.isdigit() else value)
        return day[1] if day else value


class Adding(Enum):
    """Which groups of a number add up to a coarser group's."""

    ALL = auto()
    OF_OTHER_PEOPLE = auto()
    AT_MOST = auto()  # Those of other people do. Any others give bounds, since it counts people.
    NONE = auto()


class Number(NamedTuple):
    """One of the numbers that a measure gives for each group."""

    name: str
    adding: Adding
    is_scaled: bool  # A stated bound scales a person over all their groups, so it depends on the others.


@dataclass(frozen=True, slots=True)
class Question:
    topic: str  # The tables, and the policy that they are read under.
    tests: frozenset[str]  # The conditions on their rows.
    axes: tuple[Axis, ...]
    spec: ReleaseSpec
    numbers: Mapping[Measured, Number]


@dataclass(frozen=True, slots=True)
class Sieve:
    """What a question makes of the values of one stored axis."""

    # A value is missing from these where its rows can differ, as a month's do under a limit in its middle.
    passes: Mapping[str, Mapping[Value, bool]] = field(default_factory=dict)  # By test.
    keys: Mapping[int, Mapping[Value, Value]] = field(default_factory=dict)  # By the question's key.
    possible: Set[Value] | None = None  # All that the question's rows can have, if that is known.

    @property
    def listed(self) -> list[Value]:
        """The few values that its tests ask for, if they ask for all of each and for no other."""
        values = [each for each in self.possible or () if not self.rules_out(each)]
        is_whole = all(verdicts.get(each) for verdicts in self.passes.values() for each in values)
        return (
            sorted(values, key=lambda each: key_order([each]))
            if is_whole and self.passes and len(values) <= SHORT_LIST
            else []
        )

    def rules_out(self, value: Value) -> bool:
        if self.possible is not None and value not in self.possible:
            return True
        return any(verdicts.get(value) is False for verdicts in self.passes.values())


Sieves = Mapping[str, Sieve]  # By axis.
