"""The console's own process, so that drawing and exporting never hold up the proxy."""

import logging
import os
import pickle
import socket
import sys
import threading

import uvicorn

from pgveil.console.orders import Console
from pgveil.console.pages import application


def _end_with_the_proxy() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    console: Console
    dsn, console = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_proxy, daemon=True).start()
    listening = socket.socket(fileno=console.socket)
    config = uvicorn.Config(
        application(dsn, console.token, listening.getsockname()[1]),
        ssl_certfile=console.certificate,
        ssl_keyfile=console.key,
        access_log=False,  # An address can hold the token.
        log_config=None,
        log_level="error",
        server_header=False,
        lifespan="off",
        ws="none",
    )
    uvicorn.Server(config).run([listening])


if __name__ == "__main__":
    main()
