"""Connections that can read the declared tables and nothing else, on the primary and on its replicas."""

import asyncio
import logging
import secrets
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import asyncpg
from cachetools import TTLCache

from pgveil.engine.address import Address
from pgveil.model.errors import ClientError

log = logging.getLogger(__name__)

DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

MAX_READERS, MAX_READERS_PER_ANALYST = 16, 8

_MEASUREMENT_SECONDS = 300
_CHECK_SECONDS, _PATIENCE_SECONDS = 0.2, 5
_CHECKS_BEHIND = 25  # A replica may lag by this many, which is about five seconds.
_READER_SETTINGS = {
    "default_transaction_read_only": "on",
    "search_path": "pg_catalog, pg_temp",
    "row_security": "off",  # A row policy could drop rows silently. This makes it an error.
    "client_min_messages": "error",
    "client_connection_check_interval": "1s",  # Or a killed proxy's queries would run on.
    # How values are read and printed.
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "array_nulls": "on",
    "timezone_abbreviations": "Default",
    # The per-person step moves and hashes many narrow rows, and compiling its expressions rarely pays.
    "parallel_tuple_cost": "0.001",
    "hash_mem_multiplier": "16",
    "jit": "off",
    "enable_incremental_sort": "off",  # It tempts the planner to fetch a whole table through an index.
    # A merge join stops at the end of its shorter side, and the time would tell where that is.
    "enable_mergejoin": "off",
    # Every join is written out in the analyst's order, which must not bind the planner.
    "join_collapse_limit": "20",
    "from_collapse_limit": "20",
}


Confirm = Callable[[], Awaitable[None]]  # Raises if the tables are no longer what the SQL was written for.
OnError = Callable[[Exception], Awaitable[None]]  # If it returns, the error takes its usual course.


class Planner(NamedTuple):
    nested_loops: bool = True
    by_shard: bool = False


_USUAL = Planner()


class TimedCount(NamedTuple):
    number: int
    seconds: float


class _ReaderConnection(asyncpg.Connection):
    planner: Planner | None = _USUAL
    holds_lock = False

    async def become_reader(self, role: str) -> None:
        settings = {**_READER_SETTINGS, "role": role}
        query = "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) AS s(name, value)"
        await self.execute(query, list(settings), list(settings.values()))

    async def read(
        self, sql: str, timezone: str, planner: Planner, on_error: OnError | None
    ) -> list[asyncpg.Record]:
        if self.get_settings().TimeZone != timezone:
            await self.execute("SELECT set_config('TimeZone', $1, false)", timezone)
        if self.planner != planner:
            self.planner = None  # Unknown, if this is cancelled.
            await self.execute(
                f"SET enable_nestloop = {planner.nested_loops};"
                f"SET enable_partitionwise_aggregate = {planner.by_shard};"
                f"SET enable_partitionwise_join = {planner.by_shard}"
            )
            self.planner = planner
        try:
            return await self.fetch(sql)
        except Exception as error:
            if on_error:  # At once, before a cancel could take the error's place.
                await on_error(error)
            raise

    async def lock(self, key: int) -> None:
        self.holds_lock = True
        await self.execute("SELECT pg_advisory_lock($1)", key)

    async def unlock(self) -> None:
        if self.holds_lock:
            await self.execute("SELECT pg_advisory_unlock_all()")
            self.holds_lock = False


def _alive(connection: _ReaderConnection) -> _ReaderConnection:
    """The pool takes back a connection that is lost, after which only asyncpg's own methods fail cleanly."""
    if connection.is_closed():
        raise ConnectionResetError
    return connection


def _pool(address: Address, role: str, least: int) -> Any:
    """Its connections have the methods of `_ReaderConnection`, which asyncpg's types cannot say."""
    options: dict[str, Any] = {
        "init": partial(_ReaderConnection.become_reader, role=role),
        "reset": _ReaderConnection.unlock,
        "ssl": address.tls,
        "timeout": address.connect_seconds,
    }
    return asyncpg.create_pool(
        address.url,
        min_size=least,
        max_size=MAX_READERS,
        connection_class=_ReaderConnection,
        **options,
    )


class _Replica:
    def __init__(self, number: int, address: Address, role: str) -> None:
        self._number, self._address, self._role = number, address, role
        self.pool: Any = None  # While it is reachable.
        self.version: str | None = None  # Of its policy, while it keeps up.

    async def watch(self, positions: Sequence[int]) -> None:
        """`positions` has the primary's recent places in its log, the oldest first."""
        reported = ""
        while True:
            try:
                await self._watch_until_lost(positions)
            except DRIVER_ERRORS as error:
                if (trouble := str(error) or type(error).__name__) != reported:
                    log.warning("reading from the others in place of replica %d: %s", self._number, trouble)
                reported = trouble
            await asyncio.sleep(1)

    async def _watch_until_lost(self, positions: Sequence[int]) -> None:
        monitor = await asyncpg.connect(self._address.url, ssl=self._address.tls, timeout=_PATIENCE_SECONDS)
        try:
            self.pool = await _pool(self._address, self._role, least=0)
            while True:
                query = "SELECT pg_is_in_recovery(), pg_last_wal_replay_lsn(), pgveil.policy_version()"
                ((is_replica, replayed, version),) = await monitor.fetch(query, timeout=_PATIENCE_SECONDS)
                if not is_replica:  # A promoted replica or a copy has data of its own.
                    raise ConnectionError("it is not a standby")
                self.version = version if positions and replayed >= positions[0] else None
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            self.version = None
            monitor.terminate()
            if self.pool:
                self.pool.terminate()  # Reads that are stuck on it fail, and go to the primary.


class Reader:
    """Serves one statement."""

    def __init__(
        self,
        primary: _ReaderConnection,
        replica: _Replica | None,
        timezone: str,
        measured: MutableMapping[int, TimedCount],
        confirm: Confirm,
    ) -> None:
        self.confirm = confirm
        self.on_error: OnError | None = None  # Of private reads, on a replica too.
        self._primary, self._replica, self._timezone, self._measured = primary, replica, timezone, measured

    async def read_private(self, sql: str, planner: Planner = _USUAL) -> list[asyncpg.Record]:
        return await self._read_and_confirm(sql, planner, self.on_error)

    async def _read_and_confirm(
        self, sql: str, planner: Planner, on_error: OnError | None
    ) -> list[asyncpg.Record]:
        """Confirms afterwards, since a read that waits for a schema change then sees the new names."""
        try:
            rows = await self._read(sql, planner, on_error)
        except asyncpg.PostgresError:
            await self.confirm()
            raise
        await self.confirm()
        return rows

    async def _read(self, sql: str, planner: Planner, on_error: OnError | None) -> list[asyncpg.Record]:
        if self._replica:
            try:
                async with self._replica.pool.acquire() as connection:
                    return list(await connection.read(sql, self._timezone, planner, on_error))
            except DRIVER_ERRORS:
                self._replica = None  # No noise has been drawn, so reading again reveals nothing.
        return await _alive(self._primary).read(sql, self._timezone, planner, on_error)

    async def read_public(self, sql: str) -> list[tuple[Any, ...]]:
        try:
            return [tuple(record) for record in await self._read_and_confirm(sql, _USUAL, None)]
        except (asyncpg.DataError, asyncpg.FeatureNotSupportedError) as error:
            # It can only be about public values.
            raise ClientError(error.args[0], sqlstate=error.sqlstate) from None

    async def measure(self, sql: str) -> TimedCount:
        """The number that a query gives and the time that it takes, as of the last few minutes."""
        if (found := self._measured.get(key := hash((sql, self._timezone)))) is None:
            started = perf_counter()
            ((number,),) = await self.read_public(sql)
            found = self._measured[key] = TimedCount(number, perf_counter() - started)
        return found

    async def lock(self, key: bytes) -> None:
        """Wait for any other reader of any proxy that holds the key, and hold it."""
        await _alive(self._primary).lock(int.from_bytes(key[:8], signed=True))


class Readers:
    def __init__(self, primary: Address, replicas: Sequence[Address], role: str) -> None:
        self._pool = _pool(primary, role, least=1)
        self._replicas = [_Replica(number, each, role) for number, each in enumerate(replicas, 1)]
        self._positions = deque[int](maxlen=_CHECKS_BEHIND)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_READERS_PER_ANALYST))
        self._measured: MutableMapping[int, TimedCount] = TTLCache(maxsize=1000, ttl=_MEASUREMENT_SECONDS)
        self._watchers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> "Readers":
        await self._pool
        self._watchers = [asyncio.create_task(each.watch(self._positions)) for each in self._replicas]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pool.terminate()
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)

    async def note_position(self, primary: "asyncpg.Pool[asyncpg.Record]") -> None:
        if self._replicas:
            self._positions.append(await primary.fetchval("SELECT pg_current_wal_flush_lsn()"))

    @asynccontextmanager
    async def lend(
        self, analyst: str, timezone: str, policy_version: str, confirm: Confirm
    ) -> AsyncIterator[Reader]:
        """One analyst's queries, however slow, leave half of the connections to the others."""
        async with self._turns[analyst], self._pool.acquire() as primary:
            usable = [each for each in self._replicas if each.version == policy_version]
            yield Reader(
                primary, secrets.choice(usable) if usable else None, timezone, self._measured, confirm
            )
