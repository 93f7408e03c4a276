"""What every worker does with the stage, whether or not it started it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import asyncpg

from pgveil.engine.readers import DRIVER_ERRORS
from pgveil.model.errors import ClientError
from pgveil.model.policy import Name, Policy
from pgveil.proxy import limits
from pgveil.proxy.stage.cluster import SUPERUSER
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel
from pgveil.rewriter.catalog import Catalog

_ENUMS = """SELECT t.oid, nspname, typname FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace
            WHERE typtype = 'e' OR typname = 'citext'"""

_SESSIONS = """SELECT count(*) FILTER (WHERE usename = $1), count(*) FROM pg_stat_activity
               WHERE backend_type = 'client backend' AND usename <> current_user"""

_END_BLOCKERS = "SELECT pg_terminate_backend(pid) FROM unnest(pg_blocking_pids($1)) AS pid"
_BLOCKER_POLL_SECONDS = 0.02

# The owner notes the policy's version in a comment that no tool shows.
_MIRRORED = "SELECT obj_description(oid, 'pg_language') FROM pg_language WHERE lanname = 'internal'"


class StageGone(Exception):
    """Its sessions have gone with it, so a worker that did not start it ends too."""


class StageClient:
    def __init__(self, database: str, socket: Path) -> None:
        self._name, self.socket = database, socket
        self._admin: asyncpg.Connection[asyncpg.Record] | None = None
        self._admin_turn = asyncio.Lock()
        self.enums: dict[int, Name] = {}  # Their names, by OID.
        self.on_cancel: Callable[[bytes], object] = lambda _: None  # Gets the keys that any worker passes on.
        self.interruptions: dict[
            int, Callable[[], object]
        ] = {}  # By pid, for sessions that await the source.

    async def __aenter__(self) -> "StageClient":
        try:
            await self.start()
        except BaseException:
            self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._admin is not None and not self._admin.is_closed()

    async def start(self) -> None:
        self._admin = await self._connect(self._name)
        await self._admin.add_listener("cancel", self._hear_cancel)
        await self._admin.add_listener("interrupt", self._hear_interrupt)

    def _hear_cancel(self, connection: object, pid: int, channel: str, key: object, /) -> None:
        self.on_cancel(bytes.fromhex(str(key)))

    def _hear_interrupt(self, connection: object, sender: int, channel: str, pid: object, /) -> None:
        if interrupt := self.interruptions.get(int(str(pid))):
            interrupt()

    async def restart(self) -> None:
        raise StageGone

    def stop(self) -> None:
        if self._admin:
            self._admin.terminate()

    async def mirror(self, policy: Policy, catalog: Catalog) -> bool:
        """Whether the stage now matches the policy. Only its owner changes it."""
        assert self._admin is not None
        async with self._admin_turn:
            if await self._admin.fetchval(_MIRRORED) != policy.version:
                return False
            self.enums = {oid: Name(*name) for oid, *name in await self._admin.fetch(_ENUMS)}
        return True

    async def finish_mirroring(self) -> None:
        """Its owner makes the changes that had to wait."""

    async def pass_on_cancel(self, key: bytes) -> None:
        """A request to cancel comes on a new connection, and so to any worker."""
        await self._command("SELECT pg_notify('cancel', $1)", key[:8].hex())

    async def pass_on_interrupt(self, pid: int) -> None:
        """After a pg_cancel_backend that the stage has allowed. Any worker may have that session."""
        await self._command("SELECT pg_notify('interrupt', $1)", str(pid))

    async def ask(self, sql: str, argument: object) -> Any:
        """One value. Requires: the query is quick, since the connection is shared."""
        async with self._admin_turn:
            assert self._admin is not None
            return await self._admin.fetchval(sql, argument)

    @asynccontextmanager
    async def as_owner(self) -> AsyncIterator["asyncpg.Connection[asyncpg.Record]"]:
        """A connection of its own, for work that may have to wait."""
        connection = await self._connect(self._name)
        try:
            await connection.execute("SET search_path = pg_catalog, information_schema")
            yield connection
        finally:
            connection.terminate()

    @asynccontextmanager
    async def ending_blockers(
        self, blocked: "asyncpg.Connection[asyncpg.Record]", patience: float
    ) -> AsyncIterator[None]:
        """After so many seconds, sessions whose locks are in that connection's way end."""

        async def end_blockers() -> None:
            await asyncio.sleep(patience)
            with suppress(*DRIVER_ERRORS):  # If the stage has ended, the blocked connection says so.
                async with self.as_owner() as connection:
                    while True:
                        await connection.execute(_END_BLOCKERS, blocked.get_server_pid())
                        await asyncio.sleep(_BLOCKER_POLL_SECONDS)

        watchdog = asyncio.create_task(end_blockers())
        try:
            yield
        finally:
            watchdog.cancel()

    async def connect(self) -> Channel:
        loop = asyncio.get_running_loop()
        try:
            _, channel = await loop.create_unix_connection(
                lambda: Channel(limits.MAX_MESSAGE), str(self.socket)
            )
        except OSError:
            raise _restarting() from None
        return channel

    async def count_sessions(self, analyst: str) -> tuple[int, int]:
        """That analyst's and everyone's, over all workers."""
        try:
            async with self._admin_turn:
                assert self._admin is not None
                ((own, total),) = await self._admin.fetch(_SESSIONS, analyst)
        except DRIVER_ERRORS:
            raise _restarting() from None
        return own, total

    async def terminate(self, key: bytes) -> None:
        """End a session's process, which the analyst may have told not to notice that we have gone."""
        await self._command("SELECT pg_terminate_backend($1)", int.from_bytes(key[:4]))

    async def cancel(self, key: bytes) -> None:
        with suppress(ClientError, ConnectionResetError):
            channel = await self.connect()
            channel.send(wire.message(b"", wire.CANCEL_REQUEST.to_bytes(4), key))
            channel.flush()
            await channel.receive()  # It closes the connection once the signal is sent.

    async def _connect(self, database: str) -> "asyncpg.Connection[asyncpg.Record]":
        return await asyncpg.connect(
            host=str(self.socket.parent),
            port=int(self.socket.suffix[1:]),
            user=SUPERUSER,
            database=database,
            ssl=False,
        )

    async def _command(self, sql: str, argument: object) -> None:
        with suppress(*DRIVER_ERRORS):
            async with self._admin_turn:
                assert self._admin is not None
                await self._admin.execute(sql, argument)


def _restarting() -> ClientError:
    return ClientError("pgveil is restarting its stage", hint="Try again.", sqlstate="57P03")
