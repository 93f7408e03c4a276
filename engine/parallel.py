"""Have one server read a large release in slices of people, each in a parallel worker."""

import json
from secrets import SystemRandom, randbits

from pgveil.engine.readers import Reader
from pgveil.engine.split_read import rows_sql
from pgveil.engine.turns import in_turn
from pgveil.rewriter.bounded import parts
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import Injected, UpFront
from pgveil.rewriter.render import Renderer
from pgveil.rewriter.timing.skips import Skips
from pgveil.rewriter.trees import nodes

# Each slice scans the tables again. That pays once so many rows, and this share of the largest table, go on
# to the per-person step. Each read draws a factor from 1 to 2 for both, so that no one person decides it.
_LEAST_ROWS, _LEAST_SHARE = 50_000, 0.1
_MOST_SLICES = 4  # PostgreSQL gives an Append of more too few workers.
_WORKERS = "SELECT current_setting('max_parallel_workers_per_gather')::int"


async def in_workers(
    query: BoundedQuery, skips: Skips, analyst: str, reader: Reader
) -> tuple[str, int] | None:
    """SQL that gives what the query's own does, and its number of slices. None if that would not pay."""
    release = query.hardened
    # Without a window, PostgreSQL's own parallel plans do as well.
    if release.one_group_each or query.sharded or skips.has_optional_part or not parts.can_slice(query):
        return None
    largest = max([(await reader.measure(rows_sql(scan.table))).number for scan in skips.scans])
    needed = max(_LEAST_ROWS, _LEAST_SHARE * largest) * SystemRandom().uniform(1, 2)
    if largest < needed or any(isinstance(node, Injected | UpFront) for node in nodes(release)):
        return None
    slices = min(_MOST_SLICES, (await reader.measure(_WORKERS)).number)
    if slices < 2 or await _expected_rows(query, reader) < needed:
        return None
    # With a seed that the analyst cannot know, an answer that shows people has some in every slice.
    seed = randbits(63)
    each = await in_turn(
        analyst, lambda: [parts.slice_sql(query, {}, at, slices, seed) for at in range(slices)]
    )
    columns = await reader.describe(each[0].unpacked())
    return await in_turn(analyst, parts.workers_sql, query, each, columns), slices


async def _expected_rows(query: BoundedQuery, reader: Reader) -> float:
    rows = Renderer(query.values, guarded=True).relation(query.hardened.rows)
    ((plan,),) = await reader.read_private(f"EXPLAIN (FORMAT JSON) SELECT {rows}")
    return float(json.loads(plan)[0]["Plan"]["Plan Rows"])
