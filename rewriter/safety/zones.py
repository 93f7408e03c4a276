"""Compare a date or a timestamp with a timestamptz only after casting it.

PostgreSQL compares them directly, and takes that order to be consistent. Where clocks go forward it is not:
02:30 comes before 03:15, yet is the later instant. An index scan, or an equality that the planner infers,
then keeps other rows than a plain scan would.
"""

from collections.abc import Iterator
from dataclasses import replace

from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Node, Release, Subquery, written
from pgveil.rewriter.scalar.calls import placeholders
from pgveil.rewriter.scalar.functions import CASTS, COMPARISONS
from pgveil.rewriter.scalar.guards import in_calendar, when
from pgveil.rewriter.trees import rewrite
from pgveil.rewriter.types import BOOL, Type

UTC_NAMES = frozenset({"UTC", "Etc/UTC", "GMT"})

_INSTANT = Type("timestamptz")
_LOCAL = ("date", "timestamp")
_MIRRORED = str.maketrans("<>", "><")


def compare_as_instants(release: Release, zone: str) -> Release:
    return release if zone in UTC_NAMES else rewrite(release, _compared_as_instants)


def _compared_as_instants(node: Node) -> Node:
    if not isinstance(node, Call) or node.function.name not in (*COMPARISONS, Form.IN, Form.QUANTIFIED):
        return node
    *lefts, last = node.arguments
    is_list = isinstance(last, Subquery) and node.function.name not in COMPARISONS
    rights = last.select.columns if isinstance(last, Subquery) and is_list else (last,)
    pairs = list(zip(lefts, rights, strict=True))
    new_lefts = tuple(_beside(left, right) for left, right in pairs)
    new_rights = tuple(_beside(right, left) for left, right in pairs)
    if isinstance(last, Subquery) and is_list:
        new_rights = (replace(last, select=replace(last.select, columns=new_rights)),)
    tests = (replace(node, arguments=(*new_lefts, *new_rights)), *_index_bounds(node))
    return written(Form.AND, placeholders(len(tests), " AND "), tests, BOOL) if tests[1:] else tests[0]


def _beside(value: Expr, other: Expr) -> Expr:
    """Constants too: an index scan sorts a list by its own type, and keeps the tighter of two limits."""
    if value.type.element.kind not in _LOCAL or other.type.element.kind != _INSTANT.kind:
        return value
    cast = CASTS[value.type.element.kind, _INSTANT.kind]
    if not value.type.is_array:
        return Call(cast, (value,), _INSTANT, 1 + value.size)
    assert cast.total is not None
    sql = f"ARRAY(SELECT {cast.total.format('element')} FROM unnest({{0}}) element)"
    return written("instants", when("{0} IS NOT NULL", sql), (value,), _INSTANT.array)


def _index_bounds(test: Call) -> Iterator[Expr]:
    """Wider conditions on the column as it is stored, for an index. No zone is a day away from UTC."""
    operator = test.function.name
    if operator not in COMPARISONS or operator == "<>":
        return
    column, limit = test.arguments
    if isinstance(column, Constant):
        column, limit, operator = limit, column, operator.translate(_MIRRORED)
    is_limit = isinstance(limit, Constant) and limit.type.kind == _INSTANT.kind
    if not (is_limit and isinstance(column, ColumnValue) and column.type.kind in _LOCAL):
        return
    for side, sign, end in (("<", "+", "infinity"), (">", "-", "-infinity")):
        if operator == "=" or side in operator:
            moved = when(in_calendar("{1}"), f"timezone('UTC', {{1}}) {sign} interval '1 day'")
            yield written("index bound", f"{{0}} {side}= COALESCE({moved}, '{end}')", (column, limit), BOOL)
