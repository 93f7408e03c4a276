"""Windows over the rows of several people, below an aggregate.

No row sees another. Each looks up figures that an earlier release gave for its partition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from postgast import pg_query_pb2 as pb

from pgveil.model.errors import Unsupported
from pgveil.rewriter.plan import Constant, ExactAggregate, Expr, Over, Ties
from pgveil.rewriter.relational.aggregates import bind_aggregate, filtered
from pgveil.rewriter.relational.clauses import AGGREGATE_NAMES
from pgveil.rewriter.relational.lookups import Answer, Key, Lookups
from pgveil.rewriter.relational.rows import Rows
from pgveil.rewriter.scalar.expressions import bind, bind_condition, known
from pgveil.rewriter.scope import Scope
from pgveil.rewriter.syntax.tree import builtin_name, integer, parse_one
from pgveil.rewriter.trees import outside_columns
from pgveil.rewriter.types import BOOL

RANKS = ("ntile", "percent_rank", "cume_dist")

# Releases the aggregates of a SELECT that has no FROM, over some rows, for a share of the cost.
Asker = Callable[[Rows, pb.SelectStmt, Fraction], Answer]

_WHOLE = "BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
_UP_TO_PEERS = "RANGE BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW"


@dataclass(frozen=True, slots=True)
class SharedWindow(ExactAggregate):
    """It holds a place until its block's rows are known, and never reaches a release. `sql` is its name."""

    tiles: int = 0

    @property
    def window(self) -> Over:
        assert self.over is not None
        return self.over


def bind_shared(call: pb.FuncCall, over: Over, scope: Scope, windows: Sequence[pb.WindowDef]) -> Expr | None:
    """None if no earlier answer can stand in for it."""
    name = builtin_name(call.funcname)
    result = bind_aggregate(call, scope, 0, windows).type
    if name in RANKS and over.order:
        tiles = (integer(call.args[0]) or 0) if call.args else 0
        return SharedWindow(name, (), result, Ties.IGNORED, over=over, tiles=tiles)
    is_whole = over.frame.endswith(_WHOLE) or (over.frame == _UP_TO_PEERS and not over.order)
    if name not in AGGREGATE_NAMES or name.endswith(("rank", "cume_dist")) or not is_whole:
        return None
    value = known(bind(call.args[0], scope)) if call.args else Constant("true", BOOL)
    if call.HasField("agg_filter"):
        value = filtered(value, bind_condition(call.agg_filter, scope))
    return SharedWindow(name, (value,), result, Ties.IGNORED, over=Over(over.partition, (), ""))


class Partitions:
    """Asks for figures about each partition of some rows."""

    def __init__(self, rows: Rows, partition: Sequence[Expr], ask: Asker, lookups: Lookups) -> None:
        if outside_columns((rows.relation, *partition)):
            raise Unsupported(
                "a window over the rows of several people cannot refer to the query around it",
                hint="Compute it in a subquery or a CTE of its own.",
            )
        self._rows, self._ask, self._lookups = rows, ask, lookups
        self._keys = [Key(each) for each in dict.fromkeys(partition) if not isinstance(each, Constant)]
        self.found: list[Expr] = []  # For each answer: whether the row's partition is in it.

    def figures(
        self, aggregates: Sequence[str], values: Sequence[Expr], share: Fraction = Fraction(1)
    ) -> list[Expr]:
        """`aggregates` are SQL over the values, which are called v0, v1 and so on."""
        keys = [f"k{at}" for at in range(len(self._keys))]
        columns = [(name, key.value) for name, key in zip(keys, self._keys, strict=True)]
        columns += [(f"v{at}", value) for at, value in enumerate(values)]
        sql = f"SELECT {', '.join([*keys, *aggregates])} GROUP BY {', '.join(keys) or '()'}"
        answer = self._ask(replace(self._rows, columns=columns, tables={}), parse_one(sql).select_stmt, share)
        if keys:
            self.found.append(self._lookups.has_group(answer, self._keys))
        return self._lookups.figures(answer, self._keys)


def aggregates_over(partitions: Partitions, windows: Sequence[SharedWindow]) -> dict[Expr, Expr]:
    """What takes the place of each of these aggregates, which one release gives."""
    calls = [f'pg_catalog.{each.sql}(v{at}) AS "{each.sql} OVER (...)"' for at, each in enumerate(windows)]
    figures = partitions.figures(calls, [each.arguments[0] for each in windows])
    return dict(zip(windows, figures, strict=True))
