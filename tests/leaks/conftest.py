"""A clinic at default settings, which person 7 can leave."""

from contextlib import contextmanager

import pytest

from support.proxy import deploy

SCHEMA = """
CREATE TABLE patients (id int PRIMARY KEY, name text NOT NULL, smoker bool NOT NULL, age int, note text);
CREATE TABLE visits (
    id int PRIMARY KEY, patient_id int NOT NULL REFERENCES patients ON DELETE CASCADE, n int NOT NULL,
    cost numeric(10, 2));
INSERT INTO patients SELECT i, 'p' || i, i % 3 = 1, 20 + i % 60, '' FROM generate_series(1, 2000) i;
UPDATE patients SET note = repeat('x', 5000000) WHERE id = 7;
INSERT INTO visits
SELECT id * 4 + n, id, n, 10 + (id * n) % 90 FROM patients, generate_series(0, 3) n ORDER BY 1;
CREATE TABLE words AS
SELECT n, repeat('a', 300000) AS word, interval '-9223372036854775807 us' - '1 us' AS span
FROM generate_series(1, 2) n;
CREATE TABLE numbers AS SELECT n, n AS plain, n AS indexed FROM generate_series(1, 20000) n;
CREATE INDEX ON numbers (indexed);
CREATE TABLE staff (id int PRIMARY KEY, name text, status text);
INSERT INTO staff VALUES (1, 'true', 'Listed'), (2, 'Hidden Name', 'no'), (3, repeat('a', 900000), 'no');
ANALYZE;
SELECT pgveil.protect('patients', person => 'id'), pgveil.expose('words'), pgveil.expose('numbers');
SELECT pgveil.expose('staff'), pgveil.set_filter('staff', $$lower(status) = 'listed'$$);
"""


@pytest.fixture(scope="session")
def clinic(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


@pytest.fixture
def without_person_7(clinic):
    @contextmanager
    def away():
        clinic.steward.execute("""
            CREATE TEMP TABLE patient AS SELECT * FROM patients WHERE id = 7;
            CREATE TEMP TABLE visit AS SELECT * FROM visits WHERE patient_id = 7;
            DELETE FROM patients WHERE id = 7""")
        try:
            yield
        finally:
            clinic.steward.execute("INSERT INTO patients TABLE patient; INSERT INTO visits TABLE visit")
            clinic.steward.execute("DROP TABLE patient, visit")

    return away
