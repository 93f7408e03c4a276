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
from contextlib import ExitStack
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
NEW_COUNT = COUNT + " WHERE pay <> {}"
AVERAGES = "SELECT pay % 4, avg(pay) FROM {table} GROUP BY 1"
NUMBERS = itertools.count(1)
CONNECTIONS = {"default settings": "", "pgveil.epsilon = 1": "-c pgveil.epsilon=1"}
WARM_UP_SECONDS = 3


def compare(name, runs, direct, proxied):
    def seconds(action):
        start = time.perf_counter()
        for _ in range(runs):
            action()
        return (time.perf_counter() - start) / runs

    rounds = [(seconds(direct), seconds(proxied)) for _ in range(21)]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:20} {plain * 1e3:9.3f} {ours * 1e3:10.3f} {ours / plain:9.2f}", flush=True)


def time_statement(title, deployment, analyst, sql, runs=100):
    """Each {} in the SQL is a new number. The proxy's processor time includes its parser's."""
    proxy = psutil.Process(deployment.proxy.process.pid)
    processes = [proxy, *(child for child in proxy.children() if "python" in child.name())]

    def processor_seconds():
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    def median_ms(connection, runs):
        seconds = []
        for _ in range(runs):
            start = time.perf_counter()
            connection.execute(sql.format(next(NUMBERS)), prepare=False).fetchall()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds) * 1e3

    median_ms(analyst, 10)
    before, ours = processor_seconds(), median_ms(analyst, runs)
    own, plain = (processor_seconds() - before) * 1e3 / runs, median_ms(deployment.steward, 11)
    print(f"  {title:34} {plain:9.2f} {ours:10.2f} {own:11.2f}", flush=True)


def time_statements(deployment, options):
    with deployment.connect(options=options) as analyst:
        time_statement("stored, 1,000 rows", deployment, analyst, AVERAGES.format(table="staff"))
        time_statement("stored, 1,000,000 rows", deployment, analyst, AVERAGES.format(table="crowd"))
        time_statement("new count", deployment, analyst, NEW_COUNT)
        for _ in range(900):
            analyst.execute(NEW_COUNT.format(next(NUMBERS)), prepare=False)
        time_statement("new count, after ten times as many", deployment, analyst, NEW_COUNT)
        analyst.execute("SET pgveil.reuse = off")
        time_statement("repeated count, paid again", deployment, analyst, COUNT)


def throughput(deployment, options, seconds):
    """Counts a second from 50 clients of ten analysts, once they have all logged in."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (script := Path(folder, "count.sql")).write_text(COUNT)
        duration = str(WARM_UP_SECONDS + seconds + 1)
        command = [find_binaries() / "pgbench", "-n", "-c", "5", "-T", duration, "-P", "1", "-f", script]
        urls = [deployment.url(deployment.create_analyst()) for _ in range(10)]
        reports = [Path(folder, f"report{number}") for number in range(len(urls))]
        runs = [
            subprocess.Popen(
                [*command, url],
                stdout=subprocess.DEVNULL,
                stderr=stack.enter_context(report.open("w")),  # Notices would fill a pipe.
                env={**os.environ, "PGOPTIONS": options},
            )
            for url, report in zip(urls, reports, strict=True)
        ]
        statuses = [run.wait() for run in runs]
        if any(statuses):
            raise click.ClickException("a client of pgbench failed")
        rates = (re.findall(r"([\d.]+) s, ([\d.]+) tps", report.read_text()) for report in reports)
        return sum(
            statistics.mean(float(rate) for at, rate in each if float(at) > WARM_UP_SECONDS + 0.5)
            for each in rates
        )


def charge_ms(steward, analyst, runs=500):
    start = time.perf_counter()
    for _ in range(runs):
        steward.execute("SELECT pgveil.charge(%s, 'SELECT', 0.01, true)", [analyst])
    return (time.perf_counter() - start) * 1e3 / runs


@click.command(help=__doc__)
@click.option("--workers", default=2, show_default=True, help="For the statements a second.")
@click.option("--seconds", default=8, show_default=True, help="For each count of statements a second.")
def main(workers, seconds):
    with run_source_server() as server, deploy(server) as deployment:
        (steward := deployment.steward).execute(TABLES)
        with deployment.serving():
            with deployment.connect() as analyst:
                print("                     direct ms  pgveil ms  x direct")
                urls = deployment.dsn, deployment.url(name := analyst.info.user)
                compare("connect", 10, *(lambda url=url: psycopg.connect(url).close() for url in urls))
                ask = (lambda on=on: on.execute("SELECT 1").fetchall() for on in (steward, analyst))
                compare("relayed statement", 500, *ask)
            for kind, options in CONNECTIONS.items():
                print(f"{kind:36} direct ms  pgveil ms  proxy's ms")
                time_statements(deployment, options)
        with deployment.serving("--workers", workers):
            for kind, options in CONNECTIONS.items():
                for title, reuse in (("stored", "on"), ("fresh", "off")):
                    rate = throughput(deployment, f"{options} -c pgveil.reuse={reuse}", seconds)
                    print(f"{title} counts a second, {kind}: {rate:.0f}", flush=True)
        short = charge_ms(steward, name)
        steward.execute(GROW_LEDGER)
        print(f"a charge: {short:.2f} ms, and {charge_ms(steward, name):.2f} ms after a million more")


if __name__ == "__main__":
    main()
