"""What is known, from a statement alone, of how its true figures relate to each other."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Quantity:
    """One count or sum, in each release of a family that gives it."""

    outputs: Mapping[int, Sequence[int]]  # By input. count(*) and count(id) are two outputs of one quantity.
    is_count: bool
    adds_in: Set[int]  # The inputs whose groups add up to those of coarser ones.
    within: Sequence[int]  # The quantities that take in all that this one does.
    count: int | None  # For a sum, the quantity that counts its values,
    means: Mapping[int, int]  # and by input the output that is their average.


@dataclass(frozen=True, slots=True)
class Family:
    """Releases of the very same rows, such as the grouping sets of a ROLLUP."""

    keys: Mapping[int, Sequence[int]]  # By input. Equal expressions have one number.
    quantities: Sequence[Quantity]  # Each refers, by position, only to earlier ones.
