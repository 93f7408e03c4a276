"""Run a streamed statement on the source, and put its rows into a spool just as they were sent.

The driver would decode every value. So for this one statement we speak the protocol on its socket.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic

from pgveil.engine.address import Driver
from pgveil.engine.readers import Confirm
from pgveil.engine.source import Source, hiding_errors
from pgveil.engine.statement import PrivateStatement
from pgveil.model.errors import Cancelled, ClientError
from pgveil.proxy import limits
from pgveil.proxy.stream.spool import Spool
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel
from pgveil.rewriter.quoting import literal

log = logging.getLogger(__name__)

_PORTAL = b"pgveil stream"
_CONFIRM_SECONDS = 1
_ABOUT_VALUES = ("0A", "21", "22")  # Classes of SQLSTATE. Their texts can quote only public values.


@dataclass(frozen=True, slots=True)
class Order:
    """What the source is asked for."""

    statement: PrivateStatement
    sql: str
    settings: Mapping[str, str]
    codec: str  # The client's, in which the source's errors come too.


class Feed:
    def __init__(self, source: Source, order: Order, formats: bytes, seconds: float) -> None:
        """It starts at once, and holds a reader for at most so many seconds."""
        self._source, self._order, self._formats = source, order, formats
        self.spool = Spool()
        self.completion = b""  # The source's CommandComplete.
        self._has_put = False
        self._task = asyncio.create_task(self._fill(seconds))

    def close(self) -> None:
        self._task.cancel()
        self.spool.close(
            ClientError("this portal cannot be run any more", hint="Send the query again.", sqlstate="55000")
        )

    async def _fill(self, seconds: float) -> None:
        try:
            with hiding_errors():
                await self._read_within(seconds)
        except Exception as error:
            self.spool.end(error)
        else:
            self.spool.end()

    async def _read_within(self, seconds: float) -> None:
        try:
            async with (
                asyncio.timeout(seconds) as deadline,
                self._order.statement.public_reader(self._source) as reader,
            ):
                await reader.use_driver(partial(self._read, reader.confirm))
        except TimeoutError:
            if not deadline.expired():
                raise
            raise Cancelled(
                f"canceling statement due to pgveil's limit of {seconds:,g} seconds",
                hint="Read the table in parts, with WHERE.",
            ) from None

    async def _read(self, confirm: Confirm, driver: Driver) -> None:
        if self._has_put:  # A replica has failed half way.
            raise ConnectionAbortedError
        channel = Channel(limits.MAX_MESSAGE)
        with driver.handed_to(channel):
            channel.send(self._request())
            channel.flush()
            failure = await self._receive(channel, confirm)
        if failure or not self._has_put:
            await confirm()
        if failure and failure.sqlstate.startswith(_ABOUT_VALUES):
            raise failure
        if failure:
            log.error("the source failed with SQLSTATE %s", failure.sqlstate)
            raise ConnectionAbortedError

    def _request(self) -> bytes:
        """The settings come after the statement is parsed and planned, so its constants are read as ever."""
        changes = (
            f"set_config({literal(name)}, {literal(to)}, true)" for name, to in self._order.settings.items()
        )
        messages = (
            wire.parse(b"", self._order.sql.encode()),
            wire.Bind(_PORTAL, b"", result_formats=self._formats).encode(),
            wire.parse(b"", f"SELECT WHERE num_nulls({', '.join(changes)}) > 0".encode()),  # It gives no row.
            wire.Bind(b"", b"").encode(),
            wire.execute(b""),
            wire.execute(_PORTAL),
            wire.SYNC,
        )
        return b"".join(messages)

    async def _receive(self, channel: Channel, confirm: Confirm) -> ClientError | None:
        """Up to the ReadyForQuery. Returns the source's error, if it had one."""
        failure, confirm_at = None, 0.0
        while (kind := (message := await channel.receive())[:1]) != b"Z":
            if kind in wire.ROW_KINDS:
                # Before the first row, since only by then has the source looked up the tables' names.
                if monotonic() >= confirm_at:
                    await confirm()
                    confirm_at = monotonic() + _CONFIRM_SECONDS
                more, self._has_put = channel.poll_run(kind), True
                await self.spool.put(wire.Run(message + more.messages, 1 + more.rows))
            elif kind == b"C":
                self.completion = message
            elif kind == b"E":
                failure = wire.read_error(message, self._order.codec)
        return failure
