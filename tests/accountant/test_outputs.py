"""Noisy totals, printed as the aggregates that were asked for."""

import pytest

from pgveil.accountant.estimates.margins import Estimate
from pgveil.accountant.estimates.outputs import GroupEstimates, present
from pgveil.model.release import Mean, Measured


@pytest.mark.parametrize(("people", "is_rough"), [(35, True), (60, False)])
def test_an_average_is_rough_while_noise_could_be_all_of_its_count(people, is_rough):
    total, count = Estimate(600 * people, sigma=500, centre=600), Estimate(people, sigma=10)
    shown = present(Mean(Measured(0, 0), Measured(1, 0)), GroupEstimates(None, [[total], [count]]))
    assert float(shown.value) == 600
    assert float(shown.margin) < 30
    assert shown.is_rough == is_rough
