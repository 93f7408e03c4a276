"""What Superset sends for the demo's dashboard and thirty uses of its filter, on one default budget."""

from collections import defaultdict
from functools import cache
from importlib.resources import files
from statistics import mean

import pytest
from superset.clicks import CLICKS, FILTER_VALUES, Score, statements

from support.proxy import deploy

MOST_RUNS = 6
POLICY = """
SELECT pgveil.protect('patients', 'id'), pgveil.expose('clinics'), pgveil.set_time('visits', 'visited_at')"""


@pytest.fixture
def clinic(server):
    """Without the recent years, so that its rows are the same on every day."""
    with deploy(server, total_epsilon="100") as deployed:
        deployed.steward.execute((files("pgveil.sql") / "demo" / "clinic.sql").read_bytes())
        deployed.steward.execute(POLICY)
        with deployed.serving():
            yield deployed


def click_through(clinic, truth, scores):
    """As a new analyst, with nothing stored. Returns the part of the budget that it took."""
    clinic.steward.execute("SELECT pgveil.forget_answers()")
    name = clinic.create_analyst(budget="4")
    with clinic.connect(name, options="") as analyst:
        assert analyst.execute(FILTER_VALUES).fetchall() == truth(FILTER_VALUES)
        for departments in [[], *CLICKS]:
            for chart, sql in statements(departments).items():
                scores[chart].add(analyst.execute(sql).fetchall(), truth(sql))
    spent = "SELECT rho_spent / rho_limit FROM pgveil.budgets WHERE analyst = %s"
    return clinic.steward.execute(spent, [name]).fetchone()[0]


def test_every_click_is_answered_within_half_of_the_budget(clinic):
    """Noise takes about one run in five past a limit. Then more are run, and all are judged together."""
    truth, scores = cache(lambda sql: clinic.steward.execute(sql).fetchall()), defaultdict(Score)
    spent = []
    for _ in range(MOST_RUNS):
        spent.append(click_through(clinic, truth, scores))
        poor = {chart: str(score) for chart, score in scores.items() if not score.is_useful}
        if mean(spent) <= 0.5 and not poor:
            break
    assert mean(spent) <= 0.5, spent
    assert not poor
