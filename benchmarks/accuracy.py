"""Measure what to expect at each ε, on the demo's clinic under the default k and δ."""

import re
import statistics
import sys
from importlib.resources import files
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import deploy
from support.source import run_source_server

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


def median_error(analyst, truth, sql, runs):
    """NULL counts as an error of 100%."""
    error = statistics.median(abs((analyst.execute(sql).fetchone()[0] or 0) - truth) for _ in range(runs))
    return f"{error:,.4g} ({error / truth:.2%})"


def threshold(analyst, sql):
    analyst.execute(sql)
    return re.search(r"needs about ([\d,]+)", analyst.notices[-1])[1]


@click.command(help=__doc__)
@click.option("--runs", default=101, show_default=True)
def main(runs):
    with run_source_server() as server, deploy(server, total_epsilon="10") as deployment:
        steward = deployment.steward
        steward.execute((files("pgveil.sql") / "demo" / "clinic.sql").read_bytes())
        steward.execute("SELECT pgveil.protect('patients', person => 'id')")
        with deployment.serving():
            analysts = [deployment.connect(deployment.create_analyst("10"), each) for each in EPSILONS]
            print(" | ".join(["ε", *EPSILONS]))
            # Under the default cap, since a statement's δ is its share of what the cap has left.
            for name, sql in THRESHOLDS.items():
                print(" | ".join([name, *(threshold(analyst, sql) for analyst in analysts)]))
            steward.execute("SELECT pgveil.configure('total_epsilon', '1e6')")
            steward.execute("SELECT pgveil.set_budget(analyst, 1e6) FROM pgveil.budgets")
            for name, sql in ERRORS.items():
                (truth,) = steward.execute(sql).fetchone()
                errors = (median_error(analyst, truth, sql, runs) for analyst in analysts)
                print(" | ".join([f"{name} ({truth:,.1f})", *errors]), flush=True)
            for analyst in analysts:
                analyst.close()


if __name__ == "__main__":
    main()
