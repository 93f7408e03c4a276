"""Have the source compute public subqueries first, and always.

Left in place, one runs only once a private row reaches it, and the time tells that a row did.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pgveil.model.policy import Name, Table
from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import reads_private
from pgveil.rewriter.plan import (
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Injected,
    Join,
    Node,
    Release,
    Scan,
    Select,
    SetOperation,
    Subquery,
    Unnested,
    UpFront,
    written,
)
from pgveil.rewriter.trees import (
    from_items,
    is_call,
    nodes,
    operands,
    output_column,
    outside_columns,
    unused_numbers,
    with_parts,
)
from pgveil.rewriter.types import INT8


def compute_up_front(release: Release, tables: Mapping[Name, Table]) -> Release:
    return _Mover(release, tables).visit(release, is_repeated=False)  # type: ignore[no-any-return]


def joined_subqueries(condition: Expr | None) -> list[Subquery]:
    """Those that PostgreSQL runs as a join, and not once for each row."""
    found = []
    for test in operands(Form.AND, condition) if condition else ():
        if is_call(test, Form.NOT) and is_call(test.arguments[0], Form.EXISTS):
            test = test.arguments[0]
        if is_call(test, Form.EXISTS, Form.IN):
            *_, subquery = test.arguments
            # An EXISTS without a correlation has nothing to join on, and an IN with one cannot be joined.
            if isinstance(subquery, Subquery) and bool(outside_columns(subquery)) == is_call(
                test, Form.EXISTS
            ):
                found.append(subquery)
    return found


def is_merged(query: Select | SetOperation) -> bool:
    """Whether the planner makes a subquery's tables and conditions part of the query around it."""
    return (
        isinstance(query, Select)
        and query.keys is None
        and not (query.distinct_on or query.limit or query.offset)
        and not any(isinstance(node, ExactAggregate) for node in nodes(query.columns, stop_at=Subquery))
    )


class _Mover:
    def __init__(self, release: Release, tables: Mapping[Name, Table]) -> None:
        self._tables, self._numbers = tables, unused_numbers(release)
        self._joined: set[int] = set()

    def visit(self, node: Any, is_repeated: bool) -> Any:
        """`is_repeated`: it runs for each row of a query around it, and so may need an index."""
        match node:
            case Filter(_, condition) | Join(_, _, condition):
                self._joined.update(map(id, joined_subqueries(condition)))
            case Derived(number, query) if query and self._is_public(query):
                if not (is_one_table(query) or (is_repeated and is_merged(query))):
                    return UpFront(number, query)
            case Subquery(select) if self._is_public(select):
                is_plain = isinstance(select.rows, Injected) or id(node) in self._joined
                if not (is_plain and is_one_table(select)):
                    return replace(node, select=self._read_from_cte(select))
            case Derived() | Subquery():
                is_repeated |= id(node) not in self._joined and bool(outside_columns(node))
        return with_parts(node, lambda part: self.visit(part, is_repeated))

    def _is_public(self, query: Node) -> bool:
        return not reads_private(query, self._tables) and not outside_columns(query)

    def _read_from_cte(self, select: Select) -> Select:
        if not select.columns:  # EXISTS needs only one row.
            select = replace(select, limit=written("one", "1", (), INT8))
        number = next(self._numbers)
        outputs = tuple(output_column(number, at, value) for at, value in enumerate(select.columns))
        return Select(UpFront(number, select), outputs)


def is_one_table(query: Select | SetOperation) -> bool:
    """Whether it only names and filters one table's columns. It then counts as that table does."""
    if not isinstance(query, Select) or not is_merged(query) or len(items := from_items(query.rows)) > 1:
        return False
    if any(isinstance(node, Subquery) for node in nodes(query.rows)):
        return False
    (item,) = items
    if isinstance(item, Unnested):
        return False
    is_table = isinstance(item, Scan | Injected) or (item.query is not None and is_one_table(item.query))
    return is_table and all(isinstance(each, Constant) or _is_bare(each) for each in query.columns)


def _is_bare(value: Expr) -> bool:
    if is_call(value, Form.SAME, Form.NULL):
        return all(map(_is_bare, value.arguments))
    return isinstance(value, ColumnValue)
