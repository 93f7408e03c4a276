"""A bound socket. Clients who come before the proxy is ready wait in its queue."""

import ipaddress
import socket
from dataclasses import dataclass

from pgveil.model.errors import SetupError
from pgveil.proxy.frontend.login import Tls

BACKLOG = 512


@dataclass(slots=True)
class Listener:
    socket: socket.socket
    tls: Tls | None

    @staticmethod
    def bind(option: str, wanted: str, tls: Tls | None) -> "Listener":
        """`option` is how the address was given, for the error."""
        host, _, port = wanted.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16):
            raise SetupError(f'{option} takes HOST:PORT, such as 127.0.0.1:6543, not "{wanted}"')
        try:
            family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
            if not (tls or ipaddress.ip_address(address[0]).is_loopback):
                raise SetupError(f"listening on {host}, beyond this machine, needs --tls-cert and --tls-key")
            bound = socket.create_server(address, family=family, backlog=BACKLOG)
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (")[0]
            raise SetupError(f"cannot listen on {wanted}: {reason}; choose another with {option}") from None
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # To notice clients that vanish.
        return Listener(bound, tls)

    def reload_certificate(self) -> None:
        """For new connections. If the files are unusable, this raises and the old certificate stays."""
        if self.tls:
            self.tls = Tls(*self.tls.files)

    @property
    def needs_tls(self) -> bool:
        return not ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def address(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
