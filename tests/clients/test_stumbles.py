"""Small things that tools trip on."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from pgveil.proxy.stage.cluster import find_binaries
from support.proxy import eventually, sqlstate


@pytest.fixture
def connection(library, veiled):
    with library.connect(veiled.user) as opened:
        yield opened


def test_pg_cancel_backend_reaches_the_source_of_ones_own_sessions(library, connection, stalled_source):
    cancel = f"SELECT pg_cancel_backend({connection.info.backend_pid})"
    with (
        library.connect() as stranger,
        library.connect(connection.info.user) as own,
        ThreadPoolExecutor(1) as thread,
        stalled_source() as is_waiting,
    ):
        running = thread.submit(sqlstate, connection, "SELECT count(*) FROM loans")
        eventually(is_waiting)
        assert stranger.execute(cancel).fetchone() == (False,)
        assert is_waiting()
        with own.transaction():
            assert own.execute(cancel).fetchone() == (True,)
            assert running.result(timeout=20) == "57014"
        eventually(lambda: not is_waiting())
        assert own.notices == []


@pytest.mark.parametrize(
    ("ending", "parameters", "state"),
    [
        ("LIMIT %s", [0], None),
        ("LIMIT %t", [1], None),
        ("LIMIT %s::integer OFFSET %s", [1, 0], None),
        ("WHERE days > %s LIMIT %s", [3, 0], None),
        ("LIMIT %s", [2], "42501"),
        ("LIMIT %s", [None], "42501"),
        ("LIMIT %s OFFSET %s", [1, 1], "42501"),
        ("WHERE days > %s LIMIT %s", [3, 1], "42501"),
    ],
)
def test_a_bound_limit_can_ask_for_the_columns(connection, charges, ending, parameters, state):
    assert sqlstate(connection, f"SELECT id, genre FROM loans {ending}", parameters) == state
    assert len(connection.notices) == (0 if state else 1)
    assert charges() == 0


def test_one_prepared_statement_takes_any_limit(connection):
    sql = "SELECT genre, count(*) FROM loans GROUP BY 1 ORDER BY 1 LIMIT %s"
    assert [connection.execute(sql, [limit], prepare=True).rowcount for limit in (0, 2, 1, 0)] == [0, 2, 1, 0]
    connection.execute("PREPARE p AS SELECT * FROM loans LIMIT $1")
    assert connection.execute("EXECUTE p(0)").fetchall() == []


def test_a_bad_force_quote_is_free(connection, charges):
    sql = "COPY (SELECT count(*) AS n FROM loans) TO STDOUT (FORMAT csv, FORCE_QUOTE ({}))"
    with pytest.raises(psycopg.errors.UndefinedColumn), connection.cursor().copy(sql.format("m")):
        pass
    assert charges() == 0
    with connection.cursor().copy(sql.format("n")) as copy:
        assert b"".join(copy).startswith(b'"')


def test_pg_dump_gives_the_declared_tables(veiled, charges):
    command = [find_binaries() / "pg_dump", "--schema-only", veiled.url]
    dump = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "CREATE TABLE public.loans" in dump
    assert "REFERENCES public.members(id)" in dump
    assert "email" not in dump
    assert "payroll" not in dump
    assert charges() == 0
