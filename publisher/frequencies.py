"""What the search knows of a table: its frequency set, the rows of each combination of quasi-identifiers."""

from dataclasses import dataclass

import numpy as np

from pgveil.publisher.arrays import Floats, Ints, places_in_runs, run_starts


@dataclass(frozen=True, slots=True)
class Contingency:
    """How many rows of each group have each value: a sparse matrix."""

    group: Ints
    value: Ints
    rows: Ints

    def relabel(self, into: Ints) -> "Contingency":
        """Give each group the number that `into` has for it, or drop it if that is negative."""
        group = into.take(self.group)
        if (kept := group >= 0).all():
            return Contingency(group, self.value, self.rows)
        return Contingency(group[kept], self.value[kept], self.rows[kept])

    def regroup(self, into: Ints) -> "Contingency":
        """The same, but groups of one number add up, and the result is sorted by group and value."""
        size = int(self.value.max(initial=0)) + 1
        counts = self.relabel(into)
        keys, rows = counts.group * np.int64(size) + counts.value, counts.rows
        del counts  # With millions of combinations, these arrays are most of the memory.
        if keys.max(initial=0) <= 2 * len(keys):
            rows = np.bincount(keys, rows)
            rows = rows[keys := np.flatnonzero(rows)]
        else:
            rows = rows[np.argsort(keys)]
            keys.sort()
            starts = run_starts(keys)
            keys, rows = keys[starts], np.add.reduceat(rows, starts)
        return Contingency(
            (keys // size).astype(np.int32), (keys % size).astype(np.int32), rows.astype(np.int32)
        )

    def distinct(self, groups: int) -> Ints:
        return np.bincount(self.group, minlength=groups)

    def at_most(self, values: int) -> "Contingency":
        """Enough of each group's values to tell whether any union of groups has that many."""
        if np.bincount(self.group).max() <= values:
            return self
        order = np.argsort(self.group)
        kept = order[places_in_runs(self.group[order]) < values]
        return Contingency(self.group[kept], self.value[kept], self.rows[kept])

    def shares(self) -> Floats:
        """Each value's share of all rows."""
        return np.bincount(self.value, self.rows) / int(self.rows.sum())


@dataclass(frozen=True, slots=True)
class FrequencySet:
    leaves: Ints  # A line for each quasi-identifier, and a column for each combination.
    rows: Ints
    people: Contingency | None  # None: each row is a different person.
    sensitive: Contingency | None  # None: neither l nor t is asked for.

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Ints) -> "FrequencySet":
        places = np.full(len(self), -1, np.int32)
        places[chosen] = np.arange(len(chosen))
        return FrequencySet(
            self.leaves.take(chosen, axis=1),
            self.rows[chosen],
            self.people and self.people.relabel(places),
            self.sensitive and self.sensitive.relabel(places),
        )

    def rows_in(self, classes: Ints) -> Ints:
        """`classes` gives each combination's class, here and below."""
        return np.bincount(classes, self.rows).astype(np.int64)

    def people_in(self, classes: Ints) -> Ints:
        if self.people is None:
            return self.rows_in(classes)
        return self.people.regroup(classes).distinct(int(classes.max()) + 1)
