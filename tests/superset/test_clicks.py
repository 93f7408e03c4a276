"""The dashboard and then thirty uses of its filter, by an analyst of its own with a default budget."""

import os
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest
from clicks import CLICKS, FILTER_VALUES, Score, statements
from conftest import REPORT
from dashboard import CHARTS, REQUESTS, results


@dataclass(frozen=True)
class Session:
    loads: list  # The exchanges of the first load, and then of each click.
    spent: list  # The share of the budget after each.


@pytest.fixture(scope="module")
def own_analyst(superset, clinic, steward):
    """Behind the same dashboard, since Superset takes a dataset's name only once."""
    path = f"/api/v1/database/{clinic}"
    superset.request("PUT", path, json={"sqlalchemy_uri": steward.create_analyst("clicking", 4)})
    yield
    superset.request("PUT", path, json={"sqlalchemy_uri": os.environ["ANALYST_URL"]})


@pytest.fixture(scope="module")
def session(own_analyst, browser, dashboard, steward, pytestconfig):
    browser.open(dashboard)
    loads, spent, chosen = [browser.exchanges(REQUESTS)], [steward.share_spent("clicking")], []
    for departments in CLICKS:
        browser.toggle([each for each in departments if each not in chosen])
        browser.toggle([each for each in chosen if each not in departments])
        browser.click("[data-test=filter-bar__apply-button]:enabled")
        loads.append(browser.exchanges(len(CHARTS)))
        spent.append(steward.share_spent("clicking"))
        chosen = departments
    shares = ", ".join(f"{spent[at]:.0%} after {at}" for at in (1, 5, 10, 20, len(CLICKS)))
    pytestconfig.stash[REPORT].append(f"The budget spent, by clicks of the filter: {shares}.")
    return Session(loads, spent)


def as_rows(name, result):
    """As its SQL gave them. Superset sends a time in milliseconds, and makes a column of each series."""
    if "time_grain_sqla" not in CHARTS[name]:
        return [tuple(row[column] for column in result["colnames"]) for row in result["data"]]
    rows = []
    for row in result["data"]:
        start = datetime(1970, 1, 1) + timedelta(milliseconds=row["visited_at"])
        for column in row.keys() - {"visited_at"}:
            series = [column.removeprefix("count, ")] if "groupby" in CHARTS[name] else []
            rows.append((start, *series, row[column]))
    return rows


def test_the_replay_has_the_statements_that_superset_sends(session):
    def words(sql):
        return sql.replace(";", "").split()

    assert words(results(session.loads[0])[None]["query"]) == words(FILTER_VALUES)
    for departments, exchanges in zip([[], *CLICKS], session.loads, strict=True):
        # A chart that was refused does not say what it sent.
        sent = results([each for each in exchanges if "result" in each["response"]])
        for name in sent.keys() & CHARTS:
            assert words(sent[name]["query"]) == words(statements(departments)[name])


def test_every_click_is_answered_within_half_of_the_budget(session, steward, pytestconfig):
    scores = defaultdict(Score)
    for exchanges in session.loads[1:]:
        shown = results(exchanges)
        assert set(shown) == set(CHARTS)
        for name, result in shown.items():
            scores[name].add(as_rows(name, result), steward.rows(result["query"]))
    pytestconfig.stash[REPORT] += [f"  {name}: {score}" for name, score in scores.items()]
    assert session.spent[-1] <= 0.5
    assert not [name for name, score in scores.items() if not score.is_useful]
