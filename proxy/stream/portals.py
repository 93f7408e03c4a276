"""A session's portals and cursors whose rows come straight from the source.

Each has a stand-in of the same name on the stage. So PostgreSQL still describes it, and decides how long it
lives and whether its transaction has failed. A stand-in that is run raises an error, so losing track of
one here cannot pass for an empty answer.
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from functools import partial

from postgast import pg_query_pb2 as pb

from pgveil.engine.respond import unless_ended
from pgveil.engine.source import Source
from pgveil.engine.statement import PrivateStatement
from pgveil.engine.streaming import Streamed
from pgveil.model.errors import Unsupported
from pgveil.proxy import limits
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.stream.feed import Feed, Order
from pgveil.proxy.stream.stream import OTHERWISE, Stream, only_forward
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel
from pgveil.rewriter.quoting import literal
from pgveil.rewriter.syntax.delivery import copy_options, fetched_span, is_binary
from pgveil.rewriter.syntax.statements import Statement

_ALL = sys.maxsize


@dataclass(slots=True)
class _Portal:
    stream: Stream
    owner: bytes  # The name of the portal or the cursor that the stream belongs to.
    formats: bytes
    fetch: pb.FetchStmt | None = None  # If it is a FETCH or a MOVE on that cursor.
    is_binary: bool = False  # If it is a BINARY cursor.
    span: range | None = None  # The rows that the FETCH has yet to give, once it has been run.
    empty_copy: str | None = None  # If it is a COPY: one without rows, for the stage to write its header.


class Portals:
    def __init__(self, client: Channel, relay: Relay, source: Source, seconds: float) -> None:
        """A stream may read the source for so many seconds."""
        self._client, self._relay, self._source, self._seconds = client, relay, source, seconds
        self._portals: dict[bytes, _Portal] = {}
        relay.on_idle = self.close_all

    def __contains__(self, name: bytes) -> bool:
        return name[: wire.NAME_BYTES] in self._portals

    @property
    def has_room(self) -> bool:
        feeds = {each.stream.feed for each in self._portals.values()}
        return sum(each.spool.is_open for each in feeds) < limits.MAX_STREAMS

    def open(
        self,
        statement: Statement,
        bind: wire.Bind,
        private: PrivateStatement,
        plan: Streamed,
        names: list[str],
    ) -> None:
        """Requires: the stage has bound the stand-in. `names` are the columns'."""
        name, formats, sql, empty_copy = bind.portal, wire.plain_formats(bind.result_formats), plan.sql, None
        binary = is_binary(statement.tree.declare_cursor_stmt)
        if statement.cursor:
            name, formats = self._name(statement.cursor), wire.BINARY if binary else wire.TEXT
        elif statement.tree.HasField("copy_stmt"):
            options = copy_options(statement.tree.copy_stmt) or {}
            sql = f"COPY ({sql}) TO STDOUT ({', '.join(map(' '.join, options.items()))})"
            (empty_copy,) = statement.rehearsal(names)
        order = Order(private, sql, plan.settings, self._relay.codec)
        stream = Stream(order, partial(Feed, self._source, order, seconds=self._seconds), formats)
        stream.checked_at = self._relay.changes
        self._portals[name[: wire.NAME_BYTES]] = _Portal(
            stream, name, formats, is_binary=binary, empty_copy=empty_copy
        )

    def concern(self, statement: Statement) -> bool:
        """Whether it names one of them."""
        if not self._portals:
            return False
        if statement.tree.HasField("close_portal_stmt") and not statement.cursor:
            return True
        return bool(statement.cursor) and self._name(statement.cursor) in self

    def is_binary(self, cursor: str) -> bool | None:
        """None if it is not one of them."""
        portal = self._portals.get(self._name(cursor))
        return None if portal is None else portal.is_binary

    def follow(self, statement: Statement, bind: wire.Bind, keep: bytes) -> bool:
        """Requires: `concern(statement)`. True if it was a FETCH or a MOVE, whose Bind has now been sent."""
        name = self._name(statement.cursor)
        if not statement.fetches:
            if name:
                self.close(name)
            else:
                self.close_all()
            return False
        stream, formats = self._portals[name].stream, wire.plain_formats(bind.result_formats)
        self._portals[bind.portal[: wire.NAME_BYTES]] = _Portal(
            stream, name, formats, statement.tree.fetch_stmt
        )
        self._relay.send(bind.encode(), keep=keep, undo=partial(self.close, bind.portal))
        return True

    def close(self, name: bytes) -> None:
        portal = self._portals.pop(name[: wire.NAME_BYTES], None)
        if portal and portal.fetch is None:
            portal.stream.feed.close()

    def close_all(self) -> None:
        for name in list(self._portals):
            self.close(name)

    async def execute(self, name: bytes, most: int, cancelled: asyncio.Future[None]) -> None:
        """`most` is the Execute's limit on rows, or 0."""
        portal = self._portals[name[: wire.NAME_BYTES]]
        if portal.stream.checked_at == self._relay.changes:
            await self._relay.confirm()  # A reply that is awaited may yet bring a change.
        if portal.stream.checked_at != self._relay.changes:
            await self._check(name, portal)
        try:
            work = self._copy(portal) if portal.empty_copy else self._rows(portal, most or _ALL)
            await unless_ended(work, portal.stream.timeout, cancelled)
        except Exception:
            portal.stream.feed.close()
            raise

    async def _check(self, name: bytes, portal: _Portal) -> None:
        """Have the stage raise its error, if it would not run the portal."""
        for each in {name, portal.owner}:
            self._relay.send_hidden(wire.describe(b"P", each))
        printing = portal.stream.order.statement.printing
        current = ", ".join(f"pg_catalog.current_setting({literal(each)})" for each in printing)
        reply = await self._relay.ask(f"SELECT pg_catalog.json_build_array(pgveil.timeout(), {current})")
        timeout, *settings = json.loads((reply or b"").decode(self._relay.codec))
        for (setting, before), now in zip(printing.items(), settings, strict=True):
            if now != before:
                raise Unsupported(f"{setting} has changed while rows are being streamed", hint=OTHERWISE)
        portal.stream.checked_at, portal.stream.timeout = self._relay.changes, timeout

    async def _rows(self, portal: _Portal, most: int) -> None:
        stream, fetch = portal.stream, portal.fetch
        if fetch is None:
            span, verb = range(stream.place, stream.place + _ALL), b"SELECT"
        else:
            span, verb = self._span(portal, fetch), b"MOVE" if fetch.ismove else b"FETCH"
        if verb == b"MOVE":
            client, most = None, _ALL
        else:
            client = self._client
            stream.use_formats(portal.formats)
        sent = await stream.send(span.start, min(most, span.stop - span.start), client)
        if fetch is None:
            stream.place += sent
        portal.span = span[sent:]
        self._client.send(wire.SUSPENDED if sent == most else wire.message(b"C", b"%b %d\0" % (verb, sent)))

    def _span(self, portal: _Portal, fetch: pb.FetchStmt) -> range:
        if portal.span is not None:
            return portal.span
        if (span := fetched_span(fetch, portal.stream.place)) is None:
            raise only_forward()
        portal.stream.place = span.stop
        return span

    async def _copy(self, portal: _Portal) -> None:
        assert portal.empty_copy is not None
        opening = self._relay.run_hidden(portal.empty_copy.encode(self._relay.codec))
        await self._relay.confirm()
        response, *header = (message for message in opening if message[:1] in b"Hd")
        self._client.send(response)
        if not wire.is_binary_copy(response):  # A binary one has its header from the source.
            for line in header:
                self._client.send(line)
        await portal.stream.send(0, _ALL, self._client)
        self._client.send(wire.COPY_DONE)
        self._client.send(portal.stream.feed.completion)
        portal.stream.feed.close()

    def _name(self, cursor: str) -> bytes:
        return cursor.encode(self._relay.codec)[: wire.NAME_BYTES]
