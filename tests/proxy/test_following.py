"""A running proxy follows the steward, and recovers when its servers falter."""

import os
import signal

import psycopg
import pytest

from pgveil.sql.migrate import migrate
from support.proxy import Proxy, eventually, sqlstate
from support.source import PASSWORD

TEAMS = "SELECT team, count(*) FROM staff GROUP BY 1"


@pytest.fixture
def served(deployment):
    with deployment.serving():
        yield deployment


def test_open_connections_follow_hide_show_and_undeclare(served):
    with served.connect() as analyst:
        for change, expected in [
            ("hide('staff', 'team')", "42703"),
            ("show('staff', 'team')", None),
            ("undeclare('staff')", "42P01"),
            ("protect_rows('staff')", None),
        ]:
            served.steward.execute(f"SELECT pgveil.{change}")
            eventually(lambda expected=expected: sqlstate(analyst, TEAMS) == expected)


def test_a_prepared_statement_follows_the_policy_too(served):
    with served.connect() as analyst:
        analyst.pgconn.prepare(b"teams", TEAMS.encode())

        def run():
            result = analyst.pgconn.exec_prepared(b"teams", [])
            return result.error_field(ord("C")) or result.ntuples

        assert run() == 4
        for change, expected in [
            ("configure('min_group_size', '250')", 0),
            ("hide('staff', 'team')", b"42703"),
            ("show('staff', 'team'), pgveil.configure('min_group_size', '5')", 4),
        ]:
            served.steward.execute(f"SELECT pgveil.{change}")
            eventually(lambda expected=expected: run() == expected)


def test_a_larger_k_withholds_groups(served):
    with served.connect() as analyst:
        assert len(analyst.execute(TEAMS).fetchall()) == 4
        served.steward.execute("SELECT pgveil.configure('min_group_size', '250')")
        eventually(lambda: not analyst.execute(TEAMS).fetchall())


def test_a_change_ends_only_the_transactions_that_are_in_its_way(served):
    with served.connect(autocommit=False) as analyst:
        analyst.execute(TEAMS)
        served.steward.execute("CREATE TABLE teams AS SELECT 1 AS x; SELECT pgveil.expose('teams')")
        with served.connect() as other:
            assert other.execute("TABLE teams").fetchall() == [(1,)]
            assert sqlstate(analyst, TEAMS) is None
            served.steward.execute("SELECT pgveil.hide('staff', 'pay')")
            eventually(lambda: sqlstate(other, "SELECT pay FROM staff LIMIT 0") == "42703")
        assert sqlstate(analyst, "SELECT 1") == "57P01"
        analyst.close()


def test_a_dropped_analysts_connections_end(served):
    with served.connect() as analyst:
        served.steward.execute("SELECT pgveil.drop_analyst(%s)", [analyst.info.user])
        eventually(lambda: sqlstate(analyst, "SELECT 1"))
        assert analyst.closed


def test_a_table_whose_person_is_gone_is_refused(served):
    with served.connect() as analyst:
        served.steward.execute("ALTER TABLE staff DROP COLUMN id")
        eventually(lambda: sqlstate(analyst, TEAMS) == "55000")


@pytest.mark.parametrize(
    ("table", "swapped", "sql"),
    [
        ("staff", ("id", "pay"), "SELECT count(*) FROM staff"),
        ("doors", ("name", "code"), "SELECT name FROM doors"),
        ("doors", ("name", "code"), "SELECT 1 FROM doors WHERE name::int > 0"),
    ],
    ids=["owner", "hidden column", "error text"],
)
def test_a_query_that_waited_for_columns_to_swap_names_gives_nothing(server, served, table, swapped, sql):
    served.steward.execute("""CREATE TABLE doors AS SELECT '1' AS name, 'secret' AS code;
                              SELECT pgveil.expose('doors', hide => '{code}')""")
    blocked = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'relation' AND datname = current_database()"
    with served.connect() as analyst, server.connect(served.database) as changer:
        with changer.transaction():
            for old, new in [(swapped[0], "spare"), swapped[::-1], ("spare", swapped[1])]:
                changer.execute(f"ALTER TABLE {table} RENAME {old} TO {new}")
            analyst.pgconn.send_query(sql.encode())
            eventually(lambda: served.steward.execute(blocked).fetchone())
        assert [each.error_field(ord("C")) for each in iter(analyst.pgconn.get_result, None)] == [b"55000"]
    assert served.steward.execute("TABLE pgveil._answers").fetchall() == []


def test_a_dead_stage_is_replaced(served):
    name = served.create_analyst()
    with served.connect(name) as analyst:
        os.kill(analyst.info.backend_pid, signal.SIGKILL)
        assert sqlstate(analyst, "SELECT 1")

    def answers():
        try:
            with served.connect(name) as again:
                return sqlstate(again, TEAMS) is None
        except psycopg.OperationalError:
            return False

    eventually(answers)


def test_lost_source_connections_are_replaced(served):
    with served.connect() as analyst:
        served.steward.execute("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                                  WHERE application_name = 'pgveil' AND datname = current_database()""")
        eventually(lambda: sqlstate(analyst, TEAMS) is None)


def test_a_reader_that_is_lost_during_the_charge_is_the_sources_failure(server, served):
    ours = "FROM pg_stat_activity WHERE application_name = 'pgveil' AND datname = current_database()"
    with served.connect() as analyst, server.connect(served.database) as locker:
        with locker.transaction():
            locker.execute("SELECT pgveil._lock_spend()")
            analyst.pgconn.send_query(TEAMS.encode())
            eventually(
                lambda: served.steward.execute(f"SELECT 1 {ours} AND wait_event_type = 'Lock'").fetchone()
            )
            readers = f"{ours} AND query !~ 'pgveil[.]'"
            assert served.steward.execute(f"SELECT pg_terminate_backend(pid, 20000) {readers}").rowcount
        assert [each.error_field(ord("C")) for each in iter(analyst.pgconn.get_result, None)] == [b"58000"]


def test_the_proxy_needs_only_its_own_role_and_takes_a_keyword_dsn(server, deployment):
    role = f"proxy_of_{deployment.database}"
    deployment.steward.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' IN ROLE pgveil_proxy")
    address = f"host=127.0.0.1 port={server.cluster.port}"
    dsn = f"{address} dbname={deployment.database} user={role} password={PASSWORD}"
    with Proxy(dsn) as deployment.proxy, deployment.connect() as analyst:
        assert len(analyst.execute(TEAMS).fetchall()) == 4


@pytest.mark.parametrize(
    "options",
    ["ENCODING LATIN1", "ENCODING SQL_ASCII", "LOCALE_PROVIDER icu ICU_LOCALE 'sv'"],
)
def test_the_stage_copies_the_sources_encoding_collation_and_time_zone(server, deployment, options):
    name = f"{deployment.database} {options[-3:].lower()}"
    deployment.steward.execute(f'CREATE DATABASE "{name}" TEMPLATE template0 {options}')
    deployment.steward.execute(f"""ALTER DATABASE "{name}" SET TimeZone = 'Asia/Tokyo'""")
    dsn, sql = (
        psycopg.conninfo.make_conninfo(deployment.dsn, dbname=name),
        """
        SELECT word, at::date::text, count(*) FROM words WHERE word <> 'é' GROUP BY 1, at::date ORDER BY 1""",
    )
    with psycopg.connect(dsn, autocommit=True, client_encoding="UTF8") as steward:
        migrate(steward)
        steward.execute("""
            CREATE TABLE words AS SELECT word, timestamptz '2024-01-01 20:00Z' AS at
            FROM unnest('{a,Z,ä,å,é}'::text[]) word, generate_series(1, 9);
            SELECT pgveil.protect_rows('words'), pgveil.configure('total_epsilon', '1e12'),
                   pgveil.create_analyst('ana', 'secret', 1e12)""")
        login = {"dbname": name, "password": "secret", "client_encoding": "UTF8"}
        with Proxy(dsn) as deployment.proxy, deployment.connect("ana", **login) as analyst:
            assert analyst.execute(sql).fetchall() == steward.execute(sql).fetchall()
