"""PgBouncer between the proxy and the source, where the application shares its connections."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from pgveil.proxy.stage.cluster import SUPERUSER
from support.gate import GATED_COUNT, closed_gate, install_gate
from support.pooler import pgbouncer
from support.proxy import PGVEIL, Deployment, eventually, sqlstate
from support.source import PASSWORD

TABLES = """
CREATE TABLE staff AS SELECT id, id % 4 AS team FROM generate_series(1, 1000) id;
CREATE TABLE teams AS SELECT generate_series(0, 3) AS team;
SELECT pgveil.protect('staff', person => 'id'), pgveil.expose('teams');
SELECT pgveil.configure('total_epsilon', '1e22');
"""
ENDLESS = [f"teams t{number}" for number in range(15)]
# All that one client of a connection could leave to the next.
STATE = """
SELECT current_user::text,
       ARRAY(SELECT name || '=' || setting FROM pg_settings WHERE name !~ '^plpgsql|^application_name'),
       (SELECT count(*) FROM pg_prepared_statements),
       (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
"""


@pytest.fixture(scope="module", params=["session", "transaction"])
def pooled(request, server):
    """Installed and served through the pooler, in a database whose default level is the strictest."""
    with (
        server.database() as database,
        server.connect(database) as steward,
        pgbouncer(server.cluster.port, database, SUPERUSER, PASSWORD) as url,
    ):
        steward.execute(f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
        deployed = Deployment(server, database, steward)
        deployed.dsn = f"{url}/{request.param}"
        with psycopg.connect(deployed.dsn, autocommit=True) as application:
            deployed.state = application.execute(STATE).fetchone()
        subprocess.run([PGVEIL, "init", "--database", deployed.dsn], check=True, capture_output=True)
        steward.execute(TABLES)
        install_gate(steward)
        with deployed.serving():
            yield deployed


def test_answers_charges_and_alerts_work_and_leave_nothing_on_the_applications_connections(pooled):
    def ask(number):
        with pooled.connect(name) as ana:
            ana.execute(f"SET TimeZone = 'Etc/GMT+{number}'")
            assert sqlstate(ana, "SELECT 1 / team FROM teams") == "22012"
            ana.execute("SET client_encoding = LATIN1; SET bytea_output = escape")
            assert ana.execute("SELECT 'é', team FROM teams ORDER BY 2").fetchall()[-1] == ("é", 3)
            with ana.transaction():  # A stream that is given up half way.
                ana.execute(f"DECLARE c NO SCROLL CURSOR FOR SELECT * FROM {', '.join(ENDLESS)}; FETCH c")
            sql = "SELECT team, count(*) FROM staff JOIN teams USING (team) GROUP BY 1 ORDER BY 1"
            return {tuple(ana.execute(sql).fetchall()) for _ in range(4)}

    name = pooled.create_analyst()
    with ThreadPoolExecutor(6) as pool:
        assert set().union(*pool.map(ask, range(6))) == {tuple((team, 250) for team in range(4))}
    charges = pooled.steward.execute("SELECT count(*) FROM pgveil.statements WHERE analyst = %s", [name])
    assert charges.fetchone() == (24,)
    pooled.steward.execute("SELECT pgveil.record_incident(%s, -1, '22012')", [name])
    eventually(lambda: "alert hold" in pooled.proxy.log)

    with ExitStack() as stack:  # Each open transaction takes another of the pooler's connections.
        count = 16 if pooled.dsn.endswith("transaction") else 1
        applications = [stack.enter_context(psycopg.connect(pooled.dsn)) for _ in range(count)]
        assert [each.execute(STATE).fetchone() for each in applications] == [pooled.state] * count


def test_repeats_wait_for_the_first_and_pay_once(server, pooled):
    name = pooled.create_analyst()
    waiting = """SELECT count(*) FROM pg_stat_activity
                 WHERE wait_event = 'advisory' AND datname = current_database()"""
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        connections = [stack.enter_context(pooled.connect(name, options="")) for _ in range(3)]
        with closed_gate(server, pooled) as reading:
            answers = pool.map(lambda each: each.execute(GATED_COUNT).fetchone(), connections)
            eventually(lambda: pooled.steward.execute(waiting).fetchone() == (3,))
            assert reading() == 1
        assert (len(set(answers)), pooled.charges(connections[0])) == (1, 1)


def test_a_cancel_reaches_the_source(server, pooled):
    with pooled.connect() as ana, ThreadPoolExecutor(1) as pool, closed_gate(server, pooled) as reading:
        outcome = pool.submit(sqlstate, ana, GATED_COUNT)
        eventually(reading)
        ana.cancel_safe()
        assert outcome.result() == "57014"
        eventually(lambda: not reading())
        assert ana.execute("SELECT count(*) FROM staff").fetchone() == (1000,)


def test_more_statements_than_the_pooler_has_connections_all_get_their_answers(server, deployment):
    """If readers took them all, each would wait for ever for one on which to pay."""
    install_gate(deployment.steward)
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        url = stack.enter_context(
            pgbouncer(server.cluster.port, deployment.database, SUPERUSER, PASSWORD, size=4)
        )
        deployment.dsn = f"{url}/transaction"
        stack.enter_context(deployment.serving())
        analysts = [stack.enter_context(deployment.connect()) for _ in range(8)]
        with closed_gate(server, deployment):
            answers = pool.map(lambda each: each.execute(GATED_COUNT).fetchone(), analysts)
            eventually(lambda: "pooler has no connection to spare" in deployment.proxy.log)
        assert (list(answers), list(map(deployment.charges, analysts))) == ([(1000,)] * 8, [1] * 8)
