"""A real PgBouncer, at its default settings."""

import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import port_for

from support.programs import require_program
from support.proxy import eventually

_SETTINGS = """
[databases]
session = host=127.0.0.1 port={target} dbname={database} pool_mode=session
transaction = host=127.0.0.1 port={target} dbname={database} pool_mode=transaction

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users.txt
default_pool_size = {size}
log_connections = 0
log_disconnections = 0
"""


@contextmanager
def pgbouncer(target, database, user, password, size=20):
    """A URL, to which /session or /transaction is added for the pool of that mode."""
    command, port = [require_program("pgbouncer"), "pgbouncer.ini"], port_for.get_port(None)
    if os.geteuid() == 0:
        command.append("--user=nobody")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        settings = _SETTINGS.format(target=target, database=database, port=port, size=size)
        (folder / "pgbouncer.ini").write_text(settings)
        (folder / "users.txt").write_text(f'"{user}" "{password}"\n')
        with subprocess.Popen(command, cwd=folder) as process:
            try:
                eventually(is_listening)
                yield f"postgresql://{user}:{password}@127.0.0.1:{port}"
            finally:
                process.kill()
