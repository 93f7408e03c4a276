"""The typed plan. SQL for the source is generated from these nodes and from nothing else."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import assert_never

from pgveil.model.policy import Name
from pgveil.model.release import Value
from pgveil.rewriter.types import Type


@dataclass(frozen=True, slots=True)
class Function:
    """A function, operator, cast or construct. In its templates, {0} is the first argument."""

    name: str
    parameters: tuple[str, ...]
    result: str
    sql: str  # What PostgreSQL would run.
    total: str | None  # The same, but NULL where that would fail. None: allowed on constants only.
    fixed: tuple[int, ...] = ()  # Arguments that must be constants. They are tried out before the charge.


@dataclass(frozen=True, slots=True)
class ColumnValue:
    scan: int
    name: str
    type: Type
    nullable: bool = field(default=True, compare=False)


@dataclass(frozen=True, slots=True)
class Constant:
    """Evaluated by the stage, in the analyst's session. The source sees only the value."""

    sql: str
    type: Type


@dataclass(frozen=True, slots=True)
class Call:
    function: Function
    arguments: tuple["Expr", ...]
    type: Type
    size: int = field(compare=False)  # Nodes, with shared ones counted each time.


Expr = ColumnValue | Constant | Call
Values = Mapping[Constant, Value]


@dataclass(frozen=True, slots=True)
class Scan:
    number: int
    table: Name
    only: bool = False


@dataclass(frozen=True, slots=True)
class Filter:
    input: "Relation"
    condition: Expr


@dataclass(frozen=True, slots=True)
class Join:
    left: "Relation"
    right: "Relation"
    condition: Expr


Relation = Scan | Filter | Join


@dataclass(frozen=True, slots=True)
class Owner:
    """Whose each row of a relation is."""

    person: Expr | None  # None: each row is a different person.
    one_row_each: bool


@dataclass(frozen=True, slots=True)
class Aggregate:
    function: str  # count, people, sum or avg; on public rows also min and max.
    argument: Expr | None
    type: Type
    distinct: bool = False
    label: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Aggregation:
    """Its columns are the keys, then the aggregates."""

    rows: Relation
    keys: tuple[Expr, ...] | None  # None: no GROUP BY.
    aggregates: tuple[Aggregate, ...]


@dataclass(frozen=True, slots=True)
class Release:
    """An aggregation across people: the only way out for private rows."""

    aggregation: Aggregation
    owner: Owner


@dataclass(frozen=True, slots=True)
class PublicAggregation:
    aggregation: Aggregation


@dataclass(frozen=True, slots=True)
class PublicRows:
    rows: Relation
    columns: tuple[ColumnValue, ...]
    limit: int | None = None


@dataclass(frozen=True, slots=True)
class OwnBudget:
    pass


@dataclass(frozen=True, slots=True)
class NoRows:
    pass


# Where the rows of one input of the outer query come from.
Origin = Release | PublicAggregation | PublicRows | OwnBudget | NoRows


def subexpressions(expr: Expr) -> Iterator[Expr]:
    yield expr
    if isinstance(expr, Call):
        for argument in expr.arguments:
            yield from subexpressions(argument)


def expressions(node: Origin | Aggregation | Relation) -> Iterator[Expr]:
    match node:
        case Release(inner) | PublicAggregation(inner):
            yield from expressions(inner)
        case Aggregation(rows, keys, aggregates):
            yield from expressions(rows)
            yield from keys or ()
            yield from (aggregate.argument for aggregate in aggregates if aggregate.argument)
        case PublicRows(rows):
            yield from expressions(rows)
        case Filter(rows, condition):
            yield from expressions(rows)
            yield condition
        case Join(left, right, condition):
            yield from expressions(left)
            yield from expressions(right)
            yield condition
        case Scan() | OwnBudget() | NoRows():
            pass
        case _:
            assert_never(node)
