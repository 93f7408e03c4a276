"""Keep every row below PostgreSQL's limit of 1 GB, whatever is stored.

The planner decides which values share a row. So the worst cases of all that could go into one, anywhere in
the plan, must fit together.
"""

from dataclasses import replace

from pgveil.model.errors import TooLarge
from pgveil.rewriter.function import Form
from pgveil.rewriter.lineage import Lineage
from pgveil.rewriter.plan import (
    Call,
    ColumnValue,
    Constant,
    ExactAggregate,
    Expr,
    Injected,
    Node,
    Over,
    Release,
    Select,
    Sort,
    Subquery,
    Unnested,
    Values,
    written,
)
from pgveil.rewriter.scalar.guards import CHARACTER_BYTES, MAX_TEXT_BYTES, MAX_VALUE_BYTES, array_bytes, when
from pgveil.rewriter.trees import rewrite
from pgveil.rewriter.types import BOOL, STRINGS, UNBOUNDED, Type

# The rest of the gigabyte is for what the bounded SQL adds, and for stored values in joins.
MAX_ROW_BYTES = 900 * 2**20

_ANY_LENGTH = 2**30
_PAGE = 8192  # A longer stored value goes from row to row as a pointer, until a function copies it.
_NUMERIC_BYTES = 131_072 + 16_383 + 2  # Printed.
_SWELL = 8  # A jsonb or an array can be so many times as large as its text.
_FIXED_BYTES = 100  # Any other built-in scalar, stored or printed.

_SIZES = {
    "jsonb": "pg_column_size({0} #> ARRAY[]::text[])",  # The empty path undoes compression.
    "json": "octet_length({0}::text)",
    "array": array_bytes("{0}"),
}

# These give one of their arguments as it is.
_CHOICES = (Form.CASE, Form.COALESCE, Form.NULLIF, Form.GREATEST, Form.LEAST, Form.FILTER, Form.SAME)


def limit_widths(release: Release, values: Values) -> Release:
    """Ensures: a computed value that a row may hold is NULL if it is over MAX_VALUE_BYTES."""
    limiter = _Limiter(WorstWidths(release, values))
    release = rewrite(release, limiter.limit)
    if limiter.total > MAX_ROW_BYTES:
        raise TooLarge(
            "the query computes so many long values that one row could be too wide for PostgreSQL",
            hint="Select fewer of them in its subqueries, or split it up.",
        )
    return release


def size_in_bytes(value: Expr) -> str:
    """A template for the size of a value whose type does not bound it."""
    return _SIZES.get(value.type.kind, "octet_length({0})")


def chosen_from(call: Call) -> list[Expr]:
    """The arguments among which a call only chooses, if that is all that it does."""
    is_relabelled = call.function.name is Form.CAST and {call.type.kind, *call.function.parameters} <= {
        "text",
        "varchar",
        "citext",
    }
    return list(call.arguments) if is_relabelled or call.function.name in _CHOICES else []


class WorstWidths:
    """Upper bounds in bytes, from the plan alone."""

    def __init__(self, release: Release, values: Values) -> None:
        self._lineage, self._values = Lineage(release), values
        self._known: dict[tuple[int, int], tuple[Expr, int]] = {}  # It holds each value, so no id is reused.

    def copied(self, value: Expr) -> int:
        return self._width(value, stored=_ANY_LENGTH)

    def carried(self, value: Expr) -> int:
        """What it takes up in a row."""
        return self._width(value, stored=_PAGE)

    def limited(self, value: Expr) -> Expr:
        """The value, or NULL if it is longer than MAX_VALUE_BYTES."""
        if value.type.kind not in UNBOUNDED or self.copied(value) <= MAX_VALUE_BYTES:
            return value
        sql = when(f"{size_in_bytes(value)} <= {MAX_VALUE_BYTES}", "{0}")
        return written("limited", sql, (value,), value.type, longest=MAX_VALUE_BYTES)

    def _width(self, value: Expr, stored: int) -> int:
        if (most := _type_width(value.type)) <= _NUMERIC_BYTES:
            return most
        if (key := (id(value), stored)) not in self._known:
            self._known[key] = value, min(most, self._by_origin(value, stored))
        return self._known[key][1]

    def _by_origin(self, value: Expr, stored: int) -> int:
        match value:
            case Constant():
                return _SWELL * len(self._values[value] or b"")
            case ColumnValue() if isinstance(self._lineage.item(value), Injected):
                return MAX_VALUE_BYTES * (_SWELL if value.type.kind in ("jsonb", "array") else 1)
            case ColumnValue() if isinstance(self._lineage.item(value), Unnested):
                return MAX_TEXT_BYTES
            case ColumnValue():
                widths = [self._width(each, stored) for each in self._lineage.definitions(value)]
                # `limit_widths` has been, or will be, at a subquery's columns.
                return (
                    min(max(widths), MAX_VALUE_BYTES)
                    if widths and stored == _PAGE
                    else max(widths or [stored])
                )
            case Subquery(select):
                return max((self._width(column, stored) for column in select.columns), default=0)
            case ExactAggregate(gathers=True):
                return MAX_VALUE_BYTES
            case ExactAggregate(_, arguments):
                return max((self.copied(self.limited(each)) for each in arguments), default=0)
        if value.function.longest is not None:
            return value.function.longest
        if choices := chosen_from(value):
            return max(self._width(each, stored) for each in choices)
        if value.type.kind in STRINGS and "jsonb" in value.function.parameters:
            return _ANY_LENGTH  # A short number can print at any length.
        return sum(map(self.copied, value.arguments))


def _type_width(kind: Type) -> int:
    if kind.is_array:
        return _ANY_LENGTH
    if kind.opaque:  # No function copies one.
        return _PAGE
    if kind.kind in (*UNBOUNDED, "record"):
        return CHARACTER_BYTES * kind.modifiers[0] if kind.modifiers else _ANY_LENGTH
    return _NUMERIC_BYTES if kind.kind == "numeric" else _FIXED_BYTES


class _Limiter:
    def __init__(self, widths: WorstWidths) -> None:
        self._widths, self.total = widths, 0

    def limit(self, node: Node) -> Node:
        """Each case is a place where PostgreSQL may put values into a row."""
        match node:
            case Select(_, columns):
                return replace(node, columns=tuple(map(self._held, columns)))
            case Over(partition):
                return replace(node, partition=tuple(map(self._held, partition)))
            case Sort(value):
                return replace(node, value=self._held(value))
            case ExactAggregate(_, arguments, gathers=False) if _type_width(node.type) > MAX_VALUE_BYTES:
                # It keeps a copy.
                return replace(node, arguments=tuple(map(self._widths.limited, arguments)))
            case ExactAggregate(_, arguments):
                return replace(node, arguments=tuple(map(self._held, arguments)))
            case Call(_, fields) if node.type.kind == "record":  # It holds a copy of each.
                return replace(node, arguments=tuple(map(self._widths.limited, fields)))
            case Call(_, (left, right)) if node.type == BOOL and Constant not in (type(left), type(right)):
                # The sides of a join's condition can be hashed or cached.
                return replace(node, arguments=(self._held(left), self._held(right)))
        return node

    def _held(self, value: Expr) -> Expr:
        if self._widths.carried(value) > MAX_VALUE_BYTES:
            value = self._widths.limited(value)
        self.total += self._widths.carried(value)
        return value
