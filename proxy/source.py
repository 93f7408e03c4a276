"""The source database: its policy, its ledger, and read-only access to the declared tables."""

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, MutableMapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import urlencode

import asyncpg
import psycopg
from cachetools import TTLCache
from psycopg.conninfo import conninfo_to_dict

from pgveil.accountant.ledger import Ledger
from pgveil.model.errors import ClientError, SetupError, SourceUnavailable
from pgveil.model.policy import Policy, Table
from pgveil.proxy.refusals import Refusals
from pgveil.rewriter.render import printing
from pgveil.sql.migrate import latest_version

log = logging.getLogger(__name__)

DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

_Measured = MutableMapping[int, "Measurement"]

_READERS, _READERS_PER_ANALYST, _BOOKKEEPERS = 16, 8, 4
_MEASUREMENT_SECONDS = 300
_LONGEST_HISTORY = 1000
_CONNECT_SECONDS = 10
_DSN_KEYS = {
    *("host", "port", "dbname", "user", "password", "passfile", "service", "options", "application_name"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "target_session_attrs"),
}
# Charges wait for each other's locks. At a stricter level they would fail instead.
_BOOKKEEPER_SETTINGS = {"default_transaction_isolation": "read committed"}
_READER_SETTINGS = {
    "default_transaction_read_only": "on",
    "search_path": "pg_catalog, pg_temp",
    "row_security": "off",  # A row policy could drop rows silently. This makes it an error.
    "client_min_messages": "error",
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
    # A merge join stops at the end of its shorter side, and the time would tell where that is.
    "enable_mergejoin": "off",
    # Every join is written out in the analyst's order, which must not bind the planner.
    "join_collapse_limit": "20",
    "from_collapse_limit": "20",
}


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


class Measurement(NamedTuple):
    number: int
    seconds: float


class Reader:
    """One connection, which can read the declared tables and nothing else."""

    def __init__(
        self, connection: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]", measured: "_Measured"
    ) -> None:
        self._connection, self._measured = connection, measured
        self._nested_loops = True
        self.is_changed = False  # It must be reset before it serves anyone else.

    async def read_private(self, sql: str) -> list[asyncpg.Record]:
        return await self._connection.fetch(sql)

    async def read_public(self, sql: str) -> list[tuple[Any, ...]]:
        try:
            return [tuple(record) for record in await self.read_private(sql)]
        except (
            asyncpg.DataError,
            asyncpg.FeatureNotSupportedError,
        ) as error:  # It can only be about public values.
            raise ClientError(error.args[0], sqlstate=error.sqlstate) from None

    async def measure(self, sql: str) -> Measurement:
        """The number that a query gives and the time that it takes, as of the last few minutes."""
        if (found := self._measured.get(key := hash(sql))) is None:
            started = perf_counter()
            number = await self._connection.fetchval(sql)
            found = self._measured[key] = Measurement(number, perf_counter() - started)
        return found

    async def lock(self, key: bytes) -> None:
        """Wait for any other reader of any proxy that holds the key, and hold it."""
        self.is_changed = True
        await self._connection.execute("SELECT pg_advisory_lock($1)", int.from_bytes(key[:8], signed=True))

    async def allow_nested_loops(self, allowed: bool) -> None:
        if allowed != self._nested_loops:
            self.is_changed, self._nested_loops = True, allowed
            await self._connection.execute(f"SET enable_nestloop = {allowed}")


class Source:
    def __init__(
        self,
        books: "asyncpg.Pool[asyncpg.Record]",
        readers: "asyncpg.Pool[asyncpg.Record]",
        lent: dict[int, Reader],
        database: Database,
    ) -> None:
        self._books, self._readers, self._lent = books, readers, lent
        self.database = database
        self.ledger, self.refusals = Ledger(books), Refusals()
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_READERS_PER_ANALYST))
        self._measured: _Measured = TTLCache(maxsize=1000, ttl=_MEASUREMENT_SECONDS)

    async def policy_version(self) -> str:
        return str(await self._books.fetchval("SELECT pgveil.policy_version()", timeout=_CONNECT_SECONDS))

    async def policy(self) -> Policy:
        return Policy.from_json(await self._books.fetchval("SELECT pgveil.policy()::text"))

    async def keep_books(self) -> None:
        """What is done in passing: watching the ledger, and recording refusals."""
        await self.ledger.witness()
        if refusals := self.refusals.take():
            await self._books.execute("SELECT pgveil.record_refusals($1)", json.dumps(refusals))

    async def read_own(self, view: Table, analyst: str, rho: Decimal) -> list[tuple[Any, ...]]:
        # JSON spells a time in one way, whatever the database's DateStyle.
        columns = ", ".join(
            f"to_json({column.name}) #>> '{{}}' AS c{at}" for at, column in enumerate(view.columns)
        )
        function, argument = (
            ("balance", rho) if view.name.name == "my_budget" else ("history", _LONGEST_HISTORY)
        )
        sql = printing(
            f"SELECT {columns} FROM pgveil.{function}($1, $2)", len(view.columns), _LONGEST_HISTORY
        )
        return list(map(tuple, await self._books.fetch(sql, analyst, argument)))

    @asynccontextmanager
    async def reader(self, analyst: str, timezone: str) -> AsyncIterator[Reader]:
        """One analyst's queries, however slow, leave half of the connections to the others."""
        async with self._turns[analyst], self._readers.acquire() as connection:
            if connection.get_settings().TimeZone != timezone:
                await connection.execute("SELECT set_config('TimeZone', $1, false)", timezone)
            reader = self._lent[connection.get_server_pid()] = Reader(connection, self._measured)
            yield reader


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
async def open_source(dsn: str) -> AsyncIterator[Source]:
    url, seconds = _asyncpg_url(dsn)

    async def become_reader(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        settings = {**_READER_SETTINGS, "role": reader}
        query = "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) AS s(name, value)"
        await connection.execute(query, list(settings), list(settings.values()))

    async def keep_settings(_: object) -> None:
        pass

    async def take_back(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        if (last := lent.pop(connection.get_server_pid(), None)) and last.is_changed:
            await connection.execute("SELECT pg_advisory_unlock_all(); RESET enable_nestloop")

    lent: dict[int, Reader] = {}  # By their connections' process ids.
    options: dict[str, Any] = {"min_size": 1, "timeout": seconds}
    books = asyncpg.create_pool(
        url, max_size=_BOOKKEEPERS, server_settings=_BOOKKEEPER_SETTINGS, reset=keep_settings, **options
    )
    readers = asyncpg.create_pool(url, max_size=_READERS, init=become_reader, reset=take_back, **options)
    opened = []
    try:
        try:
            opened.append(await books)
            await _check_schema(books)
            reader = await books.fetchval("SELECT pgveil.policy() ->> 'reader'")
            opened.append(await readers)
            ((name, row, encoding, settings, zones),) = await books.fetch(_DATABASE)
        except (*DRIVER_ERRORS, ValueError) as error:
            raise SetupError(
                f"cannot use the database: {str(error) or 'it did not answer in time'}"
            ) from None
        yield Source(
            books,
            readers,
            lent,
            Database(name, json.loads(row), encoding, json.loads(settings), frozenset(zones)),
        )
    finally:
        for pool in opened:
            pool.terminate()


async def _check_schema(pool: "asyncpg.Pool[asyncpg.Record]") -> None:
    try:
        version = await pool.fetchval("SELECT pgveil.schema_version()")
    except (asyncpg.InvalidSchemaNameError, asyncpg.UndefinedFunctionError):
        raise SetupError("pgveil is not installed in this database: run `pgveil init` first") from None
    except asyncpg.InsufficientPrivilegeError:
        raise SetupError("this role may not use schema pgveil: make it a member of pgveil_proxy") from None
    if version != latest_version():
        remedy = "run `pgveil init`" if version < latest_version() else "upgrade pgveil"
        raise SetupError(f"schema pgveil is at version {version}, not {latest_version()}: {remedy}")


def parse_dsn(dsn: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(dsn)
        return given | {"connect_timeout": int(given.get("connect_timeout") or _CONNECT_SECONDS)}
    except (psycopg.Error, ValueError):  # Its text can quote the password.
        raise SetupError("--database is not a DSN such as postgresql://user:password@host/database") from None


def _asyncpg_url(dsn: str) -> tuple[str, int | None]:
    """And the time allowed to connect. libpq takes both URLs and key=value pairs, and asyncpg only URLs."""
    given = parse_dsn(dsn)
    seconds = given.pop("connect_timeout") or None
    if unknown := given.keys() - _DSN_KEYS:
        raise SetupError(
            f"the DSN has options that `pgveil serve` cannot honour: {', '.join(sorted(unknown))}"
        )
    return f"postgresql://?{urlencode({'application_name': 'pgveil', **given})}", seconds
