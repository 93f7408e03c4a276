"""Estimate the work that the rows of one ordinary person can cause."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pgveil.model.policy import Name, Table
from pgveil.rewriter.ownership import Equality, equalities
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Derived,
    Expr,
    Filter,
    Fold,
    Injected,
    Join,
    Node,
    Relation,
    Release,
    Scan,
    Select,
    SetOperation,
    Subquery,
    Values,
    columns_in,
    nodes,
    operands,
    output_column,
    outside_columns,
    written,
)
from pgveil.rewriter.row_cost import JOIN_SECONDS, RowCost
from pgveil.rewriter.types import INT8

ORDINARY_ROWS = 30  # That a person of ordinary size has in one table.
_FURTHER_ROWS = 10  # Of those, on a fourth or later side of a join.

# Runs a query of public rows, which gives the most rows that one joined table can match.
FanOut = Callable[[Select], int]

_Leaf = Scan | Derived | Injected


class _Work(NamedTuple):
    rows: float
    seconds: float
    sides: int = 0  # The tables that multiplied the rows.


def person_seconds(release: Release, values: Values, tables: Mapping[Name, Table], fan_out: FanOut) -> float:
    outputs = (release.person, release.keys, release.aggregates)
    return _Estimator(RowCost(values), tables, fan_out).block(release.rows, outputs).seconds


class _Estimator(NamedTuple):
    cost: RowCost
    tables: Mapping[Name, Table]
    fan_out: FanOut

    def block(self, relation: Relation, outputs: tuple[object, ...]) -> _Work:
        """Join the tables one by one, by keys wherever that is possible."""
        pending = {leaf.number: leaf for leaf in _leaves(relation)}
        pairs, conditions = list(_matches(relation)), tuple(_conditions(relation))
        rows, seconds, sides, joins = 1.0, 0.0, 0, len(pending)

        def fixed(leaf: _Leaf) -> tuple[Expr, ...]:
            known = (value for value, other in pairs if _scans_of(other).isdisjoint(pending))
            return tuple(value for value in known if _scans_of(value) == {leaf.number})

        def rank(leaf: _Leaf) -> tuple[int, ...]:
            by = fixed(leaf)
            return self._is_single(leaf, by), self._depth(leaf), len(by)

        while pending:
            leaf = max(pending.values(), key=rank)
            own = self._leaf(leaf, fixed(leaf), ORDINARY_ROWS if sides < 3 else _FURTHER_ROWS)
            seconds += own.seconds * (rows if isinstance(leaf, Derived) and leaf.lateral else 1)
            rows, sides = rows * own.rows, sides + (own.rows > 1)
            del pending[leaf.number]
        parts = list(nodes((conditions, outputs), stop_at=Subquery))
        each = self.cost.seconds(parts) + JOIN_SECONDS * joins
        for select in (node.select for node in parts if isinstance(node, Subquery)):
            if outside_columns(select):
                each += self._query(select).seconds
            elif self._depth(select) < 0 and (once := self._query(select)).sides > 1:
                seconds += once.seconds  # More than the deadline allows for reading its tables.
        return _Work(rows, seconds + rows * each, sides)

    def _query(self, query: Select | SetOperation | None) -> _Work:
        match query:
            case SetOperation(_, left, right):
                one, other = self._query(left), self._query(right)
                return _Work(one.rows + other.rows, one.seconds + other.seconds, max(one.sides, other.sides))
            case Select():
                work = self.block(query.rows, query.columns)
                return work._replace(rows=1) if query.keys == 0 else work
        return _Work(1, 0)

    def _leaf(self, leaf: _Leaf, by: tuple[Expr, ...], private_rows: int) -> _Work:
        is_single = self._is_single(leaf, by)
        if self._depth(leaf) < 0 and not outside_columns(leaf):
            return _Work(1 if is_single else self.fan_out(_largest_match(leaf, by)), 0)
        work = self._query(leaf.query) if isinstance(leaf, Derived) else _Work(private_rows, 0)
        return work._replace(rows=1) if is_single else work

    def _depth(self, root: Node) -> int:
        """How far its private tables are from the person, or -1 if it has none."""
        owned = (self.tables[node.table].ownership for node in nodes(root) if isinstance(node, Scan))
        return max((len(each.path) for each in owned if each), default=-1)

    def _is_single(self, leaf: _Leaf, by: tuple[Expr, ...]) -> bool:
        names = {value.name for value in by if isinstance(value, ColumnValue)}
        match leaf:
            case Scan():
                table = self.tables[leaf.table]
                keyed = any(key and names.issuperset(key) for key in (table.primary_key, *table.unique_keys))
                return keyed or bool(table.ownership and table.ownership.one_row_each)
            case Derived(_, Select(keys=keys, distinct_on=distinct)) if keys is not None or distinct:
                return names.issuperset(f"c{at}" for at in range(keys or distinct))
        return isinstance(leaf, Derived) and leaf.query is None


def _largest_match(leaf: _Leaf, by: tuple[Expr, ...]) -> Select:
    count = Fold("count(*)", (), INT8)
    most = Fold("max({0})", (output_column(0, len(by), count),), INT8)
    counts = Derived(0, Select(leaf, (*by, count), keys=len(by)))
    return Select(counts, (written("most", "COALESCE({0}, 1)", (most,), INT8),))


def _scans_of(value: Expr) -> set[int]:
    return {column.scan for column in columns_in(value)}


def _leaves(relation: Relation) -> list[_Leaf]:
    if isinstance(relation, Filter):
        return _leaves(relation.input)
    return [*_leaves(relation.left), *_leaves(relation.right)] if isinstance(relation, Join) else [relation]


def _conditions(relation: Relation) -> Iterator[Expr]:
    return (step.condition for step in _steps(relation) if step.condition)


def _steps(relation: Relation) -> Iterator[Filter | Join]:
    if isinstance(relation, Filter | Join):
        yield relation
        for below in (relation.input,) if isinstance(relation, Filter) else (relation.left, relation.right):
            yield from _steps(below)


def _matches(relation: Relation) -> Iterator[Equality]:
    """Each value that a condition fixes, and by what. An outer join fixes nothing on its kept side."""
    for step in _steps(relation):
        if step.condition is None or (isinstance(step, Join) and step.kind == "FULL"):
            continue
        side = step.right if isinstance(step, Join) and step.kind == "LEFT" else step
        within = {leaf.number for leaf in _leaves(side)}
        tests = operands("AND", step.condition)
        links = (test.arguments for test in tests if isinstance(test, Call) and test.function.name == "link")
        for one, other in (*equalities(step.condition), *links):
            yield from (pair for pair in ((one, other), (other, one)) if _scans_of(pair[0]) <= within)
