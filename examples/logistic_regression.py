"""Learn which of the demo's patients have a condition of old age, by private gradient descent.

    .venv/bin/python examples/logistic_regression.py ANALYST_URL

Preparing the features, training and scoring take 19 statements, which fit into a budget of ε = 1.
"""

import sys

import numpy as np
import psycopg
from numpy.typing import NDArray
from prepare_features import Features, connect, prepare
from psycopg.sql import SQL, Composable, Identifier

FOLDS = 11  # Fold 0 is held out, and each of the others makes one step.
LEARNING_RATE = 3.0
CLIP = 2.0  # The greatest L2 norm of one patient's gradient.

LABEL = SQL("""EXISTS (
    SELECT FROM visits WHERE patient_id = patients.id
    AND diagnosis IN ('hypertension', 'heart failure', 'type 2 diabetes', 'osteoarthritis'))""")

Vector = NDArray[np.float64]


def examples(features: Features, fold: int) -> Composable:
    """A subquery with a row for each patient in the fold: the label `y`, and a column for each feature."""
    columns = SQL(", ").join(SQL("{} AS {}").format(x, Identifier(name)) for name, x in features.items())
    query = SQL("(SELECT {}::int AS y, {} FROM patients WHERE id % {} = {}) AS examples")
    return query.format(LABEL, columns, FOLDS, fold)


def log_odds(features: Features, weights: Vector) -> Composable:
    terms = zip(weights.tolist(), map(Identifier, features), strict=True)
    return SQL(" + ").join(SQL("{}::float8 * {}").format(weight, x) for weight, x in terms)


def gradient(connection: psycopg.Connection, features: Features, weights: Vector, fold: int) -> Vector:
    """Of the log loss, summed over the fold."""
    query = SQL("""
        SELECT pgveil.vector_sum(ARRAY[{entries}], {clip})
        FROM (SELECT *, 1 / (1 + exp(-({log_odds}))) - y AS error FROM {examples}) AS errors""").format(
        entries=SQL(", ").join(SQL("error * {}").format(Identifier(name)) for name in features),
        clip=CLIP,
        log_odds=log_odds(features, weights),
        examples=examples(features, fold),
    )
    ((total,),) = connection.execute(query)
    return np.array(total)


def train(connection: psycopg.Connection, features: Features) -> Vector:
    ((patients,),) = connection.execute("SELECT count(*) FROM patients")
    weights = np.zeros(len(features))
    for fold in range(1, FOLDS):
        weights -= LEARNING_RATE * gradient(connection, features, weights, fold) / (patients / FOLDS)
    return weights


def accuracy(connection: psycopg.Connection, features: Features, weights: Vector) -> float:
    query = SQL("SELECT pgveil.bounded(avg((({} > 0)::int = y)::int), 1) FROM {}")
    ((share,),) = connection.execute(query.format(log_odds(features, weights), examples(features, fold=0)))
    return float(share)


def main(url: str) -> None:
    with connect(url) as connection:
        features = {"intercept": SQL("1"), **prepare(connection)}
        weights = train(connection, features)
        for (name, feature), weight in zip(features.items(), weights, strict=True):
            print(f"{name:20} {weight:+.3f} * {feature.as_string(connection)}")
        print(f"\nAccuracy on held-out patients, with noise: {accuracy(connection, features, weights):.1%}")
        ((spent, limit),) = connection.execute("SELECT epsilon_spent, epsilon_limit FROM pgveil.my_budget")
        print(f"Spent so far: epsilon {spent:.2f} of {limit}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
