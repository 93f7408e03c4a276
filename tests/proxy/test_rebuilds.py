"""A running proxy gives rebuilt tables their policy back by itself."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from support.proxy import deploy, eventually, sqlstate
from support.source import PASSWORD

BUILDS = {
    "shops": "SELECT id, 'shop ' || id AS name FROM generate_series(0, 1) id",
    "people": "SELECT id, 'ssn ' || id AS ssn, id > 800 AS gone FROM generate_series(1, 1000) id",
    "sales": "SELECT id, 1 + id % 1000 AS buyer, id % 2 AS shop FROM generate_series(1, 2000) id",
    "lines": "SELECT 1 + id % 2000 AS sale FROM generate_series(1, 6000) id",
}
JOINED = """
SELECT name, count(*) FROM lines JOIN sales ON sale = sales.id JOIN shops ON shop = shops.id
GROUP BY 1 ORDER BY 1
"""
TRUTH = [("shop 0", 2400), ("shop 1", 2400)]


def rebuild(steward, table, query=None):
    steward.execute(f"""
        CREATE TABLE new AS {query or BUILDS[table]};
        ALTER TABLE {table} RENAME TO old; ALTER TABLE new RENAME TO {table}
    """)
    steward.execute("DROP TABLE old")


def answer(analyst, query):
    """None while a table is closed, or if it is swapped under the query."""
    try:
        return analyst.execute(query).fetchall()
    except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.SystemError):
        return None


@pytest.fixture(scope="module")
def warehouse(server):
    """Served by a role that is only a member of pgveil_proxy."""
    with deploy(server) as deployed:
        for table, query in BUILDS.items():
            deployed.steward.execute(f"CREATE TABLE {table} AS {query}")
        deployed.steward.execute(f"""
            SELECT pgveil.link('sales', 'buyer', 'people', 'id'), pgveil.link('lines', 'sale', 'sales', 'id'),
                   pgveil.link('sales', 'shop', 'shops', 'id'), pgveil.protect('people', 'id');
            SELECT pgveil.hide('people', 'ssn'), pgveil.set_filter('people', 'NOT gone');
            SELECT pgveil.expose('shops'), pgveil.allow_rebuilds('shops');
            CREATE ROLE rebuilds_proxy LOGIN PASSWORD '{PASSWORD}' IN ROLE pgveil_proxy
        """)
        deployed.dsn = server.url(deployed.database, "rebuilds_proxy")
        with deployed.serving():
            yield deployed


def test_analysts_get_the_truth_or_a_refusal_all_through_a_run_of_rebuilds(warehouse):
    def load():
        for table in [*BUILDS] * 3:
            rebuild(warehouse.steward, table)
            time.sleep(0.15)  # So that some rebuilds are followed, and some overtaken.

    with warehouse.connect() as analyst, ThreadPoolExecutor() as loader:
        assert analyst.execute(JOINED).fetchall() == TRUTH
        loading = loader.submit(load)
        while not loading.done():
            assert answer(analyst, JOINED) in (TRUTH, None)
            assert sqlstate(analyst, "SELECT count(ssn) FROM people") in ("42703", "55000")
        loading.result()
        assert eventually(lambda: answer(analyst, JOINED)) == TRUTH
        assert sqlstate(analyst, "SELECT count(ssn) FROM people") == "42703"
    assert "cannot" not in warehouse.proxy.log


def test_a_key_that_repeats_after_a_truncate_closes_its_tables_with_an_alert_until_it_is_put_right(warehouse):
    steward = warehouse.steward
    with warehouse.connect() as analyst:
        steward.execute(f"TRUNCATE sales; INSERT INTO sales {BUILDS['sales']} UNION ALL VALUES (1, 7, 9)")
        eventually(lambda: "public.lines is closed to analysts" in warehouse.proxy.log)
        eventually(lambda: sqlstate(analyst, JOINED) == "55000")
        steward.execute("DELETE FROM sales WHERE shop = 9; SELECT pg_stat_force_next_flush()")
        assert eventually(lambda: answer(analyst, JOINED)) == TRUTH


def test_a_stored_answer_outlives_a_rebuild_but_not_a_change_of_meaning(warehouse):
    steward, query = warehouse.steward, "SELECT count(*) FROM guests"
    steward.execute("CREATE TABLE guests AS SELECT generate_series(1, 100) AS id")
    steward.execute("SELECT pgveil.protect('guests', 'id')")
    with warehouse.connect(options="-c pgveil.epsilon=1e9") as analyst:
        assert analyst.execute(query).fetchall() == [(100,)]
        rebuild(steward, "guests", "SELECT generate_series(1, 200) AS id")
        steward.execute("SELECT pgveil.recheck()")
        assert eventually(lambda: answer(analyst, query)) == [(100,)]
        steward.execute("""
            CREATE TABLE staff AS SELECT generate_series(1, 300) AS id; SELECT pgveil.protect('staff', 'id');
            DROP TABLE guests; ALTER TABLE staff RENAME TO guests; SELECT pgveil.recheck()
        """)
        eventually(lambda: answer(analyst, query) == [(300,)])


def test_a_query_that_waits_through_a_swap_does_not_read_the_newcomer(warehouse, server):
    steward = warehouse.steward
    steward.execute("CREATE TABLE notes AS SELECT 'public' AS note; SELECT pgveil.expose('notes')")
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'notes'::regclass"
    with (
        warehouse.connect() as analyst,
        server.connect(warehouse.database) as loader,
        ThreadPoolExecutor() as pool,
    ):
        assert analyst.execute("TABLE notes").fetchall() == [("public",)]
        with loader.transaction():
            loader.execute("""
                ALTER TABLE notes RENAME TO notes_old;
                CREATE TABLE notes AS SELECT 'secret' AS note; GRANT SELECT ON notes TO PUBLIC
            """)
            reading = pool.submit(sqlstate, analyst, "TABLE notes")
            eventually(lambda: steward.execute(waiting).fetchone()[0])
        assert reading.result() == "55000"
