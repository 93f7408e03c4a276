"""Share the readers, so that neither a few analysts nor a stuck ledger can take them all."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import NamedTuple

_REGROWTH_SECONDS = 10
_KEPT_FOR_FREE_READS = 2  # A paid statement holds its reader while it waits for the ledger.


class _Waiter(NamedTuple):
    analyst: str
    is_paid: bool
    admitted: asyncio.Future[None]


class Shares:
    """An analyst gets another place only while they hold fewer than are free: of 16, 8, then 4, then 2."""

    def __init__(self, places: int) -> None:
        self.most, self._paid = places, 0
        self._fewest, self._halved_at = places, monotonic()
        self._held = Counter[str]()
        self._waiters: list[_Waiter] = []  # Oldest first.

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @property
    def places(self) -> int:
        return min(self.most, self._fewest + int((monotonic() - self._halved_at) / _REGROWTH_SECONDS))

    def halve(self) -> None:
        """The places come back one by one."""
        self._fewest, self._halved_at = max(1, self.places // 2), monotonic()

    @asynccontextmanager
    async def place(self, analyst: str, *, is_paid: bool) -> AsyncIterator[None]:
        self._waiters.append(waiter := _Waiter(analyst, is_paid, asyncio.get_running_loop().create_future()))
        try:
            self._admit()
            await waiter.admitted
            yield
        finally:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            else:
                self._held -= Counter([analyst])
                if is_paid:
                    self._paid -= 1
                self._admit()

    def _admit(self) -> None:
        for waiter in list(self._waiters):
            if self._has_room_for(waiter) and not waiter.admitted.cancelled():
                self._waiters.remove(waiter)
                self._held[waiter.analyst] += 1
                if waiter.is_paid:
                    self._paid += 1
                waiter.admitted.set_result(None)

    def _has_room_for(self, waiter: _Waiter) -> bool:
        if waiter.is_paid and self._paid >= max(1, self.places - _KEPT_FOR_FREE_READS):
            return False
        return self._held[waiter.analyst] < self.places - self._held.total()
