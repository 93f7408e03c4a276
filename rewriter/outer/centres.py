"""The centres about which variances are measured. Far from them, squares would drown the spread in noise.

A centre is an earlier noisy answer, so it decides only the error. Any centre gives the same variance.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

from pgveil.rewriter.function import Form
from pgveil.rewriter.plan import (
    AggregateKind,
    ColumnValue,
    Derived,
    ExactAggregate,
    Expr,
    Injected,
    Join,
    JoinKind,
    OutputAggregate,
    Relation,
    Release,
    Select,
    Ties,
    written,
)
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.scalar.calls import call, placeholders
from pgveil.rewriter.scalar.guards import CHARACTER_BYTES
from pgveil.rewriter.scalar.spellings import COMPARED_CHARACTERS, as_text
from pgveil.rewriter.trees import output_column
from pgveil.rewriter.types import BOOL, FLOATS, NUMERIC, TEXT

# Beside the release itself, whose share is 1.
_SHARE = Fraction(1, 12)

# A centre moves only by more than this many margins, so that noise spoils no good one.
_CLEARLY = 2


def centre_each_group(release: Release, add: Callable[[Release], int], scanner: Scanner) -> Release:
    """Move each group's centres from everyone's mean to its own. A withheld group keeps everyone's.

    Ensures: the release has the same rows, each once.
    """
    moments = [each for each in release.aggregates if each.kind is AggregateKind.MOMENT]
    common = {
        v: centre for each in moments for v, centre in zip(each.arguments, each.parameters, strict=True)
    }
    if not release.keys or not common:
        return release
    means = tuple(
        OutputAggregate(AggregateKind.AVG, (_deviation(*pair),), NUMERIC, label="avg(a group's centre)")
        for pair in common.items()
    )
    earlier = replace(release, aggregates=means, margins=tuple(range(len(means))), share=_SHARE, remarks=())
    shifts = _shifts(add(earlier), release.keys, len(means), scanner)
    number = scanner.number()
    columns = [output_column(number, at, value) for at, value in enumerate(shifts.columns)]
    tests = tuple(
        call("=", _joinable(key), column) for key, column in zip(release.keys, columns, strict=False)
    )
    own = {
        value: written("centre", "{0} + COALESCE({1}, 0)", (centre, shift), NUMERIC)
        for (value, centre), shift in zip(common.items(), columns[len(tests) :], strict=True)
    }
    same_group = written(Form.AND, placeholders(len(tests), " AND "), tests, BOOL)
    return replace(
        release,
        rows=Join(release.rows, Derived(number, shifts), same_group, JoinKind.LEFT),
        aggregates=tuple(
            replace(each, parameters=tuple(own[value] for value in each.arguments))
            if each in moments
            else each
            for each in release.aggregates
        ),
    )


def rows_before_centres(release: Release) -> Relation:
    """The rows as they were before `centre_each_group`."""
    if release.keys and any(each.kind is AggregateKind.MOMENT for each in release.aggregates):
        assert isinstance(release.rows, Join)
        return release.rows.left
    return release.rows


def _deviation(value: Expr, centre: Expr) -> Expr:
    exact = "{0}::float8::numeric" if value.type.kind in FLOATS else "{0}::numeric"
    return call("-", written("widen", exact, (value,), NUMERIC), centre)


def _shifts(earlier: int, keys: Sequence[Expr], count: int, scanner: Scanner) -> Select:
    """The keys, then how far to move each centre. It is grouped, so no row matches two of its rows."""
    number = scanner.number()
    types = (*(key.type for key in keys), *(NUMERIC for _ in range(2 * count)))
    columns = [ColumnValue(number, f"c{at}", kind) for at, kind in enumerate(types)]
    means, margins = columns[len(keys) : len(keys) + count], columns[len(keys) + count :]
    sql = f"pg_catalog.avg(CASE WHEN abs({{0}}) > {_CLEARLY} * {{1}} THEN {{0}} END)"
    shifts = (ExactAggregate(sql, pair, NUMERIC, Ties.IGNORED) for pair in zip(means, margins, strict=True))
    return Select(
        Injected(number, earlier, types), (*map(_joinable, columns[: len(keys)]), *shifts), keys=len(keys)
    )


def _joinable(key: Expr) -> Expr:
    """A text that is never NULL, so that the NULL group finds its row in a hash join too."""
    longest = CHARACTER_BYTES * COMPARED_CHARACTERS + 1
    return written(
        "joinable", "COALESCE('=' || {0}, '') COLLATE \"C\"", (as_text(key),), TEXT, longest=longest
    )
