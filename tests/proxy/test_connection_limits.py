"""Past a limit the refusal is clear, and nobody else is held up. Most limits are lowered here."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psutil
import psycopg
import pytest

from pgveil.proxy import limits
from pgveil.proxy.frontend import parser
from pgveil.proxy.wire import messages as wire
from support.proxy import deploy, eventually, has_ended, sqlstate
from support.raw import Raw, sqlstates

COUNT = "SELECT count(*) FROM staff"
MEMORY_CAP = 2**31


@contextmanager
def serving_with(server, folder, *options, **lowered):
    """Python runs `sitecustomize` as it starts, so the proxy needs no switch for this."""
    lines = [
        f"import pgveil.proxy.{name.rpartition('.')[0]}; pgveil.proxy.{name} = {to}"
        for name, to in lowered.items()
    ]
    lines.append(f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP}, {MEMORY_CAP}))")
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    with deploy(server) as deployed:
        deployed.steward.execute("""CREATE TABLE staff AS SELECT generate_series(1, 100) AS pay;
                                    SELECT pgveil.protect_rows('staff')""")
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        with deployed.serving(*options, env=os.environ | {"PYTHONPATH": path}):
            yield deployed


@pytest.fixture(scope="module")
def small(server, tmp_path_factory):
    lowered = {
        "limits.MAX_PREPARED": 5,
        "limits.MAX_PREPARED_CHARACTERS": 1000,
        "limits.MAX_KEPT_BYTES": 10**6,
        "limits.MAX_LOGGING_IN": 8,
    }
    options = ("--connection-memory", 200, "--max-analyst-connections", 3)
    with serving_with(server, tmp_path_factory.mktemp("small"), *options, **lowered) as deployed:
        yield deployed


@pytest.fixture(scope="module")
def hasty(server, tmp_path_factory):
    lowered = {"limits.GRACE_SECONDS": 5}
    options = ("--login-timeout", "5s", "--statement-timeout", 2)
    with serving_with(server, tmp_path_factory.mktemp("hasty"), *options, **lowered) as deployed:
        yield deployed


def serves_others(deployed):
    with deployed.connect() as other:
        return other.execute(COUNT).fetchall() == [(100,)]


def noted(deployed, analyst):
    query = (
        "SELECT detail ->> 'sqlstate' FROM pgveil.events WHERE kind = 'refusal' AND actor = %s ORDER BY id"
    )
    return [state for (state,) in deployed.steward.execute(query, [analyst.info.user])]


def test_refusals_are_survived_and_each_is_one_event(small):
    long = "x" * limits.MAX_MESSAGE
    attempts = [
        (f"SELECT '{long}'", None, "54000"),
        ("SELECT %s", [long], "54000"),
        ("SELECT 1" + "+1" * 200, None, "54001"),
        ("DELETE FROM staff WHERE pay = %s", [1], "42501"),
        ("TABLE staff", None, "42501"),
    ]
    with small.connect() as analyst:
        for sql, parameters, expected in attempts:
            assert sqlstate(analyst, sql, parameters) == expected
            assert analyst.execute(COUNT).fetchall() == [(100,)]
        eventually(lambda: len(noted(small, analyst)) >= len(attempts))
        assert noted(small, analyst) == [expected for *_, expected in attempts]


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT repeat('x', {limits.MAX_MESSAGE})",
        f"{COUNT} WHERE pay::text IN (SELECT repeat('x', 1000) || g FROM generate_series(1, 1000) g)",
    ],
    ids=["row", "subquery"],
)
def test_too_much_from_the_stage_ends_only_that_connection(small, sql):
    with small.connect() as analyst:
        assert sqlstate(analyst, sql) == "54000"
        assert small.charges(analyst) == 0
    assert serves_others(small)


def test_prepared_statements_are_limited_in_number_and_length_until_some_are_closed(small):
    with small.connect() as analyst:

        def prepare(name, sql=COUNT):
            return analyst.pgconn.prepare(name.encode(), sql.encode()).error_field(ord("C"))

        assert [prepare(name) for name in "abcdef"] == [None] * 5 + [b"54000"]
        assert prepare("") is None
        analyst.pgconn.close_prepared(b"a")
        assert prepare("f") is None
        analyst.execute("DEALLOCATE ALL")
        assert [prepare(name, f"SELECT '{'x' * 400}'") for name in "abc"] == [None, None, b"54000"]


def test_portals_are_held_to_the_memory_of_their_own_connection(small):
    with small.connect() as analyst:
        analyst.execute("BEGIN")
        declarations = (f"DECLARE c{at} CURSOR FOR SELECT repeat('x', 20000000)" for at in range(20))
        assert next(filter(None, (sqlstate(analyst, sql) for sql in declarations))) == "53200"
        analyst.execute("ROLLBACK")
        assert analyst.execute(COUNT).fetchall() == [(100,)]


def test_one_analyst_cannot_take_every_connection(small):
    name = small.create_analyst()
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(small.connect(name))
        with pytest.raises(psycopg.OperationalError, match="too many connections"):
            small.connect(name)
        assert serves_others(small)


def test_two_analysts_cannot_take_every_connection_even_over_several_workers(deployment):
    def take_all(name):
        taken = 0
        while True:
            try:
                stack.enter_context(deployment.connect(name))
            except psycopg.OperationalError as refusal:
                return taken, re.search("too many.*", str(refusal))[0].replace(name, "NAME")
            taken += 1

    options = ("--max-connections", 10, "--max-analyst-connections", 6, "--workers", 2)
    with deployment.serving(*options), ExitStack() as stack:
        nearly_full = 'too many connections for analyst "NAME" while pgveil is nearly full'
        assert [take_all(deployment.create_analyst()) for _ in range(5)] == [
            (6, 'too many connections for analyst "NAME"'),
            (2, nearly_full),
            (1, nearly_full),
            (1, "too many connections"),
            (0, "too many connections"),
        ]


def test_a_crowd_of_analysts_leaves_few_parsers_behind(small):
    """The parsers are stopped at first, so that the crowd needs more of them."""
    with ExitStack() as stack:
        analysts = [stack.enter_context(closing(small.connect())) for _ in range(20)]
        stopped = small.proxy.children(parser.__name__)
        for child in stopped:
            child.suspend()
            stack.callback(lambda child=child: has_ended(child) or child.resume())
        for number, analyst in enumerate(analysts):
            analyst.pgconn.send_query(f"SELECT {number} IN ({'-1, ' * 1000} 0)".encode())
        eventually(lambda: len(small.proxy.children(parser.__name__)) > len(stopped))
        for child in stopped:
            child.resume()
        answers = [analyst.pgconn.get_result().get_value(0, 0) for analyst in analysts]
        assert answers == [b"t"] + [b"f"] * 19
        assert len(small.proxy.children(parser.__name__)) <= parser.MAX_IDLE_CHILDREN


def test_an_idle_connection_ends_in_a_transaction_too_and_a_busy_one_does_not(deployment):
    with deployment.serving("--idle-timeout", "2s"), ExitStack() as stack:
        idle, in_transaction = (stack.enter_context(Raw.taking_over(deployment.connect())) for _ in range(2))
        in_transaction.send(wire.query(b"BEGIN"))
        with deployment.connect() as busy:
            busy.execute("SELECT pg_sleep(2.5)")
            assert busy.execute(COUNT).fetchall() == [(1000,)]
        assert [sqlstates(each.until(None)) for each in (idle, in_transaction)] == [["57P05"]] * 2


def test_idle_strangers_make_way_for_an_analyst(small):
    with ExitStack() as stack:
        strangers = [stack.enter_context(Raw.to(small.proxy.port)) for _ in range(20)]
        assert serves_others(small)
        assert [sqlstates(each.until(None)) for each in strangers[:13]] == [["53300"]] * 13


def test_a_client_that_never_reads_is_not_read_or_buffered_for(small):
    proxy = psutil.Process(small.proxy.process.pid)
    before = proxy.memory_info().rss
    batch = wire.parse(b"", b"SELECT repeat('x', 1000000)") + wire.Bind(b"", b"").encode() + wire.execute(b"")
    with Raw.taking_over(small.connect()) as deaf:
        deaf.socket.settimeout(1)
        with pytest.raises(TimeoutError):
            deaf.send(batch * 1_000_000)
        assert serves_others(small)
        assert proxy.memory_info().rss - before < 2**26


def test_others_are_served_while_a_statement_is_being_parsed(small):
    """The parser is stopped in the middle of it, so no clock is needed."""
    with small.connect() as heavy, small.connect() as other, ThreadPoolExecutor(1) as pool:
        other.execute("SELECT 1")
        parsers = small.proxy.children(parser.__name__)
        assert parsers
        try:
            for child in parsers:
                child.suspend()
            waiting = pool.submit(sqlstate, heavy, "SELECT 'never seen before'")
            for _ in range(200):
                assert other.execute("SELECT 1", prepare=False).fetchall() == [(1,)]
            assert not waiting.done()
        finally:
            for child in parsers:
                child.resume()
        assert waiting.result() is None


def test_compiling_takes_little_of_the_event_loops_processor_time(small):
    def seconds():
        (loop,) = (thread for thread in proxy.threads() if thread.id == proxy.pid)
        return loop.user_time + loop.system_time, sum(proxy.cpu_times()[:2])

    proxy = psutil.Process(small.proxy.process.pid)
    with small.connect() as analyst:
        before = seconds()
        analyst.execute(f"SELECT count(*) IN ({'1, ' * 20_000} 1) FROM staff")
        loop, whole = (after - start for after, start in zip(seconds(), before, strict=True))
    assert loop < whole / 2


def test_a_statement_that_kills_the_parser_fails_alone(small):
    sql = "SELECT 1"
    for _ in range(40):
        sql = f"WITH x AS (UPDATE t SET (a, b) = ({sql})) SELECT 1"
    with small.connect() as analyst:
        assert sqlstate(analyst, sql) == "54000"
        assert analyst.execute(f"{COUNT} WHERE pay > 50").fetchall() == [(50,)]


def test_the_stage_stops_working_for_a_client_that_has_left(small):
    with small.connect() as analyst, small.connect(analyst.info.user) as watcher:

        def sleeping():
            return watcher.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'").fetchone()

        analyst.execute("SET client_connection_check_interval = 0")
        analyst.execute("SELECT pg_sleep(1.1)")  # Past the check that was already due.
        analyst.pgconn.send_query(b"SELECT pg_sleep(3600)")
        eventually(sleeping)
        analyst.close()
        eventually(lambda: not sleeping())


def test_time_is_limited_wherever_it_goes(server, hasty):
    """All at once, since each is a wait."""

    def send(sql):
        client = stack.enter_context(Raw.taking_over(hasty.connect(name)))
        client.send(wire.query(sql))
        return client

    name = hasty.create_analyst()
    with ExitStack() as stack, server.connect(hasty.database) as locker, locker.transaction():
        locker.execute("LOCK staff")
        silent = stack.enter_context(Raw.to(hasty.proxy.port))
        idle = stack.enter_context(hasty.connect(name))
        on_stage, on_source = send(b"SET statement_timeout = 0; SELECT pg_sleep(3600)"), send(COUNT.encode())
        deaf = send(b"SELECT repeat('x', 1000000), generate_series(1, 1000000)")
        for client in (on_stage, on_source):
            replies = client.until(b"Z")
            assert (sqlstates(replies), replies[-1][:1]) == (["57014"], b"Z")
            assert b"pgveil's limit of 2 seconds" in replies[-2]
        blocked = (
            "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'relation' AND datname = current_database()"
        )
        eventually(lambda: not hasty.steward.execute(blocked).fetchone())
        assert b"logging in took more than 5 seconds" in silent.receive()
        address = deaf.socket.getsockname()
        proxy = psutil.Process(hasty.proxy.process.pid)
        eventually(lambda: address not in [each.raddr for each in proxy.net_connections()], seconds=60)
        assert not idle.closed
        assert sqlstate(idle, "") is None
