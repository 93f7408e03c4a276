"""The dashboard under test: two datasets, six charts and a filter, as Superset's editor saves them."""

import json

DATASETS = {
    "visits": None,
    "patient_visits": """
        SELECT v.visited_at, v.department, v.cost, p.insurance, c.kind AS site
        FROM visits v JOIN patients p ON p.id = v.patient_id JOIN clinics c ON c.id = v.clinic_id
    """,
}


def metric(label, aggregate, column):
    return {
        "expressionType": "SIMPLE",
        "aggregate": aggregate,
        "column": {"column_name": column},
        "label": label,
        "hasCustomLabel": True,
    }


def where(column, operator, value=None):
    return {
        "expressionType": "SIMPLE",
        "clause": "WHERE",
        "subject": column,
        "operator": operator,
        "comparator": value,
    }


IN_2024 = where("visited_at", "TEMPORAL_RANGE", "2024-01-01 : 2025-01-01")
CHARTS = {
    "Patients seen in 2024": {
        "dataset": "visits",
        "viz_type": "big_number_total",
        "metric": metric("Patients", "COUNT_DISTINCT", "patient_id"),
        "adhoc_filters": [IN_2024],
        "y_axis_format": ",d",
    },
    "Billed in 2024": {
        "dataset": "visits",
        "viz_type": "big_number_total",
        "metric": metric("Billed", "SUM", "cost"),
        "adhoc_filters": [IN_2024],
        "y_axis_format": "$.3s",
    },
    "Visits by month": {
        "dataset": "visits",
        "viz_type": "echarts_timeseries_line",
        "x_axis": "visited_at",
        "time_grain_sqla": "P1M",
        "metrics": ["count"],
        "adhoc_filters": [where("visited_at", "TEMPORAL_RANGE", "2022-01-01 : 2025-01-01")],
        "show_legend": False,
        "x_axis_time_format": "%b %y",
        "xAxisLabelRotation": 45,
    },
    "Commonest diagnoses": {
        "dataset": "visits",
        "viz_type": "echarts_timeseries_bar",
        "x_axis": "diagnosis",
        "metrics": [metric("Patients", "COUNT_DISTINCT", "patient_id")],
        "adhoc_filters": [where("diagnosis", "IS NOT NULL")],
        "row_limit": 6,
        "orientation": "horizontal",
        "x_axis_sort": "Patients",
        "x_axis_sort_asc": True,
        "show_legend": False,
    },
    "Top three departments": {
        "dataset": "visits",
        "viz_type": "echarts_timeseries_line",
        "x_axis": "visited_at",
        "time_grain_sqla": "P3M",
        "metrics": ["count"],
        "groupby": ["department"],
        "limit": 3,
        "order_desc": True,
        "legendType": "plain",
        "x_axis_time_format": "%b %y",
        "xAxisLabelRotation": 45,
        "adhoc_filters": [where("duration_minutes", ">=", 10)],
    },
    "Visits by insurance and site": {
        "dataset": "patient_visits",
        "viz_type": "pivot_table_v2",
        "groupbyRows": ["insurance"],
        "groupbyColumns": ["site"],
        "metrics": ["count"],
        "adhoc_filters": [where("insurance", "IN", ["public", "employer", "private"])],
        "aggregateFunction": "Sum",
        "valueFormat": ",d",
    },
}
# Each chart's width, out of twelve, row by row.
WIDTHS = ((3, 3, 6), (4, 4, 4))
# The filter asks for its list of values too.
REQUESTS = len(CHARTS) + 1


def results(exchanges):
    """By the chart's name, or by None for the filter's list of values."""
    found = {}
    for exchange in exchanges:
        assert "result" in exchange["response"], exchange["response"]
        (found[exchange["request"]["form_data"].get("name")],) = exchange["response"]["result"]
    return found


def add_datasets(superset, database):
    return {name: superset.add_dataset(database, name, sql) for name, sql in DATASETS.items()}


def add_dashboard(superset, datasets):
    """Returns its path."""
    dashboard = superset.post("dashboard/", dashboard_title="Clinic", published=True)["id"]
    charts = [add_chart(superset, datasets, name, form, [dashboard]) for name, form in CHARTS.items()]
    settings = {
        "positions": _layout(charts),
        "native_filter_configuration": [_department_filter(datasets)],
        "filter_bar_orientation": "HORIZONTAL",
    }
    superset.request("PUT", f"/api/v1/dashboard/{dashboard}", json={"json_metadata": json.dumps(settings)})
    return f"/superset/dashboard/{dashboard}/"


def add_chart(superset, datasets, name, form, dashboards=()):
    dataset = datasets[form["dataset"]]
    return superset.post(
        "chart/",
        slice_name=name,
        viz_type=form["viz_type"],
        datasource_id=dataset,
        datasource_type="table",
        dashboards=dashboards,
        # The page repeats `name` in its requests, which is how the tests tell them apart.
        params=json.dumps(form | {"name": name, "datasource": f"{dataset}__table"}),
    )["id"]


def _department_filter(datasets):
    return {
        "id": "NATIVE_FILTER-department",
        "type": "NATIVE_FILTER",
        "name": "Department",
        "filterType": "filter_select",
        "targets": [{"datasetId": datasets["visits"], "column": {"name": "department"}}],
        "controlValues": {"multiSelect": True},
        "defaultDataMask": {"extraFormData": {}, "filterState": {}},
        "cascadeParentIds": [],
        "scope": {"rootPath": ["ROOT_ID"], "excluded": []},
    }


def _layout(charts):
    layout = {"DASHBOARD_VERSION_KEY": "v2"}

    def place(kind, key, parents, **meta):
        layout[key] = {"type": kind, "id": key, "parents": parents, "children": [], "meta": meta}
        if parents:
            layout[parents[-1]]["children"].append(key)
        return [*parents, key]

    grid = place("GRID", "GRID_ID", place("ROOT", "ROOT_ID", []))
    remaining = iter(charts)
    for number, widths in enumerate(WIDTHS):
        row = place("ROW", f"ROW-{number}", grid, background="BACKGROUND_TRANSPARENT")
        for width, chart in zip(widths, remaining, strict=False):
            place("CHART", f"CHART-{chart}", row, chartId=chart, width=width, height=30 + 8 * number)
    return layout
