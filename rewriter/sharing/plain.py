"""Undo the ways in which tools wrap a release, so that it shares measurements with its plain spelling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from pgveil.model.release import Row
from pgveil.rewriter.fingerprint import flatten
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import (
    ColumnValue,
    Constant,
    Derived,
    Expr,
    Filter,
    Injected,
    Join,
    JoinKind,
    Relation,
    Release,
    Values,
)
from pgveil.rewriter.scalar.calls import call
from pgveil.rewriter.scalar.spellings import has_one_spelling
from pgveil.rewriter.sharing.naming import is_plain
from pgveil.rewriter.sharing.rows import joined, without_tests
from pgveil.rewriter.trees import (
    column_position,
    columns_in,
    injected_in,
    is_call,
    output_column,
    projection,
    substitute,
)

_MOST_VALUES = 16


def plainly(release: Release, values: Values, inputs: Mapping[int, Sequence[Row]]) -> tuple[Release, Values]:
    """Ensures: it has the same rows."""
    for item in flatten(release.rows)[0]:
        if rewritten := _join_as_list(release, item, values, inputs):
            release, values = rewritten
    while merged := _merged(release):
        release = merged
    return release, values


def _merged(release: Release) -> Release | None:
    """Without a subquery that is all of its FROM, and that only picks rows and computes columns."""
    (item, *others), conditions = flatten(release.rows)
    if others or not isinstance(item, Derived) or not (select := projection(item)):
        return None
    if release.owner_facts and not item.owner_facts:  # Its filters could then no longer be lifted.
        return None
    outputs = {output_column(item.number, at, value): value for at, value in enumerate(select.columns)}
    if not all(is_plain(outputs[each]) for each in columns_in(release) if each in outputs):
        return None
    rows = reduce(Filter, substitute(tuple(conditions), outputs), select.rows)
    merged = substitute(replace(release, rows=Derived(0, None)), outputs)
    return replace(merged, rows=rows, owner_facts=release.owner_facts and item.owner_facts)


def _join_as_list(
    release: Release, item: Relation, values: Values, inputs: Mapping[int, Sequence[Row]]
) -> tuple[Release, Values] | None:
    """A join to a few released values that are all different, such as a top three, repeats no row."""
    if not (isinstance(item, Derived | Injected) and (injected := injected_in(item))):
        return None
    for condition in (each for each in flatten(release.rows)[1] if is_call(each, Form.EQUALS)):
        for column, theirs in (condition.arguments, condition.arguments[::-1]):
            if not (isinstance(column, ColumnValue) and has_one_spelling(column, values)):
                continue
            if (place := _place_in(item, theirs)) is None or column.type != theirs.type:
                continue
            rows = inputs[injected.input]
            listed = sorted({value for row in rows if (value := row[place]) is not None})
            if not 0 < len(listed) == len(rows) <= _MOST_VALUES:
                return None
            constants = [Constant(f"listed {item.number} {at}", column.type.bare) for at in range(len(rows))]
            test = joined(Form.OR, [call("=", column, each) for each in constants])
            rest = _without(without_tests(release.rows, [condition]), item)
            rewritten = replace(release, rows=Filter(rest, test))
            if all(each.scan != item.number for each in columns_in(rewritten)):
                return rewritten, {**values, **dict(zip(constants, listed, strict=True))}
    return None


def _place_in(item: Relation, column: Expr) -> int | None:
    """Of one of the item's columns, in the injected rows that it shows."""
    if not (
        isinstance(item, Derived | Injected)
        and isinstance(column, ColumnValue)
        and column.scan == item.number
    ):
        return None
    if isinstance(item, Injected):
        return column_position(column)
    select = projection(item)
    return _place_in(select.rows, select.columns[column_position(column)]) if select else None


def _without(rows: Relation, item: Relation) -> Relation:
    match rows:
        case Filter(inner, condition):
            return Filter(_without(inner, item), condition)
        case Join(left, right, on, JoinKind.INNER) if item in (left, right):
            other = right if left == item else left
            return Filter(other, on) if on else other
        case Join(left, right, on, JoinKind.INNER):
            return Join(_without(left, item), _without(right, item), on)
    return rows
