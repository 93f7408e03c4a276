"""The steps below a release that reach across people. Each becomes an earlier release, which rows look up."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from postgast import pg_query_pb2 as pb

from pgveil.rewriter.ownership import sure, uncast
from pgveil.rewriter.plan import Call, ExactAggregate, Expr, Over, Ties
from pgveil.rewriter.relational import layers, ranks
from pgveil.rewriter.relational.correlations import Correlation, Match
from pgveil.rewriter.relational.lookups import Answer, Key, Lookups
from pgveil.rewriter.relational.rank_steps import RankSteps
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.relational.scanner import Scanner
from pgveil.rewriter.relational.windows import RANKS, Asker, Partitions, SharedWindow, aggregates_over
from pgveil.rewriter.scalar.calls import call, unify
from pgveil.rewriter.scalar.expressions import bind, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.patterns import expression
from pgveil.rewriter.trees import nodes, substitute
from pgveil.rewriter.types import INT8

_Above = TypeVar("_Above")


class Across:
    """Serves one input."""

    def __init__(self, scanner: Scanner, ask: Asker, steps: RankSteps) -> None:
        self._scanner, self._ask, self._steps, self._lookups = scanner, ask, steps, Lookups(scanner)

    def correlated(
        self, found: Correlation, inner: Scope, around: Scope, stage: Callable[[pb.SelectStmt], Answer]
    ) -> list[Expr]:
        """The values of its aggregates, for a row of the query around it."""
        matches, keys = zip(*(_in_one_type(match, inner, around) for match in found.matches), strict=True)
        return self._lookups.figures(stage(replace(found, matches=list(matches)).groups()), keys)

    def windows(self, rows: Rows, above: _Above) -> tuple[Rows, _Above]:
        """Replace each `SharedWindow`. The rows of a partition that was withheld are withheld with it."""
        found: tuple[Expr, ...] = ()
        while windows := list(dict.fromkeys(node for node in nodes(above) if isinstance(node, SharedWindow))):
            first = windows[0]
            if first.sql == "ntile":
                rows, (above, found) = self._tile(rows, first, (above, found))
            elif first.sql in RANKS:
                rows, (above, found) = self._rank(rows, first, (above, found))
            else:
                partitions = self._partitions(rows, first.window)
                above = substitute(
                    above, aggregates_over(partitions, [w for w in windows if w.over == first.over])
                )
                found += tuple(partitions.found)
        return rows.where(*found), above

    def _partitions(self, rows: Rows, window: Over) -> Partitions:
        return Partitions(rows, window.partition, self._ask, self._lookups)

    def _rank(
        self, rows: Rows, rank: SharedWindow, rest: tuple[_Above, tuple[Expr, ...]]
    ) -> tuple[Rows, tuple[_Above, tuple[Expr, ...]]]:
        partitions, (above, found) = self._partitions(rows, rank.window), rest
        value = ranks.share_before(partitions, rank.window.order, rank.sql, self._steps.of_next())
        rest = substitute(above, {rank: value}), (*found, *partitions.found)
        rows, (rest, column) = layers.compute(rows, value, (rest, value), self._scanner)
        self._steps.add(column, rank.sql)
        return rows, rest

    def _tile(
        self, rows: Rows, tile: SharedWindow, rest: tuple[_Above, tuple[Expr, ...]]
    ) -> tuple[Rows, tuple[_Above, tuple[Expr, ...]]]:
        rows, (rest, tile, identity) = self._identified(rows, tile, rest)
        partitions, (above, found) = self._partitions(rows, tile.window), rest
        tie_break = ranks.chance([*identity, *(sort.value for sort in tile.window.order)])
        value = ranks.tile(partitions, tile.window.order, tile.tiles, tie_break)
        return layers.compute(
            rows, value, (substitute(above, {tile: value}), (*found, *partitions.found)), self._scanner
        )

    def _identified(
        self, rows: Rows, tile: SharedWindow, rest: _Above
    ) -> tuple[Rows, tuple[_Above, SharedWindow, Sequence[Expr]]]:
        """With values that tell a row from those that it ties with, and that no one else can change."""
        # Where a row is stored depends on other rows.
        names = (
            each.values for each in sure(rows.owner) if all(v.type.name != "internal" for v in each.values)
        )
        if (name := next(names, None)) is None:
            return rows, (rest, tile, [value for _, value in rows.columns])
        if rows.given(name).everything:
            return rows, (rest, tile, name)
        block, alike = (
            self._scanner.number(),
            (*name, *tile.window.partition, *(s.value for s in tile.window.order)),
        )
        copy = ExactAggregate("row_number()", (), INT8, Ties.POSITIONAL, block, Over(alike, (), ""))
        return layers.window(rows, block, (rest, tile, (*name, copy)), self._scanner)


def _in_one_type(match: Match, inner: Scope, around: Scope) -> tuple[Match, Key]:
    """Both sides as `=` compares them, so that a row is equal to at most one group."""
    key = known(bind(match.inner, inner))
    test = call("=", key, bind(match.outer, around))
    assert isinstance(test, Call)
    (compared, outer), kind = unify("=", test.arguments)
    if uncast(compared) != uncast(key):
        match = replace(match, inner=expression(f"$1::{kind.bare.sql}", match.inner))
    return match, Key(outer, match.takes_null)
