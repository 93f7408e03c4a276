"""Stop a statement that takes too long. An analyst can lift statement_timeout, but not this."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from pgveil.model.errors import Cancelled
from pgveil.proxy import limits
from pgveil.proxy.frontend.session import ClientSession
from pgveil.proxy.stage.relay import Relay


async def watch(
    session: ClientSession,
    relay: Relay,
    cancel: Callable[[], Awaitable[None]],
    end: Callable[[str, str], None],
) -> None:
    """The time runs wherever it goes: on the stage, on the source, or on a client that does not read."""
    limit = f"pgveil's limit of {limits.STATEMENT_SECONDS:,} seconds"
    while True:
        began = session.busy_since
        await asyncio.sleep(limits.STATEMENT_SECONDS - (monotonic() - began if began else 0))
        if began is None or session.busy_since != began:
            continue
        relay.cancelled_for = Cancelled(
            f"canceling statement due to {limit}", hint="A charge that was made stays."
        )
        await cancel()
        await asyncio.sleep(limits.GRACE_SECONDS)
        relay.cancelled_for = None
        if session.busy_since == began:
            end(f"a statement is past {limit}", Cancelled.sqlstate)
            return
