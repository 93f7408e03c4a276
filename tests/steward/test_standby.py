"""A charge does not return before a synchronous standby has it, whatever the session's settings."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from pgveil.sql.migrate import migrate
from support.proxy import eventually
from support.source import run_source_server
from support.standby import standby, try_connect

CHARGE = "SELECT pgveil.charge('ana', %s, 0.001, false)"


@pytest.fixture(scope="module")
def servers():
    """The primary, and a superuser's connection to its synchronous standby."""
    settings = {"fsync": "off", "synchronous_standby_names": "walreceiver", "synchronous_commit": "local"}
    with run_source_server(**settings) as server, server.connect("postgres") as steward:
        migrate(steward)
        steward.execute("SELECT pgveil.create_analyst('ana', 'pw')")
        with standby(server) as (port, _):
            url = server.url("postgres").replace(f":{server.cluster.port}/", f":{port}/")
            with eventually(lambda: try_connect(url)) as replica:
                yield server, replica


@contextmanager
def cut_off(replica):
    [(primary,)] = replica.execute("SHOW primary_conninfo")
    replica.execute("ALTER SYSTEM SET primary_conninfo = ''")
    replica.execute("SELECT pg_reload_conf()")
    eventually(lambda: not replica.execute("TABLE pg_stat_wal_receiver").fetchall())
    try:
        yield
    finally:
        quoted = primary.replace("'", "''")
        replica.execute(f"ALTER SYSTEM SET primary_conninfo = '{quoted}'")
        replica.execute("SELECT pg_reload_conf()")


@contextmanager
def not_applying(replica):
    replica.execute("SELECT pg_wal_replay_pause()")
    eventually(lambda: replica.execute("SELECT pg_get_wal_replay_pause_state()").fetchone() == ("paused",))
    try:
        yield
    finally:
        replica.execute("SELECT pg_wal_replay_resume()")


@pytest.mark.parametrize(
    ("setting", "hindrance"),
    [("off", cut_off), ("local", cut_off), ("remote_write", cut_off), ("remote_apply", not_applying)],
)
def test_a_charge_waits_for_the_standby(servers, setting, hindrance):
    server, replica = servers
    with server.connect("postgres") as proxy, server.connect("postgres") as watcher:
        proxy.execute(f"SET synchronous_commit = {setting}")
        waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        with ThreadPoolExecutor(1) as pool:
            with hindrance(replica):
                charging = pool.submit(proxy.execute, CHARGE, [setting])
                eventually(lambda: charging.done() or watcher.execute(waiting).rowcount)
                assert not charging.done()
            charging.result()
        assert proxy.execute("SHOW synchronous_commit").fetchone() == (setting,)
    eventually(lambda: replica.execute("SELECT FROM pgveil.ledger WHERE query = %s", [setting]).rowcount)


def test_a_standby_must_flush_a_charge_and_not_only_write_it(steward):
    steward.run("SELECT pgveil.create_analyst('ana', 'pw'); SET LOCAL synchronous_commit = remote_write")
    steward.run(CHARGE, "q")
    assert steward.value("SHOW synchronous_commit") == "on"
