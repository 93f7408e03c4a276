"""Give rebuilt tables their policy back, by the steps in sql/routines/12_rebuilds.sql.

Nothing rests on it for safety: a replaced table is closed until these steps have run. Every proxy takes them.
"""

import asyncio
import logging
from contextlib import closing, suppress
from time import monotonic
from typing import NamedTuple

from asyncpg import LockNotAvailableError

from pgveil.engine.address import Address
from pgveil.engine.pool import DRIVER_ERRORS, Pool

log = logging.getLogger(__name__)

_GLANCE_SECONDS, _ROUND_SECONDS, _CALL_SECONDS = 0.2, 2, 120
_SETTINGS = {"lock_timeout": "500ms", "application_name": "pgveil rebuilds"}  # What must wait is tried again.


class _Count(NamedTuple):
    """A check that reads a table's rows."""

    sql: str
    arguments: tuple[object, ...]


class Rebuilds:
    def __init__(self, primary: Address) -> None:
        self._calls = Pool(primary, 1, _CALL_SECONDS, _SETTINGS)
        self._counts = Pool(primary, 1, None, _SETTINGS)  # So that a large table delays only other counts.
        self._version: str | None = None  # Of the policy, when stock was last taken.
        self._counting: asyncio.Task[None] | None = None
        self._next_round = 0.0
        self._trouble: str | None = None
        self._failures: dict[str, int] = {}  # In a row, by count.

    async def run(self) -> None:
        with closing(self._calls), closing(self._counts):
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._glance(tasks)
                    await asyncio.sleep(_ROUND_SECONDS if self._trouble else _GLANCE_SECONDS)

    async def _glance(self, tasks: asyncio.TaskGroup) -> None:
        trouble = None
        try:
            with suppress(LockNotAvailableError):
                if monotonic() > self._next_round or await self._calls.fetchval("SELECT pgveil._has_moved()"):
                    self._next_round = monotonic() + _ROUND_SECONDS
                    await self._round(tasks)
        except DRIVER_ERRORS as error:
            trouble = " ".join(str(error).split()) or type(error).__name__
            if trouble != self._trouble:
                log.warning("cannot follow rebuilt tables: %s", trouble)
        self._trouble = trouble

    async def _round(self, tasks: asyncio.TaskGroup) -> None:
        await self._calls.fetch("SELECT pgveil._follow_rebuilds()")
        if (not self._counting or self._counting.done()) and (counts := await self._due_counts()):
            self._counting = tasks.create_task(self._count_all(counts))
        version = await self._calls.fetchval("SELECT pgveil.policy_version()")
        if version != self._version and await self._calls.fetchval("SELECT pgveil._take_stock()"):
            self._version = version

    async def _due_counts(self) -> list[_Count]:
        keys = await self._calls.fetch(
            "SELECT relation::oid, columns FROM pgveil._due_keys() WHERE is_readable"
        )
        tables = await self._calls.fetch("SELECT target::oid FROM pgveil._due_public_tables() AS target")
        return [
            *(_Count("SELECT pgveil._check_key($1::oid, $2)", tuple(key)) for key in keys),
            *(_Count("SELECT pgveil._check_public_table($1::oid)", tuple(table)) for table in tables),
        ]

    async def _count_all(self, counts: list[_Count]) -> None:
        # A table that is gone is never counted again.
        self._failures = {name: self._failures[name] for name in map(repr, counts) if name in self._failures}
        succeeded = [await self._count(each) for each in counts]
        if all(succeeded):
            self._next_round = 0  # A public table may have waited for these keys.

    async def _count(self, count: _Count) -> bool:
        try:
            await self._counts.fetch(count.sql, *count.arguments)
        except LockNotAvailableError:
            return False
        except DRIVER_ERRORS as error:
            self._failures[repr(count)] = failures = self._failures.get(repr(count), 0) + 1
            # Once, it is usually a table that was swapped again. The error's text could quote a row.
            if failures == 2:
                log.warning(
                    "cannot check the table with OID %s: %s", count.arguments[0], type(error).__name__
                )
            return False
        self._failures.pop(repr(count), None)
        return True
