"""What the steward declared holds by whichever route a query reaches the table."""

import pytest

from support.proxy import deploy, sqlstate

SCHEMA = """
CREATE TABLE users (id int PRIMARY KEY, team int, age int, active bool);
CREATE TABLE purchases (buyer int NOT NULL REFERENCES users, price int);
CREATE TABLE diagnoses (patient int NOT NULL REFERENCES users, code int, day int);
CREATE TABLE visitors AS SELECT generate_series(1, 300) AS visitor;
INSERT INTO users SELECT n, n % 2, 30, n <= 100 FROM generate_series(1, 300) n;
INSERT INTO purchases SELECT id, id FROM users;
INSERT INTO diagnoses SELECT id, CASE team WHEN 1 THEN 5 ELSE id % 7 END, 1 FROM users;
SELECT pgveil.protect('users', person => 'id'), pgveil.protect('visitors', person => 'visitor');
SELECT pgveil.set_filter('users', 'active'), pgveil.same_people('users', 'visitors');
SELECT pgveil.set_range('users', 'age', 18, 100), pgveil.set_sensitive('diagnoses', 'code', 2);
"""


@pytest.fixture(scope="module")
def analyst(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving(), deployed.connect() as connection:
            yield connection


@pytest.mark.parametrize(
    "rows",
    [
        "purchases",
        "purchases JOIN visitors ON visitor = buyer",
        "visitors WHERE EXISTS (SELECT FROM purchases WHERE buyer = visitor)",
    ],
)
def test_rows_below_a_filtered_row_do_not_exist(analyst, rows):
    assert analyst.execute(f"SELECT count(*) FROM {rows}").fetchall() == [(100,)]


def test_a_range_does_not_apply_to_a_value_that_a_cast_has_changed(analyst):
    assert analyst.execute("SELECT sum(age::bool::int) FROM users").fetchall() == [(100,)]


@pytest.mark.parametrize(
    "value",
    [
        "(SELECT code FROM diagnoses WHERE patient = id)",
        "(SELECT max(c) FROM (SELECT patient, code + 0 AS c FROM diagnoses) d WHERE patient = id)",
        "(id IN (SELECT patient FROM diagnoses WHERE code = 5))::int",
    ],
)
def test_a_subquery_cannot_take_a_sensitive_column_past_the_check_on_groups(analyst, value):
    assert sqlstate(analyst, f"SELECT team, avg({value}) FROM users GROUP BY 1") == "0A000"
    assert sqlstate(analyst, f"SELECT avg({value}) FROM users") is None


def test_a_subquery_may_read_the_other_columns_of_that_table(analyst):
    sql = "SELECT team, sum((SELECT day FROM diagnoses WHERE patient = id)) FROM users GROUP BY 1 ORDER BY 1"
    assert analyst.execute(sql).fetchall() == [(0, 50), (1, 50)]
