"""Work out a question's numbers from stored tables: pick cells, average repeats, and add up finer ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import hypot, inf
from statistics import median

from pgveil.accountant.estimates.coverage import Coverage
from pgveil.accountant.estimates.margins import Estimate, margin
from pgveil.accountant.estimates.notice import Clipping, Findings
from pgveil.accountant.estimates.outputs import GroupEstimates, Shown
from pgveil.accountant.estimates.rows import figures_of, row_of
from pgveil.accountant.store.combining import (
    added,
    count_behind,
    decimals_of,
    of_one_cell,
    overlap,
    overlapping,
    rounded,
)
from pgveil.accountant.store.fitting import Fit, Unfit
from pgveil.accountant.store.spreading import is_far_noisier, own_share
from pgveil.accountant.store.tables import Cell, Gap, Shape, Stored, Table
from pgveil.model.question import Adding, Key, Number, Question, Sieves
from pgveil.model.release import WEIGHT, Mean, Measured, Row, Sum, key_order

_MISSING = Stored(Estimate(0, 0, is_usable=False), 0)
_CLEARLY = 2  # In σ, for the people in a gap.
_WELL_CLEAR = 14  # In σ, about twice a threshold. With groups nearer to that, some are likely below it.


class Source:
    """Tables of one shape, which measure the same numbers."""

    def __init__(self, fits: Sequence[Fit], numbers: Mapping[Measured, Number], question: Question) -> None:
        self.fit, self.tables = max(fits, key=lambda each: each.table.rho), [each.table for each in fits]
        self._numbers, self._is_grouped = numbers, bool(question.axes)
        self._decimals = decimals_of(question)
        self.groups = defaultdict[Key, dict[Key, list[Cell]]](lambda: defaultdict(list))
        for fit in fits:
            for group, keys in fit.groups.items():
                for key in keys:
                    self.groups[group][key].append(fit.table.cells[key])
        self.shown = {
            group
            for group, cells in self.groups.items()
            if not self._is_grouped or any(map(_is_shown, cells.values()))
        }
        self._dilutions = list[float]()
        self.counts = dict[
            tuple[Key, Measured], float
        ]()  # The noise of the count that a centred total includes.
        self.stored = {group: self._add_up(group) for group in self.shown}

    def people(self, group: Key) -> float:
        return sum(_people(each) for each in self.groups[group].values())

    @property
    def dilution(self) -> float:
        """How many times the variance of one cell, or of those that it lists, a group's number has."""
        return median(self._dilutions or [1])

    @property
    def is_far_noisier(self) -> bool:
        """Than a release of the question's own would be."""
        cells = [self.fit.table.cells[key] for keys in self.fit.groups.values() for key in keys]
        return self.fit.is_spread and is_far_noisier(cells, (each.name for each in self._numbers.values()))

    @property
    def error(self) -> float:
        errors = [
            margin((1, each.estimate)) / (abs(each.estimate.value) or 1) if each.estimate.is_usable else inf
            for numbers in self.stored.values()
            for each in numbers.values()
        ]
        return median(errors or [0])

    @property
    def rho(self) -> float:
        """That the least of its numbers took, in a typical group."""
        rhos = [each.rho for numbers in self.stored.values() for each in numbers.values()]
        slices = {gap.pins for gap in self.fit.gaps()}
        if not rhos and slices:  # Nothing is shown, which is worth as much as was spent to see it.
            names = [each.name for each in self._numbers.values()]
            return min((max(t.rhos[name] for t in self.tables) for name in names), default=self.fit.table.rho)
        return median(rhos or [0])

    def _add_up(self, group: Key) -> dict[Measured, Stored]:
        cells = list(self.groups[group].values())
        gaps = [] if self.fit.cells_in(group) == len(cells) else list(self.fit.gaps(group))
        if gaps := [gap for gap in gaps if not gap.is_listed]:  # These count the hidden cells' people too.
            cells = list(filter(_is_shown, cells)) or cells
        missed, doubt = self._missed(group, gaps)
        totals = {}
        for at, number in self._numbers.items():
            parts = [rounded(of_one_cell(each, number), self._decimals.get(number.name)) for each in cells]
            overlaps = number.adding is Adding.AT_MOST and self.fit.counts_people_twice
            total = overlapping(parts) if overlaps else added(parts)
            size = max(abs(total.estimate.value), total.estimate.spread)
            estimate = total.estimate._replace(
                loss=total.estimate.loss + missed * total.estimate.value,
                loss_sigma=hypot(total.estimate.loss_sigma, doubt * size),
                is_usable=total.estimate.is_usable and doubt < inf,
            )
            totals[at] = total._replace(estimate=estimate) if gaps else total
            behind = (count_behind(each, part) for each, part in zip(cells, parts, strict=True))
            self.counts[group, at] = hypot(*(each.sigma for each in behind if each))
            if noise := max(each.estimate.sigma for each in parts):
                deviation = hypot(
                    estimate.sigma, doubt * size, missed * size, overlap(parts) if overlaps else 0
                )
                self._dilutions.append((deviation / noise) ** 2 / self.fit.listed)
        return totals

    def _missed(self, group: Key, gaps: Sequence[Gap]) -> tuple[float, float]:
        """The share of the group that its cells may lack, and the deviation of that."""
        if not gaps:
            return 0, 0
        people = max(1, self.people(group))
        missing, sigma = sum(gap.people for gap in gaps), hypot(*(gap.sigma for gap in gaps))
        if missing > _CLEARLY * sigma or not self._is_full(group):
            return max(0, missing) / people, sigma / people
        # With no sign of small groups, whoever noise hides is unlikely to be all in one group.
        return 0, sigma / people * min(1, max(people / self._everyone, 3 * sigma / people))

    def _is_full(self, group: Key) -> bool:
        """Whether it has a cell for each value that any group has, and none is near the threshold."""
        shown = [key for key, cells in self.groups[group].items() if _is_shown(cells)]
        return bool(shown) and self._are_cells_large and len(shown) >= self.fit.values_in(shown)

    @cached_property
    def _everyone(self) -> float:
        return max(1, sum(cell.people for cell in self.fit.table.cells.values() if cell.is_shown))

    @cached_property
    def _are_cells_large(self) -> bool:
        numbers = (cell.numbers.values() for cell in self.fit.table.cells.values() if cell.is_shown)
        clearest = (
            max((abs(each.estimate.value) / (each.estimate.sigma or inf) for each in cell), default=inf)
            for cell in numbers
        )
        return all(each > _WELL_CLEAR for each in clearest)

    @property
    def may_lose_groups(self) -> bool:
        """Whether it may lack a group that a release of the question's own would show."""
        gaps = [gap for gap in self.fit.gaps() if gap.pins is None or self.fit.is_rolled_up]
        return any(gap.people > (_CLEARLY + 1) * gap.sigma or gap.sigma == inf for gap in gaps)

    @cached_property
    def coverage(self) -> Coverage:
        """Of the whole table's gaps, the question gets its own hidden cells and its share of the rest."""
        table, gaps = self.fit.table, [gap for gap in self.fit.gaps() if gap.sigma < inf]
        places, slices = {axis.name: at for at, axis in enumerate(table.axes)}, {gap.pins for gap in gaps}
        sliced = [name for name, _ in table.gaps[0].pins or () if name in places]
        in_slices = [
            cell
            for key, cell in table.cells.items()
            if tuple((name, key[places[name]]) for name in sliced) in slices
        ]
        own = [table.cells[key] for keys in self.fit.groups.values() for key in keys]
        withheld, sigma = sum(gap.people for gap in gaps), hypot(*(gap.sigma for gap in gaps))
        if len(own) < len(in_slices):
            withheld = own_share(withheld, own, in_slices)
        return Coverage(sum(map(self.people, self.shown)), withheld, sigma)


def _is_shown(cells: Sequence[Cell]) -> bool:
    return any(cell.is_shown for cell in cells)


def _people(cells: Sequence[Cell]) -> float:
    return max(cells, key=lambda cell: sum(each.rho for each in cell.numbers.values())).people


@dataclass(frozen=True)
class Derived:
    """A question's answer, as far as the tables give it."""

    question: Question
    sources: Mapping[int | None, Source]  # By measure, for those that have one. None: there are only keys.

    @cached_property
    def groups(self) -> list[Key]:
        return sorted({group for each in self.sources.values() for group in each.shown}, key=key_order)

    @property
    def tables(self) -> set[Table]:
        return {table for source in self.sources.values() for table in source.tables}

    @property
    def main(self) -> Source:
        """The one that shows the most groups. Requires: there is one."""
        return max(self.sources.values(), key=lambda each: (len(each.shown), each.fit.table.rho))

    def stored(self, group: Key, number: Measured) -> Stored:
        source = self.sources.get(number.measure)
        if not source or group not in source.stored:
            return _MISSING
        stored = source.stored[group][number]
        if not stored.estimate.centre or self._is_counted_alike(number, stored):
            return stored
        sigma = hypot(stored.estimate.sigma, stored.estimate.centre * source.counts[group, number])
        return stored._replace(estimate=stored.estimate._replace(sigma=sigma, centre=0))

    def _is_counted_alike(self, total: Measured, stored: Stored) -> bool:
        """Whether the outputs that use a centred total also use the very count that it includes."""
        shape = self.sources[total.measure].fit.table.shape
        return all(
            each.count is not None
            and self.question.numbers[each.count].name == stored.counted_by
            and each.count.measure in self.sources
            and self.sources[each.count.measure].fit.table.shape == shape
            for each in self.question.spec.outputs
            if isinstance(each, Sum | Mean) and each.total == total
        )

    def estimates(self, group: Key) -> GroupEstimates:
        by_measure = [list[Estimate]() for _ in self.question.spec.measures]
        for number in sorted(self.question.numbers):
            if number != WEIGHT:
                by_measure[number.measure].append(self.stored(group, number).estimate)
        return GroupEstimates(self.stored(group, WEIGHT).estimate, by_measure)

    @cached_property
    def figures(self) -> dict[Key, list[Shown]]:
        return {group: figures_of(self.question.spec, self.estimates(group)) for group in self.groups}

    @property
    def shows_anything(self) -> bool:
        return any(
            not (figures and all(each.is_rough for each in figures)) for figures in self.figures.values()
        )

    def rows(self) -> list[Row]:
        if not (self.groups or self.question.axes):
            return [row_of((), figures_of(self.question.spec, self.estimates(())))]
        return [row_of(group, figures) for group, figures in self.figures.items()]

    def findings(self) -> Findings:
        clippings = dict.fromkeys(range(len(self.question.spec.contributions)), Clipping(False, 0))
        for number in (each for each in self.question.numbers if each != WEIGHT):
            estimates = [self.stored(group, number).estimate for group in self.groups]
            lost = sum(abs(each.loss) for each in estimates)
            clippings[self.question.spec.contribution_of(number)] = Clipping(
                bool(estimates) and not any(each.is_usable for each in estimates),
                lost / ((lost + sum(max(abs(each.value), each.spread) for each in estimates)) or 1),
            )
        if not (self.question.axes and self.sources):
            return Findings(None, None, [*clippings.items()])
        return Findings(self.main.fit.table.threshold, self.main.coverage, [*clippings.items()])


def derive(question: Question, sieves: Sieves, tables: Sequence[Table]) -> Derived:
    """Each measure comes from the tables of one shape: those that show the most groups, with least error."""
    fits = []
    for table in tables:
        with suppress(Unfit):
            fits.append(Fit(table, question, sieves))
    by_measure = defaultdict[int | None, dict[Measured, Number]](dict)
    for at, number in question.numbers.items():
        by_measure[at.measure][at] = number
    sources = {}
    for measure, numbers in (by_measure or {None: {}}).items():
        by_shape = defaultdict[Shape, list[Fit]](list)
        for fit in fits:
            if all(map(fit.serves, numbers.values())):
                by_shape[fit.table.shape].append(fit)
        found = [Source(each, numbers, question) for each in by_shape.values()]
        if found := [each for each in found if _speaks_for(each, question)]:
            sources[measure] = min(
                found,
                key=lambda each: (bool(question.axes) and each.may_lose_groups, -len(each.shown), each.error),
            )
    return Derived(question, sources)


def _speaks_for(source: Source, question: Question) -> bool:
    """Whether it has measured any of the people who are asked about, if only to find that they are few."""
    return bool(source.shown) or (
        bool(question.axes) and any(gap.pins is not None for gap in source.fit.gaps())
    )
