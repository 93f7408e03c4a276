"""Measure errors and margins. PARTS are any of clinic, peers, tails, small and margins; by default all.

The clinic is asked through the proxy. In the other parts the engine answers each query once, and the
accountant then releases the same read many times with fresh noise.
"""

import re
import statistics
import sys
from importlib.resources import files
from itertools import product
from pathlib import Path

import click
import numpy as np
from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pgveil.model.release import Mechanism
from support.accuracy import compare, load_people
from support.engine import many_answers
from support.proxy import deploy
from support.source import run_source_server
from support.tpch import load_tpch, peers_queries

EPSILONS = ("0.1", "0.5", "1", "2")
ERRORS = {
    "Count of people": "SELECT count(*) FROM patients",
    "Count of visits": "SELECT count(*) FROM visits",
    "Average BMI": "SELECT avg(bmi) FROM patients",
    "Total cost": "SELECT sum(cost) FROM visits",
    "Average cost, 1,000 people": "SELECT avg(cost) FROM visits WHERE patient_id % 44 = 0",
}
THRESHOLDS = {
    "People to appear: count": "SELECT sex, count(*) FROM patients GROUP BY 1",
    "People to appear: others": "SELECT department, avg(cost) FROM visits WHERE id < 1000 GROUP BY 1",
}

# By pgveil's ε, the better peer's median error on each, in percent. docs/accuracy.md has the method.
ONE_OF_49 = 0.48
BEST_PEER = {1: (0.029, 0.73, 1.45, 0.14, 3.8, 15.9, 2.1), ONE_OF_49: (0.098, 4.8, 12.2, 0.93, 30, 100, 18.2)}

MEDIAN = "percentile_cont(0.5) WITHIN GROUP (ORDER BY {})"
MARGINS = [
    *(
        (f"SELECT {figure.format(shape)} FROM one{{}}", Mechanism.GAUSSIAN)
        for figure, shape in product(("sum({})", "avg({})", "stddev({})", MEDIAN), ("even", "skewed"))
    ),
    ("SELECT sum(pareto) FROM one{}", Mechanism.GAUSSIAN),
    ("SELECT sum(skewed) FROM one{}", Mechanism.LAPLACE),
    ("SELECT count(*), sum(skewed), avg(skewed) FROM many{}", Mechanism.GAUSSIAN),
    *(("SELECT g, count(*), sum(skewed), avg(skewed) FROM many{} GROUP BY 1", each) for each in Mechanism),
]

# Evenly spread stand-ins for two independent Gaussian noises.
NORMAL = stats.norm.ppf((np.arange(201) + 0.5) / 201)
OTHER_NORMAL = np.random.default_rng(0).permutation(NORMAL)


def median_error(analyst, truth, sql, runs):
    """NULL counts as an error of 100%."""
    error = statistics.median(abs((analyst.execute(sql).fetchone()[0] or 0) - truth) for _ in range(runs))
    return f"{error:,.4g} ({error / truth:.2%})"


def threshold(analyst, sql):
    analyst.execute(sql)
    return re.search(r"needs about ([\d,]+)", analyst.notices[-1])[1]


def clinic(deployment, runs, _):
    steward = deployment.steward
    steward.execute((files("pgveil.sql") / "demo" / "clinic.sql").read_bytes())
    steward.execute("SELECT pgveil.protect('patients', person => 'id')")
    with deployment.serving():
        analysts = [deployment.connect(deployment.create_analyst("10"), each) for each in EPSILONS]
        show("ε", *EPSILONS)
        # Under the default cap, since a statement's δ is its share of what the cap has left.
        for name, sql in THRESHOLDS.items():
            show(name, *(threshold(analyst, sql) for analyst in analysts))
        steward.execute("SELECT pgveil.configure('total_epsilon', '1e6')")
        steward.execute("SELECT pgveil.set_budget(analyst, 1e6) FROM pgveil.budgets")
        for name, sql in ERRORS.items():
            (truth,) = steward.execute(sql).fetchone()
            show(f"{name} ({truth:,.1f})", *(median_error(analyst, truth, sql, runs) for analyst in analysts))
        for analyst in analysts:
            analyst.close()


def peers(deployment, runs, _):
    load_tpch(steward := deployment.steward, 0.1)
    queries = peers_queries()
    assert 49 * rho(steward, ONE_OF_49) <= rho(steward, 4)
    show("ε", *queries, "over the best peer")
    for epsilon, theirs in BEST_PEER.items():
        errors = [100 * np.median(relative_errors(steward, sql, runs, epsilon)) for sql in queries.values()]
        show(epsilon, *(f"{each:.3g}%" for each in errors), f"{stats.gmean(np.divide(errors, theirs)):.2f}")


def tails(deployment, runs, data_sets):
    tables = load(deployment.steward, "t", data_sets, 10_000)
    show(
        "10,000 people, ε = 1", "median error", "over the best fixed bound's", "on the worst data set", "NULL"
    )
    for shape in ("mild", "skewed", "wild", "pareto"):
        show(shape, *against_fixed_bounds(deployment.steward, tables, "sum", shape, runs, 1))


def small(deployment, runs, data_sets):
    steward = deployment.steward
    show("ε = 0.5", "median error", "over the best fixed bound's", "on the worst data set", "NULL")
    for people, rows_each in product((1000, 300), (1, 3)):
        tables, name = (
            load(steward, f"t{people}_{rows_each}_", data_sets, people, rows_each),
            f"{people} x {rows_each}",
        )
        for function, shape in [("count", "even"), *product(("sum", "avg"), ("even", "skewed"))]:
            show(
                f"{name} {function}({shape})",
                *against_fixed_bounds(steward, tables, function, shape, runs, 0.5),
            )
        together = [
            relative_errors(steward, f"SELECT count(*), sum(skewed), avg(skewed) FROM {table}", runs, 0.5)
            for table in tables
        ]
        show(f"{name} all three", f"{np.median(together):.2%}", "", "", f"{np.isinf(together).mean():.2%}")


def margins(deployment, runs, data_sets):
    steward = deployment.steward
    load(steward, "one", data_sets, 10_000)
    load(steward, "many", data_sets, 10_000, rows_each=3)
    show("10,000 people, ε = 1", "covered", "least", "most", "median margin", "widest")
    for sql, mechanism in MARGINS:
        queries = [sql.format(number) for number in range(data_sets)]
        found = [compare(steward, each, many_answers(steward, each, runs, 1, mechanism)) for each in queries]
        covered = [(abs(errors) <= widths).mean() for _, errors, widths in found]
        shares = np.concatenate([widths / truth for truth, _, widths in found])
        figures = np.mean(covered), min(covered), max(covered), np.nanmedian(shares), np.nanmax(shares)
        show(f"{sql.format('')}, {mechanism}", *(f"{each:.1%}" for each in figures))


def load(steward, prefix, data_sets, people, rows_each=1):
    random, tables = np.random.default_rng(), [f"{prefix}{number}" for number in range(data_sets)]
    for table in tables:
        load_people(steward, table, random, people, rows_each)
    return tables


def rho(steward, epsilon):
    return float(steward.execute("SELECT pgveil.rho(%s::numeric, 1e-6)", [epsilon]).fetchone()[0])


def relative_errors(steward, sql, runs, epsilon):
    """NULL counts as an infinite error."""
    truth, errors, _ = compare(steward, sql, many_answers(steward, sql, runs, epsilon))
    return np.nan_to_num(abs(errors / truth), nan=np.inf)


def against_fixed_bounds(steward, tables, function, shape, runs, epsilon):
    errors, best, sigma = [], [], (2 * rho(steward, epsilon)) ** -0.5
    for table in tables:
        errors.append(relative_errors(steward, f"SELECT {function}({shape}) FROM {table}", runs, epsilon))
        people = steward.execute(f"SELECT sum({shape}), count(*) FROM {table} GROUP BY id").fetchall()
        best.append(best_fixed_error(function, *np.array(people, dtype=float).T, sigma))
    medians = np.median(errors, axis=(1, 2))
    ratios = medians / best
    return (
        f"{np.median(medians):.2%}",
        f"{np.median(ratios):.2f}",
        f"{max(ratios):.2f}",
        f"{np.isinf(errors).mean():.2%}",
    )


def best_fixed_error(function, sums, counts, sigma):
    """The least median error of pgveil.bounded, for someone who has seen the data and tries every bound."""

    def bounds(totals):
        return np.unique(np.quantile(totals, 1 - np.geomspace(1e-5, 0.5, 40)))

    def total(totals, bound):
        return (np.minimum(totals, bound).sum() + sigma * bound * NORMAL) / totals.sum()

    def mean(most, rows):
        kept, each = np.minimum(1, np.minimum(most / sums.clip(1e-9), rows / counts)), sigma * 2**0.5
        count = (kept if counts.max() > 1 else np.ones(len(kept))) @ counts + each * rows * OTHER_NORMAL
        return (kept @ sums + each * most * NORMAL) / count / (sums.sum() / counts.sum())

    if function == "avg":
        answers = [mean(*pair) for pair in product(bounds(sums), bounds(counts))]
    else:
        totals = sums if function == "sum" else counts
        answers = [total(totals, bound) for bound in bounds(totals)]
    return np.median(abs(np.array(answers) - 1), axis=1).min()


def show(*cells):
    print(*cells, sep=" | ", flush=True)


PARTS = {part.__name__: part for part in (clinic, peers, tails, small, margins)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--runs", default=101, show_default=True, help="Answers to each query on each data set.")
@click.option("--data-sets", default=10, show_default=True, help="Drawn afresh at random.")
def main(parts, runs, data_sets):
    with run_source_server() as server:
        for name in parts or PARTS:
            with deploy(server, total_epsilon="10" if name == "clinic" else "1e22") as deployment:
                PARTS[name](deployment, runs, data_sets)


if __name__ == "__main__":
    main()
