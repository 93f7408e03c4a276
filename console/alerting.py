"""Keep the alerts up to date and put them in the log. Every proxy does, with or without a console."""

import asyncio
import logging
from time import monotonic
from typing import Any

import psycopg
from psycopg.types.json import Jsonb

from pgveil.accountant.mechanisms import drift
from pgveil.console.wording import printable

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_LEAST_REST_SECONDS = 10  # Between checks of the ledger.
_REST_PER_SECOND = 100  # A check reads every row, so a long ledger is checked less often.


class AlertMonitor:
    def __init__(self, dsn: str, proxy: str) -> None:
        self._dsn, self._proxy = dsn, proxy
        self._drifted: dict[str, str] = {}
        self._logged: dict[int, str] = {}
        self._is_failing = False

    async def run(self) -> None:
        await asyncio.gather(self._check_samplers(), self._check_alerts(), self._check_ledger())

    async def _check_samplers(self) -> None:
        monitors = [drift.Monitor(law) for law in drift.laws()]
        while True:
            await asyncio.sleep(drift.PERIOD_SECONDS)
            for monitor in monitors:
                sampler = f"{monitor.law.name} noise of {self._proxy}"
                try:
                    fault = await asyncio.to_thread(monitor.check)
                except Exception as error:
                    fault = f"the sampler failed with {type(error).__name__}"
                if fault:
                    self._drifted[sampler] = f"the {sampler} does not follow theory: {fault}"
                else:
                    self._drifted.pop(sampler, None)

    async def _check_alerts(self) -> None:
        while True:
            try:
                await self._poll()
            except psycopg.Error as error:
                if not self._is_failing:
                    log.warning("cannot check for alerts: %s", " ".join(str(error).split()))
                self._is_failing = True
                await asyncio.sleep(_POLL_SECONDS)

    async def _check_ledger(self) -> None:
        while True:
            seconds = 0.0
            try:
                async with await self._connect() as connection, connection.transaction():
                    await connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                    began = monotonic()
                    await connection.execute("SET LOCAL statement_timeout = 0")
                    await connection.execute("SELECT pgveil.check_ledger()")
                    seconds = monotonic() - began
            except psycopg.Error as error:
                if not self._is_failing:
                    log.warning("cannot check the ledger: %s", " ".join(str(error).split()))
            await asyncio.sleep(max(_LEAST_REST_SECONDS, _REST_PER_SECOND * seconds))

    async def _connect(self) -> psycopg.AsyncConnection[Any]:
        return await psycopg.AsyncConnection.connect(
            self._dsn, autocommit=True, client_encoding="utf8", prepare_threshold=None
        )

    async def _poll(self) -> None:
        async with await self._connect() as connection:
            await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
            while True:
                query = "SELECT id, kind || ': ' || message FROM pgveil.check_alerts(%s)"
                async with connection.transaction():
                    cursor = await connection.execute(query, [Jsonb(self._drifted)])
                self._log(dict(await cursor.fetchall()))
                self._is_failing = False
                await asyncio.sleep(_POLL_SECONDS)

    def _log(self, active: dict[int, str]) -> None:
        for number in sorted(active.keys() ^ self._logged.keys()):
            line = f"alert {active[number]}" if number in active else f"cleared {self._logged[number]}"
            log.warning(printable(line).replace("\n", " "))
        self._logged = active
