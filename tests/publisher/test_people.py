"""A copy under the steward's policy: who counts as a person, and which rows and columns exist."""

import pytest

from support.source import PASSWORD

WARD = {"ward": "{}"}
VISITS = """
    CREATE TABLE visits (id int PRIMARY KEY, pid int REFERENCES people, ward int, note text);
    CREATE TABLE drugs (visit int REFERENCES visits, ward int, note text);
    INSERT INTO visits SELECT n, 1 + floor(40 * random() ^ 3), n % 50, n FROM generate_series(1, 400) AS n;
    UPDATE visits SET ward = pid WHERE id % 4 > 0;
    INSERT INTO drugs SELECT id, ward, note FROM visits, generate_series(1, 2);
    SELECT pgveil.protect('people', 'id');
"""
FEWEST_PEOPLE = """
    SELECT min(people) FROM (
        SELECT count(DISTINCT pid) AS people FROM copy JOIN visits USING (note) GROUP BY copy.ward) AS classes
"""


@pytest.mark.parametrize(
    ("table", "declaration"),
    [
        ("visits", "SELECT"),
        ("drugs", "SELECT"),
        ("drugs", "SELECT pgveil.protect_rows('people')"),
        ("visits", "SELECT pgveil.undeclare('people'), pgveil.protect('visits', 'pid')"),
    ],
)
def test_k_counts_people_and_not_rows(town, method, table, declaration):
    town.run(VISITS + declaration)
    publication = town.publish(WARD, table=table, method=method, k=8, keep=["note"])
    assert town.value(FEWEST_PEOPLE) == publication.measured.k == round(1 / publication.summary.after.highest)
    assert publication.measured.k >= 8
    assert publication.summary.classes > 1


def test_many_rows_of_few_people_are_too_few(town):
    town.run(VISITS + "UPDATE visits SET pid = 1 + id % 4")
    assert "only 4 people" in town.refusal(WARD, table="drugs")


def test_filtered_and_ownerless_rows_are_left_out_along_the_whole_path(town):
    town.run(
        VISITS + "UPDATE visits SET pid = NULL WHERE id <= 10; INSERT INTO drugs VALUES (NULL, 1, 'lost')"
    )
    town.run("""
        SELECT pgveil.hide('people', 'name'), pgveil.set_filter('people', 'name NOT LIKE ''%1''');
        SELECT pgveil.set_filter('visits', 'id % 7 > 0'), pgveil.set_filter('drugs', 'ward <> 3')
    """)
    publication = town.publish(WARD, table="drugs", keep=["note"])
    expected = town.rows("""
        SELECT d.note FROM drugs d JOIN visits v ON v.id = visit
        WHERE pid % 10 <> 1 AND v.id % 7 > 0 AND d.ward <> 3 ORDER BY 1
    """)
    assert town.rows("SELECT note FROM copy ORDER BY 1") == expected
    assert (publication.left_out, publication.summary.suppressed) == (801 - len(expected), 0)


def test_a_row_without_a_person_is_nobody(steward):
    steward.run("""
        CREATE TABLE people (pid, ward) AS VALUES (1, 1), (2, 1), (NULL, 1), (NULL, 1);
        SELECT pgveil.protect('people', 'pid')
    """)
    assert "only 2 people" in steward.refusal(WARD, k=3)


def test_nothing_that_identifies_a_person_or_a_row_is_copied(town):
    town.run("""
        CREATE TABLE stays (
            id int PRIMARY KEY, pid int REFERENCES people, nurse int REFERENCES people, ward int,
            line serial, number int GENERATED ALWAYS AS IDENTITY, secret text,
            twin int GENERATED ALWAYS AS (pid + 1) STORED, a int, b int, UNIQUE (a, b));
        SELECT pgveil.protect('people', 'id', via => '{stays.pid}');
        SELECT pgveil.show('stays', 'nurse'), pgveil.hide('stays', 'secret');
        ALTER TABLE stays ADD later text
    """)
    for table, column, cause in [
        ("people", "id", "the person column"),
        ("stays", "pid", "leads to people"),
        ("stays", "nurse", "leads to people"),
        ("stays", "id", "a unique key"),
        ("stays", "line", "numbers the rows"),
        ("stays", "number", "numbers the rows"),
        ("stays", "twin", "generated from pid"),
        ("stays", "secret", "is hidden"),
        ("stays", "later", "no declared column"),
        ("stays", "ctid", "no declared column"),
    ]:
        rules = WARD if table == "stays" else None
        assert cause in town.refusal({column: "{}"}, table=table)
        assert cause in town.refusal(rules, table=table, keep=[column])
        assert cause in town.refusal(rules, table=table, sensitive=column)
    assert "a and b cannot all be copied" in town.refusal(WARD, table="stays", sensitive="a", keep=["b"])


def test_a_column_that_is_declared_sensitive_keeps_its_l(town):
    town.run("SELECT pgveil.set_sensitive('people', 'illness', 3)")
    assert "name it as sensitive" in town.refusal(keep=["illness"])
    assert "l cannot be less" in town.refusal(sensitive="illness", l=2)
    assert town.publish(sensitive="illness").measured.l == 3


def test_only_an_open_private_table_is_copied(town):
    town.run(
        "CREATE TABLE loose (LIKE people); CREATE TABLE shown (LIKE people); SELECT pgveil.expose('shown')"
    )
    for table in ("loose", "shown"):
        assert "not a private table" in town.refusal(table=table)
    for table in ("absent", "people; DROP TABLE people", "a.b.c.d"):
        assert "there is no table" in town.refusal(table=table)
    town.run("ALTER TABLE people ENABLE ROW LEVEL SECURITY")
    assert "row-level security" in town.refusal()


def test_a_table_of_details_is_refused(town):
    town.run("""
        CREATE TABLE homes (LIKE people INCLUDING ALL); ALTER TABLE homes ADD no int UNIQUE;
        ALTER TABLE people ADD home int REFERENCES homes (no);
        SELECT pgveil.protect('people', 'id'), pgveil.protect_details('homes')
    """)
    assert "several people can share" in town.refusal(table="homes")


def test_a_copy_is_undeclared_until_it_is_exposed(town):
    listed = "SELECT private, problem FROM pgveil.tables WHERE name = 'copy'::regclass"
    readable = "SELECT has_table_privilege(reader, 'copy', 'SELECT') FROM pgveil.settings"
    town.publish()
    town.run("SELECT pgveil.protect('people', 'id')")
    assert (town.rows(listed), town.value(readable)) == ([], False)
    town.run("SELECT pgveil.expose('copy')")
    assert (town.rows(listed), town.value(readable)) == ([(False, None)], True)
    assert any("was exposed" in warning for warning in town.publish(replace=True).warnings)
    assert (town.rows(listed), town.value(readable)) == ([], False)


@pytest.mark.parametrize("is_noticed", [False, True])
def test_a_copy_is_not_exposed_by_taking_the_name_of_a_dropped_one(town, is_noticed):
    town.publish()
    town.run("SELECT pgveil.expose('copy'); DROP TABLE copy")
    if is_noticed:
        town.run("SELECT pgveil._follow_rebuilds()")
    town.publish()
    town.run("SELECT pgveil._follow_rebuilds()")
    assert town.rows("SELECT FROM pgveil.tables WHERE name = 'copy'::regclass") == []
    assert not town.value("SELECT has_table_privilege(reader, 'copy', 'SELECT') FROM pgveil.settings")


def test_an_admin_publishes_without_the_right_to_read_and_a_proxy_cannot(town, server):
    database = town.connection.info.dbname
    for group in ("admin", "proxy"):
        with server.connect(database) as superuser:  # Another database's owner may have made the groups.
            superuser.execute(
                f"CREATE ROLE publishing_{group} LOGIN PASSWORD '{PASSWORD}' IN ROLE pgveil_{group}"
            )
        town.run(f"""
            GRANT USAGE ON SCHEMA {town.schema} TO publishing_{group};
            GRANT TEMPORARY ON DATABASE {database} TO publishing_{group}
        """)
    with server.connect(database, "publishing_proxy") as proxy:
        assert "members of pgveil_admin" in town.refusal(connection=proxy)
    with server.connect(database, "publishing_admin") as admin:
        assert "may not create tables" in town.refusal(connection=admin)
        town.run(f"GRANT CREATE ON SCHEMA {town.schema} TO publishing_admin")
        town.publish(connection=admin)
    assert town.published("published_by, rows") == [("publishing_admin", 600)]
