"""An analyst's schema outlives the proxy, is theirs alone, and follows the steward's changes."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy

import psycopg
import pytest

from support.proxy import eventually, sqlstate

EVERYTHING = r"""
CREATE TABLE "odd ""name" (
    id int PRIMARY KEY, word varchar(9) COLLATE "C" NOT NULL, at timestamptz, ratio float8,
    tags text[], doc json, UNIQUE (word, at));
CREATE INDEX by_ratio ON "odd ""name" (ratio DESC);
INSERT INTO "odd ""name"
VALUES (1, 'ż''\', '2024-03-04 05:06Z', 0.1::float8 + 0.2, '{a,NULL}', '{"a":  null}'),
       (2, '', NULL, 'NaN', NULL, 'null');
CREATE VIEW top AS SELECT 1 AS pay;
CREATE VIEW paid AS SELECT team, pay FROM staff WHERE pay > 1500;
CREATE OR REPLACE VIEW top AS SELECT pay FROM paid WHERE pay > 1900;
CREATE TABLE answer AS
SELECT CASE WHEN id > 200 THEN 0 ELSE id END AS key, count(*) AS n FROM staff GROUP BY 1;
ALTER TABLE answer RENAME n TO people;
"""
QUESTIONS = [
    'SELECT t::text FROM "odd ""name" t',
    "SELECT indexdef FROM pg_indexes WHERE schemaname = user ORDER BY 1",
    "SELECT table_name, column_name, data_type, is_nullable, collation_name FROM information_schema.columns "
    "WHERE table_schema = user AND table_name <> 'last' ORDER BY 1, ordinal_position",
    "SELECT count(*) FROM top",
    "TABLE answer",
]


def test_a_schema_outlives_the_proxy_and_goes_with_its_analyst(deployment):
    name = deployment.create_analyst()
    with deployment.serving(), deployment.connect(name) as ana:
        ana.execute(EVERYTHING)
        before = [ana.execute(sql).fetchall() for sql in QUESTIONS]
        with ana.transaction(force_rollback=True):
            ana.execute("DROP VIEW top; CREATE TABLE undone ()")
        ana.execute("CREATE TEMP TABLE passing (); CREATE TABLE last AS SELECT 1")
        deployment.proxy.process.kill()
    with deployment.serving():
        with deployment.connect(name) as ana:
            assert [ana.execute(sql).fetchall() for sql in QUESTIONS] == before
            assert before[3:] == [[(100,)], [(0, 800)]]
            assert sqlstate(ana, "SELECT sum(people) FROM answer") == "0A000"
            found = "SELECT to_regclass('undone'), to_regclass('passing'), to_regclass('last')::text"
            assert ana.execute(found).fetchone() == (None, None, "last")
            ana.execute("CREATE TEMP VIEW v AS TABLE last; CREATE TEMP TABLE t ()")
            deployment.steward.execute("SELECT pgveil.drop_analyst(%s)", [name])
            eventually(lambda: sqlstate(ana, "SELECT 1"))
        deployment.steward.execute("SELECT pgveil.create_analyst(%s, 'test-password', 1)", [name])
        with deployment.connect(name) as namesake:
            assert sqlstate(namesake, "TABLE last") == "42P01"


def test_old_views_follow_the_stewards_changes(deployment):
    steward = deployment.steward
    steward.execute("""CREATE TYPE size AS ENUM ('small', 'large');
        CREATE TABLE sizes AS SELECT 'small'::size AS size; SELECT pgveil.expose('sizes')""")
    with deployment.serving(), deployment.connect() as ana, deployment.connect(ana.info.user) as passing:
        ana.execute("""CREATE VIEW pay AS SELECT id, pay FROM staff;
                       CREATE VIEW total AS SELECT sum(pay) FROM pay;
                       CREATE VIEW teams AS SELECT team FROM staff; CREATE TABLE kept AS TABLE sizes""")
        passing.execute("CREATE TEMP VIEW staff AS SELECT pay FROM public.staff")
        steward.execute("SELECT pgveil.hide('staff', 'pay')")
        eventually(lambda: sqlstate(ana, "CREATE TEMP VIEW v AS SELECT s.pay FROM staff s; DROP VIEW v"))
        for sql in ("TABLE total", "SELECT count(*) FROM pay WHERE pay > 1500"):
            with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match=r'pay"? does not exist'):
                ana.execute(sql)
        assert ana.execute("SELECT count(*) FROM teams").fetchone() == (1000,)
        assert sqlstate(passing, "SELECT sum(pay) FROM staff") == "57P01"

        ana.execute("CREATE TABLE meanwhile ()")  # The image must keep the views' own definitions.
        steward.execute("SELECT pgveil.show('staff', 'pay')")
        eventually(lambda: sqlstate(ana, "TABLE total") is None)
        assert ana.execute("TABLE total").fetchone() == (1_500_500,)

        steward.execute("SELECT pgveil.undeclare('staff'), pgveil.undeclare('sizes')")
        eventually(lambda: sqlstate(ana, "SELECT 'staff'::regclass") == "42P01")
        assert sqlstate(ana, "SELECT count(*) FROM teams") == "55000"
        assert ana.execute("SELECT size, pg_typeof(size)::text FROM kept").fetchall() == [("small", "text")]

        steward.execute(f"CREATE SCHEMA {ana.info.user} CREATE TABLE theirs (x int)")
        steward.execute(f"SELECT pgveil.expose('{ana.info.user}.theirs')")
        eventually(lambda: sqlstate(ana, "TABLE theirs") is None)
        assert sqlstate(ana, "CREATE TABLE mine ()") == "42501"
        steward.execute(f"SELECT pgveil.undeclare('{ana.info.user}.theirs')")
        eventually(lambda: sqlstate(ana, "TABLE kept") is None)


def test_a_view_never_comes_to_mean_other_columns(deployment):
    deployment.steward.execute("ALTER TABLE staff ADD age int DEFAULT 30; SELECT pgveil.hide('staff', 'age')")
    with deployment.serving(), deployment.connect() as ana:
        ana.execute("CREATE VIEW total AS SELECT sum(c) FROM staff s (a, b, c); CREATE TABLE apart ()")
        apart = ana.execute("SELECT 'apart'::regclass::oid").fetchone()
        deployment.steward.execute("SELECT pgveil.hide('staff', 'pay'), pgveil.show('staff', 'age')")
        eventually(lambda: sqlstate(ana, "CREATE TEMP VIEW v AS SELECT s.age FROM staff s") is None)
        assert sqlstate(ana, "TABLE total") == "55000"
        assert ana.execute("SELECT 'apart'::regclass::oid").fetchone() == apart


def test_a_change_that_the_source_could_not_store_is_told_of_and_stored_later(clinic, ana):
    name, kept = ana.info.user, "SELECT 1 FROM pgveil.workspaces WHERE analyst = %s AND bytes > 0"
    clinic.steward.execute("ALTER FUNCTION pgveil.keep_workspace RENAME TO away")
    try:
        assert sqlstate(ana, "CREATE TABLE notes ()") == "58000"
        ana.execute("TABLE notes")
        ana.close()
    finally:
        clinic.steward.execute("ALTER FUNCTION pgveil.away RENAME TO keep_workspace")
    eventually(lambda: clinic.steward.execute(kept, [name]).fetchone())


def test_two_proxies_share_a_schema_and_lose_no_change_in_silence(clinic, ana):
    with copy(clinic).serving() as second, second.connect(ana.info.user) as far:
        ana.execute("CREATE TABLE notes AS SELECT 1 AS n")
        eventually(lambda: sqlstate(far, "TABLE notes") is None)
        far.execute("BEGIN; INSERT INTO notes VALUES (2)")
        ana.execute("INSERT INTO notes VALUES (3)")
        assert sqlstate(far, "COMMIT") == "40001"
        assert far.execute("TABLE notes").fetchall() == [(1,), (3,)]
        far.execute("DROP SCHEMA " + ana.info.user + " CASCADE")
        eventually(lambda: sqlstate(ana, "TABLE notes") == "42P01")


def test_connections_of_one_analyst_take_turns(clinic, ana):
    ana.execute("CREATE TABLE notes (n int)")

    def write(number):
        with second.connect(ana.info.user) as connection, connection.transaction():
            connection.execute(f"CREATE VIEW v{number} AS TABLE notes; INSERT INTO notes VALUES ({number})")

    with copy(clinic).serving("--workers", 2) as second, ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(8)))
    kept = "SELECT json_array_length(image::json), json_array_length(image::json -> 0 -> 'rows')"
    kept += " FROM pgveil._workspaces WHERE analyst = %s"
    assert clinic.steward.execute(kept, [ana.info.user]).fetchone() == (9, 8)


def test_the_quota_fails_a_commit_and_lets_an_analyst_clear_up(clinic, ana):
    steward, name = clinic.steward, ana.info.user
    ana.execute("CREATE TABLE a AS SELECT generate_series(1, 5000); CREATE TABLE b AS TABLE a")
    assert (
        sqlstate(ana, "CREATE TABLE c AS SELECT repeat('x', 1000000) FROM generate_series(1, 17)") == "53400"
    )
    steward.execute("SELECT pgveil.set_workspace_quota(%s, '10 kB')", [name])
    eventually(lambda: sqlstate(ana, "INSERT INTO a VALUES (0)") == "53400")
    ana.execute("DROP TABLE a")
    ana.execute("CREATE TEMP TABLE c AS TABLE b")
    used, quota = steward.execute(
        "SELECT bytes, quota FROM pgveil.workspaces WHERE analyst = %s", [name]
    ).fetchone()
    assert (quota, 30_000 < used < 60_000) == (10_240, True)
    assert sqlstate(steward, "SELECT pgveil.set_workspace_quota(%s, '1 TB')", [name]) == "22023"


def test_a_write_that_sql_executes_by_its_protocol_name_is_held_to_the_same_rules(clinic, ana):
    ana.pgconn.prepare(b"other", b"CREATE SCHEMA other")
    assert sqlstate(ana, "EXECUTE other") == "42501"
    ana.pgconn.prepare(b"own", f"CREATE SCHEMA {ana.info.user}".encode())
    ana.execute("EXECUTE own")
    kept = "SELECT 1 FROM pgveil.workspaces WHERE analyst = %s AND bytes > 0"
    eventually(lambda: clinic.steward.execute(kept, [ana.info.user]).fetchone())


@pytest.mark.parametrize(
    ("number", "kind"),
    [("oid", "regclass"), ("reltype", "regtype"), ("relnamespace", "regnamespace")],
)
def test_another_analysts_view_cannot_keep_a_table_from_being_dropped(clinic, ana, number, kind):
    ana.execute("CREATE TABLE notes ()")
    (oid,) = ana.execute(f"SELECT {number} FROM pg_class WHERE oid = 'notes'::regclass").fetchone()
    with clinic.connect() as bob:
        refusal = sqlstate(bob, f"CREATE TEMP VIEW peg AS SELECT '{oid}'::{kind}")
        ana.execute(f"DROP TABLE notes; DROP SCHEMA {ana.info.user}")
    assert refusal == "42501"


def test_another_analyst_reads_neither_rows_nor_definitions(clinic, ana):
    ana.execute("""CREATE TABLE notes AS SELECT 'a secret' AS note;
                   CREATE VIEW hunch AS SELECT count(*) FROM patients WHERE town = 'a secret';
                   CREATE TABLE answer AS SELECT count(*) FROM patients""")
    name = ana.info.user
    hunch, answer = ana.execute("SELECT 'hunch'::regclass::oid, 'answer'::regclass::oid").fetchone()
    assert (
        "a secret"
        in ana.execute(
            "SELECT definition FROM pg_views WHERE viewname = 'hunch' AND schemaname = user"
        ).fetchone()[0]
    )
    with clinic.connect() as bob:
        for sql in (
            f"TABLE {name}.notes",
            f"TABLE {name}.hunch",
            f"DROP TABLE {name}.notes",
            f"CREATE TABLE {name}.planted ()",
            "SELECT ev_action FROM pg_rewrite",
            "TABLE information_schema.pgveil_workspaces",
            "TABLE information_schema.pgveil_saved_answers",
            f"SELECT pgveil.image_of('{name}')",
        ):
            assert sqlstate(bob, sql) == "42501", sql
        for sql in (
            f"SELECT pg_get_viewdef({hunch}), pg_get_viewdef({hunch}, true)",
            f"SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = {hunch}",
            f"SELECT definition FROM pg_views WHERE schemaname = '{name}'",
            f"SELECT pgveil.saved_rows({answer})",
            f"SELECT query_to_xml('SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = {hunch}', "
            "false, false, '')::text ~ 'secret'",
            "SELECT pgveil.own_relations('{hunch, answer}')",
            f"SELECT table_name FROM information_schema.tables WHERE table_schema = '{name}'",
        ):
            assert not any(value for row in bob.execute(sql) for value in row), sql
