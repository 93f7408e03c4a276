"""Browsing, datasets and SQL Lab, through the requests that Superset's pages make."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from api import Refused

PRIVATE = r"(?s)rows of .*visits.* are private.*Ask for aggregates"


@pytest.fixture
def free(steward):
    before = steward.charges()
    yield
    assert steward.charges() == before


def test_browsing_shows_tables_visible_columns_foreign_keys_and_comments(superset, clinic, steward, free):
    assert "public" in superset.get(f"database/{clinic}/schemas/")["result"]
    tables = superset.get(f"database/{clinic}/tables/", q="(schema_name:public)")["result"]
    assert {table["value"] for table in tables} == {"clinics", "patients", "prescriptions", "visits"}
    patients, visits = (
        superset.get(f"database/{clinic}/table_metadata/", schema="public", name=name)
        for name in ("patients", "visits")
    )
    columns = steward.rows(
        "SELECT attname FROM pg_attribute WHERE attrelid = 'patients'::regclass AND attnum > 0"
    )
    assert {name for (name,) in columns} ^ {column["name"] for column in patients["columns"]} == {"name"}
    assert patients["comment"] == steward.value("SELECT obj_description('patients'::regclass)")
    assert {key["referred_table"] for key in visits["foreignKeys"]} == {"clinics", "patients"}


def test_a_virtual_dataset_of_private_rows_learns_its_columns(superset, datasets):
    columns = superset.get(f"dataset/{datasets['patient_visits']}")["result"]["columns"]
    assert {column["column_name"]: column["type"] for column in columns} == {
        "visited_at": "DATETIME",
        "department": "STRING",
        "cost": "DECIMAL",
        "insurance": "STRING",
        "site": "STRING",
    }


def test_saving_a_virtual_dataset_that_aggregates_is_one_charge(superset, clinic, steward):
    # Superset runs it twice.
    before = steward.charges()
    superset.add_dataset(clinic, "by_city", "SELECT city, count(*) AS patients FROM patients GROUP BY 1")
    assert steward.charges() - before == 1


def test_suggested_values_leave_out_rare_ones(superset, datasets, steward):
    values = set(superset.get(f"datasource/table/{datasets['visits']}/column/diagnosis/values/")["result"])
    patients = dict(steward.rows("SELECT diagnosis, count(DISTINCT patient_id) FROM visits GROUP BY 1"))
    assert {diagnosis for diagnosis in patients if patients[diagnosis] > 1000} <= values
    assert min(patients[diagnosis] for diagnosis in values) > 5 > min(patients.values())


def test_samples_and_drill_to_detail_are_refused_after_paying_for_a_count(superset, datasets, steward):
    before = steward.charges()
    source = {"datasource_type": "table", "datasource_id": datasets["visits"]}
    for body in ({}, {"filters": [{"col": "department", "op": "==", "val": "oncology"}]}):
        with pytest.raises(Refused, match=PRIVATE):
            superset.request("POST", "/datasource/samples", params=source, json=body)
    assert steward.charges() - before == 2


def test_sql_lab_answers_an_aggregate_for_one_charge(superset, clinic, steward):
    sql, before = "SELECT sex, avg(bmi::float8) FROM patients GROUP BY 1", steward.charges()
    answer = {row["sex"]: row["avg"] for row in superset.sql_lab(clinic, sql)}
    assert answer == pytest.approx(dict(steward.rows(sql)), rel=0.02)
    assert steward.charges() - before == 1


def test_sql_lab_keeps_a_setting_for_one_run(superset, clinic, steward):
    superset.sql_lab(clinic, "SET pgveil.epsilon = 1; SELECT count(*) FROM patients WHERE smoker")
    superset.sql_lab(clinic, "SELECT count(*) FROM patients WHERE NOT smoker")
    (ceiling, cost), (raised, raised_cost) = steward.rows(
        "SELECT ceiling_rho, rho FROM pgveil.statements ORDER BY id DESC LIMIT 2"
    )
    assert raised_cost == raised > ceiling > cost
    assert ceiling == steward.value("SELECT ceiling_rho FROM pgveil.statements WHERE id = 1")


def test_sql_lab_shows_public_rows_plans_and_the_budget(superset, clinic, direct, steward, free):
    public = "SELECT * FROM clinics ORDER BY id"
    assert superset.sql_lab(clinic, public) == superset.sql_lab(direct, public)
    assert "epsilon 0.5" in str(superset.sql_lab(clinic, "EXPLAIN SELECT avg(bmi) FROM patients"))
    (budget,) = superset.sql_lab(clinic, "SELECT * FROM pgveil.my_budget")
    spent = steward.value("SELECT epsilon_spent FROM pgveil.budgets WHERE analyst = 'ana'")
    assert budget["epsilon_spent"] == pytest.approx(float(spent))


def test_sql_lab_refuses_the_preview_of_a_private_table(superset, clinic, free):
    preview = superset.get(f"database/{clinic}/table_metadata/", schema="public", name="visits")["selectStar"]
    with pytest.raises(Refused, match=PRIVATE):
        superset.sql_lab(clinic, preview)


def test_sql_lab_says_when_the_budget_is_too_small(superset, clinic, free):
    with pytest.raises(Refused, match="budget"):
        superset.sql_lab(clinic, "SET pgveil.epsilon = 5; SELECT avg(days_supply) FROM prescriptions")


def test_sql_labs_stop_button_ends_the_query_on_the_source(superset, clinic, steward):
    def await_blocked_queries(count):
        deadline = time.monotonic() + 20
        while steward.value("SELECT count(*) FROM pg_locks WHERE NOT granted") != count:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with ThreadPoolExecutor() as pool, steward.connection:  # One transaction, which holds the lock.
        steward.connection.cursor().execute("LOCK prescriptions")
        pool.submit(superset.sql_lab, clinic, "SELECT count(*) FROM prescriptions", client_id="blocked")
        await_blocked_queries(1)
        superset.post("query/stop", client_id="blocked")
        await_blocked_queries(0)
