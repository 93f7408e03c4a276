"""Read a query's exact totals once, and have the accountant release them many times."""

from fractions import Fraction

import numpy as np

from pgveil.accountant import noise
from pgveil.accountant.calibration import Cost, calibrate
from pgveil.accountant.release import release
from pgveil.model.release import Mechanism
from support.neighbours import compile_releases


def seed_the_noise(monkeypatch, seed):
    """For tests of post-processing, which should be quick and repeatable. Other tests check the samplers."""
    random = np.random.default_rng(seed)
    for name, sample in (("draw", random.normal), ("draw_laplace", random.laplace)):
        monkeypatch.setattr(
            noise, name, lambda n, sample=sample: sample(0, noise.SCALE, n).astype(int).tolist()
        )


def replay(steward, sql, runs, epsilon=1, mechanism=Mechanism.GAUSSIAN):
    """The answers to the query's last release. Earlier ones, such as a variance's centre, are drawn once."""
    (rho,) = steward.execute("SELECT pgveil.rho(%s::numeric, 1e-6)", [epsilon]).fetchone()
    queries, inputs = compile_releases(steward, sql, 5, mechanism=mechanism), {}
    shares = sum(each.release.share for each in queries)
    for at, bounded in enumerate(queries):
        exact = bounded.totals(steward.execute(bounded.sql(inputs)))
        exact.groups.sort(key=lambda group: group.key)  # So that a seed means the same under any plan.
        cost = Cost(Fraction(rho) * bounded.release.share / shares, Fraction(1, 10**8))
        mechanisms = calibrate(bounded.spec, cost)
        answers = [
            release(bounded.spec, mechanisms, exact) for _ in range(runs if bounded is queries[-1] else 1)
        ]
        inputs[at] = answers[0].rows
    return answers


def errors_and_margins(steward, sql, answers):
    """Two arrays, with a row for each released group and a column for each figure. NULL is NaN."""
    figures = len(answers[0].spec.figures)
    truth = {
        tuple(str(key).encode() for key in row[:-figures]): row[-figures:] for row in steward.execute(sql)
    }
    rows = [row for answer in answers for row in answer.rows]
    noisy = np.array([[float(value or "nan") for value in row[-2 * figures :]] for row in rows])
    exact = np.array([truth[tuple(row[: -2 * figures])] for row in rows], dtype=float)
    return noisy[:, :figures] - exact, noisy[:, figures:]
