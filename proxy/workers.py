"""Further processes that share the proxy's port and its stage."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pgveil.model.status import StatusBoard
from pgveil.proxy.frontend.listener import Listener
from pgveil.proxy.frontend.login import Tls
from pgveil.proxy.limits import Limits
from pgveil.proxy.server import Server, Service, serve
from pgveil.proxy.stage.client import StageClient, StageGone


@dataclass(frozen=True, slots=True)
class WorkerOrders:
    number: int
    dsn: str = field(repr=False)
    replicas: Sequence[str] = field(repr=False)
    shards: Sequence[str] = field(repr=False)
    socket: int  # The descriptor of the listening one.
    tls_files: tuple[Path, Path] | None
    limits: Limits
    board: StatusBoard
    stage_socket: Path

    @staticmethod
    def of(number: int, service: Service, stage: StageClient) -> "WorkerOrders":
        listener = service.listener
        return WorkerOrders(
            number,
            service.dsn,
            service.replicas,
            service.shards,
            listener.socket.fileno(),
            listener.tls.files if listener.tls else None,
            service.limits,
            service.board,
            stage.socket,
        )

    def service(self) -> Service:
        tls = Tls(*self.tls_files) if self.tls_files else None
        listener = Listener(socket.socket(fileno=self.socket), tls)
        return Service(self.dsn, self.replicas, self.shards, listener, self.limits, self.board)


async def work(orders: WorkerOrders, service: Service, on_ready: Callable[[Server], None]) -> None:
    """Ends with the stage, and so also when the first process is killed outright."""
    try:
        await serve(service, on_ready, orders.number, orders.stage_socket)
    except* (StageGone, ConnectionError, FileNotFoundError):
        pass
