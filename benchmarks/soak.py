"""Keep analysts busy while a nightly-style load runs, and watch for lost connections, charges and memory.

The busy ones take the idle connections in turn. They send relayed, stored, fresh and refused statements, some
in open transactions, and now and then log in again. The load swaps, drops, truncates, comments on and locks
their tables, and makes temporary ones.

The run fails on any error but a free "try again", on a hidden column or filtered row that is served, on a
charge without an answer, on a load that fails, or if memory still grows in its second half.
"""

import asyncio
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import asyncpg
import click
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy
from support.source import run_source_server

SAMPLES = 20
LEVEL = 1.05  # The most that the last quarter's memory may be, as a multiple of the third's.
ROWS = {
    "staff": "SELECT id, id % 8 AS team, id % 997 AS pay, id % 2 AS secret FROM generate_series(1, 2200) id",
    "trips": "SELECT 1 + n % 2200 AS who, n % 50 AS km FROM generate_series(1, 4400) n",
    "teams": "SELECT generate_series(0, 7) AS team",
}
POLICY = """
SELECT pgveil.link('trips', 'who', 'staff', 'id');
SELECT pgveil.protect('staff', person => 'id'), pgveil.expose('teams');
SELECT pgveil.hide('staff', 'secret'), pgveil.set_filter('staff', 'id <= 2000');
SELECT pgveil.allow_rebuilds('teams');
ANALYZE"""
# Each load is a list of transactions.
LOADS = {
    "swap": [
        "CREATE TABLE {table}_new AS {rows}",
        "ALTER TABLE {table} RENAME TO {table}_old; ALTER TABLE {table}_new RENAME TO {table}",
        "DROP TABLE {table}_old",
    ],
    "comment": ["COMMENT ON TABLE {table} IS 'Load {number}'"],
    "truncate": ["TRUNCATE {table}; INSERT INTO {table} {rows}"],
    "temporary": [
        "CREATE TEMP TABLE a (id int PRIMARY KEY); CREATE TEMP TABLE b (id int REFERENCES a)",
        "DROP TABLE b, a",
    ],
    "drop": ["DROP TABLE {table}", "SELECT pg_sleep(0.3)", "CREATE TABLE {table} AS {rows}"],
    "lock": ["LOCK {table}; SELECT pg_sleep(0.3); LOCK trips, teams, staff"],
    "index": ["CREATE UNIQUE INDEX IF NOT EXISTS staff_id ON staff (id)", "REINDEX TABLE staff"],
}
# Each with the SQLSTATE that it must end in, if any.
STATEMENTS = {
    "relayed": ("SELECT {}", None),
    "catalog": ("SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace", None),
    "public": ("SELECT count(*) FROM teams WHERE team < {}", None),
    "stored": ("SELECT team, avg(pay) FROM staff GROUP BY 1", None),
    "fresh": ("SELECT count(*) FROM staff WHERE id <> -{}", None),
    "joined": ("SELECT team, sum(km) FROM trips JOIN staff ON id = who WHERE km <> -{} GROUP BY 1", None),
    "refused": ("SELECT pay + {} FROM staff", "42501"),
    "hidden": ("SELECT secret, count(*) FROM staff GROUP BY 1", "42703"),
}
TRY_AGAIN = "55000"
UNANSWERED = "SELECT count(*) FROM pgveil._unsettled"


@dataclass
class Tally:
    done: Counter = field(default_factory=Counter)
    loads: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    memory: list = field(default_factory=list)
    is_over: bool = False


async def connect(url):
    """Without the driver's cache of statements, which would take most of the run to fill."""
    settings = {"options": "-c pgveil.epsilon=1000"}  # So that one filtered person would show.
    return await asyncpg.connect(url, statement_cache_size=0, command_timeout=120, server_settings=settings)


async def ask(connection, kind, number, tally):
    sql, expected = STATEMENTS[kind]
    try:
        rows, sqlstate = await connection.fetch(sql.format(number)), None
    except asyncpg.PostgresError as error:
        rows, sqlstate = error, error.sqlstate
    if sqlstate == TRY_AGAIN and "stays" not in str(rows):
        tally.done["told to try again"] += 1
    elif sqlstate != expected:
        tally.faults[f"a {kind} statement gave {rows!r:.200}"] += 1
    elif kind == "fresh" and abs(rows[0][0] - 2000) > 20:
        tally.faults[f"2000 people were counted as {rows[0][0]}"] += 1
    else:
        tally.done[kind] += 1
    return sqlstate is None


async def work(idle, chance, tally):
    while not tally.is_over:
        url, connection = await idle.get()
        try:
            if connection.is_closed():
                tally.faults["a connection was lost"] += 1
            if connection.is_closed() or chance.random() < 0.01:
                await connection.close()
                connection = await connect(url)
            if not connection.is_in_transaction() and chance.random() < 0.1:
                await connection.execute("BEGIN")
            is_answered = await ask(
                connection, chance.choice(list(STATEMENTS)), chance.randrange(10**9), tally
            )
            if connection.is_in_transaction() and (not is_answered or chance.random() < 0.3):
                await connection.execute("ROLLBACK")
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
            tally.faults[repr(error)] += 1
        finally:
            idle.put_nowait((url, connection))


async def load(dsn, pause, tally):
    """The counts of loads and of tables have no common factor, so each load comes to each table."""
    connection = await asyncpg.connect(dsn)
    for number, kind, table in zip(itertools.count(), itertools.cycle(LOADS), itertools.cycle(ROWS)):
        await asyncio.sleep(pause)
        if tally.is_over:
            break
        try:
            for transaction in LOADS[kind]:
                await connection.execute(transaction.format(table=table, rows=ROWS[table], number=number))
            tally.loads[kind] += 1
        except asyncpg.PostgresError as error:
            tally.faults[f"a {kind} failed with {error!r}"] += 1
    await connection.close()


def megabytes(proxy):
    """Of the proxy, and of its stage and parsers. Shared pages count once."""
    children = 0
    for child in proxy.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            children += child.memory_full_info().pss
    return proxy.memory_full_info().pss / 2**20, children / 2**20


async def watch(proxy, seconds, tally):
    start = time.monotonic()
    print("seconds  statements   loads  faults  proxy MB  stage MB")
    for sample in range(1, SAMPLES + 1):
        await asyncio.sleep(start + seconds * sample / SAMPLES - time.monotonic())
        tally.memory.append(memory := await asyncio.to_thread(megabytes, proxy))
        counts = f"{tally.done.total():11,} {tally.loads.total():7} {tally.faults.total():7}"
        print(f"{time.monotonic() - start:7.0f}", counts, *(f"{each:9.0f}" for each in memory), flush=True)


async def keep_busy(deployment, urls, busy, pause, until):
    idle, tally = asyncio.Queue(), Tally()
    for url in urls:
        idle.put_nowait((url, await connect(url)))
    async with asyncio.TaskGroup() as tasks:
        for seed in range(busy):
            tasks.create_task(work(idle, random.Random(seed), tally))
        tasks.create_task(load(deployment.dsn, pause, tally))
        await until(tally)
        tally.is_over = True
    while not idle.empty():
        _, connection = idle.get_nowait()
        if connection.is_closed():
            tally.faults["a connection was lost"] += 1
        connection.terminate()
    return tally


def soak(deployment, connections, busy, pause, until):
    """Each busy connection is another analyst's. It runs until the coroutine `until(tally)` ends."""
    for table, rows in ROWS.items():
        deployment.steward.execute(f"CREATE TABLE {table} AS {rows}")
    deployment.steward.execute(POLICY)
    analysts = [deployment.create_analyst() for _ in range(busy)]
    with deployment.serving("--log-level", "warning"):
        urls = [deployment.url(analysts[at % busy]) for at in range(connections)]
        tally = asyncio.run(keep_busy(deployment, urls, busy, pause, until))
        if tally.faults:
            print(deployment.proxy.log[-4000:])
    [(unanswered,)] = deployment.steward.execute(UNANSWERED)
    tally.faults += Counter({"a charge bought no answer": unanswered})
    tally.faults += Counter(
        f"no {kind} statement ended as it should" for kind in STATEMENTS.keys() - tally.done.keys()
    )
    return tally


def growth(samples):
    quarter = len(samples) // 4
    return statistics.median(samples[-quarter:]) / statistics.median(samples[-2 * quarter : -quarter])


@click.command(help=__doc__)
@click.option("--connections", default=300, show_default=True)
@click.option("--busy", default=50, show_default=True)
@click.option("--seconds", default=600, show_default=True)
@click.option("--pause", default=2.0, show_default=True, help="Seconds between loads.")
def main(connections, busy, seconds, pause):
    def until(tally):
        return watch(psutil.Process(deployment.proxy.process.pid), seconds, tally)

    with run_source_server() as server, deploy(server) as deployment:
        tally = soak(deployment, connections, busy, pause, until)
    growths = [growth(each) for each in zip(*tally.memory, strict=True)]
    for name, counts in (("Statements", tally.done), ("Loads", tally.loads)):
        print(f"{name}:", ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))
    print("Memory in the last quarter, against the third: proxy {:.3f}, stage {:.3f}".format(*growths))
    for fault, count in tally.faults.items():
        print(f"{count:,} times: {fault}")
    if tally.faults or max(growths) > LEVEL:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
