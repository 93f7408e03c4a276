"""What one default budget buys, through the wire, with the true answers beside it.

The drill-down workload asks count(*) or sum(o_totalprice) of TPC-H's orders. Four statements in five group
by one of five dimensions, and each has up to two equality filters on the others. The ad hoc workload adds a
fresh band of c_acctbal to each, so that nothing stored helps, and sets a target of 5%.
"""

import random
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import click
import duckdb
import psycopg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pgveil.cli.demo import demo_database
from support.proxy import Deployment, Proxy, deploy
from support.source import run_source_server
from support.tpch import load_tpch

DIMENSIONS = ("c_mktsegment", "n_name", "r_name", "o_orderpriority", "extract(year FROM o_orderdate)")
TABLES = """orders JOIN customer ON c_custkey = o_custkey JOIN nation ON n_nationkey = c_nationkey
    JOIN region ON r_regionkey = n_regionkey"""
LEAST_BALANCE, MOST_BALANCE, NARROWEST_BAND = -1000, 10_000, 1000
GOOD, LARGE_GROUP = 0.05, 5000
TIMED = 40  # Plain queries.


class Statement(NamedTuple):
    key: str | None
    aggregate: str
    tests: tuple[str, ...]

    def sql(self, aggregate: str | None = None, tables: str = TABLES) -> str:
        where = f" WHERE {' AND '.join(self.tests)}" if self.tests else ""
        select = f"SELECT {self.key}, " if self.key else "SELECT "
        return (
            f"{select}{aggregate or self.aggregate} FROM {tables}{where}{' GROUP BY 1' if self.key else ''}"
        )


class Truth:
    """A copy of the rows in DuckDB, so that thousands of true answers take little time."""

    def __init__(self, source: psycopg.Connection, folder: Path) -> None:
        columns = (
            "c_custkey, c_acctbal, c_mktsegment, n_name, r_name, o_orderpriority, o_orderdate, o_totalprice"
        )
        export = f"COPY (SELECT {columns} FROM {TABLES}) TO STDOUT (FORMAT csv, HEADER)"
        with (folder / "rows.csv").open("wb") as file, source.cursor().copy(export) as copy:
            file.writelines(copy)
        self._rows = duckdb.connect(config={"threads": 1})
        self._rows.execute("CREATE TABLE facts AS FROM read_csv(?)", [str(folder / "rows.csv")])
        self._known = dict[tuple[Statement, str | None], dict[tuple[object, ...], float]]()
        self.values = {
            key: sorted(value for (value,) in self.answer(Statement(key, "count(*)", ())))
            for key in DIMENSIONS
        }

    def answer(self, statement: Statement, aggregate: str | None = None) -> dict[tuple[object, ...], float]:
        if (statement, aggregate) not in self._known:
            rows = self._rows.execute(statement.sql(aggregate, "facts")).fetchall()
            self._known[statement, aggregate] = {row[:-1]: float(row[-1]) for row in rows if row[-1]}
        return self._known[statement, aggregate]

    def has_large_groups(self, statement: Statement) -> bool:
        return min(self.answer(statement, "count(DISTINCT c_custkey)").values(), default=0) >= LARGE_GROUP


def drill_down(truth: Truth, chance: random.Random) -> Iterator[Statement]:
    while True:
        key, *others = chance.sample(DIMENSIONS, 1 + chance.randint(0, 2))
        tests = sorted(f"{each} = {chance.choice(truth.values[each])!r}" for each in others)
        yield Statement(
            key if chance.random() < 0.8 else None,
            chance.choice(["count(*)", "sum(o_totalprice)"]),
            tuple(tests),
        )


def ad_hoc(truth: Truth, chance: random.Random) -> Iterator[Statement]:
    for statement in drill_down(truth, chance):
        width = chance.randint(NARROWEST_BAND, MOST_BALANCE - LEAST_BALANCE)
        low = chance.randint(LEAST_BALANCE, MOST_BALANCE - width)
        yield statement._replace(tests=(*statement.tests, f"c_acctbal BETWEEN {low} AND {low + width}"))


class Run:
    """Of one analyst with a default budget, until the statements or the budget end."""

    def __init__(
        self, site: Deployment, truth: Truth, statements: Iterator[Statement], target: str = ""
    ) -> None:
        self.seconds, self.asked, self.good, self.figures, self.answers = (
            list[float](),
            list[Statement](),
            0,
            0,
            0.0,
        )
        name, refusals = site.create_analyst(4), 0
        with site.connect(name, options=target and f"-c pgveil.target_error={target}") as analyst:
            for statement in statements:
                started = time.perf_counter()
                try:
                    rows = analyst.execute(statement.sql()).fetchall()
                except psycopg.errors.ConfigurationLimitExceeded as refusal:
                    refusals += 1
                    if "nearly spent" not in str(refusal):
                        break
                    continue
                self.seconds.append(time.perf_counter() - started)
                self._compare({row[:-1]: row[-1] for row in rows}, statement, truth)
        query = "SELECT rho_spent / rho_limit FROM pgveil.budgets WHERE analyst = %s"
        self.spent, self.refused = float(site.steward.execute(query, [name]).fetchone()[0]), refusals

    def _compare(self, shown: dict[tuple[object, ...], object], statement: Statement, truth: Truth) -> None:
        true = truth.answer(statement)
        good = sum(
            shown.get(key) is not None and abs(float(shown[key]) / value - 1) <= GOOD
            for key, value in true.items()
        )
        self.asked.append(statement)
        self.good, self.figures = self.good + good, self.figures + len(true)
        self.answers += good / max(1, len(true))

    def __str__(self) -> str:
        return (
            f"{len(self.asked):,} answered and {self.refused} refused, for {self.spent:.0%} of the budget. "
            f"{self.good / self.figures:.1%} of figures are within {GOOD:.0%}, "
            f"which makes {self.answers:,.0f} answers."
        )


def plain_seconds(source: psycopg.Connection, statement: Statement) -> float:
    started = time.perf_counter()
    source.execute(statement.sql()).fetchall()
    return time.perf_counter() - started


def measure(site: Deployment, truth: Truth, only: str, most: int) -> None:
    chance = random.Random(1)
    if "drill" in only:
        run = Run(site, truth, islice(drill_down(truth, chance), most))
        plain = statistics.median(plain_seconds(site.steward, each) for each in run.asked[:TIMED])
        click.echo(f"Drill-down, {len(set(run.asked)):,} distinct: {run}")
        click.echo(f"  Its median time is {statistics.median(run.seconds) / plain:.3f} of the plain query's.")
    if "adhoc" in only:
        click.echo(f"Ad hoc: {Run(site, truth, islice(ad_hoc(truth, chance), most), str(GOOD))}")
    if "large" in only:
        large = filter(truth.has_large_groups, ad_hoc(truth, chance))
        click.echo(f"Ad hoc, with large groups: {Run(site, truth, islice(large, most), str(GOOD))}")


class Timed:
    """A connection that keeps the time of each statement that it answers."""

    def __init__(self, connection: psycopg.Connection) -> None:
        self._connection, self.seconds = connection, list[float]()

    def execute(self, sql: str) -> list[tuple[object, ...]]:
        started = time.perf_counter()
        rows = self._connection.execute(sql).fetchall()
        self.seconds.append(time.perf_counter() - started)
        return rows


def score_clinic(folder: Path) -> None:
    score = runpy.run_path(str(folder / "score.py"))["score"]
    with demo_database() as clinic, Proxy(clinic.steward_url) as proxy:
        url = f"postgresql://ana:{clinic.analyst_password}@127.0.0.1:{proxy.port}/clinic"
        with (
            psycopg.connect(url, autocommit=True) as analyst,
            psycopg.connect(clinic.steward_url, autocommit=True) as steward,
        ):
            private, plain = Timed(analyst), Timed(steward)
            click.echo(score(private, plain, folder / "clinic.sql", False))
    click.echo(f"  They take {sum(private.seconds) / sum(plain.seconds):.2f} of the plain queries' time.")


@click.command(help=__doc__)
@click.option(
    "--usefulness",
    envvar="USEFULNESS",
    type=click.Path(exists=True, path_type=Path),
    help="A folder with a score.py and a clinic.sql, to run on the demo.",
)
@click.option("--scale", default=1.0, show_default=True)
@click.option("--only", default="drill,adhoc,large", show_default=True)
@click.option("--most", default=20_000, show_default=True, help="Statements in each workload.")
def main(usefulness: Path | None, scale: float, only: str, most: int) -> None:
    if usefulness:
        score_clinic(usefulness)
    if not only:
        return
    with (
        run_source_server(timezone="UTC") as server,
        deploy(server, 20) as site,
        tempfile.TemporaryDirectory() as folder,
    ):
        load_tpch(site.steward, scale)
        truth = Truth(site.steward, Path(folder))
        with site.serving():
            measure(site, truth, only, most)


if __name__ == "__main__":
    main()
