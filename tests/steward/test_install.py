import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg
import pytest

from pgveil.proxy.stage.cluster import find_binaries
from pgveil.sql import release
from pgveil.sql.migrate import migrate
from pgveil.sql.release import latest_version
from support.source import PASSWORD

SAMPLE = """
    CREATE SCHEMA app;
    CREATE TYPE app.mood AS ENUM ('low', 'high');
    CREATE TABLE app.people (gone int, id int PRIMARY KEY, mood app.mood, phone text);
    ALTER TABLE app.people DROP gone;
    CREATE TABLE app.visits (pid int REFERENCES app.people);
    CREATE TABLE app.secrets (word text);
    INSERT INTO app.people VALUES (1, 'low', '555');
    SELECT pgveil.protect('app.people', 'id'), pgveil.hide('app.people', 'phone');
    SELECT pgveil.create_analyst('ana', 'pw');
    CREATE TABLE app.notes (gone int, pid int, about int, typist int REFERENCES app.people, stars int);
    ALTER TABLE app.notes DROP gone;
    SELECT pgveil.link('app.notes', 'pid', 'app.people'), pgveil.link('app.notes', 'about', 'app.people');
    SELECT pgveil.protect('app.people', 'id', ignore => '{notes.typist}', same_person => '{notes.about}');
    SELECT pgveil.set_filter('app.notes', 'stars > 0'), pgveil.set_range('app.notes', 'stars', 1, 5);
    SELECT pgveil.set_sensitive('app.people', 'mood', 2);
    CREATE VIEW app.moods AS SELECT mood FROM app.people; SELECT pgveil.declare_view('app.moods');
"""


def failure(client):
    with pytest.raises(psycopg.Error) as caught:
        migrate(client.connection)
    assert "\n" not in str(caught.value)
    return caught.value


def serve(client):
    """All that a proxy does with its connection."""
    assert client.value("SELECT pgveil.schema_version()") == latest_version()
    assert client.value("SELECT pgveil.policy_version()") == client.policy().version
    client.run("SELECT pgveil.charge('ana', 'q', pgveil.rho(0.5, 1e-6), true), pgveil.balance('ana', 1)")
    with client.as_reader():
        assert client.value("SELECT count(*) FROM app.people WHERE mood = 'low'::app.mood") == 1


def test_an_owner_with_createrole_installs_into_a_fresh_cluster(other_host):
    owner = other_host.database()
    assert len(migrate(owner.connection)) == len(release.migrations()) + 1
    owner.run(SAMPLE)
    serve(owner)


def test_an_owner_without_createrole_is_told_so_and_nothing_stays(host):
    owner = host.database(host.role())
    error = failure(owner)
    assert (error.sqlstate, "CREATEROLE" in str(error)) == ("42501", True)
    assert owner.value("SELECT to_regnamespace('pgveil')") is None


def test_repeating_init_changes_nothing(owner):
    owner.run(SAMPLE)
    before = owner.policy()
    assert migrate(owner.connection) == []
    assert owner.policy() == before


def test_racing_inits_apply_each_migration_once(host):
    first = host.database()
    first.run(f"ALTER DATABASE {first.database} SET default_transaction_isolation = serializable")
    connections = [host.connect(first.database, first.user).connection for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert sorted(map(len, pool.map(migrate, connections))) == [0, 0, len(release.migrations()) + 1]


@pytest.mark.parametrize("same_owner", [True, False])
def test_a_second_database_gets_a_reader_of_its_own(host, owner, same_owner):
    second = host.database(owner.user if same_owner else None)
    migrate(second.connection)
    second.run(SAMPLE)
    serve(second)
    assert second.policy().reader != owner.policy().reader


def test_a_database_can_be_dropped_and_made_again_by_another_owner(host, owner):
    name, successor = owner.database, host.role("CREATEROLE")
    owner.connection.close()
    host.superuser.run(f"DROP DATABASE {name} WITH (FORCE)")
    host.superuser.run(f"CREATE DATABASE {name} OWNER {successor}")
    again = host.connect(name, successor)
    migrate(again.connection)
    again.run(SAMPLE)
    serve(again)


def test_a_newer_schema_is_refused(owner):
    owner.run("INSERT INTO pgveil._migrations VALUES (%s, 'future')", latest_version() + 1)
    assert failure(owner).sqlstate == "55000"


def test_a_foreign_schema_is_refused(host):
    owner = host.database()
    owner.run("CREATE SCHEMA pgveil; CREATE TABLE pgveil._migrations (version int)")
    assert failure(owner).sqlstate == "42P06"


def test_an_upgrade_takes_the_owner_or_a_superuser_and_belongs_to_the_owner(
    host, owner, tmp_path, monkeypatch
):
    admin = host.member(owner.database, "pgveil_admin")
    assert migrate(admin.connection) == []
    later = tmp_path / "999_later.sql"
    later.write_text("CREATE TABLE pgveil._later ()")
    known = release.migrations()
    monkeypatch.setattr(release, "migrations", lambda: {**known, 999: later})
    assert failure(admin).sqlstate == "42501"
    assert migrate(host.connect(owner.database).connection) == ["999_later", "routines"]
    assert owner.value("SELECT tableowner FROM pg_tables WHERE tablename = '_later'") == owner.user


@pytest.mark.parametrize("group", ["pgveil_admin", "pgveil_proxy"])
def test_members_can_serve_but_read_only_as_the_reader(host, owner, group):
    owner.run(SAMPLE)
    member = host.member(owner.database, group)
    serve(member)
    member.refused("42501", "TABLE app.people")


def test_admins_and_the_owner_are_stewards_after_a_superuser_s_init(host):
    owner = host.database(host.role())
    migrate(host.connect(owner.database).connection)
    owner.run(SAMPLE)
    serve(owner)
    owner.run("CREATE TABLE rows (x int); INSERT INTO rows VALUES (NULL)")
    admin = host.member(owner.database, "pgveil_admin")
    admin.run("SELECT pgveil.protect('rows', 'x'), pgveil.set_budget('ana', 6)")
    for steward in (owner, admin):
        assert steward.value("SELECT current_user") == steward.user
        for view in ("budgets", "ledger", "settings", "tables"):
            assert steward.rows(f"SELECT v::text FROM pgveil.{view} v")
        steward.refused("42501", "UPDATE pgveil._total_spend SET rho = 0")
        steward.refused("42501", "SELECT pgveil._declare('pg_authid', 'public')")
        steward.refused("55000", "SELECT pgveil.expose('pg_authid')")


def test_the_proxy_is_no_steward(host, owner):
    owner.run(SAMPLE)
    proxy = host.member(owner.database, "pgveil_proxy")
    for statement in (
        "SELECT pgveil.set_budget('ana', 9)",
        "SELECT pgveil.expose(1259)",
        "TABLE pgveil.ledger",
    ):
        proxy.refused("42501", statement)


def test_the_reader_sees_only_declared_tables(steward):
    steward.run(SAMPLE)
    with steward.as_reader():
        for statement in ("TABLE app.secrets", "TABLE pgveil.ledger", "DELETE FROM app.visits"):
            steward.refused("42501", statement)


def test_default_privileges_give_strangers_nothing(host):
    owner, stranger = host.database(), host.role()
    for kind in ("TABLES", "FUNCTIONS", "SCHEMAS"):
        owner.run(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {stranger}, PUBLIC")
    migrate(owner.connection)
    assert not owner.rows(
        """
        SELECT 'pgveil' WHERE has_schema_privilege(%s, 'pgveil', 'USAGE, CREATE')
        UNION SELECT proname FROM pg_proc
        WHERE pronamespace = 'pgveil'::regnamespace AND has_function_privilege(%s, oid, 'EXECUTE')
        UNION SELECT relname FROM pg_class
        WHERE relnamespace = 'pgveil'::regnamespace AND has_table_privilege(%s, oid, 'SELECT, INSERT, UPDATE')
        """,
        *[stranger] * 3,
    )


def test_every_security_definer_pins_its_search_path(steward):
    pinned = steward.rows("""
        SELECT DISTINCT 'search_path=pg_catalog, pg_temp' = ANY (proconfig) FROM pg_proc
        WHERE pronamespace = 'pgveil'::regnamespace AND prosecdef
    """)
    assert pinned == [(True,)]


def test_another_role_s_table_needs_its_owner_s_grant(host, owner):
    superuser = host.connect(owner.database)
    superuser.run("CREATE SCHEMA theirs; CREATE TABLE theirs.t (id int)")
    superuser.run(f"GRANT USAGE ON SCHEMA theirs TO {owner.user}")
    hint = owner.refused("42501", "SELECT pgveil.protect('theirs.t', 'id')").message_hint
    superuser.run(hint[hint.index("GRANT") :])
    owner.run("SELECT pgveil.protect('theirs.t', 'id')")
    assert owner.table("t", "theirs").problem is None
    owner.run("SELECT pgveil.undeclare('theirs.t')")
    assert "pgveil may not take back a grant that someone else made" in owner.notices


@pytest.mark.parametrize("options", [["--no-owner"], ["--no-owner", "--no-acl"]], ids=["grants", "no grants"])
def test_dump_and_restore_into_another_cluster_keep_policy_and_spend(host, other_host, owner, options):
    owner.run(SAMPLE)
    serve(owner)
    copy, tools = other_host.database(), find_binaries()
    source, target = (
        host.server.url(owner.database, owner.user),
        other_host.server.url(copy.database, copy.user),
    )
    dump = subprocess.check_output([tools / "pg_dump", *options, source])
    subprocess.run([tools / "psql", "-qX", "-v", "ON_ERROR_STOP=1", target], input=dump, check=True)
    assert migrate(copy.connection) == []
    assert replace(copy.policy(), version="") == replace(owner.policy(), version="")
    for view in ("budgets", "ledger", "settings"):
        assert copy.rows(f"TABLE pgveil.{view}") == owner.rows(f"TABLE pgveil.{view}")
    serve(copy)


def test_a_superusers_restore_into_a_new_cluster_has_no_error_and_leaves_the_owner_in_charge(
    host, other_host, owner
):
    owner.run(SAMPLE)
    other_host.superuser.run(f"CREATE ROLE {owner.user} LOGIN CREATEROLE PASSWORD '{PASSWORD}'")
    copy, tools = other_host.database(owner.user), find_binaries()
    dump = subprocess.check_output([tools / "pg_dump", "-Fc", host.server.url(owner.database)])
    restore = [tools / "pg_restore", "--single-transaction", "-d", other_host.server.url(copy.database)]
    subprocess.run(restore, input=dump, check=True)
    assert migrate(copy.connection) == []
    serve(copy)


def test_a_publication_of_all_tables_stops_nothing(host):
    owner = host.database()
    host.connect(owner.database).run("CREATE PUBLICATION everything FOR ALL TABLES")
    migrate(owner.connection)
    owner.run(SAMPLE)
    serve(owner)
    for _ in range(2):  # The second adds to the summary of the first.
        owner.run("SELECT pgveil.check_alerts()")
    tables = (
        "SELECT oid::regclass FROM pg_class WHERE relnamespace = 'pgveil'::regnamespace AND relkind = 'r'"
    )
    for (table,) in owner.rows(tables):
        owner.run(f"EXPLAIN DELETE FROM {table}")  # It checks the table's replica identity.


def test_init_does_not_open_a_table_that_inherited_a_dropped_one_s_oid(owner):
    owner.run("CREATE TABLE old (id int); CREATE TABLE secret (id int); SELECT pgveil.expose('old')")
    owner.run("""
        DROP TABLE old; DELETE FROM pgveil._declared_columns;
        UPDATE pgveil._declarations SET relation = 'secret', declared_oid = 'secret'::regclass
    """)
    migrate(owner.connection)
    assert owner.table("secret").problem
    with owner.as_reader():
        owner.refused("42501", "TABLE secret")


def test_an_owner_who_may_not_grant_the_reader_is_told_what_to_ask_for(host, owner):
    host.superuser.run(f"ALTER ROLE {owner.user} NOCREATEROLE")
    host.superuser.run(
        f"REVOKE {owner.policy().reader} FROM pgveil_admin, pgveil_proxy, {owner.user} CASCADE"
    )
    message = str(failure(owner))
    assert f"GRANT {owner.policy().reader} TO" in message
