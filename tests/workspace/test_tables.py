"""The analyst's own views and plain tables, temporary or not."""

import asyncio

import asyncpg
import psycopg
import pytest

from support.proxy import sqlstate

# Each makes `mine`, and is followed by a question. PostgreSQL itself must give the same answer.
SCRIPTS = [
    (
        "CREATE {} VIEW mine AS SELECT * FROM visits JOIN patients p ON p.id = patient WHERE cost > 20",
        "SELECT region, count(*), count(DISTINCT patient) FROM mine GROUP BY 1 ORDER BY 1",
    ),
    (
        "CREATE {} VIEW mine (w, n) AS SELECT ward, count(*) FROM visits WHERE ward IN ('ward 1', 'ward 2') "
        "GROUP BY ward",
        "SELECT w, n, round(100 * n / sum(n) OVER ()) FROM mine ORDER BY w",
    ),
    (
        "CREATE {0} VIEW inner_one AS SELECT patient, sum(cost) AS spent FROM visits GROUP BY 1;"
        "CREATE {0} VIEW mine AS SELECT plan, spent FROM inner_one JOIN patients ON id = patient",
        "WITH inner_one AS (SELECT 1) "
        "SELECT plan, round(avg(spent), 2) FROM mine, inner_one GROUP BY 1 ORDER BY 1",
    ),
    (
        "CREATE {0} TABLE mine (ward text PRIMARY KEY, floor int2 NOT NULL);"
        "INSERT INTO mine VALUES ('ward 0', 1), ('ward 1', 1), ('ward 2', 2), ('none', 3);"
        "UPDATE mine SET floor = 5 WHERE ward = 'ward 2'; DELETE FROM mine WHERE ward = 'ward 0'",
        "SELECT floor, count(*) FROM visits JOIN mine USING (ward) GROUP BY 1 ORDER BY 1",
    ),
    (
        "CREATE {0} TABLE wanted AS VALUES ('ward 1'), ('ward 3');"
        "CREATE {0} VIEW mine AS SELECT cost FROM visits WHERE ward IN (TABLE wanted)",
        "WITH wanted AS (VALUES ('ward 0')) SELECT count(*), (SELECT count(*) FROM wanted) FROM mine",
    ),
    (
        "CREATE {} TABLE mine (LIKE regions);"
        "WITH r AS (TABLE regions) INSERT INTO mine SELECT * FROM r WHERE coast",
        "SELECT name, count(p.id) FROM mine LEFT JOIN patients p ON region = name GROUP BY 1 ORDER BY 1",
    ),
    (
        "SELECT * INTO {} mine FROM regions WHERE coast UNION SELECT 'west', true;"
        "DELETE FROM mine WHERE name = 'east'",
        "SELECT count(*) FROM patients WHERE region NOT IN (SELECT name FROM mine)",
    ),
    (
        "CREATE {} VIEW visits AS SELECT patient, cost FROM public.visits WHERE ward = 'ward 1'",
        "SELECT count(*), (SELECT count(*) FROM public.visits) FROM visits",
    ),
]


@pytest.mark.parametrize("kind", ["TEMP", ""])
@pytest.mark.parametrize(("script", "question"), SCRIPTS)
def test_answers_equal_postgresqls(clinic, ana, kind, script, question):
    with clinic.steward.transaction(force_rollback=True):
        clinic.steward.execute("CREATE SCHEMA own; SET LOCAL search_path = own, public")
        clinic.steward.execute(script.format(kind))
        expected = clinic.steward.execute(question).fetchall()
    ana.execute(script.format(kind))
    assert clinic.charges(ana) == 0
    assert ana.execute(question).fetchall() == expected
    assert clinic.charges(ana) == 1


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TEMP TABLE loot AS SELECT * FROM patients",
        "CREATE TABLE loot AS SELECT * FROM patients LIMIT 1",
        "CREATE TEMP TABLE loot AS SELECT patient, sum(cost) FROM visits GROUP BY 1",
        "CREATE TEMP TABLE loot AS TABLE rows",
        "SELECT id INTO TEMP loot FROM patients",
        "INSERT INTO mine SELECT id FROM patients",
        "INSERT INTO mine SELECT id FROM rows LIMIT 1",
        "INSERT INTO mine VALUES ((SELECT id FROM patients LIMIT 1))",
        "WITH p AS (SELECT id FROM patients) INSERT INTO mine TABLE p",
        "COPY mine FROM '/dev/null'",
        "COPY mine FROM PROGRAM 'true'",
        "COPY regions FROM STDIN",
        "TRUNCATE mine, regions",
        "DROP TABLE regions",
        "DROP SCHEMA public CASCADE",
        "CREATE SCHEMA other",
        "CREATE TABLE public.loot (x int)",
        "CREATE INDEX ON patients (born)",
        "ALTER TABLE patients RENAME TO people",
        "ALTER TABLE mine DISABLE TRIGGER ALL",
        "GRANT SELECT ON mine TO PUBLIC",
        "EXPLAIN ANALYZE INSERT INTO mine VALUES (1)",
        "SELECT pgveil.rows_of('patients')",
        "SELECT pgveil.seal('regions', '{}', 1)",
        "LOCK patients",
    ],
)
def test_private_rows_and_other_peoples_tables_are_forbidden(clinic, ana, sql):
    ana.execute("CREATE TEMP TABLE mine (x int); CREATE TEMP VIEW rows AS SELECT id FROM patients")

    assert sqlstate(ana, sql) == "42501"
    assert ana.execute("SELECT count(*), to_regclass('loot') FROM mine").fetchone() == (0, None)
    assert clinic.charges(ana) == 0


@pytest.mark.parametrize(
    ("sql", "state"),
    [
        ("UPDATE mine SET x = (SELECT max(id) FROM patients)", "0A000"),
        ("DELETE FROM mine USING patients WHERE id = x", "0A000"),
        ("INSERT INTO mine SELECT count(*) FROM patients", "0A000"),
        ("CREATE MATERIALIZED VIEW t AS SELECT 1", "0A000"),
        ("CREATE TABLE t (x int DEFAULT 1)", "0A000"),
        ("CREATE TABLE t (x int CHECK (x > 0))", "0A000"),
        ("CREATE TABLE t (x int REFERENCES patients)", "0A000"),
        ("CREATE TABLE t (x serial)", "0A000"),
        ("CREATE TABLE t (x patients)", "0A000"),
        ("CREATE TABLE t () INHERITS (regions)", "0A000"),
        ("CREATE INDEX ON mine ((x + 1))", "0A000"),
        ("CREATE TEMP TABLE date (x int)", "42939"),
        ("ALTER TABLE mine RENAME TO pg_class", "42939"),
        ("CREATE TEMP TABLE mine AS SELECT count(*) FROM patients", "42P07"),
        ("CREATE TEMP TABLE t AS SELECT count(*), count(born) FROM patients", "42701"),
        ("CREATE TEMP TABLE IF NOT EXISTS mine AS SELECT count(*) FROM patients", None),
        ("CREATE TEMP TABLE t AS SELECT count(*) FROM patients WITH NO DATA", None),
        ("CREATE TEMP TABLE t AS SELECT * FROM patients LIMIT 0", None),
        ("BEGIN READ ONLY; CREATE TEMP TABLE t AS SELECT count(*) FROM patients", "25006"),
        ("SET search_path = public; CREATE TABLE t AS SELECT count(*) FROM patients", "42501"),
        ("CREATE TEMP VIEW v AS SELECT email FROM patients", "42703"),
    ],
)
def test_what_cannot_be_made_is_free(clinic, ana, sql, state):
    ana.execute("CREATE TEMP TABLE mine (x int)")
    assert sqlstate(ana, sql) == state
    assert clinic.charges(ana) == 0


def test_copy_from_fills_a_table_and_survives_bad_data(ana):
    ana.execute("CREATE TEMP TABLE ids (id int)")
    with ana.cursor().copy("COPY ids FROM STDIN") as copy:
        for number in range(1, 50_001):
            copy.write_row([number * 2])
    with (
        pytest.raises(psycopg.errors.InvalidTextRepresentation),
        ana.cursor().copy("COPY ids FROM STDIN") as copy,
    ):
        copy.write("1\nnot a number\n" * 50_000)
    with pytest.raises(ZeroDivisionError), ana.cursor().copy("COPY ids FROM STDIN") as copy:
        copy.write_row([1 // 0])
    assert ana.execute("SELECT count(*) FROM patients JOIN ids USING (id)").fetchone() == (3000,)


def test_temporary_tables_cannot_fill_the_proxys_disk(ana):
    ana.execute("CREATE TEMP TABLE wide (filling text); CREATE TEMP TABLE small (n int)")
    assert (
        sqlstate(ana, "INSERT INTO wide SELECT repeat('x', 1900) FROM generate_series(1, 135000)") == "54000"
    )
    assert sqlstate(ana, "INSERT INTO small SELECT 1 / n FROM generate_series(0, 1) n") == "54000"
    ana.execute("TRUNCATE wide; INSERT INTO small VALUES (1)")


def test_asyncpg_copies_and_inserts(clinic):
    async def fill_and_ask():
        connection = await asyncpg.connect(
            clinic.url(clinic.create_analyst()), server_settings={"pgveil.epsilon": "1e9"}
        )
        await connection.execute("CREATE TABLE wards (name text)")
        await connection.copy_records_to_table("wards", records=[("ward 0",)])
        await connection.executemany("INSERT INTO wards VALUES ($1)", [("ward 1",), ("ward 2",)])
        count = await connection.fetchval("SELECT count(*) FROM visits JOIN wards ON name = ward")
        await connection.close()
        return count

    assert asyncio.run(fill_and_ask()) == 9000


def test_copy_from_in_the_extended_protocol(ana):
    ana.execute("CREATE TEMP TABLE ids (id int)")
    ana.pgconn.send_query_params(b"COPY ids FROM STDIN", [])  # A Sync follows it at once.
    assert ana.pgconn.get_result().status == psycopg.pq.ExecStatus.COPY_IN
    ana.pgconn.put_copy_data(b"1\n2\n")
    ana.pgconn.put_copy_end()
    assert ana.pgconn.get_result().command_status == b"COPY 2"
    assert ana.pgconn.get_result() is None
    assert ana.execute("SELECT sum(id) FROM ids").fetchone() == (3,)


@pytest.fixture(params=["-c pgveil.epsilon=1e9", ""], ids=["stored answers", "stored measurements"])
def reusing(clinic, request):
    """Two connections of one analyst."""
    name = clinic.create_analyst()
    with (
        clinic.connect(name, options=request.param) as one,
        clinic.connect(name, options=request.param) as other,
    ):
        yield one, other


def test_what_is_reused_follows_contents_and_definitions(clinic, reusing):
    ana, other = reusing
    ana.execute("CREATE TABLE wanted AS SELECT 'ward 0' AS ward; CREATE TEMP VIEW v AS TABLE visits")

    def ask(connection=ana):
        sql = "SELECT count(*) FROM v WHERE ward IN (SELECT ward FROM wanted)"
        return pytest.approx(connection.execute(sql, prepare=True).fetchone()[0], abs=250)

    assert (ask(), ask(), clinic.charges(ana)) == (3000, 3000, 1)
    ana.execute("INSERT INTO wanted VALUES ('ward 1')")
    assert ask() == 6000
    with ana.transaction(force_rollback=True):
        ana.execute("CREATE OR REPLACE TEMP VIEW v AS SELECT * FROM visits WHERE patient <= 3000")
        assert ask() == 3000
    assert (ask(), clinic.charges(ana)) == (6000, 3)
    other.execute("CREATE TEMP VIEW v AS SELECT * FROM visits WHERE patient <= 4500")
    assert ask(other) == 4500
    other.execute("DROP TABLE wanted; CREATE TABLE wanted AS SELECT 1 AS n, 'ward 2' AS ward")
    assert ask() == 3000


def test_a_view_takes_margins_and_stated_bounds(noisy):
    noisy.execute("""CREATE TEMP VIEW v AS
        SELECT pgveil.bounded(sum(cost), 200) AS total, pgveil.margin(count(*)) AS margin FROM visits""")
    total, margin = noisy.execute("TABLE v").fetchone()
    assert total == pytest.approx(414_000, rel=0.1)
    assert 0 < margin < 1200
