"""What a saved answer remembers of the releases that it came from. All of it is noisy or public."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from pgveil.model.policy import Name
from pgveil.model.reliance import Need


class Exactness(IntEnum):
    """Whether a figure can be looked for among the data's values. From the most exact to the least."""

    CHOSEN = auto()  # It is one of them.
    WHOLE = auto()  # Without noise it is exact, as a count is.
    ESTIMATE = auto()


@dataclass(frozen=True, slots=True)
class SavedColumn:
    exactness: Exactness | None  # None: it has no figure in it.
    is_total: bool  # It is small where the group is.
    is_extreme: bool  # It is a min or a max.
    nulls: Need | None  # What it takes to trust a NULL, where an outer join may have met a withheld group.


@dataclass(frozen=True, slots=True)
class Traits:
    """Several releases count as one, with the greatest of their needs."""

    columns: tuple[SavedColumn, ...]
    gaps: Need | None  # What it takes to trust that a row is absent. None: no group could be withheld.
    is_part: bool  # Some of the groups that were shown have been left out too.
    is_joined_outer: bool  # Its gaps cost it no row, but only values.
    keys: int  # The most that one of its releases grouped by.
    whole_tables: tuple[Name, ...]  # Those that its groups were made of, unless a condition narrowed them.
    coverages: tuple[tuple[float, float, float], ...] = ()  # Of each release that may have withheld a group.
    is_noise_negligible: bool = False
    is_narrowed: bool = False  # It was filtered by earlier groups, of which too many may have been withheld.

    @property
    def figures(self) -> list[int]:
        """The columns that have any."""
        return [position for position, column in enumerate(self.columns) if column.exactness]

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Traits":
        columns = (
            SavedColumn(
                each["exactness"] and Exactness(each["exactness"]),
                bool(each["is_total"]),
                bool(each["is_extreme"]),
                each["nulls"] and Need(each["nulls"]),
            )
            for each in fields["columns"]
        )
        return Traits(
            tuple(columns),
            fields["gaps"] and Need(fields["gaps"]),
            bool(fields["is_part"]),
            bool(fields["is_joined_outer"]),
            int(fields["keys"]),
            tuple(Name(*name) for name in fields["whole_tables"]),
            tuple(
                (float(shown), float(withheld), float(sigma))
                for shown, withheld, sigma in fields["coverages"]
            ),
            bool(fields["is_noise_negligible"]),
            bool(fields["is_narrowed"]),
        )
