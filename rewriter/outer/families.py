"""Find the releases that aggregate the very same rows, and how their counts and sums must relate."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pgveil.model.agreement import Family, Quantity
from pgveil.rewriter.function import Form
from pgveil.rewriter.outer.centres import rows_before_centres
from pgveil.rewriter.plan import (
    AggregateKind,
    ColumnValue,
    Constant,
    Expr,
    Injected,
    Input,
    OutputAggregate,
    Relation,
    Release,
    Staged,
    Values,
)
from pgveil.rewriter.trees import is_call, nodes

_COUNTS = (AggregateKind.COUNT, AggregateKind.COUNT_PEOPLE, AggregateKind.COUNT_DISTINCT)


class _Meaning(NamedTuple):
    """What an aggregate computes, however it is spelt."""

    kind: AggregateKind
    value: Expr | None  # None: that of a count, if it is never NULL.
    condition: Expr | None  # Its FILTER.
    bounds: tuple[Constant, ...]


def families(inputs: Mapping[int, Input], values: Values) -> Iterator[Family]:
    """A release that a later one has used is in none, so that it is shown as it was used."""
    used: set[int] = set()
    for origin in (each.origin for each in inputs.values()):
        used |= origin.query.holes if isinstance(origin, Staged) else set()
        used |= {node.input for node in nodes(origin) if isinstance(node, Injected)}
    by_rows = defaultdict[Relation, dict[int, Release]](dict)
    for input_id, each in inputs.items():
        if isinstance(each.origin, Release) and not each.origin.mode and input_id not in used:
            by_rows[rows_before_centres(each.origin)][input_id] = each.origin
    for releases in by_rows.values():
        if sum(len(release.aggregates) for release in releases.values()) > 1:
            yield _family(releases, values)


def _family(releases: Mapping[int, Release], values: Values) -> Family:
    outputs = defaultdict[_Meaning, dict[int, list[int]]](dict)
    for input_id, release in releases.items():
        for position, aggregate in enumerate(release.aggregates):
            outputs[_meaning(aggregate, values)].setdefault(input_id, []).append(position)
    totals = [each for each in outputs if each.kind in (*_COUNTS, AggregateKind.SUM)]
    wider = {each: [other for other in totals if _is_within(each, other, values)] for each in totals}
    totals.sort(key=lambda each: (each.kind not in _COUNTS, len(wider[each])))
    quantities = []
    for meaning in totals:
        is_sum = meaning.kind is AggregateKind.SUM and not meaning.bounds
        count = _count_of(meaning, values)
        means = outputs.get(meaning._replace(kind=AggregateKind.AVG), {}) if is_sum else {}
        quantities.append(
            Quantity(
                outputs[meaning],
                meaning.kind in _COUNTS,
                {input_id for input_id in outputs[meaning] if _adds(meaning, releases[input_id])},
                [totals.index(each) for each in wider[meaning]],
                totals.index(count) if is_sum and count in totals else None,
                {input_id: positions[0] for input_id, positions in means.items()},
            )
        )
    keys = list(dict.fromkeys(key for release in releases.values() for key in release.keys or ()))
    return Family(
        {input_id: [keys.index(key) for key in each.keys or ()] for input_id, each in releases.items()},
        quantities,
    )


def _meaning(aggregate: OutputAggregate, values: Values) -> _Meaning:
    value, condition = aggregate.arguments[0], None
    if is_call(value, Form.FILTER):
        value, condition = value.arguments[:2]
    meaning = _Meaning(aggregate.kind, value, condition, aggregate.bounds)
    return _count_of(meaning, values) if aggregate.kind is AggregateKind.COUNT else meaning


def _count_of(meaning: _Meaning, values: Values) -> _Meaning:
    """The count of the values that it takes in."""
    value = meaning.value
    if isinstance(value, Constant) and values[value] is not None:
        value = None
    if isinstance(value, ColumnValue) and not value.nullable:
        value = None
    return meaning._replace(kind=AggregateKind.COUNT, value=value)


def _is_within(narrow: _Meaning, wide: _Meaning, values: Values) -> bool:
    """Whether `wide` takes in all that `narrow` does. A stated bound could shrink it by any amount."""
    if narrow == wide or wide.bounds or wide.condition not in (None, narrow.condition):
        return False
    if wide.kind is AggregateKind.COUNT and narrow.kind in _COUNTS:
        return wide.value in (None, _count_of(narrow, values).value)
    return (narrow.kind, narrow.value) == (wide.kind, wide.value)


def _adds(meaning: _Meaning, release: Release) -> bool:
    """Someone in several groups is counted, and held to a stated bound, otherwise than in their total."""
    if meaning.kind is AggregateKind.COUNT_DISTINCT:
        return False
    return release.one_group_each or not (meaning.kind is AggregateKind.COUNT_PEOPLE or meaning.bounds)
