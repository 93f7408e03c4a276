"""The source database: its policy, its ledger, and read-only access to the declared tables."""

import json
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import asyncpg

from pgveil.accountant.ledger.client import Ledger
from pgveil.engine.address import Address, address
from pgveil.engine.holds import Holds
from pgveil.engine.policies import Policies
from pgveil.engine.pool import Pool, PoolState
from pgveil.engine.readers import DRIVER_ERRORS as DRIVER_ERRORS
from pgveil.engine.readers import MAX_READERS, Readers
from pgveil.engine.refusals import Refusals
from pgveil.engine.shards import shard_addresses
from pgveil.engine.workspace_store import WorkspaceStore
from pgveil.model.errors import SetupError, SourceUnavailable
from pgveil.model.policy import Table
from pgveil.rewriter.render import printing
from pgveil.sql import release

log = logging.getLogger(__name__)

_LONGEST_HISTORY = 1000
# How long a call may take. Those that write may wait for the ledger's lock.
_CALL_SECONDS, _WRITE_SECONDS, _POLICY_SECONDS = 10, 30, 60


@dataclass(frozen=True, slots=True)
class Database:
    """What the stage copies, so that names resolve and text sorts as they do on the source."""

    name: str
    catalog_row: Mapping[str, Any]  # Its columns differ between versions.
    encoding: str
    settings: Mapping[str, str]
    time_zones: frozenset[str]
    money_decimals: int = 2  # Under its lc_monetary.


_DATABASE = """
SELECT datname, to_json(d), pg_encoding_to_char(encoding),
       (SELECT json_object_agg(name, current_setting(name))
        FROM unnest(ARRAY['TimeZone', 'DateStyle', 'IntervalStyle', 'search_path', 'lc_monetary']) name),
       ARRAY(SELECT lower(name) FROM pg_timezone_names), scale(0::money::numeric)
FROM pg_database d WHERE datname = current_database()
"""


class _Pools:
    """One for each kind of call, so that those which are stuck leave the others their connections."""

    def __init__(self, primary: Address) -> None:
        self.writes = Pool(primary, 2, _WRITE_SECONDS)
        self.calls = Pool(primary, 3, _CALL_SECONDS)
        self.policy = Pool(primary, 2, _POLICY_SECONDS)
        self.workspaces = Pool(primary, 1, _WRITE_SECONDS)
        self.acquire, self.fetch, self.fetchval = self.writes.acquire, self.calls.fetch, self.calls.fetchval

    def close(self) -> None:
        for pool in (self.writes, self.calls, self.policy, self.workspaces):
            pool.close()


class Source:
    def __init__(self, primary: Address, pools: _Pools, readers: Readers, database: Database) -> None:
        self._pools, self._pool, self.readers, self.database = pools, pools.calls, readers, database
        self.ledger, self.refusals = Ledger(pools), Refusals()
        self.holds = Holds(pools.calls, primary, self.ledger)
        self.workspaces = WorkspaceStore(pools.workspaces)
        self.policy = Policies(pools.policy).latest

    def pools(self) -> dict[str, PoolState]:
        """By name, for metrics."""
        return {
            "ledger writes": self._pools.writes.state(),
            "ledger reads": self._pools.calls.state(),
            "policy": self._pools.policy.state(),
            **self.readers.pools(),
        }

    async def housekeep(self) -> None:
        """What is done in passing: watching the ledger and the log, and recording refusals."""
        await self.ledger.witness()
        await self.readers.note_position(self._pool)
        if refusals := self.refusals.take():
            await self._pool.fetch("SELECT pgveil.record_refusals($1)", json.dumps(refusals))
        await self.ledger.uses.record()
        await self.ledger.savings.record()

    async def read_own(self, view: Table, analyst: str, rho: Decimal) -> list[tuple[Any, ...]]:
        # JSON spells a time in one way, whatever the database's DateStyle.
        columns = ", ".join(
            f"to_json({column.name}) #>> '{{}}' AS c{position}"
            for position, column in enumerate(view.columns)
        )
        function, argument = (
            ("balance", rho) if view.name.name == "my_budget" else ("history", _LONGEST_HISTORY)
        )
        sql = printing(
            f"SELECT {columns} FROM pgveil.{function}($1, $2)", len(view.columns), _LONGEST_HISTORY
        )
        return list(map(tuple, await self._pool.fetch(sql, analyst, argument)))


@contextmanager
def hiding_errors() -> Iterator[None]:
    """The source's error texts can quote stored values, so they reach neither the analyst nor the log."""
    try:
        yield
    except DRIVER_ERRORS as error:
        log.error("the source failed: %s", type(error).__name__)
        raise SourceUnavailable(
            "the source database could not answer", hint="Try again, and tell the steward if it goes on."
        ) from None


@asynccontextmanager
async def open_source(
    dsn: str, replicas: Sequence[str] = (), max_readers: int = MAX_READERS, shards: Sequence[str] = ()
) -> AsyncIterator[Source]:
    primary = address(dsn, "--database")
    standbys = [standby for each in replicas for standby in address(each, "--replica").each_host()]
    places = shard_addresses(shards)

    async with AsyncExitStack() as opened:
        pools = opened.enter_context(closing(_Pools(primary)))
        pool = pools.policy
        try:
            await _check_schema(pool)
            role = await pool.fetchval("SELECT pgveil._reader()")
            readers = await opened.enter_async_context(Readers(primary, standbys, role, max_readers, places))
            ((name, row, encoding, settings, zones, decimals),) = await pool.fetch(_DATABASE)
        except (*DRIVER_ERRORS, ValueError) as error:
            raise SetupError(
                f"cannot use the database: {str(error) or 'it did not answer in time'}"
            ) from None
        database = Database(name, json.loads(row), encoding, json.loads(settings), frozenset(zones), decimals)
        source = Source(primary, pools, readers, database)
        opened.push_async_callback(source.holds.close)
        yield source


async def _check_schema(pool: Pool) -> None:
    try:
        [(version, checksum)] = await pool.fetch(release.INSTALLED)
    except asyncpg.PostgresError as error:
        if problem := release.UNREADABLE.get(getattr(error, "sqlstate", None)):
            raise SetupError(problem) from None
        raise
    if problem := release.mismatch(version, checksum):
        raise SetupError(problem)
