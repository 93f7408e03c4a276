"""The stage: a local PostgreSQL with the declared tables' definitions and no private data."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.resources import files

import asyncpg

from pgveil.model.errors import ClientError, SetupError
from pgveil.model.policy import Name, Table
from pgveil.proxy import limits, wire
from pgveil.proxy.channel import Channel
from pgveil.proxy.cluster import SUPERUSER, Cluster
from pgveil.proxy.settings import DEFAULTS
from pgveil.proxy.source import DRIVER_ERRORS, Database
from pgveil.proxy.stage_objects import StageObject, stage_objects
from pgveil.rewriter.quoting import identifier, literal

_SETTINGS = {
    **DEFAULTS,
    **dict.fromkeys(
        ("fsync", "full_page_writes", "jit", "restart_after_crash", "track_counts", "autovacuum"), "off"
    ),
    "max_connections": "500",
    "shared_buffers": "16MB",
    "max_parallel_workers": "0",
    "temp_file_limit": "1GB",
    "client_connection_check_interval": "1s",
    "log_min_messages": "fatal",
    "log_min_error_statement": "panic",
}
_LOCK_PATIENCE = 0.2
_ENUMS = """SELECT t.oid, nspname, typname FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace
            WHERE typtype = 'e'"""
_END_BLOCKERS = "SELECT pg_terminate_backend(pid) FROM unnest(pg_blocking_pids($1)) AS pid"


class Stage:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._cluster = Cluster(_SETTINGS, megabytes=limits.STAGE_MEGABYTES)
        self._admin: asyncpg.Connection[asyncpg.Record] | None = None
        self._admin_turn = asyncio.Lock()
        self._objects: list[StageObject] = []
        self._collations: set[str] = set()
        self.enums: dict[int, tuple[str, ...]] = {}  # Their names, by OID.

    async def __aenter__(self) -> "Stage":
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
        """Blocks for most of a second, in which no session could work anyway."""
        self._cluster.start()
        builder = await self._connect("template1")
        try:
            await self._create_database(builder)
        finally:
            builder.terminate()
        admin = await self._connect(self._database.name)
        await admin.execute((files("pgveil.sql") / "stage.sql").read_text())
        self._collations = set(await admin.fetchval("SELECT array_agg(collname) FROM pg_collation"))
        self._admin, self._objects = admin, []

    def stop(self) -> None:
        if self._admin:
            self._admin.terminate()
        self._cluster.stop()

    async def mirror(self, analysts: Iterable[str], tables: Mapping[Name, Table]) -> None:
        """Make the stage match a policy, in one transaction. Sessions whose locks are in the way end."""
        assert self._admin is not None
        wanted = stage_objects(analysts, tables, self._collations)
        kept = set(wanted) & set(self._objects)
        script = [each.drop for each in reversed(self._objects) if each not in kept]
        script += [each.create for each in wanted if each not in kept]
        async with self._admin_turn:
            if script:
                watchdog = asyncio.create_task(self._end_blockers(self._admin.get_server_pid()))
                try:
                    await self._admin.execute(";\n".join(script))
                finally:
                    watchdog.cancel()
            self._objects = wanted
            self.enums = {oid: tuple(name) for oid, *name in await self._admin.fetch(_ENUMS)}

    async def connect(self) -> Channel:
        loop = asyncio.get_running_loop()
        try:
            _, channel = await loop.create_unix_connection(
                lambda: Channel(limits.MAX_MESSAGE), str(self._cluster.socket)
            )
        except OSError:
            raise ClientError("pgveil is restarting its stage", hint="Try again.", sqlstate="57P03") from None
        return channel

    async def terminate(self, key: bytes) -> None:
        """End a session's process, which the analyst may have told not to notice that we have gone."""
        with suppress(*DRIVER_ERRORS):
            async with self._admin_turn:
                assert self._admin is not None
                await self._admin.execute("SELECT pg_terminate_backend($1)", int.from_bytes(key[:4]))

    async def cancel(self, key: bytes) -> None:
        with suppress(ClientError, ConnectionResetError):
            channel = await self.connect()
            channel.send(wire.message(b"", wire.CANCEL_REQUEST.to_bytes(4), key))
            channel.flush()
            await channel.receive()  # It closes the connection once the signal is sent.

    async def _connect(self, database: str) -> "asyncpg.Connection[asyncpg.Record]":
        return await asyncpg.connect(
            host=str(self._cluster.folder),
            port=self._cluster.port,
            user=SUPERUSER,
            database=database,
            ssl=False,
        )

    async def _create_database(self, builder: "asyncpg.Connection[asyncpg.Record]") -> None:
        name, row = identifier(self._database.name), self._database.catalog_row
        options = {
            "ENCODING": self._database.encoding,
            "LC_COLLATE": row["datcollate"],
            "LC_CTYPE": row["datctype"],
        }
        locale = row.get("datlocale") or row.get("daticulocale")
        if row.get("datlocprovider") == "i":
            options |= {"LOCALE_PROVIDER": "icu", "ICU_LOCALE": locale}
            options |= {"ICU_RULES": row["daticurules"]} if row.get("daticurules") else {}
        elif row.get("datlocprovider") == "b":
            options |= {"LOCALE_PROVIDER": "builtin", "BUILTIN_LOCALE": locale}
        clauses = " ".join(f"{option} {literal(value)}" for option, value in options.items())
        await builder.execute("DROP DATABASE postgres")
        try:
            await builder.execute(f"CREATE DATABASE {name} TEMPLATE template0 {clauses}")
        except asyncpg.PostgresError as error:
            raise SetupError(
                f"the PostgreSQL on this machine cannot sort text as the source does ({error.args[0]}): "
                "install that locale here, or the source's version of PostgreSQL"
            ) from None
        for setting, value in self._database.settings.items():
            await builder.execute("SELECT pg_catalog.set_config($1, $2, false)", setting, value)
            await builder.execute(f"ALTER DATABASE {name} SET {setting} FROM CURRENT")

    async def _end_blockers(self, blocked: int) -> None:
        await asyncio.sleep(_LOCK_PATIENCE)
        with suppress(*DRIVER_ERRORS):  # If the stage has ended, `mirror` says so.
            connection = await self._connect(self._database.name)
            try:
                while True:
                    await connection.execute(_END_BLOCKERS, blocked)
                    await asyncio.sleep(_LOCK_PATIENCE / 10)
            finally:
                connection.terminate()
