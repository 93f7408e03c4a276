"""The values that are kept for each person and group, beside their totals."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pgveil.model.release import ReleaseSpec
from pgveil.rewriter.bounded.totals import PersonTotal, TotalKind
from pgveil.rewriter.plan import Expr
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.scalar.guards import when
from pgveil.rewriter.types import STRINGS


class Kept(NamedTuple):
    """Where a measure finds them: in `norms`, as values{at}, beside total{at}, `groups` and the keys."""

    at: int
    keys: Sequence[str]
    bin_of: Callable[[str], str]  # SQL for the bin of the person's norm, from SQL that multiplies the norm.
    spec: ReleaseSpec


def of_one_row(total: PersonTotal, value: str, at: int) -> Iterable[str]:
    """The columns besides the total, if each person has one row."""
    if total.keeps_array:
        yield f"{when(f'{value} IS NOT NULL', f'ARRAY[{value}]')} AS values{at}"
    elif total.keeps_values:
        yield f"{value} AS values{at}"


def of_rows(total: PersonTotal, value: str, at: int) -> Iterable[str]:
    """The total, and the columns beside it."""
    if total.keeps_array:
        listed = f"DISTINCT {value}" if total.kind is TotalKind.DISTINCT else value
        yield f"count({listed}) AS total{at}"
        yield f"array_agg({listed}) FILTER (WHERE {value} IS NOT NULL) AS values{at}"
    else:
        extreme = f"{'min' if total.kind is TotalKind.LEAST else 'max'}({value})"
        yield f"num_nonnulls({extreme}) AS total{at}"
        yield f"{extreme} AS values{at}"


def counted(value: Expr, render: Renderer, comparable: Callable[[Expr], str], sharded: bool) -> str:
    """A value to count, at a fixed width. Two of n share a hash with a chance of n² / 2^65."""
    if value.type.kind in STRINGS:
        collation = "" if sharded else ' COLLATE "C"'
        return f"hashtextextended(({render.expression(value)})::text{collation}, 0)"
    sql = comparable(value)
    return f"hashtextextended(trim_scale({sql})::text, 0)" if value.type.kind == "numeric" else sql
