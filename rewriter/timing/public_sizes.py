"""The sizes of public tables and of earlier inputs, which the estimates of time may depend on."""

from collections.abc import Mapping, Sequence

from pgveil.model.release import Row
from pgveil.rewriter.plan import (
    ColumnValue,
    Constant,
    Derived,
    ExactAggregate,
    Expr,
    FromItem,
    Injected,
    Scan,
    Select,
    Ties,
    Values,
    written,
)
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.safety.widths import size_in_bytes
from pgveil.rewriter.scalar.citext import operator_for
from pgveil.rewriter.trees import column_position, output_column
from pgveil.rewriter.types import INT8

_LEADS_AN_INDEX = """SELECT count(*) FROM pg_index JOIN pg_class c ON c.oid = indexrelid
JOIN pg_am am ON am.oid = c.relam JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
WHERE indrelid = {table}::regclass AND attname = {column} AND amname IN ('btree', 'hash')
  AND indisvalid AND indpred IS NULL AND indcollation[0] = attcollation"""

_HASHING_MICROSECONDS = """SELECT (1e6 * extract(epoch FROM clock_timestamp() - began))::int8
FROM (SELECT clock_timestamp() AS began, (SELECT unnest({array}) AS value ORDER BY 1 LIMIT 1) OFFSET 0) probe
WHERE num_nulls(value {equals} ANY ({array})) >= 0"""


class PublicSizes:
    """Only the source knows some. So estimate, put in the answers to `unanswered`, and estimate again.

    Until then each is 1. The queries read no private table, and no row that a filter removes.
    """

    def __init__(self, values: Values, inputs: Mapping[int, Sequence[Row]]) -> None:
        self._values, self._inputs = values, inputs
        self.answers: dict[str, int | None] = {}

    @property
    def unanswered(self) -> list[str]:
        return [sql for sql, answer in self.answers.items() if answer is None]

    def rows(self, item: FromItem) -> int:
        return self.largest_match(item, ())

    def largest_match(self, item: FromItem, by: tuple[Expr, ...]) -> int:
        """The most rows that agree on these values."""
        if isinstance(item, Injected) and (not by or len(self._inputs.get(item.input, ())) < 2):
            return max(1, len(self._inputs.get(item.input, ())))
        count = ExactAggregate("count(*)", (), INT8, Ties.IGNORED)
        counts = Derived(0, Select(item, (*by, count), keys=len(by)))
        return self._greatest(counts, output_column(0, len(by), count))

    def longest(self, item: Scan | Injected, column: ColumnValue) -> int:
        """In bytes."""
        if isinstance(item, Injected):
            at = column_position(column)
            return max((len(row[at] or b"") for row in self._inputs.get(item.input, ())), default=0)
        if column.type.modifiers and column.type.modifiers[0] <= 200 and not column.type.is_array:
            return column.type.modifiers[0]  # Not worth a scan.
        size = "length({0}::text)" if column.type.kind == "numeric" else size_in_bytes(column)
        return self._greatest(item, written("size", size, (column,), INT8))

    def most_elements(self, item: Scan | Injected, array: ColumnValue) -> int:
        if isinstance(item, Injected):
            at = column_position(array)
            return 1 + max(
                ((row[at] or b"").count(b",") for row in self._inputs.get(item.input, ())), default=0
            )
        return self._greatest(item, written("size", "cardinality({0})", (array,), INT8))

    def hashing_seconds(self, array: Constant) -> float:
        sql = Renderer(self._values, guarded=False).expression(array)
        equals = operator_for("=", array.type).format()
        return self._ask(_HASHING_MICROSECONDS.format(array=sql, equals=equals)) / 1e6

    def is_indexed(self, scan: Scan, column: ColumnValue) -> bool:
        table = literal(identifier(*scan.table))
        return bool(self._ask(_LEADS_AN_INDEX.format(table=table, column=literal(column.name))))

    def _greatest(self, item: FromItem, number: Expr) -> int:
        most = written(
            "most", "COALESCE({0}, 1)", (ExactAggregate("max({0})", (number,), INT8, Ties.IGNORED),), INT8
        )
        return self._ask(Renderer(self._values, True, self._inputs).statement(Select(item, (most,))))

    def _ask(self, sql: str) -> int:
        answer = self.answers.setdefault(sql, None)
        return 1 if answer is None else answer
