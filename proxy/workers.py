"""Further processes that share the proxy's port and its stage."""

import asyncio
import logging
import pickle
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pgveil.proxy.frontend.listener import Listener
from pgveil.proxy.frontend.login import Tls
from pgveil.proxy.server import Service, serve
from pgveil.proxy.stage.client import StageClient, StageGone

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1


async def keep_worker(command: Sequence[str], service: Service, stage: StageClient) -> None:
    """`command` runs `work`. Its orders go through a pipe, since the DSN can hold a password."""
    listener = service.listener
    while True:
        descriptor, tls = listener.socket.fileno(), listener.tls and listener.tls.files
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, pass_fds=[descriptor], start_new_session=True
        )
        try:
            assert worker.stdin
            worker.stdin.write(pickle.dumps((service.dsn, service.replicas, descriptor, tls, stage.socket)))
            worker.stdin.close()
            log.warning("a worker ended with status %d: starting a new one", await worker.wait())
        finally:
            with suppress(ProcessLookupError):
                worker.terminate()
            await worker.wait()
        await asyncio.sleep(_RESTART_SECONDS)


async def work() -> None:
    """Ends with the stage, and so also when the first process is killed outright."""
    dsn, replicas, descriptor, tls, stage_socket = pickle.load(sys.stdin.buffer)
    listener = Listener(socket.socket(fileno=descriptor), tls and Tls(*tls))
    try:
        await serve(Service(dsn, replicas, listener), lambda _: None, Path(stage_socket))
    except* (StageGone, ConnectionError, FileNotFoundError):
        pass
