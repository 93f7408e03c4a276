"""count(DISTINCT (a, b)): a combination of values as one value, which is never NULL."""

from collections.abc import Sequence

from pgveil.model.errors import Unsupported
from pgveil.rewriter.plan import ColumnValue, Expr, written
from pgveil.rewriter.scalar.calls import cast, placeholders
from pgveil.rewriter.scalar.guards import CHARACTER_BYTES
from pgveil.rewriter.scalar.spellings import COMPARED_CHARACTERS, ONE_SPELLING, as_text, spelt_once
from pgveil.rewriter.types import FLOATS, INT8, STRINGS, TEXT

_LONGEST_PART = 2 * CHARACTER_BYTES * COMPARED_CHARACTERS + 5  # Once it is quoted.


def combination(values: Sequence[Expr]) -> Expr:
    """Ensures: it is equal for two rows where GROUP BY would put them together."""
    if len(values) == 1 and isinstance(values[0], ColumnValue) and not values[0].nullable:
        return values[0]
    parts = tuple(map(_part, values))
    sql = f"concat_ws(',', {placeholders(len(parts))}) COLLATE \"C\""
    return written("combination", sql, parts, TEXT, longest=_LONGEST_PART * len(parts))


def _part(value: Expr) -> Expr:
    value = spelt_once(value)
    kind = value.type.kind
    if kind in STRINGS:  # They can be long. Two have the same hash about once in 2^64.
        value = written("hash", "hashtextextended({0}, 0)", (cast(value, TEXT),), INT8)
    elif kind in FLOATS:
        value = written("unsigned zero", f"{{0}} + '0'::{kind}", (value,), value.type)
    elif kind not in (*ONE_SPELLING, "numeric"):
        raise Unsupported(
            f"a combination with {value.type.label} in it cannot be counted", hint="Count it by itself."
        )
    return written("quoted", "quote_nullable({0})", (as_text(value),), TEXT, longest=_LONGEST_PART)
