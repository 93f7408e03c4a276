"""The values that are kept for each person and group, beside their totals."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pgveil.model.release import ReleaseSpec
from pgveil.rewriter.bounded.totals import PersonTotal, TotalKind
from pgveil.rewriter.scalar.guards import when
from pgveil.rewriter.types import STRINGS, Type


class Kept(NamedTuple):
    """Where a measure finds them: in `norms`, as values{at}, beside total{at}, `groups` and the keys."""

    at: int
    keys: Sequence[str]
    bin_of: Callable[[str], str]  # SQL for the bin of the person's norm, from SQL that multiplies the norm.
    spec: ReleaseSpec


def of_one_row(total: PersonTotal, value: str, at: int) -> Iterable[str]:
    """The columns besides the total, if each person has one row."""
    if total.keeps_values:
        yield f"{when(f'{value} IS NOT NULL', f'ARRAY[{value}]')} AS values{at}"


def of_rows(total: PersonTotal, value: str, at: int) -> Iterable[str]:
    """The total, and the columns beside it."""
    listed = f"DISTINCT {value}" if total.kind is TotalKind.DISTINCT else value
    yield f"count({listed}) AS total{at}"
    yield f"array_agg({listed}) FILTER (WHERE {value} IS NOT NULL) AS values{at}"


def hashed(sql: str, type: Type) -> str:
    """A value to count, of fixed width. Two of n hashes are the same with a chance of n² / 2^65."""
    if type.kind not in (*STRINGS, "numeric"):
        return sql
    text = f"trim_scale({sql})::text" if type.kind == "numeric" else f"({sql})::text"
    return f"hashtextextended({text}, 0)"
