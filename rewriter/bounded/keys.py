"""How the bounded SQL compares a group's key, and how it prints it."""

from pgveil.model.errors import Unsupported
from pgveil.rewriter.plan import Call, ColumnValue, Constant, Expr
from pgveil.rewriter.render import Renderer, printed
from pgveil.rewriter.scalar.guards import MAX_STRING_BYTES, in_calendar, when
from pgveil.rewriter.scalar.precision import precision
from pgveil.rewriter.scalar.spellings import spelt_once
from pgveil.rewriter.types import FLOATS, MOMENTS, NETWORKS, NUMBERS, STRINGS

_COUNTABLE = (*NUMBERS, *STRINGS, *MOMENTS, "time", "bool", "uuid", "enum", *NETWORKS)
_WHOLE_FIELDS = b"year isoyear quarter month week day doy dow isodow hour minute".split()


class KeySpelling:
    def __init__(self, render: Renderer, sharded: bool = False) -> None:
        self._render, self._sharded = render, sharded

    def printed(self, key: Expr, value: Expr) -> str:
        """SQL for the bytes that a key is given as, in a group where it has this value."""
        return printed(self.normalised(key, f"({self.comparable(value)})"))

    def grouped(self, key: Expr) -> str:
        sql = self.comparable(key, is_key=True)
        if not (arguments := self._whole_field(key)):
            return sql
        field, moment = map(self._render.expression, arguments)
        return f"CASE WHEN {in_calendar(moment)} THEN date_part({field}, {moment}) ELSE {sql}::float8 END"

    def _whole_field(self, key: Expr) -> tuple[Expr, ...]:
        """The arguments of an `extract` that a float8 holds exactly. That sorts faster than a numeric."""
        match key:
            case Call(function, (Constant() as field, ColumnValue() as moment)) if (
                function.name == "extract"
                and moment.type.kind in MOMENTS
                and self._render.values[field] in _WHOLE_FIELDS
            ):
                return field, moment
        return ()

    def comparable(self, value: Expr, *, is_key: bool = False) -> str:
        value = spelt_once(value)
        sql, kind = self._render.expression(value), value.type
        # The padding of a char without a length could single someone out, and it is not ours to remove.
        if kind.kind not in _COUNTABLE or (is_key and kind.kind == "bpchar" and not kind.modifiers):
            raise Unsupported(
                f"grouping or counting private rows by this {kind.label} value is not supported",
                hint="Equal values of it can be spelt differently. Use a number, text or date made from it.",
            )
        # Deterministic collations agree on equality, and this one sorts fastest.
        short = when(f"octet_length({sql}) <= {MAX_STRING_BYTES}", sql)
        return sql if kind.kind not in STRINGS else short if self._sharded else f'{short} COLLATE "C"'

    def normalised(self, key: Expr, name: str) -> str:
        if self._whole_field(key):
            return f"{name}::numeric"
        if key.type.kind == "numeric" and precision(key, self._render.values).scale is None:
            return f"trim_scale({name})"
        if key.type.kind in FLOATS:
            return f"{name} + 0::{key.type.kind}"
        return f"{name}::text" if key.type.kind == "bpchar" else name
