"""Connections to the source, which may pass through a pooler and may go silent.

A transaction pooler gives each transaction any of its server connections, and then lends that one to
somebody else. So behind a pooler nothing is set, locked or prepared for longer than a transaction.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import asyncpg

from pgveil.engine.address import Address, Driver
from pgveil.rewriter.quoting import literal

DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

# At a stricter level, charges that wait for each other would fail. A standby refuses the strictest.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_IDLE_SECONDS, _TIDYING_SECONDS = 300, 5
# The role's own limits would end a statement after its charge, at a time that private rows decide.
_NO_TIMEOUTS = dict.fromkeys(
    ("statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"), "0"
)
# So that the source frees the locks of a proxy that has gone.
_WATCHING_US = {
    "client_connection_check_interval": "1s",
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}


class PoolState(NamedTuple):
    limit: int
    open: int
    busy: int
    waiting: int  # Callers that have no connection yet.


class Connection:
    def __init__(self, driver: Driver, settings: Mapping[str, str], *, is_pooled: bool) -> None:
        self.driver, self._is_pooled = driver, is_pooled
        settings = {
            **_NO_TIMEOUTS,
            **_WATCHING_US,
            "default_transaction_isolation": "read committed",
            **settings,
        }
        if driver.get_server_version().major >= 17:
            settings = {"transaction_timeout": "0", **settings}
        self._settings = "SELECT " + ", ".join(
            f"pg_catalog.set_config({literal(name)}, {literal(value)}, {is_pooled})"
            for name, value in settings.items()
        )

    async def set_up(self) -> None:
        if not self._is_pooled:
            await self.driver.execute(f"{_BEGIN}; {self._settings}; COMMIT")

    async def begin(self, *statements: str, read_only: bool = False) -> None:
        """Start a transaction under our settings, and run the statements in it."""
        script = [f"{_BEGIN}, READ ONLY" if read_only else _BEGIN]
        if self._is_pooled:
            script.append(self._settings)
        await self.driver.execute(";\n".join([*script, *statements]))

    async def fetch(self, sql: str, /, *arguments: object) -> list[asyncpg.Record]:
        """In a transaction of its own."""
        if not self._is_pooled:
            return await self.driver.fetch(sql, *arguments)
        try:
            await self.begin()
            rows = await self.driver.fetch(sql, *arguments)
        except asyncpg.PostgresError:
            if not self.driver.is_closed():
                await self.driver.execute("ROLLBACK")
            raise
        await self.driver.execute("COMMIT")
        return rows


class Pool:
    """It connects when needed. With `deadline`, each use ends within that many seconds, waiting included."""

    def __init__(
        self, address: Address, limit: int, deadline: float | None, settings: Mapping[str, str] | None = None
    ) -> None:
        self._address, self._limit, self._deadline, self._settings = address, limit, deadline, settings or {}
        self._places, self._waiting, self._is_closed = asyncio.Semaphore(limit), 0, False
        self._open: set[Connection] = set()
        self._idle: dict[Connection, asyncio.TimerHandle] = {}  # The most recently used is last.
        self._tidying: set[asyncio.Task[None]] = set()
        self.is_pooled = False  # Known once it has connected.

    def state(self) -> PoolState:
        return PoolState(self._limit, len(self._open), len(self._open) - len(self._idle), self._waiting)

    def close(self) -> None:
        """Whatever is waiting for the source fails."""
        self._is_closed = True
        for connection in list(self._open):
            self._discard(connection)

    def discard_idle(self) -> None:
        """When one connection has gone silent, those beside it usually have too."""
        for connection in list(self._idle):
            self._discard(connection)

    async def fetch(self, sql: str, /, *arguments: object) -> list[asyncpg.Record]:
        async with self.acquire() as connection:
            return await connection.fetch(sql, *arguments)

    async def fetchval(self, sql: str, /, *arguments: object) -> Any:
        ((value,),) = await self.fetch(sql, *arguments)
        return value

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Connection]:
        """A transaction that is left open is rolled back."""
        try:
            async with asyncio.timeout(self._deadline):
                connection, is_finished = await self._take(), False
                try:
                    yield connection
                    is_finished = True
                finally:
                    self._give_back(connection, is_finished=is_finished)
        except TimeoutError:
            self.discard_idle()
            raise

    async def _take(self) -> Connection:
        self._waiting += 1
        try:
            await self._places.acquire()
        finally:
            self._waiting -= 1
        try:
            while self._idle:
                connection, expiry = self._idle.popitem()
                expiry.cancel()
                if not connection.driver.is_closed():
                    return connection
                self._discard(connection)
            return await self._connect()
        except BaseException:
            self._places.release()
            raise

    async def _connect(self) -> Connection:
        driver = await self._address.connect(prepares=not self.is_pooled)
        try:
            async with asyncio.timeout(self._address.connect_seconds):
                if not self.is_pooled and await _is_behind_a_pooler(driver):
                    driver.terminate()
                    self.is_pooled = True
                    return await self._connect()
                connection = Connection(driver, self._settings, is_pooled=self.is_pooled)
                await connection.set_up()
            if self._is_closed:
                raise ConnectionAbortedError("the pool is closed")
        except BaseException:
            driver.terminate()
            raise
        self._open.add(connection)
        return connection

    def _give_back(self, connection: Connection, *, is_finished: bool) -> None:
        driver = connection.driver
        if driver.is_closed() or (is_finished and not driver.is_in_transaction()):
            self._rest(connection)
        else:
            self._tidying.add(task := asyncio.create_task(self._tidy(connection, is_finished=is_finished)))
            task.add_done_callback(self._tidying.discard)

    async def _tidy(self, connection: Connection, *, is_finished: bool) -> None:
        """In a task, so that nobody waits for a source that does not answer."""
        driver, is_tidy = connection.driver, False
        try:
            with suppress(*DRIVER_ERRORS):
                async with asyncio.timeout(_TIDYING_SECONDS):
                    if not is_finished:  # The driver first waits until a cancelled statement has ended.
                        with suppress(asyncpg.PostgresError):
                            await driver.execute("SELECT")
                    if not driver.is_closed() and driver.is_in_transaction():
                        await driver.execute("ROLLBACK")
                is_tidy = True
        finally:
            if not is_tidy:
                driver.terminate()
            self._rest(connection)

    def _rest(self, connection: Connection) -> None:
        if connection.driver.is_closed():
            self._discard(connection)
        else:
            self._idle[connection] = asyncio.get_running_loop().call_later(
                _IDLE_SECONDS, self._discard, connection
            )
        self._places.release()

    def _discard(self, connection: Connection) -> None:
        if expiry := self._idle.pop(connection, None):
            expiry.cancel()
        self._open.discard(connection)
        connection.driver.terminate()


async def _is_behind_a_pooler(driver: Driver) -> bool:
    """A pooler makes up the process number by which a statement is cancelled."""
    script = f"{_BEGIN}; SELECT WHERE pg_backend_pid() = {driver.get_server_pid()}"
    found = await driver.execute(script)
    await driver.execute("ROLLBACK")
    return found == "SELECT 0"
