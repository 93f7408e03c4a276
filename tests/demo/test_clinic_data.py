"""The demo's data has the features of real data that the demo is there to show."""

from contextlib import contextmanager
from datetime import timedelta
from importlib.resources import files

import pytest

TABLES = ["clinics", "patients", "prescriptions", "visits"]


@contextmanager
def load_clinic(server, *settings):
    with server.database() as name, server.connect(name) as connection:
        for setting in settings:
            connection.execute(f"SET {setting}")
        connection.execute(files("pgveil.sql").joinpath("demo/clinic.sql").read_text())
        yield connection


@pytest.fixture(scope="module")
def clinic(server):
    with load_clinic(server) as connection:
        yield connection


def column(connection, query):
    return [value for (value,) in connection.execute(query)]


def digests(connection, last_ids=None):
    query = "SELECT md5(string_agg(t::text, '' ORDER BY id)) FROM {} AS t WHERE id <= {}"
    return [column(connection, query.format(table, (last_ids or {}).get(table, "id"))) for table in TABLES]


def test_two_loads_give_the_same_data_whatever_the_plan_or_time_zone(server, clinic):
    with load_clinic(server, "enable_hashjoin = off", "timezone = 'Asia/Tokyo'") as again:
        assert digests(again) == digests(clinic)


def test_only_the_four_tables_are_left(clinic):
    assert column(clinic, "SELECT relname FROM pg_stat_user_tables ORDER BY 1") == TABLES


def test_foreign_keys_lead_from_prescriptions_to_patients(clinic):
    keys = "SELECT conrelid::regclass::text, confrelid::regclass::text FROM pg_constraint WHERE contype = 'f'"
    assert set(clinic.execute(keys)) == {
        ("prescriptions", "visits"),
        ("visits", "patients"),
        ("visits", "clinics"),
    }


def test_visits_per_patient_are_skewed(clinic):
    visits = column(
        clinic,
        "SELECT count(v.id) FROM patients p LEFT JOIN visits v ON patient_id = p.id GROUP BY p.id ORDER BY 1",
    )
    assert len(visits) == 50_000
    assert visits[0] == 0
    assert 1 <= visits[len(visits) // 2] <= 5
    assert visits[-1] > 100


def test_costs_have_a_heavy_tail_and_nulls(clinic):
    median, highest, missing = clinic.execute(
        "SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY cost), max(cost), count(*) - count(cost)"
        " FROM visits"
    ).fetchone()
    assert highest > 100 * median
    assert missing > 0


def test_some_diagnoses_are_rare(clinic):
    patients = column(clinic, "SELECT count(DISTINCT patient_id) FROM visits GROUP BY diagnosis ORDER BY 1")
    assert patients[:7] == [1, 2, 3, 4, 24, 36, 60]


def test_diagnoses_follow_season_and_age(clinic):
    month = "SELECT diagnosis, mode() WITHIN GROUP (ORDER BY date_part('month', visited_at)) FROM visits"
    busiest = dict(clinic.execute(f"{month} GROUP BY 1").fetchall())
    assert (busiest["influenza"], busiest["hay fever"]) == (1, 5)
    ages = dict(
        clinic.execute(
            "SELECT diagnosis, avg(visited_at::date - birth_date) / 365"
            " FROM visits JOIN patients ON patients.id = patient_id GROUP BY 1"
        ).fetchall()
    )
    assert ages["ear infection"] < 15
    assert ages["heart failure"] > 65


def test_the_recent_years_run_until_now_like_the_first_three_and_leave_those_alone(clinic):
    last_ids = {table: column(clinic, f"SELECT max(id) FROM {table}")[0] for table in TABLES}
    constraints = "SELECT conname FROM pg_constraint WHERE connamespace = 'public'::regnamespace ORDER BY 1"
    before = digests(clinic), column(clinic, constraints)
    with clinic.transaction(force_rollback=True):
        clinic.execute(files("pgveil.sql").joinpath("demo/recent.sql").read_text())
        assert (digests(clinic, last_ids), column(clinic, constraints)) == before
        span = clinic.execute(
            "SELECT min(visited_at)::date::text, localtimestamp - max(visited_at) FROM visits WHERE id > %s",
            [last_ids["visits"]],
        ).fetchone()
        assert span[0] == "2025-01-01"
        assert timedelta() <= span[1] < timedelta(days=1)
        first, later = clinic.execute("""
            SELECT count(*), count(DISTINCT patient_id), sum(prescriptions)::int,
                   count(*) FILTER (WHERE date_part('isodow', visited_at) > 5),
                   count(*) FILTER (WHERE diagnosis = 'influenza' AND date_part('month', visited_at) < 3)
            FROM visits
            LEFT JOIN (SELECT visit_id AS id, count(*) AS prescriptions FROM prescriptions GROUP BY 1) p
                USING (id)
            WHERE date_part('year', visited_at) IN (2023, 2025) GROUP BY date_part('year', visited_at)
        """).fetchall()
        assert later == pytest.approx(first, rel=0.1)
