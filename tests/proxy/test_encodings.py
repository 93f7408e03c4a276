"""A client's encoding is read as PostgreSQL reads it."""

import psycopg
import pytest

from pgveil.proxy.wire import messages as wire
from support.proxy import deploy
from support.raw import Raw, sqlstates

# Python's plain Shift JIS lacks the first and misreads the second. The last ends in a backslash's byte.
TEAMS = ("①班", "a\N{FULLWIDTH TILDE}b", "表")


@pytest.fixture(scope="module")
def japanese(server):
    with deploy(server) as deployed:
        deployed.steward.execute(
            "CREATE TABLE 社員① AS SELECT unnest(%s::text[]) AS 班 FROM generate_series(1, 100)",
            [list(TEAMS)],
        )
        deployed.steward.execute("SELECT pgveil.protect_rows('社員①')")
        with deployed.serving():
            yield deployed


def replies(connection, encoding, sql):
    with Raw.taking_over(connection) as client:
        client.send(wire.query(f"SET client_encoding = '{encoding}'".encode()), wire.query(sql))
        client.until(b"Z")
        return [message for message in client.until(b"Z") if message[:1] in b"DE"]


@pytest.mark.parametrize(
    ("encoding", "codec"), [("UNICODE", "utf-8"), ("SJIS", "cp932"), ("WIN932", "cp932")]
)
def test_answers_are_postgresqls_byte_for_byte(server, japanese, encoding, codec):
    wanted = ", ".join(f"'{team}'" for team in TEAMS)
    sql = f"SELECT 班, count(*) AS 数 FROM 社員① WHERE 班 IN ({wanted}) GROUP BY 1 ORDER BY 1".encode(codec)
    truth = replies(server.connect(japanese.database), encoding, sql)
    assert [message[:1] for message in truth] == [b"D"] * 3
    assert replies(japanese.connect(), encoding, sql) == truth


def test_unicode_works_from_the_start(japanese):
    with japanese.connect(client_encoding="UNICODE") as analyst:
        result = analyst.pgconn.exec_("SELECT count(*) FROM 社員①".encode())
        assert (result.status, result.get_value(0, 0)) == (psycopg.pq.ExecStatus.TUPLES_OK, b"300")


def test_an_encoding_that_python_would_misread_is_refused(japanese):
    sql = "SELECT count(*) FROM 社員① WHERE 班 LIKE '表\\%'".encode("cp932")
    assert sqlstates(replies(japanese.connect(), "SHIFT_JIS_2004", sql)) == ["0A000"]
