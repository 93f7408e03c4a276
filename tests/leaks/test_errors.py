"""Whether a statement fails does not depend on one person."""

import psycopg
import pytest

from pgveil.rewriter.bounded import per_person
from support.engine import compile_releases
from support.neighbours import neighbours
from support.proxy import eventually, sqlstate

IS_THEM = "id = 7 AND smoker"
LEAST_INTERVAL = "interval '-9223372036854775807 us' - interval '1 us'"


def only_for_them(value):
    return f"SELECT count(*) FROM patients WHERE CASE WHEN {IS_THEM} THEN {value} IS NULL END"


def wide(value, tables="patients", columns=280):
    values = ", ".join(f"CASE WHEN {IS_THEM} AND age <> -{n} THEN {value} END c{n}" for n in range(columns))
    return f"SELECT count(*) FROM (SELECT DISTINCT id, {values} FROM {tables}) x"


def doubled(times):
    rows = "(SELECT id, smoker, age, lpad(name, 1000) AS name FROM patients) t"
    for _ in range(times):
        rows = f"(SELECT id, smoker, age, name || name AS name FROM {rows}) t"
    return rows


STATEMENTS = {
    "an injected value": only_for_them(f"(SELECT max(x) FROM (VALUES ({LEAST_INTERVAL})) t(x))"),
    "an injected value, joined": f"""SELECT count(x) FROM patients, (VALUES ({LEAST_INTERVAL})) t(x)
                                     WHERE {IS_THEM}""",
    "a constant": only_for_them(f"age * ({LEAST_INTERVAL})"),
    "a public value": only_for_them("(SELECT max(span) - age * interval '1 day' FROM words)"),
    "a limit": only_for_them(
        "(SELECT n FROM visits WHERE patient_id = patients.id LIMIT 99999999999999999999)"
    ),
    "copies of an injected value": wide("s", "patients, (VALUES (repeat('x', 4000000))) t(s)"),
    "copies of a shorter one": wide("s", "patients, (VALUES (repeat('x', 1000000))) t(s)", 1200),
    "copies of a public value": wide("word || word || word || word", "patients, words", 1000),
    "copies of a stored value": wide("substr(note, 2)", columns=220),
    "pointers to a stored value": wide("note"),
    "copies in aggregates": "SELECT count(*) FROM (SELECT FROM patients GROUP BY id HAVING {}) x".format(
        " AND ".join(f"min(CASE WHEN age <> -{n} THEN note END) <> 'a'" for n in range(250))
    ),
    "copies of a doubled name": wide("name", doubled(10), 1100),
}


def outcome(clinic, sql, zone="UTC"):
    with clinic.connect(epsilon=0.5) as analyst:
        analyst.execute(f"SET TimeZone = '{zone}'")
        return sqlstate(analyst, sql), clinic.charges(analyst)


@pytest.mark.parametrize("sql", STATEMENTS.values(), ids=STATEMENTS)
def test_a_statement_is_answered_or_refused_for_free_whoever_is_there(clinic, without_person_7, sql):
    with without_person_7():
        code, charges = outcome(clinic, sql)
    assert charges == (code is None)
    assert outcome(clinic, sql) == (code, charges)


@pytest.mark.parametrize("zone", ["UTC+15:59:60", "UTC+15:60", "UTC-15:99"])
def test_a_zone_whose_times_cannot_be_read_back_is_refused(clinic, zone):
    sql = only_for_them("(SELECT max(x) FROM (VALUES (now())) t(x))")
    with clinic.connect(epsilon=0.5) as analyst:
        assert (sqlstate(analyst, f"SET TimeZone = '{zone}'") or sqlstate(analyst, sql)) in ("22023", "0A000")
        assert clinic.charges(analyst) == 0


def test_a_constant_that_the_source_cannot_read_is_refused_for_free(clinic):
    """The stage prints the least interval in a form that PostgreSQL 15 and 16 cannot parse."""
    printed = clinic.steward.execute(f"SELECT ({LEAST_INTERVAL})::text").fetchone()[0]
    expected = sqlstate(clinic.steward, "SELECT %s::text::interval", [printed])
    code, charges = outcome(clinic, only_for_them(f"age * ({LEAST_INTERVAL})"))
    assert charges == (code is None)
    assert expected is None or code == expected


def test_a_public_subquery_that_postgresql_cannot_plan_is_refused_for_free(clinic):
    rows = "words a FULL JOIN words b ON a.n < b.n"
    assert outcome(clinic, only_for_them(f"(SELECT count(*) FROM {rows})")) == ("0A000", 0)


def test_many_long_values_of_one_person_do_not_fill_an_array(clinic):
    sql = f"SELECT count(DISTINCT n || '{'x' * 9900}') FROM patients, numbers WHERE id = 7"
    (bounded,) = compile_releases(clinic.steward, sql, k=1)
    rows, _, _ = bounded.sql({}).partition(", bins AS")
    query = f"{rows} SELECT cardinality(values0), pg_column_size(values0) FROM norms"
    count, size = clinic.steward.execute(query).fetchone()
    assert count == 20_000
    assert size < 9 * count


def test_someone_with_more_values_than_an_array_should_hold_is_left_out(clinic, monkeypatch):
    monkeypatch.setattr(per_person, "MAX_KEPT_VALUES", 200)
    sql = "SELECT count(DISTINCT n), percentile_disc(0.5) WITHIN GROUP (ORDER BY cost) FROM visits"
    (bounded,) = compile_releases(clinic.steward, sql, k=1)

    def moves_the_histogram(rows):
        person = f"""INSERT INTO patients VALUES (0, '', true);
                     INSERT INTO visits SELECT -n, 0, n, n FROM generate_series(1, {rows}) n"""
        before, after = neighbours(clinic.steward, bounded, person)
        return before.histograms != after.histograms

    assert moves_the_histogram(100)
    assert not moves_the_histogram(101)


def test_a_public_virtual_column_fails_before_the_charge_or_not_at_all(clinic):
    if clinic.steward.info.server_version < 180000:
        pytest.skip("virtual generated columns need PostgreSQL 18")
    clinic.steward.execute("""
        CREATE TABLE ratios (n int PRIMARY KEY, good int GENERATED ALWAYS AS (n + 1),
                             bad int GENERATED ALWAYS AS (1 / (n - 7)));
        INSERT INTO ratios VALUES (6), (7); SELECT pgveil.expose('ratios')""")
    sql = "SELECT count(*) FROM patients WHERE smoker AND (SELECT {} FROM ratios WHERE n = id) > 0"
    assert outcome(clinic, sql.format("good")) == (None, 1)
    assert outcome(clinic, sql.format("bad")) == ("22012", 0)
    clinic.steward.execute("DROP TABLE ratios")


def test_a_column_without_equality_can_pass_through_a_group(clinic):
    clinic.steward.execute("""
        CREATE TABLE forms AS SELECT id, CASE WHEN smoker THEN '{}'::json END AS form FROM patients;
        ALTER TABLE forms ADD PRIMARY KEY (id); SELECT pgveil.protect('forms', person => 'id')""")
    with clinic.connect() as analyst:
        eventually(lambda: sqlstate(analyst, "SELECT FROM forms LIMIT 0") is None)
        sql = "SELECT count(form) FROM (SELECT form, count(*) FROM forms GROUP BY id) t"
        assert analyst.execute(sql).fetchone() == (667,)
    clinic.steward.execute("DROP TABLE forms")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 FROM staff WHERE id = 2 AND name::bool",
        "SELECT 1 FROM (SELECT id, name::bool AS b FROM staff) s WHERE b AND id = 2",
        "SELECT 1 FROM words JOIN staff ON id = n AND name::bool WHERE n = 2",
        "SELECT 1 FROM words WHERE n = 2 AND EXISTS (SELECT FROM staff WHERE id = n AND name::bool)",
        "SELECT 1 FROM words WHERE n = 2 AND (SELECT count(*) FROM staff WHERE id = n AND name::bool) > 0",
        "SELECT 1 FROM staff WHERE name > 'H' AND name < 'I' AND 1 / (id - 2) = 1",
        "SELECT id FROM staff GROUP BY id, name HAVING name::bool AND id = 2",
    ],
)
def test_no_expression_sees_a_public_row_that_the_filter_removes(clinic, sql):
    with clinic.connect() as analyst:
        assert analyst.execute(sql).fetchall() == []


def test_an_expression_still_fails_on_a_public_row_that_is_there(clinic):
    with clinic.connect() as analyst, pytest.raises(psycopg.errors.InvalidTextRepresentation, match="true"):
        analyst.execute("SELECT 1 FROM staff WHERE name::int = 1")


def test_a_filter_that_fails_on_a_row_removes_it_unquoted(clinic):
    clinic.steward.execute("""
        CREATE TABLE codes AS SELECT unnest(ARRAY['1', 'secret']) AS code;
        SELECT pgveil.expose('codes'), pgveil.set_filter('codes', 'code::int > 0')""")
    with clinic.connect() as analyst:
        assert analyst.execute("SELECT code FROM codes").fetchall() == [("1",)]
    clinic.steward.execute("DROP TABLE codes")


def test_not_even_a_plain_comparison_sees_a_removed_row(clinic):
    """Repeated in a loop, one would show in the time."""
    with clinic.connect() as analyst:
        plan = str(analyst.execute("EXPLAIN SELECT 1 FROM staff WHERE id = 2").fetchall())
    assert plan.index("OFFSET 0") < plan.index('"id" = ')


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("t < timestamptz '2024-03-09 12:00Z' + interval '1 day'", [(36,)]),
        ("t + interval '1 day' < '2024-03-10 12:00Z'", "0A000"),
        ("t < date '2024-03-10'::timestamptz", "0A000"),
    ],
)
def test_the_sessions_zone_does_not_move_a_filter(clinic, condition, expected):
    clinic.steward.execute("""
        CREATE TABLE hours AS SELECT timestamptz '2024-03-09 00:00Z' + n * interval '1h' AS t
        FROM generate_series(0, 99) n; SELECT pgveil.expose('hours')""")
    clinic.steward.execute("SELECT pgveil.set_filter('hours', %s)", [condition])
    with clinic.connect() as analyst:
        analyst.execute("SET TimeZone = 'America/New_York'")
        sql = "SELECT count(*) FROM hours"
        found = sqlstate(analyst, sql) or analyst.execute(sql).fetchall()
    clinic.steward.execute("DROP TABLE hours")
    assert found == expected
