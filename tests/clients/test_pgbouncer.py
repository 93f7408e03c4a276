"""PgBouncer between the analyst and the proxy."""

import os
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import port_for
import psycopg
import pytest

from support.programs import require_program
from support.proxy import eventually, sqlstate

COUNT = "SELECT count(*) FROM members"
EXACT = "SET LOCAL pgveil.reuse = off; SET LOCAL pgveil.epsilon = 1e14"
SETTINGS = """
[databases]
session = host=127.0.0.1 port={login.port} dbname={login.database} pool_mode=session
transaction = host=127.0.0.1 port={login.port} dbname={login.database} pool_mode=transaction

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users.txt
default_pool_size = 1
"""


@pytest.fixture(scope="module")
def connect(veiled):
    """To the pool of that mode. Each has one connection to the proxy, which its clients must share."""
    command = [require_program("pgbouncer"), "pgbouncer.ini", *["--user=nobody"] * (os.geteuid() == 0)]
    port = port_for.get_port(None)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "pgbouncer.ini").write_text(SETTINGS.format(login=veiled, port=port))
        (folder / "users.txt").write_text(f'"{veiled.user}" "{veiled.password}"\n')
        with subprocess.Popen(command, cwd=folder) as process:
            try:
                eventually(is_listening)
                url = f"postgresql://{veiled.user}:{veiled.password}@127.0.0.1:{port}"
                yield lambda mode, **options: psycopg.connect(f"{url}/{mode}", **options)
            finally:
                process.kill()


def test_a_session_pool_forgets_one_clients_settings_and_statements_before_the_next(connect, charges):
    backends = set()
    for table, count in [("members", 600), ("loans", 3000)]:
        with connect("session") as connection:
            assert connection.execute("SHOW pgveil.epsilon").fetchone() == ("0.5",)
            connection.execute(EXACT.replace("LOCAL", "SESSION"))
            assert connection.execute(f"SELECT count(*) FROM {table}", prepare=True).fetchone() == (count,)
            backends.add(connection.execute("SELECT pg_backend_pid()").fetchone())
    assert len(backends) == 1
    assert charges() == 2


def test_a_transaction_pool_gives_each_client_its_own_answers_and_notices(connect, charges):
    with connect("transaction") as first, connect("transaction") as second:
        notified = []
        for connection in (first, second):
            connection.add_notice_handler(lambda _, connection=connection: notified.append(connection))
        for connection in (first, second, first):
            assert sqlstate(connection, "TABLE members") == "42501"
            connection.rollback()
            connection.execute(EXACT)
            with connection.cursor("pages") as cursor:
                assert cursor.execute(COUNT).fetchmany(1) == [(600,)]
            connection.commit()
        assert notified == [first, second, first]
    assert charges() == 3


def test_a_cancel_request_passes_through_the_pool(connect, stalled_source):
    with connect("session") as connection, ThreadPoolExecutor(1) as pool, stalled_source() as is_waiting:
        connection.execute(EXACT)
        outcome = pool.submit(sqlstate, connection, "SELECT count(*) FROM loans")
        eventually(is_waiting)
        connection.cancel()
        assert outcome.result(timeout=120) == "57014"
