"""`serve` checks the source's certificate wherever libpq would."""

import asyncio
import os
import tempfile
from pathlib import Path

import psycopg
import pytest
import trustme

from pgveil.engine.source import open_source
from pgveil.model.errors import SetupError
from pgveil.proxy.stage.cluster import _unprivileged
from support.proxy import Proxy, deploy
from support.source import run_source_server


@pytest.fixture(scope="module")
def secured():
    """A source whose certificate names 127.0.0.1, and the folder with its root and a stranger's."""
    with tempfile.TemporaryDirectory() as name:
        folder, authority = Path(name), trustme.CA()
        authority.cert_pem.write_to_path(folder / "root.pem")
        trustme.CA().cert_pem.write_to_path(folder / "stranger.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "server.pem").chmod(0o600)
        if user := _unprivileged():
            for path in (folder, folder / "server.pem"):
                os.chown(path, user["user"], user["group"])
        pem = str(folder / "server.pem")
        with (
            run_source_server(fsync="off", ssl="on", ssl_cert_file=pem, ssl_key_file=pem) as server,
            deploy(server) as deployed,
        ):
            yield deployed.dsn, folder


def connect(dsn):
    """Opens the ledger's connections and the readers', and says whether a read works."""

    async def ask():
        async def confirm():
            pass

        async with open_source(dsn) as source, source.readers.lend("ana", "UTC", "", confirm) as reader:
            return await reader.read_public("SELECT true")

    return asyncio.run(ask()) == [(True,)]


@pytest.mark.parametrize("way", ["dsn", "variable", "service", "service variable"])
def test_the_systems_roots_verify_the_chain_and_the_name(secured, monkeypatch, tmp_path, way):
    dsn, folder = secured
    (tmp_path / "services").write_text("[shop]\nsslrootcert=system\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    dsn += {"dsn": "?sslrootcert=system", "service": "?service=shop"}.get(way, "")
    if way == "variable":
        monkeypatch.setenv("PGSSLROOTCERT", "system")
    if way == "service variable":
        monkeypatch.setenv("PGSERVICE", "shop")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "stranger.pem"))
    with pytest.raises(SetupError, match="certificate verify failed"):
        connect(dsn)
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "root.pem"))
    assert connect(dsn)
    with pytest.raises(SetupError, match="not valid for 'localhost'"):
        connect(dsn.replace("127.0.0.1", "localhost"))


def test_the_systems_roots_need_tls_and_the_strongest_mode(secured, deployment):
    with pytest.raises(SetupError, match="rejected SSL"):
        connect(f"{deployment.dsn}?sslrootcert=system")
    with pytest.raises(SetupError, match="too weak"):
        connect(f"{secured[0]}?sslrootcert=system&sslmode=require")


def test_public_rows_stream_over_tls(secured):
    dsn = f"{secured[0]}?sslmode=require"
    with psycopg.connect(dsn, autocommit=True) as steward:
        steward.execute("CREATE TABLE codes AS SELECT generate_series(1, 100000) AS n")
        steward.execute("SELECT pgveil.expose('codes'), pgveil.create_analyst('ana', 'a long secret', 1)")
    with (
        Proxy(dsn) as proxy,
        psycopg.connect(dsn, user="ana", password="a long secret", port=proxy.port, sslmode="disable") as ana,
    ):
        assert [ana.execute("TABLE codes").rowcount for _ in range(3)] == [100_000] * 3


def test_a_root_of_ones_own_is_checked(secured):
    dsn, folder = secured
    assert connect(f"{dsn}?sslmode=verify-full&sslrootcert={folder}/root.pem")
    with pytest.raises(SetupError, match="certificate verify failed"):
        connect(f"{dsn}?sslmode=require&sslrootcert={folder}/stranger.pem")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PGCHANNELBINDING", "require", "cannot honour: channel_binding"),
        ("PGREQUIREAUTH", "scram-sha-256", "cannot honour: require_auth"),
        ("PGSSLCRLDIR", "/nowhere", "cannot honour: sslcrldir"),
        ("PGREQUIRESSL", "1", "rejected SSL"),
        ("PGSERVICE", "misspelt", "not found"),
    ],
)
def test_no_demand_of_the_environment_is_ignored(deployment, monkeypatch, variable, value, message):
    with monkeypatch.context() as patch:
        patch.setenv(variable, value)
        with pytest.raises(SetupError, match=message):
            connect(deployment.dsn)
