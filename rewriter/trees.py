"""Search plans, and change them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    FromItem,
    Injected,
    Join,
    Node,
    Relation,
    Select,
    SetOperation,
)

_T = TypeVar("_T")
_N = TypeVar("_N", bound=Node)


@cache
def _compared_fields(kind: type) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind) if each.compare)


def part_names(node: object) -> tuple[str, ...]:
    kind: type = type(node)
    return _compared_fields(kind)


def _roots(parts: object) -> list[Node]:
    """The nodes among tuples, however those are nested."""
    if type(parts) is tuple:
        return [node for part in parts for node in _roots(part)]
    return [parts] if isinstance(parts, Node) else []


def children(node: Node) -> Sequence[Node]:
    """Those directly below it. They are found once, since every statement's plan is searched many times."""
    found: Sequence[Node] | None = getattr(node, "_children", None)
    if found is None:
        found = _roots(tuple(getattr(node, name) for name in part_names(node)))
        object.__setattr__(node, "_children", found)
    return found


def nodes(root: object, *, stop_at: type[Node] | tuple[type[Node], ...] = ()) -> Iterator[Node]:
    """Every node in a tree or a tuple of trees, subqueries included, but nothing below a `stop_at`."""
    pending = _roots(root)[::-1]
    while pending:
        yield (node := pending.pop())
        if (below := children(node)) and not isinstance(node, stop_at):
            pending += below[::-1]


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
        new = with_parts(root, lambda part: substitute(part, replacements))
    return new  # type: ignore[no-any-return]


def with_parts(node: _N, change: Callable[[Any], Node]) -> _N:
    """The node, with `change` applied to each node directly below it."""

    old = children(node)
    new = list(map(change, old))
    if all(map(is_, new, old)):
        return node
    replacements = iter(new)

    def changed(part: object) -> object:
        if type(part) is tuple:
            return tuple(map(changed, part))
        return next(replacements) if isinstance(part, Node) else part

    parts = {name: changed(getattr(node, name)) for name in part_names(node)}
    return replace(node, **parts)  # type: ignore[type-var]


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


def projection(item: Derived) -> Select | None:
    """Its query, if that gives one row for each that it reads, made from that row alone."""
    select = item.query
    if item.lateral or not isinstance(select, Select):
        return None
    is_plain = select == Select(select.rows, select.columns) and not any(
        isinstance(node, ExactAggregate) for node in nodes(select.columns)
    )
    return select if is_plain else None


def injected_in(item: Relation) -> Injected | None:
    """If the item has just those rows."""
    if isinstance(item, Derived) and (select := projection(item)):
        return injected_in(select.rows)
    return item if isinstance(item, Injected) else None
