"""Keep the alerts up to date and put them in the log. Every proxy does, with or without a console."""

import asyncio
import logging

import psycopg
from psycopg.types.json import Jsonb

from pgveil.accountant.mechanisms import drift
from pgveil.console.wording import printable

log = logging.getLogger(__name__)

_POLL_SECONDS = 2


class AlertMonitor:
    def __init__(self, dsn: str, proxy: str) -> None:
        self._dsn, self._proxy = dsn, proxy
        self._drifted: dict[str, str] = {}
        self._logged: dict[int, str] = {}
        self._is_failing = False

    async def run(self) -> None:
        await asyncio.gather(self._check_samplers(), self._check_alerts())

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

    async def _poll(self) -> None:
        connecting = psycopg.AsyncConnection.connect(self._dsn, autocommit=True, client_encoding="utf8")
        async with await connecting as connection:
            await connection.execute("SET default_transaction_isolation = 'read committed'")
            while True:
                query = "SELECT id, kind || ': ' || message FROM pgveil.check_alerts(%s)"
                cursor = await connection.execute(query, [Jsonb(self._drifted)])
                self._log(dict(await cursor.fetchall()))
                self._is_failing = False
                await asyncio.sleep(_POLL_SECONDS)

    def _log(self, active: dict[int, str]) -> None:
        for number in sorted(active.keys() ^ self._logged.keys()):
            line = f"alert {active[number]}" if number in active else f"cleared {self._logged[number]}"
            log.warning(printable(line).replace("\n", " "))
        self._logged = active
