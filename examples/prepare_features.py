"""Prepare features of the demo's patients without seeing any one of them.

    .venv/bin/python examples/prepare_features.py ANALYST_URL

A feature is an SQL expression over `patients`. Its constants are private answers, so it can be shared.
"""

import sys

import psycopg
from psycopg.sql import SQL, Composable, Identifier

EPSILON = 0.2  # For each statement.
RARE = 0.1  # Categories with a smaller share of the patients are pooled.

# Each runs from 0 to about this, by common knowledge. Stating it leaves all of a small ε for the figure.
NUMBERS = {
    "age": (SQL("(2022 - date_part('year', birth_date))"), 100),
    "bmi": (SQL("bmi::float8"), 50),
    "smoker": (SQL("smoker::int::float8"), 1),
}

Features = dict[str, Composable]


def connect(url: str) -> psycopg.Connection:
    connection = psycopg.connect(url, autocommit=True)
    connection.execute(SQL("SET pgveil.epsilon = {}").format(EPSILON))
    return connection


def average(connection: psycopg.Connection, value: Composable, bound: float) -> float:
    query = SQL("SELECT pgveil.bounded(avg({}), {}) FROM patients").format(value, bound)
    ((mean,),) = connection.execute(query)
    return float(mean)


def standardised(connection: psycopg.Connection, value: Composable, most: float) -> Composable:
    """With mean 0 and deviation 1, once its gaps are filled with the mean."""
    mean = average(connection, value, most)
    centred = SQL("coalesce({} - {}, 0)").format(value, mean)
    variance = average(connection, SQL("{} ^ 2").format(centred), max(mean, most - mean) ** 2)
    return SQL("{} / {}").format(centred, round(variance**0.5, 4))


def one_hot(connection: psycopg.Connection, name: str) -> Features:
    """A 0 or 1 for each common category, and one for all the rest: rare, withheld or missing."""
    column = Identifier(name)
    counts = connection.execute(SQL("SELECT {}, count(*) FROM patients GROUP BY 1").format(column)).fetchall()
    least = RARE * sum(count for _, count in counts)
    common = sorted(value for value, count in counts if value is not None and count >= least)
    tests = {value: SQL("({} = {}) IS TRUE").format(column, value) for value in common}
    tests["(other)"] = SQL("({} = ANY({})) IS NOT TRUE").format(column, common)
    return {f"{name}={value}": SQL("({})::int").format(test) for value, test in tests.items()}


def prepare(connection: psycopg.Connection) -> Features:
    numbers = {name: standardised(connection, *number) for name, number in NUMBERS.items()}
    return numbers | one_hot(connection, "insurance")


def main(url: str) -> None:
    with connect(url) as connection:
        for name, feature in prepare(connection).items():
            print(f"{name:20} {feature.as_string(connection)}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
