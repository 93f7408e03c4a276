"""A statement on public tables alone streams from the source, and its client cannot tell."""

import asyncio
import subprocess
from copy import copy

import asyncpg
import psutil
import psycopg
import pytest

from pgveil.model.errors import Cancelled
from pgveil.proxy import limits
from pgveil.proxy.stage.cluster import find_binaries
from pgveil.proxy.stream.spool import Spool
from pgveil.proxy.wire import messages as wire
from pgveil.proxy.wire.channel import Channel
from pgveil.rewriter.outer.public import MAY_RETURN_SET
from pgveil.rewriter.quoting import array_literal
from pgveil.rewriter.relational.clauses import AGGREGATE_NAMES
from support.proxy import deploy, eventually, sqlstate
from support.raw import Raw, sqlstates

MANY = 210_000  # More than can pass through the stage.
TABLES = f"""
CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('sad', 'glad', 'élan');
CREATE DOMAIN tiny AS int2;
CREATE TABLE kinds AS
SELECT n, n::tiny AS tiny, (ARRAY['é', 'B', 'a,"', NULL])[1 + n % 4]::varchar(9) AS word,
       (ARRAY['b', 'A', 'a', 'C'])[1 + n % 4] COLLATE "en-x-icu" AS sorted,
       (ARRAY['b', 'A', 'c'])[1 + n % 3]::citext AS loose, 'x'::char(3) AS padded,
       (enum_range(NULL::mood))[1 + n % 3] AS mood, n / 7::float8 AS ratio, (n / 3.0)::numeric(8, 2) AS price,
       date '2024-02-03' + n AS day, timestamptz '2024-03-30 12:00Z' + n * interval '7h' AS moment,
       n * interval '1 day -2h' AS span, int4send(n) AS bytes, ARRAY[n, NULL] AS numbers,
       jsonb_build_object('n', n) AS document, point(n, 0.1) AS place, daterange('2024-01-02', NULL) AS days
FROM generate_series(1, 10) n;
CREATE TABLE odd AS SELECT enum_range(NULL::mood) AS moods, ARRAY['a']::citext[] AS words, 2::money AS fee;
CREATE TABLE many AS SELECT generate_series(1, {MANY}) AS n;
CREATE TABLE wide AS SELECT n, repeat('x', 100000) AS body FROM generate_series(1, 20) n;
CREATE TABLE fenced AS SELECT n, day, 'secret' AS secret, CASE WHEN n > 5 THEN 'secret' ELSE '1' END AS digits
FROM kinds;
SELECT pgveil.expose(name::regclass) FROM unnest(ARRAY['kinds', 'odd', 'many', 'wide', 'fenced']) name;
SELECT pgveil.hide('fenced', 'secret'), pgveil.set_filter('fenced', 'n <= 5');
"""
ENDLESS = "SELECT body FROM wide, many"  # 400 GB.
SLOW = "SELECT count(*) FROM many a, many b WHERE a.n + b.n = 0"
READERS = """SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database
             WHERE relation = 'many'::regclass AND datname = %s"""


@pytest.fixture(scope="module")
def public(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            deployed.analyst = deployed.create_analyst()
            yield deployed


@pytest.fixture
def ana(public):
    with public.connect(public.analyst) as connection:
        yield connection


@pytest.fixture
def compare(server, public):
    """Sends messages to both, and returns the replies, which must be the same."""

    def replies(connection, messages):
        with Raw.taking_over(connection) as client:
            client.send(*messages, wire.message(b"X"))
            received = client.until(b"")
        # A description has the OIDs of tables, and errors have their own wording.
        return [sqlstates([each]) or (each[:1] if each[:1] == b"T" else each) for each in received]

    def both(*messages):
        messages = [wire.query(each.encode()) if isinstance(each, str) else each for each in messages]
        theirs = replies(server.connect(public.database), messages)
        assert replies(public.connect(public.analyst), messages) == theirs
        return theirs

    return both


def is_streamed(connection, sql):
    return ("Public, exact, streamed:",) in connection.execute(f"EXPLAIN {sql}").fetchall()


def readers(public):
    return public.steward.execute(READERS, [public.database]).fetchone()[0]


def portal(name, sql, formats=wire.TEXT):
    return wire.parse(b"", sql.encode()) + wire.Bind(name, b"", result_formats=formats).encode()


def execute(name, most=0):
    return wire.message(b"E", name, b"\0", most.to_bytes(4))


@pytest.mark.parametrize(
    "setting",
    [
        "application_name = 'none'",
        "DateStyle = 'SQL, DMY'",
        "TimeZone = 'Europe/Rome'",
        "IntervalStyle = sql_standard",
        "extra_float_digits = -3",
        "bytea_output = escape",
        "client_encoding = LATIN1",
    ],
)
def test_rows_are_postgresqls_byte_for_byte(compare, ana, setting):
    sql = "SELECT * FROM kinds WHERE day > '2024-02-04' AND span > '-1 day +2h' ORDER BY n"
    ana.execute(f"SET {setting}")
    assert is_streamed(ana, sql)
    binary = portal(b"", sql, wire.BINARY), execute(b""), wire.SYNC
    replies = compare(f"SET {setting}", sql, *binary, f"COPY ({sql}) TO STDOUT")
    assert sum(each[:1] in wire.ROW_KINDS for each in replies) == 3 * 9


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sorted FROM kinds ORDER BY 1 DESC",
        "SELECT n FROM kinds ORDER BY loose, mood DESC, word NULLS FIRST, n",
        "SELECT DISTINCT mood FROM kinds ORDER BY 1",
        "SELECT DISTINCT ON (mood) mood, n FROM kinds ORDER BY mood, n DESC",
        "SELECT n, n, 1, 'a', NULL, upper(word) || n, price * 2 FROM kinds ORDER BY 1 LIMIT 3 OFFSET 2",
        "SELECT mood, count(*), avg(price) FROM kinds GROUP BY 1 HAVING sum(n) > 15 ORDER BY 2, 1",
        "SELECT n, sum(n) OVER (ORDER BY n) FROM kinds JOIN many USING (n) ORDER BY n LIMIT ALL",
        "WITH many AS (SELECT 2 AS n FROM odd) SELECT n FROM kinds ORDER BY n LIMIT (SELECT n FROM many)",
        "SELECT n FROM kinds UNION SELECT -n FROM kinds ORDER BY 1",
        "SELECT FROM kinds",
        "SELECT n FROM kinds WHERE n < 0",
        "SELECT 1 / (5 - n) FROM kinds",
        "SELECT (SELECT n FROM many) FROM kinds",
    ],
)
def test_shapes_that_stream(compare, ana, sql):
    assert is_streamed(ana, sql)
    compare(sql, "SELECT 1")


@pytest.mark.parametrize(
    ("sql", "setting"),
    [
        ("SELECT n, random() < 2 FROM kinds", ""),
        ("SELECT * FROM odd", ""),
        ("SELECT CASE WHEN false THEN 1 / 0 ELSE n END FROM kinds", ""),
        ("SELECT n FROM kinds ORDER BY n % 2 FETCH FIRST 1 ROW WITH TIES", ""),
        ("(SELECT n FROM kinds ORDER BY n DESC) UNION ALL SELECT n FROM kinds", ""),
        ("SELECT day::text FROM kinds", "SET DateStyle = German"),
    ],
)
def test_other_shapes_pass_through_the_stage(compare, ana, sql, setting):
    ana.execute(setting)
    assert not is_streamed(ana, sql)
    assert any(each[:1] == b"D" for each in compare(setting, sql))


@pytest.mark.parametrize(
    "output",
    [
        "generate_series(1, n - 3)",
        "(array_fill(n, ARRAY[n / 3])).unnest",
        "to_json(count(*) OVER ())",
        "kinds.count",
    ],
)
def test_a_limit_stays_on_the_stage_if_an_output_needs_more_rows(compare, output):
    compare(f"SELECT {output} FROM kinds LIMIT 3")


def test_any_other_limit_reaches_the_source(compare, ana):
    sql = "SELECT n, to_json(n), format('%s', n) FROM many ORDER BY 1 DESC LIMIT 3 OFFSET 1"
    assert not is_streamed(ana, sql)
    assert sum(each[:1] == b"D" for each in compare(sql)) == 3
    names = ana.execute("SELECT proname FROM pg_proc WHERE proretset AND pronamespace = 11").fetchall()
    assert len(names) > 50
    assert [name for (name,) in names if not MAY_RETURN_SET.fullmatch(name)] == []
    aggregates = ana.execute("SELECT proname FROM pg_proc WHERE prokind = 'a' AND pronamespace = 11")
    assert {name for (name,) in aggregates} <= AGGREGATE_NAMES


def test_arrays_of_the_stewards_types_can_be_read_in_binary(ana):
    sql = "SELECT moods, words FROM odd"
    assert ana.execute(sql, binary=True).fetchall() == [("{sad,glad,élan}", "{a}")]


@pytest.mark.parametrize(
    "options",
    [
        "BINARY",
        "CSV HEADER FORCE QUOTE *",
        "(DELIMITER '|', NULL 'é', HEADER)",
        "CSV FORCE QUOTE n",
        "(NULL)",
    ],
)
def test_copy(compare, options):
    compare(f"COPY kinds TO STDOUT {options}", f"COPY (SELECT n FROM kinds WHERE n < 0) TO STDOUT {options}")


def test_there_is_no_limit_on_rows(public, ana):
    expected = [(n,) for n in range(1, MANY + 1)]
    assert ana.execute("SELECT n FROM many WHERE n > %s ORDER BY n", [0]).fetchall() == expected
    with ana.cursor().copy("COPY many TO STDOUT") as lines:
        assert sum(1 for _ in lines) == MANY
    with ana.transaction(), ana.cursor("plain", binary=True) as cursor:
        cursor.execute("SELECT n FROM many ORDER BY n").scroll(5)
        assert cursor.fetchmany(2) + cursor.fetchall() == expected[5:]

    async def through_asyncpg():
        connection = await asyncpg.connect(public.url(public.analyst))
        async with connection.transaction():
            rows = [tuple(row) async for row in connection.cursor("TABLE many ORDER BY n", prefetch=9000)]
        await connection.close()
        return rows

    assert asyncio.run(through_asyncpg()) == expected


def test_portals_are_suspended_and_closed_as_in_postgresql(compare):
    one, other = (
        portal(b"a", "SELECT n FROM kinds"),
        portal(b"b", "SELECT day, n FROM kinds", b"\0\2\0\1\0\0"),
    )
    steps = [execute(name, most) for most in (3, 7, 1, 0) for name in (b"a", b"b")]
    compare("BEGIN", one, other, *steps, wire.close(b"P", b"a"), execute(b"a"), wire.SYNC)
    compare(one, execute(b"a", 2), wire.SYNC, execute(b"a"), wire.SYNC)
    compare("BEGIN", one, execute(b"a", 2), wire.SYNC, "SELECT 1 / 0", execute(b"a"), wire.SYNC)
    compare("BEGIN; SAVEPOINT s", one, wire.SYNC, "ROLLBACK TO s", execute(b"a"), wire.SYNC)
    compare("BEGIN", portal(b"", "TABLE kinds"), wire.SYNC, "SELECT 1", execute(b""), wire.SYNC)
    compare(portal(b"", "TABLE kinds"), portal(b"", "SELECT 1"), execute(b""), wire.SYNC)
    compare(portal(b"", "TABLE kinds", b"\0\1\0\7"), execute(b""), wire.SYNC)


@pytest.mark.parametrize(
    "steps",
    [
        "FETCH 0 c; FETCH 2 c; MOVE 2 c; FETCH RELATIVE 2 c; FETCH ABSOLUTE 8 c; FETCH ALL c; FETCH c",
        "FETCH c; CLOSE c; FETCH c",
        "CLOSE ALL; DECLARE c CURSOR FOR SELECT 7; FETCH c",
        "COMMIT AND CHAIN; FETCH c",
        "COMMIT AND CHAIN; DECLARE c CURSOR FOR SELECT 7; FETCH c",
        "SAVEPOINT s; FETCH c; SELECT 1 / 0; FETCH c; ROLLBACK TO s; FETCH c",
    ],
)
@pytest.mark.parametrize("kind", ["NO SCROLL", "BINARY NO SCROLL"])
def test_cursors(compare, steps, kind):
    declare = f"BEGIN; DECLARE c {kind} CURSOR FOR SELECT n FROM kinds"
    compare(declare, *steps.split(";"))
    compare(f"{declare}; {steps}")


def test_a_fetch_passes_the_rows_that_it_was_not_run_for(compare):
    declare = "BEGIN; DECLARE c NO SCROLL CURSOR FOR SELECT n FROM kinds"
    compare(declare, portal(b"", "FETCH 5 c"), execute(b"", 2), execute(b"", 1), wire.SYNC, "FETCH 2 c")


@pytest.mark.parametrize("direction", ["BACKWARD 1", "ABSOLUTE 1", "LAST", "0"])
def test_a_streamed_cursor_does_not_go_back(ana, direction):
    ana.execute("BEGIN; DECLARE c NO SCROLL CURSOR FOR SELECT n FROM kinds; FETCH 2 c")
    assert sqlstate(ana, f"FETCH {direction} c") == "55000"


def test_a_small_plain_cursor_can_still_go_back(compare):
    compare("BEGIN; DECLARE c CURSOR FOR SELECT n FROM kinds; FETCH 3 c; FETCH BACKWARD 2 c")


@pytest.mark.parametrize(
    ("sql", "binary"),
    [
        ("SET TimeZone = 'Asia/Tokyo'; FETCH c", False),
        ("FETCH c", True),
        ("SELECT cursor_to_xml('c', 1, true, true, '')", False),
    ],
)
def test_what_a_stream_cannot_do_is_refused(ana, sql, binary):
    ana.execute("BEGIN; DECLARE c NO SCROLL CURSOR FOR SELECT moment FROM kinds; FETCH c")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="SCROLL"):
        ana.execute(sql, binary=binary)


def test_a_negative_limit_fails(compare, ana):
    assert ["2201W"] in compare("SELECT n FROM kinds LIMIT -1")
    assert not is_streamed(ana, "SELECT (SELECT n FROM kinds LIMIT -1) FROM kinds")


def test_hidden_columns_and_filtered_rows_stay_out(ana):
    assert is_streamed(ana, "TABLE fenced")
    assert [row[::2] for row in ana.execute("TABLE fenced")] == [(n, "1") for n in range(1, 6)]
    assert ana.execute("SELECT digits::int FROM fenced WHERE digits::int = 1").fetchall() == [(1,)] * 5
    assert sqlstate(ana, "SELECT secret FROM fenced") == "42703"


@pytest.mark.parametrize("sql", [SLOW, ENDLESS])
@pytest.mark.parametrize("ending", ["cancel", "timeout", "disconnect"])
def test_the_source_is_freed_when_the_client_stops(public, ana, sql, ending):
    ana.execute(f"SET statement_timeout = {700 if ending == 'timeout' else 0}")
    ana.pgconn.send_query(sql.encode())
    if ending != "timeout":
        eventually(lambda: readers(public))
    if ending == "disconnect":
        ana.close()
    else:
        if ending == "cancel":
            eventually(lambda: ana.cancel_safe() or not readers(public))
        eventually(lambda: not readers(public))
        (result,) = iter(ana.pgconn.get_result, None)
        assert (b"timeout" if ending == "timeout" else b"user request") in result.error_message
        assert ana.execute("SELECT count(*) FROM kinds").fetchall() == [(10,)]
    eventually(lambda: not readers(public))


def test_psql_fetches_and_copies_without_a_limit(public):
    command = [find_binaries() / "psql", "-XAqt", "-v", "ON_ERROR_STOP=1", public.url(public.analyst)]
    script = "\\set FETCH_COUNT 5000\nTABLE many ORDER BY n;\n\\copy (TABLE many ORDER BY n) TO STDOUT"
    printed = subprocess.run(command, input=script, text=True, capture_output=True, check=True).stdout
    assert printed.split() == [str(n) for n in range(1, MANY + 1)] * 2


def test_a_pause_holds_nothing_on_the_source(public, ana):
    ana.execute("BEGIN; DECLARE c NO SCROLL CURSOR FOR TABLE many; FETCH c")
    eventually(lambda: not readers(public))
    assert ana.execute("MOVE ALL c").rowcount == MANY - 1


def test_a_session_has_only_so_many_streams(ana):
    ana.execute("BEGIN")
    for number in range(limits.MAX_STREAMS):
        ana.execute(f"DECLARE c{number} NO SCROLL CURSOR FOR TABLE many")
    assert ana.execute("SELECT count(*) FROM kinds").fetchall() == [(10,)]
    assert sqlstate(ana, "TABLE many") == "54000"
    ana.execute("ROLLBACK")
    assert ana.execute("TABLE many").rowcount == MANY


def test_a_read_is_bounded_in_memory_and_in_time(public):
    with copy(public).serving("--statement-timeout", 3) as strict, strict.connect() as ana:
        ana.execute("TABLE kinds")
        proxy = psutil.Process(strict.proxy.process.pid)
        before = proxy.memory_info().rss
        ana.execute(f"BEGIN; DECLARE c NO SCROLL CURSOR FOR {ENDLESS}; FETCH c")
        eventually(lambda: not readers(public))
        assert proxy.memory_info().rss - before < limits.READ_AHEAD / 2
        assert sqlstate(ana, "MOVE ALL c") == "57014"


def test_a_stewards_change_ends_a_long_read(public, ana):
    public.steward.execute("CREATE TABLE passing AS TABLE wide; SELECT pgveil.expose('passing')")
    eventually(lambda: sqlstate(ana, "TABLE passing") is None)
    ana.execute("BEGIN; DECLARE c NO SCROLL CURSOR FOR SELECT body FROM passing, many; FETCH c")
    public.steward.execute("SELECT pgveil.set_filter('passing', 'n < 0')")
    assert sqlstate(ana, "MOVE ALL c") == "55000"


def test_a_spool_keeps_the_order_as_it_wraps_and_gives_up_on_a_stalled_client():
    rows = [wire.message(b"D", b"%d" % number * (1 + number % 5)) for number in range(300)]

    async def fill(spool):
        for at in range(0, len(rows), 3):
            await spool.put(wire.Run(b"".join(rows[at : at + 3]), 3))
        spool.end()

    async def run():
        spool, taken = Spool(room=100), b""
        filling = asyncio.create_task(fill(spool))
        while (run := await spool.take(2)).rows:
            taken += run.messages
            await asyncio.sleep(0.001)
        await filling
        assert taken == b"".join(rows)
        with pytest.raises(Cancelled, match="left its rows waiting"):
            await fill(Spool(room=100, patience=0.01))

    asyncio.run(run())


def test_rows_are_found_wherever_the_bytes_are_cut():
    rows = [wire.message(b"D", b"D" * size) for size in (0, 3, 300)]
    sent = b"".join([*rows, wire.SUSPENDED, *rows])
    for cut in range(len(sent)):
        channel = Channel(limits.MAX_MESSAGE)
        channel.data_received(sent[:cut])
        first = channel.poll_run(b"D")
        assert first.messages == b"".join(rows[: first.rows])
        channel.data_received(sent[cut:])
        assert channel.poll_run(b"D") == (b"".join(rows[first.rows :]), 3 - first.rows)
        assert channel.poll() == wire.SUSPENDED


def test_an_array_literal_is_read_back_whatever_its_batches_hold(public):
    odd = [None, b"a\\b", b'"', b"NULL", b"", "é".encode() * 60_000]
    values = [each for value in odd for each in (value, *[b"it's"] * 500)]
    (read,) = public.steward.execute(f"SELECT {array_literal(values)}::text[]").fetchone()
    assert read == [None if value is None else value.decode() for value in values]
