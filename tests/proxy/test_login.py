import asyncio

import asyncpg
import psycopg
import pytest
import trustme

from pgveil.proxy.cluster import SUPERUSER
from support.source import PASSWORD


def refusal(shop, analyst, **options):
    with pytest.raises(psycopg.OperationalError) as error:
        shop.connect(analyst, **options)
    return str(error.value).replace(analyst, "NAME")


def test_a_wrong_password_and_an_unknown_name_look_alike(shop, shop_analyst):
    wrong = refusal(shop, shop_analyst, password="wrong")
    assert "password authentication failed" in wrong
    assert refusal(shop, "stranger") == refusal(shop, SUPERUSER) == wrong


def test_the_database_must_be_the_sources(shop, shop_analyst):
    assert 'database "template1" does not exist' in refusal(shop, shop_analyst, dbname="template1")


def test_replication_connections_are_refused(shop, shop_analyst):
    assert "replication" in refusal(shop, shop_analyst, replication="database")


def test_a_client_with_a_newer_protocol_falls_back(shop, shop_analyst):
    with shop.connect(shop_analyst, max_protocol_version="3.2") as analyst:
        assert analyst.info.full_protocol_version == 30000


def test_odd_names_and_passwords_log_in(shop):
    name, password = 'Ana "ż", n=1', "pässwörd \N{LATIN SMALL LIGATURE FI}'"
    shop.steward.execute("SELECT pgveil.create_analyst(%s, %s)", [name, password])
    with shop.connect("x", epsilon=1, user=name, password=password) as analyst:
        analyst.execute("SELECT count(*) FROM customer")
        assert shop.charges(analyst) == 1


def test_a_changed_password_takes_effect_at_once(shop):
    name = shop.create_analyst()
    shop.steward.execute("SELECT pgveil.set_password(%s, 'new')", [name])
    assert "password authentication failed" in refusal(shop, name)
    shop.connect(name, password="new").close()


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "root.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    return ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]


def test_tls_works_with_and_without_channel_binding(deployment, tls, tmp_path):
    async def through_asyncpg(url):
        connection = await asyncpg.connect(url, ssl="require")
        try:
            return len(await connection.fetch("SELECT repeat('x', 1000) FROM generate_series(1, 5000)"))
        finally:
            await connection.close()

    with deployment.serving(*tls):
        for binding in ("require", "disable"):
            verified = {"sslmode": "verify-full", "sslrootcert": str(tmp_path / "root.pem")}
            with deployment.connect(channel_binding=binding, **verified) as analyst:
                assert analyst.pgconn.ssl_in_use
                assert analyst.execute("SELECT count(*) FROM staff").fetchall() == [(1000,)]
        assert asyncio.run(through_asyncpg(deployment.url(deployment.create_analyst()))) == 5000
        assert "password authentication failed" in refusal(deployment, "stranger", password=PASSWORD)


def test_a_listener_beyond_loopback_accepts_only_tls(deployment, tls):
    with deployment.serving(*tls, "--listen", "0.0.0.0:0"):
        name = deployment.create_analyst()
        assert "only TLS" in refusal(deployment, name, sslmode="disable")
        deployment.connect(name, sslmode="require").close()
