"""What the search knows of a table: its cells, the distinct combinations of quasi-identifiers."""

from dataclasses import dataclass

import numpy as np

from pgveil.publisher.arrays import Floats, Ints, places_in_runs, run_starts


@dataclass(frozen=True, slots=True)
class Tally:
    """How many rows of each group have each value: a sparse matrix. `regroup` sorts it by group and value."""

    group: Ints
    value: Ints
    rows: Ints

    def regroup(self, into: Ints) -> "Tally":
        """Add each group to the one that `into` gives it, or drop it if that is negative."""
        group = into[self.group].astype(np.int64)
        kept = np.flatnonzero(group >= 0)
        size = int(self.value.max(initial=0)) + 1
        keys = group[kept] * size + self.value[kept]
        if keys.max(initial=0) <= 4 * len(keys):
            totals = np.bincount(keys, self.rows[kept]).astype(np.int64)
            keys = np.flatnonzero(totals)
            return Tally(keys // size, keys % size, totals[keys])
        order = np.argsort(keys)
        starts = run_starts(keys[order])
        keys = keys[order[starts]]
        return Tally(keys // size, keys % size, np.add.reduceat(self.rows[kept[order]], starts))

    def distinct(self, groups: int) -> Ints:
        return np.bincount(self.group, minlength=groups)

    def at_most(self, values: int) -> "Tally":
        """Enough of each group's values to tell whether any union of groups has that many."""
        kept = places_in_runs(self.group) < values
        return Tally(self.group[kept], self.value[kept], self.rows[kept])

    def shares(self) -> Floats:
        """Each value's share of all rows."""
        return np.bincount(self.value, self.rows) / int(self.rows.sum())


@dataclass(frozen=True, slots=True)
class Cells:
    leaves: Ints  # A line for each quasi-identifier, and a column for each cell.
    rows: Ints
    people: Tally | None  # None: each row is a different person.
    sensitive: Tally | None  # None: neither l nor t is asked for.

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Ints) -> "Cells":
        places = np.full(len(self), -1)
        places[chosen] = np.arange(len(chosen))
        return Cells(
            self.leaves.take(chosen, axis=1),
            self.rows[chosen],
            self.people and self.people.regroup(places),
            self.sensitive and self.sensitive.regroup(places),
        )

    def rows_in(self, classes: Ints) -> Ints:
        """`classes` gives each cell's class, here and below."""
        return np.bincount(classes, self.rows).astype(np.int64)

    def people_in(self, classes: Ints) -> Ints:
        if self.people is None:
            return self.rows_in(classes)
        return self.people.regroup(classes).distinct(int(classes.max()) + 1)
