"""Tables of people with values of known shapes, and noisy answers beside the true ones."""

import numpy as np

from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.accountant.mechanisms import noise


def load_people(steward, table, random, people, rows_each=1):
    """Protected, with `rows_each` rows a person on average, eight groups, and values of five shapes."""
    ids = np.repeat(np.arange(people), random.geometric(1 / rows_each, people))
    scale, rows = random.uniform(50, 100), len(ids)
    shapes = {
        "even": random.random(rows),
        "mild": random.lognormal(0, 1, rows),
        "skewed": random.lognormal(0, 1.5, rows),
        "wild": random.lognormal(0, 2, rows),
        "pareto": 1 + random.pareto(2, rows),
    }
    key = "PRIMARY KEY" if rows_each == 1 else ""
    values = ", ".join(f"{name} numeric(12, 2)" for name in shapes)
    steward.execute(f"CREATE TABLE {table} (id int {key}, g int, {values})")
    columns = ids, random.integers(0, 8, rows), *((scale * each).round(2) for each in shapes.values())
    with steward.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row in zip(*(each.tolist() for each in columns), strict=True):
            copy.write_row(row)
    steward.execute("SELECT pgveil.protect(%s, person => 'id')", [table])


def seed_the_noise(monkeypatch, seed):
    """For tests of post-processing, which should be quick and repeatable. Other tests check the samplers."""
    random = np.random.default_rng(seed)
    for name, sample in (("draw", random.normal), ("draw_laplace", random.laplace)):
        monkeypatch.setattr(
            noise, name, lambda n, sample=sample: sample(0, noise.SCALE, n).astype(int).tolist()
        )


def compare(steward, sql, answers):
    """The truth, the errors and the margins, with a row for each group shown. NULL is NaN."""
    outputs = len(answers[0].spec.outputs)
    truth = {
        tuple(str(key).encode() for key in row[:-outputs]): row[-outputs:] for row in steward.execute(sql)
    }
    rows = [row[:-outputs] for answer in answers for row in noisy_rows(answer)]
    rows = [row for row in rows if tuple(row[: -2 * outputs]) in truth]  # A known key may show noise alone.
    noisy = np.array([[float(value or "nan") for value in row[-2 * outputs :]] for row in rows])
    exact = np.array([truth[tuple(row[: -2 * outputs])] for row in rows], dtype=float)
    noisy, exact = noisy.reshape(-1, 2 * outputs), exact.reshape(-1, outputs)
    return exact, noisy[:, :outputs] - exact, noisy[:, outputs:]
