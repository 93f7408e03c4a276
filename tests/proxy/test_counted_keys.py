"""A key without an index may repeat between two counts. No bound rests on it, and nothing fails."""

import pytest

from support.proxy import deploy

TABLES = """
CREATE TABLE homes AS SELECT id, id % 2 AS floor FROM generate_series(1, 100) id;
CREATE TABLE people AS SELECT id, 'mail ' || id AS email, id AS home FROM generate_series(1, 100) id;
ALTER TABLE people ADD PRIMARY KEY (id);
CREATE TABLE cards AS SELECT email FROM people;
ALTER TABLE cards ADD PRIMARY KEY (email);
CREATE TABLE tickets AS SELECT generate_series(1, 100) AS id;
CREATE TABLE scans AS SELECT id AS ticket FROM tickets;
SELECT pgveil.link('cards', 'email', 'people', 'email'), pgveil.link('people', 'home', 'homes', 'id'),
       pgveil.link('scans', 'ticket', 'tickets', 'id');
SELECT pgveil.protect('people', 'id'), pgveil.protect_rows('tickets');
SELECT pgveil.protect_details('homes');
CREATE TABLE users AS SELECT generate_series(1, 100) AS id;
CREATE TABLE hits AS SELECT n % 110 AS who, n % 330 AS visit FROM generate_series(1, 660) n;
SELECT pgveil.link('hits', 'who', 'users', 'id');
SELECT pgveil.protect('users', 'id'), pgveil.belongs_to_person('hits', 'visit');
"""
REPEATS = """
INSERT INTO homes SELECT 7, 1 FROM generate_series(1, 50);
UPDATE people SET email = 'mail 1' WHERE id <= 10;
INSERT INTO tickets VALUES (7);
"""


@pytest.fixture(scope="module")
def loaded(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        deployed.steward.execute(REPEATS)
        with deployed.serving():
            yield deployed


@pytest.mark.parametrize(
    "rows",
    [
        "people p JOIN homes h ON h.id = p.home",
        "people p JOIN people other USING (email)",
        "people p JOIN cards USING (email) JOIN people other USING (email)",
        "people p LEFT JOIN people other USING (email)",
    ],
)
def test_a_person_whose_row_is_multiplied_is_still_one_person(loaded, rows):
    sql = f"SELECT count(DISTINCT p.id) FROM {rows}"
    with loaded.connect() as analyst:
        assert analyst.execute(sql).fetchall() == loaded.steward.execute(sql).fetchall()


def test_looking_up_the_owner_of_a_row_that_has_two_does_not_fail(loaded):
    with loaded.connect() as analyst:
        (count,) = analyst.execute("SELECT count(*) FROM scans a JOIN scans b USING (ticket)").fetchone()
    assert count == 101  # One scan is there for each of its two owners.


@pytest.mark.parametrize("key", ["who", "visit"])
def test_people_without_an_index_are_not_searched_for_each_row(loaded, key):
    rows = f"hits a JOIN hits b USING ({key})"
    truth = f"SELECT count(*) FROM {rows} WHERE b.who IN (TABLE users)"
    with loaded.connect() as analyst:
        plan = "\n".join(line for (line,) in analyst.execute(f"EXPLAIN SELECT count(*) FROM {rows}"))
        answer = analyst.execute(f"SELECT count(*) FROM {rows}").fetchall()
    assert answer == loaded.steward.execute(truth).fetchall()
    assert plan.count('"public"."users"') == 1, plan
