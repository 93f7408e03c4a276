"""What an analyst's tables tell about keys and bounds, which later releases need not pay to learn."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf

from pgveil.accountant.estimates.history import is_novel
from pgveil.accountant.measurements import NoisyHistogram
from pgveil.accountant.store.tables import Pins, Shape, Table
from pgveil.model.question import Axis, Sieves
from pgveil.model.release import Value

# A search among other people serves for up to this many times as many.
_REACH = 8
_MOSTLY = 0.8
_MOST_MODELS = 64


class Memory:
    """Of one topic. `tests` are those of the question."""

    def __init__(self, tables: Sequence[Table], tests: frozenset[str]) -> None:
        self.tables, self._tests = tables, tests

    def values(self, name: str) -> set[Value]:
        """Those of an axis that have been shown, as they are stored."""
        values = set[Value]()
        for table in self.tables:
            for at, axis in enumerate(table.axes):
                if axis.name == name:
                    values |= table.values[at].of_shown
        return values

    def shares(self, name: str) -> dict[Value, float]:
        """Of all who have been shown by an axis, for each value. One that noise made up has next to none."""
        people = Counter[Value]()
        for table in self.tables:
            for at, axis in enumerate(table.axes):
                if axis.name == name:
                    people.update(table.people_by_value[at])
        everyone = max(1, people.total())
        return {value: each / everyone for value, each in people.items()}

    def days(self, moment: str) -> set[Value]:
        """The first days of the buckets of a moment that have been shown, of any length."""
        names = {axis.name for table in self.tables for axis in table.axes if axis.moment == moment}
        return set[Value]().union(*map(self.values, names))

    def searched_among(self, axis: Axis) -> float:
        """Among up to so many people, a search would find no value that matters and is not remembered."""

        def has_searched(table: Table) -> bool:
            searched = {name for name, tests in table.searched.items() if self._tests.issuperset(tests)}
            found = (each for each in table.axes if each.name in searched)
            return any(
                each.name == axis.name or (axis.moment and each.moment == axis.moment) for each in found
            )

        return self._reach(filter(has_searched, self.tables))

    def inspected_among(self, number: str) -> float:
        """Likewise, a look for outliers would find none."""
        return self._reach(each for each in self.tables if number in each.without_outliers)

    def _reach(self, tables: Iterable[Table]) -> float:
        def reach(table: Table) -> float:
            is_wider = table.tests <= self._tests and not table.gaps[0].pins
            return inf if is_wider else _REACH * table.people

        return max(map(reach, tables), default=-inf)

    def histogram(self, shape: Shape, pins: Pins, number: str) -> NoisyHistogram | None:
        """Of the very same people and groups."""
        found = (each.histograms.get((pins, number)) for each in self.tables if each.shape == shape)
        return min(filter(None, found), key=lambda each: each.sigma, default=None)

    def models(self, number: str) -> list[NoisyHistogram]:
        """Of any people and groups."""
        return [each.models[number] for each in self.tables if number in each.models][-_MOST_MODELS:]

    def rho(self, shape: Shape, pins: Pins, number: str | None) -> float:
        """That has gone into a number of that slice, or without one into its keys."""
        tables = [each for each in self.tables if each.shape == shape and not each.is_hopeless]
        own = (
            each
            for each in tables
            if any({*(gap.pins or ())} == {*pins} for gap in each.gaps if gap.pins is not None)
        )
        return sum(each.rho if number is None else each.rhos.get(number, 0) for each in own)

    def counted_among_few(self, sieves: Sieves, fewest: float) -> Table | None:
        """A table whose slices all leave the question's people out, with fewer than that in none of them."""

        def leaves_out(pins: Pins | None) -> bool:
            return any(name in sieves and sieves[name].rules_out(value) for name, value in pins or ())

        for table in self.tables:
            *slices, rest = table.gaps
            is_few = rest.pins is None and max(0, rest.people) + 2 * rest.sigma < fewest
            if is_few and table.tests <= self._tests and all(leaves_out(each.pins) for each in slices):
                return table
        return None

    def is_scattered(self, axis: Axis) -> bool:
        """Whether slices by it have turned out too small to measure."""
        return any(
            [name for name, _ in table.gaps[0].pins or ()] == [axis.name]
            and table.gaps[-1].people - 3 * table.gaps[-1].sigma
            > _MOSTLY * (table.gaps[-1].people + sum(cell.people for cell in table.cells.values()))
            for table in self.tables
        )

    def learns_from(self, table: Table) -> bool:
        """Whether the table has something to tell questions about other rows."""
        axes = [axis for axis in table.axes if axis.name in table.searched]
        return (
            any(table.people > self.searched_among(axis) for axis in axes)
            or any(table.people > self.inspected_among(number) for number in table.without_outliers)
            or any(is_novel(each, self.models(number)) for number, each in table.models.items())
        )

    def has_seen(self, tests: frozenset[str]) -> bool:
        return any(tests <= each.tests for each in self.tables)

    def bearing_on(self, axes: Iterable[Axis], numbers: Iterable[str]) -> list[Table]:
        """The tables that could have a say in a purchase with those axes and numbers."""
        keys, names = {axis.moment or axis.name for axis in axes}, set(numbers)
        return [
            each
            for each in self.tables
            if not names.isdisjoint(each.rhos)
            or not keys.isdisjoint(axis.moment or axis.name for axis in each.axes)
        ]
