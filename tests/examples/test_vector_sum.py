"""What docs/learning.md says of `pgveil.vector_sum`."""

import numpy as np
import pytest

from support.proxy import deploy, sqlstate

# Team 0 has one row each. Team 1 has ten, and the first five cancel out the others in x.
SCHEMA = """
CREATE TABLE points AS
SELECT pid, pid % 2 AS team, CASE WHEN n <= 5 THEN 3 ELSE -3 END AS x, 4 AS y
FROM generate_series(1, 200) pid, generate_series(1, 1 + pid % 2 * 9) n;
SELECT pgveil.protect('points', person => 'pid');
"""


@pytest.fixture(scope="module")
def site(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


@pytest.fixture
def analyst(site):
    with site.connect(epsilon="1e14") as connection:
        yield connection


@pytest.mark.parametrize(
    ("call", "team", "expected"),
    [
        pytest.param("ARRAY[x, y], 10", 0, [300, 400], id="a shorter vector counts in full"),
        pytest.param("ARRAY[x, y], 1", 0, [60, 80], id="a longer one keeps its direction"),
        pytest.param("ARRAY[x, y], 10", 1, [0, 1000], id="rows are summed before they are scaled"),
        pytest.param("ARRAY[x / 0, y, NULL, 'NaN'::float8], 2", 0, [0, 200, 0, 0], id="NULL adds nothing"),
    ],
)
def test_each_person_s_vector_is_scaled_to_the_clip(analyst, call, team, expected):
    ((total,),) = analyst.execute(f"SELECT pgveil.vector_sum({call}) FROM points WHERE team = {team}")
    assert total == pytest.approx(expected, abs=1e-3)


def test_the_clip_holds_over_all_of_a_person_s_groups(analyst):
    sql = "SELECT pgveil.vector_sum(ARRAY[x, y], 10) FROM points WHERE team = 1 GROUP BY x ORDER BY x"
    totals = np.array([total for (total,) in analyst.execute(sql)])
    assert totals == pytest.approx(np.array([[-600, 800], [600, 800]]) / np.sqrt(2), abs=1e-3)


def test_each_entry_gets_the_noise_that_the_charge_pays_for(site):
    """The deviation of 480 samples has a standard error of 3.2%, so noise that is 30% off fails."""
    sql = "SELECT pgveil.vector_sum(ARRAY[0, 0, 0, 0, 0, 0, 0, 0], 2) FROM points"
    with site.connect(epsilon=0.2) as analyst:
        noise = [analyst.execute(sql).fetchone()[0] for _ in range(60)]
        ledger = "SELECT DISTINCT rho::float8 FROM pgveil.ledger WHERE analyst = %s"
        ((rho,),) = site.steward.execute(ledger, [analyst.info.user])
    assert np.std(noise) == pytest.approx(2 / np.sqrt(2 * rho), rel=0.17)


@pytest.mark.parametrize("call", ["array_fill(1, ARRAY[y]), 1", "ARRAY[x, y], x"])
def test_the_length_and_the_clip_must_be_public(analyst, call):
    assert sqlstate(analyst, f"SELECT pgveil.vector_sum({call}) FROM points") == "0A000"
