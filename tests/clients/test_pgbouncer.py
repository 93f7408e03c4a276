"""PgBouncer between the analyst and the proxy."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from support.pooler import pgbouncer
from support.proxy import eventually, sqlstate

COUNT = "SELECT count(*) FROM members"
EXACT = "SET LOCAL pgveil.reuse = off; SET LOCAL pgveil.epsilon = 1e14"


@pytest.fixture(scope="module")
def connect(veiled):
    """To the pool of that mode. Each has one connection to the proxy, which its clients must share."""
    with pgbouncer(veiled.port, veiled.database, veiled.user, veiled.password, size=1) as url:
        yield lambda mode, **options: psycopg.connect(f"{url}/{mode}", **options)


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
