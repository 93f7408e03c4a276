"""Accept connections, log them in, and keep track of them until they end."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from time import monotonic

from pgveil.engine.source import Source
from pgveil.model.errors import ClientError
from pgveil.model.policy import Policy, Preferences
from pgveil.proxy import limits
from pgveil.proxy.frontend.admission import Admission
from pgveil.proxy.frontend.connection import Connection
from pgveil.proxy.frontend.intercept import Interceptor
from pgveil.proxy.frontend.listener import Listener
from pgveil.proxy.frontend.login import CancelRequest, Startup, authenticate, greet
from pgveil.proxy.frontend.meters import Meters
from pgveil.proxy.frontend.session import ClientSession
from pgveil.proxy.frontend.setting_sources import startup_options
from pgveil.proxy.frontend.throttle import Throttle
from pgveil.proxy.frontend.watchdog import watch_idleness, watch_statements
from pgveil.proxy.frontend.writing import Writer
from pgveil.proxy.limits import Limits
from pgveil.proxy.stage.follower import Follower
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.stage.workspaces import Workspaces
from pgveil.proxy.stream.portals import Portals
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel

_TRANSACTION_PATIENCE = 3  # While draining. Many drivers leave a transaction open for as long as they idle.
_DRAIN_POLL_SECONDS = 0.05
_SHUTTING_DOWN = "pgveil is shutting down"


class Acceptor:
    def __init__(self, listener: Listener, chosen: Limits, source: Source, follower: Follower) -> None:
        self._listener, self._limits, self._source, self._follower = listener, chosen, source, follower
        self._stage = stage = follower.stage
        self._connections: dict[Channel, Connection] = {}
        self._logging_in: dict[Channel, str] = {}  # Their addresses, oldest first.
        self._cancel_keys: dict[bytes, Callable[[], Coroutine[None, None, None]]] = {}
        self._throttle, self._admission = Throttle(), Admission(chosen, stage)
        self.workspaces = Workspaces(source.workspaces, stage)
        self._cancelling: set[asyncio.Task[None]] = set()
        self.meters, self.is_draining = Meters(), False
        follower.on_change, stage.on_cancel = self._end_dropped_analysts, self._cancel_for_another_worker

    def accept(self, client: Channel) -> None:
        if len(self._logging_in) >= limits.MAX_LOGGING_IN:
            self._make_room()
        connection = self._connections[client] = Connection(client, self.meters)
        connection.task = asyncio.create_task(self._attend(connection))
        self._logging_in[client], client.on_close = client.peer, connection.hang_up

        def forget(_: object) -> None:
            del self._connections[client]
            self._logging_in.pop(client, None)
            connection.close()

        connection.task.add_done_callback(forget)

    def count_by_state(self) -> dict[str, int]:
        counts = dict.fromkeys(("logging_in", "active", "idle", "idle_in_transaction"), 0)
        for connection in self._connections.values():
            if connection.activity is None:
                counts["logging_in"] += 1
            elif connection.idle_seconds is None:
                counts["active"] += 1
            else:
                counts["idle" if connection.activity.is_settled else "idle_in_transaction"] += 1
        return counts

    async def drain(self) -> None:
        """Let each session finish what it has begun, since an answer that is cut off has been paid for.

        Requires: `is_draining` is set, which keeps new sessions out.
        """
        deadline = monotonic() + self._limits.drain_timeout
        while monotonic() < deadline and (
            left := [each for each in self._connections.values() if each.analyst]
        ):
            for connection in left:
                # A client that sends one statement after another may never be idle when we look.
                connection.client.on_wait = partial(_end_if_finished, connection)
                _end_if_finished(connection)
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        connections = list(self._connections.values())
        for connection in connections:
            connection.end(_SHUTTING_DOWN)
        await asyncio.gather(*(connection.task for connection in connections), return_exceptions=True)

    def _make_room(self) -> None:
        """Turning the newcomer away would let a stranger's idle sockets keep everyone out."""
        ((busiest, _),) = Counter(self._logging_in.values()).most_common(1)
        oldest = next(client for client, address in self._logging_in.items() if address == busiest)
        del self._logging_in[oldest]
        self._connections[oldest].end("too many connections are waiting to log in", "53300")

    def _cancel_for_another_worker(self, key: bytes) -> None:
        if cancel := self._cancel_keys.get(key):
            self._cancelling.add(task := asyncio.create_task(cancel()))
            task.add_done_callback(self._cancelling.discard)

    def _end_dropped_analysts(self, policy: Policy) -> None:
        for connection in self._connections.values():
            if connection.analyst and connection.analyst not in policy.verifiers:
                connection.end("the steward has dropped this analyst")

    async def _attend(self, connection: Connection) -> None:
        try:
            async with asyncio.timeout(self._limits.login_timeout):
                greeting = await greet(connection.client, self._listener.tls)
                if isinstance(greeting, CancelRequest):
                    if cancel := self._cancel_keys.get(greeting.key):
                        await cancel()
                    else:
                        await self._stage.pass_on_cancel(greeting.key)
                    return
                await self._log_in(connection, greeting)
            async with self.workspaces.open(greeting.user):
                await self._serve(connection, greeting)
        except ClientError as error:
            connection.fail(error)
        except TimeoutError:
            late = f"logging in took more than {self._limits.login_timeout:g} seconds"
            connection.fail(ClientError(late, sqlstate="57014"))
        except OSError:
            pass  # One side has gone.

    async def _log_in(self, connection: Connection, startup: Startup) -> None:
        if self.is_draining:
            raise ClientError(_SHUTTING_DOWN, hint="Try again.", sqlstate="57P03")
        if self._listener.needs_tls and not startup.tls:
            raise ClientError("this pgveil accepts only TLS", hint="Set sslmode=require.", sqlstate="28000")
        client, policy = connection.client, await self._follower.policy_for_login()
        connection.claims_to_be = startup.user if startup.user in policy.verifiers else None
        await authenticate(client, startup, policy, self._throttle)
        if startup.database != (served := self._source.database.name):
            missing = f'database "{startup.database}" does not exist'
            raise ClientError(missing, hint=f'This pgveil serves "{served}".', sqlstate="3D000")
        del self._logging_in[client]
        connection.analyst, client.max_message = startup.user, limits.MAX_MESSAGE

    async def _serve(self, connection: Connection, startup: Startup) -> None:
        secret = secrets.token_bytes(4)
        async with AsyncExitStack() as afterwards:
            async with self._admission.admit(startup.user):
                stage = await self._stage.connect()
                afterwards.callback(stage.close)
                relay = Relay(connection.client, stage)
                connection.client.on_send = connection.note_opening
                stage_key = await relay.open(wire.startup(self._with_defaults(startup)), secret)
            stage.on_close = connection.hang_up
            afterwards.push_async_callback(self._leave_stage, stage, relay, stage_key)
            await self._run_session(connection, startup, relay, stage_key, stage_key[:4] + secret)

    async def _leave_stage(self, stage: Channel, relay: Relay, stage_key: bytes) -> None:
        relay.pass_on_last_words()
        stage.close()  # First, or its end would hang up on a client that has yet to be told why.
        if relay.is_waiting:
            await self._stage.terminate(stage_key)

    async def _run_session(
        self, connection: Connection, startup: Startup, relay: Relay, stage_key: bytes, client_key: bytes
    ) -> None:
        client = connection.client
        portals = Portals(client, relay, self._source, self._limits.statement_timeout)
        interceptor = Interceptor(
            startup.user, client.peer, relay, self._source, self._follower, self.workspaces, portals
        )
        interceptor.on_tables = connection.begin(startup.user, tls=bool(startup.tls)).note_tables
        writer = Writer(startup.user, relay, self.workspaces)
        session = ClientSession(startup.user, client, relay, interceptor, writer)

        relay.cancel_stage = lambda: self._stage.cancel(stage_key)

        async def cancel() -> None:
            if not interceptor.cancel():
                await self._stage.cancel(stage_key)

        watches = [watch_statements(connection, session, relay, cancel, self._limits.statement_timeout)]
        if self._limits.idle_timeout:
            watches.append(watch_idleness(connection, self._limits.idle_timeout))
        watchdogs = [asyncio.create_task(watch) for watch in watches]
        self._cancel_keys[client_key] = cancel
        try:
            await session.run()
        finally:
            portals.close_all()
            for watchdog in watchdogs:
                watchdog.cancel()
            del self._cancel_keys[client_key]

    def _with_defaults(self, startup: Startup) -> dict[bytes, bytes]:
        chosen = self._follower.policy.preferences.get(startup.user, Preferences())
        return {**startup.parameters, b"options": startup_options(chosen, startup.parameters)}


def _end_if_finished(connection: Connection) -> None:
    idle, activity = connection.idle_seconds, connection.activity
    if activity and idle is not None and (activity.is_settled or idle > _TRANSACTION_PATIENCE):
        connection.end(_SHUTTING_DOWN)
