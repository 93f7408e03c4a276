"""Hand a Bind whose statement reads declared tables to the engine, and bind the portal to its response."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence

from pgveil.engine.prepare import Caller, prepare
from pgveil.engine.refusals import UNKNOWN_NAME
from pgveil.engine.respond import respond
from pgveil.engine.source import Source
from pgveil.model.errors import ClientError
from pgveil.proxy.stage.follower import Follower
from pgveil.proxy.stage.probe import Probe
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.wire import messages as wire
from pgveil.rewriter.syntax.statements import Statement


class Interceptor:
    def __init__(self, analyst: str, address: str, relay: Relay, source: Source, follower: Follower) -> None:
        self._analyst, self._address = analyst, address
        self._relay, self._source, self._follower = relay, source, follower
        self._cancelled: asyncio.Future[None] | None = None
        self.on_tables: Callable[[Collection[str]], None] = lambda _: None  # For the log.

    def wants(self, statement: Statement) -> bool:
        """Not a security boundary: a statement that wrongly goes to the stage finds no data there."""
        names_one = not statement.relations.isdisjoint(self._follower.catalog.bare_names)
        return bool(statement.executes) or (names_one and not statement.prepares)

    def cancel(self) -> bool:
        """Stop waiting for the source. False if it is the stage that is working."""
        if self._cancelled is None or self._relay.is_waiting:
            return False
        if not self._cancelled.done():
            self._cancelled.set_result(None)
        return True

    def note_refusal(self, sql: str, refusal: ClientError, relations: Iterable[str] = ()) -> None:
        self._source.refusals.note(self._analyst, self._address, sql, refusal, relations)

    def note_stage_error(self, statements: Sequence[Statement], error: ClientError) -> None:
        """To the stage, a hidden column or an undeclared table is just a name that it does not know."""
        if error.sqlstate in UNKNOWN_NAME:
            sql = "; ".join(statement.text.strip() for statement in statements)
            self.note_refusal(sql, error, {name for statement in statements for name in statement.relations})

    async def bind(self, statement: Statement, bind: wire.Bind, *, keep: bytes = b"") -> None:
        try:
            await self._bind(statement, bind, keep)
        except ClientError as refusal:
            self.note_refusal(statement.text.strip(), refusal, statement.relations)
            raise
        finally:
            self.on_tables(statement.relations.intersection(self._follower.catalog.bare_names))

    async def _bind(self, statement: Statement, bind: wire.Bind, keep: bytes) -> None:
        policy, catalog = self._follower.current()
        probe = Probe(self._relay, bind, self._follower.stage)
        caller = Caller(self._analyst, self._address, probe)
        private = await prepare(statement, caller, policy, catalog, self._source.database)
        if private is None:
            self._relay.send(bind.encode(), keep=keep)
            return
        self._cancelled = asyncio.get_running_loop().create_future()
        try:
            response = await respond(private, self._source, probe, self._cancelled)
        finally:
            self._cancelled = None
        if response.notice:
            self._relay.notify(response.notice)
        probe.bind_to(response.sql, keep=keep)
