"""Plan a release whose rows lie in time: its closed buckets are bought once, and kept for good."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from fractions import Fraction
from math import inf, sqrt

from pgveil.accountant.store.deriving import Derived, derive
from pgveil.accountant.store.judging import FULL_STRENGTH, Judge, worst_error
from pgveil.accountant.store.memory import Memory
from pgveil.accountant.store.scheduling import Schedule, Window, labels_of, schedule
from pgveil.accountant.store.series import LABEL, Pin, Series, history_of, series_in, with_spans
from pgveil.accountant.store.stitching import stitch
from pgveil.accountant.store.tables import Table, Timed
from pgveil.engine.desk import Desk
from pgveil.engine.planner import Order, Planner, name_release
from pgveil.engine.recipes import Recipes
from pgveil.engine.sieves import SieveFinder
from pgveil.engine.turns import in_turn
from pgveil.model.domains import KeyValues
from pgveil.model.question import Adding, Axis
from pgveil.model.release import WEIGHT, numbers_in
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.digests import digest
from pgveil.rewriter.fingerprint import reopenings
from pgveil.rewriter.plan import Release, Values
from pgveil.rewriter.sharing.buckets import Bucket
from pgveil.rewriter.sharing.naming import Naming
from pgveil.rewriter.sharing.pieces import Piece
from pgveil.rewriter.sharing.timeline import Timeline, first_open_day, reopened

_MANY_BUCKETS, _FOR_SEARCH = 8, Fraction(1, 8)


class ClosedPlanner:
    """Serves one release, as `Planner` does. Where it `gives_way`, that one answers instead."""

    def __init__(self, bounded: BoundedQuery, naming: Naming, timeline: Timeline, desk: Desk) -> None:
        assert desk.statement.target is not None
        self._bounded, self._naming, self._timeline, self._desk = bounded, naming, timeline, desk
        self._question = question = naming.question
        self._target = desk.statement.target
        self._tests = question.tests - timeline.lower.keys() - timeline.upper.keys()
        self._axes = [axis for at, axis in enumerate(question.axes) if at not in timeline.keys]
        moment = naming.axis(timeline.moment)
        # Only the timed table's reopenings name days. Any other's drops every bucket that read it.
        again = reopenings(naming.release, desk.statement.policy.tables)
        self._topic = digest(
            naming.lasting_topic,
            moment.spelling,
            sorted(axis.name for axis in self._axes),
            *((name, count) for name, count in again if name != timeline.table.name),
        )
        self._finder = SieveFinder(naming, desk)
        self._pins: dict[str, Pin] = {}
        self._tables, self._ceiling, self._is_poor_sibling = list[Table](), Fraction(), False
        self.derived = Derived(question, {})
        self.wanting: list[int] | None = None
        self.used, self.gives_way = set[Table](), False

    async def consult(self, share: Fraction) -> None:
        desk, timeline = self._desk, self._timeline
        since = timeline.start and timeline.start.date()
        self._tables = await desk.holdings.tables([self._topic, self._question.topic], self._tests, since)
        recipes = Recipes(self._bounded, self._naming, desk, self._finder, fixed=[timeline.moment])
        self._pins, self._ceiling = await recipes.pins(), share * desk.holdings.usable_ceiling
        await self._weigh()

    @property
    def _adds_up(self) -> bool:
        numbers = self._question.numbers.values()
        return not self._naming.is_rigid and all(each.adding is Adding.ALL for each in numbers)

    @property
    def _window(self) -> Window:
        timeline, holdings = self._timeline, self._desk.holdings
        takes_nulls = timeline.moment.nullable and not (timeline.lower or timeline.upper)
        return Window(
            timeline.start,
            timeline.end,
            digest(sorted(timeline.lower)),
            digest(sorted(timeline.upper), takes_nulls),
            timeline.grain,
            self._adds_up,
            timeline.moves,
            first_open_day(
                timeline, holdings.local_now, self._desk.statement.timezone, holdings.database_zone
            ),
        )

    def _series(self) -> list[Series]:
        found, untimed = [], replace(self._question, tests=self._tests, axes=tuple(self._axes))
        for table in (each for each in self._tables if each.timed):
            if series := series_in(table, untimed, self._pins, worst_error(self._target)):
                if series.is_poor:
                    self._is_poor_sibling = True
                    continue
                again = reopened(self._timeline, series.timed.reopenings, self._desk.statement.timezone)
                found.append(with_spans(series, again, is_current=self._desk.holdings.is_current(table)))
        return found

    async def _weigh(self) -> None:
        window, numbers = self._window, self._question.numbers
        has_own_bucket = (
            any(axis.name == self._bucket_axis.name for axis in self._question.axes)
            if self._bucket_axis
            else True
        )
        if not window.is_useful or not (self._adds_up or has_own_bucket):
            self.gives_way = True
            return
        names = [each.name for each in numbers.values()] or [""]
        self._schedule = plan = await in_turn(
            self._desk.statement.analyst, lambda: schedule(window, names, self._series())
        )
        outputs = self._question.spec.outputs
        lacking = [
            at
            for at, each in enumerate(outputs)
            if any(numbers[one].name in plan.lacking for one in numbers_in(each))
        ]
        self.wanting = lacking if plan.to_buy else None
        self.used = {pick.series.table for picks in plan.picks.values() for pick in picks}
        if not all(plan.picks.values()):
            return
        table = await in_turn(
            self._desk.statement.analyst,
            stitch,
            plan.picks,
            self._question,
            self._axes,
            self._bucket_axis,
        )
        await self._finder.cover(Memory([table], self._question.tests))
        self.derived = await in_turn(
            self._desk.statement.analyst, derive, self._question, self._finder.sieves, [table]
        )
        # A window of which little is at hand yet is not judged by that little.
        if not plan.to_buy or plan.is_mostly_held:
            self.gives_way = not self._is_worth_keeping(plan)

    @property
    def _bucket_axis(self) -> Axis | None:
        grain = self._timeline.grain
        return (
            self._naming.axis(Bucket(self._timeline.moment, grain).key)._replace(spelling="")
            if grain
            else None
        )

    def _is_worth_keeping(self, plan: Schedule) -> bool:
        """A sum of many small buckets can be far worse than one measurement of them all."""
        derived, outputs = self.derived, range(len(self._question.spec.outputs))
        if not derived.sources:
            return False
        if plan.parts_per_figure <= 1 and not derived.main.fit.is_rolled_up:
            return True
        if self._question.axes and derived.main.coverage.is_clearly_partial:
            return False
        judge = Judge(derived, self._target, Memory([], self._question.tests), self._finder.sieves)
        if self._question.spec.noise_level.is_negligible:
            return all(judge.shortfall(each) <= 1 for each in outputs)
        return all(judge.typical_error(each) <= worst_error(self._target) for each in outputs)

    @property
    def is_tolerable(self) -> bool:
        """A series without its latest buckets would pass for one in which nothing has happened since."""
        return False

    async def orders(self) -> AsyncIterator[Order]:
        desk, plan, direct = self._desk, self._schedule, self._bounded
        aggregates = [direct.release.aggregates[at] for at in self.wanting or ()]
        if any(len(measure.contributions) > 1 for measure in direct.spec.measures):
            aggregates = list(direct.release.aggregates)
        labels = labels_of(plan.to_buy, len(self._axes), desk.holdings.local_now.date())
        piece = await in_turn(
            desk.statement.analyst, Piece, self._naming, self._timeline, plan.to_buy, aggregates
        )
        await self._plan(piece.release, piece.values, labels)
        async for order in self._orders():
            if not (len(labels.rows) >= _MANY_BUCKETS and order.recipe.lacks_keys):
                yield order
                continue
            # Keys show far more easily over all of the time than in one bucket, which is bought only once.
            await self._plan(piece.keys_alone, piece.values, None)
            async for search in self._piece.orders():
                if not search.recipe.lifts:
                    yield replace(search, share=_FOR_SEARCH, name=order.name, is_search=True)
            await self._plan(piece.release, piece.values, labels)
            async for informed in self._orders():
                yield informed
            return

    async def _orders(self) -> AsyncIterator[Order]:
        if self._piece.wanting is None:  # Tables of this refresh period answer it, so it is left to them.
            return
        async for order in self._piece.orders(is_poor_sibling=self._is_poor_sibling):
            yield self._with_history(order)

    async def _plan(self, release: Release, values: Values, labels: KeyValues | None) -> None:
        def write() -> tuple[BoundedQuery, Naming, Desk]:
            bounded, own = self._desk.rewritten(self._bounded, release, values)
            return bounded, name_release(bounded, own.statement, own.inputs), own

        bounded, naming, own = await in_turn(self._desk.statement.analyst, write)
        self._piece = Planner(bounded, naming, own, labels=labels, fixed=[self._timeline.moment])
        self._time_tests = naming.question.tests - self._tests
        await self._piece.look_at(self._as_hints(), self._ceiling)

    def _as_hints(self) -> list[Table]:
        """They tell of its keys, and have none of its rows. Those with its other tests were asked before."""
        seen = self._time_tests
        return [
            replace(each, tests=each.tests | seen | {LABEL}) if each.timed else each for each in self._tables
        ]

    def _with_history(self, order: Order) -> Order:
        """Earlier buckets tell what bound to expect, and that a figure must not be left without this one."""
        series, spec, aim = self._series(), order.recipe.bounded.spec, order.aim
        history = {
            spec.contribution_of(at): history_of(series, number.name, self._schedule.to_buy, grid)
            for at, number in order.recipe.layout.numbers.items()
            if at != WEIGHT and (grid := spec.contributions[spec.contribution_of(at)].grid)
        }
        parts, worst = self._schedule.parts_per_figure, aim.worst_error
        if parts > 1 and not self.used and not spec.noise_level.is_negligible:
            worst = min(worst, worst_error(self._target) * sqrt(parts))
        aim = replace(aim, history=history, worst_error=worst, is_part=parts > 1 and bool(self.used))
        spans = self._schedule.to_buy
        name = digest(order.name, self._topic, spans, len(self._timeline.table.reopenings))
        return replace(
            order, outputs=self.wanting or (), aim=aim, shaped_by=self._tables, name=name, spans=spans
        )

    async def learn(self, order: Order, bought: Sequence[Table]) -> None:
        if order.is_search:
            self._desk.holdings.add(self._question.topic, bought, teaches=True)
            self._tables += bought
            return
        await self._piece.look_at([*self._piece.memory.tables, *bought], self._ceiling)
        is_full = bought[0].rho >= FULL_STRENGTH * order.share * self._ceiling
        if order.aim.worst_error < inf and not is_full and self._piece.wanting is not None:
            self.gives_way = not order.recipe.is_spread  # It was given up. The next recipe may do better.
            return
        spans, label = self._schedule.to_buy, order.recipe.layout.axes[len(self._axes)]
        asked = tuple(
            (name, value)
            for name, pin in self._pins.items()
            if pin.tests.isdisjoint(bought[0].tests)
            for value in pin.values
        )
        timed = Timed(spans, len(self._timeline.table.reopenings), asked, is_full)
        tables = [each.relabelled(label, LABEL, each.tests - self._time_tests, timed) for each in bought]
        closed_until = max((span.end for span in spans if span.is_closed), default=None)
        self._desk.holdings.add(self._topic, tables, closed_until=closed_until)
        self._tables += tables
        await self._weigh()
        self.gives_way |= self.wanting is not None
