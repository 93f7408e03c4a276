"""Let plain comparisons past a public table's row filter, so that an index can still serve them.

Like PostgreSQL's own leakproof conditions, they cannot fail, and so cannot quote a row that is removed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import uncast
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Expr,
    Filter,
    Join,
    JoinKind,
    Node,
    Relation,
    Release,
    Scan,
    Select,
    written,
)
from pgveil.rewriter.scalar.functions import COMPARISONS
from pgveil.rewriter.trees import from_items, operands, rewrite
from pgveil.rewriter.types import BOOL

_Block = TypeVar("_Block", Release, Select)


def push_into_barriers(root: _Block) -> _Block:
    return rewrite(root, _pushed_in_block)


def _pushed_in_block(node: Node) -> Node:
    if not isinstance(node, Release | Select):
        return node
    items = from_items(node.rows)
    if not any(isinstance(item, Scan) and item.barrier for item in items):
        return node
    return replace(node, rows=_pushed(node.rows, [], {item.number for item in items}))


def _pushed(relation: Relation, tests: Sequence[Expr], block: set[int]) -> Relation:
    """A row of `relation` that fails one of `tests` makes no difference further up."""
    match relation:
        case Filter(rows, condition):
            return Filter(_pushed(rows, [*tests, *operands(Form.AND, condition)], block), condition)
        case Join(left, right, on, kind):
            own = operands(Form.AND, on) if on else []
            for_left, for_right = {
                JoinKind.INNER: ([*tests, *own],) * 2,
                JoinKind.LEFT: (tests, own),
                JoinKind.FULL: ([], []),
            }[kind]
            return Join(_pushed(left, for_left, block), _pushed(right, for_right, block), on, kind)
        case Scan(number, barrier=barrier) if barrier:
            for test in tests:
                if _is_plain_comparison(test, number, block):
                    barrier = written(Form.AND, "{0} AND {1}", (barrier, test), BOOL)
            return replace(relation, barrier=barrier)
    return relation


def _is_plain_comparison(test: Expr, scan: int, block: set[int]) -> bool:
    """Of one of the scan's columns with a constant, or with a column of a query around the block."""
    if not isinstance(test, Call) or test.function.name not in (*COMPARISONS, Form.IN):
        return False
    sides = [uncast(side) for side in test.arguments if not isinstance(side, Constant)]
    columns = [side for side in sides if isinstance(side, ColumnValue) and side.type.kind != "jsonb"]
    return columns == sides and {column.scan for column in columns} & block == {scan}
