"""Time each kind of statement through psql, JDBC and asyncpg, directly and through the proxy.

A figure is the milliseconds that one more statement adds to a run of the client.
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pgveil.proxy.stage.cluster import find_binaries
from support.proxy import deploy
from support.source import run_source_server

SCENARIOS = Path(__file__).parents[1] / "tests" / "clients" / "Scenarios.java"
POLICY = """
CREATE TABLE codes AS SELECT n, md5(n::text) AS code FROM generate_series(1, 50000) n;
SELECT pgveil.expose('codes'), pgveil.protect('patients', person => 'id');
ANALYZE;
"""
BY_DEPARTMENT = "SELECT department, count(*), avg(cost) FROM visits GROUP BY 1"
# Each with how often it is run, and whether a stored answer may serve.
STATEMENTS = {
    "catalog": ("SELECT relname FROM pg_class ORDER BY 1 LIMIT 100", 500, "off"),
    "50,000 public rows": ("SELECT * FROM codes", 5, "off"),
    "count": ("SELECT count(*) FROM patients", 100, "off"),
    "by department": (BY_DEPARTMENT, 5, "off"),
    "the same, stored": (BY_DEPARTMENT, 300, "on"),
}


def through_psql(url, statements):
    command = [find_binaries() / "psql", "-XAq", "-v", "ON_ERROR_STOP=1", url]
    subprocess.run(command, input=";".join(statements), text=True, capture_output=True, check=True)


def through_jdbc(classes, url, statements):
    login = urlsplit(url)
    address = f"jdbc:postgresql://{login.hostname}:{login.port}{login.path}"
    command = ["java", "-cp", f"/usr/share/java/postgresql.jar:{classes}", "Scenarios", "replay", address]
    command += [login.username, login.password]
    done = subprocess.run(command, input="\0".join(statements), text=True, capture_output=True, check=True)
    assert "ERROR" not in done.stdout


def through_asyncpg(url, statements):
    async def run():
        connection = await asyncpg.connect(url)
        for sql in statements:
            await connection.fetch(sql)
        await connection.close()

    asyncio.run(run())


def milliseconds(client, url, sql, count, reuse):
    def seconds(times):
        start = time.perf_counter()
        client(url, [f"SET pgveil.reuse = {reuse}", *[sql] * times])
        return time.perf_counter() - start

    return statistics.median(seconds(1 + count) - seconds(1) for _ in range(3)) * 1e3 / count


@click.command(help=__doc__)
def main():
    with (
        run_source_server() as server,
        deploy(server) as deployment,
        tempfile.TemporaryDirectory() as classes,
    ):
        subprocess.run(["javac", "-d", classes, SCENARIOS], check=True)
        clients = {"psql": through_psql, "JDBC": partial(through_jdbc, classes), "asyncpg": through_asyncpg}
        deployment.steward.execute((files("pgveil.sql") / "demo" / "clinic.sql").read_bytes())
        deployment.steward.execute(POLICY)
        with deployment.serving():
            urls = deployment.dsn, deployment.url(deployment.create_analyst())
            print("direct / pgveil ms", *clients, sep=" | ")
            for title, (sql, count, reuse) in STATEMENTS.items():
                # Directly, no answer is stored, so a few runs are enough.
                counts = 5 if reuse == "on" else count, count
                cells = (
                    " / ".join(
                        f"{milliseconds(client, url, sql, times, reuse):.3g}"
                        for url, times in zip(urls, counts, strict=True)
                    )
                    for client in clients.values()
                )
                print(title, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
