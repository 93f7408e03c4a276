"""Time what the proxy adds to connecting, to a relayed statement and to a small private one.

Direct and proxied runs take turns, so that each ratio compares runs made under the same load.
"""

import statistics
import sys
import time
from pathlib import Path

import click
import psycopg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy
from support.source import run_source_server


def compare(name, runs, direct, proxied):
    def seconds(action):
        start = time.perf_counter()
        for _ in range(runs):
            action()
        return (time.perf_counter() - start) / runs

    rounds = [(seconds(direct), seconds(proxied)) for _ in range(21)]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:20} {plain * 1e3:9.3f} {ours * 1e3:10.3f} {ours / plain:9.2f}", flush=True)


@click.command(help=__doc__)
def main():
    with run_source_server() as server, deploy(server) as deployment:
        steward = deployment.steward
        steward.execute("CREATE TABLE staff AS SELECT generate_series(1, 1000) AS pay")
        steward.execute("SELECT pgveil.protect_rows('staff')")
        with deployment.serving(), deployment.connect(epsilon=1) as analyst:
            print("                     direct ms  pgveil ms  x direct")
            urls = deployment.dsn, deployment.url(analyst.info.user)
            compare("connect", 10, *(lambda url=url: psycopg.connect(url).close() for url in urls))
            for name, runs, sql in [
                ("relayed statement", 500, "SELECT 1"),
                ("small private count", 50, "SELECT count(*) FROM staff"),
            ]:
                compare(
                    name,
                    runs,
                    *(lambda on=on, sql=sql: on.execute(sql).fetchall() for on in (steward, analyst)),
                )


if __name__ == "__main__":
    main()
