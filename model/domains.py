"""Group keys that are known without looking at private rows, and so need no threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

from pgveil.model.release import Row

MAX_KNOWN_KEYS = 20_000  # In all combinations, once open calendars have their ends.


@dataclass(frozen=True, slots=True)
class KeyValues:
    """The values that some of a release's keys can take together, printed as the bounded SQL prints them."""

    positions: tuple[int, ...]  # Among the keys.
    rows: Sequence[Row]  # No two are the same.
    # One key, a calendar bucket without stated ends. Each value but NULL begins with its year's four digits,
    # and a noisy look decides which years to keep.
    is_open: bool = False
    is_complete: bool = False  # No group can have another value. One that does goes through a threshold.


@dataclass(frozen=True, slots=True)
class KeyDomain:
    """Every combination of its factors' rows. Each key is in exactly one factor."""

    factors: tuple[KeyValues, ...]
    is_complete: bool  # All its factors are.
