"""The examples, run as scripts against the demo with real noise. The steward scores what they print."""

import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize

from support.proxy import deploy

EXAMPLES = Path(__file__).parents[2] / "examples"

LABEL = """id IN (
    SELECT patient_id FROM visits
    WHERE diagnosis IN ('hypertension', 'heart failure', 'type 2 diabetes', 'osteoarthritis'))"""
HELD_OUT = "id % 11 = 0"
NUMBERS = {"age": "2022 - extract(year FROM birth_date)", "bmi": "bmi", "smoker": "smoker::int"}


@pytest.fixture(scope="module")
def clinic(server):
    with deploy(server) as deployed:
        deployed.steward.execute((files("pgveil.sql") / "demo" / "clinic.sql").read_bytes())
        deployed.steward.execute("SELECT pgveil.protect('patients', 'id'), pgveil.hide('patients', 'name')")
        with deployed.serving():
            yield deployed


def run(clinic, script, analyst):
    """What it printed: the SQL by name, and the text after that."""
    paying_in_full = f"{clinic.url(analyst)}?options=-cpgveil.reuse%3Doff"
    command = [sys.executable, EXAMPLES / script, paying_in_full]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=240).stdout
    table, _, rest = output.partition("\n\n")
    return dict(line.split(maxsplit=1) for line in table.splitlines()), rest


def columns(clinic, *expressions):
    """Exact, for every patient. NULL is NaN."""
    rows = clinic.steward.execute(f"SELECT {', '.join(expressions)} FROM patients ORDER BY id").fetchall()
    return np.array(rows, dtype=float).T


def standardised(values):
    centred = np.nan_to_num(values - np.nanmean(values))
    return centred / centred.std()


def exact_predictions(clinic, labels, training):
    """Of a logistic regression that sees the rows, with exact features and every category, run to the end."""
    kinds = [f"insurance IS NOT DISTINCT FROM '{kind}'" for kind in ("public", "employer", "private", "none")]
    numbers = map(standardised, columns(clinic, *NUMBERS.values()))
    everyone = np.column_stack([*numbers, *columns(clinic, "1", *kinds)])
    x, y = everyone[training], labels[training]
    fit = minimize(lambda w: np.mean(np.logaddexp(0, x @ w) - y * (x @ w)), np.zeros(x.shape[1]))
    return everyone @ fit.x > 0


def test_prepared_features_are_filled_standardised_and_pooled(clinic):
    features, _ = run(clinic, "prepare_features.py", clinic.create_analyst(budget="0.6"))
    for name, raw in NUMBERS.items():
        private, exact = columns(clinic, features.pop(name), raw)
        gaps = np.isnan(exact)
        assert not private[gaps].any()
        assert np.corrcoef(private[~gaps], exact[~gaps])[0, 1] == pytest.approx(1)
        assert (private.mean(), private.std()) == pytest.approx((0, 1), abs=0.1)

    tests = {f"insurance={kind}": f"insurance = '{kind}'" for kind in ("employer", "private", "public")}
    tests["insurance=(other)"] = "insurance = 'none' OR insurance IS NULL"
    assert list(features) == list(tests)
    assert (columns(clinic, *features.values()) == np.nan_to_num(columns(clinic, *tests.values()))).all()


def test_private_gradient_descent_is_within_two_points_of_the_exact_model_at_epsilon_1(clinic):
    analyst = clinic.create_analyst(budget="1")
    terms, summary = run(clinic, "logistic_regression.py", analyst)
    predictions, labels, held_out = columns(clinic, f"{' + '.join(terms.values())} > 0", LABEL, HELD_OUT) == 1

    def accuracy(guesses):
        return (guesses == labels)[held_out].mean()

    private, exact = accuracy(predictions), accuracy(exact_predictions(clinic, labels, ~held_out))
    assert exact > max(accuracy(True), accuracy(False)) + 0.1  # There is something to learn.
    assert private > exact - 0.02
    assert float(re.search(r"([\d.]+)%", summary)[1]) / 100 == pytest.approx(private, abs=0.06)

    query = "SELECT epsilon_spent FROM pgveil.budgets WHERE analyst = %s"
    ((spent,),) = clinic.steward.execute(query, [analyst])
    assert 0.9 < spent <= 1
    assert f"epsilon {spent:.2f} of 1" in summary
