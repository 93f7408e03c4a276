"""Time what the proxy adds to connecting, to a relayed statement and to small private ones.

Direct and proxied runs take turns, so that each ratio compares runs made under the same load.
"""

import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil
import psycopg

from pgveil.proxy.stage.cluster import find_binaries

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy
from support.source import run_source_server

TABLES = """
CREATE TABLE staff AS SELECT generate_series(1, 1000) AS pay;
CREATE TABLE crowd AS SELECT generate_series(1, 1000000) AS pay;
SELECT pgveil.protect_rows('staff'), pgveil.protect_rows('crowd');
"""
GROW_LEDGER = """
INSERT INTO pgveil.ledger SELECT charges + n, at, analyst, query, l.rho, l.delta, epsilon, kind, address,
                                 tables, mechanisms, reused_from, hash
FROM pgveil._total_spend, pgveil.ledger l, generate_series(1, 1000000) n WHERE id = charges;
UPDATE pgveil._total_spend SET charges = charges + 1000000;
"""
COUNT = "SELECT count(*) FROM staff"
NUMBERS = itertools.count(1)


def compare(name, runs, direct, proxied):
    def seconds(action):
        start = time.perf_counter()
        for _ in range(runs):
            action()
        return (time.perf_counter() - start) / runs

    rounds = [(seconds(direct), seconds(proxied)) for _ in range(21)]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:20} {plain * 1e3:9.3f} {ours * 1e3:10.3f} {ours / plain:9.2f}", flush=True)


def processor_ms(deployment, analyst, sql, runs=300):
    """The proxy's own, with its parser, and then by the clock. Each {} in the SQL is a new number."""
    proxy = psutil.Process(deployment.proxy.process.pid)
    processes = [proxy, *(child for child in proxy.children() if "python" in child.name())]

    def clocks():
        return sum(sum(each.cpu_times()[:2]) for each in processes), time.perf_counter()

    analyst.execute(sql.format(0))
    before = clocks()
    for _ in range(runs):
        analyst.execute(sql.format(next(NUMBERS)), prepare=False)
    return [(after - start) * 1e3 / runs for after, start in zip(clocks(), before, strict=True)]


def throughput(deployment, sql, reuse):
    """Statements a second from 50 clients of ten analysts, once they have all logged in."""
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(sql)
        script.flush()
        command = [find_binaries() / "pgbench", "-n", "-c", "5", "-T", "15", "-P", "5", "-f", script.name]
        environment = {**os.environ, "PGOPTIONS": f"-c pgveil.reuse={reuse}"}
        urls = [deployment.url(deployment.create_analyst()) for _ in range(10)]
        runs = [
            subprocess.Popen(
                [*command, url], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment
            )
            for url in urls
        ]
        with ThreadPoolExecutor(len(runs)) as pool:  # Notices would fill a pipe that nobody reads.
            reports = pool.map(lambda run: run.communicate()[1], runs)
        return sum(float(re.findall(r"([\d.]+) tps", report)[1]) for report in reports)


def charge_ms(steward, analyst, runs=500):
    start = time.perf_counter()
    for _ in range(runs):
        steward.execute("SELECT pgveil.charge(%s, 'SELECT', 0.01, true)", [analyst])
    return (time.perf_counter() - start) * 1e3 / runs


@click.command(help=__doc__)
@click.option("--workers", default=2, show_default=True, help="For the statements a second.")
def main(workers):
    with run_source_server() as server, deploy(server) as deployment:
        (steward := deployment.steward).execute(TABLES)
        with deployment.serving(), deployment.connect(epsilon=1) as analyst:
            print("                     direct ms  pgveil ms  x direct")
            urls = deployment.dsn, deployment.url(name := analyst.info.user)
            compare("connect", 10, *(lambda url=url: psycopg.connect(url).close() for url in urls))
            ask = (lambda on=on: on.execute("SELECT 1").fetchall() for on in (steward, analyst))
            compare("relayed statement", 500, *ask)
            print("                     proxy's ms   whole ms")
            for title, reuse, sql in [
                ("stored, 1,000 rows", "on", "SELECT pay % 4, avg(pay) FROM staff GROUP BY 1"),
                ("stored, 1,000,000", "on", "SELECT pay % 4, avg(pay) FROM crowd GROUP BY 1"),
                ("repeated count", "off", COUNT),
                ("new count", "on", COUNT + " WHERE pay <> {}"),
            ]:
                analyst.execute(f"SET pgveil.reuse = {reuse}")
                own, whole = processor_ms(deployment, analyst, sql)
                print(f"{title:20} {own:10.2f} {whole:10.2f}", flush=True)
        with deployment.serving("--workers", workers):
            for title, reuse in (("fresh", "off"), ("stored", "on")):
                print(f"{title} counts a second: {throughput(deployment, COUNT, reuse):.0f}", flush=True)
        short = charge_ms(steward, name)
        steward.execute(GROW_LEDGER)
        print(f"a charge: {short:.2f} ms, and {charge_ms(steward, name):.2f} ms after a million more")


if __name__ == "__main__":
    main()
