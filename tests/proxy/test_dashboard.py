"""A small form of benchmarks/dashboard.py: a few mornings of a dashboard that is planned to last a year."""

import pytest

from support.dashboard import run_dashboard
from support.events import chart
from support.proxy import deploy

CHARTS = [chart("count(DISTINCT person)", "device"), chart("count(*)", "")]


@pytest.mark.parametrize("budget_period", [None, "1 month"])
def test_the_plans_settings_give_good_figures_that_are_never_restated(server, budget_period):
    with deploy(server, total_epsilon=10) as site:
        record = run_dashboard(site, 4, budget_period, CHARTS, joining=340, planned_days=200)
    assert record.restated == 0
    assert record.hidden.total() < len(record.errors) / 10
    assert record.median_error < 0.1  # It is about 5%, since most figures are from the first load.
    assert 0 < record.spent < 0.1
