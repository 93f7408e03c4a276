"""Accept connections, log them in, and keep track of them until they end."""

import asyncio
import logging
import resource
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from pgveil.engine.source import DRIVER_ERRORS, Source, open_source
from pgveil.model.errors import ClientError, SetupError
from pgveil.model.policy import Policy, Preferences
from pgveil.proxy import limits
from pgveil.proxy.frontend.intercept import Interceptor
from pgveil.proxy.frontend.listener import BACKLOG, Listener
from pgveil.proxy.frontend.login import CancelRequest, Startup, authenticate, greet
from pgveil.proxy.frontend.parser import isolated_parser
from pgveil.proxy.frontend.session import ClientSession
from pgveil.proxy.frontend.throttle import Throttle
from pgveil.proxy.frontend.watchdog import watch
from pgveil.proxy.stage.client import StageClient
from pgveil.proxy.stage.follower import Follower
from pgveil.proxy.stage.relay import Relay
from pgveil.proxy.stage.stage import Stage
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel

log = logging.getLogger(__name__)

_REFRESH_PATIENCE = 5  # A stuck source must not keep analysts from logging in, to be told of it.


@dataclass(frozen=True, slots=True)
class Service:
    dsn: str
    replicas: Sequence[str]
    listener: Listener


@dataclass(slots=True)
class _ClientConnection:
    client: Channel
    task: "asyncio.Task[None]"
    analyst: str | None = None

    def end(self, reason: str, sqlstate: str = "57P01") -> None:
        if not self.task.cancelling():
            error = ClientError(f"terminating connection because {reason}", sqlstate=sqlstate)
            self.client.send(wire.error(error, severity="FATAL"))
            self.task.cancel()

    def hang_up(self) -> None:
        if not self.task.cancelling():
            self.task.cancel()


class _Server:
    def __init__(self, listener: Listener, source: Source, stage: StageClient, follower: Follower) -> None:
        self._listener, self._source, self._stage, self._follower = listener, source, stage, follower
        self._connections: dict[Channel, _ClientConnection] = {}
        self._logging_in: dict[Channel, str] = {}  # Their addresses, oldest first.
        self._cancel_keys: dict[bytes, Callable[[], Coroutine[None, None, None]]] = {}
        self._throttle = Throttle()
        self._cancelling: set[asyncio.Task[None]] = set()
        follower.on_change, stage.on_cancel = self._end_dropped_analysts, self._cancel_for_another_worker

    def accept(self, client: Channel) -> None:
        if len(self._logging_in) >= limits.MAX_LOGGING_IN:
            self._make_room()
        task = asyncio.create_task(self._attend(client))
        connection = self._connections[client] = _ClientConnection(client, task)
        self._logging_in[client], client.on_close = client.peer, connection.hang_up

        def forget(_: object) -> None:
            del self._connections[client]
            self._logging_in.pop(client, None)
            client.close()

        task.add_done_callback(forget)

    async def close(self) -> None:
        connections = list(self._connections.values())
        for connection in connections:
            connection.end("pgveil is shutting down")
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

    async def _attend(self, client: Channel) -> None:
        try:
            async with asyncio.timeout(limits.LOGIN_SECONDS):
                greeting = await greet(client, self._listener.tls)
                if isinstance(greeting, CancelRequest):
                    if cancel := self._cancel_keys.get(greeting.key):
                        await cancel()
                    else:
                        await self._stage.pass_on_cancel(greeting.key)
                    return
                await self._log_in(client, greeting)
            await self._serve(client, greeting)
        except ClientError as error:
            client.send(wire.error(error, severity="FATAL"))
        except TimeoutError:
            late = ClientError(f"logging in took more than {limits.LOGIN_SECONDS} seconds", sqlstate="57014")
            client.send(wire.error(late, severity="FATAL"))
        except OSError:
            pass  # One side has gone.

    async def _log_in(self, client: Channel, startup: Startup) -> None:
        if self._listener.needs_tls and not startup.tls:
            raise ClientError("this pgveil accepts only TLS", hint="Set sslmode=require.", sqlstate="28000")
        with suppress(TimeoutError):  # A new analyst or password works at once.
            async with asyncio.timeout(_REFRESH_PATIENCE):
                await self._follower.refresh()
        await authenticate(client, startup, self._follower.policy, self._throttle)
        if startup.database != (served := self._source.database.name):
            missing = f'database "{startup.database}" does not exist'
            raise ClientError(missing, hint=f'This pgveil serves "{served}".', sqlstate="3D000")
        del self._logging_in[client]
        self._connections[client].analyst, client.max_message = startup.user, limits.MAX_MESSAGE

    async def _serve(self, client: Channel, startup: Startup) -> None:
        connection, stage, secret = (
            self._connections[client],
            await self._stage.connect(),
            secrets.token_bytes(4),
        )
        relay, stage_key, key = Relay(client, stage), b"", b""
        interceptor = Interceptor(startup.user, client.peer, relay, self._source, self._follower)
        session = ClientSession(startup.user, client, relay, interceptor)

        async def cancel() -> None:
            if not interceptor.cancel():
                await self._stage.cancel(stage_key)

        watchdog = asyncio.create_task(watch(session, relay, cancel, connection.end))
        try:
            stage_key = await relay.open(wire.startup(self._with_defaults(startup)), secret)
            key, stage.on_close = stage_key[:4] + secret, connection.hang_up
            self._cancel_keys[key] = cancel
            await session.run()
        finally:
            watchdog.cancel()
            self._cancel_keys.pop(key, None)
            relay.pass_on_last_words()
            stage.close()
            if relay.is_waiting:
                await self._stage.terminate(stage_key)

    def _with_defaults(self, startup: Startup) -> dict[bytes, bytes]:
        """Ours come first, so that the client's own win. RESET goes back to them."""
        chosen = self._follower.policy.preferences.get(startup.user, Preferences())
        ours = f"-c pgveil.epsilon={chosen.epsilon} -c pgveil.rough_figures={chosen.rough_figures} "
        options = ours.encode() + startup.parameters.get(b"options", b"")
        return {**startup.parameters, b"options": options}


async def serve(
    service: Service, on_ready: Callable[[StageClient], None], stage_socket: Path | None = None
) -> None:
    """Runs until cancelled, and then leaves nothing behind. It starts a stage, unless it is given one."""
    _allow_many_sockets()
    sys.setswitchinterval(0.001)  # The event loop waits this long for a busy thread, at each system call.
    async with AsyncExitStack() as stack:
        stack.enter_context(isolated_parser())
        source = await stack.enter_async_context(open_source(service.dsn, service.replicas))
        stage = StageClient(source.database.name, stage_socket) if stage_socket else Stage(source.database)
        await stack.enter_async_context(stage)
        try:
            follower = Follower(source, stage, await source.policy())
            await follower.catch_up()
        except DRIVER_ERRORS as error:
            raise SetupError(f"cannot load the policy: {error}") from None
        server = _Server(service.listener, source, stage, follower)
        accepting = await asyncio.get_running_loop().create_server(
            lambda: Channel(limits.MAX_LOGIN_MESSAGE, server.accept),
            sock=service.listener.socket,
            backlog=BACKLOG,
        )
        stack.push_async_callback(server.close)
        stack.callback(accepting.close)
        on_ready(stage)
        await follower.follow()


def _allow_many_sockets() -> None:
    """The usual limit of 1,024 files is less than our own limits need."""
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(4096, ceiling)), ceiling))
