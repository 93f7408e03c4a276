"""A paid read that fails puts its analyst on hold, and does not tell them which statement it was."""

import os
import select
from contextlib import ExitStack, contextmanager

import asyncpg
import psycopg
import pytest

from pgveil.console import budgets
from pgveil.console.snapshot import open_snapshot
from pgveil.engine.holds import sqlstate_from_data
from support.proxy import Proxy, deploy, eventually, sqlstate
from support.source import run_source_server
from support.standby import standby, try_connect

# The steward has redefined a cast. It waits at a gate, and then fails on some people's rows.
TABLES = """
CREATE TABLE staff AS SELECT id, (1000 + id)::int2 AS pay FROM generate_series(1, 1000) id;
CREATE TABLE teams AS SELECT 'a' AS name;
SELECT pgveil.protect('staff', person => 'id'), pgveil.expose('teams');
CREATE FUNCTION trap(pay int2) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(pay);
    IF pay = 1007 THEN
        RAISE 'confidential %', pay USING ERRCODE = '22012';
    ELSIF pay = 1008 THEN
        RAISE query_canceled;
    ELSIF pay = 1009 AND pg_is_in_recovery() THEN
        RAISE disk_full;
    ELSIF pay = 1010 AND pg_is_in_recovery() THEN
        RAISE serialization_failure;
    END IF;
    RETURN 'x';
END $$;
CREATE CAST (int2 AS text) WITH FUNCTION trap(int2);
"""
COUNT = "SELECT count(*) FROM staff"
FAILS, CANCELS, FILLS_A_REPLICA, CONFLICTS = 7, 8, 9, 10


def probe(person):
    return f"{COUNT} WHERE CASE WHEN id = {person} THEN pay::text = 'x' END"


@pytest.fixture(scope="module")
def firm(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving(), Proxy(deployed.dsn) as deployed.other:
            yield deployed


def rows(connection, sql, parameters=None):
    return connection.execute(sql, parameters).fetchall()


def incidents(firm, name):
    query = "SELECT detail FROM pgveil.events WHERE kind = 'incident' AND actor = %s ORDER BY id"
    return [detail for (detail,) in rows(firm.steward, query, [name])]


def answers(firm, name):
    return rows(firm.steward, "SELECT count(*) FROM pgveil._receipts WHERE analyst = %s", [name])[0][0]


@contextmanager
def gate(server, firm, *people):
    """Reads of these people wait at it."""
    with server.connect(firm.database) as keeper, keeper.transaction():
        keeper.execute("SELECT pg_advisory_xact_lock(1000 + id) FROM unnest(%s::int[]) id", [list(people)])
        yield


def wait_for_readers(firm, count):
    query = """SELECT count(*) FROM pg_stat_activity
               WHERE wait_event = 'advisory' AND datname = current_database()"""
    eventually(lambda: rows(firm.steward, query) == [(count,)])


def start(connection, sql):
    connection.pgconn.send_query(sql.encode())


def outcome(connection):
    assert select.select([connection.pgconn.socket], [], [], 20)[0]
    (result,) = iter(connection.pgconn.get_result, None)
    return result.error_message


def test_a_failed_read_is_recorded_without_its_text_and_holds_until_it_is_lifted(firm):
    with firm.connect(options="") as ana, firm.connect() as bob:
        name = ana.info.user
        stored = rows(ana, COUNT)
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="on hold") as failure:
            ana.execute(probe(FAILS))
        ((charge,),) = rows(firm.steward, "SELECT max(id) FROM pgveil.ledger")
        assert incidents(firm, name) == [{"charge": charge, "sqlstate": "22012", "query": probe(FAILS)}]
        assert [sqlstate(ana, sql) for sql in (COUNT, probe(1))] == ["42501"] * 2
        assert firm.charges(ana) == 2
        assert (rows(ana, "TABLE teams"), rows(bob, COUNT)) == ([("a",)], [(1000,)])

        eventually(lambda: f'alert hold: analyst "{name}"' in firm.proxy.log)
        with open_snapshot(firm.dsn) as snapshot:
            listed = budgets.sections(snapshot)[-1].blocks[0]
        assert [row[-1].text for row in listed.rows if row[0].text == name] == ["On hold"]
        written = [failure.value, firm.proxy.log, rows(firm.steward, "TABLE pgveil.events")]
        assert "confidential" not in str(written)

        firm.steward.execute("SELECT pgveil.lift_hold(%s)", [name])
        assert rows(ana, COUNT) == stored
        assert not rows(firm.steward, "SELECT FROM pgveil.alerts WHERE active AND subject = %s", [name])
        assert sqlstate(firm.steward, "SELECT pgveil.lift_hold(%s)", [name]) == "42704"


def test_neither_a_new_analyst_of_that_name_nor_a_new_proxy_gets_round_it(firm):
    with firm.connect() as ana:
        name, password = ana.info.user, ana.info.password
        assert sqlstate(ana, probe(FAILS)) == "42501"
    firm.steward.execute("SELECT pgveil.drop_analyst(%s)", [name])
    firm.steward.execute("SELECT pgveil.create_analyst(%s, %s)", [name, password])
    with Proxy(firm.dsn) as new, firm.connect(name, epsilon=1, port=new.port) as ana:
        assert sqlstate(ana, COUNT) == "42501"


def test_concurrent_statements_in_two_proxies_end_alike(server, firm):
    name, others = firm.create_analyst(), range(20, 27)
    with ExitStack() as stack:
        ports = [firm.proxy.port, firm.other.port] * 4
        connections = [stack.enter_context(firm.connect(name, port=port)) for port in ports]
        with gate(server, firm, *others):
            with gate(server, firm, FAILS):
                for connection, person in zip(connections, [FAILS, *others], strict=True):
                    start(connection, probe(person))
                wait_for_readers(firm, 8)
            (error,) = {outcome(each) for each in connections}
            wait_for_readers(firm, 0)
        assert b"on hold" in error
        assert [each.notices for each in connections] == [[]] * 8
    assert (len(incidents(firm, name)), answers(firm, name)) == (1, 0)


@pytest.mark.parametrize("place", range(4))
def test_statements_are_ended_in_the_order_of_their_start_whichever_failed(server, firm, place):
    name, others = firm.create_analyst(), [20, 21, 22]
    people = [*others[:place], FAILS, *others[place:]]
    with ExitStack() as stack, gate(server, firm, *others):
        connections = [stack.enter_context(firm.connect(name)) for _ in people]
        with gate(server, firm, FAILS):
            for started, (connection, person) in enumerate(zip(connections, people, strict=True), 1):
                start(connection, probe(person))
                wait_for_readers(firm, started)
        assert len({outcome(each) for each in connections}) == 1
        wait_for_readers(firm, 0)
    query = "SELECT detail ->> 'query' FROM pgveil.events WHERE kind = 'refusal' AND actor = %s ORDER BY id"
    eventually(lambda: len(rows(firm.steward, query, [name])) == len(people))
    assert rows(firm.steward, query, [name]) == [(probe(person),) for person in people]


@pytest.mark.parametrize(
    "sql",
    [
        probe(20),
        f"{COUNT} WHERE pay > (SELECT 1 / (n - n) FROM ({probe(20)}) q(n))",
    ],
)
def test_a_read_that_succeeds_after_the_hold_is_neither_answered_nor_stored(server, firm, sql):
    """The read ends well within a beat, so nearly always before the proxy has heard of the hold."""
    with firm.connect() as ana:
        name = ana.info.user
        with server.connect(firm.database) as keeper:
            keeper.execute("SELECT pg_advisory_lock(1020)")
            start(ana, sql)
            wait_for_readers(firm, 1)
            # The read goes on the moment that the hold is there.
            keeper.execute("SELECT pgveil.record_incident(%s, -pg_backend_pid(), '22012')", [name])
            keeper.execute("SELECT pg_advisory_unlock(1020)")
        assert b"on hold" in outcome(ana)
    assert answers(firm, name) == 0


@pytest.mark.parametrize("escape", ["cancel_safe", "close"])
def test_leaving_just_after_the_failure_does_not_get_round_it(server, firm, escape):
    with firm.connect() as ana, server.connect(firm.database) as locker:
        name, logged = ana.info.user, firm.proxy.log.count("holding an analyst")
        with locker.transaction():
            locker.execute("LOCK pgveil.events IN SHARE MODE")
            start(ana, probe(FAILS))
            eventually(lambda: firm.proxy.log.count("holding an analyst") > logged)
            getattr(ana, escape)()
            if escape == "cancel_safe":
                assert outcome(ana)
        assert len(eventually(lambda: incidents(firm, name))) == 1
    with firm.connect(name, port=firm.other.port) as ana:
        assert sqlstate(ana, COUNT) == "42501"


def test_an_incident_that_cannot_be_recorded_holds_in_every_proxy_until_it_can(firm):
    firm.steward.execute("ALTER TABLE pgveil._incidents ADD CONSTRAINT broken CHECK (false) NOT VALID")
    with firm.connect() as ana, firm.connect(ana.info.user, port=firm.other.port) as elsewhere:
        try:
            assert (
                sqlstate(ana, probe(FAILS)) == sqlstate(ana, COUNT) == sqlstate(elsewhere, COUNT) == "42501"
            )
            assert not incidents(firm, ana.info.user)
        finally:
            firm.steward.execute("ALTER TABLE pgveil._incidents DROP CONSTRAINT broken")
        eventually(lambda: incidents(firm, ana.info.user))
        firm.steward.execute("SELECT pgveil.lift_hold(%s)", [ana.info.user])
        eventually(lambda: sqlstate(elsewhere, COUNT) is None)


def test_cancels_lost_connections_schema_changes_and_free_reads_do_not_count(server, firm):
    firm.steward.execute("CREATE TABLE bands AS SELECT 1007::int2 AS pay; SELECT pgveil.expose('bands')")
    firm.steward.execute("CREATE TABLE temps AS TABLE staff; SELECT pgveil.protect_rows('temps')")
    with firm.connect() as ana:
        assert sqlstate(ana, probe(CANCELS)) == "58000"
        assert sqlstate(ana, "SELECT FROM bands WHERE pay::text = 'x'") == "22012"
        with gate(server, firm, 20):
            start(ana, probe(20))
            wait_for_readers(firm, 1)
            firm.steward.execute("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                                    WHERE wait_event = 'advisory' AND datname = current_database()""")
            assert b"could not answer" in outcome(ana)
        with server.connect(firm.database) as changer, changer.transaction():
            changer.execute("ALTER TABLE temps ALTER pay TYPE uuid USING NULL")
            start(ana, "SELECT sum(pay) FROM temps")
            eventually(lambda: rows(firm.steward, "SELECT FROM pg_locks WHERE NOT granted"))
        assert b"changed while the query ran" in outcome(ana)
        assert rows(ana, COUNT) == [(1000,)]
        assert not incidents(firm, ana.info.user)


def test_running_out_of_room_counts(deployment):
    deployment.steward.execute(f"""
        CREATE TABLE notes AS SELECT n % 5000 AS who, md5(n::text) AS word FROM generate_series(1, 100000) n;
        SELECT pgveil.protect('notes', person => 'who');
        ALTER DATABASE {deployment.database} SET work_mem = 64;
        ALTER DATABASE {deployment.database} SET temp_file_limit = 500""")
    with deployment.serving(), deployment.connect() as ana:
        assert sqlstate(ana, "SELECT count(DISTINCT word) FROM notes") == "42501"
        assert [each["sqlstate"] for each in incidents(deployment, ana.info.user)] == ["53400"]


def test_a_fault_of_our_own_on_exact_values_counts(deployment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from pgveil.rewriter.bounded.pooled import BoundedQuery\n"
        "BoundedQuery.totals = lambda self, records: int('confi' + 'dential')\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with deployment.serving(env={**os.environ, "PYTHONPATH": path}), deployment.connect() as ana:
        assert sqlstate(ana, COUNT) == "42501"
        assert [each["sqlstate"] for each in incidents(deployment, ana.info.user)] == ["XX000"]
        assert "adding noise failed" in deployment.proxy.log
        assert "confidential" not in deployment.proxy.log


def test_a_replicas_error_counts_though_the_primary_would_answer_but_its_conflicts_do_not():
    with run_source_server(fsync="off") as server, deploy(server) as firm:
        firm.steward.execute(TABLES)
        with standby(server) as (port, _):
            url = firm.dsn.replace(f":{server.cluster.port}/", f":{port}/")
            eventually(lambda: try_connect(url)).close()
            with firm.serving("--replica", url), firm.connect() as ana:
                eventually(lambda: sqlstate(ana, probe(FILLS_A_REPLICA)) == "42501")
                assert [each["sqlstate"] for each in incidents(firm, ana.info.user)] == ["53100"]
                firm.steward.execute("SELECT pgveil.lift_hold(%s)", [ana.info.user])
                assert [rows(ana, probe(CONFLICTS)) for _ in range(3)] == [[(1,)]] * 3


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"C": "ZZ999"}, True),
        ({"C": "0A000"}, True),
        ({"C": "42P22"}, True),
        ({"C": "42501"}, False),
        ({"C": "42501", "W": "PL/pgSQL function trap(integer)"}, True),
        ({"C": "55P03"}, False),
    ],
)
def test_whatever_is_not_known_to_be_harmless_counts(fields, counts):
    assert sqlstate_from_data(asyncpg.PostgresError.new(fields)) == (fields["C"] if counts else None)
