"""A session's connection to the stage. Each message sent there awaits a reply, to relay or to keep."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from pgveil.model.errors import Cancelled, ClientError, ProtocolViolation, TooLarge
from pgveil.proxy import limits
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel, Oversize

HIDDEN = b"pgveil hidden"  # The name of our own statement and portal.

# By the kind of a message, the kinds that can end its reply.
_ENDINGS = {b"P": b"1", b"B": b"2", b"C": b"3", b"D": b"Tn", b"E": b"CIs", b"S": b"Z", b"Q": b"Z"}
_ALL_BUT_ERRORS = b"123tTnDCIsNHdc"
_SEND_AHEAD = 2**20
_CANCEL_BACKEND = b"\0CPV002\0"  # The SQLSTATE of pgveil.tell_of_cancel, in sql/stage.sql.
_TIMED_OUT = Cancelled("canceling statement due to statement timeout", hint="A charge that was made stays.")


class AlreadyReported(Exception):
    """The stage raised an error, and the client has it."""


class Overflow(TooLarge):
    """The stage has sent more than we will hold. It cannot be told to take it back, so the session ends."""


@dataclass(slots=True)
class _Reply:
    endings: bytes
    keep: bytes  # The kinds that the client does not see.
    offset: int | None  # Of the statement in the client's text. None: the text is ours.
    undo: Callable[[], object] | None
    on_error: Callable[[ClientError], None] | None
    refusal: ClientError | None = None
    kept: list[bytes] = field(default_factory=list)
    kept_bytes: int = 0


class Relay:
    def __init__(self, client: Channel, stage: Channel) -> None:
        self._client, self._stage = client, stage
        self._replies: deque[_Reply] = deque()
        self._status: dict[bytes, bytes] = {}
        self._unsettled_bytes = 0
        self.cancelled_for: Cancelled | None = None  # Our own reason, for the next cancellation.
        self.on_error: Callable[[ClientError], None] | None = None  # For the messages sent from now on.
        self.before_idle: Callable[[], Awaitable[None]] | None = None  # Once, when the transaction is over.
        self.on_cancel_backend: Callable[[int], Awaitable[None]] | None = None  # Gets the session's pid.
        self.on_idle: Callable[[], None] = lambda: None  # Whenever a transaction is over.
        self.cancel_stage: Callable[[], Awaitable[None]] | None = None
        # Of the client's current statement. The stage's own timer starts again after each hidden one.
        self.deadline: float | None = None
        self.pid = 0
        self.changes = 0  # Statements, errors and ends of transactions: all that can spoil a portal.
        self.failed = False  # After an error the stage skips everything up to the next Sync.
        self.in_transaction = False  # As of the last ReadyForQuery.

    async def open(self, startup: bytes, secret: bytes) -> bytes:
        """Log in, and tell the client our secret in place of the stage's. Returns the stage's cancel key."""
        self._stage.send(startup)
        self._stage.flush()
        key = b""
        while (kind := (message := await self._stage.receive())[:1]) != b"Z":
            if kind == b"K":
                key, message = message[5:], wire.message(b"K", message[5:9], secret)
                self.pid = int.from_bytes(key[:4])
            self._note(message)
            self._client.send(message)
        self._client.send(message)
        return key

    @property
    def is_waiting(self) -> bool:
        return bool(self._replies)

    @property
    def is_crowded(self) -> bool:
        return self._unsettled_bytes > _SEND_AHEAD

    @property
    def codec(self) -> str:
        """The encoding of the client's text. SQL_ASCII means that it is not converted."""
        encoding = self._status[b"client_encoding"]
        return wire.python_codec(
            (self._status[b"server_encoding"] if encoding == b"SQL_ASCII" else encoding).decode()
        )

    def send(
        self,
        message: bytes,
        *,
        keep: bytes = b"",
        offset: int | None = 0,
        undo: Callable[[], object] | None = None,
    ) -> list[bytes]:
        """Queue a message. The list fills with the kept parts of its reply. `undo` runs if it fails."""
        self._replies.append(reply := _Reply(_ENDINGS[message[:1]], keep, offset, undo, self.on_error))
        self._stage.send(message)
        self._unsettled_bytes += len(message)
        if self.deadline and message[:1] == b"E":  # Or a pipeline's next statement would hold back its end.
            self._stage.send(wire.FLUSH)
        if message == wire.SYNC:
            self.failed = False
        elif message[:1] in b"EQ":
            self.changes += 1
        return reply.kept

    def send_hidden(self, message: bytes, refusal: ClientError | None = None) -> list[bytes]:
        """If it fails, the client gets `refusal` in place of the stage's error."""
        kept = self.send(message, keep=_ALL_BUT_ERRORS, offset=None)
        self._replies[-1].refusal = refusal
        return kept

    def run_hidden(self, sql: bytes) -> list[bytes]:
        for message in (
            wire.close(b"S", HIDDEN),
            wire.parse(HIDDEN, sql),
            wire.Bind(HIDDEN, HIDDEN).encode(),
        ):
            self.send_hidden(message)
        reply = self.send_hidden(wire.execute(HIDDEN))
        self.send_hidden(wire.close(b"P", HIDDEN))
        return reply

    async def ask(self, sql: str) -> bytes | None:
        """The first value that a hidden statement gives."""
        reply = self.run_hidden(sql.encode(self.codec))
        await self.confirm()
        return next((wire.values(message)[0] for message in reply if message[:1] == b"D"), None)

    async def reread_encoding(self) -> None:
        """The stage reports a change only when it is next ready for a query."""
        self._status[b"client_encoding"] = await self.ask("SHOW client_encoding") or b""

    def refuse(self, refusal: ClientError) -> None:
        """Make the stage fail, so that the transaction does too, and put our words on its error."""
        if not self.is_waiting:
            self.deadline = None
        self.send_hidden(wire.parse(HIDDEN, b"refused"), refusal)

    def notify(self, text: str) -> None:
        """Requires: nothing is awaited, or the notice would overtake it."""
        self._client.send(wire.notice(text, self.codec))

    async def settle(self) -> None:
        """Wait for every reply."""
        if self._replies and self._replies[-1].endings != b"Z":
            self._stage.send(wire.FLUSH)
        self._stage.flush()
        self._unsettled_bytes = 0
        try:
            while self._replies:
                if (message := self._stage.poll()) is None:
                    await self._client.drain()
                    message = await self._receive()
                await self._take(message)
        except Oversize as error:
            raise Overflow(error.message, hint=error.hint) from None

    async def _receive(self) -> bytes:
        if self.deadline and self.cancel_stage:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.deadline - monotonic()):
                    return await self._stage.receive()
            self.deadline, self.cancelled_for = None, _TIMED_OUT
            await self.cancel_stage()
        return await self._stage.receive()

    async def _take(self, message: bytes) -> None:
        if message[:1] == b"N" and _CANCEL_BACKEND in message and self.on_cancel_backend:
            await self.on_cancel_backend(int(wire.read_error(message, "ascii").message))
            return
        if self.before_idle and message == wire.READY_AND_IDLE and b"Z" not in self._replies[0].keep:
            finish, self.before_idle = self.before_idle, None
            try:
                await finish()
            except ClientError as error:
                self._client.send(wire.error(error, self._codec_for_errors()))
        self._dispatch(message)
        if message[:1] == b"G":
            await self._copy_in()

    async def _copy_in(self) -> None:
        """Pass on the data of a COPY FROM. Requires: nothing but a Flush was sent after its Execute."""
        await self._client.drain()
        kind = b""
        while kind not in (b"c", b"f"):
            kind = (message := await self._client.receive())[:1]
            if kind not in b"dcfHS":
                raise ProtocolViolation(f"unexpected message type {kind[0]} during COPY from stdin")
            if kind not in b"HS":  # PostgreSQL ignores these two.
                self._stage.send(message)
                await self._stage.drain()
        self._stage.send(wire.FLUSH)
        self._stage.flush()

    async def confirm(self) -> None:
        """Settle, and raise if anything since the last Sync has failed."""
        await self.settle()
        if self.failed:
            raise AlreadyReported

    def pass_on_last_words(self) -> None:
        """The reason why the stage closed the connection, if it gave one."""
        with suppress(Oversize):
            while message := self._stage.poll():
                if message[:1] == b"E":
                    self._client.send(message)

    def _dispatch(self, message: bytes) -> None:
        kind, reply = message[:1], self._replies[0]
        if kind == b"E":
            self._fail(message, reply)
            return
        if kind in b"SZ":
            self._note(message)
        if kind in reply.keep:
            reply.kept.append(message)
            reply.kept_bytes += len(message)
            if reply.kept_bytes > limits.MAX_KEPT_BYTES:
                raise Overflow(
                    "a subquery that pgveil must compute first is too large", hint="Ask for less at once."
                )
        elif kind in wire.ROW_KINDS:
            self._client.send(message + self._stage.poll_run(kind).messages)
        else:
            self._client.send(message)
        if kind in reply.endings:
            self._replies.popleft()
            if kind in b"CIsZ" and reply.offset is not None:
                self._end_statement()

    def _end_statement(self) -> None:
        self.deadline = None
        if self.cancelled_for is _TIMED_OUT:
            self.cancelled_for = None

    def _note(self, message: bytes) -> None:
        if message[:1] == b"S":
            reader = wire.BodyReader(message)
            name = reader.string()
            self._status[name] = reader.string()
        elif message[:1] == b"Z":
            self.in_transaction = message[5:] != b"I"
            if not self.in_transaction:
                self.changes += 1
                self.on_idle()

    def _fail(self, error: bytes, reply: _Reply) -> None:
        self.changes += 1
        refusal = reply.refusal
        if reply.on_error and not refusal:
            reply.on_error(wire.read_error(error, self._codec_for_errors()))
        if self.cancelled_for and (isinstance(refusal, Cancelled) or b"\0C57014\0" in error):
            refusal, self.cancelled_for = self.cancelled_for, None
        if refusal:
            error = wire.error(refusal, self._codec_for_errors())
        elif reply.offset != 0:
            error = wire.move_position(error, reply.offset)
        self._client.send(error)
        self._end_statement()
        skipped = []
        while self._replies and self._replies[0].endings != b"Z":
            skipped.append(self._replies.popleft())
        for each in reversed(skipped):
            if each.undo:
                each.undo()
        self.failed = not self._replies

    def _codec_for_errors(self) -> str:
        try:
            return self.codec
        except ClientError:
            return "ascii"
