"""Backups that are restored under a running proxy, and schemas that change after that."""

import itertools
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psycopg
import pytest

from pgveil.proxy.stage.cluster import find_binaries
from pgveil.sql.migrate import migrate
from support.proxy import deploy, eventually

SPENT = "SELECT rho_spent, delta_spent FROM pgveil.settings"
_numbers = itertools.count(2000)


def new_question():
    return f"SELECT team, count(*) FROM staff WHERE pay < {next(_numbers)} GROUP BY 1"


def run(program, *arguments):
    subprocess.run([find_binaries() / program, *arguments], check=True)


@contextmanager
def recreated(server, deployment, template="template0"):
    deployment.steward.close()
    with server.connect("postgres") as admin:
        admin.execute(f"DROP DATABASE {deployment.database} WITH (FORCE)")
        admin.execute(f"CREATE DATABASE {deployment.database} TEMPLATE {template}")
    with server.connect(deployment.database) as deployment.steward:
        yield


def outcome(deployment, name):
    try:
        with deployment.connect(name, epsilon=1) as analyst:
            analyst.execute(new_question())
    except psycopg.Error as error:
        return "backwards" if "gone backwards" in str(error) else str(error)
    return "answered"


def health(console):
    with closing(HTTPConnection(console.netloc, timeout=60)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().read()


def has_noticed(deployment):
    return deployment.steward.execute("SELECT 1 FROM pgveil.events WHERE kind = 'rollback'").fetchone()


def test_an_old_dump_in_a_new_database_refunds_nothing_even_after_a_restart(server, deployment, tmp_path):
    name, dump, stored = deployment.create_analyst(100), tmp_path / "dump", new_question()
    reusing = {"options": "-c pgveil.epsilon=1"}
    with ExitStack() as restored:
        with deployment.serving():
            with deployment.connect(name, **reusing) as analyst:
                answer = analyst.execute(stored).fetchall()
                run("pg_dump", "-Fc", "-f", dump, deployment.dsn)
                for _ in range(3):
                    analyst.execute(new_question())
            spent = deployment.steward.execute(SPENT).fetchone()
            restored.enter_context(recreated(server, deployment))
            for section in ("pre-data", "data", "post-data"):  # The proxy sees each unfinished state.
                run("pg_restore", "--exit-on-error", "--section", section, "-d", deployment.dsn, dump)
                for _ in range(2):
                    assert outcome(deployment, name) != "answered"
                    wait_for_witness(deployment)
            eventually(lambda: has_noticed(deployment))
            eventually(lambda: outcome(deployment, name) == "backwards")
        steward = deployment.steward
        with deployment.serving("--console", "127.0.0.1:0"):
            console = urlsplit(deployment.proxy.process.stdout.readline().split()[-1])
            assert outcome(deployment, name) == "backwards"
            eventually(lambda: health(console) == b"down\n")
            assert steward.execute("SELECT analyst FROM pgveil.record_missing_spend()").fetchall() == [
                (name,)
            ]
            assert steward.execute(SPENT).fetchone() == spent
            eventually(lambda: health(console) == b"up\n")
            with deployment.connect(name, **reusing) as analyst:
                assert analyst.execute(stored).fetchall() == answer
            assert steward.execute(SPENT).fetchone() == spent
            assert outcome(deployment, name) == "answered"
        assert steward.execute("SELECT * FROM pgveil.verify_ledger()").fetchone()[0]


def wait_for_witness(deployment):
    query = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
               AND query LIKE '%%pgveil.witness%%' AND query_start > %s"""
    since = deployment.steward.execute("SELECT now()").fetchone()
    eventually(lambda: deployment.steward.execute(query, since).fetchone(), seconds=60)


def test_a_snapshot_refunds_nothing_and_the_same_proxy_goes_on(server, deployment):
    name, snapshot = deployment.create_analyst(100), f"snapshot_of_{deployment.database}"
    deployment.steward.execute(f"CREATE DATABASE {snapshot} TEMPLATE {deployment.database}")
    with deployment.serving():
        assert outcome(deployment, name) == "answered"
        spent = deployment.steward.execute(SPENT).fetchone()
        with recreated(server, deployment, template=snapshot):
            deployment.steward.execute(f"DROP DATABASE {snapshot}")
            eventually(lambda: outcome(deployment, name) == "backwards")
            eventually(lambda: has_noticed(deployment))
            deployment.steward.execute("SELECT pgveil.record_missing_spend()")
            assert deployment.steward.execute(SPENT).fetchone() == spent
            eventually(lambda: outcome(deployment, name) == "answered")


def test_a_database_that_is_set_up_afresh_still_owes_the_spend(server, deployment):
    name = deployment.create_analyst(100)
    with ExitStack() as afresh:
        with deployment.serving():
            assert outcome(deployment, name) == "answered"
            spent = deployment.steward.execute(SPENT).fetchone()
            afresh.enter_context(recreated(server, deployment))
            migrate(deployment.steward)
            eventually(lambda: has_noticed(deployment) and "restart the proxy" in deployment.proxy.log)
        deployment.steward.execute("SELECT pgveil.record_missing_spend()")
        assert deployment.steward.execute(SPENT).fetchone() == spent


@pytest.fixture(scope="module")
def restored_database(server, tmp_path_factory):
    """Its columns have new numbers, since one was dropped before the dump and one before the declaration."""
    dump = tmp_path_factory.mktemp("restores") / "dump"
    with deploy(server) as original, server.database() as copy:
        original.steward.execute("""
            CREATE TABLE people (early int, id int, late int, boss int, phone text, town text, illness text);
            ALTER TABLE people DROP early;
            SELECT pgveil.protect('people', person => 'id'), pgveil.hide('people', 'phone'),
                   pgveil.set_sensitive('people', 'illness', 2);
            ALTER TABLE people DROP late""")
        run("pg_dump", "-Fc", "-f", dump, original.dsn)
        run("pg_restore", "-d", server.url(copy), dump)
        with server.connect(copy) as steward:
            yield steward


@pytest.fixture
def restored(restored_database):
    with restored_database.transaction(force_rollback=True):
        yield restored_database


def swap(one, other):
    renames = [(one, "spare"), (other, one), ("spare", other)]
    return "; ".join(f"ALTER TABLE people RENAME {old} TO {new}" for old, new in renames)


PEOPLE = "SELECT problem, hidden_columns, sensitive FROM pgveil.tables"
PROTECT = "SELECT pgveil.protect('people', person => 'id')"
RENAMES = "ALTER TABLE people RENAME phone TO mobile; ALTER TABLE people RENAME illness TO diagnosis"


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE people RENAME phone TO mobile",
        "ALTER TABLE people RENAME illness TO diagnosis",
        "ALTER TABLE people RENAME phone TO mobile; ALTER TABLE people ADD phone text",
        swap("phone", "town"),
        swap("id", "boss"),
    ],
)
def test_a_restored_table_whose_columns_cannot_be_told_is_closed_until_it_is_undeclared(restored, change):
    assert restored.execute(PEOPLE).fetchone() == (None, ["phone"], {"illness": 2})
    restored.execute(change)
    assert "since a dump" in restored.execute(PEOPLE).fetchone()[0]
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState), restored.transaction():
        restored.execute(PROTECT)
    restored.execute(f"SELECT pgveil.undeclare('people'); {PROTECT}")
    assert restored.execute(PEOPLE).fetchone()[0] is None


@pytest.mark.parametrize(
    "call", ["pgveil._set_privileges()", "pgveil.show('people', 'town')"], ids=["init", "any"]
)
def test_after_init_or_any_declaration_renames_keep_their_marks(restored, call):
    restored.execute("ALTER TABLE people RENAME boss TO manager; ALTER TABLE people ADD extra int")
    restored.execute(f"SELECT {call}; {RENAMES}; {PROTECT}")
    assert restored.execute(PEOPLE).fetchone() == (None, ["mobile"], {"diagnosis": 2})
