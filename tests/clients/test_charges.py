"""What cannot give an answer is free, however a client wraps or probes a query."""

import psycopg
import pytest

from support.answers import assert_same_answer
from support.proxy import sqlstate

GENRES = "SELECT genre, count(*) FROM loans GROUP BY 1 ORDER BY 1"


@pytest.fixture
def connections(veiled, plain):
    with psycopg.connect(veiled.url, autocommit=True) as ours, psycopg.connect(plain.url) as theirs:
        theirs.autocommit = True
        yield ours, theirs


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize(
    ("before", "sql"),
    [
        ("", f"DECLARE c CURSOR FOR {GENRES}"),
        ("BEGIN; DECLARE c CURSOR FOR SELECT 1", f"DECLARE c CURSOR FOR {GENRES}"),
        ("", f"COPY ({GENRES}) TO STDOUT (FORMAT xml)"),
        ("", f"COPY ({GENRES}) TO STDOUT (FORMAT)"),
        ("", f"COPY ({GENRES}) TO STDOUT (DELIMITER 5)"),
        ("", f"COPY ({GENRES}) TO STDOUT (FORMAT binary, HEADER)"),
    ],
)
def test_a_declare_or_copy_that_must_fail_is_free(connections, charges, before, sql, extended):
    def error(connection):
        connection.execute(before)
        with pytest.raises(psycopg.DatabaseError) as raised:
            connection.execute(sql, prepare=extended)
        return raised.value.sqlstate, raised.value.diag.message_primary, connection.info.transaction_status

    ours, theirs = map(error, connections)
    assert ours == theirs
    assert charges() == 0


@pytest.mark.parametrize(
    ("sql", "cost"),
    [
        ("COPY (SELECT NULL, count(*) FROM members) TO STDOUT (NULL 0)", 1),
        (f"COPY ({GENRES}) TO STDOUT (FORMAT csv, FORCE_QUOTE (genre, count), HEADER) -- to a file", 1),
        ("COPY /* ż to */ (SELECT count(*) FROM loans WHERE genre LIKE '%)' OR days > 2) TO STDOUT CSV", 1),
        ("COPY (SELECT city SIMILAR TO 'G%' FROM branches ORDER BY id) TO STDOUT", 0),
        ("COPY BINARY public.branches (city) TO STDOUT -- the oldest spelling", 0),
    ],
)
def test_copy_keeps_its_options(connections, charges, sql, cost):
    def copied(connection):
        with connection.cursor().copy(sql) as copy:
            return b"".join(copy)

    ours, theirs = map(copied, connections)
    assert ours == theirs
    assert charges() == cost


@pytest.mark.parametrize(
    ("sql", "rows", "cost"),
    [
        (f"SELECT * FROM ({GENRES}) q LIMIT 0", 0, 0),
        (f"SELECT * FROM ({GENRES}) q WHERE 1 = 0", 0, 0),
        ("SELECT genre, sum(fee) FROM loans WHERE days > 3 AND 1 <> 1 GROUP BY 1", 0, 0),
        ("SELECT * FROM loans WHERE days > 3 AND (0 = 1)", 0, 0),
        # Totals have a row even then, and it may hold an answer.
        ("SELECT count(*), (SELECT count(*) FROM members) FROM branches WHERE false", 1, 1),
        ("SELECT (SELECT count(*) FROM members) FROM branches WHERE false GROUP BY ()", 1, 1),
        ("SELECT (SELECT count(*) FROM members) FROM branches WHERE false HAVING true", 1, 1),
        ("SELECT count(*) FROM members WHERE id > 0 OR 1 = 0", 1, 1),
    ],
)
def test_a_probe_for_columns_is_free(connections, charges, sql, rows, cost):
    ours, theirs = (connection.execute(sql) for connection in connections)
    assert ours.rowcount == rows
    assert_same_answer(ours, theirs)
    assert charges() == cost


def test_one_row_of_a_private_table_is_no_rows_and_a_notice(connections, charges):
    notices = []
    connections[0].add_notice_handler(lambda notice: notices.append(notice.message_primary))
    ours, theirs = (connection.execute("SELECT * FROM members LIMIT 1") for connection in connections)
    assert [column.name for column in ours.description] == [column.name for column in theirs.description]
    assert ours.fetchall() == []
    assert "only the columns" in notices[0]
    assert charges() == 0


@pytest.mark.parametrize("sql", ["DEALLOCATE ALL", "DISCARD ALL", "PREPARE kept AS SELECT 1"])
def test_a_prepared_statement_outlives_a_failed_attempt_to_drop_it(connections, sql):
    analyst, _ = connections
    analyst.pgconn.prepare(b"kept", GENRES.encode())
    analyst.pgconn.prepare(b"never_run", sql.encode())
    assert sqlstate(analyst, f"BEGIN; SELECT 1 / 0; {sql}") == "22012"
    assert sqlstate(analyst, sql) == "25P02"
    assert analyst.pgconn.exec_prepared(b"never_run", []).error_field(ord("C")) == b"25P02"
    analyst.rollback()
    assert analyst.pgconn.exec_prepared(b"kept", []).ntuples == 4
