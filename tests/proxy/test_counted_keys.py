"""A key without an index may repeat between two counts. No bound rests on it, and nothing fails."""

import pytest

from support.engine import compile_releases, time_estimate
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
CREATE TABLE sales AS SELECT id, id % 110 AS who FROM generate_series(1, 330) id;
CREATE TABLE lines AS SELECT n AS id, n % 350 AS sale, n % 350 AS basket FROM generate_series(1, 1050) n;
CREATE TABLE parts AS SELECT n % 1100 AS line FROM generate_series(1, 2200) n;
SELECT pgveil.link('sales', 'who', 'users', 'id'), pgveil.link('lines', 'sale', 'sales', 'id'),
       pgveil.link('parts', 'line', 'lines', 'id');
SELECT pgveil.protect('users', 'id'), pgveil.belongs_to_person('lines', 'basket');
CREATE TABLE members AS SELECT id, 'mail ' || id AS email FROM generate_series(1, 100) id;
ALTER TABLE members ADD PRIMARY KEY (id);
CREATE TABLE badges AS SELECT email, id AS number FROM members;
ALTER TABLE badges ADD PRIMARY KEY (email);
SELECT pgveil.link('badges', 'email', 'members', 'email');
SELECT pgveil.protect('members', 'id'), pgveil.hide('members', 'email');
SELECT pgveil.belongs_to_person('badges', 'number');
CREATE TABLE shops AS SELECT generate_series(1, 5000) AS id;
CREATE TABLE stalls AS SELECT generate_series(1, 5000) AS id;
ALTER TABLE stalls ADD PRIMARY KEY (id);
SELECT pgveil.expose('shops'), pgveil.expose('stalls'), pgveil.link('sales', 'id', 'shops', 'id');
ANALYZE;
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


def _scans(plan):
    if "Relation Name" in plan:
        yield plan
    for below in plan.get("Plans", ()):
        yield from _scans(below)


OWNED_SALES = "SELECT id FROM sales WHERE who IN (TABLE users)"


@pytest.mark.parametrize(
    ("rows", "is_owned"),
    [
        ("lines a JOIN lines b USING (sale)", f"a.sale IN ({OWNED_SALES})"),
        ("lines a JOIN lines b USING (basket)", f"a.sale IN ({OWNED_SALES})"),
        ("lines a LEFT JOIN lines b ON a.basket = b.basket AND b.id > 800", f"a.sale IN ({OWNED_SALES})"),
        ("lines a FULL JOIN lines b USING (basket)", f"a.sale IN ({OWNED_SALES})"),
        (
            "lines a JOIN sales s ON s.id = sale AND EXISTS (SELECT FROM lines b WHERE b.basket = a.basket)",
            f"a.sale IN ({OWNED_SALES})",
        ),
        (
            "parts a JOIN parts b USING (line)",
            f"line IN (SELECT id FROM lines WHERE sale IN ({OWNED_SALES}))",
        ),
    ],
)
def test_no_table_on_the_way_to_the_person_is_searched_for_each_row(loaded, rows, is_owned):
    sql = f"SELECT count(*) FROM {rows}"
    with loaded.connect() as analyst:
        answer = analyst.execute(sql).fetchall()
    assert answer == loaded.steward.execute(f"{sql} WHERE {is_owned}").fetchall()

    (bounded,) = compile_releases(loaded.steward, sql, k=5)
    with loaded.steward.transaction():
        # Then only a subquery that runs for each row reads a table again.
        loaded.steward.execute("SET LOCAL enable_nestloop = off; SET LOCAL jit = off")
        ((plans,),) = loaded.steward.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {bounded.sql({})}")
    assert max(scan["Actual Loops"] for scan in _scans(plans[0]["Plan"])) == 1


def test_a_counted_key_is_no_index_to_the_estimate_of_time(loaded):
    counted, indexed = (
        time_estimate(
            loaded.steward,
            f"SELECT count(*) FROM sales WHERE (SELECT max(s.id) FROM {table} s WHERE s.id = sales.id) > 0",
        )
        for table in ("shops", "stalls")
    )
    assert counted.one_person > 100 * indexed.one_person


def test_no_bound_rests_on_a_hidden_counted_key(loaded):
    """Each side looks its owner up by the key, and so finds each person who has it."""
    side = "(SELECT email, row_number() OVER (PARTITION BY number) AS place FROM badges)"
    sql = f"SELECT count(*) FROM {side} a JOIN {side} b USING (email)"
    (bounded,) = compile_releases(loaded.steward, sql, k=5)
    assert not bounded.release.one_row_each


def test_a_hidden_counted_key_stays_hidden(loaded):
    with loaded.connect() as analyst:
        keys = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'members'::regclass"
        assert analyst.execute(keys).fetchall() == [("PRIMARY KEY (id)",)]
