"""Leave a pooler a connection for the ledger.

A reader keeps one of a pooler's connections while its statement is charged on another. If readers took them
all, none could go on. So a new reader lets go again unless the pooler still answers.
"""

import asyncio
import logging
from contextlib import suppress

from pgveil.engine.address import Address
from pgveil.engine.pool import DRIVER_ERRORS, Pool
from pgveil.engine.shares import Shares

log = logging.getLogger(__name__)

_PATIENCE_SECONDS, _PROBE_SECONDS = 1, 10


class Headroom:
    def __init__(self, primary: Address, shares: Shares) -> None:
        self._pool, self._shares = Pool(primary, 1, _PROBE_SECONDS), shares
        self._probe: asyncio.Task[None] | None = None
        self._heeded: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Raises `TimeoutError` if the caller, who holds a reader, must let go of it."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask())
        probe = self._probe
        await asyncio.wait([probe], timeout=_PATIENCE_SECONDS)
        if probe.done():
            return
        if self._heeded is not probe:
            self._heeded = probe
            self._shares.halve()
            log.warning("the pooler has no connection to spare: using %d readers", self._shares.places)
        raise TimeoutError

    async def _ask(self) -> None:
        with suppress(*DRIVER_ERRORS):  # The statement's own calls will meet it.
            async with self._pool.acquire() as connection:
                await connection.driver.execute("SELECT")

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()
        self._pool.close()
