"""The usefulness score counts what it says, and its workload fits its data."""

import runpy
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

from support.proxy import deploy

usefulness = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/usefulness.py")))


def test_a_figure_is_good_misleading_or_neither():
    truth = [("a", 100, -100), ("b", 100, timedelta(days=2)), ("c", 100, 0), ("d", 100, None)]
    answer = [("b", 130, timedelta(days=4)), ("a", 109, 100), ("c", None, 5)]
    found = [(each.is_within(0.1), each.is_misleading) for each in usefulness.figures(truth, answer, 1)]
    good, misleading, neither = (True, False), (False, True), (False, False)
    assert found == [good, misleading, neither, misleading, neither, neither]


def test_the_truth_gets_a_full_score(server):
    asked = usefulness.statements()
    assert len(asked) == usefulness.QUERIES.read_text().count(";")
    with deploy(server) as shop:
        shop.steward.execute(usefulness.DATA.read_text())
        summary = usefulness.score(shop.steward, shop.steward, asked[::10])
    assert summary.startswith("11.0 useful answers of 11 statements, 11 answered. 0 of")
