"""Read a release in parts, on shards or on replicas, and have the primary merge their bins.

The bins hold groups of any size. They pass through here as bytes that nothing decodes, keeps or prints.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from secrets import SystemRandom
from typing import NamedTuple, TypeVar

import asyncpg
from cachetools import TTLCache

from pgveil.engine import shards
from pgveil.engine.pool import DRIVER_ERRORS, Pool
from pgveil.engine.readers import Planner, Reader, TimedCount
from pgveil.engine.shards import CannotSplit
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.turns import in_turn
from pgveil.model.policy import Name
from pgveil.model.release import Row
from pgveil.rewriter.bounded import parts
from pgveil.rewriter.bounded.parts import BinsColumn, PartSql
from pgveil.rewriter.bounded.pooled import BoundedQuery
from pgveil.rewriter.plan import Scan
from pgveil.rewriter.quoting import identifier, literal
from pgveil.rewriter.timing.skips import Skips
from pgveil.rewriter.trees import nodes

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# Each read draws these limits anew, between the figure and twice that. At a fixed one, a single person
# could decide which way a read goes, and so how long it takes.
ROWS_TO_SLICE = 1_000_000
MOST_BYTES = 64 * 2**20  # Of the bins of all parts.

_LOGS_PARAMETERS = """
SELECT current_setting('log_parameter_max_length') <> '0'
       AND (current_setting('log_statement') = 'all' OR current_setting('log_transaction_sample_rate') <> '0'
            OR current_setting('log_min_duration_statement') <> '-1'
            OR current_setting('log_min_duration_sample') <> '-1')
    OR current_setting('auto_explain.log_min_duration', true) <> '-1'
       AND current_setting('auto_explain.log_parameter_max_length', true) <> '0'
    OR current_setting('pgaudit.log_parameter', true) = 'on'
"""

_randint = SystemRandom().randint
_reported: MutableMapping[str, bool] = TTLCache(maxsize=100, ttl=3600)


def rows_sql(table: Name) -> str:
    """About how many it has, as the catalog says."""
    name = literal(identifier(*table))
    return f"""SELECT COALESCE(sum(GREATEST(reltuples, 0)), 0)::int8 FROM pg_class WHERE relkind IN ('r', 'm')
               AND (oid = {name}::regclass OR oid IN (SELECT relid FROM pg_partition_tree({name})))"""


class _Part(NamedTuple):
    place: str  # For the log.
    pool: Pool
    tables: Mapping[Name, Sequence[Name]]  # What stands there for each table of the query.
    write: Callable[[Mapping[int, Sequence[Row]]], PartSql]
    facts: tuple[str, list[str | None]] | None = (
        None  # A query for that server, and the row that it must give.
    )


class _Bins(NamedTuple):
    columns: Sequence[BinsColumn]
    packed: asyncpg.Record

    def __repr__(self) -> str:
        return "<bins>"


class SplitRead:
    """Serves one release."""

    def __init__(
        self, query: BoundedQuery, skips: Skips, statement: PrivateStatement, reader: Reader
    ) -> None:
        self._query, self._skips, self._statement, self._reader = query, skips, statement, reader
        self._parts: Sequence[_Part] = ()  # Of the last read, if it was split.

    @property
    def was_split(self) -> bool:
        return bool(self._parts)

    async def read(
        self, inputs: Mapping[int, Sequence[Row]], planner: Planner
    ) -> list[asyncpg.Record] | None:
        """What the whole statement would give. None if that must run after all: no noise is drawn yet."""
        self._parts = ()
        try:
            if not (found := await (self._on_shards() if self._query.sharded else self._on_replicas())):
                return None
            await self._check_logging()
            most_bytes = _randint(MOST_BYTES, 2 * MOST_BYTES) // len(found)
            bins = await _together(self._read_part(part, inputs, planner, most_bytes) for part in found)
            if any(each.columns != bins[0].columns for each in bins):
                raise CannotSplit("the servers give bins of different types")
            sql = await in_turn(self._statement.analyst, parts.merging_sql, self._query, bins[0].columns)
            await self._check_logging()
        except CannotSplit as reason:
            if str(reason) not in _reported:
                _reported[str(reason)] = True
                log.warning("reading through one server, since %s", reason)
            return None
        self._parts = found
        return await self._reader.merge(sql, list(zip(*(each.packed for each in bins), strict=True)))

    async def full_scans(self) -> list[list[TimedCount]] | None:
        """For each place of the last read, a count of each table that it scans. None if one is lost."""

        async def at(part: _Part) -> list[TimedCount]:
            counts = []
            for scan in self._skips.scans:
                each = (f"(SELECT count(ctid) FROM {identifier(*name)})" for name in part.tables[scan.table])
                counts.append(await self._reader.measure(f"SELECT {' + '.join(each)}", part.pool))
            return counts

        try:
            return await _together(map(at, self._parts))
        except DRIVER_ERRORS:
            return None

    async def _on_replicas(self) -> list[_Part]:
        """Each reads the whole table and does the per-person step for a slice of it."""
        query, replicas = self._query, self._reader.replicas
        # With several tables, every reply would have to wait for the deadline, which takes longer.
        pays = len(replicas) > 1 and not (query.hardened.one_row_each or self._skips.can_skip)
        if not (pays and parts.can_slice(query)):
            return []
        (table,) = {scan.table for scan in self._skips.scans}
        (rows,) = await self._ask(rows_sql(table))
        if rows < _randint(ROWS_TO_SLICE, 2 * ROWS_TO_SLICE):
            return []
        return [
            _Part(
                f"replica {replica.number}",
                replica.pool,
                {table: [table]},
                partial(parts.slice_sql, query, number=number, slices=len(replicas)),
            )
            for number, replica in enumerate(replicas)
        ]

    async def _on_shards(self) -> list[_Part]:
        query, pools = self._query, self._reader.shards
        if not (pools and parts.has_only_bins(query)):
            return []
        read = parts.columns_read(query.hardened)
        tables = [self._statement.policy.tables[name] for name in read]
        if not (all(table.sharded for table in tables) and parts.are_of_one_people(tables)):
            return []
        if any(isinstance(node, Scan) and node.only for node in nodes(query.hardened)):
            return []
        layouts = {
            table.name: shards.layout(
                table, await self._reader.read_catalog(shards.partitions_sql(table.name))
            )
            for table in tables
        }
        if len({layout.rule for layout in layouts.values()}) > 1:
            raise CannotSplit(f"{', '.join(identifier(*name) for name in read)} are not partitioned alike")
        # The key counts too, since each partition's test reads it.
        compared = {name: [*read[name], layout.key] for name, layout in layouts.items()}
        server, *columns = await self._ask(shards.facts_sql(list(compared.items())))
        expected, found = dict(zip(compared, columns, strict=True)), []
        for location in layouts[tables[0].name].partitions:
            if location not in pools:
                raise CannotSplit(f"no --shard names {location}")
            partitions = {name: layout.partitions[location] for name, layout in layouts.items()}
            remote = {name: [each.table for each in partitions[name]] for name in partitions}
            pairs = [(name, theirs) for name in remote for theirs in remote[name]]
            facts = (
                shards.facts_sql([(theirs, compared[name]) for name, theirs in pairs]),
                [server, *(expected[name] for name, _ in pairs)],
            )
            write = partial(parts.shard_sql, query, partitions=partitions)
            found.append(_Part(f"shard {location}", pools[location], remote, write, facts))
        return found

    async def _read_part(
        self, part: _Part, inputs: Mapping[int, Sequence[Row]], planner: Planner, most_bytes: int
    ) -> _Bins:
        """A failure that data could cause does not come out of it: its analyst is held."""
        sql = await in_turn(self._statement.analyst, part.write, inputs)
        tables = [theirs for each in part.tables.values() for theirs in each]
        try:
            async with self._reader.elsewhere(part.pool, tables) as transaction:
                if part.facts:
                    question, expected = part.facts
                    (facts,) = await transaction.driver.fetch(question)
                    shards.compare_facts(part.place, list(facts), expected)
                columns = await transaction.describe(sql.unpacked())
                rows = await transaction.read(sql.packed(columns, most_bytes), planner, self._reader.on_error)
        except DRIVER_ERRORS as error:
            raise CannotSplit(f"{part.place} failed: {type(error).__name__}") from None
        if not rows:
            raise CannotSplit("a query has too many groups for their bins to be sent")
        return _Bins(columns, rows[0])

    async def _check_logging(self) -> None:
        (logs_parameters,) = await self._ask(_LOGS_PARAMETERS)
        if logs_parameters:
            raise CannotSplit(
                "the primary could log the bins: set log_parameter_max_length to 0 for pgveil's login, "
                "and turn off any logging of parameters by auto_explain or pgaudit"
            )

    async def _ask(self, sql: str) -> asyncpg.Record:
        (row,) = await self._reader.read_catalog(sql)
        return row


async def _together(work: Iterable[Awaitable[_T]]) -> list[_T]:
    """A failure or a cancel ends them all, and the driver then cancels each one's statement."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
