"""The dashboard, as Chromium loads and draws it."""

import pytest
from dashboard import CHARTS, REQUESTS, add_chart, results


def figures(rows):
    """Each row's number, if it has one, by its labels."""
    return {
        tuple(value for value in row.values() if isinstance(value, str)): sum(
            value for value in row.values() if not isinstance(value, str)
        )
        for row in rows
    }


def big_number(result):
    ((value,),) = (row.values() for row in result["data"])
    return value


def test_adding_the_database_the_datasets_and_the_charts_is_free(first_load):
    assert first_load.charges_before == 0


def test_the_first_load_pays_once_for_each_chart_and_filter(first_load):
    assert set(results(first_load.exchanges)) == {*CHARTS, None}
    assert first_load.charges == len(first_load.exchanges) == REQUESTS


def test_a_second_load_is_free_and_the_same(browser, dashboard, steward, first_load):
    before = steward.charges()
    browser.open(f"{dashboard}?force=true")
    exchanges = browser.exchanges(REQUESTS)
    first, second = results(first_load.exchanges), results(exchanges)
    assert all(
        exchange["request"]["force"] for exchange in exchanges if "name" in exchange["request"]["form_data"]
    )
    assert not any(result["is_cached"] for result in second.values())
    assert steward.charges() == before
    assert {name: second[name]["data"] for name in second} == {name: first[name]["data"] for name in first}


def test_every_chart_is_drawn(browser, dashboard):
    browser.open(dashboard)
    shown = results(browser.exchanges(REQUESTS))
    plots = [name for name, form in CHARTS.items() if form["viz_type"].startswith("echarts")]
    browser.wait(lambda: len(browser.find(".chart-container canvas")) == len(plots))
    patients, billed = browser.texts(".header-line")
    assert patients == f"{big_number(shown['Patients seen in 2024']):,}"
    assert float(billed.strip("$M")) * 1e6 == pytest.approx(big_number(shown["Billed in 2024"]), rel=0.01)
    pivot = shown["Visits by insurance and site"]["data"]
    assert sorted(browser.texts(".pvtVal")) == sorted(f"{row['count']:,}" for row in pivot)


@pytest.mark.parametrize("name", [*CHARTS, None], ids=[*CHARTS, "the filter"])
def test_without_noise_a_charts_answer_is_postgresqls(superset, steward, first_load, noiseless, direct, name):
    result = results(first_load.exchanges)[name]
    # SQL Lab would put its own LIMIT in place of the chart's.
    sql = f"SELECT * FROM ({result['query'].strip().removesuffix(';')}) AS chart"
    answer, truth = (figures(superset.sql_lab(database, sql)) for database in (noiseless, direct))
    assert answer == pytest.approx(truth, rel=1e-6)
    # The running quarter may have too few visits yet.
    quarter = steward.value("SELECT date_trunc('quarter', now())::date::text")
    needed = [labels for labels in truth if not any(label.startswith(quarter) for label in labels)]
    assert len(truth) >= result["sql_rowcount"] >= len(needed) > 0, (
        "with the default noise, a group was withheld"
    )


@pytest.mark.parametrize(("name", "tolerance"), [("Patients seen in 2024", 0.01), ("Billed in 2024", 0.2)])
def test_a_big_number_is_near_the_truth(steward, first_load, name, tolerance):
    result = results(first_load.exchanges)[name]
    assert big_number(result) == pytest.approx(float(steward.value(result["query"])), rel=tolerance)


def test_choosing_a_department_pays_at_most_once_for_each_chart(browser, dashboard, steward):
    browser.open(dashboard)
    browser.exchanges(REQUESTS)
    before = steward.charges()
    browser.toggle(["cardiology"])
    browser.click("[data-test=filter-bar__apply-button]:enabled")
    filtered = results(browser.exchanges(len(CHARTS)))
    assert set(filtered) == set(CHARTS)
    assert 0 < steward.charges() - before <= len(CHARTS)
    truth = steward.value("""
        SELECT count(DISTINCT patient_id) FROM visits
        WHERE department = 'cardiology' AND extract(year FROM visited_at) = 2024
    """)
    assert big_number(filtered["Patients seen in 2024"]) == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize(
    "form",
    [
        {"viz_type": "table", "query_mode": "raw", "all_columns": ["department", "cost"]},
        {"viz_type": "histogram_v2", "column": "cost", "bins": 10},
    ],
    ids=lambda form: form["viz_type"],
)
def test_a_chart_of_raw_rows_shows_the_refusal_and_is_free(superset, browser, datasets, steward, form):
    before = steward.charges()
    chart = add_chart(superset, datasets, form["viz_type"], form | {"dataset": "visits"})
    browser.open(f"/explore/?slice_id={chart}")
    browser.wait(lambda: 'rows of "visits" are private' in "".join(browser.texts("[role=alert]")))
    assert steward.charges() == before


def test_a_bar_chart_of_bins_stands_in_for_a_histogram(superset, browser, datasets, steward):
    bins = "floor(cost / 100)::int * 100"  # Superset cannot sort an axis of numerics with a NULL.
    axis = {"expressionType": "SQL", "label": "bin", "sqlExpression": bins}
    form = {"dataset": "visits", "viz_type": "echarts_timeseries_bar", "x_axis": axis, "metrics": ["count"]}
    browser.open(f"/explore/?slice_id={add_chart(superset, datasets, 'bins', form)}")
    (result,) = results(browser.exchanges(1)).values()
    shown = {row["bin"]: row["count"] for row in result["data"]}
    for start, count in steward.rows(f"SELECT {bins}, count(*) FROM visits WHERE cost < 300 GROUP BY 1"):
        assert shown[start] == pytest.approx(count, rel=0.2)
