"""The rules by which an expression's values are known.

Ensures: a pool is made of constants, the policy, earlier inputs or a public table behind its barrier.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

from pgveil.model.domains import MAX_KNOWN_KEYS
from pgveil.model.policy import Column, Name, Table
from pgveil.rewriter.domains.calendar import Calendar
from pgveil.rewriter.domains.equality import (
    CHOICES,
    allowed_values,
    applied,
    are_alike,
    as_equal,
    is_plain,
    is_whole,
    keeps_equality,
)
from pgveil.rewriter.domains.facts import Alternatives, Facts, TooIntricate
from pgveil.rewriter.domains.known import Known, escaped, listing, null_of, unnested
from pgveil.rewriter.domains.pools import Narrow, Pools, Union, as_they_are
from pgveil.rewriter.domains.ranges import (
    Ranges,
    arms,
    picked_values,
)
from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import equalities
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Injected,
    Relation,
    Scan,
    Select,
    Subquery,
    Values,
    written,
)
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.scalar.calls import call
from pgveil.rewriter.scalar.functions import COMPARISONS
from pgveil.rewriter.trees import column_position, columns_in, is_call, nodes, substitute
from pgveil.rewriter.types import BOOL, NUMERIC, column_type

_MOST_STEPS = 3000
_NEVER_KNOWN = ("opaque", "array", "json", "citext")
_TESTS_OF_ROWS = (Form.EXISTS, Form.IN, Form.QUANTIFIED)
_MOST_COMBINATIONS = 200_000  # Of the arguments of one function.
_PUBLIC_ROWS = 50  # A guess, which only decides between two ways of knowing a value.


@dataclass(slots=True)
class Search:
    """What the finders of one release share."""

    values: Values
    tables: Mapping[Name, Table]
    inputs: Collection[int]  # Those whose rows are at hand.
    calendar: Calendar
    pools: Pools = field(default_factory=Pools)
    steps: int = 0


class Finder:
    """For the rows of one relation."""

    def __init__(self, search: Search, facts: Facts, pending: frozenset[Expr] = frozenset()) -> None:
        self._search, self._pools, self.facts, self._pending = search, search.pools, facts, pending
        self._found: dict[Expr, Known | None] = {}
        self._unions: dict[int, tuple[Union, list[tuple[Finder, list[Expr] | None]]]] = {}

    def find(self, expr: Expr) -> Known | None:
        """Requires: it is written out."""
        if isinstance(expr, Constant):
            return Known(expr)
        self._search.steps += 1
        if self._search.steps > _MOST_STEPS:
            raise TooIntricate
        if expr in self._found or expr in self._pending or expr.type.kind in _NEVER_KNOWN:
            return self._found.get(expr)
        self._pending |= {expr}
        ways = [each for each in self._ways(expr) if each and each.size <= _MOST_COMBINATIONS]
        self._pending -= {expr}
        best = min(ways, key=lambda way: (way.is_open, not way.is_complete, way.size), default=None)
        if not (best and best.is_open):  # Two keys never share an open calendar.
            self._found[expr] = best
        return best

    def narrow(self, pools: set[int]) -> tuple[set[int], list[Expr]]:
        """No condition joins two pools but by a key, so the source does no more than read each."""
        pools, joins = set(pools), list[Expr]()
        links = list(self._links())
        while link := next((each for each in links if each[0] in pools), None):
            links.remove(link)
            pools.add(link[1])
            joins.append(link[2])
        tests = filter(None, map(self._restated, self.facts.conditions))
        return pools, joins + [
            test.value for test in tests if len(test.pools) == 1 and pools >= {*test.pools}
        ]

    def _links(self) -> Iterator[tuple[int, int, Expr]]:
        """Where a condition finds at most one row of a public table for each row of another."""
        for condition in self.facts.conditions:
            for pair in equalities(condition) if is_call(condition, Form.EQUALS) else ():
                columns = [each for each in pair if isinstance(each, ColumnValue) and self._public(each)]
                for one, key in permutations(columns, 2):
                    if one.scan != key.scan and self._is_key(key):
                        yield one.scan, key.scan, condition

    def _is_key(self, column: ColumnValue) -> bool:
        if not (stored := self._stored(column)):
            return False
        table, _ = stored
        return (column.name,) in (table.primary_key, *table.unique_keys)

    def _restated(self, expr: Expr) -> Known | None:
        """Exactly, in terms of the pools that there are."""
        if isinstance(expr, Constant):
            return Known(expr)
        if isinstance(expr, ColumnValue) and (public := self._public(expr)):
            return public
        if found := self._found.get(expr):
            return found
        if not isinstance(expr, Call):
            return None
        parts = [part for part in map(self._restated, expr.arguments) if part]
        return (
            applied(expr, parts)
            if len(parts) == len(expr.arguments) and keeps_equality(expr, parts)
            else None
        )

    def _ways(self, expr: Expr) -> Iterator[Known | None]:
        yield from self._own_ways(expr)
        for member in self.facts.equal_to(expr):
            if isinstance(member, Constant):
                yield self._as_equal(self._constants([member], expr), expr)
            elif member.type.collation == expr.type.collation:
                ways = [*self._of_conditions(member), *(self._own_ways(member) if member != expr else ())]
                yield from (self._as_equal(way, expr) for way in ways if way)

    def _own_ways(self, expr: Expr) -> Iterator[Known | None]:
        if isinstance(expr, Call):
            yield from self._of_call(expr)
        elif isinstance(expr, ColumnValue):
            yield from self._of_column(expr)
        elif not isinstance(expr, Constant):
            yield self._of_other_rows(expr)
        yield self._of_alternatives(expr)
        yield self._of_type(expr)
        yield from self._of_calendar(expr)

    def _of_conditions(self, expr: Expr) -> Iterator[Known | None]:
        """These give equal values, of any type and spelling."""
        for condition in self.facts.conditions:
            if constants := allowed_values(expr, condition):
                yield self._constants(constants, expr)
        yield self._whole_numbers(expr, as_declared=False)
        yield self._whole_numbers(expr, as_declared=True)

    def _as_equal(self, way: Known, expr: Expr) -> Known:
        return as_equal(way, expr, self._search.values)

    def _constants(self, constants: Sequence[Expr], like: Expr) -> Known:
        return self._pools.constants(constants, like.type, self._search.values)

    def _of_type(self, expr: Expr) -> Known | None:
        kind = expr.type
        if kind.kind not in ("bool", "enum"):
            return None
        labels = "ARRAY[false, true]" if kind.kind == "bool" else f"enum_range(NULL::{escaped(kind.sql)})"
        null = f" || NULL::{escaped(kind.sql)}" if self._may_be_null(expr) else ""
        return self._pools.listed(unnested(labels + null, (), kind), kind, 3 if kind.kind == "bool" else 10)

    def _whole_numbers(self, expr: Expr, *, as_declared: bool) -> Known | None:
        if not is_whole(expr, self._search.values):
            return None
        ranges = Ranges(self._search.values, self.facts.limits(), as_declared=as_declared)
        low, high = found = ranges.of(expr)
        if not found.is_finite or high - low >= MAX_KNOWN_KEYS or max(-low, high) >= 2**62:
            return None
        sql = f"ARRAY(SELECT generate_series({int(low)}::int8, {int(high)}))::numeric[]"
        if self._may_be_null(expr):
            sql += " || NULL::numeric"
        if not as_declared and ranges.may_be_nan(expr):
            sql += " || 'NaN'::numeric"
        numbers = self._pools.listed(unnested(sql, (), NUMERIC), NUMERIC, int(high - low) + 2)
        return replace(numbers, is_complete=not as_declared)

    def _of_column(self, column: ColumnValue) -> Iterator[Known | None]:
        yield self._public(column)
        if not (stored := self._stored(column)):
            return
        table, declared = stored
        if declared.values:
            values = [*map(literal, declared.values), *([] if declared.not_null else ["NULL"])]
            array = escaped(f"ARRAY[{', '.join(values)}]::text[]::{column.type.array.sql}")
            listed = self._pools.listed(
                unnested(array, (), column.type), replace(column.type, modifiers=()), len(values)
            )
            yield self._as_equal(replace(listed, is_complete=False), column)
        for link in table.foreign_keys:
            if column.name in link.columns and set(link.operator_schemas) == {"pg_catalog"}:
                # A key with a NULL in it goes unchecked.
                others = [each for each in table.columns if each.name in link.columns and each != declared]
                is_checked = link.validated and all(each.not_null for each in others)
                name = link.referenced[link.columns.index(column.name)]
                if found := self._referenced(column, self._search.tables.get(link.table), name):
                    yield replace(found, is_complete=found.is_complete and is_checked)

    def _referenced(self, column: ColumnValue, parent: Table | None, name: str) -> Known | None:
        """A row filter's constants have not been evaluated, so a table with one is not read."""
        if not parent or parent.ownership or parent.problem or parent.row_filter:
            return None
        kind = next(column_type(each) for each in parent.columns if each.name == name)
        key = ColumnValue(self._pools.number(), name, kind)
        if kind.collation != column.type.collation or not are_alike(key, column):
            return None
        self._pools.add(Scan(key.scan, parent.name))
        found = self._as_equal(Known(key, {key.scan: _PUBLIC_ROWS}), column)
        return self._either([(as_they_are, found)], column) if self._may_be_null(column) else found

    def _public(self, column: ColumnValue) -> Known | None:
        match item := self.facts.tables.get(column.scan):
            case Scan() if not self._search.tables[item.table].ownership:
                self._pools.add(item)
            case Injected() if item.input in self._search.inputs:
                self._pools.add(item)
            case _:
                return None
        return Known(column, {column.scan: _PUBLIC_ROWS})

    def _stored(self, value: Expr) -> tuple[Table, Column] | None:
        if isinstance(value, ColumnValue) and isinstance(item := self.facts.tables.get(value.scan), Scan):
            table = self._search.tables[item.table]
            return next(((table, each) for each in table.columns if each.name == value.name), None)
        return None

    def _may_be_null(self, value: Expr) -> bool:
        if isinstance(value, Call) and value.function.name in (Form.EXISTS, "IS NULL", "IS NOT NULL"):
            return False
        if isinstance(value, Constant):
            return self._search.values[value] is None
        if isinstance(value, Call) and value.function.name in (*COMPARISONS, Form.AND, Form.OR, Form.NOT):
            return any(map(self._may_be_null, value.arguments))
        if is_call(value, *CHOICES):
            return all(map(self._may_be_null, value.arguments))
        stored = self._stored(value)
        return not (stored and stored[1].not_null)

    def _of_call(self, expr: Call) -> Iterator[Known | None]:
        name = expr.function.name
        if name in _TESTS_OF_ROWS and isinstance(expr.arguments[-1], Subquery):
            return  # That subquery stands for its rows, and has no value of its own.
        if name is Form.CASE:
            yield self._of_case(expr)
        elif name in CHOICES:
            sides = [(self.narrow, self.find(each)) for each in expr.arguments]
            chosen = self._either(sides, expr, may_be_null=False)
            if chosen and not self._may_be_null(expr):
                chosen = self._without_null(chosen, expr)
            yield chosen
        elif name in (Form.NULLIF, Form.FILTER):
            yield self._either([(self.narrow, self.find(expr.arguments[0]))], expr)
        elif name == "to_char" and (cycle := self._search.calendar.cycle(expr)):
            rows, count = cycle
            sample = self._pools.listed(rows, rows.type, count)
            yield replace(sample, value=call("to_char", sample.value, expr.arguments[1]))
        parts = [part for part in map(self.find, expr.arguments) if part]
        if len(parts) == len(expr.arguments):
            yield applied(expr, parts)

    def _of_case(self, case: Call) -> Known | None:
        constants = [result for result, _ in arms(case) if isinstance(result, Constant)]
        sides: list[tuple[Narrow, Known | None]] = []
        if constants:
            sides.append((as_they_are, self._constants(constants, case)))
        for result, condition in arms(case):
            if not isinstance(result, Constant):
                finder = (
                    Finder(self._search, self.facts.given(condition), self._pending) if condition else self
                )
                sides.append((finder.narrow, finder.find(result)))
        return self._either(sides, case, may_be_null=False)

    def _without_null(self, found: Known, like: Expr) -> Known | None:
        def narrow(pools: set[int]) -> tuple[set[int], list[Expr]]:
            return pools, [written("present", "{0} IS NOT NULL", (found.value,), BOOL)]

        return self._either([(narrow, found)], like, may_be_null=False)

    def _either(
        self, sides: Sequence[tuple[Narrow, Known | None]], like: Expr, *, may_be_null: bool = True
    ) -> Known | None:
        if may_be_null:
            sides = [*sides, (as_they_are, Known(null_of(like.type)))]
        values = [value for _, value in sides if value]
        if len(values) < len(sides):
            return None
        return self._pools.union([narrow for narrow, _ in sides]).add(values, like)

    def _of_other_rows(self, expr: ExactAggregate | Subquery) -> Known | None:
        """Its value is that of another row, for which this row's conditions need not hold."""
        sides = []
        if isinstance(expr, Subquery) and len(expr.select.columns) == 1:
            finder, (column,) = self._inside(expr.select)
            if column.type.bare == expr.type.bare:  # Otherwise it is the list of an IN.
                sides.append((finder.narrow, finder.find(column)))
        elif isinstance(expr, ExactAggregate) and (rows := self.facts.aggregated.get(expr)):
            for value in picked_values(expr):
                finder, (column,) = self._inside(Select(rows, (value,)))
                sides.append((finder.narrow, finder.find(column)))
        found = self._either(sides, expr) if sides else None
        return found and replace(found, is_spelt=is_plain(expr))

    def _inside(self, select: Select) -> tuple["Finder", list[Expr]]:
        facts = Facts(self._search.values)
        return Finder(self._search, facts), facts.add_select(select)

    def _of_alternatives(self, expr: Expr) -> Known | None:
        """All that is asked of one union or outer join shares a pool, whose values go together."""
        columns = columns_in(expr)
        part = self.facts.alternatives.get(columns[0].scan) if columns else None
        if not part or any(self.facts.alternatives.get(column.scan) is not part for column in columns):
            return None
        if any(isinstance(node, ExactAggregate | Subquery) for node in nodes(expr)):
            return None
        union, sides = self._unions.get(part.number) or self._unions.setdefault(part.number, self._open(part))
        values = []
        for finder, outputs in sides:
            inner = _seen_from(expr, outputs) if outputs is not None else finder.facts.written_out(expr)
            if inner is None or not (value := finder.find(inner)):
                return None
            values.append(value)
        if part.may_be_missing:
            nulls = {column: null_of(column.type) for column in columns}
            values.append(Known(substitute(expr, nulls)))
        if any(each.is_open for each in values):
            union = self._pools.union(union.sides)
        found = union.add(values, expr)
        is_respelt = not part.may_be_missing and not all(map(is_plain, columns))  # As UNION does.
        if is_respelt:
            return replace(found, is_spelt=False) if isinstance(expr, ColumnValue) else None
        return found

    def _open(self, part: Alternatives) -> tuple[Union, list[tuple["Finder", list[Expr] | None]]]:
        sides = list[tuple[Finder, list[Expr] | None]]()
        for side in part.sides:
            if isinstance(side, Select):
                sides.append(self._inside(side))
            else:
                sides.append((Finder(self._search, Facts(self._search.values, side)), None))
        narrows: list[Narrow] = [finder.narrow for finder, _ in sides]
        return self._pools.union([*narrows, as_they_are] if part.may_be_missing else narrows), sides

    def _of_calendar(self, expr: Expr) -> Iterator[Known]:
        """The samples stand for their buckets only, so no other expression may see them."""
        calendar, limits = self._search.calendar, list(self.facts.limits())
        for bucket in calendar.buckets(expr):
            if samples := calendar.samples(bucket, limits):
                item, sample = listing(self._pools.number(), samples.rows)
                rows: Relation = item
                for condition in samples.conditions:
                    rows = Filter(rows, substitute(condition, {bucket.moment: sample}))
                number = self._pools.number()
                self._pools.add(
                    Derived(number, Select(rows, (substitute(expr, {bucket.moment: sample}),), keys=1))
                )
                value = ColumnValue(number, "c0", expr.type)
                yield Known(value, {number: samples.buckets}, samples.is_complete, samples.is_open)


def _seen_from(expr: Expr, outputs: Sequence[Expr]) -> Expr | None:
    """An expression of a union's columns, on one side. None if it would lose the other side's collation."""
    inner = {column: outputs[column_position(column)] for column in columns_in(expr)}
    if isinstance(expr, Call) and any(new.type.collation != old.type.collation for old, new in inner.items()):
        return None
    return substitute(expr, inner)
