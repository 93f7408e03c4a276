"""One analyst's connection: each message is relayed to the stage, intercepted or refused."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import dropwhile
from time import monotonic

from cachetools import LRUCache

from pgveil.engine import settings
from pgveil.engine.statement import REMEMBERED_STATEMENTS
from pgveil.engine.turns import in_turn
from pgveil.model.errors import ClientError, ProtocolViolation, TooDeep, Unsupported
from pgveil.proxy.frontend.implicit_block import ImplicitBlock
from pgveil.proxy.frontend.intercept import Interceptor
from pgveil.proxy.frontend.prepared import Prepared
from pgveil.proxy.frontend.setting_sources import shadowing
from pgveil.proxy.frontend.writing import Writer
from pgveil.proxy.stage.relay import AlreadyReported, Overflow, Relay
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel, Oversize
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.syntax.statements import Statement, split, without_passwords

log = logging.getLogger(__name__)

_UNNAMED = wire.Bind(b"", b"")
_IN_BINARY = _UNNAMED._replace(result_formats=wire.BINARY)
_LONGEST_REMEMBERED = 4000
_MOST_BOUND_WRITES = 100
_remembered: LRUCache[str, Sequence[Statement]] = LRUCache(REMEMBERED_STATEMENTS)


class ClientSession:
    def __init__(
        self, analyst: str, client: Channel, relay: Relay, interceptor: Interceptor, writer: Writer
    ) -> None:
        self._analyst, self._client, self._relay, self._interceptor = analyst, client, relay, interceptor
        self._writer, self._prepared, self._streamed = writer, Prepared(), interceptor.portals
        self._sequels: LRUCache[bytes, str] = LRUCache(_MOST_BOUND_WRITES)  # By the portal of each write.
        self.busy_since: float | None = None  # None while it waits for the client to send.

    async def run(self) -> None:
        while True:
            try:
                message = await self._receive()
            except Oversize as refusal:
                await self._refuse_unread(refusal)
                continue
            if message[:1] == b"X":
                await self._relay.settle()
                return
            if message[:1] == b"S" and message != wire.SYNC:
                raise ProtocolViolation("a Sync message has no body")
            if not self._relay.failed or message == wire.SYNC:
                await self._handle(message)

    async def _receive(self) -> bytes:
        if self._relay.is_crowded or (message := self._client.poll()) is None:
            await self._relay.settle()
            await self._client.drain()
            self.busy_since = None
            message = await self._client.receive()
        self.busy_since = monotonic()
        return message

    async def _refuse_unread(self, refusal: Oversize) -> None:
        if refusal.kind not in (b"Q", b"P", b"B"):
            raise refusal
        self._interceptor.note_refusal("", refusal)
        await self._relay.settle()
        if not self._relay.failed:
            self._relay.refuse(refusal)
            if refusal.kind == b"Q":
                self._relay.send(wire.SYNC)

    async def _handle(self, message: bytes) -> None:
        match message[:1]:
            case b"Q" | b"F":
                await self._query(message)
            case b"P":
                with self._refusing():
                    await self._parse(message)
            case b"B":
                with self._refusing():
                    await self._bind(message)
            case b"C" if message[5:6] == b"S":
                self._relay.send(message, undo=self._prepared.put(wire.BodyReader(message, 6).string(), None))
            case b"C":
                if message[5:6] == b"P":
                    self._streamed.close(wire.BodyReader(message, 6).string())
                self._relay.send(message)
            case b"E":
                await self._execute(message)
            case b"D" | b"S":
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
        except (ProtocolViolation, Overflow, ConnectionResetError):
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

    @contextmanager
    def _noting(self, sql: str) -> Iterator[None]:
        """For the refusals that come before the interceptor, which notes its own."""
        try:
            yield
        except ClientError as refusal:
            self._interceptor.note_refusal(without_passwords(sql.strip()), refusal)
            raise

    async def _parse(self, message: bytes) -> None:
        reader = wire.BodyReader(message)
        name, sql = reader.string(), reader.string()
        if not sql.isascii():
            await self._relay.confirm()  # An earlier statement of a pipeline may have changed the encoding.
        statements = await self._admit(sql)
        statement = next(iter(statements), None)
        if statement and name:
            with self._noting(statement.text):
                self._prepared.check_room(statement)
        changed = statements[0].for_stage if len(statements) == 1 else None
        if changed:
            message = wire.message(b"P", name, b"\0", self._encode(changed), b"\0", reader.rest())
        self._relay.send(message, offset=None if changed else 0, undo=self._prepared.put(name, statement))

    async def _bind(self, message: bytes) -> None:
        reader = wire.BodyReader(message)
        portal, sequel = reader.string(), None
        self._sequels.pop(portal, None)
        self._streamed.close(portal)
        statement = self._prepared.get(reader.string())
        if statement and (shadow := shadowing(statement)):
            self._relay.run_hidden(shadow)
        if statement:
            await self._before_write(statement)
        if statement and self._interceptor.wants(statement):
            sequel = await self._interceptor.bind(statement, wire.Bind.decode(message))
        else:
            self._relay.send(message, undo=self._forget(statement) if statement else None)
        if statement and statement.write:
            self._sequels[portal] = sequel or ""

    async def _execute(self, message: bytes) -> None:
        reader = wire.BodyReader(message)
        if (portal := reader.string()) in self._streamed:
            with self._refusing():
                await self._interceptor.stream(portal, max(0, int.from_bytes(reader.take(4), signed=True)))
            return
        self._relay.send(message)
        await self._after_execute(portal)

    async def _before_write(self, statement: Statement) -> None:
        if statement.write:
            with self._noting(statement.text):
                await self._writer.before(statement.write)

    async def _after_execute(self, portal: bytes) -> None:
        if (sequel := self._sequels.pop(portal, None)) is None:
            return
        if sequel:
            self._relay.run_hidden(sequel.encode(self._relay.codec))
        await self._relay.settle()  # In a COPY, the client's next messages are its data.

    async def _query(self, message: bytes) -> None:
        await self._relay.settle()
        if self._relay.failed:
            return
        self._prepared.put(b"", None)
        self._streamed.close(b"")
        block = ImplicitBlock(self._relay)
        with self._refusing():
            if message[:1] == b"F":
                raise Unsupported("fast-path function calls are not supported", hint="Use SELECT.")
            statements = await self._admit(sql := wire.BodyReader(message).string())
            if not statements:
                message = wire.query(b"")
            # The stage remembers a PREPARE by the whole text that it came in, and we must see if it fails.
            apart = any(each.manages_prepared or self._needs_more_than_relaying(each) for each in statements)
            if not statements or (_splits_alike(sql) and not apart):
                self._relay.send(message)
                return
            if len(statements) == 1:
                await self._run(statements[0])
            else:
                await self._run_all(statements, block)
        block.finish()

    def _needs_more_than_relaying(self, statement: Statement) -> bool:
        is_special = statement.write or statement.for_stage or shadowing(statement)
        return bool(is_special) or self._interceptor.wants(statement)

    async def _run_all(self, statements: Sequence[Statement], block: ImplicitBlock) -> None:
        # A write that is refused would take the queries before it along, so they must not be charged first.
        after_queries = next(dropwhile(lambda each: each.is_query, statements), None)
        if after_queries and after_queries is not statements[0]:
            await self._before_write(after_queries)
        for statement in statements:
            await block.before(statement)
            await self._run(statement, keep=b"N" if statement.control and block.is_open else b"")
            await block.after(statement)
            if statement.tree.variable_set_stmt.name.lower() == "client_encoding":
                await self._relay.reread_encoding()

    async def _run(self, statement: Statement, *, keep: bytes = b"") -> None:
        """Part of a simple query, through the extended protocol, with only a simple query's replies."""
        bind = _IN_BINARY if await self._is_binary(statement.fetches) else _UNNAMED
        sequel = None
        self._streamed.close(b"")
        await self._before_write(statement)
        parse = wire.parse(b"", self._encode(statement.for_stage or statement.text))
        self._relay.send(parse, keep=b"1", offset=None if statement.for_stage else statement.offset)
        if self._interceptor.wants(statement):
            sequel = await self._interceptor.bind(statement, bind, keep=b"2")
        else:
            self._relay.send(bind.encode(), keep=b"2", offset=statement.offset)
        self._relay.send(wire.describe(b"P", b""), keep=b"n")
        if b"" in self._streamed:
            await self._interceptor.stream(b"", 0)
            return
        self._relay.send(wire.execute(b""), keep=keep, offset=statement.offset, undo=self._forget(statement))
        if shadow := shadowing(statement):
            self._relay.run_hidden(shadow)
        if statement.write:
            self._sequels[b""] = sequel or ""
            await self._after_execute(b"")
            await self._relay.confirm()

    async def _is_binary(self, cursor: str) -> bool:
        """In a simple query the cursor decides the format, and in the extended protocol the Bind does."""
        if cursor and (is_binary := self._streamed.is_binary(cursor)) is not None:
            return is_binary
        query = f"SELECT is_binary FROM pg_catalog.pg_cursors WHERE name = {literal(cursor)}"
        return bool(cursor) and await self._relay.ask(query) == b"t"

    def _encode(self, sql: str) -> bytes:
        try:
            return sql.encode(self._relay.codec)
        except UnicodeEncodeError:
            raise _not_in_encoding() from None

    async def _admit(self, encoded: bytes) -> Sequence[Statement]:
        """The statements, if all of them are allowed."""
        try:
            sql = encoded.decode("ascii" if encoded.isascii() else self._relay.codec)
        except UnicodeDecodeError:
            raise _not_in_encoding() from None
        with self._noting(sql):
            if (statements := _remembered.get(sql)) is None:
                statements = await in_turn(self._analyst, split, sql)
                if len(sql) <= _LONGEST_REMEMBERED:
                    _remembered[sql] = statements
            for statement in statements:
                statement.check_allowed()
                if assignment := statement.assignment:
                    settings.check(*assignment)
        self._relay.on_error = partial(self._interceptor.note_stage_error, statements)
        return statements

    def _forget(self, statement: Statement) -> Callable[[], object] | None:
        return self._prepared.forget(statement, self._relay.codec) if statement.manages_prepared else None


def _not_in_encoding() -> ClientError:
    return ClientError(
        "the SQL is not valid in the client's encoding", hint="Check client_encoding.", sqlstate="22021"
    )


def _splits_alike(sql: bytes) -> bool:
    """Settings change how backslashes and other encodings are read, and so where a statement ends."""
    return b";" not in sql.rstrip(b"; \t\r\n") or (sql.isascii() and b"\\" not in sql)
