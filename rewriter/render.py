"""Write expressions and relations as SQL for the source, whose search_path is pg_catalog alone."""

from dataclasses import dataclass
from typing import assert_never

from pgveil.model.errors import TooLarge
from pgveil.rewriter.guards import MAX_NUMERIC_DIGITS, MAX_STRING_BYTES, modest, when
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr, Filter, Join, Relation, Scan, Values
from pgveil.rewriter.precision import precision
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.types import STRINGS

# A guard repeats its arguments, so nested guards would grow exponentially. Longer ones are named once.
_LONGEST_REPEATED = 600

_ONLY_AGAINST_OVERFLOW = (modest("{0}"), f"{modest('{0}')} AND {modest('{1}')}")


def printed(sql: str) -> str:
    """A value's text as bytes. They are not converted, since that can fail on what is stored."""
    return when(f"num_nonnulls({sql}) = 1", f"convert_to(concat({sql}), getdatabaseencoding())")


@dataclass(frozen=True, slots=True)
class Renderer:
    values: Values
    guarded: bool  # On public rows an expression fails as it would in PostgreSQL.

    def expression(self, expr: Expr) -> str:
        """Ensures: the text can stand as any operand."""
        match expr:
            case ColumnValue(scan, name, kind):
                column = f"t{scan}.{identifier(name)}"
                # A domain over an enum has no operators of its own.
                return f"({column}::{kind.sql})" if kind.enum_schema else column
            case Constant(_, kind):
                if kind.kind in STRINGS and len(self.values[expr] or b"") > MAX_STRING_BYTES:
                    raise TooLarge(f"a string is longer than {MAX_STRING_BYTES:,} bytes", hint="Shorten it.")
                return f"({literal(self.values[expr])}::{kind.sql})"
            case Call():
                return self._call(expr)
            case _:
                assert_never(expr)

    def _call(self, call: Call) -> str:
        template = (
            call.function.total if self.guarded and not self._cannot_overflow(call) else call.function.sql
        )
        assert template is not None, "a function for constants only was given a column"
        arguments, named = [self.expression(argument) for argument in call.arguments], []
        for at, sql in enumerate(arguments):
            if len(sql) > _LONGEST_REPEATED and template.count(f"{{{at}}}") > 1:
                named.append(f"{sql} AS a{at}")
                arguments[at] = f"once.a{at}"
        body = template.format(*arguments)
        return f"(SELECT {body} FROM (SELECT {', '.join(named)} OFFSET 0) once)" if named else f"({body})"

    def _cannot_overflow(self, call: Call) -> bool:
        if not any(call.function.total == when(test, call.function.sql) for test in _ONLY_AGAINST_OVERFLOW):
            return False
        digits = (precision(argument, self.values).digits for argument in call.arguments)
        return all(count is not None and count <= MAX_NUMERIC_DIGITS for count in digits)

    def relation(self, relation: Relation) -> str:
        """FROM, and WHERE if there is one."""
        conditions = []
        while isinstance(relation, Filter):
            conditions.append(self.expression(relation.condition))
            relation = relation.input
        where = f" WHERE {' AND '.join(reversed(conditions))}" if conditions else ""
        return f"FROM {self._tables(relation)}{where}"

    def _tables(self, relation: Relation) -> str:
        match relation:
            case Scan(number, table, only):
                return f"{'ONLY ' * only}{identifier(*table)} t{number}"
            case Join(left, Scan() as right, condition):
                return f"{self._tables(left)} JOIN {self._tables(right)} ON {self.expression(condition)}"
        raise AssertionError("filters stand above joins, and joins lean left")
