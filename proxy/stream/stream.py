"""The rows of one streamed statement, which can only be read forward."""

import asyncio
from collections.abc import Callable

from pgveil.model.errors import ClientError, Unsupported
from pgveil.proxy.stream.feed import Feed, Order
from pgveil.proxy.wire.channel import Channel

OTHERWISE = "Declare the cursor with SCROLL, for an answer of limited size."


class Stream:
    def __init__(self, order: Order, start_feed: Callable[[bytes], Feed], formats: bytes) -> None:
        self.order, self._start_feed, self._formats = order, start_feed, formats
        self.feed = start_feed(formats)
        self.place = 0  # The rows that have been asked for. A FETCH can ask for more than it is run for.
        self._taken, self._has_shown = 0, False
        self.checked_at = 0  # The relay's `changes`, when the stage last vouched for it.
        self.timeout = order.statement.timeout  # As it was then.

    def use_formats(self, formats: bytes) -> None:
        """A cursor's formats are known only at its first FETCH."""
        if formats == self._formats:
            return
        if self._has_shown:
            raise Unsupported("a streamed cursor cannot change between text and binary", hint=OTHERWISE)
        self.feed.close()
        self.feed, self._formats, self._taken = self._start_feed(formats), formats, 0

    async def send(self, start: int, most: int, client: Channel | None) -> int:
        """So many rows after the first `start`, or fewer at the end. Without a client, it skips them."""
        if start < self._taken:
            raise only_forward()
        await self._pass(start - self._taken, None)
        self._has_shown |= client is not None
        return await self._pass(most, client)

    async def _pass(self, most: int, client: Channel | None) -> int:
        passed = 0
        while passed < most and (run := await self.feed.spool.take(most - passed)).rows:
            if passed:
                await asyncio.sleep(0)  # Neither a full spool nor a quick client makes it wait.
            passed += run.rows
            self._taken += run.rows
            if client:
                client.send(run.messages)
                await client.drain()
        return passed


def only_forward() -> ClientError:
    return ClientError("cursor can only scan forward", hint=OTHERWISE, sqlstate="55000")
