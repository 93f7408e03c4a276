"""A large release is read in slices of people, in parallel workers of one statement."""

import pytest

from support.answers import assert_same_answer
from support.proxy import deploy

TABLES = """
CREATE TYPE mood AS ENUM ('calm', 'cross');
CREATE TABLE callers AS SELECT id, id % 3 AS team FROM generate_series(1, 9000) id;
ALTER TABLE callers ADD PRIMARY KEY (id);
CREATE TABLE calls AS
SELECT 1 + n % 9000 AS caller, 'line ' || n % 7 AS line, (enum_range(NULL::mood))[1 + n % 11 % 2] AS mood,
       (n % 50 / 4.0)::numeric(5, 2) AS minutes
FROM generate_series(1, 130000) n;
ALTER TABLE calls ADD FOREIGN KEY (caller) REFERENCES callers;
ANALYZE;
SELECT pgveil.protect('callers', person => 'id');
"""


@pytest.fixture(scope="module")
def site(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            yield deployed


@pytest.mark.parametrize(
    ("sql", "slices"),
    [
        ("SELECT line, mood, count(*), avg(minutes) FROM calls GROUP BY 1, 2 ORDER BY 1, 2", 2),
        ("SELECT team, line, count(*) FROM calls JOIN callers ON id = caller GROUP BY 1, 2 ORDER BY 1, 2", 2),
        ("SELECT line, count(*) FROM calls WHERE minutes = 1 GROUP BY 1 ORDER BY 1", 0),
        ("SELECT count(*) FROM calls", 0),
    ],
)
def test_it_is_sliced_where_that_pays_and_gives_the_same_answer(server, site, sql, slices):
    # The function is swapped for one that also counts its calls, in a way that a worker may.
    site.steward.execute("""
        CREATE OR REPLACE FUNCTION pgveil._in_worker(query text) RETURNS SETOF record
        STABLE PARALLEL SAFE COST 100000000 LANGUAGE plpgsql AS $$
        BEGIN
            RAISE LOG 'a slice of %', current_database();
            RETURN QUERY EXECUTE query;
        END $$""")
    log = server.cluster.folder / "log"
    start = log.stat().st_size
    with site.connect() as analyst:
        assert_same_answer(analyst.execute(sql), site.steward.execute(sql))
    assert log.read_bytes()[start:].count(f"a slice of {site.database}\n".encode()) == slices
