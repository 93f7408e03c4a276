"""The rows that the source has sent and the client has yet to take.

Reading ahead frees the source's locks and connection early, however slowly the client takes an answer of
ordinary size. All but the first megabyte waits in a temporary file, which is used as a ring.
"""

import asyncio
from collections import deque
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from pgveil.model.errors import Cancelled, ClientError
from pgveil.proxy import limits
from pgveil.proxy.wire import messages as wire

_IN_MEMORY = 2**20


class _Stored(NamedTuple):
    offset: int
    size: int
    rows: int


class Spool:
    def __init__(self, room: int = limits.READ_AHEAD, patience: float = limits.STALL_SECONDS) -> None:
        """Requires: no run that is put is longer than `room`."""
        self._room, self._patience = room, patience
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._stored = deque[_Stored]()
        self._backlog = self._write_at = 0
        self._begun, self._begun_at, self._begun_rows = b"", 0, 0  # The run that is partly taken.
        self._has_ended = False
        self._error: Exception | None = None
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not self._file.closed

    async def put(self, run: wire.Run) -> None:
        """Waits while it is full, but only for so long."""
        await self._wait_for_room()
        # Twice the room, so that a run which is written at the start cannot reach the oldest one.
        if not self._stored or self._write_at >= 2 * self._room:
            self._write_at = 0
        try:
            self._file.seek(self._write_at)
            self._file.write(run.messages)
        except OSError:
            raise ClientError(
                "pgveil's temporary folder has no room for these rows",
                hint="Ask for fewer, and tell the operator.",
                sqlstate="53100",
            ) from None
        self._stored.append(_Stored(self._write_at, len(run.messages), run.rows))
        self._write_at += len(run.messages)
        self._backlog += len(run.messages)
        self._filled.set()

    async def _wait_for_room(self) -> None:
        while self._backlog > self._room:
            self._emptied.clear()
            try:
                await asyncio.wait_for(self._emptied.wait(), self._patience)
            except TimeoutError:
                raise Cancelled(
                    f"the read ended, since the client left its rows waiting for {self._patience:g} seconds",
                    hint="Fetch without long pauses, or read the table in parts, with WHERE.",
                ) from None

    def end(self, error: Exception | None = None) -> None:
        """The error comes after the rows that were put."""
        self._has_ended, self._error = True, error
        self._filled.set()

    async def take(self, most: int) -> wire.Run:
        """At most so many rows, and none only at the end."""
        if not self._begun_rows and not await self._begin_next():
            return wire.Run(b"", 0)
        start, rows = self._begun_at, min(most, self._begun_rows)
        self._begun_rows -= rows
        self._begun_at = wire.after(self._begun, start, rows) if self._begun_rows else len(self._begun)
        return wire.Run(self._begun[start : self._begun_at], rows)

    async def _begin_next(self) -> bool:
        while not self._stored and not self._has_ended:
            self._filled.clear()
            await self._filled.wait()
        if not self._stored:
            self.close(self._error)
            if self._error:
                raise self._error
            return False
        stored = self._stored.popleft()
        self._file.seek(stored.offset)
        self._begun, self._begun_at, self._begun_rows = self._file.read(stored.size), 0, stored.rows
        self._backlog -= stored.size
        self._emptied.set()
        return True

    def close(self, error: Exception | None) -> None:
        """Drops the rows. The error is for whoever takes more."""
        self._stored.clear()
        self._begun, self._begun_rows = b"", 0
        self.end(error)
        with suppress(OSError):  # It writes out its buffer first.
            self._file.close()
