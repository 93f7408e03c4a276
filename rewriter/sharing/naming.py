"""Name the parts of a release, so that the measurements that could answer it are found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import assert_never

from pgveil.model.policy import Name, Policy
from pgveil.model.question import Adding, Axis, Number, Question
from pgveil.model.release import (
    WEIGHT,
    DistinctValues,
    Measure,
    Measured,
    Mode,
    Quantiles,
    Totals,
    numbers_in,
)
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.bounded.totals import PersonTotal, TotalKind
from pgveil.rewriter.constants import reads_clock
from pgveil.rewriter.digests import digest
from pgveil.rewriter.domains.equality import is_whole
from pgveil.rewriter.fingerprint import Fingerprints, PartDigests, labels, ownerships, reopenings
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Values
from pgveil.rewriter.scalar.spellings import has_one_spelling
from pgveil.rewriter.sharing.buckets import UNIT_VALUES, UNITS, Bucket, as_bucket
from pgveil.rewriter.sharing.rows import take_apart
from pgveil.rewriter.trees import columns_in, nodes
from pgveil.rewriter.types import MOMENTS, NUMBERS, STRINGS

_LARGEST_SIEVED = 200  # In nodes.
_SIEVED_KINDS = (*NUMBERS, *STRINGS, *MOMENTS, "bool", "enum", "uuid")


@dataclass(frozen=True, slots=True)
class View:
    """A key that a stored table could have, and that some of a release's tests and keys follow from."""

    axis: Axis
    key: Expr
    bucket: Bucket | None = None


class Naming:
    """Of one release, and any that is lifted from it. `terms` is what else its answer rests on."""

    def __init__(
        self, bounded: BoundedQuery, values: Values, policy: Policy, prints: Fingerprints, terms: str
    ) -> None:
        self.release = release = bounded.release
        self.values, self._policy, self._prints = {**values, **UNIT_VALUES}, policy, prints
        self.parts = parts = take_apart(release, policy.tables)
        self._digests = digests = prints.parts(parts.labels, self.values)
        # One name can stand for several conditions, such as `x = 1` and `1 = x`.
        self.names = {each: digests.of(each) for each in parts.tests if not self._is_true(each)}
        self.tests = {name: test for test, name in self.names.items()}
        axes = list[Axis]()
        for key in release.keys or ():
            axis = self.axis(key)
            is_repeated = any(axis.name == each.name for each in axes)
            axes.append(axis._replace(name=digest(axis.spelling, len(axes))) if is_repeated else axis)
        topic: list[object] = [
            terms,
            sorted(map(digests.of, (*parts.core, *parts.row_filters))),
            ownerships(tuple(parts.core), policy.tables),
        ]
        # Closed buckets outlast a reopening, but for the days that it names.
        self.lasting_topic = digest(topic, digests.of(release.sensitive_columns))
        topic.append(reopenings(release, policy.tables))
        # A mode is chosen, and diversity tested, for just these groups of just these rows.
        self.is_rigid = release.mode or bool(release.sensitive_columns)
        if self.is_rigid:
            topic.append([sorted(self.tests), axes, release.mode, digests.of(release.sensitive_columns)])
        self.question = Question(
            digest(topic), frozenset(self.tests), tuple(axes), bounded.spec, self.numbers(bounded)
        )

    def _is_true(self, test: Expr) -> bool:
        """Such as the `1 = 1` that tools begin a WHERE with."""
        return isinstance(test, Constant) and self.values[test] == b"t" and not reads_clock(test)

    def axis(self, key: Expr) -> Axis:
        name = spelling = digest(self._digests.of(key), self._enum_labels(key))
        if bucket := as_bucket(key, self.values):
            name = f"{self._digests.of(bucket.moment)}/{bucket.unit}"
        is_own = self.release.one_group_each and key in (self.release.keys or ())
        return Axis(name, spelling, is_own or self.is_of_person(key))

    def is_of_person(self, value: Expr) -> bool:
        """Whether it has one value for each person, even without the tests of single columns."""
        facts = self.release.owner_facts
        return bool(facts and is_plain(value) and {each.scan for each in columns_in(value)} <= facts.scans)

    def _enum_labels(self, key: Expr) -> tuple[str, ...] | None:
        """A stored value is a label, which the steward may since have renamed."""
        if not key.type.enum_schema:
            return None
        enum = Name(key.type.enum_schema, key.type.name)
        columns = (column for table in self._policy.tables.values() for column in table.columns)
        return next((column.labels for column in columns if column.type == enum), None)

    @cached_property
    def views(self) -> Mapping[str, View]:
        """By their axes' names."""
        keys, views = self.release.keys or (), dict[str, View]()
        sieved = tuple(each for each in (*self.tests.values(), *keys) if is_plain(each))
        for part in dict.fromkeys((*nodes(sieved), *keys)):
            if isinstance(part, ColumnValue) and part.type.kind in MOMENTS:
                buckets = (Bucket(part, unit) for unit in UNITS)
                views |= {(axis := self.axis(each.key)).name: View(axis, each.key, each) for each in buckets}
            if isinstance(part, Call | ColumnValue) and self._tells_its_value(part):
                views.setdefault((axis := self.axis(part)).name, View(axis, part))
        return views

    def _tells_its_value(self, key: Expr) -> bool:
        """Whether all the rows of a group have the very value that is printed for it."""
        is_spelt = has_one_spelling(key, self.values) or is_whole(key, self.values)
        return (
            key.type.kind in _SIEVED_KINDS and is_spelt and is_plain(key) and not as_bucket(key, self.values)
        )

    def numbers(self, bounded: BoundedQuery) -> dict[Measured, Number]:
        """Those that its outputs are made of."""
        digests = self._prints.parts({**labels(bounded.hardened), **self.parts.labels}, self.values)
        numbers = {
            Measured(at, position): number
            for at, measure in enumerate(bounded.spec.measures)
            for position, number in enumerate(_numbers(measure, bounded.contributions, digests))
        }
        if any(WEIGHT in numbers_in(each) for each in bounded.spec.outputs):
            people = PersonTotal(
                TotalKind.COUNT if bounded.release.one_row_each else TotalKind.PRESENCE, None, ""
            )
            (numbers[WEIGHT],) = _numbers(Totals((0,)), [people], digests)
        return numbers


def is_plain(expr: Expr) -> bool:
    """Whether it follows from the columns of one row, and is small enough to be looked into."""
    return expr.size <= _LARGEST_SIEVED and all(
        isinstance(node, Call | Constant | ColumnValue) for node in nodes(expr)
    )


def _numbers(measure: Measure, totals: Sequence[PersonTotal], digests: PartDigests) -> Iterator[Number]:
    own = [totals[at] for at in measure.contributions]
    names = [digests.of_total(replace(each, scaled_with=())) for each in own]
    is_scaled = any(each.bound for each in own)
    match measure:
        case Totals():
            adding = Adding.OF_OTHER_PEOPLE
            if len(own) == 1 and not is_scaled:
                adding = Adding.AT_MOST if own[0].kind is TotalKind.PRESENCE else Adding.ALL
            yield from (Number(digest(names, at), adding, is_scaled) for at in range(len(own)))
        case DistinctValues():
            yield Number(digest(names), Adding.NONE, is_scaled)
        case Quantiles(_, targets, grid):
            is_scaled &= not measure.is_extreme
            yield from (
                Number(digest(names, target, repr(grid.decimals), grid.is_fine), Adding.NONE, is_scaled)
                for target in targets
            )
        case Mode():
            pass
        case _:
            assert_never(measure)
