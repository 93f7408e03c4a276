"""Accept connections, log them in, and keep track of them until they end."""

import asyncio
import ipaddress
import logging
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass

from pgveil.model.errors import ClientError, SetupError
from pgveil.model.policy import Policy, Preferences
from pgveil.proxy import wire
from pgveil.proxy.channel import Channel
from pgveil.proxy.cluster import SUPERUSER
from pgveil.proxy.follower import Follower
from pgveil.proxy.intercept import Interceptor
from pgveil.proxy.login import CancelRequest, Startup, Tls, authenticate, greet
from pgveil.proxy.relay import Relay
from pgveil.proxy.session import Session
from pgveil.proxy.source import DRIVER_ERRORS, Source, open_source
from pgveil.proxy.stage import Stage

log = logging.getLogger(__name__)

LOGIN_SECONDS = 60
MAX_LOGIN_MESSAGE = 10_000
MAX_MESSAGE = 2**24


class Listener:
    """A bound socket. Clients who come before the proxy is ready wait in its queue."""

    def __init__(self, host: str, port: int, tls: Tls | None) -> None:
        self.tls = tls
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            self.needs_tls = not ipaddress.ip_address(address[0]).is_loopback
            if self.needs_tls and not tls:
                raise SetupError(f"listening on {host}, beyond this machine, needs --tls-cert and --tls-key")
            self.socket = socket.create_server(address, family=family, backlog=512)
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (")[0]
            raise SetupError(
                f"cannot listen on {host}:{port}: {reason}; choose another with --listen"
            ) from None

    @property
    def address(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(slots=True)
class _Connection:
    client: Channel
    task: "asyncio.Task[None]"
    analyst: str | None = None

    def end(self, reason: str) -> None:
        self.client.send(wire.error(ClientError(reason, sqlstate="57P01"), severity="FATAL"))
        self.task.cancel()


class _Server:
    def __init__(self, listener: Listener, source: Source, stage: Stage, follower: Follower) -> None:
        self._listener, self._source, self._stage, self._follower = listener, source, stage, follower
        self._connections: dict[Channel, _Connection] = {}
        self._cancel_keys: dict[bytes, tuple[Interceptor, bytes]] = {}
        follower.on_change = self._end_dropped_analysts

    def accept(self, client: Channel) -> None:
        task = asyncio.create_task(self._attend(client))
        self._connections[client] = _Connection(client, task)
        client.on_close = task.cancel

        def forget(_: object) -> None:
            del self._connections[client]
            client.close()

        task.add_done_callback(forget)

    async def close(self) -> None:
        connections = list(self._connections.values())
        for connection in connections:
            connection.end("terminating connection because pgveil is shutting down")
        await asyncio.gather(*(connection.task for connection in connections), return_exceptions=True)

    def _end_dropped_analysts(self, policy: Policy) -> None:
        for connection in self._connections.values():
            if connection.analyst and connection.analyst not in policy.verifiers:
                connection.end("terminating connection because the steward has dropped this analyst")

    async def _attend(self, client: Channel) -> None:
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                greeting = await greet(client, self._listener.tls)
                if isinstance(greeting, CancelRequest):
                    await self._cancel(greeting.key)
                    return
                await self._log_in(client, greeting)
            await self._serve(client, greeting)
        except ClientError as error:
            client.send(wire.error(error, severity="FATAL"))
        except OSError:
            pass  # One side has gone, or took too long to log in.

    async def _log_in(self, client: Channel, startup: Startup) -> None:
        if self._listener.needs_tls and not startup.tls:
            raise ClientError("this pgveil accepts only TLS", hint="Set sslmode=require.", sqlstate="28000")
        await self._follower.refresh()  # A new analyst or password works at once.
        verifier = None if startup.user == SUPERUSER else self._follower.policy.verifiers.get(startup.user)
        await authenticate(client, startup, verifier)
        if startup.database != (served := self._source.database.name):
            missing = f'database "{startup.database}" does not exist'
            raise ClientError(missing, hint=f'This pgveil serves "{served}".', sqlstate="3D000")
        self._connections[client].analyst, client.max_message = startup.user, MAX_MESSAGE

    async def _serve(self, client: Channel, startup: Startup) -> None:
        stage, secret, key = await self._stage.connect(), secrets.token_bytes(4), b""
        relay = Relay(client, stage)
        interceptor = Interceptor(startup.user, client.peer, relay, self._source, self._follower)
        try:
            stage_key = await relay.open(wire.startup(self._with_defaults(startup)), secret)
            key = stage_key[:4] + secret
            self._cancel_keys[key], stage.on_close = (
                (interceptor, stage_key),
                self._connections[client].task.cancel,
            )
            await Session(client, relay, interceptor).run()
        finally:
            self._cancel_keys.pop(key, None)
            relay.pass_on_last_words()
            stage.close()

    def _with_defaults(self, startup: Startup) -> dict[bytes, bytes]:
        """Ours come first, so that the client's own win. RESET goes back to them."""
        epsilon = self._follower.policy.preferences.get(startup.user, Preferences()).epsilon
        options = f"-c pgveil.epsilon={epsilon} ".encode() + startup.parameters.get(b"options", b"")
        return {**startup.parameters, b"options": options}

    async def _cancel(self, key: bytes) -> None:
        if key in self._cancel_keys:
            interceptor, stage_key = self._cancel_keys[key]
            if not interceptor.cancel():
                await self._stage.cancel(stage_key)


async def serve(dsn: str, listener: Listener, on_ready: Callable[[], None]) -> None:
    """Runs until cancelled, and then leaves nothing behind."""
    async with open_source(dsn) as source, Stage(source.database) as stage:
        try:
            follower = Follower(source, stage, await source.policy())
            await follower.catch_up()
        except DRIVER_ERRORS as error:
            raise SetupError(f"cannot load the policy: {error}") from None
        server = _Server(listener, source, stage, follower)
        accepting = await asyncio.get_running_loop().create_server(
            lambda: Channel(MAX_LOGIN_MESSAGE, server.accept), sock=listener.socket, backlog=512
        )
        try:
            on_ready()
            await follower.follow()
        finally:
            accepting.close()
            await server.close()
