"""Make every value below a release independent of the order of rows.

Other people's rows decide the order in which PostgreSQL meets one person's. So wherever a step keeps one
of several rows or values that compare equal, the choice is made here, by the values' own bytes. The result
is always one that PostgreSQL could have given.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import assert_never

from pgveil.rewriter.plan import (
    FENCE,
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Injected,
    Join,
    Node,
    OutputAggregate,
    Over,
    PlanNode,
    Release,
    Scan,
    Select,
    SensitiveColumn,
    SetOperation,
    SetOperator,
    Sort,
    Subquery,
    Ties,
    Unnested,
    UpFront,
    Values,
    written,
)
from pgveil.rewriter.safety.widths import WorstWidths
from pgveil.rewriter.scalar.calls import placeholders
from pgveil.rewriter.scalar.spellings import BY_BYTES, has_one_spelling, observable
from pgveil.rewriter.trees import nodes, output_column, outside_columns, rewrite, substitute, unused_numbers
from pgveil.rewriter.types import BOOL, FLOATS, INT8, Type

# Further values of the same type, in which equal values differ if their spellings do.
_SPELLINGS = {
    "numeric": "scale({0})",
    **{kind: f"({{0}}::text = '-0')::int::{kind}" for kind in FLOATS},
    "interval": "date_trunc('month', {0}), date_trunc('day', {0})",
    "bpchar": "octet_length({0})::bpchar",
}

# Which of some equal rows a set operation keeps: {0} says that a row is from the right side, {1} is its
# place among them, with the left side first, and {2} counts those from the right.
_KEPT_BY = {
    SetOperator.UNION: "{1} = 1",
    SetOperator.INTERSECT: "NOT {0} AND {1} = 1 AND {2} > 0",
    SetOperator.EXCEPT: "NOT {0} AND {1} = 1 AND {2} = 0",
    SetOperator.INTERSECT_ALL: "NOT {0} AND {1} <= {2}",
    SetOperator.EXCEPT_ALL: "NOT {0} AND {1} > {2}",
}


def settle_ties(release: Release, values: Values) -> Release:
    return rewrite(release, _Settler(release, values).settle)


class _Settler:
    def __init__(self, release: Release, values: Values) -> None:
        self._values, self._widths, self._numbers = (
            values,
            WorstWidths(release, values),
            unused_numbers(release),
        )

    def settle(self, node: PlanNode) -> Node:
        """Every kind of node is listed, so that a new one fails until someone has thought about it."""
        match node:
            case ExactAggregate():
                return self._aggregate(node)
            case Select():
                return self._groups(self._first_rows(self._windows(node)))
            case SetOperation():
                return self._set_operation(node)
            case ColumnValue() | Constant() | Call() | Subquery() | Sort() | Over():
                return node  # Functions of their parts.
            case Scan() | Derived() | Injected() | UpFront() | Unnested() | Filter() | Join():
                return node  # They treat each row by itself.
            case Release() | OutputAggregate() | SensitiveColumn():
                return node  # The bounded SQL adds exactly, and gives each key one spelling.
            case _:
                assert_never(node)

    def _aggregate(self, aggregate: ExactAggregate) -> Expr:
        if not aggregate.arguments or self._has_one_spelling(value := aggregate.arguments[-1]):
            return aggregate
        match aggregate.ties:
            case Ties.IGNORED | Ties.POSITIONAL:  # `_windows` orders the rows of the second kind.
                return aggregate
            case Ties.COMPUTES:
                return replace(aggregate, arguments=(*aggregate.arguments[:-1], _plainly_spelt(value)))
            case Ties.PICKS:
                ranked = _with_spelling(self._widths.limited(value))
                picked = replace(aggregate, arguments=(*aggregate.arguments[:-1], ranked), type=ranked.type)
                return _first_element(picked, aggregate.type)
            case _:
                assert_never(aggregate.ties)

    def _windows(self, select: Select) -> Select:
        if not (aggregates := positional_windows(select)):
            return select
        read: tuple[Expr, ...] = tuple(outside_columns(select.columns))
        if select.row_key is None:
            assert len({aggregate.over for aggregate in aggregates}) == 1, (
                "two windows could order identical rows apart"
            )
            short = dict(zip(read, self._comparable(read), strict=True))
            select, read = replace(select, columns=substitute(select.columns, short)), tuple(short.values())
        sorts = tuple(self._tie_breaks(select, read))
        ordered = {
            aggregate: replace(aggregate, over=replace(aggregate.over, order=(*aggregate.over.order, *sorts)))
            for aggregate in positional_windows(select)
            if aggregate.over
        }
        return replace(select, columns=substitute(select.columns, ordered))

    def _first_rows(self, select: Select) -> Select:
        """DISTINCT ON, LIMIT and OFFSET."""
        if not picks_rows(select):
            return select
        columns = list(self._comparable(select.columns) if select.row_key is None else select.columns)
        order = list(select.order)
        for sort in list(self._tie_breaks(select, columns)):
            if sort.value not in columns:
                columns.append(sort.value)
            order.append((columns.index(sort.value), sort.direction))
        return replace(select, columns=tuple(columns), order=tuple(order))

    def _groups(self, select: Select) -> Select:
        """A group's key is the least spelling among its rows."""
        keys = select.columns[: select.keys or 0]
        unsettled = [at for at, key in enumerate(keys) if not self._has_one_spelling(key)]
        if not unsettled:
            return select
        keys = self._comparable(keys)
        columns = (*keys, *select.columns[len(keys) :], *(_least_spelling(keys[at]) for at in unsettled))
        groups, outputs = self._derive(replace(select, columns=columns))
        spelt = dict(zip(unsettled, outputs[len(select.columns) :], strict=True))
        return Select(groups, tuple(spelt.get(at, outputs[at]) for at in range(len(select.columns))))

    def _set_operation(self, operation: SetOperation) -> Select | SetOperation:
        """As a window over both sides, since PostgreSQL keeps whichever of the equal rows it meets first."""
        sides = operation.left, operation.right
        number = next(self._numbers)
        row = tuple(
            ColumnValue(number, f"c{at}", one.type if one.type == other.type else one.type.bare)
            for at, (one, other) in enumerate(zip(*(side.columns for side in sides), strict=True))
        )
        if operation.operator is SetOperator.UNION_ALL or all(map(self._has_one_spelling, row)):
            return operation
        left, right = (
            replace(side, columns=(*self._comparable(side.columns), written("side", flag, (), BOOL)))
            for side, flag in zip(sides, ("false", "true"), strict=True)
        )
        both = Derived(number, SetOperation(SetOperator.UNION_ALL, left, right))
        is_right = ColumnValue(number, f"c{len(row)}", BOOL)
        order = (Sort(is_right), *self._by_bytes(row))
        place = ExactAggregate("row_number()", (), INT8, Ties.POSITIONAL, over=Over(row, order, ""))
        rights = ExactAggregate(
            "count(NULLIF({0}, false))", (is_right,), INT8, Ties.IGNORED, over=Over(row, (), "")
        )
        # The OFFSET keeps a condition on one spelling from reaching below the window.
        counted, outputs = self._derive(Select(both, (*row, is_right, place, rights), offset=FENCE))
        is_kept = written("kept", _KEPT_BY[operation.operator], outputs[len(row) :], BOOL)
        return Select(Filter(counted, is_kept), outputs[: len(row)])

    def _tie_breaks(self, select: Select, read: Iterable[Expr]) -> Iterator[Sort]:
        """Rows that still sort alike after these are the same in all that is read of them."""
        if select.row_key is not None:
            yield from map(Sort, select.row_key)
            return
        values = tuple(map(observable, read))
        yield from (Sort(value) for value in values if self._has_one_spelling(value))
        yield from self._by_bytes(values)

    def _by_bytes(self, values: Iterable[Expr]) -> Iterator[Sort]:
        if spelt := tuple(value for value in values if not self._has_one_spelling(value)):
            yield Sort(written("ROW", f"ROW({placeholders(len(spelt))})", spelt, Type("record")), BY_BYTES)

    def _comparable(self, values: Iterable[Expr]) -> tuple[Expr, ...]:
        """Comparing a value's bytes takes a copy of it, so one that is too long for that is NULL."""
        return tuple(each if self._has_one_spelling(each) else self._widths.limited(each) for each in values)

    def _has_one_spelling(self, value: Expr) -> bool:
        return has_one_spelling(value, self._values)

    def _derive(self, select: Select) -> tuple[Derived, tuple[ColumnValue, ...]]:
        number = next(self._numbers)
        outputs = tuple(output_column(number, at, value) for at, value in enumerate(select.columns))
        return Derived(number, select), outputs


def picks_rows(select: Select) -> bool:
    return bool(select.distinct_on or select.limit) or select.offset not in (None, FENCE)


def positional_windows(select: Select) -> list[ExactAggregate]:
    parts = nodes(select.columns, stop_at=Subquery)
    return [node for node in parts if isinstance(node, ExactAggregate) and node.ties is Ties.POSITIONAL]


def _with_spelling(value: Expr) -> Expr:
    """An array that sorts as the value does, and then by its spelling."""
    sql = f"CASE WHEN {{0}} IS NOT NULL THEN ARRAY[{{0}}, {_SPELLINGS[value.type.kind]}] END"
    return written("with spelling", sql, (value,), value.type.array)


def _first_element(array: Expr, result: Type) -> Expr:
    return written("first element", "{0}[1]", (array,), result)


def _least_spelling(key: Expr) -> Expr:
    if key.type.is_array:
        return ExactAggregate(f"min({{0}} ORDER BY ROW({{0}}) {BY_BYTES})", (key,), key.type, Ties.IGNORED)
    if key.type.kind in _SPELLINGS:
        least = ExactAggregate("min({0})", (_with_spelling(key),), key.type.array, Ties.IGNORED)
    else:  # Slower, since it sorts each group.
        least = ExactAggregate(
            f"min(ARRAY[{{0}}] ORDER BY ROW({{0}}) {BY_BYTES})", (key,), key.type.array, Ties.IGNORED
        )
    return _first_element(least, key.type)


def _plainly_spelt(number: Expr) -> Expr:
    sql = "trim_scale({0})" if number.type.kind == "numeric" else f"{{0}} + 0::{number.type.kind}"
    return written("plainly spelt", sql, (number,), number.type)
