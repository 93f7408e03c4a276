"""Measure errors and margins. PARTS: defaults, clinic, peers, weeks, tails, small, margins and shapes.

The first two ask the clinic through the proxy. In the other parts the engine answers each query once, and
the accountant then releases the same read many times with fresh noise.
"""

import json
import re
import statistics
import sys
from importlib.resources import files
from itertools import product
from pathlib import Path

import click
import numpy as np
from peer_process import asking_peers
from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pgveil.accountant.estimates.rows import figures_in, noisy_rows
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
    "95th percentile of cost": "SELECT percentile_cont(0.95) WITHIN GROUP (ORDER BY cost) FROM visits",
}
SERIES = "SELECT date_trunc('week', visited_at), count(*) FROM visits GROUP BY 1"
BY_INSURANCE = "SELECT insurance, count(*) FROM patients GROUP BY 1"
THRESHOLDS = {
    "People to appear: count": "SELECT sex, count(*) FROM patients GROUP BY 1",
    "People to appear: count, known keys": "SELECT smoker, count(*) FROM patients GROUP BY 1",
    "People to appear: others": "SELECT department, count(*) FROM visits GROUP BY 1",
}

# By pgveil's ε, what each peer gets: for one query alone, and for one of 49 that share ε = 4. There the peers
# get a little more than they could: adding up ε would allow SmartNoise 0.082.
ONE_OF_49 = 0.48
PEERS_EPSILONS = {1: {"SmartNoise": 1.0, "Qrlew": 1.0}, ONE_OF_49: {"SmartNoise": 0.12, "Qrlew": 0.5}}
# Qrlew caps a count at the table's true size, so half of its answers to this are the exact count.
NOT_PRIVATE = {("Qrlew", "A")}
KEY_COLUMNS = {"A": 0, "B": 1, "C": 2, "D": 1, "E": 2, "F": 0, "G": 1}

MEDIAN = "percentile_cont(0.5) WITHIN GROUP (ORDER BY {})"
MARGINS = [
    *(
        (f"SELECT {aggregate.format(shape)} FROM one{{}}", Mechanism.GAUSSIAN)
        for aggregate, shape in product(("sum({})", "avg({})", "stddev({})", MEDIAN), ("even", "skewed"))
    ),
    ("SELECT sum(pareto) FROM one{}", Mechanism.GAUSSIAN),
    ("SELECT sum(skewed) FROM one{}", Mechanism.LAPLACE),
    ("SELECT count(*), sum(skewed), avg(skewed) FROM many{}", Mechanism.GAUSSIAN),
    *(("SELECT g, count(*), sum(skewed), avg(skewed) FROM many{} GROUP BY 1", each) for each in Mechanism),
]

SHAPES = {
    "Uniform": "even",
    "Lognormal": "skewed",
    "Pareto": "pareto",
    "Two humps": "CASE WHEN id % 5 = 0 THEN 20 * mild ELSE 40 + even / 4 END",
    "Mostly zeros": "CASE WHEN id % 7 = 0 THEN mild ELSE 0 END",
    "Both signs": "mild - 2 * even",
}

# Evenly spread stand-ins for two independent Gaussian noises.
NORMAL = stats.norm.ppf((np.arange(201) + 0.5) / 201)
OTHER_NORMAL = np.random.default_rng(0).permutation(NORMAL)


def median_error(analyst, truth, sql, runs):
    """NULL counts as an error of 100%."""
    error = statistics.median(abs((analyst.execute(sql).fetchone()[0] or 0) - truth) for _ in range(runs))
    return f"{error:,.4g} ({error / truth:.2%})"


def series_error(analyst, truth, runs):
    """Likewise, over all weeks. One that is missing counts as NULL."""
    answers = [dict(analyst.execute(SERIES)) for _ in range(runs)]
    errors = (abs((each.get(week) or 0) / true - 1) for each in answers for week, true in truth.items())
    return f"{statistics.median(errors):.2%}"


def threshold(analyst, sql):
    analyst.execute(sql)
    return re.search(r"needs about ([\d,]+)", analyst.notices[-1])[1]


def load_clinic(steward):
    steward.execute((files("pgveil.sql") / "demo" / "clinic.sql").read_bytes())
    steward.execute("SELECT pgveil.protect('patients', person => 'id')")


def first_answer(deployment, sql):
    """Of a new analyst: the figures by key, and the share of a default budget that they took."""
    # Without reuse, or they would be given the noise that an earlier analyst has bought.
    with deployment.connect(deployment.create_analyst("4"), options="-c pgveil.reuse=off") as analyst:
        figures = {row[:-1]: row[-1] for row in analyst.execute(sql)}
        query = "SELECT rho_spent / rho_limit FROM pgveil.budgets WHERE analyst = %s"
        return figures, deployment.steward.execute(query, [analyst.info.user]).fetchone()[0]


def defaults(deployment, runs, **_):
    load_clinic(steward := deployment.steward)
    with deployment.serving():
        show("", "Median error", "Median share of the budget")
        for name, sql in {**ERRORS, "People by insurance": BY_INSURANCE, "Visits by week": SERIES}.items():
            truth = {row[:-1]: row[-1] for row in steward.execute(sql)}
            answers, shares = zip(*(first_answer(deployment, sql) for _ in range(runs)), strict=True)
            errors = (abs((each.get(key) or 0) / true - 1) for each in answers for key, true in truth.items())
            show(name, f"{statistics.median(errors):.2%}", f"{statistics.median(shares):.3%}")


def clinic(deployment, runs, **_):
    load_clinic(steward := deployment.steward)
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
        weeks = dict(steward.execute(SERIES))
        show("Visits by week", *(series_error(analyst, weeks, 1 + runs // 10) for analyst in analysts))
        for analyst in analysts:
            analyst.close()


def peers(deployment, runs, peer_runs, **_):
    load_tpch(steward := deployment.steward, 0.1)
    assert 49 * rho(steward, ONE_OF_49) <= rho(steward, 4)
    with asking_peers("answers", deployment.dsn) as ask:
        for epsilon, their_epsilons in PEERS_EPSILONS.items():
            show(f"ε = {epsilon}", "pgveil", *their_epsilons)
            ratios = []
            for name, sql in peers_queries().items():
                epsilons = {
                    peer: each for peer, each in their_epsilons.items() if (peer, name) not in NOT_PRIVATE
                }
                # One value to an answer needs more answers for a steady median.
                times = peer_runs if KEY_COLUMNS[name] else 7 * peer_runs
                answers = ask(json.dumps({"query": name, "epsilons": epsilons, "runs": times}))
                theirs = {
                    peer: peer_error(steward, sql, KEY_COLUMNS[name], each) for peer, each in answers.items()
                }
                ours = np.median(relative_errors(steward, sql, runs, epsilon))
                show(
                    name,
                    f"{100 * ours:.3g}%",
                    *(f"{100 * theirs[peer]:.3g}%" if peer in theirs else "-" for peer in their_epsilons),
                )
                if theirs:
                    ratios.append(ours / min(theirs.values()))
            if ratios:
                show("pgveil over the better peer, geometric mean", f"{stats.gmean(ratios):.2f}")


def weeks(deployment, runs, **_):
    load_tpch(steward := deployment.steward, 0.1)
    sql = "SELECT date_trunc('week', o_orderdate), count(*) FROM orders GROUP BY 1"
    truth = {
        str(week).encode(): count
        for week, count in steward.execute(f"SELECT w::text, n FROM ({sql}) t(w, n)")
    }
    rows = [
        row
        for answer in many_answers(steward, sql, runs, 0.5)
        for row in noisy_rows(answer)
        if row[0] in truth
    ]
    errors = [abs(int(row[1]) / truth[row[0]] - 1) for row in rows if not figures_in(row, 1)[0].is_rough]
    asked = runs * len(truth)
    show("Weekly orders, ε = 0.5", "weeks listed", "with a figure", "median error")
    show("", *(f"{each:.1%}" for each in (len(rows) / asked, len(errors) / asked, np.median(errors))))


def peer_error(steward, sql, keys, answers):
    """The median relative error over the true groups that were shown, as `relative_errors` has it for us."""

    def key(row):
        """A peer may give a year as 1992, 1992.0 or text."""
        return tuple(str(value).strip().removesuffix(".0") for value in row[:keys])

    truth = {key(row): row[keys:] for row in steward.execute(sql)}
    shown = [row for answer in answers for row in answer if key(row) in truth]
    assert shown, f"a peer showed no true group of {sql}"
    exact = np.array([truth[key(row)] for row in shown], dtype=float)
    noisy = np.array([row[keys:] for row in shown], dtype=float)
    return np.median(np.nan_to_num(abs(noisy / exact - 1), nan=np.inf))


def tails(deployment, runs, data_sets, **_):
    tables = load(deployment.steward, "t", data_sets, 10_000)
    show(
        "10,000 people, ε = 1", "median error", "over the best fixed bound's", "on the worst data set", "NULL"
    )
    for shape in ("mild", "skewed", "wild", "pareto"):
        show(shape, *against_fixed_bounds(deployment.steward, tables, "sum", shape, runs, 1))


def small(deployment, runs, data_sets, **_):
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


def margins(deployment, runs, data_sets, **_):
    steward = deployment.steward
    load(steward, "one", data_sets, 10_000)
    load(steward, "many", data_sets, 10_000, rows_each=3)
    show("10,000 people, ε = 1", "covered", "least", "most", "median margin", "widest")
    for sql, mechanism in MARGINS:
        queries = [sql.format(number) for number in range(data_sets)]
        found = [compare(steward, each, many_answers(steward, each, runs, 1, mechanism)) for each in queries]
        covered = [(abs(errors) <= widths).mean() for _, errors, widths in found]
        shares = np.concatenate([widths / truth for truth, _, widths in found])
        results = np.mean(covered), min(covered), max(covered), np.nanmedian(shares), np.nanmax(shares)
        show(f"{sql.format('')}, {mechanism}", *(f"{each:.1%}" for each in results))


def shapes(deployment, runs, data_sets, **_):
    steward, sizes = deployment.steward, (200, 1000, 10_000, 100_000)
    tables = [load(steward, f"s{people}_", data_sets // (1 + people // 50_000), people) for people in sizes]
    show("Covered, ε = 0.5", *sizes)
    for (name, value), keys in product(SHAPES.items(), ("", "g, ")):
        sql = f"SELECT {keys}sum({value}), avg({value}) FROM {{}}{' GROUP BY 1' if keys else ''}"
        cells = []
        for of_size in tables:
            found = [
                compare(steward, sql.format(t), many_answers(steward, sql.format(t), runs, 0.5))
                for t in of_size
            ]
            _, errors, widths = map(np.concatenate, zip(*found, strict=True))
            covered = (abs(errors) <= widths)[np.isfinite(widths)]
            cells.append(f"{covered.mean():.0%}" if len(covered) >= 50 else "-")
        show(f"{name}{', by group' if keys else ''}", *cells)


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


PARTS = {part.__name__: part for part in (defaults, clinic, peers, weeks, tails, small, margins, shapes)}
CAPS = {"defaults": "100", "clinic": "10"}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--runs", default=101, show_default=True, help="Answers to each query on each data set.")
@click.option("--data-sets", default=10, show_default=True, help="Drawn afresh at random.")
@click.option(
    "--peer-runs", default=15, show_default=True, help="Answers of each other tool to a grouped query."
)
def main(parts, **options):
    with run_source_server() as server:
        for name in parts or PARTS:
            with deploy(server, total_epsilon=CAPS.get(name, "1e22")) as deployment:
                PARTS[name](deployment, **options)


if __name__ == "__main__":
    main()
