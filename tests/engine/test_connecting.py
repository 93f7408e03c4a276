"""The source's DSN is read as libpq reads it, and connections that go silent are replaced."""

import asyncio
import socket
import subprocess
import threading
from contextlib import closing

import pytest
from psycopg.conninfo import make_conninfo

from pgveil.engine import pool as pools
from pgveil.engine import readers
from pgveil.engine.address import address
from pgveil.engine.pool import Pool
from pgveil.engine.source import open_source
from pgveil.model.errors import ClientError, SetupError
from pgveil.model.policy import Name
from support.proxy import PGVEIL, eventually
from support.source import run_source_server
from support.standby import standby, try_connect
from support.tap import Tap


def connected(dsn, look=lambda driver: driver.socket.getpeername()[:2]):
    async def connect():
        driver = await address(dsn, "--database").connect(prepares=True)
        try:
            return look(driver)
        finally:
            driver.terminate()

    return asyncio.run(connect())


def test_of_several_hosts_it_takes_the_primary_past_closed_silent_and_standby_ones():
    with (
        run_source_server(fsync="off") as server,
        standby(server) as (replica, _),
        socket.socket() as closed,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        eventually(lambda: try_connect(make_conninfo(server.url("postgres"), port=replica))).close()
        closed.bind(("127.0.0.1", 0))
        ports = [closed.getsockname()[1], silent.getsockname()[1], replica, server.cluster.port]
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        url = server.url("postgres").replace(f"127.0.0.1:{server.cluster.port}", hosts)
        assert connected(f"{url}?connect_timeout=2") == ("127.0.0.1", server.cluster.port)


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with run_source_server(fsync="off", listen_addresses="::1") as server:
        url = server.url("postgres").replace("127.0.0.1", "[::1]")
        for dsn in (url, make_conninfo(url), make_conninfo(url, host="", hostaddr="::1")):
            assert connected(dsn) == ("::1", server.cluster.port)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", (1, 10, 5, 3, 25_000)),
        ("keepalives_idle=30&keepalives_interval=2&keepalives_count=4", (1, 30, 2, 4, 38_000)),
        ("tcp_user_timeout=9000&client_encoding=latin1&sslsni=1&channel_binding=prefer", (1, 10, 5, 3, 9000)),
        ("keepalives=0", (0,)),
    ],
)
def test_keepalives_are_on_unless_the_dsn_says_otherwise(server, options, expected):
    def look(driver):
        names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
        times = [driver.socket.getsockopt(socket.IPPROTO_TCP, name) for name in names]
        return (driver.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), *times)

    assert connected(f"{server.url('postgres')}?{options}", look)[: len(expected)] == expected


def test_init_names_what_serve_cannot_honour(server):
    with server.database() as database:
        dsn = f"{server.url(database)}?require_auth=scram-sha-256"
        done = subprocess.run([PGVEIL, "init", "--database", dsn], check=True, capture_output=True, text=True)
        assert "cannot honour: require_auth" in done.stderr
        assert "sslmode=verify-full" in done.stderr
        with pytest.raises(SetupError, match="cannot honour: require_auth"):
            connected(dsn)


class Silencer(Tap):
    """After `silence`, the connections that are open pass nothing on, as after a firewall forgets them."""

    def __init__(self, port):
        super().__init__(port)
        self._seen, self._silent, self._ended = set(), set(), threading.Event()
        self.on_request = self._hold

    def silence(self):
        self._silent |= self._seen

    def _hold(self, _):
        self._seen.add(relay := threading.current_thread())
        if relay in self._silent:
            self._ended.wait()

    def __exit__(self, *_):
        super().__exit__()
        self._ended.set()


def test_a_silent_connection_fails_one_call_and_all_are_replaced(server, monkeypatch):
    monkeypatch.setattr(pools, "_TIDYING_SECONDS", 0.1)

    async def call(dsn, silence):
        with closing(Pool(address(dsn, "--database"), 3, deadline=1.5)) as pool:
            for callers in (1, 2, 3):  # So that no deadline has to cover three logins.
                await asyncio.gather(*(pool.fetch("SELECT pg_sleep(0.01)") for _ in range(callers)))
            assert pool.state().open == 3
            silence()
            with pytest.raises(TimeoutError):
                await pool.fetch("SELECT")
            assert await pool.fetchval("SELECT 1") == 1
            await asyncio.sleep(0.2)
            assert (pool.state().open, pool.state().busy) == (1, 0)

    with Silencer(server.cluster.port) as relay:
        asyncio.run(call(make_conninfo(server.url("postgres"), port=relay.port), relay.silence))


async def _unchanged():
    pass


def test_a_statement_gets_past_a_silent_reader(server, deployment, monkeypatch):
    async def read(dsn, silence):
        async with open_source(dsn) as source:
            silence()
            monkeypatch.setattr(readers, "_BEGIN_SECONDS", 1)
            async with source.readers.lend("ana", "UTC", "", _unchanged) as reader:
                return await reader.read_public("SELECT 1")

    with Silencer(server.cluster.port) as relay:
        assert asyncio.run(read(make_conninfo(deployment.dsn, port=relay.port), relay.silence)) == [(1,)]


def test_a_table_that_is_back_by_the_time_of_the_check_is_read(deployment):
    async def come_back():
        deployment.steward.execute("ALTER TABLE IF EXISTS away RENAME TO staff")

    async def read():
        async with (
            open_source(deployment.dsn) as source,
            source.readers.lend("ana", "UTC", "", come_back, [Name("public", "staff")]) as reader,
        ):
            return await reader.read_public("SELECT count(*) FROM public.staff")

    deployment.steward.execute("ALTER TABLE staff RENAME TO away")
    assert asyncio.run(read()) == [(1000,)]


def test_the_wait_for_a_lock_ends(deployment, monkeypatch):
    monkeypatch.setattr(readers, "LOCK_SECONDS", 0.5)

    async def read():
        async with (
            open_source(deployment.dsn) as source,
            source.readers.lend("ana", "UTC", "", _unchanged, [Name("public", "staff")]),
        ):
            pass

    with deployment.steward.transaction():
        deployment.steward.execute("LOCK staff")
        with pytest.raises(ClientError, match='to read "staff"') as refusal:
            asyncio.run(read())
    assert refusal.value.sqlstate == "55P03"
    assert "Nothing was charged" in refusal.value.hint
