"""Time the proxy's start, a steward's change and a small query, in a warehouse of many declared tables."""

import statistics
import sys
import threading
import time
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy, eventually, sqlstate
from support.source import run_source_server

PEOPLE = """
CREATE TABLE people (id int PRIMARY KEY, town text);
INSERT INTO people SELECT id, 'town ' || id % 5 FROM generate_series(1, 1000) id"""
TABLE = """
CREATE TABLE t{} (id int PRIMARY KEY, person int NOT NULL REFERENCES people, at timestamptz, day date,
                  kind text, note text, amount numeric(10, 2), quantity int, is_open bool, code varchar(8))"""
SCRATCH = "CREATE TEMP TABLE a (id int PRIMARY KEY); CREATE TEMP TABLE b (id int REFERENCES a)"
REPEATS = 7


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def report(what, times):
    print(f"{what:42} median {statistics.median(times):6.2f} s, longest {max(times):6.2f} s", flush=True)


def time_change(deployment, analyst, table):
    """From the steward's commit until the analyst is refused."""
    deployment.steward.execute("SELECT pgveil.hide(%s, 'note')", [table])
    probe = f"SELECT note FROM {table} LIMIT 0"
    return seconds(lambda: eventually(lambda: sqlstate(analyst, probe) == "42703", seconds=120))


def make_temporary_tables(server, database, done):
    with server.connect(database) as job:
        while not done.is_set():
            job.execute(SCRATCH)
            done.wait(0.25)
            job.execute("DROP TABLE b, a")


@click.command(help=__doc__)
@click.option("--tables", default=2000, show_default=True, type=click.IntRange(REPEATS))
def main(tables):
    with (
        run_source_server(fsync="off", max_locks_per_transaction="256") as server,
        deploy(server) as deployment,
    ):
        steward = deployment.steward
        steward.execute(PEOPLE)
        for number in range(tables):
            steward.execute(TABLE.format(number))
        steward.execute("ANALYZE; SELECT pgveil.protect('people', person => 'id'); ANALYZE")
        start = time.perf_counter()
        with deployment.serving():
            report("Start", [time.perf_counter() - start])
            with deployment.connect() as analyst:

                def ask():
                    return [
                        seconds(lambda: analyst.execute("SELECT count(*) FROM people")) for _ in range(20)
                    ]

                report("A small query", ask())
                done = threading.Event()
                job = threading.Thread(target=make_temporary_tables, args=[server, deployment.database, done])
                job.start()
                try:
                    report("The same, beside temporary tables", ask())
                finally:
                    done.set()
                    job.join()
                report(
                    "A change holds", [time_change(deployment, analyst, f"t{at}") for at in range(REPEATS)]
                )


if __name__ == "__main__":
    main()
