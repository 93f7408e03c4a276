"""Write expressions and relations as SQL for the source, whose search_path is pg_catalog alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import assert_never

from pgveil.model.errors import TooLarge
from pgveil.model.policy import Name
from pgveil.model.release import Row
from pgveil.rewriter.function import Guard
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
    Over,
    Relation,
    Scan,
    Select,
    SetOperation,
    Subquery,
    Unnested,
    UpFront,
    Values,
)
from pgveil.rewriter.quoting import array_literal, identifier, literal
from pgveil.rewriter.scalar.formats import guarded_template
from pgveil.rewriter.scalar.guards import MAX_NUMERIC_DIGITS, MAX_STRING_BYTES, when
from pgveil.rewriter.scalar.money_functions import SESSION_DECIMALS
from pgveil.rewriter.scalar.precision import precision
from pgveil.rewriter.trees import nodes
from pgveil.rewriter.types import MOMENTS, STRINGS, TEXT, Type

# A guard repeats its arguments, so nested guards would grow exponentially. Longer ones are named once.
_LONGEST_REPEATED = 600
# These travel as text: arrays do not nest, and a session could misread money.
_READ_LATER = ("opaque", "array", "money")


def printed(sql: str) -> str:
    """A value's text as bytes. They are not converted, since that can fail on what is stored."""
    return when(f"num_nonnulls({sql}) = 1", f"convert_to(concat({sql}), getdatabaseencoding())")


def read_value(text: str, kind: Type) -> str:
    """An element of a `column_array`, as its type. Money comes as the C locale prints it."""
    if kind.kind == "money":
        return f"(pg_catalog.translate({text}, '$,.', '')::numeric * 0.1 ^ ({SESSION_DECIMALS.sql}))::money"
    return f"{text}::{kind.sql}"


def column_array(kind: Type, at: int, rows: Sequence[Row]) -> str:
    """A literal of the column's own type, so a bad value fails at parsing, and not once a row reaches it."""
    element = TEXT if kind.kind in _READ_LATER else kind
    return f"{array_literal(map(itemgetter(at), rows))}::{element.array.sql}"


def constant_rows(types: Sequence[Type], rows: Sequence[Row]) -> str:
    """A query that yields these rows, as c0, c1 and so on."""
    columns = [f"{read_value(f'c{at}', kind)}{kind.collate} AS c{at}" for at, kind in enumerate(types)]
    arrays = [f"pg_catalog.unnest({column_array(kind, at, rows)})" for at, kind in enumerate(types)]
    functions = ", ".join([f"pg_catalog.generate_series(1, {len(rows)})", *arrays])
    names = ", ".join(["n", *(f"c{at}" for at in range(len(types)))])
    return f"SELECT {', '.join(columns)} FROM ROWS FROM ({functions}) AS injected({names})"


def printing(query: str, columns: int, most_rows: int) -> str:
    """A query's rows, each value as `printed` gives it."""
    values = ", ".join(printed(f"c{at}") for at in range(columns))
    return f"SELECT {values}\nFROM ({query}) exact LIMIT {most_rows}"


@dataclass(frozen=True, slots=True)
class Renderer:
    values: Values
    guarded: bool  # On public rows an expression fails as it would in PostgreSQL.
    inputs: Mapping[int, Sequence[Row]] = field(default_factory=dict)  # The rows of those computed so far.
    up_front: dict[str, str] = field(default_factory=dict)  # The CTEs that it has referred to, by their SQL.
    stand_ins: Mapping[Name, str] = field(default_factory=dict)  # Subqueries to read in place of tables.

    def ctes(self) -> list[str]:
        """Their definitions, which must stand around all that has been written."""
        return [f"{name} AS MATERIALIZED ({sql})" for sql, name in self.up_front.items()]

    def statement(self, select: Select) -> str:
        sql = self.query(select)
        return f"WITH {', '.join(self.ctes())} {sql}" if self.up_front else sql

    def expression(self, expr: Expr) -> str:
        """Ensures: the text can stand as any operand."""
        match expr:
            case ColumnValue(scan, name, kind):
                column = f"t{scan}.{identifier(name)}"
                # A domain over an enum has no operators of its own.
                return f"({column}::{kind.sql})" if kind.enum_schema else column
            case Constant(_, kind):
                if kind.kind in (*STRINGS, "citext") and len(self.values[expr] or b"") > MAX_STRING_BYTES:
                    raise TooLarge(f"a string is longer than {MAX_STRING_BYTES:,} bytes", hint="Shorten it.")
                return f"({literal(self.values[expr])}::{kind.sql})"
            case Call():
                return self._call(expr)
            case ExactAggregate():
                return f"({expr.sql.format(*map(self.expression, expr.arguments))}{self._over(expr.over)})"
            case Subquery(select):
                return f"({self.query(select)})"
            case _:
                assert_never(expr)

    def _call(self, call: Call) -> str:
        needs_guard = self.guarded and not (self._cannot_overflow(call) or _stays_in_calendar(call))
        template = guarded_template(call, self.values) if needs_guard else call.function.sql
        assert template is not None, "a function for constants only was given a column"
        arguments, named = [self.expression(argument) for argument in call.arguments], []
        for at, sql in enumerate(arguments):
            if len(sql) > _LONGEST_REPEATED and template.count(f"{{{at}}}") > 1:
                named.append(f"{sql} AS a{at}")
                arguments[at] = f"once.a{at}"
        body = template.format(*arguments)
        return f"(SELECT {body} FROM (SELECT {', '.join(named)} OFFSET 0) once)" if named else f"({body})"

    def _cannot_overflow(self, call: Call) -> bool:
        if call.function.guard is not Guard.OVERFLOW:
            return False
        digits = (precision(argument, self.values).digits for argument in call.arguments)
        return all(count is not None and count <= MAX_NUMERIC_DIGITS for count in digits)

    def _over(self, over: Over | None) -> str:
        if over is None:
            return ""
        partition = ", ".join(map(self.expression, over.partition))
        order = ", ".join(f"{self.expression(sort.value)} {sort.direction}" for sort in over.order)
        frame = over.frame.format(*map(self.expression, over.offsets))
        return f" OVER ({partition and 'PARTITION BY '}{partition}{order and ' ORDER BY '}{order} {frame})"

    def query(self, query: Select | SetOperation) -> str:
        if isinstance(query, SetOperation):
            return f"({self.query(query.left)}) {query.operator} ({self.query(query.right)})"
        distinct = f"DISTINCT ON ({_positions(query.distinct_on)}) " if query.distinct_on else ""
        columns = ", ".join(f"{self.expression(column)} AS c{at}" for at, column in enumerate(query.columns))
        clauses = [f"SELECT {distinct}{columns}", self.relation(query.rows)]
        if query.keys is not None:
            clauses.append(f"GROUP BY {_positions(query.keys) or '()'}")
        if query.order:
            clauses.append("ORDER BY " + ", ".join(f"{at + 1} {direction}" for at, direction in query.order))
        for word, count in (("LIMIT", query.limit), ("OFFSET", query.offset)):
            if count:
                clauses.append(f"{word} {self.expression(count)}")
        return " ".join(clauses)

    def relation(self, relation: Relation) -> str:
        """FROM, and WHERE if there is one."""
        relation, condition = self._unfiltered(relation)
        return f"FROM {self._tables(relation)}{condition and ' WHERE '}{condition}"

    def _unfiltered(self, relation: Relation) -> tuple[Relation, str]:
        conditions = []
        while isinstance(relation, Filter):
            conditions.append(self.expression(relation.condition))
            relation = relation.input
        return relation, " AND ".join(reversed(conditions))

    def _tables(self, relation: Relation) -> str:
        match relation:
            case Scan(number, table, _, None) if table in self.stand_ins:
                return f"{self.stand_ins[table]} t{number}"
            case Scan(number, table, only, None):
                return f"{'ONLY ' if only else ''}{identifier(*table)} t{number}"
            case Scan(number, barrier=barrier):
                # The planner moves no condition past an OFFSET. An error in here would quote a removed row.
                assert barrier is not None
                rows = replace(self, guarded=True).relation(Filter(replace(relation, barrier=None), barrier))
                return f"(SELECT * {rows} OFFSET 0) t{number}"
            case UpFront(number, query):
                sql = self.query(query)
                return f"{self.up_front.setdefault(sql, f'public{len(self.up_front)}')} t{number}"
            case Derived(number, query, lateral):
                return (
                    f"{'LATERAL ' if lateral else ''}({self.query(query) if query else 'SELECT'}) t{number}"
                )
            case Injected(number, at, types):
                return f"({constant_rows(types, self.inputs.get(at, ()))}) t{number}"
            case Unnested(number, array):
                return f"unnest({self.expression(array)}) WITH ORDINALITY t{number}(c0, c1)"
            case Join(left, right, condition, kind):
                on = self.expression(condition) if condition else "true"
                return f"({self._tables(left)} {kind} JOIN {self._tables(right)} ON {on})"
            case Filter():
                # A join to one empty row, which the planner removes. The tables' names stay in scope.
                inner, on = self._unfiltered(relation)
                return f"({self._tables(inner)} JOIN (SELECT) only_{_name(inner)} ON {on})"
            case _:
                assert_never(relation)


def _stays_in_calendar(call: Call) -> bool:
    """Whether an inner guard serves for this call too. The calendar has room for casts and one truncation."""
    inner = _guarded_moment(call)
    return (
        isinstance(inner, Call)
        and _guarded_moment(inner) is not None
        and sum(node.function.name == "date_trunc" for node in nodes(call) if isinstance(node, Call)) <= 1
    )


def _guarded_moment(call: Call) -> Expr | None:
    if call.function.guard is not Guard.CALENDAR:
        return None
    return next(argument for argument in call.arguments if argument.type.kind in MOMENTS)


def _positions(count: int) -> str:
    return ", ".join(str(at + 1) for at in range(count))


def _name(relation: Relation) -> str:
    """No two parts of one FROM have the same."""
    match relation:
        case Join(left, right):
            return f"{_name(left).partition('_')[0]}_{_name(right).rpartition('_')[2]}"
        case Filter(inner):
            return _name(inner)
    return str(relation.number)
