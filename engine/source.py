"""The source database: its policy, its ledger, and read-only access to the declared tables."""

import json
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import asyncpg

from pgveil.accountant.ledger.batches import Batches
from pgveil.accountant.ledger.client import Ledger
from pgveil.engine.address import CONNECT_SECONDS, address
from pgveil.engine.holds import Connect, Holds
from pgveil.engine.readers import DRIVER_ERRORS as DRIVER_ERRORS
from pgveil.engine.readers import Readers
from pgveil.engine.refusals import Refusals
from pgveil.model.errors import SetupError, SourceUnavailable
from pgveil.model.policy import Policy, Table
from pgveil.rewriter.render import printing
from pgveil.sql import release

log = logging.getLogger(__name__)

_POOL_SIZE = 4
_LONGEST_HISTORY = 1000
# Charges wait for each other's locks. At a stricter level they would fail instead.
_POOL_SETTINGS = {"default_transaction_isolation": "read committed"}


@dataclass(frozen=True, slots=True)
class Database:
    """What the stage copies, so that names resolve and text sorts as they do on the source."""

    name: str
    catalog_row: Mapping[str, Any]  # Its columns differ between versions.
    encoding: str
    settings: Mapping[str, str]
    time_zones: frozenset[str]


_DATABASE = """
SELECT datname, to_json(d), pg_encoding_to_char(encoding),
       (SELECT json_object_agg(name, current_setting(name))
        FROM unnest(ARRAY['TimeZone', 'DateStyle', 'IntervalStyle', 'search_path']) name),
       ARRAY(SELECT lower(name) FROM pg_timezone_names)
FROM pg_database d WHERE datname = current_database()
"""


class Source:
    def __init__(
        self, pool: "asyncpg.Pool[asyncpg.Record]", readers: Readers, database: Database, connect: Connect
    ) -> None:
        self._pool, self.readers, self.database = pool, readers, database
        self.ledger, self.refusals = Ledger(pool), Refusals()
        self.holds = Holds(pool, connect, self.ledger)
        self._versions = Batches[None, str](self._policy_versions)

    async def policy_version(self) -> str:
        return await self._versions.submit(None)

    async def _policy_versions(self, callers: Sequence[None]) -> list[str]:
        version = await self._pool.fetchval("SELECT pgveil.policy_version()", timeout=CONNECT_SECONDS)
        return [version] * len(callers)

    async def policy(self) -> Policy:
        return Policy.from_json(await self._pool.fetchval("SELECT pgveil.policy()::text"))

    async def housekeep(self) -> None:
        """What is done in passing: watching the ledger and the log, and recording refusals."""
        await self.ledger.witness()
        await self.readers.note_position(self._pool)
        if refusals := self.refusals.take():
            await self._pool.execute("SELECT pgveil.record_refusals($1)", json.dumps(refusals))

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
async def open_source(dsn: str, replicas: Sequence[str] = ()) -> AsyncIterator[Source]:
    primary, standbys = address(dsn, "--database"), [address(each, "--replica") for each in replicas]

    async def keep_settings(_: object) -> None:
        pass

    options: dict[str, Any] = {"min_size": 1, "timeout": primary.connect_seconds, "reset": keep_settings}
    pool = asyncpg.create_pool(
        primary.url, ssl=primary.tls, max_size=_POOL_SIZE, server_settings=_POOL_SETTINGS, **options
    )
    async with AsyncExitStack() as opened:
        try:
            await pool
            opened.callback(pool.terminate)
            await _check_schema(pool)
            role = await pool.fetchval("SELECT pgveil.policy() ->> 'reader'")
            readers = await opened.enter_async_context(Readers(primary, standbys, role))
            ((name, row, encoding, settings, zones),) = await pool.fetch(_DATABASE)
        except (*DRIVER_ERRORS, ValueError) as error:
            raise SetupError(
                f"cannot use the database: {str(error) or 'it did not answer in time'}"
            ) from None
        database = Database(name, json.loads(row), encoding, json.loads(settings), frozenset(zones))
        connect = partial(asyncpg.connect, primary.url, ssl=primary.tls, timeout=CONNECT_SECONDS)
        source = Source(pool, readers, database, connect)
        opened.push_async_callback(source.holds.close)
        yield source


async def _check_schema(pool: "asyncpg.Pool[asyncpg.Record]") -> None:
    try:
        [(version, checksum)] = await pool.fetch(release.INSTALLED)
    except asyncpg.PostgresError as error:
        if problem := release.UNREADABLE.get(getattr(error, "sqlstate", None)):
            raise SetupError(problem) from None
        raise
    if problem := release.mismatch(version, checksum):
        raise SetupError(problem)
