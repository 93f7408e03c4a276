import asyncio
from base64 import b64decode
from uuid import UUID

import asyncpg
import psycopg
import pytest
import trustme

from pgveil.proxy.frontend.throttle import FREE_FAILURES, LONGEST_DELAY, Throttle
from pgveil.proxy.stage.cluster import SUPERUSER
from support.gate import GATED_COUNT, closed_gate, install_gate
from support.proxy import Proxy, eventually, sqlstate
from support.raw import Raw
from support.source import PASSWORD


def refusal(shop, analyst, **options):
    with pytest.raises(psycopg.OperationalError) as error:
        shop.connect(analyst, **options)
    return str(error.value).replace(analyst, "NAME")


def test_a_wrong_password_and_an_unknown_name_look_alike(shop, shop_analyst):
    wrong = refusal(shop, shop_analyst, password="wrong")
    assert "password authentication failed" in wrong
    assert refusal(shop, "stranger") == refusal(shop, SUPERUSER) == wrong


def challenge(port, user):
    """The salt and the iterations that a stranger is told."""
    with Raw.to(port) as stranger:
        fields = dict(field.split(b"=", 1) for field in stranger.begin_login(user)[9:].split(b","))
    return b64decode(fields[b"s"]), fields[b"i"]


def test_an_unknown_name_gets_a_salt_like_an_analysts_on_every_proxy(shop, shop_analyst):
    names = [shop_analyst, *(f"nobody{number}" for number in range(4))]
    challenges = [challenge(shop.proxy.port, name) for name in names]
    assert len({salt for salt, _ in challenges}) == len(names)
    assert len({(UUID(bytes=salt).version, iterations) for salt, iterations in challenges}) == 1
    with Proxy(shop.dsn) as other:
        assert [challenge(other.port, name) for name in names] == challenges


def test_guesses_are_slowed_for_their_own_address_and_name_and_a_right_one_no_less():
    throttle = Throttle()
    delays = [throttle.delay("192.0.2.1", "ana", proven=False) for _ in range(100)]
    assert delays == sorted(delays)
    assert (delays.count(0), delays[-1]) == (FREE_FAILURES, LONGEST_DELAY)
    assert throttle.delay("192.0.2.1", "ana", proven=True) == LONGEST_DELAY
    assert throttle.delay("192.0.2.1", "ana", proven=False) == LONGEST_DELAY
    assert (
        throttle.delay("192.0.2.2", "ana", proven=True)
        == throttle.delay("192.0.2.1", "bob", proven=True)
        == 0
    )


def test_failed_logins_are_slowed_whether_or_not_the_name_exists_and_lock_nobody_out(shop):
    name = shop.create_analyst()
    for user in (name, "guessed"):
        before = shop.proxy.log.count("failed logins")
        assert (
            len({refusal(shop, user, password="wrong", sslmode="disable") for _ in range(FREE_FAILURES + 1)})
            == 1
        )
        assert shop.proxy.log.count("failed logins") == before + 1
    shop.connect(name).close()


def test_logs_and_events_hold_no_password_and_no_private_value(server, deployment):
    steward = deployment.steward
    steward.execute("UPDATE staff SET team = 'confidential ' || id")
    with deployment.serving(), deployment.connect() as analyst:
        for _ in range(FREE_FAILURES):
            refusal(deployment, "misplaced-password", password="mistyped-password")
        assert analyst.execute("SELECT team, sum(team::int) FROM staff GROUP BY 1").fetchall() == []
        install_gate(steward)
        with closed_gate(server, deployment):
            analyst.pgconn.send_query(GATED_COUNT.encode())
            kill = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                      WHERE datname = current_database() AND wait_event = 'advisory'"""
            eventually(lambda: steward.execute(kill).fetchone())
        assert [each.error_field(ord("C")) for each in iter(analyst.pgconn.get_result, None)] == [b"58000"]
        assert sqlstate(analyst, "ALTER ROLE CURRENT_USER PASSWORD 'changed-password'") == "42501"
        eventually(lambda: steward.execute("SELECT 1 FROM pgveil.events WHERE kind = 'refusal'").fetchone())
        steward.execute("ALTER FUNCTION pgveil.policy_version RENAME TO gone")
        eventually(lambda: "cannot follow" in deployment.proxy.log)
        written = deployment.proxy.log + str(steward.execute("TABLE pgveil.events").fetchall())
    assert "failed logins" in written
    assert "the source failed" in written
    assert [word for word in ("-password", "confidential", "SCRAM-SHA-256$") if word in written] == []


def test_the_database_must_be_the_sources(shop, shop_analyst):
    assert 'database "template1" does not exist' in refusal(shop, shop_analyst, dbname="template1")


def test_replication_connections_are_refused(shop, shop_analyst):
    assert "replication" in refusal(shop, shop_analyst, replication="database")


@pytest.mark.parametrize("word", ["False", "OFF", "f", "No", "0"])
def test_replication_is_off_in_any_spelling_that_postgresql_takes(server, shop, shop_analyst, word):
    psycopg.connect(server.url(shop.database), replication=word).close()
    with shop.connect(shop_analyst, replication=word) as analyst:
        assert analyst.execute("SELECT 1").fetchall() == [(1,)]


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
