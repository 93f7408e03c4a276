"""What holds for every row of a relation, once its subqueries and inner joins are written out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from pgveil.rewriter.function import Form
from pgveil.rewriter.ownership import equalities, uncast
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    Filter,
    Injected,
    Join,
    JoinKind,
    Relation,
    Scan,
    Select,
    SetOperation,
    SetOperator,
    Subquery,
    Unnested,
    UpFront,
    Values,
    written,
)
from pgveil.rewriter.scalar.spellings import has_one_spelling
from pgveil.rewriter.trees import from_items, is_call, nodes, operands, output_column, substitute
from pgveil.rewriter.types import BOOL

RESPELT = "respelt"  # An equal value, which may be written otherwise: 1.5 for 1.50.
LARGEST_EXPRESSION = 1000  # In nodes. A larger one is not looked into.

_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class TooIntricate(Exception):
    """Nothing is claimed about this plan."""


class Limit(NamedTuple):
    """A comparison with a constant."""

    value: Expr
    operator: str
    constant: Constant
    condition: Expr


@dataclass(frozen=True, slots=True)
class Alternatives:
    """Each row comes from one of these: the sides of a union, or an outer join's match."""

    number: int
    sides: tuple[Relation, ...] | tuple[Select, ...]
    may_be_missing: bool  # Or all of its columns are NULL.


class Facts:
    """Ensures: each row is made of one row of each of `tables`, and they pass all `conditions`.

    A grouped subquery's row counts as any one of its group's rows, and that of an EXISTS as the row it found.
    """

    def __init__(self, values: Values, rows: Relation | None = None) -> None:
        self._values = values
        self.tables: dict[int, Scan | Injected] = {}
        self.alternatives: dict[int, Alternatives] = {}  # By the numbers that their columns have.
        self.aggregated: dict[ExactAggregate, Relation] = {}  # What each reads.
        self.conditions: list[Expr] = []
        self._definitions: dict[ColumnValue, Expr] = {}
        self._numbers: set[int] = set()
        if rows:
            self._add(rows)

    def given(self, condition: Expr) -> "Facts":
        """Of the rows that also pass this."""
        facts = Facts(self._values)
        facts.tables, facts.alternatives = self.tables, self.alternatives
        facts.aggregated, facts._definitions = self.aggregated, self._definitions
        facts.conditions = [*self.conditions, *operands(Form.AND, condition)]
        return facts

    def written_out(self, expr: Expr) -> Expr:
        if expr.size > LARGEST_EXPRESSION:
            raise TooIntricate
        return substitute(expr, self._definitions)

    def equal_to(self, expr: Expr) -> list[Expr]:
        """The expression, and then all that the conditions equate with it."""
        pairs = [pair for condition in self.conditions for pair in equalities(condition)]
        found = [expr]
        for member in found:
            for pair in pairs:
                if member in pair and not isinstance(member, Constant):
                    found += [each for each in dict.fromkeys(pair) if each not in found]
        return found

    def limits(self) -> Iterator[Limit]:
        for condition in self.conditions:
            if isinstance(condition, Call) and (operator := condition.function.name) in _MIRRORED:
                left, right = condition.arguments
                if isinstance(right, Constant):
                    yield Limit(uncast(left), operator, right, condition)
                elif isinstance(left, Constant):
                    yield Limit(uncast(right), _MIRRORED[operator], left, condition)

    def _add(self, rows: Relation) -> None:
        match rows:
            case Filter(inner, condition):
                self._add(inner)
                self._assume(condition)
            case Join(left, right, on, JoinKind.INNER):
                self._add(left)
                self._add(right)
                if on:
                    self._assume(on)
            case Join(left, right, on, JoinKind.LEFT):
                self._add(left)
                self._add_optional(Filter(right, on) if on else right)
            case Join(left, right):
                self._add_optional(left)
                self._add_optional(right)
            case Scan(number) | Injected(number):
                self.tables[self._claim(number)] = rows
            case Derived(number, query) | UpFront(number, query):
                self._add_query(self._claim(number), query)
            case Unnested(number):
                self._claim(number)
            case _:
                assert_never(rows)

    def _claim(self, number: int) -> int:
        if number in self._numbers:  # Its columns could then mean either of two rows.
            raise TooIntricate
        self._numbers.add(number)
        return number

    def _add_optional(self, rows: Relation) -> None:
        numbers = [self._claim(item.number) for item in from_items(rows)]
        self.alternatives |= dict.fromkeys(numbers, Alternatives(numbers[0], (rows,), may_be_missing=True))

    def _add_query(self, number: int, query: Select | SetOperation | None) -> None:
        if isinstance(query, SetOperation):
            is_union = query.operator in (SetOperator.UNION, SetOperator.UNION_ALL)
            sides = (query.left, query.right) if is_union else (query.left,)
            self.alternatives[number] = Alternatives(number, sides, may_be_missing=False)
        elif query:
            for at, value in enumerate(self.add_select(query)):
                self._definitions[output_column(number, at, value)] = value

    def add_select(self, select: Select) -> list[Expr]:
        """Gives its columns, written out."""
        if select.keys != 0:  # Without GROUP BY, an aggregate has a row even if it read none.
            self._add(select.rows)
        columns = [self.written_out(column) for column in select.columns]
        for node in nodes(tuple(columns), stop_at=(ExactAggregate, Subquery)):
            if isinstance(node, ExactAggregate):
                self.aggregated.setdefault(node, select.rows)
        if select.keys is None and not select.distinct_on:
            return columns
        return [each if has_one_spelling(each, self._values) else _respelt(each) for each in columns]

    def _assume(self, condition: Expr) -> None:
        for test in operands(Form.AND, condition):
            if is_call(test, Form.ROW_FILTER):
                self._assume(test.arguments[0])
            elif is_call(test, Form.EXISTS, Form.IN) and isinstance(test.arguments[-1], Subquery):
                columns = self.add_select(test.arguments[-1].select)
                for pair in zip(test.arguments[:-1], columns, strict=False):
                    self._assume(written(Form.EQUALS, "{0} = {1}", tuple(map(_unwrapped, pair)), BOOL))
            elif test.size <= LARGEST_EXPRESSION:
                self.conditions += operands(Form.AND, self.written_out(test))


def _respelt(value: Expr) -> Expr:
    return written(RESPELT, "{0}", (value,), value.type)


def _unwrapped(value: Expr) -> Expr:
    return value.arguments[0] if is_call(value, Form.SAME) else value
