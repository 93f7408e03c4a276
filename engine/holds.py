"""The backstop. A paid read that fails can tell of one person, so its analyst is put on hold.

The analyst must not learn which of their statements failed. So none reports a hold by itself: the one that
failed, and any that the ledger turns away, wait where they are. Each worker looks at the ledger on a beat of
its own, and ends all of a held analyst's private statements at once, oldest first, with one error.
"""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import asyncpg

from pgveil.accountant.ledger.client import Ledger, OnHold
from pgveil.accountant.ledger.records import Receipt
from pgveil.engine.address import Address
from pgveil.engine.pool import Pool
from pgveil.engine.readers import DRIVER_ERRORS, Confirm, Reader
from pgveil.model.errors import ClientError, Forbidden
from pgveil.rewriter.quoting import literal

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_BEAT_SECONDS, _PATIENCE_SECONDS, _FAREWELL_SECONDS = 0.2, 1, 5
_INTERNAL_ERROR = "XX000"
_RECORD = "SELECT pgveil.record_incident($1, $2, $3)"
_BAR = "SELECT pg_advisory_xact_lock(hashtext('pgveil hold'), hashtext({}))"  # As in pgveil._is_held.

# Every other SQLSTATE counts.
_NOT_FROM_DATA = {
    *("08000", "08001", "08003", "08004", "08006"),  # A connection is lost.
    *("57P01", "57P02", "57P03", "57P04"),  # The server ends it.
    *("57014", "55P03", "25P04"),  # A cancel or a timeout.
    *("40001", "40P01"),  # A conflict with recovery, or with a change of schema.
}
_SCHEMA_CHANGED = {"3F000", "42P01", "42703", "42501"}


def sqlstate_from_data(error: Exception) -> str | None:
    """The SQLSTATE of a failed read, if data could have caused it."""
    if not isinstance(error, asyncpg.PostgresError):
        return None if isinstance(error, DRIVER_ERRORS) else _INTERNAL_ERROR
    if error.sqlstate in _NOT_FROM_DATA or isinstance(error, asyncpg.InvalidCachedStatementError):
        return None
    # With a context it comes from a function or a shard, which only some rows may reach.
    if error.sqlstate in _SCHEMA_CHANGED and not error.context:
        return None
    return error.sqlstate or _INTERNAL_ERROR


def held_error(analyst: str) -> ClientError:
    return Forbidden(
        f'private queries of analyst "{analyst}" are on hold, since one failed in the source database',
        hint="Ask the steward to look at it and lift the hold. Charges that were made stay.",
    )


@dataclass(frozen=True, slots=True)
class Incident:
    analyst: str
    charge: int
    sqlstate: str


class Holds:
    """Serves one worker."""

    def __init__(self, pool: Pool, address: Address, ledger: Ledger) -> None:
        self._pool, self._address, self.ledger = pool, address, ledger
        self._watches: list[Watch] = []  # Oldest first.
        self._reporting: dict[asyncio.Task[ClientError | None], Incident] = {}

    @contextmanager
    def watching(self, analyst: str) -> Iterator["Watch"]:
        self._watches.append(watch := Watch(self, analyst))
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            if watches := [each for each in self._watches if each.is_private]:
                held = await self._held(watches)
                for watch in self._watches:
                    if watch.is_private and watch.analyst in held and not watch.ended.done():
                        watch.ended.set_result(None)

    async def _held(self, watches: list["Watch"]) -> set[str]:
        held = {each.analyst for each in watches if each.is_stopped}  # The hold may be lifted already.
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return held.union(await self.ledger.held({each.analyst for each in watches}))
        except DRIVER_ERRORS:
            return held | {each.analyst for each in self._reporting.values()}

    def report(self, incident: Incident, confirm: Confirm) -> "asyncio.Task[ClientError | None]":
        """In a task that the analyst cannot cancel. It gives an error if a change of schema was the cause."""
        task = asyncio.create_task(self._report(incident, confirm))
        self._reporting[task] = incident
        task.add_done_callback(self._reporting.pop)
        return task

    def reports_on(self, analyst: str) -> "list[asyncio.Task[ClientError | None]]":
        """Those that the ledger may not have yet."""
        return [task for task, incident in self._reporting.items() if incident.analyst == analyst]

    async def _report(self, incident: Incident, confirm: Confirm) -> ClientError | None:
        try:
            with suppress(*DRIVER_ERRORS):
                await asyncio.wait_for(confirm(), _PATIENCE_SECONDS)
        except ClientError as schema_change:
            return schema_change
        log.error("holding an analyst after %s", incident)
        arguments = incident.analyst, incident.charge, incident.sqlstate
        try:
            await asyncio.wait_for(self._pool.fetch(_RECORD, *arguments), _PATIENCE_SECONDS)
        except DRIVER_ERRORS as error:
            log.error("cannot yet record %s: %s", incident, type(error).__name__)
            while not await self._record_under_lock(incident):
                await asyncio.sleep(_BEAT_SECONDS)
        return None

    async def _record_under_lock(self, incident: Incident) -> bool:
        """The lock holds the analyst in every proxy meanwhile. False if the connection is lost."""
        with suppress(*DRIVER_ERRORS), closing(Pool(self._address, 2, None)) as own:
            async with own.acquire() as bar:
                await bar.begin(_BAR.format(literal(incident.analyst)))
                while not bar.driver.is_closed():
                    with suppress(asyncpg.PostgresError):
                        await own.fetch(_RECORD, incident.analyst, incident.charge, incident.sqlstate)
                        return True
                    await asyncio.sleep(_PATIENCE_SECONDS)
        return False

    async def close(self) -> None:
        if self._reporting:
            await asyncio.wait(self._reporting, timeout=_FAREWELL_SECONDS)
        for task, incident in self._reporting.items():
            if task.cancel():
                log.critical("stopping without a record of %s: suspend that analyst", incident)


class Watch:
    """Serves one statement, whose owner cancels it once `ended` is done."""

    def __init__(self, holds: Holds, analyst: str) -> None:
        self._holds, self.analyst = holds, analyst
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_private = self.is_stopped = False

    @asynccontextmanager
    async def private(self) -> AsyncIterator[None]:
        """Around work that gives a private answer. A held analyst's does not come out of it."""
        self.is_private = True
        await self.wait_for_reports()
        try:
            yield
        except OnHold:
            await self._stop()
        await self.wait_for_reports()

    @asynccontextmanager
    async def paid(self) -> AsyncIterator[None]:
        """Around the work after a charge, whose other errors would tell that its read did not fail."""
        try:
            yield
        except OnHold:
            raise
        except Exception:
            with suppress(*DRIVER_ERRORS):
                await self.check()
            raise

    async def check(self) -> None:
        """Before anything that shows that a read has succeeded."""
        await self.wait_for_reports()
        if await self._holds.ledger.held([self.analyst]):
            await self._stop()

    @contextmanager
    def reading(self, reader: Reader, receipt: Receipt) -> Iterator[None]:
        """Around the reads of private rows."""

        async def on_error(error: Exception) -> None:
            if sqlstate := sqlstate_from_data(error):
                await self._fail(Incident(self.analyst, receipt.id, sqlstate), reader.confirm)

        reader.on_error = on_error
        try:
            yield
        finally:
            reader.on_error = None

    async def compute(self, reader: Reader, receipt: Receipt, on_exact_values: Callable[[], _T]) -> _T:
        """In a thread. A fault of our own can depend on the data just as the source's can."""

        def attempt() -> _T | None:
            try:
                return on_exact_values()
            except Exception as fault:  # Here, since a StopIteration would never leave the thread.
                where = "".join(traceback.format_tb(fault.__traceback__))  # Its text could be private.
                log.error("adding noise failed: %s\n%s", type(fault), where)
                return None

        if (result := await asyncio.to_thread(attempt)) is None:
            await self._fail(Incident(self.analyst, receipt.id, _INTERNAL_ERROR), reader.confirm)
        return result

    async def _fail(self, incident: Incident, confirm: Confirm) -> NoReturn:
        if schema_change := await asyncio.shield(self._holds.report(incident, confirm)):
            raise schema_change from None
        await self._stop()

    async def wait_for_reports(self) -> None:
        """As `check`, before a call in which the ledger does its own checking."""
        for report in self._holds.reports_on(self.analyst):
            if await asyncio.shield(report) is None:
                await self._stop()

    async def _stop(self) -> NoReturn:
        self.is_stopped = True
        while True:
            await asyncio.Event().wait()
