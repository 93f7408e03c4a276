"""The typed plan. SQL for the source is generated from these nodes and from nothing else."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from functools import cache
from itertools import count
from operator import is_
from typing import Any, ClassVar, TypeVar

from pgveil.model.policy import Name, Table
from pgveil.model.release import Value
from pgveil.rewriter.template import Template
from pgveil.rewriter.types import Type, collated

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Function:
    """A function, operator, cast or construct. In its templates, {0} is the first argument."""

    name: str
    parameters: tuple[str, ...]
    result: str
    sql: str  # What PostgreSQL would run.
    total: str | None  # The same, but NULL where that would fail. None: allowed on constants only.
    fixed: tuple[int, ...] = ()  # Arguments that must be constants. They are tried out before the charge.
    longest: int | None = None  # The most bytes that `total` gives, whatever its arguments.


@dataclass(frozen=True, slots=True)
class Node:
    """Anything that `nodes` and `substitute` look inside."""


@dataclass(frozen=True, slots=True)
class ColumnValue(Node):
    scan: int
    name: str
    type: Type
    nullable: bool = field(default=True, compare=False)
    definition: "Expr | None" = field(default=None, compare=False)  # Of a subquery's column.
    range: tuple[Decimal, Decimal] | None = field(default=None, compare=False)  # As the steward declared.

    label: str = field(default="", compare=False)  # What the analyst knows it as.
    sensitive: bool = field(default=False, compare=False)  # Or made from a column that is.

    @property
    def size(self) -> int:
        """PostgreSQL writes a definition out again wherever the column is used."""
        return self.definition.size if self.definition else 1


@dataclass(frozen=True, slots=True)
class Constant(Node):
    """Evaluated by the stage, in the analyst's session. The source sees only the value."""

    sql: str
    type: Type
    size: ClassVar[int] = 1


@dataclass(frozen=True, slots=True)
class Call(Node):
    function: Function
    arguments: tuple["Expr", ...]
    type: Type
    size: int = field(compare=False)  # Nodes, with shared ones counted each time.


@dataclass(frozen=True, slots=True)
class Sort(Node):
    value: "Expr"
    direction: str = ""


@dataclass(frozen=True, slots=True)
class Over(Node):
    partition: tuple["Expr", ...]
    order: tuple[Sort, ...]
    frame: str


class Ties(Enum):
    """What the order of rows with equal values can do to an aggregate or a window function."""

    IGNORED = auto()
    PICKS = auto()  # It gives one of several equal values of its last argument, such as 1.0 or 1.00.
    COMPUTES = auto()  # It computes with one of them.
    POSITIONAL = auto()  # It depends on the order of rows that sort alike.


@dataclass(frozen=True, slots=True)
class Fold(Node):
    """An exact aggregate or window function. On private rows it never reaches across people."""

    sql: str
    arguments: tuple["Expr", ...]
    type: Type
    ties: Ties
    block: int = 0  # The query block whose rows it reads.
    over: Over | None = None
    size: ClassVar[int] = 1


@dataclass(frozen=True, slots=True)
class Subquery(Node):
    select: "Select"
    type: Type
    size: ClassVar[int] = 200  # Dear, so that few copies are allowed.


Expr = ColumnValue | Constant | Call | Fold | Subquery
Values = Mapping[Constant, Value]


@dataclass(frozen=True, slots=True)
class Scan(Node):
    number: int
    table: Name
    only: bool = False
    barrier: Expr | None = None  # No other expression sees a row that fails it.


@dataclass(frozen=True, slots=True)
class Derived(Node):
    """A subquery in FROM. Its columns are c0, c1 and so on."""

    number: int
    query: "Select | SetOperation | None"  # None: one row without columns.
    lateral: bool = False


@dataclass(frozen=True, slots=True)
class Injected(Node):
    """The rows of an earlier input, as constants. They are public or noisy."""

    number: int
    input: int
    types: tuple[Type, ...]


@dataclass(frozen=True, slots=True)
class UpFront(Node):
    """A subquery of public rows that the source computes once, whether or not a private row needs it."""

    number: int
    query: "Select | SetOperation"


@dataclass(frozen=True, slots=True)
class Filter(Node):
    input: "Relation"
    condition: Expr


@dataclass(frozen=True, slots=True)
class Join(Node):
    left: "Relation"
    right: "Relation"
    condition: Expr | None
    kind: str = "INNER"


FromItem = Scan | Derived | Injected | UpFront
Relation = FromItem | Filter | Join


@dataclass(frozen=True, slots=True)
class Select(Node):
    rows: Relation
    columns: tuple[Expr, ...]
    keys: int | None = None  # GROUP BY this many of the first columns.
    distinct_on: int = 0  # Likewise.
    order: tuple[tuple[int, str], ...] = ()  # Columns by position, each with its direction.
    limit: Expr | None = None
    offset: Expr | None = None
    row_key: tuple[Expr, ...] | None = None  # No two of `rows` agree on it, so it can break their ties.


@dataclass(frozen=True, slots=True)
class SetOperation(Node):
    operator: str
    left: Select
    right: Select


@dataclass(frozen=True, slots=True)
class Aggregate(Node):
    """One figure of a release."""

    function: str
    arguments: tuple[Expr, ...]
    type: Type
    parameters: tuple[Expr, ...] = ()  # A quantile's fraction, the candidates of a MAX, or centres.
    bounds: tuple[Constant, ...] = ()  # As the analyst stated: on one person's total, and on their rows.
    position: int = 0  # In a vector.
    label: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Secret(Node):
    """A sensitive column, of which a group needs `diversity` different values."""

    name: str
    column: Expr
    diversity: int


@dataclass(frozen=True, slots=True)
class Release(Node):
    """An aggregation across people, the only way out for private rows.

    It yields keys, then aggregates, then margins.
    """

    rows: Relation
    person: Expr
    keys: tuple[Expr, ...] | None  # None: no GROUP BY.
    aggregates: tuple[Aggregate, ...]
    one_row_each: bool  # Both are proven by keys.
    one_group_each: bool
    row_limit: int | None = None  # As the steward declared.
    secrets: tuple[Secret, ...] = ()
    remarks: tuple[str, ...] = ()
    mode: bool = False  # Keep only the commonest value of the last key, for each value of the others.
    share: Fraction = Fraction(1)  # Of the statement's cost, beside its other releases.
    margins: tuple[int, ...] = ()  # The aggregates whose margins it yields. They cost nothing.


# All that a release's plan is made of.
PlanNode = Expr | Relation | Sort | Over | Select | SetOperation | Aggregate | Secret | Release


@dataclass(frozen=True, slots=True)
class Public(Node):
    select: Select


@dataclass(frozen=True, slots=True)
class Staged:
    """A query that the stage runs over earlier inputs, for a later release to use."""

    query: Template


@dataclass(frozen=True, slots=True)
class OwnView:
    """The analyst's own budget or history."""

    table: Table


@dataclass(frozen=True, slots=True)
class NoRows:
    pass


# Where the rows of one input come from.
Origin = Release | Public | Staged | OwnView | NoRows


@dataclass(frozen=True, slots=True)
class Input:
    origin: Origin
    types: tuple[Type, ...]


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


def is_call(node: object, name: str) -> bool:
    return isinstance(node, Call) and node.function.name == name


def operands(connective: str, condition: Expr) -> list[Expr]:
    """Of an AND or an OR, however it is nested."""
    if isinstance(condition, Call) and condition.function.name == connective:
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


def written(
    name: str, sql: str, arguments: tuple[Expr, ...], result: Type, *, longest: int | None = None
) -> Call:
    """SQL of our own that cannot fail. It is left for the source to evaluate, even on constants."""
    kinds = tuple(each.type.kind for each in arguments)
    function = Function(name, kinds, result.kind, sql, sql, longest=longest)
    return Call(
        function,
        arguments,
        collated(result, (each.type for each in arguments)),
        1 + sum(each.size for each in arguments),
    )
