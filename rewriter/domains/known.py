"""A known value: an expression over pools, which are relations that hold nothing private."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Derived, Expr, Select, written
from pgveil.rewriter.trees import output_column
from pgveil.rewriter.types import Type


@dataclass(frozen=True, slots=True)
class Known:
    """Ensures, if `is_complete`: for each row of the query, some rows of the pools give `value` its value.

    They are the same rows for all the known values of one query that share a pool.
    """

    value: Expr
    pools: Mapping[int, int] = field(default_factory=dict)  # About how many rows each has, by its number.
    is_complete: bool = True
    is_open: bool = False  # It comes from a calendar without stated ends.
    is_spelt: bool = True  # Otherwise only an equal value is given: perhaps 1.5 for 1.50.

    @property
    def size(self) -> int:
        return math.prod(self.pools.values())


def computed(value: Expr, parts: Sequence[Known]) -> Known:
    return Known(
        value,
        {number: size for part in parts for number, size in part.pools.items()},
        all(part.is_complete for part in parts),
        any(part.is_open for part in parts),
        all(part.is_spelt for part in parts),
    )


def listing(number: int, rows: Expr) -> tuple[Derived, Expr]:
    """A subquery with the rows of a set-returning expression, and its column."""
    return Derived(number, Select(Derived(0, None), (rows,))), output_column(number, 0, rows)


def unnested(array: str, arguments: Sequence[Expr], kind: Type) -> Expr:
    """The rows of an array, whose SQL is a template."""
    return written("unnest", f"unnest({array}){escaped(kind.collate)}", tuple(arguments), kind)


def escaped(sql: str) -> str:
    """As a template."""
    return sql.replace("{", "{{").replace("}", "}}")


def null_of(kind: Type) -> Expr:
    return replace(written(Form.NULL, f"NULL::{escaped(kind.sql)}", (), kind), type=kind)
