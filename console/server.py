"""The console's own process, so that drawing and exporting never hold up the proxy."""

import os
import pickle
import signal
import socket
import ssl
import sys
import threading
from contextlib import suppress

import uvicorn

from pgveil.console.orders import Console
from pgveil.console.pages import application


def _end_with_the_proxy() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def _reload_at_hangup(first: ssl.SSLContext, certificate: str, key: str | None) -> None:
    """Into a new context, since a load that fails leaves one half changed."""

    def reload(*_: object) -> None:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        with suppress(OSError):  # The proxy has just read the same files, and reports what is wrong.
            context.load_cert_chain(certificate, key, password="")
            first.sni_callback = lambda connection, *_: setattr(connection, "context", context)

    signal.signal(signal.SIGHUP, reload)


def main() -> None:
    console: Console
    dsn, console, board, logs = pickle.load(sys.stdin.buffer)
    logs.apply()
    threading.Thread(target=_end_with_the_proxy, daemon=True).start()
    listening = socket.socket(fileno=console.socket)
    config = uvicorn.Config(
        application(dsn, console.token, listening.getsockname()[1], board),
        ssl_certfile=console.certificate,
        ssl_keyfile=console.key,
        access_log=False,  # An address can hold the token.
        log_config=None,
        log_level="error",
        server_header=False,
        lifespan="off",
        ws="none",
    )
    config.load()
    if config.ssl and console.certificate:
        _reload_at_hangup(config.ssl, console.certificate, console.key)
    uvicorn.Server(config).run([listening])


if __name__ == "__main__":
    main()
