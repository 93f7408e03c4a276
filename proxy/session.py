"""One analyst's connection: each message is relayed to the stage, intercepted or refused."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from pgveil.model.errors import ClientError, ProtocolViolation, TooDeep, Unsupported
from pgveil.proxy import settings, wire
from pgveil.proxy.channel import Channel
from pgveil.proxy.intercept import Interceptor
from pgveil.proxy.relay import AlreadyReported, Relay
from pgveil.rewriter.statements import Statement, split

log = logging.getLogger(__name__)

_UNNAMED = wire.Bind(b"", b"")
_NAME_BYTES = 63  # PostgreSQL tells statements apart by no more than this.


class Session:
    def __init__(self, client: Channel, relay: Relay, interceptor: Interceptor) -> None:
        self._client, self._relay, self._interceptor = client, relay, interceptor
        self._prepared: dict[bytes, Statement] = {}

    async def run(self) -> None:
        while True:
            if (message := self._client.poll()) is None:
                await self._relay.settle()
                await self._client.drain()
                message = await self._client.receive()
            if message[:1] == b"X":
                await self._relay.settle()
                return
            if not self._relay.failed or message == wire.SYNC:
                await self._handle(message)

    async def _handle(self, message: bytes) -> None:
        match message[:1]:
            case b"Q" | b"F":
                await self._query(message)
            case b"P":
                with self._refusing():
                    self._parse(message)
            case b"B":
                with self._refusing():
                    await self._bind(message)
            case b"C" if message[5:6] == b"S":
                self._relay.send(message, undo=self._remember(wire.Reader(message, 6).string(), None))
            case b"C" | b"D" | b"E" | b"S":
                self._relay.send(message)
            case b"H" | b"d" | b"c" | b"f":
                pass  # Replies are flushed whenever we wait. Stray COPY data is ignored, as by PostgreSQL.
            case kind:
                raise ProtocolViolation(f"invalid frontend message type {kind[0]}")

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """An error in here ends the statement, not the connection."""
        try:
            yield
        except AlreadyReported:
            pass
        except (ProtocolViolation, ConnectionResetError):
            raise
        except ClientError as refusal:
            self._relay.refuse(refusal)
        except RecursionError:
            self._relay.refuse(TooDeep("the query's CTEs and views nest too deeply", hint="Simplify it."))
        except Exception as fault:
            # The exception's own text could hold a private value.
            log.error(
                "internal error: %s\n%s", type(fault), "".join(traceback.format_tb(fault.__traceback__))
            )
            self._relay.refuse(ClientError("internal error in pgveil", hint="The proxy's log says where."))

    def _parse(self, message: bytes) -> None:
        reader = wire.Reader(message)
        name, statements = reader.string(), self._admit(reader.string())
        self._relay.send(message, undo=self._remember(name, statements[0] if statements else None))

    async def _bind(self, message: bytes) -> None:
        reader = wire.Reader(message)
        reader.string()
        statement = self._prepared.get(reader.string()[:_NAME_BYTES])
        if statement and self._interceptor.wants(statement):
            await self._intercept(statement, wire.Bind.decode(message))
        else:
            self._relay.send(message, undo=self._forget(statement) if statement else None)

    async def _intercept(self, statement: Statement, bind: wire.Bind, *, keep: bytes = b"") -> None:
        # The charge is made at Bind, but PostgreSQL checks a DECLARE or a COPY only when it runs.
        for sql in statement.rehearsal():
            self._relay.run_hidden(sql.encode(self._relay.codec))
        await self._interceptor.bind(statement, bind, keep=keep)

    async def _query(self, message: bytes) -> None:
        await self._relay.settle()
        if self._relay.failed:
            return
        self._prepared.pop(b"", None)
        wrapped = False
        with self._refusing():
            if message[:1] == b"F":
                raise Unsupported("fast-path function calls are not supported", hint="Use SELECT.")
            statements = self._admit(sql := wire.Reader(message).string())
            if not statements:
                message = wire.query(b"")
            # The stage remembers a PREPARE by the whole text that it came in, and we must see if it fails.
            apart = any(each.manages_prepared or self._interceptor.wants(each) for each in statements)
            if not statements or (_splits_alike(sql) and not apart):
                self._relay.send(message)
                return
            controlled = self._relay.in_transaction or any(each.controls_transaction for each in statements)
            if wrapped := len(statements) > 1 and not controlled:
                for step in (wire.parse(b"", b"BEGIN"), _UNNAMED.encode(), wire.execute(b"")):
                    self._relay.send_hidden(step)
            for statement, text in [(each, each.text.encode(self._relay.codec)) for each in statements]:
                await self._run(statement, text)
        self._relay.send(wire.SYNC, keep=b"Z" if wrapped else b"")
        if wrapped:
            self._relay.send(wire.query(b"COMMIT"), keep=b"C")  # After an error this rolls back.

    async def _run(self, statement: Statement, text: bytes) -> None:
        """Part of a simple query, through the extended protocol, with only a simple query's replies."""
        self._relay.send(wire.parse(b"", text), keep=b"1", offset=statement.offset)
        if self._interceptor.wants(statement):
            await self._intercept(statement, _UNNAMED, keep=b"2")
        else:
            self._relay.send(_UNNAMED.encode(), keep=b"2", offset=statement.offset)
        self._relay.send(wire.describe(b"P", b""), keep=b"n")
        self._relay.send(wire.execute(b""), offset=statement.offset, undo=self._forget(statement))

    def _admit(self, sql: bytes) -> Sequence[Statement]:
        """The statements, if all of them are allowed."""
        try:
            statements = split(sql.decode("ascii" if sql.isascii() else self._relay.codec))
        except UnicodeDecodeError:
            raise ClientError(
                "the SQL is not valid in the client's encoding",
                hint="Check client_encoding.",
                sqlstate="22021",
            ) from None
        for statement in statements:
            statement.check_allowed()
            if assignment := statement.assignment:
                settings.check(*assignment)
        return statements

    def _forget(self, statement: Statement) -> Callable[[], object] | None:
        """Drop the prepared statements that running this one drops. Returns the way back."""
        if not statement.manages_prepared:
            return None
        codec = self._relay.codec
        names = [name for name in self._prepared if statement.forgets(name.decode(codec, "replace"))]
        return partial(self._prepared.update, {name: self._prepared.pop(name) for name in names})

    def _remember(self, name: bytes, statement: Statement | None) -> Callable[[], object]:
        """Returns the way back, for when the stage does not follow."""
        name = name[:_NAME_BYTES]
        before = self._prepared.pop(name, None)
        if statement:
            self._prepared[name] = statement
        return partial(self._remember, name, before)


def _splits_alike(sql: bytes) -> bool:
    """Settings change how backslashes and other encodings are read, and so where a statement ends."""
    return b";" not in sql.rstrip(b"; \t\r\n") or (sql.isascii() and b"\\" not in sql)
