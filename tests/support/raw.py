"""A client that sends whatever bytes it is given."""

import os
import socket

from pgveil.proxy.wire import messages as wire

PATIENCE = 120  # Only a hang takes this long.


class Raw:
    def __init__(self, connected):
        self.socket = connected
        connected.settimeout(PATIENCE)
        self._incoming = connected.makefile("rb")

    @staticmethod
    def to(port):
        return Raw(socket.create_connection(("127.0.0.1", port)))

    @staticmethod
    def taking_over(connection):
        """From psycopg, which has logged in."""
        raw = Raw(socket.socket(fileno=os.dup(connection.fileno())))
        with open(os.devnull, "wb") as nowhere:  # Its goodbye must not reach the proxy.
            os.dup2(nowhere.fileno(), connection.fileno())
        connection.close()
        return raw

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._incoming.close()
        self.socket.close()

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def receive(self):
        """A message, or nothing once the connection is closed."""
        try:
            header = self._incoming.read(5)
            return header and header + self._incoming.read(int.from_bytes(header[1:]) - 4)
        except ConnectionResetError:
            return b""

    def until(self, kind):
        """The messages up to one of this kind, or to the end."""
        messages = []
        for message in iter(self.receive, b""):
            messages.append(message)
            if message[:1] == kind:
                break
        return messages

    def begin_login(self, user):
        """Returns the proxy's SCRAM challenge."""
        self.send(wire.startup({b"user": user.encode()}), FIRST_SCRAM_MESSAGE)
        return [self.receive(), self.receive()][1]


FIRST_SCRAM_MESSAGE = wire.message(b"p", b"SCRAM-SHA-256\0", (11).to_bytes(4), b"n,,n=,r=abc")


def sqlstates(messages):
    return [each.split(b"\0C")[1][:5].decode() for each in messages if each[:1] == b"E"]
