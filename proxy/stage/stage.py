"""The stage: a local PostgreSQL with the declared tables' definitions and no private data."""

import logging
import math
from importlib.resources import files
from pathlib import Path
from time import monotonic

import asyncpg

from pgveil.engine.settings import DEFAULTS
from pgveil.engine.source import Database
from pgveil.model.errors import SetupError
from pgveil.model.policy import Name, Policy
from pgveil.proxy.limits import Limits
from pgveil.proxy.stage.changes import surplus, urgent_changes
from pgveil.proxy.stage.client import StageClient
from pgveil.proxy.stage.cluster import Cluster
from pgveil.proxy.stage.objects import StageObject, StageObjects
from pgveil.rewriter.catalog import Catalog
from pgveil.rewriter.quoting import identifier, literal

log = logging.getLogger(__name__)

_SETTINGS = {
    **DEFAULTS,
    **dict.fromkeys(
        ("fsync", "full_page_writes", "jit", "restart_after_crash", "track_counts", "autovacuum"), "off"
    ),
    "shared_buffers": "16MB",
    "max_parallel_workers": "0",
    "temp_file_limit": "1GB",
    "client_connection_check_interval": "1s",
    "log_min_messages": "fatal",
    "log_min_error_statement": "panic",
}
_LOCK_PATIENCE, _RETRY_SECONDS = 0.2, 1
_LOCKS = 50_000  # All tables are made in one transaction, which takes several locks for each.


class Stage(StageClient):
    def __init__(self, database: Database, limits: Limits) -> None:
        super().__init__(database.name, Path())
        self._database = database
        settings = {
            **_SETTINGS,
            "max_connections": str(limits.stage_connections),
            "max_locks_per_transaction": str(max(64, _LOCKS // limits.stage_connections)),
        }
        self._cluster = Cluster(settings, megabytes=limits.connection_memory)
        self._objects: list[StageObject] = []
        self._wanted: list[StageObject] = []
        self._closed: set[Name] = set()
        self._describer, self._next_try = StageObjects(()), math.inf

    async def start(self) -> None:
        """Blocks for most of a second, in which no session could work anyway."""
        self._cluster.start()
        self.socket, self._objects = self._cluster.socket, []
        builder = await self._connect("template1")
        try:
            await self._create_database(builder)
        finally:
            builder.terminate()
        builder = await self._connect(self._database.name)
        try:
            for script in ("stage.sql", "stage_workspaces.sql", "stage_catalog.sql"):
                await builder.execute((files("pgveil.sql") / script).read_text())
            collations = await builder.fetchval("SELECT array_agg(collname) FROM pg_collation")
            self._describer = StageObjects(set(collations))
        finally:
            builder.terminate()
        await super().start()

    async def restart(self) -> None:
        log.warning("the stage has ended: starting a new one")
        self.stop()
        await self.start()

    def stop(self) -> None:
        super().stop()
        self._cluster.stop()

    async def mirror(self, policy: Policy, catalog: Catalog) -> bool:
        """Make the stage's tables and columns match a policy. Sessions whose locks are in the way end."""
        assert self._admin is not None
        self._wanted = self._describer.wanted(policy.verifiers, catalog.tables)
        self._closed = {name for name, table in catalog.tables.items() if table.problem}
        async with self._admin_turn, self.ending_blockers(self._admin, _LOCK_PATIENCE):
            try:
                await self._make_urgent_changes(policy.version, in_place=True)
            except asyncpg.TooManyColumnsError:  # PostgreSQL counts the dropped ones too.
                await self._make_urgent_changes(policy.version, in_place=False)
        self._next_try = 0
        await self.finish_mirroring()
        return await super().mirror(policy, catalog)

    async def _make_urgent_changes(self, version: str, *, in_place: bool) -> None:
        assert self._admin is not None
        script, objects = urgent_changes(self._objects, self._wanted, in_place=in_place)
        script.append(f"COMMENT ON LANGUAGE internal IS {literal(version)}")  # For the other workers.
        await self._admin.execute(";\n".join(script))
        self._objects = objects

    async def finish_mirroring(self) -> None:
        """Keys and NOT NULL follow once no session is in their way."""
        if monotonic() < self._next_try:
            return
        present, is_done = dict.fromkeys(self._objects), True
        try:
            for each in surplus(self._objects, self._wanted, self._closed):
                if await self._try(each.drop):
                    del present[each]
                else:
                    is_done = False
            for each in self._wanted:
                if each in present:
                    continue
                if all(support in present for support in each.stands_on) and await self._try(each.create):
                    present[each] = None
                else:
                    is_done = False
        finally:
            self._objects = list(present)
        self._next_try = math.inf if is_done else monotonic() + _RETRY_SECONDS

    async def _try(self, statement: str) -> bool:
        assert self._admin is not None
        try:
            async with self._admin_turn:
                await self._admin.execute(f"SET LOCAL lock_timeout = '10ms'; {statement}")
        except asyncpg.PostgresError:  # A lock, or something that is not yet dropped.
            return False
        return True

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
            try:
                await builder.execute("SELECT pg_catalog.set_config($1, $2, false)", setting, value)
            except asyncpg.InvalidParameterValueError:
                if setting == "lc_monetary" and self._database.money_decimals == 2:
                    continue  # The C locale only prints it otherwise.
                missing = (
                    "that locale"
                    if setting == "lc_monetary"
                    else "newer time zone data, with its legacy names,"
                )
                raise SetupError(
                    f'the PostgreSQL on this machine does not know the source\'s {setting}, "{value}": '
                    f"install {missing} here"
                ) from None
            await builder.execute(f"ALTER DATABASE {name} SET {setting} FROM CURRENT")
