"""Time queries through the proxy beside the plain query, its floor and, if `make peers` has run, other tools.

The ways of asking take turns, so that each ratio compares runs made under the same load.
Each statement is paid in full, and its time includes the random delay.
"""

import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import click
import psutil
from matplotlib import pyplot
from peer_process import asking_peers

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
MEDIAN = "percentile_cont(0.5) WITHIN GROUP (ORDER BY o_totalprice)"
# Other shapes, each with its floor.
SHAPES = {
    "median": (f"SELECT {MEDIAN} FROM orders", "count(*)", "FROM orders GROUP BY o_custkey, o_totalprice"),
    "medians": (
        f"SELECT o_orderpriority, {MEDIAN} FROM orders GROUP BY 1",
        "count(*)",
        "FROM orders GROUP BY o_custkey, o_orderpriority, o_totalprice",
    ),
    "people": (
        "SELECT o_orderstatus, count(DISTINCT o_custkey) FROM orders GROUP BY 1",
        "count(*)",
        "FROM orders GROUP BY o_custkey, o_orderstatus",
    ),
    "distinct": (
        "SELECT count(DISTINCT o_clerk) FROM orders",
        "count(DISTINCT o_clerk)",
        "FROM orders GROUP BY o_custkey",
    ),
    "stddev": (
        "SELECT stddev(o_totalprice) FROM orders",
        "count(*); sum(o_totalprice); sum(o_totalprice * o_totalprice)",
        "FROM orders GROUP BY o_custkey",
    ),
    "days": (
        "SELECT o_orderdate, count(*), sum(o_totalprice) FROM orders GROUP BY 1",
        "count(*); sum(o_totalprice)",
        "FROM orders GROUP BY o_custkey, o_orderdate",
    ),
    "rollup": (
        "SELECT o_orderstatus, count(*) FROM orders GROUP BY ROLLUP (1)",
        "count(*)",
        "FROM orders GROUP BY o_custkey, ROLLUP (o_orderstatus)",
    ),
    "latest": (
        """SELECT o_orderstatus, count(*)
           FROM (SELECT DISTINCT ON (o_custkey) * FROM orders ORDER BY o_custkey, o_orderdate DESC) t
           GROUP BY 1""",
        "max(o_orderdate - date '2000-01-01')",
        "FROM orders GROUP BY o_custkey",
    ),
}

EVERYDAY = dict(
    re.findall(r"-- (\w+)\n([^;]+);", Path(__file__).with_name("everyday.sql").read_text("utf-8"))
)


def floor(measures, rows):
    names = [f"m{at}" for at in range(measures.count(";") + 1)]
    totals = ", ".join(f"sum({name})" for name in names)
    return f"SELECT {totals} FROM (SELECT {measures.replace(';', ',')} {rows}) t({', '.join(names)})"


def seconds(connection, sql):
    start = time.perf_counter()
    connection.execute(sql).fetchall()
    return time.perf_counter() - start


def medians(runs, ways, ask_peers=dict):
    """Seconds, by way of asking. The first round warms the caches."""

    def one_round():
        return {name: seconds(*way) for name, way in ways.items()}

    one_round()
    rounds = [one_round() | ask_peers() for _ in range(runs)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def fastest_peer(times):
    return min(((times[name], name) for name in ("SmartNoise", "Qrlew") if name in times), default=None)


def show(name, times):
    plain, own = times["plain"], times["pgveil"]
    line = f"{name:9} {plain * 1e3:8.1f} {own * 1e3:10.1f} {own / plain:8.1f}"
    if "floor" in times:
        line += f" {own / times['floor']:8.2f}"
    if peer := fastest_peer(times):
        line += f"  {peer[0] / own:.1f} times as fast as {peer[1]} ({peer[0] * 1e3:.0f} ms)"
    print(line, flush=True)


def draw(path, by_query):
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 3.2), layout="constrained")
    colours = {"floor": "#999999", "pgveil": "#0072b2", "SmartNoise": "#e69f00", "Qrlew": "#cc79a7"}
    ways = [way for way in colours if all(way in times for times in by_query.values())]
    for place, way in enumerate(ways):
        heights = [times[way] / times["plain"] for times in by_query.values()]
        bars = axes.bar([at + place / 5 for at in range(len(heights))], heights, 0.19, color=colours[way])
        bars.set_label(way)
    axes.set_xticks([at + (len(ways) - 1) / 10 for at in range(len(by_query))], list(by_query))
    axes.set_ylabel("Times the plain query's time")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(ways), frameon=False)
    figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def compare_with_peers(deployment, analyst, queries, runs):
    steward, by_query = deployment.steward, {}
    with asking_peers("times", deployment.dsn) as ask:
        for name, sql in queries:
            ways = {
                "plain": (steward, sql),
                "pgveil": (analyst, sql),
                "floor": (steward, floor(*FLOORS[name])),
            }
            by_query[name] = medians(runs, ways, partial(ask, name))
            show(name, by_query[name])
        if leads := [peer[0] / each["pgveil"] for each in by_query.values() if (peer := fastest_peer(each))]:
            print(
                f"{statistics.geometric_mean(leads):.2f} times as fast as the fastest peer (geometric mean)"
            )
        small = [f"SELECT count(*) AS n FROM customer WHERE c_custkey < {100 + at}" for at in range(101)]
        rounds = [(seconds(steward, sql), seconds(analyst, sql), ask(sql).get("Qrlew", 0)) for sql in small]
        plain, private, rewriting = map(statistics.median, zip(*rounds, strict=True))
        theirs = f", and Qrlew rewrites it in {rewriting * 1e3:.1f} ms" if rewriting else ""
        print(f"A new small query takes {(private - plain) * 1e3:.1f} ms more{theirs}")
    return by_query


def compare_everyday(steward, analyst, queries, runs):
    ratios = []
    for name, sql in queries:
        show(name, times := medians(runs, {"plain": (steward, sql), "pgveil": (analyst, sql)}))
        ratios.append(times["pgveil"] / times["plain"])
    if ratios:
        typical = statistics.geometric_mean(ratios)
        print(f"{typical:.2f} times the plain query's time (geometric mean), and {max(ratios):.1f} at worst")


@click.command(help=__doc__)
@click.option("--scale", default=1.0, show_default=True, help="TPC-H's scale factor.")
@click.option("--runs", default=3, show_default=True)
@click.option("--only", default="", help="Names such as A,median,Q1, or peers, shapes, everyday or tpch.")
@click.option("--chart", type=click.Path(), help="Draw the seven queries into this SVG file.")
def main(scale, runs, only, chart):
    def chosen(queries, family):
        return [
            (name, sql) for name, sql in queries.items() if not only or {name, family} & {*only.split(",")}
        ]

    with run_source_server() as server, deploy(server) as deployment:
        load_tpch(steward := deployment.steward, scale)
        with deployment.serving(), deployment.connect(epsilon=1) as analyst:
            print("query     plain ms  pgveil ms  x plain  x floor")
            by_query = compare_with_peers(deployment, analyst, chosen(peers_queries(), "peers"), runs)
            if chart:
                draw(chart, by_query)
            for name, (sql, *bare) in chosen(SHAPES, "shapes"):
                ways = {"plain": (steward, sql), "pgveil": (analyst, sql), "floor": (steward, floor(*bare))}
                show(name, medians(runs, ways))
            compare_everyday(steward, analyst, chosen(EVERYDAY, "everyday"), runs)
            for name, sql in chosen({f"Q{number}": sql for number, sql in tpch_queries().items()}, "tpch"):
                if refusal := sqlstate(analyst, sql):  # Withheld groups are found only by running it.
                    print(f"{name:9} refused with {refusal}")
                else:
                    show(name, medians(runs, {"plain": (steward, sql), "pgveil": (analyst, sql)}))
            memory = psutil.Process(deployment.proxy.process.pid).memory_info().rss
            print(f"The proxy holds {memory / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
