"""Turn what the mechanisms gave into tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import hypot, sqrt

from pgveil.accountant.estimates.excess import STRETCH
from pgveil.accountant.estimates.margins import Estimate
from pgveil.accountant.estimates.rests import with_count
from pgveil.accountant.estimates.rows import group_estimates
from pgveil.accountant.measurements import NoisyHistogram, NoisyRelease, NoisySlices, Outcome, ReleasedGroup
from pgveil.accountant.store.tables import Cell, Gap, Pins, Shape, Stored, Table
from pgveil.model.question import Axis, Key, Number, Question
from pgveil.model.release import WEIGHT, Measured, Mode, Thresholded, Totals, Value


@dataclass(frozen=True, slots=True)
class Layout:
    """What a release that is bought stands for."""

    tests: frozenset[str]  # That it still has, after lifting.
    axes: tuple[Axis, ...]  # Its keys.
    numbers: Mapping[Measured, Number]
    shares: Mapping[int, float]  # Of its cost, by measure.
    slices: tuple[Axis, ...] = ()
    slice_tests: frozenset[str] = frozenset()  # That pick the slice that is asked about.
    asked: Key | None = None  # That slice's values, if it has just one of each.
    narrowed: Mapping[str, Sequence[str]] = field(default_factory=dict)  # The tests of each axis's columns.
    listed: frozenset[str] = frozenset()  # Those whose values need no search, if each is then shown.

    def pins(self, values: Key) -> Pins:
        return tuple((axis.name, axis.stored(value)) for axis, value in zip(self.slices, values, strict=True))

    def of_asked(self) -> "Layout":
        """That of the table in which the people who are asked about are stored."""
        if self.asked is not None or not self.slices:
            return self
        return replace(self, tests=self.tests | self.slice_tests, slices=(), slice_tests=frozenset())

    @property
    def shape(self) -> Shape:
        own = self.of_asked()
        return own.tests, tuple(sorted(axis.name for axis in (*own.slices, *own.axes)))


def record(
    layout: Layout, asked: Outcome, others: NoisySlices | None, possible: tuple[float, float]
) -> list[Table]:
    """`possible` is how many keys each of the two can have, if all of them are known."""
    own = layout.of_asked()
    mine = [(layout.asked or (), asked, possible[0])]
    if others is None:  # Nobody else was counted, so the table can answer for this slice alone.
        rest = [Gap(None, 0, float("inf"))] if own.slices else []
        return [_table(own, mine, rest)]
    theirs = [(key, each, possible[1]) for key, each in others.measured.items()]
    if own is layout:
        return [_table(layout, mine + theirs, [Gap(None, others.rest.value, others.rest.sigma)])]
    people, sigma = _everyone(asked)
    apart = Gap(None, others.rest.value + people, hypot(others.rest.sigma, sigma))
    return [_table(own, mine, []), *([_table(layout, theirs, [apart])] if theirs else [])]


def hopeless(question: Question, among: Gap, threshold: float) -> Table:
    """What a purchase would give, for people who are known to be among so few."""
    return Table(
        question.tests,
        tuple(sorted(question.axes)),
        {},
        [among._replace(pins=())],
        {number.name: 0 for number in question.numbers.values()},
        0,
        max(0, among.people),
        threshold,
        {axis.name: {} for axis in question.axes if axis.moment},
        is_hopeless=True,
    )


def _everyone(outcome: Outcome) -> tuple[float, float]:
    """Its people, and the deviation of that. The first looks at groups can pass over the small ones."""
    release = outcome.release
    if not release.withheld:
        return outcome.people.value, outcome.people.sigma
    return release.people + release.withheld.value, sqrt(2) * release.withheld.sigma


def _table(layout: Layout, slices: Sequence[tuple[Key, Outcome, float]], rest: Sequence[Gap]) -> Table:
    """The first slice speaks for the table."""
    groups = [
        ((*key, *group.key), cell) for key, outcome, _ in slices for group, cell in _cells(layout, outcome)
    ]
    axes = [
        _as_stored(axis, {key[at] for key, _ in groups})
        for at, axis in enumerate((*layout.slices, *layout.axes))
    ]
    order, first = sorted(range(len(axes)), key=lambda at: axes[at].name), slices[0][1]
    all_shown = frozenset() if first.release.hidden else layout.listed
    gaps, histograms = [], dict[tuple[Pins, str], NoisyHistogram]()
    for key, outcome, possible in slices:
        # At a high cost the mechanisms do without known keys.
        is_listed = len(outcome.release.groups) + len(outcome.release.hidden) >= possible
        withheld, pins = outcome.release.withheld, layout.pins(key)
        gaps.append(
            Gap(pins, withheld.value, withheld.sigma, is_listed, outcome.leaves_nobody)
            if withheld
            else Gap(pins, 0, 0, True)
        )
        for contribution, histogram in outcome.release.histograms.items():
            histograms |= dict.fromkeys(
                ((pins, name) for name in _names(layout, outcome, contribution)), histogram
            )
    return Table(
        layout.tests,
        tuple(axes[at] for at in order),
        {tuple(axes[at].stored(key[at]) for at in order): cell for key, cell in groups},
        [*gaps, *rest],
        {number.name: first.rho * layout.shares[at.measure] for at, number in layout.numbers.items()},
        first.rho,
        max(0, first.people.value),
        first.release.threshold,
        {
            axis.name: {axis.stored(key[at]): key[at] for key, _ in groups}
            for at, axis in enumerate(axes)
            if axis.moment and axis in layout.axes
        },
        {name: tests for name, tests in layout.narrowed.items() if first.is_searched or name in all_shown},
        [name for each in first.without_outliers for name in _names(layout, first, each)],
        histograms,
        first.is_hopeless,
    )


def _as_stored(axis: Axis, values: set[Value]) -> Axis:
    """Where clocks go back at midnight, two buckets can begin on one day. They then keep their spelling."""
    return axis if len(set(map(axis.stored, values))) == len(values) else axis._replace(name=axis.spelling)


def _names(layout: Layout, outcome: Outcome, contribution: int) -> Iterator[str]:
    for at, number in layout.numbers.items():
        if at != WEIGHT and outcome.release.spec.contribution_of(at) == contribution:
            yield number.name


def _cells(layout: Layout, outcome: Outcome) -> Iterator[tuple[ReleasedGroup, Cell]]:
    release = outcome.release
    groups, shown = [*release.groups, *release.hidden], group_estimates(release)
    estimates = {
        at: [*(each.read(at) for each in shown), *(_hidden(release, each, at) for each in release.hidden)]
        for at in layout.numbers
    }
    people = _people(outcome, groups, estimates)
    samplings = {at: _sampling(release, at, each, len(shown)) for at, each in estimates.items()}
    for place, group in enumerate(groups):
        numbers = {
            number.name: Stored(
                estimates[at][place],
                outcome.rho * layout.shares[at.measure],
                samplings[at][place],
                _counted_by(layout, release, at),
                _noise(release, group, at, estimates[at][place]),
            )
            for at, number in layout.numbers.items()
        }
        is_shown = place < len(shown) and release.threshold is not None
        yield group, Cell(is_shown, people[place], numbers, group.weight.value if group.weight else 0)


def _noise(release: NoisyRelease, group: ReleasedGroup, number: Measured, estimate: Estimate) -> float:
    bound = None if number == WEIGHT else release.bounds[release.spec.contribution_of(number)]
    of_forecast = STRETCH * bound.excess_ratio_sigma * estimate.value if bound and not bound.rest else 0
    return sqrt(
        max(estimate.sigma**2 - of_forecast**2, min(estimate.sigma, group.measurement(number).sigma) ** 2)
    )


def _counted_by(layout: Layout, release: NoisyRelease, number: Measured) -> str | None:
    measure = None if number == WEIGHT else release.spec.measures[number.measure]
    count = (measure.counted_by or measure.follows) if isinstance(measure, Totals) else None
    return layout.numbers[count].name if count else None


def _hidden(release: NoisyRelease, group: ReleasedGroup, number: Measured) -> Estimate:
    """Its flat zone may have taken all of it, and its own excess is mostly noise."""
    assert isinstance(release.spec.selection, Thresholded)
    measured = group.measurement(number)
    measure = None if number == WEIGHT else release.spec.measures[number.measure]
    zone = (release.spec.selection.min_group_size - 1) * (measured.bound.size if measure else 1)
    bound = measure and release.bounds[release.spec.contribution_of(number)]
    value, centre = measured.value, sum(measured.bound.ends or (0, 0)) / 2
    if measured.bound.multiple and isinstance(measure, Totals) and measure.follows:
        rest, count = (
            Estimate.of(measured)._replace(loss_sigma=zone / 2),
            _hidden(release, group, measure.follows),
        )
        return with_count(release.spec, number.measure, rest, count, measured.bound.multiple)
    if centre and isinstance(measure, Totals) and measure.counted_by:
        value += centre * group.measurement(measure.counted_by).value
    excess = value * STRETCH * bound.excess_ratio if bound else 0
    estimate = Estimate.of(measured._replace(level=0))
    return estimate._replace(value=value + excess, centre=centre, loss_sigma=hypot(zone / 2, excess))


def _people(
    outcome: Outcome, groups: Sequence[ReleasedGroup], estimates: Mapping[Measured, Sequence[Estimate]]
) -> list[float]:
    """In proportion to whichever of the groups' totals stands out most from its noise."""
    release = outcome.release
    if release.threshold is None:
        return [max(0, outcome.people.value)]
    if any(isinstance(each, Mode) for each in release.spec.measures):
        return [release.people / len(groups) for _ in groups]
    columns = [[Estimate.of(each.weight) for each in groups if each.weight]]
    columns += [
        [*column]
        for at, column in estimates.items()
        if at != WEIGHT
        and isinstance(release.spec.measures[at.measure], Totals)
        and all(each.is_usable and each.sigma and not each.spread for each in column)
    ]
    shown = len(release.groups)
    best = max(columns, key=lambda column: sum(each.value / each.sigma for each in column[:shown]))
    in_all = sum(each.value for each in best[:shown])
    return [each.value * release.people / in_all if in_all > 0 else 0 for each in best]


def _sampling(release: NoisyRelease, number: Measured, column: Sequence[Estimate], shown: int) -> list[float]:
    """The root of the sum of what each of a group's people adds, squared."""
    sizes = [max(abs(each.value), each.spread) for each in column]
    if number == WEIGHT:
        return list(map(sqrt, sizes))
    if not isinstance(release.spec.measures[number.measure], Totals):
        return [0] * len(column)
    contribution = release.spec.contribution_of(number)
    described, bound = release.spec.contributions[contribution], release.bounds[contribution]
    if not described.grid:  # Nobody adds more than the bound, and most may add far less.
        return [sqrt(size) if described.bound == 1 else 0 for size in sizes]
    per_unit = bound.squares / max(sum(sizes[:shown]), bound.mass) if bound and bound.mass else 0
    return [sqrt(size * per_unit) for size in sizes]
