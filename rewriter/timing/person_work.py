"""Estimate the work that the rows of one ordinary person can cause, or can let the source skip."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from pgveil.model.errors import TooLarge
from pgveil.model.policy import Name, Table
from pgveil.model.release import ReleaseSpec
from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import reads_private
from pgveil.rewriter.ownership import Equality, equalities, uncast
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    FromItem,
    Join,
    JoinKind,
    Node,
    Relation,
    Release,
    Scan,
    Select,
    SetOperation,
    Subquery,
    Unnested,
    UpFront,
    Values,
)
from pgveil.rewriter.safety.gathered import gatherers
from pgveil.rewriter.safety.up_front import is_one_table, joined_subqueries
from pgveil.rewriter.timing.group_work import proxy_seconds
from pgveil.rewriter.timing.public_sizes import PublicSizes
from pgveil.rewriter.timing.row_cost import JOIN_SECONDS, RowCost
from pgveil.rewriter.timing.skips import joined_tables
from pgveil.rewriter.trees import columns_in, from_items, is_call, nodes, operands, outside_columns, rewrite

ORDINARY_ROWS = 30  # That a person of ordinary size has in one table.
MAX_PERSON_SECONDS = 10
MAX_ROW_MEMORY = 64 * 2**20  # That the expressions on one ordinary row may compute.

_FURTHER_ROWS = 10  # Of ORDINARY_ROWS, on a fourth or later side of a join.
_MOST_HASHED = 100_000  # PostgreSQL may search a longer list again for each row.
_DEAR_SECONDS = 5e-6
_FRAME_SECONDS = 50e-9


class TimeEstimate(NamedTuple):
    """In seconds, but for the last."""

    one_person: float
    one_row: float  # Up to the per-person step.
    public_work: float  # That the source skips if no private row gets to a public table.
    row_memory: int
    each_round: float = 0  # What one person adds again with each further round of noise.

    def check(self) -> None:
        if self.one_person > MAX_PERSON_SECONDS:
            raise TooLarge(
                "this query could take so long on one person's rows that the time would show",
                hint="Join public tables by their keys, aggregate each side of a self-join first, "
                "or ask for fewer groups.",
            )
        if self.row_memory > MAX_ROW_MEMORY:
            raise TooLarge(
                f"this query could compute over {MAX_ROW_MEMORY >> 20} MB of text for one private row",
                hint="Use shorter values, or fewer copies of them.",
            )


class _Work(NamedTuple):
    rows: float
    seconds: float
    sides: int = 0  # The tables that multiplied the rows.
    once: float = 0  # Seconds for subqueries that run when the first row needs them.


def estimate_time(
    release: Release, spec: ReleaseSpec, values: Values, tables: Mapping[Name, Table], sizes: PublicSizes
) -> TimeEstimate:
    cost = RowCost(release, values, tables, sizes)
    estimator = _Estimator(cost, tables, sizes)
    rewrite(release, estimator.count_gathered)
    work = estimator.block(
        release.rows, (release.person, release.keys, release.aggregates), is_repeated=False
    )
    for part in (node for node in nodes(release) if isinstance(node, UpFront)):
        sizes.rows(part)  # So that it has run, and failed if it must, before the charge.
    in_source = work.seconds + work.once + cost.hashing_seconds(nodes(release, stop_at=UpFront), work.rows)
    groups = estimator.groups(release, min(work.rows, spec.max_groups))
    in_proxy = proxy_seconds(spec, groups, work.rows, cost.sort_seconds(release.keys or ()))
    return TimeEstimate(
        in_source + in_proxy,
        cost.seconds(nodes(release.rows, stop_at=UpFront)),
        estimator.public_work(release),
        cost.bytes_made(nodes(release, stop_at=UpFront)),
        in_proxy,
    )


class _Estimator(NamedTuple):
    cost: RowCost
    tables: Mapping[Name, Table]
    sizes: PublicSizes

    def block(self, relation: Relation, outputs: tuple[object, ...], is_repeated: bool) -> _Work:
        """`is_repeated`: it runs anew for each row of a query around it."""
        conditions = tuple(_conditions(relation))
        parts = list(nodes((conditions, outputs), stop_at=Subquery))
        each = self.cost.seconds(parts) + JOIN_SECONDS * len(from_items(relation))
        joined = {id(subquery) for condition in conditions for subquery in joined_subqueries(condition)}
        once = 0.0
        for subquery in (node for node in parts if isinstance(node, Subquery)):
            if outside_columns(subquery):
                work = self._query(subquery.select, is_repeated or id(subquery) not in joined)
                each, once = each + work.seconds, once + work.once
            elif (is_repeated or id(subquery) not in joined) and not reads_private(subquery, self.tables):
                work = self._query(subquery.select, False)
                once += work.seconds + work.once
                tests = _tests_of(subquery, parts)
                if is_repeated or work.rows > _MOST_HASHED or not all(map(_is_one_probe, tests)):
                    each += work.seconds + work.rows * self.cost.seconds(tests)
        work = self._join(relation, each, is_repeated)
        windows = [node for node in parts if isinstance(node, ExactAggregate) and node.over]
        rereads = sum(self._reread_seconds(window, work.rows) for window in windows)
        return work._replace(seconds=work.seconds + rereads, once=work.once + once)

    def count_gathered(self, node: Node) -> Node:
        """Tell `cost` how many rows each string_agg or array_agg takes. Requires: inner ones come first."""
        if isinstance(node, Select) and (aggregates := gatherers(node)):
            self.cost.gathered |= dict.fromkeys(aggregates, self._join(node.rows, 0, False).rows)
        return node

    def _reread_seconds(self, window: ExactAggregate, rows: float) -> float:
        """Where a frame's start moves, PostgreSQL may aggregate the whole frame again for each row."""
        assert window.over is not None
        reread = window.over.rows_reread
        each = _FRAME_SECONDS + self.cost.seconds(nodes(window.arguments))
        return rows * (rows if reread is None else min(rows, reread)) * each

    def groups(self, release: Release, most: float) -> float:
        """That one person is in. Only the tables that the keys read can tell that person's rows apart."""
        if most <= ORDINARY_ROWS:  # Not worth counting a public table.
            return most
        read = {column.scan for column in columns_in(release.keys)}
        items = [item for item in from_items(release.rows) if item.number in read]
        if any(isinstance(item, Derived) and outside_columns(item) for item in items):
            return most
        # An outer join can add a row of NULLs to each.
        pending = {item.number: 1 + self._item(item, (), ORDINARY_ROWS, False).rows for item in items}
        most, rows = min(most, prod(pending.values())), 1.0
        # Tables that are joined by their keys tell no more rows apart than those before them.
        for item, _, own in self._in_order(release.rows, is_repeated=False):
            rows *= own.rows
            pending.pop(item.number, None)
            most = min(most, (1 + rows) * prod(pending.values()))
        return most

    def public_work(self, release: Release) -> float:
        """A nested loop can read a public table, and test its rows, again for each of a person's rows."""
        public = [item for item in joined_tables(release.rows) if not reads_private(item, self.tables)]
        calls = (node for node in nodes(release.rows, stop_at=UpFront) if isinstance(node, Call))
        tests = self.cost.seconds(call for call in calls if self._is_public(call)) if public else 0
        # A stored table has its own part in the deadline, which covers cheap tests.
        rows = sum(
            self.sizes.rows(item) for item in public if tests > _DEAR_SECONDS or not isinstance(item, Scan)
        )
        return rows * (JOIN_SECONDS + tests) * (1 if release.one_row_each else ORDINARY_ROWS)

    def _is_public(self, value: Expr) -> bool:
        items = map(self.cost.lineage.item, columns_in(self.cost.lineage.written_out((value,))))
        return not any(isinstance(item, Scan) and self.tables[item.table].ownership for item in items)

    def _join(self, relation: Relation, each: float, is_repeated: bool) -> _Work:
        """A joined row costs `each`."""
        rows, seconds, sides, once = 1.0, 0.0, 0, 0.0
        for item, by, own in self._in_order(relation, is_repeated):
            seconds += own.seconds * (rows if isinstance(item, Derived) and item.lateral else 1)
            if is_repeated and self._is_public_table(item) and not self._has_index(item, by):
                seconds += self.sizes.rows(item) * each
            rows, sides, once = rows * own.rows, sides + (own.rows > 1), once + own.once
        return _Work(rows, seconds + rows * each, sides, once)

    def _in_order(
        self, relation: Relation, is_repeated: bool
    ) -> Iterator[tuple[FromItem, tuple[Expr, ...], _Work]]:
        """Join the tables one by one, by keys where possible. Each comes with its values that are fixed."""
        pending, pairs = {item.number: item for item in from_items(relation)}, list(_matches(relation))
        sides = 0

        def fixed(item: FromItem) -> tuple[Expr, ...]:
            known = (value for value, other in pairs if _scans_of(other).isdisjoint(pending))
            return tuple(value for value in known if _scans_of(value) == {item.number})

        def rank(item: FromItem) -> tuple[int, ...]:
            by = fixed(item)
            return self._is_single(item, by), self._depth(item), len(by), not _has_keys(item)

        while pending:
            item = max(pending.values(), key=rank)
            by = fixed(item)
            own = self._item(item, by, ORDINARY_ROWS if sides < 3 else _FURTHER_ROWS, is_repeated)
            yield item, by, own
            sides += own.rows > 1
            del pending[item.number]

    def _query(self, query: Select | SetOperation | None, is_repeated: bool) -> _Work:
        match query:
            case SetOperation(_, left, right):
                one, other = self._query(left, is_repeated), self._query(right, is_repeated)
                sides = max(one.sides, other.sides)
                return _Work(one.rows + other.rows, one.seconds + other.seconds, sides, one.once + other.once)
            case Select():
                work = self.block(query.rows, query.columns, is_repeated)
                return work._replace(rows=1) if query.keys == 0 else work
        return _Work(1, 0)

    def _item(self, item: FromItem, by: tuple[Expr, ...], private_rows: int, is_repeated: bool) -> _Work:
        if isinstance(item, Unnested):
            return _Work(self.cost.elements(item.array), self.cost.seconds(nodes(item.array)))
        is_single = self._is_single(item, by)
        if self._is_public_table(item):
            work = _Work(1 if is_single else self.sizes.largest_match(item, by), 0)
            if is_repeated and isinstance(item, Derived) and not self._has_index(item, by):
                return self._query(item.query, is_repeated)._replace(rows=work.rows)
            return work
        if not isinstance(item, Derived):
            return _Work(1 if is_single else private_rows, 0)
        work = self._query(item.query, is_repeated or bool(outside_columns(item)))
        return work._replace(rows=1) if is_single else work

    def _is_public_table(self, item: FromItem) -> bool:
        is_correlated = isinstance(item, Derived) and (item.query is None or outside_columns(item))
        return not (is_correlated or isinstance(item, Unnested) or reads_private(item, self.tables))

    def _has_index(self, item: FromItem, by: tuple[Expr, ...]) -> bool:
        columns = [column for column in map(uncast, by) if isinstance(column, ColumnValue)]
        match item:
            case Scan(barrier=None):
                table = self.tables[item.table]
                is_keyed = _covers(by, (table.primary_key, *table.unique_keys))
                return is_keyed or any(self.sizes.is_indexed(item, each) for each in columns)
            case Derived(_, Select(rows) as select) if is_one_table(select):
                inner = tuple(value for column in columns for value in self.cost.lineage.definitions(column))
                return self._has_index(from_items(rows)[0], inner)
        return False

    def _depth(self, root: Node) -> int:
        """How far its private tables are from the person, or -1 if it has none."""
        owned = (self.tables[node.table].ownership for node in nodes(root) if isinstance(node, Scan))
        return max((len(each.path) for each in owned if each), default=-1)

    def _is_single(self, item: FromItem, by: tuple[Expr, ...]) -> bool:
        match item:
            case Scan():
                table = self.tables[item.table]
                keyed = _covers(by, (table.primary_key, *table.unique_keys, *table.checked_keys))
                return keyed or bool(table.ownership and table.ownership.one_row_each)
            case Derived(_, Select() as select) | UpFront(_, Select() as select):
                return _is_keyed(select, _names(by))
        return isinstance(item, Derived) and item.query is None


def _names(values: tuple[Expr, ...]) -> set[str]:
    return {value.name for value in values if isinstance(value, ColumnValue)}


def _covers(values: tuple[Expr, ...], keys: tuple[tuple[str, ...], ...]) -> bool:
    return any(key and _names(values).issuperset(key) for key in keys)


def _has_keys(item: FromItem) -> bool:
    """Whether it may yet be found by them, if it is joined later."""
    query = item.query if isinstance(item, Derived) else None
    return isinstance(query, Select) and _is_keyed(query, {f"c{at}" for at in range(len(query.columns))})


def _is_keyed(select: Select, names: set[str]) -> bool:
    """Whether these of its columns hold all that it groups by, or all that its one subquery does."""
    if select.keys is not None or select.distinct_on:
        return names.issuperset(f"c{at}" for at in range(select.keys or select.distinct_on))
    match from_items(select.rows):
        case [Derived(number, Select() as inner)]:
            named = (column for at, column in enumerate(select.columns) if f"c{at}" in names)
            return _is_keyed(
                inner, {each.name for each in named if isinstance(each, ColumnValue) and each.scan == number}
            )
    return False


def _is_one_probe(test: Call) -> bool:
    """Whether a hash table answers it at once. A row with a NULL in it is compared with every entry."""
    return is_call(test, Form.IN) and len(test.arguments) == 2


def _tests_of(subquery: Subquery, parts: list[Node]) -> list[Call]:
    """The ANY or the ALL whose list it is."""
    tests = (node for node in parts if is_call(node, Form.IN, Form.QUANTIFIED))
    return [test for test in tests if test.arguments[-1] is subquery]


def _scans_of(value: Expr) -> set[int]:
    return {column.scan for column in columns_in(value)}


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
        if step.condition is None or (isinstance(step, Join) and step.kind is JoinKind.FULL):
            continue
        side = step.right if isinstance(step, Join) and step.kind is JoinKind.LEFT else step
        within = {item.number for item in from_items(side)}
        tests = operands(Form.AND, step.condition)
        links = (
            test.arguments for test in tests if is_call(test, Form.LINK, Form.SAME_OWNER, Form.SAME_GROUP)
        )
        for one, other in (*equalities(step.condition), *links):
            yield from (pair for pair in ((one, other), (other, one)) if _scans_of(pair[0]) <= within)
