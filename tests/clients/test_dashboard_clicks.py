"""What Superset sends for the demo's dashboard and thirty uses of its filter, on one default budget."""

from collections import defaultdict
from functools import cache
from importlib.resources import files

import pytest
from superset.clicks import CLICKS, FILTER_VALUES, Score, statements

from support.proxy import deploy

POLICY = """
SELECT pgveil.protect('patients', 'id'), pgveil.expose('clinics'), pgveil.set_time('visits', 'visited_at')"""


@pytest.fixture
def clinic(server):
    """Without the recent years, so that its rows are the same on every day."""
    with deploy(server, total_epsilon="10") as deployed:
        deployed.steward.execute((files("pgveil.sql") / "demo" / "clinic.sql").read_bytes())
        deployed.steward.execute(POLICY)
        with deployed.serving():
            yield deployed


def test_every_click_is_answered_within_half_of_the_budget(clinic):
    truth, scores = cache(lambda sql: clinic.steward.execute(sql).fetchall()), defaultdict(Score)
    with clinic.connect(clinic.create_analyst(budget="4"), options="") as analyst:
        assert analyst.execute(FILTER_VALUES).fetchall() == truth(FILTER_VALUES)
        for departments in [[], *CLICKS]:
            for name, sql in statements(departments).items():
                scores[name].add(analyst.execute(sql).fetchall(), truth(sql))
    ((spent,),) = clinic.steward.execute("SELECT rho_spent / rho_limit FROM pgveil.budgets")
    assert spent <= 0.5
    assert not {name: str(score) for name, score in scores.items() if not score.is_useful}
