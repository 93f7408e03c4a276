"""Decide whether there is room for an analyst's connection. The stage counts them, for all workers."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pgveil.model.errors import ClientError
from pgveil.proxy.limits import Limits
from pgveil.proxy.stage.client import StageClient


class Admission:
    """The last fifth of the connections is kept for analysts who have few, so it takes many to fill it."""

    def __init__(self, limits: Limits, stage: StageClient) -> None:
        self._limits, self._stage = limits, stage
        self._unreserved = limits.max_connections - limits.max_connections // 5
        self._few = max(1, min(5, limits.max_connections // 50))
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    @asynccontextmanager
    async def admit(self, analyst: str) -> AsyncIterator[None]:
        """The connection is opened inside, so that the analyst's next one counts it."""
        async with self._turns[analyst]:
            self._check(analyst, *await self._stage.count_sessions(analyst))
            yield

    def _check(self, analyst: str, own: int, total: int) -> None:
        if own >= self._limits.max_analyst_connections:
            raise _too_many(
                f'too many connections for analyst "{analyst}"',
                f"One analyst may have {self._limits.max_analyst_connections}. Close some.",
            )
        if total >= self._limits.max_connections:
            raise _too_many("too many connections", "Try later, or ask for a higher --max-connections.")
        if total >= self._unreserved and own >= self._few:
            raise _too_many(
                f'too many connections for analyst "{analyst}" while pgveil is nearly full',
                f"The rest are kept for analysts who have fewer than {self._few}. Close some.",
            )


def _too_many(message: str, hint: str) -> ClientError:
    return ClientError(message, hint=hint, sqlstate="53300")
