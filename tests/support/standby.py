"""A streaming standby of a source server."""

import os
import subprocess
from contextlib import contextmanager

import port_for
import psycopg

from pgveil.proxy.stage.cluster import SUPERUSER, _unprivileged, find_binaries


@contextmanager
def standby(server, *settings):
    """Its port, and a way to kill it. It logs to the file `log` in its folder."""
    port, binaries = port_for.get_port(None), find_binaries()
    folder = server.cluster.folder / f"standby{port}"
    options = {"cwd": server.cluster.folder, "env": {"PATH": os.defpath}, **_unprivileged()}
    primary = ["-h", server.cluster.folder, "-p", str(server.cluster.port), "-U", SUPERUSER]
    subprocess.run(
        [binaries / "pg_basebackup", *primary, "-D", folder, "-R", "-N", "-c", "fast"], check=True, **options
    )
    command = [binaries / "postgres", "-D", folder, "-p", str(port), "-k", folder, "--fsync=off", *settings]
    with open(folder / "log", "w") as log, subprocess.Popen(command, stderr=log, **options) as process:
        try:
            yield port, lambda: process.send_signal(3)
        finally:
            process.send_signal(3)


def try_connect(url):
    try:
        return psycopg.connect(url, autocommit=True)
    except psycopg.OperationalError:
        return None
