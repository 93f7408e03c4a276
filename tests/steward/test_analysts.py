import base64
import hashlib
import hmac
import re
from datetime import timedelta
from decimal import Decimal

import psycopg
import pytest

from pgveil.sql.migrate import migrate

BAD_EPSILONS = ["NULL", "0", "-1", "'NaN'", "'Infinity'", "1e101"]
BAD_RENEWALS = ["0", "-1 day", "1 ms", "-1 year 361 days", "1 month -1 day", "1 day -1 hour", "101 years"]
BAD_NAMES = ["NULL", "''", "repeat('é', 32)", "'pg_x'", "'pgveil_x'", "'public'", "'none'"]
BAD_SETTINGS = {
    "min_group_size": ["NULL", "'0'", "'-1'", "'2.5'", "2.5", "'NaN'", "'five'", "''", "'1e10'"],
    "total_epsilon": [*BAD_EPSILONS, "'1e999999'"],
    "delta": ["NULL", "'0'", "'-1e-6'", "'1'", "'1e-101'", "'NaN'", "'Infinity'"],
}


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        *[("22023", f"create_analyst('bob', 'pw', {epsilon})") for epsilon in BAD_EPSILONS],
        *[("22023", f"set_budget('ana', {epsilon})") for epsilon in BAD_EPSILONS],
        *[("22023", f"set_budget('ana', 1, '{renews}')") for renews in BAD_RENEWALS],
        *[("42602", f"create_analyst({name}, 'pw')") for name in BAD_NAMES],
        *[("22023", f"configure('{name}', {value})") for name, bad in BAD_SETTINGS.items() for value in bad],
        ("22023", "create_analyst('bob', '')"),
        ("22023", "create_analyst('bob', NULL)"),
        ("22023", "set_password('ana', 'SCRAM-SHA-256$4096:cut$short')"),
        ("42710", "create_analyst('ana', 'pw')"),
        ("42704", "set_budget('bob', 1)"),
        ("42704", "set_password('bob', 'pw')"),
        ("42704", "drop_analyst('bob')"),
        ("42704", "drop_analyst(NULL)"),
        ("42704", "configure('k', '5')"),
        ("42704", "configure(NULL, '5')"),
    ],
)
def test_a_bad_argument_is_refused_with_a_hint(steward, sqlstate, call):
    steward.run("SELECT pgveil.create_analyst('ana', 'pw')")
    assert steward.refused(sqlstate, f"SELECT pgveil.{call}").message_hint


def test_defaults(steward):
    steward.run("SELECT pgveil.create_analyst('ana', password => 'pw')")
    assert steward.row("SELECT epsilon_limit, epsilon_spent, renews FROM pgveil.budgets") == (4, 0, None)
    assert steward.row("TABLE pgveil.settings")[:4] == (5, 10, Decimal("1e-6"), 0)


def test_settings_reach_the_policy(steward):
    steward.run("SELECT pgveil.configure('min_group_size', 1), pgveil.configure('delta', '1e-100')")
    assert (steward.policy().min_group_size, steward.policy().delta) == (1, Decimal("1e-100"))


def test_set_budget_keeps_the_renewal_unless_told(steward):
    steward.run("SELECT pgveil.create_analyst('ana', password => 'pw', renews => '30 days')")
    renews_at = steward.value("SELECT renews_at FROM pgveil.budgets")
    steward.run("SELECT pgveil.set_budget('ana', epsilon => 6)")
    steward.run("SELECT pgveil.set_budget('ana', epsilon => 7, renews => '30 days')")
    budget = steward.row("SELECT epsilon_limit, renews, renews_at FROM pgveil.budgets")
    assert budget == (7, timedelta(days=30), renews_at)


def accepts(verifier, prepared):
    iterations, *keys = re.split("[$:]", verifier)[1:]
    salt, stored_key, server_key = map(base64.b64decode, keys)
    salted = hashlib.pbkdf2_hmac("sha256", prepared.encode(), salt, int(iterations))
    client_key = hmac.digest(salted, b"Client Key", "sha256")
    return (hashlib.sha256(client_key).digest(), hmac.digest(salted, b"Server Key", "sha256")) == (
        stored_key,
        server_key,
    )


def test_a_changed_password_replaces_the_old_one_under_a_new_salt(steward):
    steward.run("SELECT pgveil.create_analyst('ana', 'old'), pgveil.create_analyst('bob', 'new')")
    steward.run("SELECT pgveil.set_password('ana', 'new')")
    verifiers = steward.policy().verifiers
    assert accepts(verifiers["ana"], "new")
    assert not accepts(verifiers["ana"], "old")
    assert verifiers["ana"] != verifiers["bob"]


def test_a_ready_made_verifier_is_kept_as_it_is(steward):
    verifier = steward.connection.pgconn.encrypt_password(b"pw", b"ana", b"scram-sha-256").decode()
    steward.run("SELECT pgveil.create_analyst('ana', %s)", verifier)
    assert steward.policy().verifiers == {"ana": verifier}


@pytest.mark.parametrize(
    "password",
    [
        "it's \\ plain\t",
        "x" * 64,
        "x" * 65,
        "pa\u0308sswort \u5bc6\u7801",  # Composed.
        "I\u00adX\u00a0\u2168\u200b",  # Dropped, a space, a compatibility form, and one in both tables.
        "\u00ad",  # Nothing would be left.
        "e\u0301\U0001f600",  # Unassigned in Unicode 3.2.
        "e\u0301\x07",
        "\u1d2c",  # Unassigned only before normalization.
        "\u0627\u00a0\u0628",
        "\u0627\u00a01",  # Right to left, but not to the end.
        "\u0627\u00a0a\u0628",
    ],
    ids=ascii,
)
def test_libpq_logs_in_against_the_verifier(host, steward, password):
    steward.run("SELECT pgveil.create_analyst('ana', %s)", password)
    role = host.role()
    host.superuser.run(f"ALTER ROLE {role} PASSWORD '{steward.policy().verifiers['ana']}'")
    with psycopg.connect(host.server.url("postgres", role), password=password) as connection:
        assert connection.pgconn.used_password


def test_a_latin1_database_takes_only_ascii_passwords(host):
    owner = host.database(options="ENCODING 'LATIN1' TEMPLATE template0")
    migrate(owner.connection)
    owner.run("SELECT pgveil.create_analyst('ana', 'plain')")
    assert "verifier" in owner.refused("0A000", "SELECT pgveil.set_password('ana', 'é')").message_hint
