"""Upgrades of databases that earlier releases made, and of routines that change."""

import gzip
import re
import subprocess
import uuid
from datetime import UTC, date, datetime
from pathlib import Path

import psycopg
import pytest

from pgveil.console import policy, report
from pgveil.console.snapshot import Period, open_snapshot
from pgveil.model.policy import LEAST_EPSILON
from pgveil.proxy.stage.cluster import find_binaries
from pgveil.sql import release
from pgveil.sql.migrate import migrate
from support.clock import set_clock
from support.proxy import PGVEIL

# Each is `pg_dump --no-owner --no-acl` of a database on which its release ran the script beside it.
DUMPS = sorted((Path(__file__).parent / "upgrades").glob("*.dump.gz"))
READER = "pgveil_reader_[0-9a-f]{12}"  # Each database has its own.

SCHEMA_FACTS = """
    WITH relations AS (SELECT * FROM pg_class WHERE relnamespace = 'pgveil'::regnamespace),
         functions AS (SELECT * FROM pg_proc WHERE pronamespace = 'pgveil'::regnamespace)
    SELECT pg_get_functiondef(oid) FROM functions
    UNION ALL SELECT concat_ws(' ', relname, relkind, reloptions, pg_get_viewdef(oid), pg_get_indexdef(oid))
              FROM relations
    UNION ALL SELECT concat_ws(' ', relname, attnum, attname, format_type(atttypid, atttypmod), attnotnull,
                               attidentity, attgenerated, pg_get_expr(adbin, adrelid))
              FROM relations r JOIN pg_attribute ON attrelid = r.oid
              LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attnum > 0
    UNION ALL SELECT concat_ws(' ', conname, pg_get_constraintdef(oid)) FROM pg_constraint
              WHERE connamespace = 'pgveil'::regnamespace
    UNION ALL SELECT concat_ws(' ', pg_get_triggerdef(oid), tgenabled) FROM pg_trigger
              WHERE tgrelid IN (SELECT oid FROM relations) AND NOT tgisinternal
    UNION ALL SELECT concat_ws(' ', name, owner::regrole, grantee::regrole, privilege_type, is_grantable)
              FROM (SELECT relname::text, relowner, relacl FROM relations
                    UNION ALL SELECT oid::regprocedure::text, proowner, proacl FROM functions
                    UNION ALL SELECT nspname, nspowner, nspacl FROM pg_namespace WHERE nspname = 'pgveil'
              ) AS objects (name, owner, acl) LEFT JOIN aclexplode(acl) ON true
"""


def schema_facts(client):
    return {re.sub(READER, "the reader", fact) for (fact,) in client.rows(SCHEMA_FACTS)}


def restore(host, client, dump):
    tools, url = find_binaries(), host.server.url(client.database, client.user)
    subprocess.run([tools / "psql", "-qX", "-v", "ON_ERROR_STOP=1", url], input=dump, check=True)


@pytest.fixture(params=DUMPS, ids=lambda dump: dump.name)
def old(request, host):
    owner = host.database()
    dump = gzip.decompress(request.param.read_bytes())
    reader = f"pgveil_reader_{uuid.uuid4().hex[:12]}"  # Roles outlive a test's database.
    restore(host, owner, re.sub(READER.encode(), reader.encode(), dump))
    owner.run("SELECT pgveil._set_privileges()")  # All that the old release's init does after a restore.
    return owner


def contents(client):
    tables = client.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'pgveil'")
    rows = "SELECT coalesce(jsonb_agg(entry), '[]') FROM pgveil.{} entry"
    return {table: client.value(rows.format(table)) for (table,) in tables}


def holds(new, old):
    """Whether JSON has all that it had, though its objects may have gained fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_used_database_of_an_earlier_release_upgrades_whole(old):
    before, policy = contents(old), old.value("SELECT pgveil.policy() - 'version'")
    verdict = old.row("SELECT * FROM pgveil.verify_ledger()")
    own_views = old.rows("TABLE our_tables"), old.rows("TABLE our_budgets")
    assert [table for table, rows in before.items() if not rows] == []
    assert "run `pgveil init`" in release.schema_problem(old.connection)

    migrate(old.connection)

    assert release.schema_problem(old.connection) is None
    after = contents(old)
    changed = {table for table in before if not holds(after[table], before[table])}
    assert changed == {"_migrations", "_answers", "_receipts"}
    assert after["_answers"] == after["_receipts"] == []
    assert holds(old.value("SELECT pgveil.policy()"), policy)
    assert (old.rows("TABLE our_tables"), old.rows("TABLE our_budgets")) == own_views
    assert old.row("SELECT * FROM pgveil.verify_ledger()") == verdict
    old.run("SELECT pgveil.charge('ana', 'one more', 0.001, true)")
    assert old.row("SELECT ok, charges FROM pgveil.verify_ledger()") == (True, verdict[1] + 1)
    with old.as_reader():
        assert old.value("SELECT count(*) FROM people") == 20


def test_a_reservation_is_settled_on_the_chain_of_an_earlier_release(old):
    hashes = old.rows("SELECT id, hash FROM pgveil.ledger ORDER BY id")
    spent = old.value("SELECT rho_spent FROM pgveil.settings")
    migrate(old.connection)
    old.run("SELECT pgveil.settle(id, 0.0001) FROM pgveil.reserve('ana', 'cheap', 0.001, true)")
    assert old.rows("SELECT id, hash FROM pgveil.ledger ORDER BY id")[:-2] == hashes
    assert old.value("SELECT ok FROM pgveil.verify_ledger()")
    assert old.row(
        "SELECT count(*), sum(rho) FILTER (WHERE reused_from IS NULL) - 0.0001 FROM pgveil.statements"
    ) == (len(hashes) + 1, spent)
    old.refused("55000", "SELECT pgveil.settle(1, 0)")


def test_a_report_rebuilds_the_policy_from_an_earlier_release_s_events(host, old):
    migrate(old.connection)
    set_clock(old.connection, datetime(2100, 1, 1, tzinfo=UTC))
    with open_snapshot(host.server.url(old.database, old.user), from_ledger=True) as snapshot:
        sections = report.compose(snapshot, Period.of_days(None, date(2099, 1, 1))).sections
        _, tables, analysts = policy.sections(snapshot)
    rebuilt = {section.title: section.blocks[0] for section in sections}
    for today in (tables, analysts):
        kept = [row for row in rebuilt[today.title].rows if "in this period" not in row[0].note]
        assert [[cell.text for cell in row] for row in kept] == [
            [cell.text for cell in row] for row in today.blocks[0].rows
        ]


def test_values_can_be_listed_after_an_upgrade(old):
    migrate(old.connection)
    old.run("SELECT pgveil.set_values('accounts', 'plan', ARRAY['basic'])")
    assert [each.values for each in old.table("accounts").columns] == [None, ("basic",)]


def test_an_upgrade_closes_details_that_the_first_release_exposed(old):
    old.run("""
        CREATE TABLE homes (id int PRIMARY KEY); INSERT INTO homes SELECT generate_series(1, 50);
        ALTER TABLE accounts ADD home int REFERENCES homes;
        INSERT INTO accounts SELECT id, 'basic', id FROM homes;
        SELECT pgveil.expose('homes')
    """)
    migrate(old.connection)
    assert [name for (_, name), table in old.policy().tables.items() if table.problem] == ["homes"]
    assert any("homes was public and is now closed" in notice for notice in old.notices)


def test_tables_that_an_earlier_release_declared_survive_a_rebuild_before_or_after_the_upgrade(old):
    rebuild = "CREATE TABLE new AS TABLE {0}; DROP TABLE {0} CASCADE; ALTER TABLE new RENAME TO {0}"
    old.run("SELECT pgveil.hide('accounts', 'plan');" + rebuild.format("accounts"))
    migrate(old.connection)
    assert "replaced" in old.table("accounts").problem
    old.run("SELECT pgveil.protect('accounts', 'person')")
    assert "plan" not in old.visible("accounts")
    before = old.visible("people")
    old.run(rebuild.format("people") + "; SELECT pgveil.recheck()")
    assert (old.table("people").problem, old.visible("people")) == (None, before)


def test_init_says_whose_grants_it_revokes(host, owner):
    auditor = host.role()
    assert owner.notices == []
    owner.run(f"GRANT USAGE ON SCHEMA pgveil TO {auditor}; GRANT SELECT ON pgveil.ledger TO {auditor}")
    migrate(owner.connection)
    assert owner.notices == [f"the grants to {auditor} in schema pgveil were revoked"]


def test_an_upgraded_schema_equals_a_fresh_one(host, old):
    fresh = host.database(old.user)
    migrate(fresh.connection)
    migrate(old.connection)
    assert schema_facts(old) == schema_facts(fresh)


def test_an_upgraded_database_can_be_dumped_and_restored(host, old):
    migrate(old.connection)
    copy = host.database(old.user)
    dump = subprocess.check_output([find_binaries() / "pg_dump", host.server.url(old.database, old.user)])
    restore(host, copy, dump)
    assert migrate(copy.connection) == []
    assert copy.value("SELECT ok FROM pgveil.verify_ledger()")
    assert copy.rows("TABLE our_budgets") == old.rows("TABLE our_budgets")


@pytest.fixture
def release_with(tmp_path, monkeypatch):
    """Makes the release one that has these routines as well."""
    known = release.routines()

    def add(text):
        (tmp_path / "extra.sql").write_text(text)
        monkeypatch.setattr(release, "routines", lambda: [*known, tmp_path / "extra.sql"])

    return add


def extra(value, returns="int", columns="pgveil._extra() AS x"):
    return f"""
        CREATE OR REPLACE FUNCTION pgveil._extra() RETURNS {returns} RETURN {value};
        CREATE OR REPLACE VIEW pgveil.extra AS SELECT {columns};
    """


def test_edited_retyped_and_removed_routines_take_effect(owner, release_with):
    fresh = schema_facts(owner)
    for text, expected in ((extra(1), 1), (extra(2), 2), (extra("'three'", "text"), "three")):
        release_with(text)
        assert "routines of another release" in release.schema_problem(owner.connection)
        assert migrate(owner.connection) == ["routines"]
        assert release.schema_problem(owner.connection) is None
        assert owner.connection.execute("TABLE pgveil.extra").fetchall() == [(expected,)]
    release_with("")
    migrate(owner.connection)
    assert schema_facts(owner) == fresh


def test_a_proxy_does_not_start_on_another_release_s_routines(host, owner, release_with):
    release_with(extra(1))
    migrate(owner.connection)
    url = host.server.url(owner.database, owner.user)
    command = [PGVEIL, "serve", "--database", url, "--listen", "127.0.0.1:0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "routines of another release" in ended.stderr) == (1, True)


def test_a_steward_s_view_and_its_grants_survive_changes_beneath_it(host, owner, release_with):
    release_with(extra(1))
    migrate(owner.connection)
    admin = host.member(owner.database, "pgveil_admin")
    owner.run(f"CREATE VIEW ours AS TABLE pgveil.extra; GRANT SELECT ON ours TO {admin.user}")
    release_with(extra(2, "bigint", "pgveil._extra()::int AS x, 'new' AS y"))
    migrate(owner.connection)
    assert admin.rows("TABLE ours") == [(2,)]


@pytest.mark.parametrize("used", ["pgveil.extra", "pgveil._extra()"])
@pytest.mark.parametrize("later", ["", extra("'a'", "text")], ids=["removed", "retyped"])
def test_a_steward_s_view_that_cannot_survive_is_named_and_nothing_changes(owner, release_with, used, later):
    release_with(extra(1))
    migrate(owner.connection)
    owner.run(f"CREATE VIEW ours AS SELECT * FROM {used}")
    before = schema_facts(owner)
    release_with(later)
    with pytest.raises(
        psycopg.errors.DependentObjectsStillExist, match=re.escape(f": public.ours uses {used}.")
    ):
        migrate(owner.connection)
    assert schema_facts(owner) == before
    owner.run("DROP VIEW ours")
    assert migrate(owner.connection) == ["routines"]


def test_migrations_hold_no_routines_and_routines_no_tables():
    for file in release.migrations().values():
        assert not re.search(r"CREATE (OR REPLACE )?(FUNCTION|VIEW|TRIGGER)", file.read_text()), file.name
    for file in release.routines():
        created = set(re.findall(r"(?m)^CREATE (\w+)", file.read_text()))
        assert created <= {"OR", "TRIGGER", "TYPE"}, file.name


def test_each_routine_is_defined_once(steward):
    text = "".join(file.read_text() for file in release.routines())
    assert len(re.findall(r"(?m)^CREATE OR REPLACE ", text)) == steward.value("""
        SELECT (SELECT count(*) FROM pg_proc WHERE pronamespace = 'pgveil'::regnamespace)
             + (SELECT count(*) FROM pg_views WHERE schemaname = 'pgveil')
    """)


def test_sql_and_python_agree_on_the_least_epsilon(steward):
    assert steward.value("SELECT pgveil._least_epsilon()") == LEAST_EPSILON
