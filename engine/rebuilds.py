"""Give rebuilt tables their policy back, by the steps in sql/routines/12_rebuilds.sql.

Nothing rests on it for safety: a replaced table is closed until these steps have run. Every proxy takes them.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, LiteralString

import psycopg
from psycopg import errors

log = logging.getLogger(__name__)

_GLANCE_SECONDS, _ROUND_SECONDS = 0.2, 2
_Connection = psycopg.AsyncConnection[tuple[Any, ...]]
_Step = tuple[LiteralString, Sequence[object]]
# Nothing outlasts a transaction, for the sake of poolers. Whatever has to wait is tried again.
_SETTINGS = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE;
SET LOCAL lock_timeout = '500ms'; SET LOCAL statement_timeout = 0
"""


class Rebuilds:
    def __init__(self, conninfo: str) -> None:
        self._conninfo = conninfo
        self._version: str | None = None  # Of the policy, when stock was last taken.
        self._counting: asyncio.Task[None] | None = None
        self._is_due = False  # The next round need not wait.
        self._last_failed: _Step | None = None
        self._troubles: dict[str, str] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    await self._follow(tasks)
                except psycopg.Error as error:
                    self._report("follow rebuilt tables", error)
                    await asyncio.sleep(_ROUND_SECONDS)

    async def _follow(self, tasks: asyncio.TaskGroup) -> None:
        async with await self._connect() as connection:
            next_round = 0.0
            while True:
                with suppress(errors.LockNotAvailable):
                    [(has_moved,)] = await _fetch(connection, "SELECT pgveil._has_moved()")
                    if has_moved or self._is_due or monotonic() > next_round:
                        self._is_due = False
                        await self._round(connection, tasks)
                        next_round = monotonic() + _ROUND_SECONDS
                self._troubles.pop("follow rebuilt tables", None)
                await asyncio.sleep(_GLANCE_SECONDS)

    async def _round(self, connection: _Connection, tasks: asyncio.TaskGroup) -> None:
        await _fetch(connection, "SELECT pgveil._follow_rebuilds()")
        if (not self._counting or self._counting.done()) and (steps := await _due_counts(connection)):
            self._counting = tasks.create_task(self._count(steps))
        [(version,)] = await _fetch(connection, "SELECT pgveil.policy_version()")
        if version != self._version:
            [(is_complete,)] = await _fetch(connection, "SELECT pgveil._take_stock()")
            self._version = version if is_complete else None

    async def _count(self, steps: list[_Step]) -> None:
        """On a connection of its own, so that a large table delays only the other counts."""
        try:
            async with await self._connect() as connection:
                done = [await self._try_count(connection, step) for step in steps]
            self._is_due = all(done)
        except psycopg.Error as error:
            self._report("check a rebuilt table", error)

    async def _try_count(self, connection: _Connection, step: _Step) -> bool:
        try:
            await _fetch(connection, *step)
        except errors.LockNotAvailable:
            return False
        except psycopg.DatabaseError as error:
            # Once, it is usually a table that was swapped again. The text could quote a row.
            if step == self._last_failed:
                self._report("check a rebuilt table", type(error).__name__)
            self._last_failed = step
            return False
        return True

    async def _connect(self) -> _Connection:
        return await psycopg.AsyncConnection.connect(
            self._conninfo,
            autocommit=True,
            prepare_threshold=None,
            client_encoding="utf8",
            application_name="pgveil rebuilds",
        )

    def _report(self, job: str, trouble: object) -> None:
        if self._troubles.get(job) != (text := " ".join(str(trouble).split())):
            log.warning("cannot %s: %s", job, text)
        self._troubles[job] = text


async def _due_counts(connection: _Connection) -> list[_Step]:
    keys = await _fetch(connection, "SELECT relation::oid, columns FROM pgveil._due_keys() WHERE is_readable")
    tables = await _fetch(connection, "SELECT target::oid FROM pgveil._due_public_tables() AS target")
    steps: list[_Step] = [("SELECT pgveil._check_key(%s::oid, %s::text[])", key) for key in keys]
    return steps + [("SELECT pgveil._check_public_table(%s::oid)", table) for table in tables]


async def _fetch(
    connection: _Connection, query: LiteralString, arguments: Sequence[object] = ()
) -> list[tuple[Any, ...]]:
    async with connection.transaction():
        await connection.execute(_SETTINGS)
        return await (await connection.execute(query, arguments)).fetchall()
