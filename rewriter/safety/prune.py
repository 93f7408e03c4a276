"""Blank the subqueries' columns that nothing reads, so that the later passes spend nothing on them."""

from dataclasses import replace
from typing import Any

from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import (
    ColumnValue,
    Derived,
    Filter,
    Join,
    Release,
    Select,
    SetOperation,
    SetOperator,
    written,
)
from pgveil.rewriter.safety.ties import picks_rows, positional_windows
from pgveil.rewriter.trees import with_parts
from pgveil.rewriter.types import BOOL

_BLANK = written(Form.NULL, "NULL::bool", (), BOOL)


def prune_columns(release: Release) -> Release:
    return _Pruner().visit(release)  # type: ignore[no-any-return]


class _Pruner:
    """It visits whatever can read a FROM item before the item itself."""

    def __init__(self) -> None:
        self._read: set[tuple[int, str]] = set()

    def visit(self, node: Any) -> Any:
        match node:
            case ColumnValue(scan, name):
                self._read.add((scan, name))
                return node
            case Release(rows) | Select(rows):
                outputs = with_parts(node, lambda part: part if part is rows else self.visit(part))
                return replace(outputs, rows=self.visit(rows))
            case Filter(rows, condition):
                condition = self.visit(condition)
                return Filter(self.visit(rows), condition)
            case Join(left, right, on, kind):
                on, right = on and self.visit(on), self.visit(right)  # LATERAL can read the left side.
                return Join(self.visit(left), right, on, kind)
            case Derived(number, Select() as select):
                node = replace(node, query=self._blanked(select, number))
            case Derived(number, SetOperation(SetOperator.UNION_ALL, left, right)):
                sides = self._blanked(left, number), self._blanked(right, number)
                node = replace(node, query=SetOperation(SetOperator.UNION_ALL, *sides))
        return with_parts(node, self.visit)

    def _blanked(self, select: Select, number: int) -> Select:
        if select.row_key is None and _breaks_ties(select):
            return select  # Two uses of one CTE must break them by the same columns.
        compared = {*range(select.keys or select.distinct_on), *(at for at, _ in select.order)}
        columns = tuple(
            column if at in compared or (number, f"c{at}") in self._read else _BLANK
            for at, column in enumerate(select.columns)
        )
        return replace(select, columns=columns)


def _breaks_ties(select: Select) -> bool:
    return bool(picks_rows(select) or positional_windows(select))
