"""Watch a replica, which is read only while it keeps up with the primary."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from pgveil.engine.address import Address
from pgveil.engine.pool import DRIVER_ERRORS, Pool

log = logging.getLogger(__name__)

_CHECK_SECONDS, _PATIENCE_SECONDS = 0.2, 5
CHECKS_BEHIND = 25  # A replica may lag by this many, which is about five seconds.


class Replica:
    def __init__(self, number: int, address: Address, open_readers: Callable[[Address], Pool]) -> None:
        self.number, self._address, self._open_readers = number, address, open_readers
        self.pool = open_readers(address)
        self.version: str | None = None  # Of its policy, while it keeps up.

    async def watch(self, positions: Sequence[int]) -> None:
        """`positions` has the primary's recent places in its log, the oldest first."""
        reported = ""
        while True:
            try:
                await self._watch_until_lost(positions)
            except DRIVER_ERRORS as error:
                if (trouble := str(error) or type(error).__name__) != reported:
                    log.warning("reading from the others in place of replica %d: %s", self.number, trouble)
                reported = trouble
            await asyncio.sleep(1)
            self.pool = self._open_readers(self._address)

    async def _watch_until_lost(self, positions: Sequence[int]) -> None:
        monitor = Pool(self._address, 1, _PATIENCE_SECONDS)
        try:
            while True:
                query = "SELECT pg_is_in_recovery(), pg_last_wal_replay_lsn(), pgveil.policy_version()"
                ((is_replica, replayed, version),) = await monitor.fetch(query)
                if not is_replica:  # A promoted replica or a copy has data of its own.
                    raise ConnectionError("it is not a standby")
                self.version = version if positions and replayed >= positions[0] else None
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            self.version = None
            monitor.close()
            self.pool.close()  # Reads that are stuck on it fail, and go to the primary.
