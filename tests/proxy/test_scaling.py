"""Several workers on one port, and reads on streaming replicas and through postgres_fdw."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from pgveil.proxy.stage.cluster import SUPERUSER
from support.answers import assert_same_answer
from support.proxy import deploy, eventually, has_ended, sqlstate
from support.source import PASSWORD, run_source_server
from support.standby import standby, try_connect

COUNT = "SELECT count(*) FROM staff"


def workers_of(deployment):
    lead = psutil.Process(deployment.proxy.process.pid)
    return [lead, *deployment.proxy.children("worker")]


@contextmanager
def only(worker, deployment):
    """New connections go to this worker."""
    others = [each for each in workers_of(deployment) if each != worker]
    for each in others:
        each.suspend()
    try:
        yield
    finally:
        for each in others:
            each.resume()


def connect_to_each(deployment, analyst, **options):
    eventually(lambda: len(workers_of(deployment)) == 2)
    lead, second = workers_of(deployment)
    with only(lead, deployment):
        first = deployment.connect(analyst, **options)
    with only(second, deployment):
        return first, deployment.connect(analyst, **options)


def test_workers_share_the_stage_the_budget_and_cancelling(server, deployment):
    analyst = deployment.create_analyst(budget=1)
    with deployment.serving("--workers", 2):
        one, other = connect_to_each(deployment, analyst, epsilon=1)
        with one, other, ThreadPoolExecutor(2) as pool:
            assert one.execute("SELECT count(*) FROM pg_stat_activity WHERE usename = user").fetchone() == (
                2,
            )
            for connection, elsewhere in zip((one, other), reversed(workers_of(deployment)), strict=True):
                sleeping = pool.submit(sqlstate, connection, "SELECT pg_sleep(100)")
                watcher = other if connection is one else one
                query = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
                eventually(lambda watcher=watcher, query=query: watcher.execute(query).fetchone())
                with only(elsewhere, deployment):
                    connection.cancel_safe()
                assert sleeping.result() == "57014"
            barrier = threading.Barrier(2)
            states = pool.map(lambda each: barrier.wait() < 2 and sqlstate(each, COUNT), (one, other))
            assert set(states) == {None, "53400"}
            deployment.steward.execute("SELECT pgveil.hide('staff', 'pay')")
            eventually(lambda: sqlstate(other, "SELECT avg(pay) FROM staff") == "42703")
        everyone = psutil.Process(deployment.proxy.process.pid).children(recursive=True)
    assert psutil.wait_procs(everyone, timeout=20)[1] == []


def test_a_worker_is_replaced_and_ends_with_a_killed_proxy(deployment):
    analyst = deployment.create_analyst()
    with deployment.serving("--workers", 2):
        (first,) = eventually(lambda: workers_of(deployment)[1:])
        first.kill()
        eventually(lambda: workers_of(deployment)[1:] not in ([], [first]))
        for connection in connect_to_each(deployment, analyst):
            with connection:
                assert connection.execute(COUNT).fetchone() == (1000,)
        lead, second = workers_of(deployment)
        lead.kill()
        eventually(lambda: has_ended(second))


@pytest.fixture
def replicated():
    with ExitStack() as stack:
        server = stack.enter_context(run_source_server(fsync="off"))
        deployment = stack.enter_context(deploy(server))
        deployment.steward.execute("""CREATE TABLE staff AS SELECT generate_series(1, 1000) AS id;
                                      CREATE TABLE teams AS SELECT 1 AS id;
                                      SELECT pgveil.expose('teams');
                                      SELECT pgveil.protect('staff', person => 'id')""")
        port, kill = stack.enter_context(standby(server))
        url = deployment.dsn.replace(f":{server.cluster.port}/", f":{port}/")
        replica = stack.enter_context(eventually(lambda: try_connect(url)))
        # A standby refuses this level.
        deployment.steward.execute(
            f"ALTER DATABASE {deployment.database} SET default_transaction_isolation = serializable"
        )
        eventually(lambda: replica.execute("SELECT 1 FROM pg_db_role_setting").fetchone())
        yield stack.enter_context(deployment.serving("--replica", url)), replica, kill


@pytest.fixture
def deployment_with_two_replicas():
    with ExitStack() as stack:
        server = stack.enter_context(run_source_server(fsync="off", autovacuum="off"))
        deployment = stack.enter_context(deploy(server))
        deployment.steward.execute("""
            CREATE TABLE visits AS
            SELECT n % 200 AS person, n % 3 AS ward, n % 7 * 1.5 AS cost FROM generate_series(1, 2000) n;
            SELECT pgveil.protect('visits', person => 'person')""")
        options, replicas = [], []
        for _ in range(2):
            port, kill = stack.enter_context(standby(server, "--log_statement=all"))
            url = deployment.dsn.replace(f":{server.cluster.port}/", f":{port}/")
            replicas.append(stack.enter_context(eventually(lambda url=url: try_connect(url))))
            options += ["--replica", url]
        yield stack.enter_context(deployment.serving(*options)), replicas, kill


def test_reads_go_to_a_replica_while_it_keeps_up_and_lives(replicated):
    deployment, replica, kill = replicated
    reads = "SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 'staff'"
    with deployment.connect() as analyst:

        def count():
            return analyst.execute(COUNT).fetchone()[0]

        eventually(lambda: count() == 1000 and replica.execute(reads).fetchone()[0])
        assert deployment.charges(analyst) > 0
        streamed = reads.replace("staff", "teams")
        eventually(
            lambda: analyst.execute("TABLE teams").rowcount and replica.execute(streamed).fetchone()[0]
        )

        replica.execute("SELECT pg_wal_replay_pause()")
        eventually(
            lambda: replica.execute("SELECT pg_get_wal_replay_pause_state()").fetchone() == ("paused",)
        )
        deployment.steward.execute("INSERT INTO staff VALUES (1001)")
        eventually(lambda: count() == 1001)

        replica.execute("SELECT pg_wal_replay_resume()")
        replica.execute("""SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity
                           WHERE application_name = 'pgveil' AND query = 'ROLLBACK' """)
        before = replica.execute(reads).fetchone()
        eventually(lambda: count() == 1001 and replica.execute(reads).fetchone() > before)
        kill()
        assert analyst.execute("TABLE teams").fetchall() == [(1,)]
        assert [count() for _ in range(10)] == [1001] * 10
    eventually(lambda: "replica 1" in deployment.proxy.log)


def test_a_large_tables_people_are_sliced_over_the_replicas(deployment_with_two_replicas):
    deployment, replicas, kill = deployment_with_two_replicas
    steward = deployment.steward

    def logs():
        return [replica.execute("SELECT pg_read_file('log')").fetchone()[0] for replica in replicas]

    def slices_read(sql):
        """For each replica, all the slices that it has read. The answer must be the true one."""
        assert_same_answer(analyst.execute(sql), steward.execute(sql))
        return [re.findall(r"& 2147483647\) \+ (\d)\) % 2", log) for log in logs()]

    by_ward = "SELECT ward, count(*), avg(cost) FROM visits GROUP BY 1 ORDER BY 1"
    with deployment.connect() as analyst:
        # Each is in use once the proxy has seen that it keeps up.
        eventually(lambda: slices_read(by_ward) and all("FROM bins" in log for log in logs()))
        assert slices_read(by_ward) == [[], []]
        steward.execute("UPDATE pg_class SET reltuples = 2e6 WHERE relname = 'visits'")
        assert slices_read(by_ward) == [["0"], ["1"]]
        for unsliced in (
            "SELECT count(DISTINCT cost) FROM visits",
            "SELECT count(*) FROM visits a JOIN visits b USING (person, ward)",
        ):
            assert slices_read(unsliced) == [["0"], ["1"]]
        busy = "SELECT FROM pg_stat_activity WHERE application_name = 'pgveil' AND state <> 'idle'"
        eventually(lambda: not any(replica.execute(busy).rowcount for replica in replicas))
        kill()
        for _ in range(3):
            assert_same_answer(analyst.execute(by_ward), steward.execute(by_ward))


SHARD = """
CREATE SERVER shard{n} FOREIGN DATA WRAPPER postgres_fdw
OPTIONS (host '127.0.0.1', port '{port}', dbname 'postgres');
CREATE USER MAPPING FOR PUBLIC SERVER shard{n} OPTIONS (user '{user}', password '{password}');
CREATE FOREIGN TABLE sales{n} PARTITION OF sales FOR VALUES WITH (MODULUS 2, REMAINDER {n})
SERVER shard{n} OPTIONS (table_name 'sales');
"""


def test_people_are_aggregated_on_their_shards(deployment):
    steward, columns = deployment.steward, "(buyer int NOT NULL, shop text, price numeric(8, 2))"
    steward.execute(f"CREATE EXTENSION postgres_fdw; CREATE TABLE sales {columns} PARTITION BY HASH (buyer)")
    logged = {"log_statement": "all", "fsync": "off"}
    with run_source_server(**logged) as one, run_source_server(**logged) as two:
        for n, shard in enumerate((one, two)):
            with shard.connect("postgres") as connection:
                connection.execute(f"CREATE TABLE sales {columns}")
            steward.execute(SHARD.format(n=n, port=shard.cluster.port, user=SUPERUSER, password=PASSWORD))
        steward.execute("""INSERT INTO sales
                           SELECT n % 200, 'shop ' || n % 3, n / 7.0 FROM generate_series(1, 2000) n;
                           SELECT pgveil.protect('sales', person => 'buyer')""")
        with deployment.serving(), deployment.connect() as analyst:
            for sql in (
                "SELECT count(*), count(DISTINCT buyer), sum(price) FROM sales WHERE price > 5",
                "SELECT shop, count(shop), avg(price) FROM sales GROUP BY 1 ORDER BY 1",
            ):
                logs = [shard.cluster.folder / "log" for shard in (one, two)]
                expected, starts = steward.execute(sql), [log.stat().st_size for log in logs]
                assert_same_answer(analyst.execute(sql), expected)
                for log, start in zip(logs, starts, strict=True):
                    (remote,) = re.findall(r"CURSOR FOR\s+(SELECT .*)", log.read_text()[start:])
                    assert re.match(r"SELECT buyer, .*sum\(.* GROUP BY 1", remote), remote
