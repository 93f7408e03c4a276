"""A relay between a proxy and its source, which can act at a chosen moment of their conversation."""

import socket
import threading
from contextlib import suppress


class Tap:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self.on_request = lambda data: None  # It may return what to call before the reply is passed on.
        self.bytes_replied = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.cut()

    def cut(self):
        for each in list(self._sockets):
            _shut(each)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, proxy):
        waiting = []

        def forward(data):
            if on_reply := self.on_request(data):
                waiting.append(on_reply)

        def back(data):
            self.bytes_replied += len(data)
            if waiting:
                waiting.pop()()

        with suppress(OSError), proxy, socket.create_connection(self._target) as source:
            self._sockets |= {proxy, source}
            replies = threading.Thread(target=_pump, args=[source, proxy, back], daemon=True)
            replies.start()
            _pump(proxy, source, forward)
            replies.join()
            self._sockets -= {proxy, source}


def _pump(origin, destination, watch):
    with suppress(OSError):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := origin.recv(2**20):
            watch(data)
            destination.sendall(data)
    _shut(origin)
    _shut(destination)


def _shut(connected):
    with suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
