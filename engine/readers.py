"""Connections that can read the declared tables and nothing else, on the primary, replicas and shards.

A statement's reads are one transaction, which locks its tables first. So it waits for a load or a change of
schema before it is charged, and none can come between its charge and its answer.
"""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, MutableMapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import monotonic, perf_counter
from typing import Any, NamedTuple, TypeVar

import asyncpg
from cachetools import TTLCache

from pgveil.engine.address import Address, Driver
from pgveil.engine.headroom import Headroom
from pgveil.engine.pool import DRIVER_ERRORS as DRIVER_ERRORS
from pgveil.engine.pool import Connection, Pool, PoolState
from pgveil.engine.replicas import CHECKS_BEHIND, Replica
from pgveil.engine.shards import Location
from pgveil.engine.shares import Shares
from pgveil.model.errors import ClientError
from pgveil.model.policy import Name
from pgveil.rewriter.bounded.parts import BinsColumn
from pgveil.rewriter.quoting import identifier, literal

_T = TypeVar("_T")

MAX_READERS = 16
LOCK_SECONDS = 30  # How long a statement waits for its tables.

# One try is far shorter than deadlock_timeout, so that PostgreSQL never ends a load for our sake.
_TRY_MILLISECONDS, _PAUSE_SECONDS = 100, 0.2
_BEGIN_SECONDS, _MOST_REPLACEMENTS = 10, 3
_MEASUREMENT_SECONDS = 300
_SAVEPOINT = "SAVEPOINT locked"
_FREE = "Try again. Nothing was charged."
_READER_SETTINGS = {
    "default_transaction_read_only": "on",
    "search_path": "pg_catalog, pg_temp",
    "row_security": "off",  # A row policy could drop rows silently. This makes it an error.
    "client_min_messages": "error",
    # Parameters hold bins, which must show neither in an error nor in a logged plan.
    "log_parameter_max_length_on_error": "0",
    "plan_cache_mode": "force_generic_plan",
    # How values are read and printed.
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "array_nulls": "on",
    "bytea_output": "hex",
    "lc_monetary": "C",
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


_REPLACED = (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError, asyncpg.InsufficientPrivilegeError)
_LOCKED = (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError)


class Transaction:
    """It outlives an error, with its locks."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self.driver = connection, connection.driver
        self._planner: Planner | None = _USUAL
        self._has_failed = False

    async def begin(self, timezone: str, tables: Collection[Name]) -> None:
        script = [f"SET LOCAL TimeZone = {literal(timezone)}"]
        if names := [identifier(*name) for name in sorted(tables)]:
            script.append(f"SET LOCAL lock_timeout = {_TRY_MILLISECONDS}")
            script.append(f"LOCK {', '.join(names)} IN ACCESS SHARE MODE")
            script += [f"SELECT FROM ONLY {name} WHERE false" for name in names]  # It locks the indexes.
            script.append("SET LOCAL lock_timeout = 0")
        async with asyncio.timeout(_BEGIN_SECONDS):
            await self._connection.begin(*script, _SAVEPOINT, read_only=True)

    async def lock(self, key: int) -> None:
        await self._recover()
        await self.driver.execute(f"SELECT pg_advisory_xact_lock({key}); {_SAVEPOINT}")

    async def read(
        self, sql: str, planner: Planner, on_error: OnError | None, *arguments: object
    ) -> list[asyncpg.Record]:
        await self._recover()
        if self._planner != planner:
            await self.driver.execute(
                f"SET LOCAL enable_nestloop = {planner.nested_loops};"
                f"SET LOCAL enable_partitionwise_aggregate = {planner.by_shard};"
                f"SET LOCAL enable_partitionwise_join = {planner.by_shard}"
            )
            self._planner = planner
        try:
            return await self.driver.fetch(sql, *arguments)
        except Exception as error:
            self._has_failed = True
            if isinstance(error, asyncpg.InvalidCachedStatementError):  # The driver has now forgotten it.
                return await self.read(sql, planner, on_error, *arguments)
            if on_error:  # At once, before a cancel could take the error's place.
                await on_error(error)
            raise

    async def describe(self, sql: str) -> list[BinsColumn]:
        await self._recover()
        described = await self.driver.prepare(sql, name="")
        return [
            BinsColumn(each.name, Name(each.type.schema, each.type.name))
            for each in described.get_attributes()
        ]

    async def _recover(self) -> None:
        if self._has_failed:
            await self.driver.execute(f"ROLLBACK TO {_SAVEPOINT}")
            self._has_failed, self._planner = False, None


class _Request(NamedTuple):
    timezone: str
    tables: frozenset[Name]


class Reader:
    """Serves one statement."""

    def __init__(
        self,
        primary: Transaction,
        replicas: Sequence[Replica],
        shards: Mapping[Location, Pool],
        request: _Request,
        measured: MutableMapping[int, TimedCount],
        confirm: Confirm,
    ) -> None:
        self.confirm = confirm
        self.on_error: OnError | None = None  # Of private reads, on a replica too.
        self.replicas, self.shards = replicas, shards  # Those replicas that keep up.
        self._replica = secrets.choice(replicas) if replicas else None
        self._primary, self._request, self._measured = primary, request, measured

    async def read_private(self, sql: str, planner: Planner = _USUAL) -> list[asyncpg.Record]:
        return await self._confirmed(self._read(sql, planner, self.on_error))

    async def merge(self, sql: str, bins: Sequence[object]) -> list[asyncpg.Record]:
        """The last step of a private read that was split."""
        return await self._confirmed(self._primary.read(sql, _USUAL, self.on_error, *bins))

    async def describe(self, sql: str) -> list[BinsColumn]:
        return await self._confirmed(self._primary.describe(sql))

    async def read_catalog(self, sql: str) -> list[asyncpg.Record]:
        return await self._confirmed(self._primary.read(sql, _USUAL, None))

    @asynccontextmanager
    async def elsewhere(self, pool: Pool, tables: Collection[Name]) -> AsyncIterator[Transaction]:
        """On a replica or a shard, in the statement's time zone and with these tables locked."""
        async with pool.acquire() as connection:
            transaction = Transaction(connection)
            await transaction.begin(self._request.timezone, tables)
            yield transaction

    async def _confirmed(self, read: Awaitable[_T]) -> _T:
        """Confirms afterwards, since the locks protect neither a schema's name nor the declarations."""
        try:
            rows = await read
        except asyncpg.PostgresError:
            await self.confirm()
            raise
        await self.confirm()
        return rows

    async def _read(self, sql: str, planner: Planner, on_error: OnError | None) -> list[asyncpg.Record]:
        return await self._on_a_server(lambda transaction: transaction.read(sql, planner, on_error))

    async def use_driver(self, read: Callable[[Driver], Awaitable[None]]) -> None:
        """For a read of public rows that does its own confirming. Nothing may be read after it."""
        await self._on_a_server(lambda transaction: read(transaction.driver))

    async def _on_a_server(self, read: Callable[[Transaction], Awaitable[_T]]) -> _T:
        if self._replica:
            try:
                async with self.elsewhere(self._replica.pool, self._request.tables) as transaction:
                    return await read(transaction)
            except DRIVER_ERRORS:
                self._replica = None  # No noise has been drawn, so reading again reveals nothing.
        return await read(self._primary)

    async def read_public(self, sql: str) -> list[tuple[Any, ...]]:
        return [tuple(record) for record in await self.read_public_records(sql)]

    async def read_public_records(self, sql: str) -> list[asyncpg.Record]:
        try:
            return await self._confirmed(self._read(sql, _USUAL, None))
        except (asyncpg.DataError, asyncpg.FeatureNotSupportedError) as error:
            # It can only be about public values.
            raise ClientError(error.args[0], sqlstate=error.sqlstate) from None

    async def measure(self, sql: str, place: Pool | None = None) -> TimedCount:
        """The number that a query gives and the time that it takes, as of the last few minutes."""
        if (found := self._measured.get(key := hash((sql, self._request.timezone, place)))) is None:
            started = perf_counter()
            ((number,),) = await (place.fetch(sql) if place else self.read_public(sql))
            found = self._measured[key] = TimedCount(number, perf_counter() - started)
        return found

    async def lock(self, key: bytes) -> None:
        """Wait for any other reader of any proxy that holds the key, and hold it."""
        await self._primary.lock(int.from_bytes(key[:8], signed=True))


class Readers:
    def __init__(
        self,
        primary: Address,
        replicas: Sequence[Address],
        role: str,
        most: int,
        shards: Mapping[Location, Address],
    ) -> None:
        def open_readers(address: Address) -> Pool:
            return Pool(address, most, None, {**_READER_SETTINGS, "role": role})

        self._pool, self._shares = open_readers(primary), Shares(most)
        self._headroom = Headroom(primary, self._shares)
        self._replicas = [Replica(number, each, open_readers) for number, each in enumerate(replicas, 1)]
        self._shards = {at: Pool(each, most, None, _READER_SETTINGS) for at, each in shards.items()}
        self._positions = deque[int](maxlen=CHECKS_BEHIND)
        self._waiting = Counter[frozenset[Name]]()  # Statements, by the tables that they wait for.
        self._locked: dict[frozenset[Name], asyncio.Task[None]] = {}
        self._measured: MutableMapping[int, TimedCount] = TTLCache(maxsize=1000, ttl=_MEASUREMENT_SECONDS)
        self._watchers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> "Readers":
        await self._pool.fetch("SELECT")
        if self._pool.is_pooled:
            self._shares.most //= 2  # A pooler's connections are few, and shared.
        self._watchers = [asyncio.create_task(each.watch(self._positions)) for each in self._replicas]
        return self

    async def __aexit__(self, *_: object) -> None:
        for pool in (self._pool, *self._shards.values()):
            pool.close()
        self._headroom.close()
        watchers = [*self._watchers, *self._locked.values()]
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)

    def pools(self) -> dict[str, PoolState]:
        primary = self._pool.state()
        waiting = primary.waiting + self._shares.waiting + self._waiting.total()
        return {
            "readers": primary._replace(limit=self._shares.places, waiting=waiting),
            **{f"replica {each.number}": each.pool.state() for each in self._replicas},
            **{f"shard {number}": each.state() for number, each in enumerate(self._shards.values(), 1)},
        }

    async def note_position(self, primary: Pool) -> None:
        if self._replicas:
            self._positions.append(await primary.fetchval("SELECT pg_current_wal_flush_lsn()"))

    @asynccontextmanager
    async def lend(
        self,
        analyst: str,
        timezone: str,
        policy_version: str,
        confirm: Confirm,
        tables: Collection[Name] = (),
        *,
        is_paid: bool = False,
    ) -> AsyncIterator[Reader]:
        """Ensures: the tables are locked. If `is_paid`, they are also what the SQL was written for."""
        request = _Request(timezone, frozenset(tables))
        async with AsyncExitStack() as held:
            transaction = await self._wait_for_tables(held, analyst, request, is_paid, confirm)
            if is_paid:
                await _confirm_for_free(confirm)
            usable = [each for each in self._replicas if each.version == policy_version]
            yield Reader(transaction, usable, self._shards, request, self._measured, confirm)

    async def _wait_for_tables(
        self, held: AsyncExitStack, analyst: str, request: _Request, is_paid: bool, confirm: Confirm
    ) -> Transaction:
        deadline, replacements = monotonic() + LOCK_SECONDS, 0
        while True:
            if watcher := self._locked.get(request.tables):
                self._waiting[request.tables] += 1
                try:
                    await asyncio.wait([watcher], timeout=deadline - monotonic())
                finally:
                    self._waiting -= Counter([request.tables])
                if not watcher.done():
                    raise _locked_error(request.tables)
            try:
                return await self._begin(held, analyst, request, is_paid)
            except TimeoutError:  # The connection has gone silent, or the pooler is crowded.
                if monotonic() > deadline:
                    raise
            except _REPLACED:
                await _confirm_for_free(confirm)  # If it passes, the table has come back meanwhile.
                replacements += 1
                if replacements > _MOST_REPLACEMENTS:
                    raise
            except _LOCKED:
                if monotonic() > deadline:
                    raise _locked_error(request.tables) from None
                if request.tables not in self._locked:
                    self._locked[request.tables] = asyncio.create_task(self._watch_lock(request))

    async def _watch_lock(self, request: _Request) -> None:
        """Ends once the tables are free. It tries for all who wait for them, so that those hold nothing."""
        try:
            with suppress(*DRIVER_ERRORS):  # Those who wait will meet it themselves.
                while self._waiting[request.tables]:
                    await asyncio.sleep(_PAUSE_SECONDS)
                    with suppress(*_LOCKED):
                        async with self._shares.place("", is_paid=False), self._pool.acquire() as connection:
                            return await Transaction(connection).begin(*request)
        finally:
            del self._locked[request.tables]

    async def _begin(
        self, held: AsyncExitStack, analyst: str, request: _Request, is_paid: bool
    ) -> Transaction:
        async with AsyncExitStack() as trying:
            await trying.enter_async_context(self._shares.place(analyst, is_paid=is_paid))
            transaction = Transaction(await trying.enter_async_context(self._pool.acquire()))
            await transaction.begin(*request)
            if self._pool.is_pooled:
                await self._headroom.check()
            held.push_async_exit(trying.pop_all())
        return transaction


async def _confirm_for_free(confirm: Confirm) -> None:
    try:
        await confirm()
    except ClientError as change:
        raise ClientError(change.message, hint=_FREE, sqlstate=change.sqlstate) from None


def _locked_error(tables: Collection[Name]) -> ClientError:
    names = ", ".join(f'"{each.name}"' for each in sorted(tables))
    return ClientError(
        f"waited {LOCK_SECONDS} seconds for a lock in the source database, to read {names}",
        hint=f"A load may be running. {_FREE}",
        sqlstate="55P03",
    )
