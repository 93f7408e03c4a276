"""What tools list has no other analyst's tables and views in it."""

import subprocess

import pytest

from pgveil.proxy.stage.cluster import find_binaries

LISTINGS = [
    "SELECT relname FROM pg_class",
    "SELECT r::text FROM (TABLE pg_class) r",
    "SELECT tableoid, xmin, relname FROM pg_catalog . /* still */ pg_class WHERE true",
    'SELECT "C".tableoid, relname FROM pg_namespace n LEFT JOIN pg_class AS "C" ON relnamespace = n.oid',
    "SELECT c.relname, count(*) FROM pg_class c, pg_attribute a WHERE attrelid = c.oid GROUP BY c.oid",
    "SELECT 'ż'; SELECT 'ó', (SELECT array_agg(attname) FROM pg_attribute)",
    "SELECT typname FROM pg_type UNION SELECT 'none'",
    "SELECT conname FROM pg_constraint",
    "SELECT indexrelid::regclass FROM pg_index",
    "SELECT ev_class::regclass FROM pg_rewrite",
    "SELECT tablename FROM pg_tables",
    "SELECT viewname FROM pg_views",
    "SELECT indexdef FROM pg_indexes",
    "SELECT relname FROM pg_stat_user_tables",
    "SELECT column_name FROM information_schema.columns",
]


@pytest.fixture(scope="module")
def owner(clinic):
    with clinic.connect() as connection:
        for kind in ("", "TEMP"):
            connection.execute(f"""CREATE {kind} TABLE hunches (hunch text PRIMARY KEY);
                                   CREATE {kind} VIEW a_hunch AS TABLE hunches;
                                   CREATE {kind} TABLE hunch_count AS SELECT count(*) FROM patients""")
        yield connection


def printed(connection, sql, **options):
    cursor = connection.execute(sql, **options)
    cursor.nextset()
    return str(cursor.fetchall())


def test_only_their_owner_finds_them(owner, ana):
    for sql in LISTINGS:
        assert "hunch" in printed(owner, sql), sql
        assert "hunch" not in printed(ana, sql), sql
        if ";" not in sql:
            assert "hunch" not in printed(ana, sql, binary=True), sql
    schemas = "SELECT nspname FROM pg_namespace WHERE nspname = %s"
    assert [each.execute(schemas, [owner.info.user]).rowcount for each in (owner, ana)] == [1, 0]


def test_pg_dump_passes_over_them(clinic, owner, ana):
    def dump(connection):
        command = [find_binaries() / "pg_dump", "--schema-only", clinic.url(connection.info.user)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert f"CREATE VIEW {owner.info.user}.a_hunch" in dump(owner)
    assert "hunch" not in dump(ana)
