"""Loads, locks and changes of schema cost no charge, and stop only those who need the same tables."""

import select
import time
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from pgveil.engine.readers import MAX_READERS
from support.gate import GATED_COUNT, closed_gate, install_gate
from support.proxy import deploy, eventually, sqlstate

TABLES = """
CREATE TABLE staff (id int PRIMARY KEY, pay int, grade int);
INSERT INTO staff SELECT id, 1000 + id, id % 3 FROM generate_series(1, 1000) id;
CREATE TABLE guests AS SELECT generate_series(1, 500) AS id;
CREATE TABLE teams AS SELECT 'a' AS name;
SELECT pgveil.protect('staff', person => 'id'), pgveil.protect('guests', person => 'id');
SELECT pgveil.expose('teams');
"""
COUNT = "SELECT count(*) FROM staff"


@pytest.fixture(scope="module")
def firm(server):
    """Its source ends slow statements and idle transactions, but not the tests' own."""
    with deploy(server) as deployed, ExitStack() as stack:
        deployed.steward.execute(TABLES)
        install_gate(deployed.steward)
        role = f"hasty_{deployed.database}"
        deployed.steward.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'test-password' IN ROLE pgveil_proxy")
        deployed.dsn = server.url(deployed.database, role)
        stack.enter_context(deployed.serving())
        for setting in ("statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"):
            deployed.steward.execute(f"ALTER ROLE {role} SET {setting} = '1s'")
        deployed.steward.execute(
            "SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity WHERE usename = %s", [role]
        )
        with deployed.connect() as ana:
            eventually(lambda: sqlstate(ana, COUNT) is None)
        yield deployed


def start(connection, sql):
    connection.pgconn.send_query(sql.encode())


def outcome(connection):
    """The first value, or else the error."""
    assert select.select([connection.pgconn.socket], [], [], 20)[0]
    (result,) = iter(connection.pgconn.get_result, None)
    return (result.get_value(0, 0) if result.ntuples else result.error_message).decode()


@contextmanager
def in_transaction(server, firm, sql):
    with server.connect(firm.database) as loader, loader.transaction():
        loader.execute(sql)
        yield loader


def wait_for_a_blocked_reader(firm):
    query = """SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'
               AND application_name = 'pgveil' AND datname = current_database()"""
    eventually(lambda: firm.steward.execute(query).fetchone())


@pytest.mark.parametrize("load", ["LOCK staff", "REINDEX TABLE staff"])
def test_a_statement_waits_for_its_tables_before_it_is_charged(server, firm, load):
    with firm.connect() as ana:
        with in_transaction(server, firm, load):
            start(ana, COUNT)
            wait_for_a_blocked_reader(firm)
            assert firm.charges(ana) == 0
        assert (outcome(ana), firm.charges(ana)) == ("1000", 1)


def test_a_table_that_changed_during_the_wait_costs_nothing(server, firm):
    firm.steward.execute("CREATE TABLE temps AS TABLE staff; SELECT pgveil.protect_rows('temps')")
    with firm.connect() as ana:
        with in_transaction(server, firm, "ALTER TABLE temps DROP COLUMN pay"):
            start(ana, "SELECT sum(pay) FROM temps")
            wait_for_a_blocked_reader(firm)
        assert "Nothing was charged" in outcome(ana)
        assert firm.charges(ana) == 0


def test_a_load_that_locks_in_another_order_is_not_ended_as_a_deadlock(server, firm):
    with firm.connect() as ana:
        with in_transaction(server, firm, "LOCK teams") as loader:
            start(ana, "SELECT count(*) FROM staff, teams")
            wait_for_a_blocked_reader(firm)
            loader.execute("LOCK staff")
        assert (outcome(ana), firm.charges(ana)) == ("1000", 1)


@pytest.mark.parametrize("stuck", ["LOCK staff", "SELECT pgveil.forget_answers()"])
def test_many_who_wait_leave_the_others_their_connections(server, firm, stuck):
    with ExitStack() as stack:
        waiting = [stack.enter_context(firm.connect()) for _ in range(MAX_READERS + 2)]
        other = stack.enter_context(firm.connect())
        other.execute("SET statement_timeout = '20s'")
        with in_transaction(server, firm, stuck):
            for each in waiting:
                start(each, COUNT)
            wait_for_a_blocked_reader(firm)
            firm.steward.execute(f"COMMENT ON TABLE teams IS $${stuck}$$")
            comment = "SELECT obj_description('teams'::regclass)"
            eventually(lambda: other.execute(comment).fetchone() == (stuck,))
            assert other.execute("TABLE teams").fetchall() == [("a",)]
            assert sqlstate(other, "TABLE pgveil.my_budget") is None
            if stuck == "LOCK staff":
                assert other.execute("SELECT count(*) FROM guests").fetchall() == [(500,)]
        assert {(outcome(each), firm.charges(each)) for each in waiting} == {("1000", 1)}


def test_comments_new_keys_and_the_roles_own_timeouts_do_not_end_a_paid_read(server, firm):
    with firm.connect() as ana, firm.connect() as bob:
        with closed_gate(server, firm) as waiting:
            start(ana, GATED_COUNT)
            eventually(waiting)
            firm.steward.execute("""COMMENT ON TABLE staff IS 'All'; COMMENT ON COLUMN staff.pay IS 'Gross';
                                    CREATE UNIQUE INDEX ON staff (pay)""")
            comment = "SELECT obj_description('staff'::regclass)"
            eventually(lambda: bob.execute(comment).fetchone() == ("All",))
            firm.steward.execute("SELECT pg_sleep(1.1)")
        assert (outcome(ana), firm.charges(ana)) == ("1000", 1)


def test_a_restriction_does_end_a_paid_read(server, firm):
    with firm.connect() as ana:
        with closed_gate(server, firm) as waiting:
            start(ana, f"{GATED_COUNT} AND grade >= 0")
            eventually(waiting)
            firm.steward.execute("SELECT pgveil.hide('staff', 'grade')")
        assert "A charge that was made stays" in outcome(ana)
        assert firm.charges(ana) == 1


@pytest.mark.parametrize("ending", ["cancel", "timeout", "disconnect"])
def test_the_source_stops_working_when_the_analyst_stops_waiting(server, firm, ending):
    with firm.connect() as ana, closed_gate(server, firm) as waiting:
        ana.execute(f"SET statement_timeout = {1500 if ending == 'timeout' else 0}")
        start(ana, GATED_COUNT)
        eventually(waiting)
        if ending == "disconnect":
            ana.close()
        else:
            if ending == "cancel":
                ana.cancel_safe()
            assert ("timeout" if ending == "timeout" else "user request") in outcome(ana)
        eventually(lambda: not waiting())
        with in_transaction(server, firm, "SET LOCAL lock_timeout = '20s'; LOCK staff"):
            pass


def test_the_source_and_the_stage_share_one_timeout(server, firm):
    """Each takes 2 of the 3 seconds."""
    with firm.connect() as ana:
        ana.execute("SET statement_timeout = '3s'")
        with closed_gate(server, firm):
            start(ana, f"SELECT count, pg_sleep(2) FROM ({GATED_COUNT}) q")
            time.sleep(2)
        assert "due to statement timeout" in outcome(ana)
        ana.execute("RESET statement_timeout")
        assert ana.execute(COUNT).fetchall() == [(1000,)]


def test_a_timeout_does_not_outlast_its_statement_in_a_pipeline(firm):
    with firm.connect() as ana:
        ana.execute("SET statement_timeout = '3s'")
        with ana.pipeline():
            count = ana.execute(COUNT)
            ana.execute("SET statement_timeout = 0")
            slept = ana.execute("SELECT pg_sleep(3.2)")
        assert (count.fetchall(), slept.fetchall()) == ([(1000,)], [("",)])


def test_too_many_bytes_are_refused_before_the_charge(firm):
    long_rows = "SELECT n, repeat('x', 1000000) AS body FROM generate_series(1, 100) n"
    firm.steward.execute(f"CREATE TABLE notes AS {long_rows}; SELECT pgveil.expose('notes')")
    with firm.connect() as ana:
        for sql in (
            f"SELECT length(body), count FROM notes, ({COUNT}) q",
            f"SELECT count(*) FROM staff JOIN ({long_rows}) q ON id = length(body)",
        ):
            start(ana, sql)
            assert "more than 64 MB" in outcome(ana)
        assert firm.charges(ana) == 0
        narrowed = f"SELECT length(body), count FROM (SELECT body FROM notes WHERE n < 3) few, ({COUNT}) q"
        assert ana.execute(narrowed).fetchall() == [(1_000_000, 1000)] * 2


def test_a_lock_under_a_declared_view_does_not_hold_up_the_policy(server, firm):
    firm.steward.execute("CREATE VIEW visitors AS TABLE guests; SELECT pgveil.declare_view('visitors')")
    name = firm.create_analyst()
    with firm.connect(name) as ana, in_transaction(server, firm, "LOCK guests"):
        firm.steward.execute("SELECT pgveil.set_password(%s, 'another')", [name])
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            firm.connect(name)
        assert ana.execute(COUNT).fetchone() == (1000,)


def test_nobody_logs_in_on_a_policy_that_cannot_be_read(firm):
    name = firm.create_analyst()
    firm.connect(name).close()
    firm.steward.execute("ALTER FUNCTION pgveil.policy_version RENAME TO gone")
    try:
        with pytest.raises(psycopg.OperationalError, match="cannot read its policy"):
            firm.connect(name)
    finally:
        firm.steward.execute("ALTER FUNCTION pgveil.gone RENAME TO policy_version")
    firm.connect(name).close()


def test_a_swap_ends_no_open_transaction(firm):
    build = "CREATE TABLE {} (id int {}); INSERT INTO {} SELECT generate_series(1, {})"
    firm.steward.execute(build.format("sales", "PRIMARY KEY", "sales", 100))
    firm.steward.execute("SELECT pgveil.protect('sales', person => 'id')")
    has_key = "SELECT EXISTS (SELECT FROM pg_index WHERE indrelid = 'sales'::regclass)"
    with firm.connect(autocommit=False) as ana, firm.connect() as bob:
        assert ana.execute("SELECT count(*) FROM sales").fetchone() == (100,)
        firm.steward.execute("DROP TABLE sales")
        firm.connect().close()  # A login waits until the stage has followed.
        assert sqlstate(bob, "SELECT count(*) FROM sales") == "55000"
        firm.steward.execute(build.format("sales", "", "sales", 200))
        eventually(lambda: sqlstate(bob, "SELECT count(*) FROM sales") is None)
        assert ana.execute("SELECT count(*) FROM sales").fetchone() == (200,)
        ana.commit()
        eventually(lambda: bob.execute(has_key).fetchone() == (False,))


def test_a_table_that_many_point_at_changes_without_ending_transactions_on_the_others(firm):
    firm.steward.execute("CREATE TABLE hub (id int PRIMARY KEY, a int UNIQUE, b int NOT NULL, c int)")
    for number in range(20):
        firm.steward.execute(f"CREATE TABLE spoke{number} (id int REFERENCES hub)")
    firm.steward.execute("COMMENT ON COLUMN hub.c IS 'Last'; SELECT pgveil.protect('hub', person => 'id')")
    described = """
        SELECT ARRAY(SELECT concat(attname, attnotnull, col_description(attrelid, attnum)) FROM pg_attribute
                     WHERE attrelid = 'hub'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
               (SELECT count(*) FROM pg_index WHERE indrelid = 'hub'::regclass),
               (SELECT count(*) FROM pg_constraint WHERE confrelid = 'hub'::regclass)"""
    with firm.connect(autocommit=False) as ana, firm.connect() as bob:
        ana.execute("SELECT count(*) FROM spoke0")
        for change, expected in [
            ("hide", (["idt", "bt", "cfLast"], 1, 20)),
            ("show", (["idt", "af", "bt", "cfLast"], 2, 20)),
        ]:
            firm.steward.execute(f"SELECT pgveil.{change}('hub', 'a')")
            eventually(lambda expected=expected: bob.execute(described).fetchone() == expected)
        assert sqlstate(ana, "SELECT 1") is None
