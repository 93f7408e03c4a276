"""Ranks among the rows of several people: a row is compared with percentiles that were released earlier.

Such a percentile is a cut. With several sort keys, rows that tie with a cut go on to a further release, which
finds the cut among them by the next key.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from pgveil.model.errors import TooLarge, Unsupported
from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import Constant, Expr, Sort, written
from pgveil.rewriter.relational.windows import Partitions
from pgveil.rewriter.scalar.calls import call, cast, placeholders
from pgveil.rewriter.scalar.spellings import as_text
from pgveil.rewriter.types import FLOAT8, FLOATS, INT4, INT8, INTEGERS, MOMENTS, TEXT

MAX_CUTS = 100

# Less than any one row's share, and more than a float's rounding.
HAIR = Fraction(1, 10**9)

_TIES_SHARE = Fraction(1, 3)  # Of the cost, for each sort key after the first.
_HASH_BITS = 40

# With noise, a percentile is rounded. So the values that are this near to it, within its margin, tie with it.
_NEAR = {
    **dict.fromkeys(("int8", "numeric", "float8"), "LEAST({margin}, pg_catalog.abs({cut}) / 400)"),
    **dict.fromkeys(("timestamp", "timestamptz"), "LEAST({margin}, interval '1 hour')"),
    "date": "LEAST({margin}, 0)",
}
_ENDS = {
    **dict.fromkeys(MOMENTS, "infinity"),
    **dict.fromkeys(("numeric", "float8"), "1e29"),
    "int8": str(4 * 10**18),  # A percentile passes through a float, and this comes back as it is.
}


class _SortKey(NamedTuple):
    value: Expr  # Never NULL.
    descending: bool
    first: Constant  # These two sort before and after every value.
    last: Constant


def tile(partitions: Partitions, order: Sequence[Sort], tiles: int, tie_break: Expr) -> Expr:
    """ntile. Rows that sort alike are shared out by `tie_break`, as PostgreSQL shares them out by chance."""
    by_chance = _SortKey(tie_break, False, Constant("-1", INT8), Constant(str(2**_HASH_BITS), INT8))
    fractions = [Fraction(at, tiles) - HAIR for at in range(1, tiles)]
    sides = _sides(partitions, [*map(_sort_key, order), by_chance], fractions, "percentile_disc")
    sql = " + ".join(["1", *(f"({{{at}}} > 0)::int4" for at in range(len(sides)))])
    return written("tile", sql, tuple(sides), INT4)


def share_before(partitions: Partitions, order: Sequence[Sort], name: str, steps: Sequence[Fraction]) -> Expr:
    """percent_rank or cume_dist, but only as far as it takes to tell which of the steps it is above."""
    percentile, passes = ("percentile_cont", ">") if name == "percent_rank" else ("percentile_disc", ">=")
    sides = _sides(partitions, list(map(_sort_key, order)), steps, percentile)
    middles = [float(low + high) / 2 for low, high in pairwise([Fraction(0), *steps, Fraction(1)])]
    arms = [f"WHEN {{{at}}} {passes} 0 THEN {middle!r}" for at, middle in enumerate(middles[1:])]
    sql = f"CASE {' '.join(reversed(arms))} ELSE {middles[0]!r} END" if arms else "0.5"
    return written("share before", f"({sql})::float8", tuple(sides), FLOAT8)


def chance(values: Iterable[Expr]) -> Expr:
    """A number that looks random, and depends on these values alone."""
    texts = tuple(map(as_text, values))
    text = written("joined", f"concat_ws(',', {placeholders(len(texts))})", texts, TEXT)
    return written("chance", f"hashtextextended({{0}}, 0) & {2**_HASH_BITS - 1}", (text,), INT8)


def _sides(
    partitions: Partitions, keys: Sequence[_SortKey], fractions: Sequence[Fraction], percentile: str
) -> list[Expr]:
    """For each cut: -1 if the row comes before it, 1 if after it, and 0 if it ties with it."""
    if len(fractions) >= MAX_CUTS:
        raise TooLarge(f"a rank across people may have {MAX_CUTS} steps", hint="Use fewer.")
    if not fractions:
        return []
    first, *others = keys
    sides = _compared(partitions, first, [first.value] * len(fractions), fractions, percentile, Fraction(1))
    for key in others:
        sql = "CASE {0} WHEN 0 THEN {1} WHEN -1 THEN {2} ELSE {3} END"
        values = [
            written("if tied", sql, (side, key.value, key.first, key.last), key.value.type) for side in sides
        ]
        further = _compared(partitions, key, values, fractions, percentile, _TIES_SHARE)
        sides = [
            written("then by", "COALESCE(NULLIF({0}, 0), {1})", pair, INT4)
            for pair in zip(sides, further, strict=True)
        ]
    return sides


def _compared(
    partitions: Partitions,
    key: _SortKey,
    values: Sequence[Expr],
    fractions: Sequence[Fraction],
    percentile: str,
    share: Fraction,
) -> list[Expr]:
    """Release each fraction's percentile of its values, and compare the row's key with it.

    With its margin a percentile is never rough, as suits a cut: between two ties its value is in doubt, and
    its rank is not. One that had too few rows to be found still spoils the answer.
    """
    if key.value.type.kind in MOMENTS:
        percentile = "percentile_disc"
    cuts = [
        f"{percentile}({float(fraction)!r}) WITHIN GROUP (ORDER BY v{at}{' DESC' if key.descending else ''})"
        for at, fraction in enumerate(fractions)
    ]
    widened = "::numeric" if key.value.type == INT8 else ""  # Noise can put a cut at the type's very end.
    near = [_NEAR[key.value.type.kind].format(cut=cut, margin=f"pgveil.margin({cut})") for cut in cuts]
    edges = [f"{cut}{widened} {sign} {width}" for cut, width in zip(cuts, near, strict=True) for sign in "-+"]
    figures = partitions.figures(edges, values, share)
    below, above = (1, -1) if key.descending else (-1, 1)
    sql = f"CASE WHEN {{0}} THEN {below} WHEN {{1}} THEN {above} ELSE 0 END"
    return [
        written("side", sql, (call("<", key.value, low), call(">", key.value, high)), INT4)
        for low, high in zip(figures[::2], figures[1::2], strict=True)
    ]


def _sort_key(sort: Sort) -> _SortKey:
    value = _sortable(sort.value)
    end, descending = _ENDS[value.type.kind], sort.direction.startswith("DESC")
    ends = [Constant(f"'{sign}{end}'::{value.type.bare.sql}", value.type.bare) for sign in ("-", "")]
    first, last = reversed(ends) if descending else ends
    nulls_first = sort.direction.endswith("FIRST") or (descending and not sort.direction.endswith("LAST"))
    present = written(
        Form.COALESCE, "COALESCE({0}, {1})", (value, first if nulls_first else last), value.type.bare
    )
    return _SortKey(present, descending, first, last)


def _sortable(value: Expr) -> Expr:
    """In a type of `_ENDS`, in which a percentile can have its very value."""
    kind = value.type.kind
    if kind == "bool":
        return cast(cast(value, INT4), INT8)
    if kind in INTEGERS:
        return cast(value, INT8)
    if kind in ("interval", "time"):
        return cast(call("extract", Constant("'epoch'", TEXT), value), FLOAT8)
    if kind in ("numeric", *FLOATS):
        return cast(value, FLOAT8)
    if kind in MOMENTS:
        return value
    raise Unsupported(
        f"the rows of several people cannot be ranked by {value.type.label}",
        hint="Order by numbers, dates or times.",
    )
