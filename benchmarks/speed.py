"""Time queries through the proxy beside the plain query: three with their floors, then all of TPC-H.

The ways of asking take turns, so that each ratio compares runs made under the same load.
"""

import statistics
import sys
import time
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy, sqlstate
from support.source import run_source_server
from support.tpch import load_tpch, tpch_queries

# The plain query, and its floor: the same measures by person and group, with no privacy at all.
QUERIES = {
    "A": (
        "SELECT count(*) FROM orders",
        "SELECT sum(n) FROM (SELECT count(*) n FROM orders GROUP BY o_custkey) t",
    ),
    "B": (
        "SELECT o_orderpriority, count(*), sum(o_totalprice), avg(o_totalprice) FROM orders GROUP BY 1",
        """SELECT sum(n), sum(s), sum(a) FROM (SELECT count(*) n, sum(o_totalprice) s, count(o_totalprice) a
           FROM orders GROUP BY o_custkey, o_orderpriority) t""",
    ),
    "D": (
        "SELECT c_mktsegment, count(*), avg(c_acctbal) FROM customer GROUP BY 1",
        """SELECT sum(n), sum(s), sum(a) FROM (SELECT count(*) n, sum(c_acctbal) s, count(c_acctbal) a
           FROM customer GROUP BY c_custkey, c_mktsegment) t""",
    ),
}


def seconds(connection, sql):
    start = time.perf_counter()
    connection.execute(sql).fetchall()
    return time.perf_counter() - start


def median_error(analyst, steward, sql, runs):
    """Relative, over all figures of all groups."""
    truth, errors = {row[0]: row for row in steward.execute(sql)}, []
    for _ in range(runs):
        for row in analyst.execute(sql):
            exact = truth[row[0]] if len(row) > 1 else next(iter(truth.values()))
            errors += [abs(a / b - 1) for a, b in zip(row, exact, strict=True) if not isinstance(b, str)]
    return statistics.median(map(float, errors))


def medians(runs, *ways):
    """The first round warms the caches."""
    _, *rounds = ([seconds(*way) for way in ways] for _ in range(runs + 1))
    return map(statistics.median, zip(*rounds, strict=True))


def row(name, plain, private):
    return f"{name:6} {plain * 1e3:8.0f} {private * 1e3:10.0f} {private / plain:8.1f}"


@click.command(help=__doc__)
@click.option("--scale", default=1.0, show_default=True, help="TPC-H's scale factor.")
@click.option("--runs", default=5, show_default=True)
@click.option("--only", default="", help="Names, such as A,B,Q1.")
@click.option("--hold", is_flag=True, help="Keep the database up afterwards, to time other tools on it.")
def main(scale, runs, only, hold):
    def chosen(queries):
        return {name: sql for name, sql in queries.items() if not only or name in only.split(",")}.items()

    with run_source_server() as server, deploy(server) as deployment:
        load_tpch(steward := deployment.steward, scale)
        with deployment.serving(), deployment.connect(epsilon=1) as analyst:
            print("query  plain ms  pgveil ms  x plain  x floor  median error")
            for name, (sql, floor) in chosen(QUERIES):
                plain, private, bare = medians(runs, (steward, sql), (analyst, sql), (steward, floor))
                error = median_error(analyst, steward, sql, runs)
                print(f"{row(name, plain, private)} {private / bare:8.2f} {error:12.3%}", flush=True)
            for name, sql in chosen({f"Q{number}": sql for number, sql in tpch_queries().items()}):
                if refusal := sqlstate(analyst, f"EXPLAIN {sql}"):
                    print(f"{name:6} refused with {refusal}")
                else:
                    print(row(name, *medians(runs, (steward, sql), (analyst, sql))), flush=True)
        if hold:
            input(f"The database is at {deployment.dsn}. Press Enter to drop it.\n")


if __name__ == "__main__":
    main()
