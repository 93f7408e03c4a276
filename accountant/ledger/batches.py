"""Let concurrent callers share a trip to the database, and so its commit."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

_PATIENCE_SECONDS = 1  # A longer run may be on a dead connection, so the next one starts beside it.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Batches(Generic[_Item, _Result]):
    """One batch runs at a time, and what arrives meanwhile makes up the next. A lone caller never waits.

    `run` gives a result or an exception for each item. If it raises, that goes to all.
    """

    def __init__(self, run: Callable[[Sequence[_Item]], Awaitable[Sequence[_Result | Exception]]]) -> None:
        self._run = run
        # Of the next batch, by ticket. A caller who leaves takes theirs along.
        self._items: dict[object, _Item] = {}
        self._next: asyncio.Task[dict[object, _Result | Exception]] | None = None
        self._running: asyncio.Task[object] | None = None

    async def submit(self, item: _Item) -> _Result:
        """Ensures: the result comes from a run that began after this call."""
        if self._next is None or not self._items:
            self._next = asyncio.create_task(self._run_next())
        items, batch, ticket = self._items, self._next, object()
        items[ticket] = item
        try:
            result = (await asyncio.shield(batch))[ticket]
        finally:
            del items[ticket]
            if not items:
                batch.cancel()
        if isinstance(result, Exception):
            raise result
        return result

    async def _run_next(self) -> dict[object, _Result | Exception]:
        if self._running and not self._running.done():
            await asyncio.wait([self._running], timeout=_PATIENCE_SECONDS)
        self._running, items, self._items = asyncio.current_task(), dict(self._items), {}
        return dict(zip(items, await self._run(list(items.values())), strict=True))
