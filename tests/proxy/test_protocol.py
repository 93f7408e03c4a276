"""The simple and the extended protocol, through real clients."""

import asyncio
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import pytest
from psycopg.pq import TransactionStatus

from pgveil.proxy.stage.cluster import find_binaries
from support.proxy import eventually, sqlstate

COUNT = "SELECT count(*) FROM customer"
STATUSES = "SELECT o_orderstatus FROM orders GROUP BY 1 ORDER BY 1"


def psql(shop, *arguments):
    command = [find_binaries() / "psql", "-XAtq", shop.url(shop.create_analyst()), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_psql_gets_rows_and_a_notice(shop):
    result = psql(
        shop, "-c", "SET pgveil.epsilon = 1e9; SET pgveil.reuse = off", "-c", COUNT, "-c", r"\dt public.c*"
    )
    assert result.stdout.splitlines()[0] == "1500"
    assert "public|customer|table" in result.stdout
    assert "NOTICE:  This answer cost epsilon 1,000,000,000" in result.stderr


def test_statements_of_one_message_see_the_settings_before_them(shop):
    result = psql(shop, "-c", f"SET LOCAL pgveil.epsilon = 1e9; SELECT 'ż;'; {COUNT};; SHOW pgveil.epsilon")
    assert result.stdout.split() == ["ż;", "1500", "1e9"]
    assert "WARNING" not in result.stderr


def test_an_error_ends_a_message_and_undoes_it_and_what_follows_is_free(shop, analyst):
    before = shop.charges(analyst)
    sql = f"SET application_name = 'żółw'; SELECT nothing; {COUNT}"
    with pytest.raises(psycopg.errors.UndefinedColumn) as error:
        analyst.execute(sql)
    assert int(error.value.diag.statement_position) == sql.index("nothing") + 1
    assert analyst.info.transaction_status == TransactionStatus.IDLE
    assert analyst.execute("SHOW application_name").fetchall() == [("",)]
    assert shop.charges(analyst) == before


def test_a_syntax_error_points_at_its_character(analyst):
    with pytest.raises(psycopg.errors.SyntaxError) as error:
        analyst.execute("SELECT 'żółw' FROM FROM")
    assert error.value.diag.statement_position == "20"


@pytest.mark.parametrize("sql", ["", ";", "-- ping"])
def test_an_empty_statement_is_a_health_check(analyst, sql):
    assert analyst.execute(sql).pgresult.status == psycopg.pq.ExecStatus.EMPTY_QUERY


def test_a_refusal_fails_the_transaction_and_a_savepoint_recovers_it(shop, analyst):
    analyst.execute("BEGIN; SAVEPOINT here")
    before = shop.charges(analyst)
    assert sqlstate(analyst, "SELECT * FROM customer") == "42501"
    assert analyst.info.transaction_status == TransactionStatus.INERROR
    assert sqlstate(analyst, COUNT) == "25P02"
    assert shop.charges(analyst) == before
    cursor = analyst.execute(f"ROLLBACK TO here; {COUNT}")
    cursor.nextset()
    assert cursor.fetchall() == [(1500,)]
    assert analyst.info.transaction_status == TransactionStatus.INTRANS


def test_each_run_of_a_prepared_statement_is_a_new_answer_and_one_charge(shop, analyst):
    before = shop.charges(analyst)
    for limit in range(100, 108):
        assert analyst.execute(f"{COUNT} WHERE c_custkey <= %s", [limit], prepare=True).fetchall() == [
            (limit,)
        ]
    assert shop.charges(analyst) == before + 8
    assert analyst.execute("SELECT count(*) FROM pg_prepared_statements").fetchall() == [(1,)]


def test_a_statement_keeps_its_meaning_when_a_second_of_that_name_is_rejected(analyst):
    connection = analyst.pgconn
    connection.prepare(b"named", COUNT.encode())
    assert connection.prepare(b"named", b"SELECT count(*) FROM orders").error_field(ord("C")) == b"42P05"
    assert connection.exec_prepared(b"named", []).get_value(0, 0) == b"1500"
    analyst.execute("DEALLOCATE named; PREPARE named AS SELECT 7::int8 AS count")
    assert connection.exec_prepared(b"named", []).get_value(0, 0) == b"7"


def test_prepare_is_free_and_each_execute_is_one_answer(shop, analyst):
    before = shop.charges(analyst)
    analyst.execute(
        "SELECT 1; PREPARE mine (int) AS SELECT count(*) + $1, $2 FROM customer WHERE c_custkey <= $1"
    )
    analyst.execute("PREPARE plain AS SELECT $1::int + 1")
    assert analyst.execute("EXECUTE plain(1)").fetchall() == [(2,)]
    assert shop.charges(analyst) == before
    assert analyst.execute("EXECUTE mine('100', 'it''s')").fetchall() == [(200, "it's")]
    assert shop.charges(analyst) == before + 1
    assert sqlstate(analyst, "EXECUTE mine(1)") == "42601"
    assert sqlstate(analyst, "EXECUTE missing") == "26000"
    assert sqlstate(analyst, "PREPARE rows AS TABLE customer; EXECUTE rows") == "42501"
    assert sqlstate(analyst, "EXPLAIN ANALYZE EXECUTE mine(1, '')") == "0A000"


def test_a_pipeline_stops_at_its_first_error_and_pays_for_nothing_after_it(shop, analyst):
    before, cursors = shop.charges(analyst), []
    with pytest.raises(psycopg.Error), analyst.pipeline():
        cursors += map(analyst.execute, (COUNT, "SELECT 1", "TABLE orders", COUNT))
    assert [cursor.fetchall() for cursor in cursors[:2]] == [[(1500,)], [(1,)]]
    assert shop.charges(analyst) == before + 1


def test_a_named_cursor_pages_through_one_answer(shop, analyst):
    before = shop.charges(analyst)
    with analyst.transaction(), analyst.cursor("pages") as cursor:
        cursor.execute("SELECT o_orderstatus FROM orders WHERE o_totalprice > %s GROUP BY 1 ORDER BY 1", [0])
        assert [cursor.fetchmany(2), cursor.fetchmany(2)] == [[("F",), ("O",)], [("P",)]]
    assert shop.charges(analyst) == before + 1


@pytest.mark.parametrize(
    "sql",
    [
        "DECLARE c CURSOR FOR {}; FETCH 2 FROM c; COMMIT",
        "DECLARE c BINARY CURSOR FOR {}; FETCH c; MOVE c; FETCH c",
        "{}; BEGIN; SET application_name = 'kept'",
        "SET application_name = 'undone'; {}; ROLLBACK; SHOW application_name",
        "SET application_name = 'kept'; COMMIT; {}; SET application_name = 'undone'; SELECT 1 / 0; BEGIN",
        "BEGIN; {}; SELECT 1 / 0; COMMIT",
        "BEGIN; {}; COMMIT AND CHAIN; SAVEPOINT s; END; SELECT 1 / 0",
        "{}; SAVEPOINT s",
        "{}; COMMIT AND CHAIN",
        "SET client_encoding = LATIN1; SELECT 'é', * FROM ({}) q",
    ],
)
def test_a_message_of_several_statements_behaves_as_in_postgresql(server, shop, analyst, sql):
    def outcome(connection):
        connection.pgconn.send_query(sql.format(STATUSES).encode())
        results = [
            (
                result.error_field(ord("C")) or result.command_status,
                [(result.fformat(0), result.get_value(row, 0)) for row in range(result.ntuples)],
            )
            for result in iter(connection.pgconn.get_result, None)
        ]
        return (
            results,
            connection.info.transaction_status,
            connection.info.parameter_status("application_name"),
        )

    with server.connect(shop.database) as direct:
        assert outcome(analyst) == outcome(direct)


def test_copy_carries_answers_and_public_tables(analyst):
    with analyst.cursor().copy(f"COPY ({STATUSES}) TO STDOUT WITH CSV HEADER DELIMITER ';'") as copy:
        assert b"".join(copy) == b"o_orderstatus\nF\nO\nP\n"
    with analyst.cursor().copy("COPY nation (n_name) TO STDOUT") as copy:
        assert len(list(copy.rows())) == 25


def test_asyncpg_describes_for_free_and_resumes_a_portal(shop, analyst):
    async def ask():
        connection = await asyncpg.connect(
            shop.url(analyst.info.user), server_settings={"pgveil.epsilon": "1e9"}
        )
        statement = await connection.prepare(
            "SELECT mood, count(*) FROM events WHERE mood = ANY($1) AND mood <> $2 GROUP BY 1 ORDER BY 1"
        )
        assert [column.type.name for column in statement.get_attributes()] == ["mood", "int8"]
        assert shop.charges(analyst) == before
        async with connection.transaction():
            rows = [tuple(row) async for row in statement.cursor(["sad", "fine", "glad"], "fine", prefetch=1)]
        await connection.close()
        return rows

    before = shop.charges(analyst)
    assert asyncio.run(ask()) == [("sad", 1500), ("glad", 1500)]
    assert shop.charges(analyst) == before + 1


def test_cancel_reaches_a_statement_on_the_stage(shop, analyst):
    with ThreadPoolExecutor(1) as pool, shop.connect(analyst.info.user) as watcher:
        sleeping = pool.submit(sqlstate, analyst, "SELECT pg_sleep(60)")
        eventually(
            lambda: watcher.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'").fetchone()
        )
        analyst.cancel_safe()
        assert sleeping.result() == "57014"
    assert analyst.execute(COUNT).fetchall() == [(1500,)]


def test_a_large_result_arrives_whole(analyst):
    rows = analyst.execute("SELECT item, repeat('x', 100) FROM prices WHERE item <= 100000").fetchall()
    assert sorted(item for item, _ in rows) == list(range(1, 100_001))


def test_a_second_statement_cannot_hide_behind_a_backslash(analyst):
    analyst.execute("SET standard_conforming_strings = off")
    assert sqlstate(analyst, r"SELECT 'a\' || '; NOTIFY others; --'") == "42601"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_notify('others', '')",
        "SELECT lo_creat(-1)",
        "SELECT pg_read_file('PG_VERSION')",
        "SET ROLE pgveil_owner",
    ],
)
def test_the_stage_gives_analysts_nothing_that_lasts_or_reaches_others(analyst, sql):
    assert sqlstate(analyst, sql) == "42501"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT " + "+".join(["1"] * 200_000), "54000"),
        ("SELECT 1" + "+1" * 9_990, "54001"),
        (" UNION ".join(["SELECT"] * 4_990), "54001"),
        ("SELECT '" + "x" * 1_000_000 + "'", "54000"),
        (f"{COUNT} WHERE " + "(" * 14 + "(c_acctbal > 0)" + " BETWEEN false AND true)" * 14, "54000"),
        ("SELECT " + "(" * 40 + "true" + " BETWEEN false AND true)" * 40, "53200"),
        (f"{COUNT} WHERE c_name = '{'x' * 10_001}'", "54000"),
        (f"{COUNT} WHERE c_custkey IN ({', '.join(map(str, range(20_000)))})", None),
        (f"{COUNT} WHERE {' + '.join(['c_acctbal / 3'] * 140)} > 0", None),
    ],
    ids=[
        "operators",
        "chain",
        "unions",
        "length",
        "doubling",
        "stage memory",
        "string",
        "long list",
        "long sum",
    ],
)
def test_sql_is_answered_up_to_the_limits_and_refused_past_them(analyst, sql, expected):
    assert sqlstate(analyst, sql) == expected
    assert analyst.execute(COUNT).fetchall() == [(1500,)]


@pytest.mark.parametrize(
    "garbage", [b"GET / HTTP/1.1\r\n\r\n", bytes(8), b"\0\0\0\x0a\0\3\0\0ab", b"\0\0\0\x08\0\2\0\0"]
)
def test_garbage_gets_an_error_and_a_closed_connection(shop, garbage):
    with socket.create_connection(("127.0.0.1", shop.proxy.port), timeout=20) as raw:
        raw.sendall(garbage)
        assert b"FATAL" in raw.makefile("rb").read()
