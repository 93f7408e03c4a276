"""Hold many connections open, keep some of them busy, and watch for errors and for memory that grows.

The busy ones take the idle connections in turn. They send relayed, stored, fresh and refused statements, and
now and then log in again. The run fails on an unexpected error, or if memory still grows in its second half.
"""

import asyncio
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import asyncpg
import click
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy
from support.source import run_source_server

ANALYSTS, SAMPLES = 10, 20
LEVEL = 1.05  # The most that the last quarter's memory may be, as a multiple of the third's.
PEOPLE = """
CREATE TABLE staff AS SELECT id, id % 8 AS team, 1000 + id % 997 AS pay FROM generate_series(1, 2000) id;
CREATE TABLE teams AS SELECT generate_series(0, 7) AS team;
SELECT pgveil.protect('staff', person => 'id'), pgveil.expose('teams');
ANALYZE"""
STATEMENTS = {
    "relayed": "SELECT {}",
    "catalog": "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace",
    "public": "SELECT count(*) FROM teams WHERE team < {}",
    "stored": "SELECT team, avg(pay) FROM staff GROUP BY 1",
    "fresh": "SELECT team, count(*) FROM staff WHERE id <> {} GROUP BY 1",
    "refused": "SELECT pay + {} FROM staff",
}


async def work(idle, chance, done, errors):
    while True:
        url, connection = await idle.get()
        kind = chance.choice(list(STATEMENTS))
        try:
            if connection.is_closed() or chance.random() < 0.01:
                await connection.close()
                connection = await connect(url)
            try:
                await connection.fetch(STATEMENTS[kind].format(chance.randrange(10**9)))
                outcome = "answered"
            except asyncpg.InsufficientPrivilegeError:
                outcome = "refused"
            if (outcome == "refused") != (kind == "refused"):
                errors[f"a {kind} statement was {outcome}"] += 1
            done[kind] += 1
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
            errors[repr(error)] += 1
        finally:
            idle.put_nowait((url, connection))


async def connect(url):
    """Without the driver's cache of statements, which would take most of the run to fill."""
    return await asyncpg.connect(url, statement_cache_size=0, command_timeout=120)


def megabytes(proxy):
    """Of the proxy, and of its stage and parsers. Shared pages count once."""
    children = 0
    for child in proxy.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            children += child.memory_full_info().pss
    return proxy.memory_full_info().pss / 2**20, children / 2**20


async def soak(urls, proxy, busy, seconds):
    idle, done, errors, samples = asyncio.Queue(), Counter(), Counter(), []
    for url in urls:
        idle.put_nowait((url, await connect(url)))
    workers = [asyncio.create_task(work(idle, random.Random(seed), done, errors)) for seed in range(busy)]
    start = time.monotonic()
    print("seconds  statements  errors  proxy MB  stage MB")
    for sample in range(1, SAMPLES + 1):
        await asyncio.sleep(start + seconds * sample / SAMPLES - time.monotonic())
        samples.append(memory := await asyncio.to_thread(megabytes, proxy))
        counts = f"{time.monotonic() - start:7.0f} {done.total():11,} {errors.total():7}"
        print(counts, *(f"{each:9.0f}" for each in memory), flush=True)
    for worker in workers:
        if not worker.cancel():
            worker.result()
    await asyncio.wait(workers)
    while not idle.empty():
        idle.get_nowait()[1].terminate()
    return done, errors, samples


def growth(samples):
    quarter = len(samples) // 4
    return statistics.median(samples[-quarter:]) / statistics.median(samples[-2 * quarter : -quarter])


@click.command(help=__doc__)
@click.option("--connections", default=300, show_default=True)
@click.option("--busy", default=50, show_default=True)
@click.option("--seconds", default=600, show_default=True)
def main(connections, busy, seconds):
    with run_source_server() as server, deploy(server) as deployment:
        deployment.steward.execute(PEOPLE)
        analysts = [deployment.create_analyst() for _ in range(ANALYSTS)]
        with deployment.serving():
            urls = [deployment.url(analysts[at % ANALYSTS]) for at in range(connections)]
            proxy = psutil.Process(deployment.proxy.process.pid)
            done, errors, samples = asyncio.run(soak(urls, proxy, busy, seconds))
    growths = [growth(each) for each in zip(*samples, strict=True)]
    print(", ".join(f"{count:,} {kind}" for kind, count in done.items()))
    print("Memory in the last quarter, against the third: proxy {:.3f}, stage {:.3f}".format(*growths))
    for error, count in errors.items():
        print(f"{count:,} times: {error}")
    if errors or len(done) < len(STATEMENTS) or max(growths) > LEVEL:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
