"""With `--shard`, each shard does the per-person step and sends only its bins."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psycopg
import pytest

from pgveil.proxy.stage.cluster import SUPERUSER
from support.answers import assert_same_answer
from support.proxy import deploy, eventually, sqlstate
from support.source import PASSWORD, SourceServer, run_source_server
from support.tap import Tap

TABLES = {
    "sales": """buyer int NOT NULL, shop text, price numeric(8, 2), at timestamptz, size size,
                void bool, card text""",
    "buyers": "id int NOT NULL, town text",
    "calls": "caller int8, minutes int2",
    "notes": "author int, day int",
}
# Each table's key, and its partitions with their shards.
THIRDS = [(f"FOR VALUES WITH (MODULUS 3, REMAINDER {n})", n % 2) for n in range(3)]
PARTITIONS = {
    "sales": ("HASH (buyer)", THIRDS),
    "buyers": ("HASH (id)", THIRDS),
    "calls": ("RANGE (caller)", [("FOR VALUES FROM (0) TO (100)", 0), ("DEFAULT", 1)]),
    "notes": ("LIST (day)", [("FOR VALUES IN (0)", 0), ("DEFAULT", 1)]),
}
SIZE = "CREATE TYPE size AS ENUM ('small', 'large')"
SALES = """
INSERT INTO sales
SELECT buyer, 'shop ' || n, n + buyer % 4 / 2.0, timestamptz '2024-03-01 20:00Z' + n * interval '3 hours',
       (enum_range(NULL::size))[1 + n % 2], n = 3, 'card ' || buyer
FROM generate_series({}, {}) buyer, generate_series(0, 3) n
"""
ROWS = f"""{SALES.format(0, 199)};
INSERT INTO sales (buyer, shop, price, void) VALUES (7, 'a rare shop', 1, false);
INSERT INTO buyers SELECT n, 'town ' || n % 3 FROM generate_series(0, 199) n;
INSERT INTO calls SELECT n % 200, n % 7 FROM generate_series(1, 600) n;
INSERT INTO notes SELECT n % 200, n % 3 FROM generate_series(1, 600) n;
CREATE TABLE shops AS SELECT 'shop ' || n AS shop, n % 2 AS floor FROM generate_series(0, 3) n;
SELECT pgveil.protect('sales', person => 'buyer'), pgveil.protect('buyers', person => 'id'),
       pgveil.protect('calls', person => 'caller'), pgveil.protect('notes', person => 'author');
SELECT pgveil.same_people('sales', 'buyers'), pgveil.expose('shops'),
       pgveil.hide('sales', 'void'), pgveil.hide('sales', 'card'), pgveil.set_filter('sales', 'NOT void');
CREATE SCHEMA filtered;
CREATE VIEW filtered.sales AS SELECT * FROM sales WHERE NOT void;
SET search_path = filtered, public
"""
# On the shards, the steward has redefined a cast. It fails for 666, and waits for a lock for 777.
CAST = """
CREATE FUNCTION spelt(number int2) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF number = 666 THEN RAISE division_by_zero USING MESSAGE = 'confidential'; END IF;
    PERFORM pg_advisory_xact_lock_shared(7) WHERE number = 777;
    RETURN concat(number);
END $$;
CREATE CAST (int2 AS text) WITH FUNCTION spelt(int2)
"""
FAILS = "SELECT count(*) FROM calls WHERE (CASE caller WHEN 150 THEN 666 ELSE 0 END)::int2::text <> ''"
WAITS = "SELECT count(*) FROM calls WHERE (777 + 0 * minutes)::int2::text <> ''"
BY_SHOP = "SELECT shop, count(*), avg(price) FROM sales GROUP BY 1 HAVING count(*) > 5 ORDER BY 1"
JOINED = "SELECT town, sum(price) FROM buyers JOIN sales ON buyer = id GROUP BY 1 ORDER BY 1"


@dataclass
class Shard:
    server: SourceServer
    admin: psycopg.Connection
    tap: Tap  # Between the shard and all who read it.

    @property
    def url(self):
        return f"postgresql://reader:{PASSWORD}@127.0.0.1:{self.tap.port}/postgres"

    @property
    def log(self):
        return (self.server.cluster.folder / "log").read_text()

    def sessions(self, condition):
        query = f"SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgveil' AND {condition}"
        return self.admin.execute(query).fetchone()[0]


@pytest.fixture(scope="module")
def shards():
    with ExitStack() as stack:
        found = []
        for _ in range(2):
            server = stack.enter_context(run_source_server(log_statement="all", fsync="off"))
            admin = stack.enter_context(server.connect("postgres"))
            admin.execute(f"{SIZE}; {CAST}; ALTER DATABASE postgres SET TimeZone = 'America/Lima'")
            admin.execute(f"""CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}';
                              ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader""")
            found.append(Shard(server, admin, stack.enter_context(Tap(server.cluster.port))))
        yield found


@pytest.fixture(scope="module")
def chain(server, shards):
    with deploy(server) as deployed:
        steward = deployed.steward
        steward.execute(f"CREATE EXTENSION postgres_fdw; {SIZE}")
        for number, shard in enumerate(shards):
            steward.execute(f"""
                CREATE SERVER shard{number} FOREIGN DATA WRAPPER postgres_fdw
                OPTIONS (host '127.0.0.1', port '{shard.tap.port}', dbname 'postgres', batch_size '1000');
                CREATE USER MAPPING FOR PUBLIC SERVER shard{number}
                OPTIONS (user '{SUPERUSER}', password '{PASSWORD}')""")
        for table, (key, partitions) in PARTITIONS.items():
            steward.execute(f"CREATE TABLE {table} ({TABLES[table]}) PARTITION BY {key}")
            for at, (bound, number) in enumerate(partitions):
                shards[number].admin.execute(f"CREATE TABLE their_{table}{at} ({TABLES[table]})")
                steward.execute(f"""CREATE FOREIGN TABLE {table}{at} PARTITION OF {table} {bound}
                                    SERVER shard{number} OPTIONS (table_name 'their_{table}{at}')""")
        steward.execute(ROWS)
        with deployed.serving(*(word for shard in shards for word in ("--shard", shard.url))):
            yield deployed
        for shard in shards:
            shard.tap.cut()


@pytest.fixture
def analyst(chain, shards):
    with chain.connect() as connection:
        yield connection
    for shard in shards:
        eventually(lambda shard=shard: not shard.sessions("state <> 'idle'"))


@contextmanager
def changed(connection, change, undo):
    connection.execute(change)
    try:
        yield
    finally:
        connection.execute(undo)


def remote_sql(chain, shards, analyst, sql):
    """What each shard was sent, for an answer that must be the true one."""
    expected = chain.steward.execute(sql)
    starts = [len(shard.log) for shard in shards]
    assert_same_answer(analyst.execute(sql), expected)
    return [shard.log[start:] for shard, start in zip(shards, starts, strict=True)]


def is_split(logs):
    return all("FROM bins" in log and "CURSOR" not in log for log in logs)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*), count(DISTINCT buyer), sum(price) FROM sales WHERE price > 2",
        "SELECT count(*) FROM sales WHERE price < 0",
        BY_SHOP,
        JOINED,
        "SELECT size, stddev(price) FROM sales WHERE size IS NOT NULL GROUP BY 1 ORDER BY 1",
        "SELECT count(*) FROM buyers WHERE NOT EXISTS (SELECT FROM sales WHERE buyer = id AND price > 3)",
        "SELECT minutes, count(*) FROM calls GROUP BY 1 ORDER BY 1",
    ],
)
def test_each_shard_sends_its_bins(chain, shards, analyst, sql):
    logs = remote_sql(chain, shards, analyst, sql)
    assert is_split(logs), chain.proxy.log
    for log in logs:
        assert re.search(r"SELECT convert_to\(array_agg\(.*\s+FROM bins", log)
        assert not re.search("HAVING sum|card", log)


def test_a_shard_reads_in_the_analysts_time_zone(chain, shards, analyst):
    sql = "SELECT date_trunc('day', at), count(*) FROM sales WHERE at IS NOT NULL GROUP BY 1 ORDER BY 1"
    analyst.execute("SET TimeZone = 'Europe/Berlin'")
    with changed(chain.steward, "SET TimeZone = 'Europe/Berlin'", "RESET TimeZone"):
        assert is_split(remote_sql(chain, shards, analyst, sql))


def test_default_settings_read_in_parts_too(chain, shards):
    starts = [len(shard.log) for shard in shards]
    with chain.connect(options="") as analyst:
        analyst.execute("SELECT count(DISTINCT buyer) FROM sales WHERE shop = 'shop 1'")
    assert is_split([shard.log[start:] for shard, start in zip(shards, starts, strict=True)])


def test_a_group_is_counted_whole_and_a_small_one_shows_nowhere(server, chain, analyst):
    """Three people on each shard are a group of six."""
    sql = "SELECT caller % 100 < 3, count(*) FROM calls WHERE caller % 100 < 5 GROUP BY 1"
    assert analyst.execute(sql).fetchall() == [(True, 18)]
    assert len(analyst.execute("SELECT shop, count(*) FROM sales GROUP BY 1").fetchall()) == 3
    logs = [chain.proxy.log, (server.cluster.folder / "log").read_text(), *analyst.notices]
    assert not any("rare shop" in log for log in logs)


def test_what_crosses_the_network_does_not_grow_with_the_people(chain, shards, analyst):
    def sent(sql):
        analyst.execute(sql)  # It connects.
        before = sum(shard.tap.bytes_replied for shard in shards)
        analyst.execute(sql)
        return sum(shard.tap.bytes_replied for shard in shards) - before

    unsplit = "SELECT shop, count(DISTINCT price) FROM sales GROUP BY 1"
    few = sent(BY_SHOP), sent(unsplit)
    with changed(chain.steward, SALES.format(200, 1999), "DELETE FROM sales WHERE buyer >= 200"):
        many = sent(BY_SHOP), sent(unsplit)
    assert many[0] < 1.1 * few[0]
    assert many[1] > 5 * few[1]


def test_a_row_on_the_wrong_shard_is_left_out(chain, shards, analyst):
    stray = "INSERT INTO their_calls0 VALUES (150, 99)", "DELETE FROM their_calls0 WHERE minutes = 99"
    copies = "INSERT INTO their_sales2 TABLE their_sales0"
    undo = "DELETE FROM their_sales2 WHERE buyer IN (SELECT buyer FROM their_sales0)"
    questions = "SELECT count(DISTINCT caller), sum(minutes) FROM calls", BY_SHOP
    expected = [chain.steward.execute(sql) for sql in questions]
    with changed(shards[0].admin, *stray), changed(shards[0].admin, copies, undo):
        for sql, answer in zip(questions, expected, strict=True):
            assert_same_answer(analyst.execute(sql), answer)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(DISTINCT minutes) FROM calls",
        "SELECT floor, count(*) FROM sales JOIN shops USING (shop) GROUP BY 1 ORDER BY 1",
        "SELECT count(DISTINCT author) FROM notes",  # It is not partitioned by its person.
    ],
)
def test_any_other_query_goes_through_the_primary(chain, shards, analyst, sql):
    for log in remote_sql(chain, shards, analyst, sql):
        assert "CURSOR" in log
        assert "bins" not in log


@pytest.mark.parametrize(
    ("on_shard", "change", "undo", "reason"),
    [
        (
            True,
            "ALTER TABLE their_sales1 ALTER price TYPE numeric",
            "ALTER TABLE their_sales1 ALTER price TYPE numeric(8, 2)",
            "other column types",
        ),
        (
            True,
            "ALTER TABLE their_buyers1 ENABLE ROW LEVEL SECURITY",
            "ALTER TABLE their_buyers1 DISABLE ROW LEVEL SECURITY",
            "row security",
        ),
        (
            False,
            "ALTER SERVER shard1 OPTIONS (SET host 'localhost')",
            "ALTER SERVER shard1 OPTIONS (SET host '127.0.0.1')",
            "no --shard names localhost:",
        ),
        (
            False,
            "ALTER FOREIGN TABLE buyers1 ALTER town OPTIONS (column_name 'town')",
            "ALTER FOREIGN TABLE buyers1 ALTER town OPTIONS (DROP column_name)",
            "without column options",
        ),
        (
            False,
            """ALTER TABLE buyers DETACH PARTITION buyers1;
               CREATE FOREIGN TABLE public.moved PARTITION OF buyers FOR VALUES WITH (MODULUS 3, REMAINDER 1)
               SERVER shard0 OPTIONS (table_name 'their_buyers1')""",
            f"DROP FOREIGN TABLE moved; ALTER TABLE buyers ATTACH PARTITION buyers1 {THIRDS[1][0]}",
            "not partitioned alike",
        ),
    ],
)
def test_a_doubt_about_a_shard_is_logged_and_changes_no_answer(
    chain, shards, analyst, on_shard, change, undo, reason
):
    copy = """CREATE TABLE their_buyers1 AS SELECT n AS id, 'town ' || n % 3 AS town
               FROM generate_series(0, 199) n EXCEPT TABLE their_buyers0 EXCEPT TABLE their_buyers2"""
    with (
        changed(shards[0].admin, copy, "DROP TABLE their_buyers1"),
        changed(shards[1].admin if on_shard else chain.steward, change, undo),
    ):
        assert "FROM bins" not in remote_sql(chain, shards, analyst, JOINED)[1]
    assert reason in chain.proxy.log


def test_bins_are_not_sent_to_a_primary_that_would_log_them(server, chain, shards, analyst):
    @contextmanager
    def setting(name, value):
        def reload(command):
            chain.steward.execute(command)
            before = chain.steward.execute("SELECT pg_conf_load_time()").fetchone()
            chain.steward.execute("SELECT pg_reload_conf()")
            eventually(lambda: chain.steward.execute("SELECT pg_conf_load_time()").fetchone() != before)

        reload(f"ALTER SYSTEM SET {name} = {value}")
        try:
            yield
        finally:
            reload(f"ALTER SYSTEM RESET {name}")

    with setting("log_min_duration_statement", 0):
        assert not is_split(remote_sql(chain, shards, analyst, BY_SHOP))
        with setting("log_parameter_max_length", 0):
            assert is_split(remote_sql(chain, shards, analyst, BY_SHOP))
    log = (server.cluster.folder / "log").read_text()
    assert "FROM unnest($1::bytea[]" in log
    assert not any(each in log for each in ("rare shop", b"rare shop".hex()))
    assert "set log_parameter_max_length to 0" in chain.proxy.log


def test_a_failure_that_data_causes_on_a_shard_holds_the_analyst(chain, shards, analyst):
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="on hold") as failure:
        analyst.execute(FAILS)
    assert sqlstate(analyst, BY_SHOP) == "42501"
    assert "confidential" not in f"{failure.value} {chain.proxy.log}"


@contextmanager
def stalled(shards, analyst):
    """A read that waits on every shard. It gives the SQLSTATE that the statement ends with."""
    with ThreadPoolExecutor(1) as pool, ExitStack() as locks:
        for shard in shards:
            locks.enter_context(
                changed(shard.admin, "SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)")
            )
        outcome = pool.submit(sqlstate, analyst, WAITS)
        eventually(lambda: all(shard.sessions("wait_event = 'advisory'") for shard in shards))
        yield outcome.result


@pytest.mark.parametrize("by_timeout", [False, True])
def test_a_cancel_or_a_timeout_reaches_every_shard(chain, shards, analyst, by_timeout):
    analyst.execute(f"SET statement_timeout = {2000 if by_timeout else 0}")
    with stalled(shards, analyst) as outcome:
        if not by_timeout:
            analyst.cancel_safe()
        assert outcome() == "57014"
        eventually(lambda: not any(shard.sessions("state <> 'idle'") for shard in shards))
    analyst.execute("RESET statement_timeout")
    assert is_split(remote_sql(chain, shards, analyst, BY_SHOP))


def test_a_read_that_loses_a_shard_is_repeated_through_the_primary(chain, shards, analyst):
    with stalled(shards, analyst) as outcome:
        shards[0].admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'pgveil'"
        )
        assert outcome() is None
        eventually(lambda: not shards[1].sessions("state <> 'idle'"))
    assert chain.charges(analyst) == 1
    assert f"shard 127.0.0.1:{shards[0].tap.port}/postgres failed" in chain.proxy.log


def test_the_deadline_of_a_join_is_timed_on_every_shard(chain, shards, analyst):
    """Its answer is far from empty. Times are kept for each time zone, so this one has none yet."""
    analyst.execute("SET TimeZone = 'Asia/Kabul'")
    for number, log in enumerate(remote_sql(chain, shards, analyst, JOINED)):
        for table in ("sales", "buyers"):
            assert f'SELECT count(ctid) FROM "public"."their_{table}{number}"' in log
