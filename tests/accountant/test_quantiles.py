"""Quantiles, extremes and distinct counts at the default ε: the real SQL's totals, with seeded noise."""

import numpy as np
import pytest

from pgveil.accountant.estimates.rows import figures_in, noisy_rows
from support.accuracy import seed_the_noise
from support.engine import many_answers
from support.proxy import deploy

PEOPLE, RUNS = 6000, 100
DISC = "percentile_disc({}) WITHIN GROUP (ORDER BY {})"
COLUMNS = """skewed numeric(12, 2), few int, humps float8, zeros numeric(12, 2), signed float8, epoch int8,
             tied float8, country int, own int"""


def load(steward, table, random, rows_each):
    ids = np.repeat(np.arange(len(rows_each)), rows_each)
    normal, even = random.normal(size=len(ids)), random.random(len(ids))
    columns = [
        ids,
        np.exp(4 + normal).round(2),
        (5 * even**2).astype(int),
        np.where(even < 0.45, 10 + normal, 1000 + 50 * normal),
        np.where(even < 0.85, 0, np.exp(3 + normal).round(2)),
        100 * normal,
        (1.71e9 + 342_000 * even).astype(int),
        np.exp(normal / 2) * rows_each[ids],  # The more rows someone has, the larger their values.
        (6 * even**2).astype(int),
        np.arange(len(ids)),
    ]
    steward.execute(
        f"CREATE TABLE {table} (id int {'PRIMARY KEY' if max(rows_each) == 1 else ''}, {COLUMNS})"
    )
    with steward.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row in zip(*(each.tolist() for each in columns), strict=True):
            copy.write_row(row)
    steward.execute("SELECT pgveil.protect(%s, person => 'id')", [table])


@pytest.fixture(scope="module")
def steward(server):
    random = np.random.default_rng(7)
    with deploy(server) as deployed:
        load(deployed.steward, "one", random, np.ones(PEOPLE, int))
        load(deployed.steward, "many", random, random.geometric(1 / 4, PEOPLE))
        yield deployed.steward


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    seed_the_noise(monkeypatch, 1)


def ask(steward, sql, runs=RUNS):
    """The values, margins and roughness, each by row and output. NULL is NaN."""
    answers = many_answers(steward, sql, runs, epsilon=0.5)
    rows = [figures_in(row, len(each.spec.outputs)) for each in answers for row in noisy_rows(each)]
    figures = [[(float(v or "nan"), float(m or "nan"), rough) for v, m, rough in row] for row in rows]
    values, margins, rough = np.transpose(figures, (2, 0, 1))
    return values, margins, rough.astype(bool)


def truth(steward, sql):
    return np.array(steward.execute(sql).fetchone(), float)


@pytest.mark.parametrize("table", ["one", "many"])
@pytest.mark.parametrize("column", ["skewed", "few", "humps", "zeros", "signed", "epoch", "tied"])
def test_margins_cover_on_each_shape_and_the_median_is_shown(steward, table, column):
    sql = f"SELECT {DISC.format(0.5, column)}, {DISC.format(0.9, column)} FROM {table}"
    values, margins, rough = ask(steward, sql, 60)
    assert (abs(values - truth(steward, sql)) <= margins).mean() >= 0.93
    # Two medians lie so near a gap that their margins reach across it, in 40% and 15% of answers.
    assert rough[:, 0].mean() < {("many", "humps"): 0.6, ("many", "few"): 0.3}.get((table, column), 0.15)


def test_a_tail_is_found_where_it_is_and_not_further_in(steward):
    sql = f"SELECT {DISC.format(0.95, 'skewed')} FROM one"
    values, _, rough = ask(steward, sql)
    assert (~rough & (abs(values / truth(steward, sql) - 1) < 0.1)).mean() > 0.9


def test_a_fraction_too_near_the_end_is_null_and_rough(steward):
    values, _, rough = ask(steward, f"SELECT {DISC.format(0.999, 'skewed')} FROM one", 20)
    assert np.isnan(values).all()
    assert rough.all()


@pytest.mark.parametrize("column", ["skewed", "signed", "epoch"])
@pytest.mark.parametrize(("end", "sign"), [("max", 1), ("min", -1)])
def test_few_people_lie_beyond_an_extreme_however_many_rows_they_have(steward, end, sign, column):
    own = sign * np.array(steward.execute(f"SELECT {end}({column}) FROM many GROUP BY id").fetchall(), float)
    values, _, rough = ask(steward, f"SELECT {end}({column}) FROM many", 50)
    beyond = (own > sign * values.T).sum(axis=0)
    assert np.quantile(beyond, 0.05) > 20
    assert np.quantile(beyond, 0.85) < 200
    assert not rough.any()


def test_an_extreme_that_a_crowd_shares_is_exact(steward):
    values, _, _ = ask(steward, "SELECT max(few), min(zeros) FROM one", 30)
    assert (values == [4, 0]).all()


def test_an_extreme_of_a_small_group_is_rough(steward):
    assert ask(steward, "SELECT max(skewed) FROM one WHERE id < 600", 20)[2].all()


def test_figures_of_the_same_values_are_in_order_and_within_the_declared_range(steward):
    steward.execute("CREATE TABLE ranged AS SELECT id, signed FROM one")
    steward.execute("SELECT pgveil.protect('ranged', person => 'id')")
    steward.execute(
        "SELECT pgveil.set_range('ranged', 'signed', -3.5, 170), pgveil.set_row_limit('ranged', 1)"
    )
    quantiles = ", ".join(DISC.format(fraction, "signed") for fraction in (0.7, 0.701, 0.93))
    values, _, rough = ask(steward, f"SELECT min(signed), {quantiles}, max(signed) FROM ranged", 50)
    assert rough.mean() < 0.2
    assert all(
        (np.diff([-3.5, *row[~blank], 170]) >= 0).all() for row, blank in zip(values, rough, strict=True)
    )


@pytest.mark.parametrize("table", ["one", "many"])
def test_a_few_common_values_are_counted_exactly(steward, table):
    values, _, rough = ask(steward, f"SELECT count(DISTINCT country) FROM {table}")
    assert (~rough & (values == 6)).mean() >= 0.95


@pytest.mark.parametrize("rare", [0, 15, 200, PEOPLE])
def test_rare_values_beside_common_ones_are_counted_or_lie_within_the_margin(steward, rare):
    sql = f"SELECT count(DISTINCT CASE WHEN id < {rare} THEN -1 - own ELSE country END) FROM one"
    values, margins, _ = ask(steward, sql)
    errors = abs(values - truth(steward, sql))
    assert (errors <= margins).mean() >= 0.9
    assert np.median(errors) <= 15
