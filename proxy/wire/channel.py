"""One socket, as a stream of protocol messages."""

import asyncio
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from pgveil.model.errors import ProtocolViolation, TooLarge
from pgveil.proxy.wire.messages import HEADER, Run

_READ_AHEAD = 2**18


class Oversize(TooLarge):
    """The channel passes over the message, and can go on with the next."""

    def __init__(self, kind: bytes, limit: int) -> None:
        what = "a row" if kind == b"D" else "a message"
        super().__init__(f"{what} is longer than {limit:,} bytes", hint="Send or ask for less at once.")
        self.kind = kind


class Channel(asyncio.Protocol):
    def __init__(self, max_message: int, on_open: Callable[["Channel"], None] = lambda _: None) -> None:
        self.max_message = max_message
        self.on_close: Callable[[], object] = lambda: None
        self.on_send: Callable[[bytes], object] | None = None
        self.on_wait: Callable[[], object] | None = None  # When `receive` finds nothing to give.
        self.waiting_since: float | None = None  # While `receive` waits.
        self.heard_at = 0.0  # When its last wait ended.
        self._on_open = on_open
        self._received, self._unsent = bytearray(), list[bytes]()
        self._to_skip = 0
        self._closed = self._congested = self._paused = False
        self._change: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    @property
    def peer(self) -> str:
        """The other side's IP address."""
        return str((self._transport.get_extra_info("peername") or [""])[0])

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) > _READ_AHEAD and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._wake()
        self.on_close()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._wake()

    def poll(self, header: int = 5) -> bytes | None:
        """The next message, if all of it has arrived. The first messages have no kind: their header is 4."""
        received = self._received
        if self._to_skip:
            skipped = min(self._to_skip, len(received))
            del received[:skipped]
            self._to_skip -= skipped
        if len(received) < header:
            return None
        length = int.from_bytes(received[header - 4 : header])
        if length < 4:
            raise ProtocolViolation("invalid message length")
        if length > self.max_message:
            self._to_skip = header - 4 + length
            raise Oversize(bytes(received[: header - 4]), self.max_message)
        if len(received) < (end := header - 4 + length):
            return None
        message = bytes(received[:end])
        del received[:end]
        return message

    def poll_run(self, kind: bytes) -> Run:
        """All messages of this kind that come next and have arrived, without taking them apart."""
        received, unpack, wanted = self._received, HEADER.unpack_from, kind[0]
        end = length = rows = 0
        with suppress(struct.error):  # The end of what has arrived. A test for it would slow every row.
            while True:
                found, length = unpack(received, end)
                if found != wanted:
                    break
                end += 1 + length
                rows += 1
        if end > len(received):  # The last has arrived only in part.
            end, rows = end - 1 - length, rows - 1
        run = Run(bytes(memoryview(received)[:end]), rows)
        del received[:end]
        return run

    async def receive(self, header: int = 5) -> bytes:
        while (message := self.poll(header)) is None:
            if self._paused and not self._closed:
                self._paused = False
                self._transport.resume_reading()
            self.waiting_since = monotonic()
            if self.on_wait:
                self.on_wait()
            try:
                await self._wait()
            finally:
                self.waiting_since, self.heard_at = None, monotonic()
        return message

    def send(self, message: bytes) -> None:
        self._unsent.append(message)
        if self.on_send:
            self.on_send(message)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent) or (not self._closed and self._transport.get_write_buffer_size() > 0)

    def flush(self) -> None:
        if self._unsent and not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
        self._unsent.clear()

    async def drain(self) -> None:
        """Flush, and wait while the other side is not reading."""
        self.flush()
        while self._congested:
            await self._wait()

    async def start_tls(self, context: ssl.SSLContext) -> None:
        if self._received:  # Anyone on the path could have written it.
            raise ProtocolViolation("received unencrypted data after the request for TLS")
        self.send(b"S")
        self.flush()
        loop = asyncio.get_running_loop()
        self._transport = cast(
            asyncio.Transport, await loop.start_tls(self._transport, self, context, server_side=True)
        )

    def close(self) -> None:
        self.on_close = lambda: None
        self.flush()
        if self._transport.is_closing():
            return
        if self._congested or self._transport.get_write_buffer_size():  # It may never be read.
            self._transport.abort()
        else:
            self._transport.close()

    async def _wait(self) -> None:
        if self._closed:
            raise ConnectionResetError
        self._change = asyncio.get_running_loop().create_future()
        await self._change

    def _wake(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)
