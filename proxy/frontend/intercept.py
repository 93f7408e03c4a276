"""Hand a Bind whose statement reads declared tables to the engine, and bind the portal to its response."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic

from pgveil.engine.prepare import Caller, prepare
from pgveil.engine.refusals import UNKNOWN_NAME
from pgveil.engine.respond import respond
from pgveil.engine.source import Source
from pgveil.engine.turns import in_turn
from pgveil.model.errors import ClientError
from pgveil.proxy.stage.follower import Follower
from pgveil.proxy.stage.probe import Probe
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.stage.workspaces import Workspaces
from pgveil.proxy.stream.portals import Portals
from pgveil.proxy.wire import messages as wire
from pgveil.rewriter.query import Request
from pgveil.rewriter.syntax.delivery import Streaming, streaming
from pgveil.rewriter.syntax.statements import Statement


class Interceptor:
    def __init__(
        self,
        analyst: str,
        address: str,
        relay: Relay,
        source: Source,
        follower: Follower,
        workspaces: Workspaces,
        portals: Portals,
    ) -> None:
        self._analyst, self._address = analyst, address
        self._relay, self._source, self._follower = relay, source, follower
        self._workspaces, self.portals = workspaces, portals
        self._cancelled: asyncio.Future[None] | None = None
        self.on_tables: Callable[[Collection[str]], None] = lambda _: None  # For the log.
        relay.on_cancel_backend = follower.stage.pass_on_interrupt

    def wants(self, statement: Statement) -> bool:
        """Not a security boundary: a statement that wrongly goes to the stage finds no data there."""
        if self.portals.concern(statement):
            return True
        declared = self._follower.catalog.bare_names
        # Any other name could be one of the analyst's own, which never start with pg_.
        return bool(statement.executes) or any(
            name in declared or not name.startswith("pg_") for name in statement.reads
        )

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

    async def bind(self, statement: Statement, bind: wire.Bind, *, keep: bytes = b"") -> str | None:
        """Returns what must run right after the portal has, if anything."""
        try:
            return await self._bind(statement, bind, keep)
        except ClientError as refusal:
            self.note_refusal(statement.text.strip(), refusal, statement.relations)
            raise
        finally:
            self.on_tables(statement.relations.intersection(self._follower.catalog.bare_names))

    async def _bind(self, statement: Statement, bind: wire.Bind, keep: bytes) -> str | None:
        if self.portals.concern(statement) and self.portals.follow(statement, bind, keep):
            return None
        policy, catalog = self._follower.current()
        probe = Probe(self._relay, bind, self._follower.stage)
        caller = Caller(self._analyst, self._address, probe)
        asked = await self._with_small_counts(statement, probe)
        private = await prepare(asked, caller, policy, catalog, self._source.database)
        if private is None or await self._is_skipped(statement, private.request):
            self._relay.send(bind.encode(), keep=keep)
            return None
        if private.timeout:
            self._relay.deadline = probe.began + private.timeout
            private = replace(private, timeout=self._relay.deadline - monotonic())
        await self._rehearse(statement, private.request, probe)
        way = streaming(statement.tree) if self.portals.has_room else Streaming.NEVER
        with self._cancellable() as cancelled:
            response = await respond(private, self._source, probe, cancelled, way)
        if response.sizes:
            await self._workspaces.keep_sizes(self._analyst, response.sizes)
        if response.notice:
            self._relay.notify(response.notice)
        probe.bind_to(response.sql, keep=keep)
        if response.streamed:
            await self._relay.confirm()
            self._relay.deadline = None  # Each fetch has a timeout of its own.
            self.portals.open(statement, bind, private, response.streamed, probe.column_names)
        return response.sealing.sql(f"({private.request.made_table})::regclass") if response.sealing else None

    async def stream(self, portal: bytes, most: int) -> None:
        """Execute one of `portals`."""
        with self._cancellable() as cancelled:
            await self.portals.execute(portal, most, cancelled)

    @contextmanager
    def _cancellable(self) -> Iterator[asyncio.Future[None]]:
        self._cancelled = asyncio.get_running_loop().create_future()
        self._follower.stage.interruptions[self._relay.pid] = self.cancel
        try:
            yield self._cancelled
        finally:
            self._cancelled = None
            del self._follower.stage.interruptions[self._relay.pid]

    async def _with_small_counts(self, statement: Statement, probe: Probe) -> Statement:
        """A LIMIT of 0 or 1 asks only for the columns, also when it is bound as a parameter."""
        if not (numbers := statement.bound_counts):
            return statement
        await probe.session_state((), ())
        query = f"SELECT {', '.join(f'${number}' for number in numbers)}"
        (values,) = await probe.evaluate(query, len(numbers), 1)
        small = {
            number: int(value) for number, value in zip(numbers, values, strict=True) if value in (b"0", b"1")
        }
        return (
            await in_turn(self._analyst, statement.with_counts, small) if numbers[0] in small else statement
        )

    async def _is_skipped(self, statement: Statement, request: Request) -> bool:
        """Whether it is a CREATE TABLE IF NOT EXISTS of one that does."""
        return statement.tree.create_table_as_stmt.if_not_exists and (
            await self._relay.ask(f"SELECT pg_catalog.to_regclass({request.made_table})") is not None
        )

    async def _rehearse(self, statement: Statement, request: Request, probe: Probe) -> None:
        """The charge is made at Bind, but PostgreSQL checks what is around a query only when it runs."""
        if request.saves:
            await probe.run(f"{request.wrap(request.text or '')} WITH NO DATA")
            made = await self._relay.ask(f"SELECT {request.made_table}") or b""
            await probe.run(f"DROP TABLE {made.decode(self._relay.codec)}")
        elif request.text and not request.inserts:
            for sql in await in_turn(self._analyst, statement.rehearsal, probe.column_names):
                await probe.run(sql)
