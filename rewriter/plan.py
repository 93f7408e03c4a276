"""The typed plan. SQL for the source is generated from these nodes and from nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum, StrEnum, auto
from fractions import Fraction
from typing import ClassVar

from pgveil.model.policy import Name, Table
from pgveil.model.release import Statistic, Value
from pgveil.rewriter.function import Form, Function, guard_of
from pgveil.rewriter.syntax.template import Template
from pgveil.rewriter.types import INT8, Type, collated


class Node:
    """Anything that `nodes` and `substitute` look inside. Each kind is a frozen dataclass."""

    __slots__ = ("_children",)  # Where `children` keeps its result.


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
    # The stored columns that it comes from, if the steward could say that their values are one person's.
    unclaimed: tuple[tuple[Name, str], ...] = field(default=(), compare=False)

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
    rows_reread: int | None = 0  # For each row, because the frame's start moves. None: the whole partition.
    offsets: tuple["Expr", ...] = ()  # Of a RANGE frame, which has them as {0} and {1}.


class Ties(Enum):
    """What the order of rows with equal values can do to an aggregate or a window function."""

    IGNORED = auto()
    PICKS = auto()  # It gives one of several equal values of its last argument, such as 1.0 or 1.00.
    COMPUTES = auto()  # It computes with one of them.
    POSITIONAL = auto()  # It depends on the order of rows that sort alike.


@dataclass(frozen=True, slots=True)
class ExactAggregate(Node):
    """An exact aggregate or window function. On private rows it never reaches across people."""

    sql: str
    arguments: tuple["Expr", ...]
    type: Type
    ties: Ties
    block: int = 0  # The query block whose rows it reads.
    over: Over | None = None
    gathers: bool = False  # It keeps all of its values. Its first argument says which rows to take.
    size: ClassVar[int] = 1


@dataclass(frozen=True, slots=True)
class Subquery(Node):
    select: "Select"
    type: Type
    size: ClassVar[int] = 200  # Dear, so that few copies are allowed.


Expr = ColumnValue | Constant | Call | ExactAggregate | Subquery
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
    owner_facts: "OwnerFacts | None" = field(default=None, compare=False)  # Of the rows that it reads.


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
class Unnested(Node):
    """An array's elements as c0, and their places as c1. It is alone in the FROM of a LATERAL subquery."""

    number: int
    array: Expr


@dataclass(frozen=True, slots=True)
class Filter(Node):
    input: "Relation"
    condition: Expr


class JoinKind(StrEnum):
    INNER = "INNER"
    LEFT = "LEFT"
    FULL = "FULL"


@dataclass(frozen=True, slots=True)
class Join(Node):
    left: "Relation"
    right: "Relation"
    condition: Expr | None
    kind: JoinKind = JoinKind.INNER


FromItem = Scan | Derived | Injected | UpFront | Unnested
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


class SetOperator(StrEnum):
    UNION = "UNION"
    UNION_ALL = "UNION ALL"
    INTERSECT = "INTERSECT"
    INTERSECT_ALL = "INTERSECT ALL"
    EXCEPT = "EXCEPT"
    EXCEPT_ALL = "EXCEPT ALL"


@dataclass(frozen=True, slots=True)
class SetOperation(Node):
    operator: SetOperator
    left: Select
    right: Select


class AggregateKind(Enum):
    COUNT = auto()
    COUNT_PEOPLE = auto()  # count(DISTINCT person).
    COUNT_DISTINCT = auto()
    SUM = auto()
    AVG = auto()
    FIRST_PRESENT = auto()  # The first of some constants that people have, as in bool_or.
    LEAST_PRESENT = auto()  # The min of a few constants.
    GREATEST_PRESENT = auto()
    PERCENTILE_CONT = auto()
    PERCENTILE_DISC = auto()
    MOMENT = auto()  # A variance, a correlation or the like.
    VECTOR_SUM = auto()


@dataclass(frozen=True, slots=True)
class OutputAggregate(Node):
    """One aggregate across people, which a release gives."""

    kind: AggregateKind
    arguments: tuple[Expr, ...]
    type: Type
    parameters: tuple[Expr, ...] = ()  # A quantile's fraction, the candidates of a MAX, or centres.
    bounds: tuple[Constant, ...] = ()  # As the analyst stated: on one person's total, and on their rows.
    position: int = 0  # In a vector.
    descending: bool = False  # Of a percentile.
    statistic: Statistic | None = None  # Of a moment.
    label: str = field(default="", compare=False)
    name: str = field(default="", compare=False)  # The analyst's alias for it, or else their spelling.


@dataclass(frozen=True, slots=True)
class SensitiveColumn(Node):
    """A sensitive column, of which a group needs `diversity` different values."""

    name: str
    column: Expr
    diversity: int


@dataclass(frozen=True, slots=True)
class OwnerFacts:
    """What holds of a release's rows even without the conditions that test a single column."""

    scans: frozenset[int]  # The tables of which each person has one row.
    values: frozenset[Expr]  # Those that name the owner, or a row of theirs.


@dataclass(frozen=True, slots=True)
class Release(Node):
    """An aggregation across people, the only way out for private rows.

    It yields keys, then aggregates, then margins.
    """

    rows: Relation
    person: Expr
    keys: tuple[Expr, ...] | None  # None: no GROUP BY.
    aggregates: tuple[OutputAggregate, ...]
    one_row_each: bool  # Both are proven by keys.
    one_group_each: bool
    row_limit: int | None = None  # As the steward declared.
    sensitive_columns: tuple[SensitiveColumn, ...] = ()
    remarks: tuple[str, ...] = ()
    mode: bool = False  # Keep only the commonest value of the last key, for each value of the others.
    share: Fraction = Fraction(1)  # Of the statement's cost, beside its other releases.
    margins: tuple[int, ...] = ()  # The aggregates whose margins it yields. They cost nothing.
    owner_facts: OwnerFacts | None = field(default=None, compare=False)  # None: it needs all its conditions.


# All that a release's plan is made of.
PlanNode = Expr | Relation | Sort | Over | Select | SetOperation | OutputAggregate | SensitiveColumn | Release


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


def written(
    name: str | Form, sql: str, arguments: tuple[Expr, ...], result: Type, *, longest: int | None = None
) -> Call:
    """SQL of our own that cannot fail. It is left for the source to evaluate, even on constants."""
    kinds = tuple(each.type.kind for each in arguments)
    function = Function(name, kinds, result.kind, sql, sql, longest=longest, guard=guard_of(name))
    return Call(
        function,
        arguments,
        collated(result, (each.type for each in arguments)),
        1 + sum(each.size for each in arguments),
    )


FENCE = written("zero", "'0'::int8", (), INT8)  # As an OFFSET, which the planner moves nothing past.
