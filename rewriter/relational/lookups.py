"""Let a private row look up its group in an earlier answer.

An earlier answer is noisy, and so public. A row finds at most one of its rows, whatever they are, so a lookup
is a function of the row's own values, and the row keeps its one owner.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pgveil.model.errors import Unsupported
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Derived,
    Expr,
    Filter,
    Injected,
    Join,
    JoinKind,
    Node,
    Relation,
    Release,
    Select,
    Subquery,
    written,
)
from pgveil.rewriter.relational.aggregates import check_orderable
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scalar.calls import placeholders
from pgveil.rewriter.scalar.citext import lowered
from pgveil.rewriter.scalar.guards import CHARACTER_BYTES, MAX_STRING_BYTES
from pgveil.rewriter.scalar.spellings import spelt_once
from pgveil.rewriter.trees import (
    from_items,
    is_call,
    nodes,
    output_column,
    outside_columns,
    rewrite,
    substitute,
)
from pgveil.rewriter.types import BOOL, FLOATS, INTEGERS, MOMENTS, STRINGS, TEXT, Type

_LOOKUPS = (Form.LOOKUP, Form.OWNER_LOOKUP)
_START = f"left({{0}}::text, {MAX_STRING_BYTES + 1})"  # No release has a key that is longer.
# By type: a value whose text is equal just where the values are.
_PLAINLY = {
    **dict.fromkeys((*INTEGERS, *MOMENTS, "time", "uuid", "bool", "enum", "inet", "cidr"), "{0}"),
    **dict.fromkeys(STRINGS, _START),
    **{kind: f"{{0}} + 0::{kind}" for kind in FLOATS},
    "numeric": "trim_scale({0})",
    "citext": lowered(_START),
}


class Answer(NamedTuple):
    """An input whose columns are the keys of some groups, and then their figures."""

    input: int
    types: Sequence[Type]


class Key(NamedTuple):
    value: Expr  # Of the row that looks. It has the type of the answer's key.
    takes_null: bool = True


class Lookups:
    """Serves one input, in which the same lookup is always the same expression."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._found: dict[tuple[int, tuple[Key, ...]], list[Expr]] = {}

    def figures(self, answer: Answer, keys: Sequence[Key]) -> list[Expr]:
        """Those of the row's group. They are NULL if the answer has no such group."""
        return self._columns(answer, keys)[len(keys) :]

    def has_group(self, answer: Answer, keys: Sequence[Key]) -> Expr:
        """Requires: there are keys, and they take NULL."""
        return written("has group", "{0} IS NOT NULL", (self._columns(answer, keys)[0],), BOOL)

    def _columns(self, answer: Answer, keys: Sequence[Key]) -> list[Expr]:
        asked = answer.input, tuple(keys)
        if asked not in self._found:
            injected = Injected(self._scanner.number(), answer.input, tuple(answer.types))
            columns = [ColumnValue(injected.number, f"c{at}", kind) for at, kind in enumerate(answer.types)]
            check_orderable(*columns)
            if keys:
                self._found[asked] = self._of_group(injected, columns, keys)
            else:
                self._found[asked] = [_lookup(injected, column) for column in columns]
        return self._found[asked]

    def _of_group(self, injected: Injected, columns: Sequence[Expr], keys: Sequence[Key]) -> list[Expr]:
        texts = tuple(_as_text(Key(column)) for column in columns[: len(keys)])
        select = Select(injected, (*texts, *columns[len(keys) :]), distinct_on=len(keys))
        groups = Derived(self._scanner.number(), select)
        outputs = [output_column(groups.number, at, value) for at, value in enumerate(select.columns)]
        tests = tuple(
            written(Form.SAME_GROUP, "{0} = {1}", (_as_text(key), output), BOOL)
            for key, output in zip(keys, outputs, strict=False)
        )
        own = Filter(groups, written(Form.AND, placeholders(len(tests), " AND "), tests, BOOL))
        return [_lookup(own, output) for output in outputs]


def _lookup(row: Relation, column: ColumnValue) -> Expr:
    subquery = Subquery(Select(row, (column,)), column.type)
    # It ends up as a column, or as a value that the source computes once.
    return replace(written(Form.LOOKUP, "{0}", (subquery,), column.type), size=1)


def _plainly(value: Expr) -> str | None:
    if value.type.kind in _PLAINLY:
        return _PLAINLY[value.type.kind]
    spelt = spelt_once(value)
    return (
        _START.format(f"({spelt.function.sql})") if isinstance(spelt, Call) and spelt is not value else None
    )


def _as_text(key: Key) -> Expr:
    """So that a hash join can match NULL with NULL."""
    if (plainly := _plainly(key.value)) is None:
        raise Unsupported(
            f"an aggregate across people cannot be matched by a key of type {key.value.type.label}",
            hint="Use a number, a text, a date or the like.",
        )
    text = f"concat('=', {plainly})"
    sql = (
        f"""CASE WHEN {{0}} IS NULL THEN {"''" if key.takes_null else "NULL"} ELSE {text} END COLLATE "C\""""
    )
    return written("key as text", sql, (key.value,), TEXT, longest=2 * CHARACTER_BYTES * MAX_STRING_BYTES)


def join_lookups(release: Release) -> Release:
    """Turn lookups into outer joins, which the source can hash. As subqueries they would each be a scan.

    Ensures: the release has the same rows, each once, with the same values.
    """
    has_any = any(is_call(node, *_LOOKUPS) for node in nodes(release))
    return rewrite(release, _joined) if has_any else release


def has_lookups(root: object) -> bool:
    return any(is_call(node, Form.LOOKUP) for node in nodes(root))


def _joined(node: Any) -> Node:
    match node:
        case Filter(rows, condition):
            return Filter(*_join_to(rows, condition))
        case Join(left, right, condition, kind):
            # Where an outer join pads a side, the owner is rightly NULL. A group's figure would not be.
            left_forms = (Form.OWNER_LOOKUP,) if kind is JoinKind.FULL else _LOOKUPS
            left, (right, condition) = _join_to(left, (right, condition), left_forms)
            right, condition = _join_to(right, condition, (Form.OWNER_LOOKUP,))
            return Join(left, right, condition, kind)
        case Select(rows, columns):
            rows, columns = _join_to(rows, columns)
            return replace(node, rows=rows, columns=columns)
        case Release(rows, person, keys, aggregates):
            rows, (person, keys, aggregates) = _join_to(rows, (person, keys, aggregates))
            return replace(node, rows=rows, person=person, keys=keys, aggregates=aggregates)
    return node  # type: ignore[no-any-return]


def _join_to(rows: Relation, above: Any, forms: Sequence[Form] = _LOOKUPS) -> tuple[Relation, Any]:
    """The rows with the groups that they look up, and what is above them without those lookups."""
    while columns := _ready(above, {item.number for item in from_items(rows)}, forms):
        for lookup in columns:
            own, _ = _parts(lookup)
            if isinstance(own, Filter) and own.input not in from_items(rows):
                join = _join_below_filters if is_call(lookup, Form.OWNER_LOOKUP) else _join
                rows = join(rows, own)
        above = substitute(above, columns)
    return rows, above


def _join(rows: Relation, own: Filter) -> Relation:
    return Join(rows, own.input, own.condition, JoinKind.LEFT)


def _join_below_filters(rows: Relation, own: Filter) -> Relation:
    """PostgreSQL turns an EXISTS into a join only if its correlated conditions are all in its WHERE."""
    if isinstance(rows, Filter):
        return replace(rows, input=_join_below_filters(rows.input, own))
    return _join(rows, own)


def _ready(root: object, scans: set[int], forms: Sequence[Form]) -> dict[Call, Expr]:
    """The lookups by keys of these tables, each with the column that it gives."""
    ready = {}
    for lookup in dict.fromkeys(node for node in nodes(root) if is_call(node, *forms)):
        own, column = _parts(lookup)
        if isinstance(own, Filter) and {each.scan for each in outside_columns(own)} <= scans:
            ready[lookup] = column
    return ready


def _parts(lookup: Call) -> tuple[Relation, Expr]:
    (subquery,) = lookup.arguments
    assert isinstance(subquery, Subquery)
    return subquery.select.rows, subquery.select.columns[0]
