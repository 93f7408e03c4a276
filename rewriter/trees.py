"""Search plans, and change them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache
from itertools import count
from operator import is_
from typing import Any, TypeGuard, TypeVar

from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Expr,
    Filter,
    FromItem,
    Join,
    Node,
    Relation,
    Select,
    SetOperation,
)

_T = TypeVar("_T")


@cache
def _compared_fields(kind: type) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind) if each.compare)


def part_names(node: object) -> tuple[str, ...]:
    kind: type = type(node)
    return _compared_fields(kind)


def nodes(root: object, *, stop_at: type[Node] | tuple[type[Node], ...] = Constant) -> Iterator[Node]:
    """Every node in a tree or a tuple of trees, subqueries included, but nothing below a `stop_at`."""
    pending = [root]
    while pending:
        if type(part := pending.pop()) is tuple:
            pending += reversed(part)
        elif isinstance(part, Node):
            yield part
            if not isinstance(part, (ColumnValue, Constant, stop_at)):
                pending += [getattr(part, name) for name in reversed(part_names(part))]


def columns_in(root: object) -> list[ColumnValue]:
    return list(dict.fromkeys(node for node in nodes(root) if isinstance(node, ColumnValue)))


def is_call(node: object, *forms: Form) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.function.name in forms


def operands(connective: Form, condition: Expr) -> list[Expr]:
    """Of an AND or an OR, however it is nested."""
    if is_call(condition, connective):
        return [each for argument in condition.arguments for each in operands(connective, argument)]
    return [condition]


def output_column(scan: int, at: int, value: Expr) -> ColumnValue:
    """How a column of a subquery looks from outside."""
    if isinstance(value, ColumnValue):
        return replace(value, scan=scan, name=f"c{at}")
    sensitive = any(column.sensitive for column in columns_in(value))
    return ColumnValue(scan, f"c{at}", value.type, definition=value, sensitive=sensitive)


def outside_columns(root: object) -> list[ColumnValue]:
    """Those that refer to a table which is not itself in the tree."""
    inside = {node.number for node in nodes(root) if isinstance(node, FromItem)}
    return [column for column in columns_in(root) if column.scan not in inside]


def substitute(root: _T, replacements: Mapping[Any, Node]) -> _T:
    """The largest parts that have a replacement get it."""
    new: Any = root
    if type(root) is tuple:
        new = tuple(substitute(part, replacements) for part in new)
    elif isinstance(root, Node) and root in replacements:
        new = replacements[root]
    elif isinstance(root, Node) and not isinstance(root, ColumnValue | Constant):
        new = replace(
            root, **{name: substitute(getattr(root, name), replacements) for name in part_names(root)}
        )
    return new  # type: ignore[no-any-return]


def with_parts(node: _T, change: Callable[[Any], Node]) -> _T:
    """The node, with `change` applied to each node directly below it."""

    def changed(part: object) -> object:
        if type(part) is tuple:
            new = tuple(map(changed, part))
            return part if all(map(is_, new, part)) else new
        return change(part) if isinstance(part, Node) else part

    parts = {name: getattr(node, name) for name in part_names(node)}
    changes = {name: new for name, part in parts.items() if (new := changed(part)) is not part}
    return replace(node, **changes) if changes else node  # type: ignore[type-var]


def rewrite(root: _T, rule: Callable[[Any], Node]) -> _T:
    """Apply a rule to every node, from the leaves up. A node that is shared stays shared."""
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if id(node) not in done:
            done[id(node)] = rule(with_parts(node, visit))
        return done[id(node)]

    return visit(root)  # type: ignore[no-any-return]


def unused_numbers(root: object) -> Iterator[int]:
    """For new items in FROM."""
    yield from count(1 + max(node.number for node in nodes(root) if isinstance(node, FromItem)))


def from_items(relation: Relation) -> list[FromItem]:
    if isinstance(relation, Filter):
        return from_items(relation.input)
    if isinstance(relation, Join):
        return [*from_items(relation.left), *from_items(relation.right)]
    return [relation]


def column_position(column: ColumnValue) -> int:
    """Requires: it is a subquery's column."""
    return int(column.name.removeprefix("c"))


def selects_of(query: Select | SetOperation) -> tuple[Select, ...]:
    return (query,) if isinstance(query, Select) else (query.left, query.right)
