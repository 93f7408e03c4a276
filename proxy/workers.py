"""Further processes that share the proxy's port and its stage."""

import pickle
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pgveil.proxy.frontend.listener import Listener
from pgveil.proxy.frontend.login import Tls
from pgveil.proxy.server import Service, serve
from pgveil.proxy.stage.client import StageClient, StageGone


class WorkerOrders(NamedTuple):
    dsn: str
    replicas: Sequence[str]
    socket: int  # The descriptor of the listening one.
    tls_files: tuple[Path, Path] | None
    stage_socket: Path


def worker_orders(service: Service, stage: StageClient) -> WorkerOrders:
    listener = service.listener
    tls_files = listener.tls.files if listener.tls else None
    return WorkerOrders(service.dsn, service.replicas, listener.socket.fileno(), tls_files, stage.socket)


async def work() -> None:
    """Ends with the stage, and so also when the first process is killed outright."""
    orders: WorkerOrders = pickle.load(sys.stdin.buffer)
    listener = Listener(
        socket.socket(fileno=orders.socket), Tls(*orders.tls_files) if orders.tls_files else None
    )
    try:
        await serve(Service(orders.dsn, orders.replicas, listener), lambda _: None, orders.stage_socket)
    except* (StageGone, ConnectionError, FileNotFoundError):
        pass
