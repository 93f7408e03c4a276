"""Decide how a release is answered: from the analyst's tables alone, or by buying what those lack.

It reads only public values and what this analyst has paid for, so its choices reveal nothing more.
"""

import logging
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import inf, prod

from cachetools import LRUCache

from pgveil.accountant.estimates.history import History
from pgveil.accountant.measurements import NoisySlices, Outcome, Verdict
from pgveil.accountant.mechanisms.calibration import has_margins, shares_of_cost
from pgveil.accountant.mechanisms.sizing import fewest_people
from pgveil.accountant.mechanisms.steering import Aim
from pgveil.accountant.store.deriving import Derived, Source, derive
from pgveil.accountant.store.judging import FULL_STRENGTH, Judge, worst_error
from pgveil.accountant.store.memory import Memory
from pgveil.accountant.store.recording import hopeless, record
from pgveil.accountant.store.tables import FORMAT, Table
from pgveil.engine.desk import Desk
from pgveil.engine.recipes import Recipe, Recipes
from pgveil.engine.sieves import SieveFinder
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.domains import KeyValues
from pgveil.model.release import WEIGHT, Mean, Row, Totals, numbers_in
from pgveil.model.spans import Span
from pgveil.model.target import Target
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.digests import digest
from pgveil.rewriter.fingerprint import Fingerprints
from pgveil.rewriter.plan import AggregateKind, ColumnValue, OutputAggregate
from pgveil.rewriter.sharing.lifting import possible_lifts
from pgveil.rewriter.sharing.naming import Naming

log = logging.getLogger(__name__)

_FOR_SIBLINGS = 1.25  # Times the cost that the target needs, so that siblings of about its size meet it too.
# Of the ceiling, for a value that a lifted table serves poorly. Its siblings are likely to be asked for next.
_FOR_ONE_SIBLING = Fraction(1, 3)
_WHEN_SHORT = 2  # Times the default target, once a short budget has lowered the ceiling.
_named = LRUCache[BoundedQuery, Naming](maxsize=64)


@dataclass(frozen=True, slots=True)
class Order:
    """A purchase that the planner asks for."""

    recipe: Recipe
    outputs: Sequence[int]  # Of the release, that it is for.
    share: Fraction  # Of the release's ceiling, that it may spend.
    aim: Aim
    shaped_by: Collection[Table]
    name: str  # The same for orders that measure the same, whichever sibling each asks about.
    allowed: Fraction  # The part of what it could have had that `share` is.
    spans: Sequence[Span] = ()  # If it is for only some of the release's time.
    is_search: bool = False  # It only finds the keys for the next order.

    def tables(self, asked: Outcome, others: NoisySlices | None) -> list[Table]:
        return [replace(each, allowed=float(self.allowed)) for each in _tables(self.recipe, asked, others)]


def _tables(recipe: Recipe, asked: Outcome, others: NoisySlices | None) -> list[Table]:
    mine, theirs = (
        prod(len(each.rows) for each in domain.factors) if domain and domain.is_complete else inf
        for domain in recipe.domains
    )
    return record(recipe.layout, asked, others, (mine, theirs))


def name_release(
    bounded: BoundedQuery, statement: PrivateStatement, inputs: Mapping[int, Sequence[Row]]
) -> Naming:
    """Requires: `inputs` has the rows of those that it reads."""
    prints = Fingerprints(statement.query.inputs, statement.values, inputs, statement.session)
    terms = digest(FORMAT, statement.mechanism, statement.policy.min_group_size, statement.timezone)
    return Naming(bounded, statement.values, statement.policy, prints, terms)


async def naming_of(
    bounded: BoundedQuery, statement: PrivateStatement, inputs: Mapping[int, Sequence[Row]]
) -> Naming:
    """A small statement's is kept for its later steps. It reads no `inputs`, so `bounded` decides it."""
    naming = _named.get(bounded) or await statement.work_on_plan(name_release, bounded, statement, inputs)
    if statement.is_small:
        _named[bounded] = naming
    return naming


def siblings_key(naming: Naming) -> str:
    """The same for releases that differ only in filters that could be lifted."""
    question, lifted = naming.question, {name for each in possible_lifts(naming) for name in each.tests}
    numbers = sorted(each.name for each in question.numbers.values())
    return digest(question.topic, sorted(question.tests - lifted), sorted(question.axes), numbers)


class Planner:
    """Serves one release."""

    derived: Derived
    gives_way = False

    def __init__(
        self,
        bounded: BoundedQuery,
        naming: Naming,
        desk: Desk,
        fixed: Collection[ColumnValue] = (),
        labels: KeyValues | None = None,
    ) -> None:
        assert desk.statement.target is not None
        self._bounded, self.question, self._statement = bounded, naming.question, desk.statement
        self._target, self._shares = desk.statement.target, shares_of_cost(bounded.spec)
        self._finder, self._holdings = SieveFinder(naming, desk), desk.holdings
        self._recipes = Recipes(bounded, naming, desk, self._finder, fixed, labels)
        self.memory, self._ceiling = Memory([], self.question.tests), Fraction()
        self.wanting: list[int] | None = None  # The outputs that are worth buying.
        self._few: Table | None = None  # One that shows its people to be too few for any purchase.

    @property
    def used(self) -> set[Table]:
        return {self._few} if self._few else self.derived.tables

    async def consult(self, share: Fraction) -> None:
        """`share` is the release's, of the statement's ceiling."""
        tables = await self._holdings.tables([self.question.topic], self.question.tests)
        await self.look_at(tables, share * self._holdings.usable_ceiling)

    async def look_at(self, tables: Sequence[Table], ceiling: Fraction) -> None:
        self.memory, self._ceiling = Memory(tables, self.question.tests), ceiling
        await self._finder.cover(self.memory)
        await in_turn(self._statement.analyst, self._weigh)

    async def learn(self, _order: Order, bought: Sequence[Table]) -> None:
        """Its own purchases need no more sieves."""
        for table in bought:
            self._holdings.add(self.question.topic, [table], teaches=self.memory.learns_from(table))
        self.memory = Memory([*self.memory.tables, *bought], self.question.tests)
        await in_turn(self._statement.analyst, self._weigh)

    def _weigh(self) -> None:
        self.derived = derive(self.question, self._finder.sieves, self.memory.tables)
        full: dict[int | None, float] = {None: float(self._ceiling)}
        full |= {measure: share * float(self._ceiling) for measure, share in self._shares.items()}
        if self._is_default:
            full |= {at: full[at] * source.fit.table.allowed for at, source in self.derived.sources.items()}
        self.wanting = self._judge(self.derived, self.memory).wanting(
            full, has_margins=has_margins(self.question.spec)
        )
        sieves, fewest = self._finder.sieves, fewest_people(self._ceiling)
        self._few = None if self.wanting is None else self.memory.counted_among_few(sieves, fewest)
        if self._few:
            nobody = hopeless(self.question, self._few.gaps[-1], fewest)
            self.derived, self.wanting = derive(self.question, sieves, [nobody]), None

    def _judge(self, derived: Derived, memory: Memory) -> Judge:
        return Judge(derived, self._aimed, memory, self._finder.sieves, fewest_people(self._ceiling))

    @property
    def _is_default(self) -> bool:
        """Whether nobody has chosen the target."""
        return self._target.minds_sampling

    @property
    def _aimed(self) -> Target:
        is_short = self._is_default and self._holdings.is_lowered
        return Target(_WHEN_SHORT * self._target.error, minds_sampling=False) if is_short else self._target

    @property
    def is_tolerable(self) -> bool:
        """Whether what is derived is better than a refusal."""
        derived, outputs = self.derived, range(len(self.question.spec.outputs))
        if not derived.groups or (self.question.axes and derived.main.may_lose_groups):
            return False
        return self._judge(derived, self.memory).verdict(outputs).typical_error <= worst_error(self._target)

    async def orders(self, *, is_poor_sibling: bool = False) -> AsyncIterator[Order]:
        """Those that could improve the answer, the best first. Requires: it is wanting."""
        outputs, sources = self.wanting or [], self.derived.sources.values()
        is_poor_sibling |= any(each.is_far_noisier and self._is_full(each) for each in sources)
        most = _FOR_ONE_SIBLING if is_poor_sibling and self._is_default else Fraction(1)
        async for recipe in self._recipes.for_aggregates(
            self._aggregates(outputs), self.memory, self._ceiling
        ):
            if recipe.is_spread and is_poor_sibling:
                continue
            if order := self._order(recipe, outputs, most):
                yield order
            elif not recipe.is_spread:  # The ceiling has gone into these very numbers.
                return

    def _is_full(self, source: Source) -> bool:
        return source.fit.table.rho >= FULL_STRENGTH * self._ceiling

    def _aggregates(self, outputs: Sequence[int]) -> list[OutputAggregate]:
        """An average whose count is good enough needs only its sum."""
        release, spec = self._bounded.release, self.question.spec
        if release.mode or not all(map(self._is_plain, range(len(spec.outputs)))):
            return list(release.aggregates)
        aggregates = []
        for at in outputs:
            aggregate, estimator = release.aggregates[at], spec.outputs[at]
            if isinstance(estimator, Mean) and self._needs_only_sum(estimator):
                aggregate = replace(
                    aggregate, kind=AggregateKind.SUM, label=aggregate.label.replace("avg", "sum", 1)
                )
            aggregates.append(aggregate)
        return aggregates

    def _is_plain(self, output: int) -> bool:
        """Whether its numbers are the same whichever other outputs are measured with it."""
        spec = self.question.spec
        measures = (
            spec.measures[each.measure] for each in numbers_in(spec.outputs[output]) if each != WEIGHT
        )
        return all(len(each.contributions) == 1 for each in measures)

    def _needs_only_sum(self, mean: Mean) -> bool:
        measure, source = (
            self.question.spec.measures[mean.total.measure],
            self.derived.sources.get(mean.count.measure),
        )
        if mean.centre or not isinstance(measure, Totals) or measure.counted_by or not source:
            return False
        is_full = (
            source.rho / source.dilution >= FULL_STRENGTH * self._shares[mean.count.measure] * self._ceiling
        )
        return not source.may_lose_groups and (is_full or source.error <= self._target.error / 3)

    def _order(self, recipe: Recipe, outputs: Sequence[int], most: Fraction) -> Order | None:
        layout, question = recipe.layout, self.question
        bought = {number.name for number in layout.numbers.values()}
        needed = [at for output in outputs for at in numbers_in(question.spec.outputs[output])]
        if any(
            question.numbers[at].name not in bought and at.measure not in self.derived.sources
            for at in needed
        ):
            return None
        shaped_by = self.memory.bearing_on(
            (*layout.slices, *layout.axes), (each.name for each in question.numbers.values())
        )
        memory, pins = Memory(shaped_by, question.tests), layout.pins(layout.asked) if layout.asked else ()
        share = most * self._share_of(bought)
        held = min(
            (
                memory.rho(layout.shape, pins, each.name) / layout.shares[at.measure]
                for at, each in layout.numbers.items()
            ),
            default=memory.rho(layout.shape, pins, None),
        )
        if held >= FULL_STRENGTH * share * self._ceiling:
            return None
        # Only totals of known keys gain from being averaged with earlier ones.
        is_averaged = all(isinstance(each, Totals) for each in recipe.bounded.spec.measures)
        held = (
            held
            if is_averaged and (recipe.domains[0] or not layout.axes) and recipe.searched_among > -inf
            else 0
        )
        spec, is_negligible = recipe.bounded.spec, question.spec.noise_level.is_negligible
        learned = {spec.contribution_of(at): each.name for at, each in layout.numbers.items() if at != WEIGHT}
        histograms = {at: memory.histogram(layout.shape, pins, name) for at, name in learned.items()}

        # Siblings under filters that have never been asked before may never be asked for.
        is_habitual = not layout.tests or self.memory.has_seen(layout.tests)
        spare = _FOR_SIBLINGS if recipe.lifts and is_habitual else 1

        def judge(outcome: Outcome) -> Verdict:
            try:
                tables = [*shaped_by, *_tables(recipe, outcome, None)]
                derived = derive(question, self._finder.sieves, tables)
                verdict = self._judge(derived, Memory(tables, question.tests)).verdict(outputs)
            except Exception:  # It reads only noisy values, so its failure is no reason for a hold.
                log.exception("could not judge a round, so the whole ceiling is spent")
                return Verdict(inf, 0)
            sources = derived.sources.values()
            if recipe.is_spread and sources and not any(each.is_far_noisier for each in sources):
                verdict = verdict._replace(typical_error=0)  # No other recipe would do better, so it goes on.
            return verdict._replace(shortfall=verdict.shortfall * spare)

        aim = Aim(
            self._aimed,
            judge,
            recipe.groups,
            held,
            recipe.searched_among,
            {at: memory.inspected_among(name) for at, name in learned.items()},
            {
                at: each
                for at, each in histograms.items()
                if each and each.grid == spec.contributions[at].grid
            },
            {at: History(models=memory.models(name)) for at, name in learned.items()},
            worst_error=worst_error(self._target) if recipe.is_spread and not is_negligible else inf,
        )
        share -= Fraction(held) / self._ceiling
        own = layout.of_asked()
        name = digest(
            question.topic, sorted(own.tests), own.slices, sorted(own.axes), sorted(bought), held > 0, most
        )
        # With negligible noise, a lifted key may withhold the group that is asked for. Half is kept for that.
        share /= 2 if recipe.is_spread and is_negligible else 1
        return Order(recipe, outputs, share, aim, shaped_by, name, most)

    def _share_of(self, names: Collection[str]) -> Fraction:
        """Of the release's ceiling, that these numbers would have had beside its others."""
        measures = {at.measure for at in self.question.numbers}
        bought = {at.measure for at, number in self.question.numbers.items() if number.name in names}
        if bought == measures:
            return Fraction(1)
        return Fraction(
            sum(self._shares[each] for each in bought) / sum(self._shares[each] for each in measures)
        )
