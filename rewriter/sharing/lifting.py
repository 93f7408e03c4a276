"""Lift a release's filters into keys, so that one read also measures what the filters leave out.

Ensures: a lifted release's rows each have one owner still, and each person is in one of its slices.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import equalities, uncast
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Expr,
    Injected,
    OutputAggregate,
    Release,
    written,
)
from pgveil.rewriter.sharing.buckets import Bucket
from pgveil.rewriter.sharing.naming import Naming, View, is_plain
from pgveil.rewriter.sharing.rows import joined, without_tests
from pgveil.rewriter.trees import columns_in, nodes
from pgveil.rewriter.types import BOOL, INTEGERS, MOMENTS, STRINGS

_MOST_LIFTS = 4
_DISCRETE = (*STRINGS, *INTEGERS, "bool", "enum")
_OURS = (Form.ROW_FILTER, Form.HAS_OWNER, Form.LINK, Form.SAME_OWNER, Form.UNDER_CAP)
_ORDERINGS = ("<", "<=", ">", ">=")


@dataclass(frozen=True, slots=True)
class Lift:
    """The tests of one column, and the key that they could become."""

    view: View
    tests: Mapping[str, Expr]
    spellings: Sequence[Expr]  # Any that stayed would keep out the rows that are to be measured.


def possible_lifts(naming: Naming, fixed: Collection[ColumnValue] = ()) -> list[Lift]:
    release, keys = naming.release, naming.release.keys or ()
    if not release.owner_facts or naming.is_rigid:
        return []
    if release.one_group_each and not all(map(naming.is_of_person, keys)):
        return []
    if any(isinstance(node, Injected) for node in nodes(release)):  # An earlier answer was for these rows.
        return []
    # Tests of a key that is a row's own column can go, since its groups keep those rows apart.
    tested_keys = tuple(key for key in keys if not isinstance(key, ColumnValue) or naming.is_of_person(key))
    fixed = {*fixed, *columns_in(tested_keys), *_tied_to_owner(release, release.owner_facts.values)}
    by_column = defaultdict[ColumnValue, dict[str, Expr]](dict)
    for name, test in naming.tests.items():
        if len(columns := columns_in(test)) == 1 and is_plain(test) and not _uses(test, _OURS):
            by_column[columns[0]][name] = test
    lifts = []
    for column, tests in by_column.items():
        is_discrete = column.type.kind in _DISCRETE and not _uses(tuple(tests.values()), _ORDERINGS)
        if column not in fixed and (is_discrete or (column.type.kind in MOMENTS and column not in keys)):
            key = column if is_discrete else Bucket(column, "year").key
            if view := naming.views.get(naming.axis(key).name):
                lifts.append(
                    Lift(view, tests, [each for each, name in naming.names.items() if name in tests])
                )
    return sorted(lifts, key=lambda each: each.view.axis.name)[:_MOST_LIFTS]


def _uses(root: object, functions: Collection[str]) -> bool:
    return any(isinstance(node, Call) and node.function.name in functions for node in nodes(root))


def _tied_to_owner(release: Release, owner_values: Collection[Expr]) -> list[ColumnValue]:
    """The columns whose equalities could be part of the proof that two rows have one owner."""
    pairs = [pair for node in nodes(release) if isinstance(node, Call) for pair in equalities(node)]
    tied = {*map(uncast, owner_values), *columns_in(tuple(owner_values))}
    while more := {side for pair in pairs if not tied.isdisjoint(pair) for side in pair} - tied:
        tied |= more
    return columns_in(tuple(tied))


def without(release: Release, lifts: Sequence[Lift]) -> Release:
    return replace(
        release, rows=without_tests(release.rows, [test for each in lifts for test in each.spellings])
    )


def lifted(
    release: Release, aggregates: Sequence[OutputAggregate], slices: Sequence[Lift], keys: Sequence[Lift]
) -> tuple[Release, int]:
    """The release, and how many of its keys divide it into slices. Its own keys come next, and `keys` last.

    Requires: the lifts are among `possible_lifts`, and each of `slices` is of the person.
    """
    assert all(each.view.axis.of_person for each in slices)
    slicing = list[Expr]()
    if tests := [test for each in slices for test in each.tests.values()]:
        is_asked = written("IS TRUE", "{0} IS TRUE", (joined(Form.AND, tests),), BOOL)
        # Those who are asked about are one slice, whatever their values.
        others = (
            written("other", "CASE WHEN NOT {0} THEN {1} END", (is_asked, each.view.key), each.view.key.type)
            for each in slices
        )
        slicing = [is_asked, *others]
    own = release.keys or ()
    release = replace(
        without(release, [*slices, *keys]),
        keys=(*slicing, *own, *(each.view.key for each in keys if each.view.key not in own)) or None,
        aggregates=tuple(aggregates),
        margins=(),
        one_group_each=release.one_group_each and not keys,
    )
    return release, len(slicing)
