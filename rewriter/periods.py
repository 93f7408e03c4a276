"""Which periods of the data a release reads, when budgets are for each period.

A row of a timed table belongs to the period of its time, and takes the untimed rows below it with it.
Removing a person's period removes those rows, but for any that a timed row of another period leads through.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta

from pgveil.model.policy import Link, Name, Table
from pgveil.model.reach import Reach, period_end, period_start
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import equalities
from pgveil.rewriter.plan import (
    ColumnValue,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Join,
    JoinKind,
    Relation,
    Release,
    Scan,
    Select,
    SetOperation,
    SetOperator,
    Subquery,
    Values,
)
from pgveil.rewriter.time_spans import Limits, Span
from pgveil.rewriter.trees import (
    columns_in,
    from_items,
    is_call,
    nodes,
    operands,
    output_column,
    selects_of,
    substitute,
)

_Scope = Mapping[int, Table]  # By the number of the scan.
_Column = tuple[int, str]


def reach(release: Release, values: Values, tables: Mapping[Name, Table], zone: str, months: int) -> Reach:
    """In whole periods of so many months.

    Ensures: removing a person's rows of a period outside it changes nothing in the release. If it has just
    one period, removing that takes the person out of the release or changes nothing, unless it `replaces`.
    """
    scans = [node for node in nodes(release) if isinstance(node, Scan)]
    clocks = {scan.table: clock for scan in scans if (clock := _clock(tables[scan.table], tables))}
    if not clocks:
        return Reach(charges_all=True)
    reader = _Reader(tables, Limits(values, zone), set(clocks))
    reader.read(
        release.rows, [], {}, (release.person, release.keys, release.aggregates, release.sensitive_columns)
    )
    timed = [scan for scan in scans if scan.table in clocks]
    spans = reader.spans if len(reader.spans) == len(timed) else [Span()]
    # A release whose limits leave nothing still has to pay somewhere.
    spans = [each for each in spans if each.since < each.until] or [
        Span(spans[0].since, spans[0].since + timedelta(microseconds=1))
    ]
    since, until = min(each.since for each in spans), max(each.until for each in spans)

    led_through = {link.table for each in tables.values() if each.time for link in _path(each)}
    removed = {name for name, clock in clocks.items() if clock not in led_through}
    if len(timed) == 1 and (ownership := tables[timed[0].table].ownership) and ownership.one_row_each:
        removed = set(clocks)  # The row goes or stays, and nothing else changes.
    return Reach(
        period_start(since.date(), months),
        date.max if until == datetime.max else period_end(until, months),
        replaces=not _needs(release.rows, removed),
        charges_all=not _needs(release.rows, set(clocks)),
    )


def _path(table: Table) -> Sequence[Link]:
    return table.ownership.path if table.ownership else ()


def _clock(table: Table, tables: Mapping[Name, Table]) -> Name | None:
    """The table whose time its rows go by: itself, or the nearest timed one on the way to the person."""
    return next(
        (name for name in (table.name, *(link.table for link in _path(table))) if tables[name].time), None
    )


def _needs(rows: Relation | Select | SetOperation | None, tables: set[Name]) -> bool:
    """Whether each of its rows is made from a row of one of these tables."""
    match rows:
        case Scan(table=table):
            return table in tables
        case Derived(query=query):
            return _needs(query, tables)
        case Filter(inner, condition):
            tests = (
                each.arguments[0] for each in operands(Form.AND, condition) if is_call(each, Form.EXISTS)
            )
            return _needs(inner, tables) or any(
                isinstance(each, Subquery) and _needs(each.select, tables) for each in tests
            )
        case Join(left, right, _, JoinKind.INNER):
            return _needs(left, tables) or _needs(right, tables)
        case Join(left, _, _, JoinKind.LEFT):
            return _needs(left, tables)
        case Join(left, right, _, JoinKind.FULL):
            return _needs(left, tables) and _needs(right, tables)
        case Select():
            # Without keys, an aggregate makes a row out of none.
            is_total = not rows.keys and (rows.keys == 0 or any(not each.over for each in _aggregates(rows)))
            return not is_total and _needs(rows.rows, tables)
        case SetOperation(SetOperator.UNION | SetOperator.UNION_ALL, left_query, right_query):
            return _needs(left_query, tables) and _needs(right_query, tables)
        case SetOperation(_, left_query, _):
            return _needs(left_query, tables)
    return False


def _aggregates(select: Select) -> list[ExactAggregate]:
    return [node for node in nodes(select.columns) if isinstance(node, ExactAggregate)]


def _conditions(relation: Relation) -> list[Expr]:
    """Those that all of its rows meet."""
    match relation:
        case Filter(inner, condition):
            return _conditions(inner) + operands(Form.AND, condition)
        case Join(left, right, on, JoinKind.INNER):
            return _conditions(left) + _conditions(right) + (operands(Form.AND, on) if on else [])
        case Join(left, _, _, JoinKind.LEFT):
            return _conditions(left)
    return []


def _passed_through(number: int, select: Select) -> dict[ColumnValue, Expr]:
    """The columns of a subquery on which a condition could as well be tested inside it."""
    if select.limit or select.offset or select.distinct_on or any(each.over for each in _aggregates(select)):
        return {}
    plain = (
        select.columns
        if select.keys is None and not _aggregates(select)
        else select.columns[: select.keys or 0]
    )
    return {output_column(number, at, value): value for at, value in enumerate(plain)}


class _Reader:
    """Finds for each timed scan a span of time: removing a period outside it leaves all the rows that matter.

    A row matters only beside rows that meet the `known` conditions. Of those, only comparisons of columns are
    used. They fail on NULL, so they hold for the optional side of an outer join too.
    """

    def __init__(self, tables: Mapping[Name, Table], limits: Limits, timed: set[Name]) -> None:
        self._tables, self._limits, self._timed = tables, limits, timed
        self.spans: list[Span] = []

    def read(self, rows: Relation, known: list[Expr], scope: _Scope, results: object) -> None:
        """One query block, and the expressions that it computes from its rows."""
        items = from_items(rows)
        scope = {at: table for at, table in scope.items() if all(item.number != at for item in items)}
        scope |= {item.number: self._tables[item.table] for item in items if isinstance(item, Scan)}
        known = known + _conditions(rows)
        self._relation(rows, known, scope)
        self._subqueries(results, known, scope)

    def _relation(self, relation: Relation, known: list[Expr], scope: _Scope) -> None:
        match relation:
            case Scan(number, table) if table in self._timed:
                self.spans.append(self._spans(known, scope)[number])
            case Filter(inner, condition):
                self._relation(inner, known, scope)
                self._subqueries(condition, known, scope)
            case Join(left, right, on, kind):
                of_left = _conditions(left) if kind is JoinKind.FULL else []
                of_right = _conditions(right) if kind is not JoinKind.INNER else []
                of_match = operands(Form.AND, on) if on and kind is JoinKind.LEFT else []
                self._relation(left, known + of_left, scope)
                self._relation(right, known + of_right + of_match, scope)
                self._subqueries(on, known, scope)
            case Derived(number, query) if query:
                is_union = isinstance(query, SetOperation) and query.operator is SetOperator.UNION_ALL
                for select in selects_of(query):
                    passed = _passed_through(number, select) if select is query or is_union else {}
                    self._select(select, known, scope, passed)

    def _subqueries(self, root: object, known: list[Expr], scope: _Scope) -> None:
        for node in nodes(root, stop_at=Subquery):
            if isinstance(node, Subquery):
                self._select(node.select, known, scope, {})

    def _select(
        self, select: Select, known: list[Expr], scope: _Scope, passed: Mapping[ColumnValue, Expr]
    ) -> None:
        # A copy of a subquery has the same numbers as the original, whose conditions say nothing of it.
        own = {item.number for item in from_items(select.rows)}
        outer = [
            each
            for each in known
            if not any(isinstance(node, Subquery) for node in nodes(each))
            and own.isdisjoint(column.scan for column in columns_in(each))
        ]
        self.read(select.rows, [substitute(each, passed) for each in outer], scope, select.columns)

    def _spans(self, known: list[Expr], scope: _Scope) -> dict[int, Span]:
        spans = dict.fromkeys(scope, Span())
        for column, span in filter(None, map(self._limits.of, known)):
            if (table := scope.get(column.scan)) and table.time and table.time.column == column.name:
                spans[column.scan] &= span
        links = list(_links(known, scope))
        for _ in links:
            for child, parent in links:
                spans[parent] &= spans[child]  # While a row stays, so does the one that it leads through.
                if not scope[child].time:
                    spans[child] &= spans[parent]
        return spans


def _links(known: list[Expr], scope: _Scope) -> Iterator[tuple[int, int]]:
    """The pairs of scans whose rows are proved to be a row, and the next on its way to the person."""
    pairs = [each.arguments for each in known if is_call(each, Form.LINK)]
    pairs += [pair for each in known for pair in equalities(each)]
    equal = set[tuple[_Column, _Column]]()
    for one, other in pairs:
        if isinstance(one, ColumnValue) and isinstance(other, ColumnValue):
            ends = (one.scan, one.name), (other.scan, other.name)
            equal |= {ends, ends[::-1]}
    for child, table in scope.items():
        if not table.ownership or not table.ownership.path or table.ownership.details:
            continue
        link = table.ownership.path[0]
        for parent in (number for number, each in scope.items() if each.name == link.table):
            keys = zip(link.columns, link.referenced, strict=True)
            if all(((child, own), (parent, theirs)) in equal for own, theirs in keys):
                yield child, parent
