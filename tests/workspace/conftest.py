import pytest

from support.proxy import deploy

# Each of the 400 small towns has two people, and so is withheld.
CLINIC = """
CREATE TYPE plan AS ENUM ('basic', 'full');
CREATE TABLE regions (name text PRIMARY KEY, coast boolean);
INSERT INTO regions VALUES ('north', true), ('south', false), ('east', true);
CREATE TABLE patients (
    id int PRIMARY KEY, region text REFERENCES regions, town text, plan plan, born date, email text);
INSERT INTO patients
SELECT n, (ARRAY['north', 'north', 'south', 'north', 'south', 'east'])[1 + n % 6],
       CASE WHEN n <= 800 THEN 'hamlet ' || (n - 1) / 2 ELSE 'city ' || n % 3 END,
       (enum_range(NULL::plan))[1 + n % 2], date '1950-01-01' + n, n || '@example.org'
FROM generate_series(1, 6000) n;
CREATE TABLE visits (patient int REFERENCES patients, ward text, cost numeric(8, 2));
INSERT INTO visits SELECT id, 'ward ' || (id + n) % 4, 10 + id % 50 FROM patients, generate_series(1, 2) n;
SELECT pgveil.expose('regions'), pgveil.protect('patients', person => 'id'), pgveil.hide('patients', 'email');
SELECT pgveil.set_row_limit('visits', 2);
ANALYZE;
"""


@pytest.fixture(scope="session")
def clinic(server):
    with deploy(server) as deployed:
        deployed.steward.execute(CLINIC)
        with deployed.serving():
            yield deployed


@pytest.fixture
def ana(clinic):
    """A new analyst, with negligible noise."""
    with clinic.connect() as connection:
        yield connection


@pytest.fixture
def noisy(clinic):
    """A new analyst, with the default noise."""
    with clinic.connect(epsilon="0.5") as connection:
        yield connection
