"""The ways to buy what a release lacks, and what the mechanisms may take as known. All of this is free."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from math import inf, prod

from pgveil.accountant.mechanisms.calibration import can_use_known_keys, has_margins, shares_of_cost
from pgveil.accountant.store.memory import Memory
from pgveil.accountant.store.recording import Layout
from pgveil.accountant.store.series import Pin
from pgveil.engine.desk import Desk
from pgveil.engine.known_keys import domain_of, list_keys
from pgveil.engine.sieves import SieveFinder
from pgveil.model.domains import KeyDomain, KeyValues
from pgveil.model.errors import ClientError
from pgveil.model.question import Adding, Axis, Sieve
from pgveil.model.release import Value, key_order
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import ColumnValue, OutputAggregate, Release
from pgveil.rewriter.sharing.buckets import UNITS
from pgveil.rewriter.sharing.lifting import Lift, lifted, possible_lifts, without
from pgveil.rewriter.sharing.naming import Naming
from pgveil.rewriter.trees import columns_in

# Someone with rows under t values of a lifted key has about √t times the noise.
_MOST_VALUES, _MOST_COMBINATIONS, _USUAL_YEARS = 16, 64, 4


@dataclass(frozen=True, slots=True)
class Recipe:
    bounded: BoundedQuery
    layout: Layout
    domains: tuple[KeyDomain | None, KeyDomain | None]  # For the people who are asked about, and the others.
    lifts: Sequence[Lift]
    is_spread: bool  # A filter on rows has become a key.
    groups: int  # About how many are asked for.
    searched_among: float
    lacks_keys: bool  # With a search first, it would need no threshold.


class Recipes:
    """Serves one release. Tests of the `fixed` columns are not lifted. `labels` are a key's values."""

    def __init__(
        self,
        direct: BoundedQuery,
        naming: Naming,
        desk: Desk,
        finder: SieveFinder,
        fixed: Collection[ColumnValue] = (),
        labels: KeyValues | None = None,
    ) -> None:
        self._direct, self._naming, self._statement = direct, naming, desk.statement
        self._finder, self._reader, self._inputs = finder, desk.reader, desk.inputs
        self._fixed, self._labels = fixed, labels

    async def pins(self) -> dict[str, Pin]:
        """By axis, for the filters that could be lifted and that name their values."""
        lifts = await self._lifts(Memory([], frozenset()))
        return {
            each.view.axis.name: Pin(values, frozenset(each.tests))
            for each in lifts
            if (values := self._pinned(each))
        }

    async def _lifts(self, memory: Memory) -> list[Lift]:
        if not self._statement.reuse:
            return []
        lifts = await self._statement.work_on_plan(possible_lifts, self._naming, self._fixed)
        for each in lifts:
            await self._finder.find(each.view, memory.values(each.view.axis.name) | self._sifted(each))
        return lifts

    async def for_aggregates(
        self, aggregates: Sequence[OutputAggregate], memory: Memory, ceiling: Fraction
    ) -> AsyncIterator[Recipe]:
        """The one that measures most comes first, and the statement's own last."""
        lifts = await self._lifts(memory)
        slices = [each for each in lifts if self._suits_slices(each, memory)]
        keys = await self._as_keys([each for each in lifts if not each.view.axis.of_person], slices, memory)
        for ways in dict.fromkeys([(len(slices), len(keys)), (len(slices), 0)]):
            if any(ways):
                with suppress(ClientError):  # The statement's own has passed the same checks.
                    if recipe := await self._recipe(aggregates, slices, keys[: ways[1]], memory, ceiling):
                        yield recipe
        if recipe := await self._recipe(aggregates, [], [], memory, ceiling):
            yield recipe

    def _sieve(self, axis: Axis) -> Sieve:
        return self._finder.sieves.get(axis.name) or Sieve()

    def _sifted(self, lift: Lift) -> set[Value]:
        return {value for verdicts in self._sieve(lift.view.axis).passes.values() for value in verdicts}

    def _pinned(self, lift: Lift) -> list[Value]:
        """The values that its tests name. A slice has just one, and a key up to a short list."""
        axis = lift.view.axis
        values = self._sieve(axis).listed
        return values if len(values) == 1 or not (axis.of_person or axis.moment) else []

    def _suits_slices(self, lift: Lift, memory: Memory) -> bool:
        axis = lift.view.axis
        return (
            axis.of_person and (not axis.moment or bool(self._pinned(lift))) and not memory.is_scattered(axis)
        )

    async def _as_keys(self, lifts: Sequence[Lift], slices: Sequence[Lift], memory: Memory) -> list[Lift]:
        """Of a row's attributes. They add noise, so they must be few, and their rows asked about often."""
        numbers, spec = self._naming.question.numbers.values(), self._direct.spec
        if any(each.is_scaled or each.adding is Adding.NONE for each in numbers) or not has_margins(spec):
            return []
        chosen, combinations = list[Lift](), 1
        adds_up = all(each.adding is Adding.ALL for each in numbers)
        for lift in (
            each for each in lifts if len(self._pinned(each)) == 1 or (adds_up and self._pinned(each))
        ):
            if (count := await self._count_values(lift, memory)) <= min(
                _MOST_VALUES, _MOST_COMBINATIONS / combinations
            ):
                chosen.append(lift)
                combinations *= int(count)
        rest = self._naming.question.tests - {name for each in (*chosen, *slices) for name in each.tests}
        return chosen if not rest or memory.has_seen(rest) else []

    async def _count_values(self, lift: Lift, memory: Memory) -> float:
        axis, memory = lift.view.axis, Memory(memory.tables, self._naming.question.tests - lift.tests.keys())
        if axis.moment:
            return len({day[:4] for day in memory.days(axis.moment) if day}) or _USUAL_YEARS
        if memory.searched_among(axis) > -inf:
            return max(1, len(memory.values(axis.name)))
        alone = replace(without(self._naming.release, [lift]), keys=(lift.view.key,))
        listed = await list_keys(alone, self._statement, self._reader, self._inputs)
        return len(listed[0].rows) if listed else inf

    async def _recipe(
        self,
        aggregates: Sequence[OutputAggregate],
        slices: Sequence[Lift],
        keys: Sequence[Lift],
        memory: Memory,
        ceiling: Fraction,
    ) -> Recipe | None:
        naming, question = self._naming, self._naming.question
        bounded = await self._statement.work_on_plan(self._bound, aggregates, slices, keys)
        new = (each.view.axis for each in keys if each.view.key not in (naming.release.keys or ()))
        axes = (*question.axes, *new)
        own = lifted(naming.release, aggregates, [], keys)[0]
        factors, listed = await self._factors(own, axes, keys, memory)
        domains = [domain_of(factors, len(axes))] * 2
        if not can_use_known_keys(bounded.spec, ceiling):
            domains = [None, None]
        elif slices and domains[0]:
            domains[1] = domain_of(
                (await self._factors(without(own, slices), axes, keys, memory))[0], len(axes)
            )
        reaches = {axis: memory.searched_among(axis) for axis in question.axes if axis.name not in listed}
        # A calendar that is still open gets its ends from the release itself.
        calendars = {axes[at] for each in factors if each.is_open for at in each.positions}
        are_known = domains[0] and all(reaches[axis] > -inf for axis in reaches.keys() - calendars)
        if keys and not (are_known or bounded.spec.noise_level.is_negligible):
            return None
        searched = min(reaches.values(), default=inf)
        lacks_keys = searched == -inf and not domains[0] and can_use_known_keys(bounded.spec, ceiling)
        pinned = [value for each in slices for value in self._pinned(each)]
        layout = Layout(
            question.tests - {name for each in (*slices, *keys) for name in each.tests},
            axes,
            naming.numbers(bounded),
            shares_of_cost(bounded.spec),
            tuple(each.view.axis for each in slices),
            frozenset(name for each in slices for name in each.tests),
            tuple(pinned) if slices and len(pinned) == len(slices) else None,
            self._narrowed(keys),
            listed,
        )
        groups = prod(len(each.rows) for each in factors if not each.is_open)
        groups = groups if len(question.axes) or keys else 1
        return Recipe(
            bounded,
            layout,
            (domains[0], domains[1]),
            [*slices, *keys],
            bool(keys),
            max(1, groups),
            searched,
            lacks_keys,
        )

    def _bound(
        self, aggregates: Sequence[OutputAggregate], slices: Sequence[Lift], keys: Sequence[Lift]
    ) -> BoundedQuery:
        direct, policy = self._direct, self._statement.policy
        if not (slices or keys) and tuple(aggregates) == direct.release.aggregates:
            return direct
        release, slicing = lifted(direct.release, aggregates, slices, keys)
        level, zone = direct.spec.noise_level, self._statement.timezone
        return BoundedQuery(
            release, self._naming.values, policy.min_group_size, level, policy.tables, zone, slicing
        )

    def _narrowed(self, keys: Sequence[Lift]) -> dict[str, list[str]]:
        """A search says nothing of the values that a test keeps out."""
        naming = self._naming
        tested = {name: {*columns_in(test)} for name, test in naming.tests.items()}
        return {
            axis.name: sorted(name for name, columns in tested.items() if columns & {*columns_in(key)})
            for axis, key in zip(naming.question.axes, naming.release.keys or (), strict=True)
        } | {each.view.axis.name: [] for each in keys}

    async def _factors(
        self, release: Release, axes: Sequence[Axis], keys: Sequence[Lift], memory: Memory
    ) -> tuple[list[KeyValues], frozenset[str]]:
        """The keys' values, as listed or else as shown before, and the axes that are listed."""
        given = {self._labels.positions: self._labels} if self._labels else {}
        # A constant in the place of a key that is given spares the search for its values.
        sought = tuple(UNITS["day"] if (at,) in given else key for at, key in enumerate(release.keys or ()))
        listed = await list_keys(replace(release, keys=sought), self._statement, self._reader, self._inputs)
        factors = {each.positions: each for each in listed} | given
        names = frozenset(
            axes[at].name for each in factors.values() if not each.is_open for at in each.positions
        )
        asked = {(release.keys or ()).index(each.view.key): self._pinned(each) for each in keys}
        for at, axis in enumerate(axes):
            known = factors.get((at,))
            if (
                (at,) in given
                or (known and known.is_complete)
                or (not known and any(at in positions for positions in factors))
            ):
                continue
            if axis.moment:
                days = (
                    memory.days(axis.moment) if memory.searched_among(axis) > -inf or at in asked else set()
                )
                factors |= _calendar(known, days | set(asked.get(at, ())))
                continue
            values = memory.values(axis.name) | set(asked.get(at, ()))
            values = {each for each in values if at in asked or not self._sieve(axis).rules_out(each)}
            if rows := {(each,) for each in values} | {tuple(row) for row in (known.rows if known else ())}:
                factors[at,] = KeyValues((at,), sorted(rows, key=key_order))
        return list(factors.values()), names


def _calendar(listed: KeyValues | None, days: set[Value]) -> dict[tuple[int, ...], KeyValues]:
    """An open one needs no noisy look, if buckets of any length have shown which years are in use."""
    years = {day and day[:4] for day in days}
    if not (listed and listed.is_open and years):
        return {}
    rows = [(value,) for (value,) in listed.rows if (value and value[:4]) in years]
    return {listed.positions: KeyValues(listed.positions, rows)} if rows else {}
