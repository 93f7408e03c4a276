"""One process of the proxy: its source, its stage and its listener, from start to stop."""

import asyncio
import gc
import logging
import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from pgveil.engine.source import DRIVER_ERRORS, open_source
from pgveil.model.errors import SetupError
from pgveil.model.status import StatusBoard
from pgveil.proxy import limits
from pgveil.proxy.frontend.acceptor import Acceptor
from pgveil.proxy.frontend.listener import BACKLOG, Listener
from pgveil.proxy.frontend.parser import isolated_parser
from pgveil.proxy.limits import Limits
from pgveil.proxy.monitor import Monitor
from pgveil.proxy.stage.client import StageClient
from pgveil.proxy.stage.follower import Follower
from pgveil.proxy.stage.stage import Stage
from pgveil.proxy.wire.channel import Channel

log = logging.getLogger(__name__)

_SPARE_FILES = 1024  # For the source, the parsers and Python.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@dataclass(frozen=True, slots=True)
class Service:
    dsn: str
    replicas: Sequence[str]
    shards: Sequence[str]
    listener: Listener
    limits: Limits
    board: StatusBoard


@dataclass(frozen=True, slots=True)
class Server:
    """A process that is ready."""

    stage: StageClient
    _acceptor: Acceptor
    _monitor: Monitor
    _accepting: asyncio.Server

    def stop_accepting(self) -> None:
        """Leave new connections to the other processes."""
        self._accepting.close()

    async def drain(self) -> None:
        """Returns when the sessions have ended, or at the drain timeout. Requests to cancel still work."""
        self._acceptor.is_draining = True
        self._monitor.report()
        await self._acceptor.drain()


async def serve(
    service: Service, on_ready: Callable[[Server], None], worker: int = 0, stage_socket: Path | None = None
) -> None:
    """Runs until cancelled, and then leaves nothing behind. It starts a stage, unless it is given one."""
    _allow_files(2 * service.limits.max_connections + limits.MAX_LOGGING_IN + _SPARE_FILES)
    sys.setswitchinterval(0.001)  # The event loop waits this long for a busy thread, at each system call.
    async with AsyncExitStack() as stack:
        stack.enter_context(isolated_parser())
        source = await stack.enter_async_context(
            open_source(service.dsn, service.replicas, service.limits.max_readers, service.shards)
        )
        database = source.database
        stage = StageClient(database.name, stage_socket) if stage_socket else Stage(database, service.limits)
        await stack.enter_async_context(stage)
        try:
            follower = Follower(source, stage, await source.policy())
            await follower.catch_up()
        except DRIVER_ERRORS as error:
            raise SetupError(f"cannot load the policy: {error}") from None
        acceptor = Acceptor(service.listener, service.limits, source, follower)
        accepting = await asyncio.get_running_loop().create_server(
            lambda: Channel(limits.MAX_LOGIN_MESSAGE, acceptor.accept),
            sock=service.listener.socket,
            backlog=BACKLOG,
        )
        stack.push_async_callback(acceptor.close)
        stack.callback(accepting.close)
        monitor = Monitor(service.board, worker, acceptor, follower, source)
        monitor.report()
        stack.callback(asyncio.create_task(monitor.run()).cancel)
        stack.callback(asyncio.create_task(acceptor.workspaces.follow()).cancel)
        _spare_the_collector()
        on_ready(Server(stage, acceptor, monitor, accepting))
        await follower.follow()


def _spare_the_collector() -> None:
    """It would search the modules again and again, and a statement's objects just before they are freed."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _allow_files(wanted: int) -> None:
    """The usual limit of 1,024 files is less than our own limits need."""
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if ceiling < wanted:
        log.warning("this process may open %d files, and --max-connections can need %d", ceiling, wanted)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(wanted, ceiling)), ceiling))
