"""Time queries through the proxy beside the plain query: seven with their floors, then all of TPC-H.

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
from support.tpch import load_tpch, peers_queries, tpch_queries

# The floor of each query: the same measures by person and group, with no privacy at all.
LINES = "FROM lineitem JOIN orders ON o_orderkey = l_orderkey"
FLOORS = {
    "A": ("count(*)", "FROM orders GROUP BY o_custkey"),
    "B": (
        "count(*); sum(o_totalprice); count(o_totalprice)",
        "FROM orders GROUP BY o_custkey, o_orderpriority",
    ),
    "C": (
        "count(*)",
        "FROM orders GROUP BY o_custkey, extract(year FROM o_orderdate), extract(month FROM o_orderdate)",
    ),
    "D": ("count(*); sum(c_acctbal); count(c_acctbal)", "FROM customer GROUP BY c_custkey, c_mktsegment"),
    "E": (
        """count(*); sum(l_quantity); sum(l_extendedprice); sum(l_discount);
           sum(l_extendedprice * (1 - l_discount)); sum(l_extendedprice * (1 - l_discount) * (1 + l_tax))""",
        f"{LINES} WHERE l_shipdate <= '1998-09-02' GROUP BY o_custkey, l_returnflag, l_linestatus",
    ),
    "F": (
        "sum(l_extendedprice * l_discount)",
        f"""{LINES} WHERE l_shipdate >= '1994-01-01' AND l_shipdate < '1995-01-01'
            AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24 GROUP BY o_custkey""",
    ),
    "G": (
        "sum(o_totalprice)",
        """FROM orders JOIN customer ON c_custkey = o_custkey JOIN nation ON n_nationkey = c_nationkey
           GROUP BY o_custkey, n_name""",
    ),
}


def floor(measures, rows):
    names = [f"m{at}" for at in range(measures.count(";") + 1)]
    totals = ", ".join(f"sum({name})" for name in names)
    return f"SELECT {totals} FROM (SELECT {measures.replace(';', ',')} {rows}) t({', '.join(names)})"


def seconds(connection, sql):
    start = time.perf_counter()
    connection.execute(sql).fetchall()
    return time.perf_counter() - start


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
            print("query  plain ms  pgveil ms  x plain  x floor")
            for name, sql in chosen(peers_queries()):
                plain, private, bare = medians(
                    runs, (steward, sql), (analyst, sql), (steward, floor(*FLOORS[name]))
                )
                print(f"{row(name, plain, private)} {private / bare:8.2f}", flush=True)
            for name, sql in chosen({f"Q{number}": sql for number, sql in tpch_queries().items()}):
                if refusal := sqlstate(analyst, f"EXPLAIN {sql}"):
                    print(f"{name:6} refused with {refusal}")
                else:
                    print(row(name, *medians(runs, (steward, sql), (analyst, sql))), flush=True)
        if hold:
            input(f"The database is at {deployment.dsn}. Press Enter to drop it.\n")


if __name__ == "__main__":
    main()
