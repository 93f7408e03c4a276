"""End what takes too long. An analyst can lift PostgreSQL's own timeouts, but not these."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from pgveil.model.errors import Cancelled
from pgveil.proxy import limits
from pgveil.proxy.frontend.connection import Connection
from pgveil.proxy.frontend.session import ClientSession
from pgveil.proxy.stage.relay import Relay


async def watch_statements(
    connection: Connection,
    session: ClientSession,
    relay: Relay,
    cancel: Callable[[], Awaitable[None]],
    seconds: float,
) -> None:
    """The time runs wherever it goes: on the stage, on the source, or on a client that does not read."""
    limit = f"pgveil's limit of {seconds:,g} seconds"
    while True:
        began = session.busy_since
        await asyncio.sleep(seconds - (monotonic() - began if began else 0))
        if began is None or session.busy_since != began:
            continue
        relay.cancelled_for = Cancelled(
            f"canceling statement due to {limit}", hint="A charge that was made stays."
        )
        await cancel()
        await asyncio.sleep(limits.GRACE_SECONDS)
        relay.cancelled_for = None
        if session.busy_since == began:
            connection.end(f"a statement is past {limit}", Cancelled.sqlstate)
            return


async def watch_idleness(connection: Connection, seconds: float) -> None:
    """In a transaction too."""
    while (idle := monotonic() - (connection.client.waiting_since or monotonic())) < seconds:
        await asyncio.sleep(seconds - idle)
    connection.end(f"it was idle for pgveil's limit of {seconds:,g} seconds", "57P05")
