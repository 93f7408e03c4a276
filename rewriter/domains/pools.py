"""The pools of one release, and the query that lists what known values can be."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from pgveil.rewriter.domains.known import Known, computed, escaped, listing, unnested
from pgveil.rewriter.domains.ranges import array_length
from pgveil.rewriter.plan import (
    ColumnValue,
    Constant,
    Derived,
    Expr,
    Filter,
    FromItem,
    Join,
    Relation,
    Select,
    SetOperation,
    SetOperator,
    Values,
    written,
)
from pgveil.rewriter.scalar.calls import cast
from pgveil.rewriter.trees import columns_in
from pgveil.rewriter.types import BOOL, FLOAT8, FLOATS, INTEGERS, NUMERIC, Type

_FIRST_NUMBER = 1_000_000  # Above those of any plan's own tables.

Narrow = Callable[[set[int]], tuple[set[int], list[Expr]]]  # Gives these pools, any that limit them, and how.


@dataclass(frozen=True, slots=True)
class Union:
    """A pool with the rows of several queries, each of which narrows its own pools. It gains columns."""

    number: int
    sides: Sequence[Narrow]
    columns: list[Sequence[Known]] = field(default_factory=list)  # Each has a value for each side.

    def add(self, values: Sequence[Known], like: Expr) -> Known:
        self.columns.append(values)
        column = ColumnValue(self.number, f"c{len(self.columns) - 1}", like.type)
        value = computed(column, values)
        return replace(value, pools={self.number: sum(each.size for each in values)})


def as_they_are(pools: set[int]) -> tuple[set[int], list[Expr]]:
    return pools, []


class Pools:
    def __init__(self) -> None:
        self._numbers = itertools.count(_FIRST_NUMBER)
        self._pools: dict[int, FromItem | Union] = {}

    def number(self) -> int:
        return next(self._numbers)

    def add(self, item: FromItem) -> None:
        """Requires: it reads nothing private."""
        self._pools[item.number] = item

    def union(self, sides: Sequence[Narrow]) -> Union:
        union = Union(self.number(), sides)
        self._pools[union.number] = union
        return union

    def listed(self, rows: Expr, kind: Type, size: int) -> Known:
        """The values of a set-returning expression."""
        item, _ = listing(self.number(), rows)
        self.add(item)
        return Known(ColumnValue(item.number, "c0", kind), {item.number: size})

    def constants(self, constants: Sequence[Expr], kind: Type, values: Values) -> Known:
        """Each is one value, or an array of them. One that is out of the type's range gives NULL."""
        wide = NUMERIC if kind.kind in INTEGERS else FLOAT8 if kind.kind in FLOATS else kind.bare
        wide, arrays, size = replace(wide, collation=kind.collation), [], 0
        for at, each in enumerate(constants):
            is_array = isinstance(each, Constant) and each.type.is_array
            array = f"ARRAY(SELECT unnest({{{at}}}))" if is_array else f"ARRAY[{{{at}}}]"
            arrays.append(f"{array}::{escaped(wide.array.sql)}")
            size += array_length(values[each]) if isinstance(each, Constant) and is_array else 1
        found = self.listed(unnested(" || ".join(arrays), constants, wide), wide, size)
        return replace(found, value=cast(found.value, kind.bare))

    def select(self, values: Sequence[Known], narrow: Narrow) -> Select:
        """Every combination of these that can occur, perhaps several times."""
        numbers, conditions = narrow({number for each in values for number in each.pools})
        columns = tuple(each.value for each in values)
        read = columns_in((columns, tuple(conditions)))
        rows: Relation = Derived(self.number(), None)
        for number in sorted(numbers):
            pool = self._pools[number]
            rows = Join(rows, self._united(pool, read) if isinstance(pool, Union) else pool, None)
        return Select(reduce(Filter, conditions, rows), columns)

    def _united(self, union: Union, read: Sequence[ColumnValue]) -> Derived:
        """A column that nobody reads is left NULL, so that its pools do not multiply the rows."""
        types = {column.name: column.type for column in read if column.scan == union.number}
        kinds = [types.get(f"c{at}") for at in range(len(union.columns))]
        unread = Known(written("unread", "NULL::bool", (), BOOL))
        selects = [
            self.select(
                [values[at] if kind else unread for values, kind in zip(union.columns, kinds, strict=True)],
                narrow,
            )
            for at, narrow in enumerate(union.sides)
        ]
        inner = self.number()
        columns = tuple(
            written("collated", f"{{0}}{escaped(kind.collate)}", (ColumnValue(inner, f"c{at}", kind),), kind)
            if kind
            else unread.value
            for at, kind in enumerate(kinds)
        )
        return Derived(union.number, Select(Derived(inner, self._all_of(selects)), columns))

    def _all_of(self, selects: Sequence[Select]) -> Select | SetOperation:
        if len(selects) == 1:
            return selects[0]
        halves = []
        for half in (selects[: len(selects) // 2], selects[len(selects) // 2 :]):
            number = self.number()
            columns = tuple(
                ColumnValue(number, f"c{at}", each.type) for at, each in enumerate(half[0].columns)
            )
            halves.append(Select(Derived(number, self._all_of(half)), columns))
        return SetOperation(SetOperator.UNION_ALL, *halves)
