"""The policy claims only what the catalog proves now."""

from dataclasses import replace

import pytest

from pgveil.model.policy import Column, Name, read_update

CASE_BLIND = "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"


def catalog(name):
    return Name("pg_catalog", name)


def needs_18(client):
    if client.connection.info.server_version < 180000:
        pytest.skip("new in PostgreSQL 18")


def test_columns_appear_as_their_base_types(steward):
    steward.run("""
        CREATE TYPE mood AS ENUM ('low', 'high'); ALTER TYPE mood ADD VALUE 'mid' BEFORE 'high';
        CREATE DOMAIN code AS varchar(8) COLLATE "C" NOT NULL; CREATE DOMAIN short_code AS code;
        CREATE DOMAIN feeling AS mood;
        CREATE TABLE t (a int NOT NULL, b short_code, c feeling, d text[]);
        COMMENT ON TABLE t IS 'Things'; COMMENT ON COLUMN t.a IS 'First';
        SELECT pgveil.expose('t');
    """)
    assert steward.table("t").comment == "Things"
    assert steward.table("t").columns == (
        Column("a", catalog("int4"), not_null=True, comment="First"),
        Column("b", catalog("varchar"), typmod=12, collation=catalog("C")),
        Column("c", Name("public", "mood"), labels=("low", "mid", "high")),
        Column("d", catalog("_text")),
    )


@pytest.mark.parametrize(
    ("index", "unique"),
    [
        ("UNIQUE INDEX ON t (name)", True),
        ("UNIQUE INDEX ON t (name) INCLUDE (other)", True),
        ("INDEX ON t (name)", False),
        ("UNIQUE INDEX ON t (name) WHERE other > 0", False),
        ("UNIQUE INDEX ON t (name, (other + 1))", False),
        ('UNIQUE INDEX ON t (name COLLATE "C")', False),
        ("UNIQUE INDEX ON t (name text_pattern_ops)", False),
        ("UNIQUE INDEX ON t (name bpchar_ops)", False),
    ],
)
def test_only_a_whole_unique_index_proves_one_row_each(steward, index, unique):
    steward.run(
        f"CREATE TABLE t (name varchar, other int); CREATE {index}; SELECT pgveil.protect('t', 'name')"
    )
    table = steward.table("t")
    assert (table.ownership.one_row_each, table.unique_keys) == (unique, (("name",),) if unique else ())


def test_a_key_that_ignores_trailing_spaces_is_no_link_between_varchars(steward):
    steward.run("""
        CREATE TABLE p (id varchar NOT NULL); CREATE UNIQUE INDEX ON p (id bpchar_ops);
        CREATE TABLE t (pid varchar REFERENCES p (id)); SELECT pgveil.protect('p', 'id');
    """)
    assert steward.declared() == {"p"}


def test_a_case_blind_collation_is_told_apart_even_in_pg_catalog(host, owner):
    host.connect(owner.database).run(CASE_BLIND.replace("blind", "pg_catalog.blind"))
    owner.run("""CREATE TABLE t (a text COLLATE blind, b text COLLATE "C", c text, d int)""")
    owner.run("SELECT pgveil.expose('t')")
    assert [column.deterministic for column in owner.table("t").columns] == [False, True, True, True]


def test_hidden_columns_are_the_declared_ones_with_their_types(clinic):
    clinic.run("SELECT pgveil.hide('people', 'phone'); ALTER TABLE people ADD newer int")
    assert clinic.table("people").hidden_columns == (Column("phone", catalog("text")),)


def test_an_index_that_is_not_yet_valid_proves_nothing(steward):
    steward.run("""
        CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE TABLE t0 PARTITION OF t DEFAULT;
        CREATE UNIQUE INDEX ON ONLY t (id); SELECT pgveil.protect('t', 'id');
    """)
    assert not steward.table("t").ownership.one_row_each


def test_an_extension_s_type_is_compared_by_its_own_operator(steward):
    steward.run("""
        CREATE SCHEMA ext; CREATE EXTENSION citext SCHEMA ext;
        CREATE TABLE people (email ext.citext PRIMARY KEY, nick ext.citext);
        CREATE UNIQUE INDEX ON people (nick text_ops);
        CREATE TABLE mails (email ext.citext REFERENCES people);
        INSERT INTO people VALUES ('a@b'); INSERT INTO mails VALUES ('A@B');
        SELECT pgveil.protect('people', 'email');
    """)
    assert steward.table("mails").ownership.path[0].operator_schemas == ("ext",)
    assert steward.table("people").unique_keys == ()
    assert not any("no owner" in notice for notice in steward.notices)


@pytest.mark.parametrize("call", ["protect('a', 'id')", "protect_rows('a')"])
def test_one_row_each_needs_every_link_to_be_unique(steward, call):
    steward.run(f"""
        CREATE TABLE a (id int PRIMARY KEY);
        CREATE TABLE one (id int PRIMARY KEY REFERENCES a);
        CREATE TABLE many (id int PRIMARY KEY, a int REFERENCES a, UNIQUE (a, id));
        CREATE TABLE one_of_many (id int PRIMARY KEY REFERENCES many);
        SELECT pgveil.{call};
    """)
    assert steward.rows("SELECT name::text FROM pgveil.tables WHERE one_row_each") == [("a",), ("one",)]


@pytest.mark.parametrize(
    ("parent", "child", "linked"),
    [
        ("bigint", "int", True),
        ("numeric", "int", True),
        ("text", "varchar(9)", True),
        ('text COLLATE "C"', "text", True),
        ("text COLLATE blind", "text COLLATE blind", True),
        ("varchar", "char(4)", False),  # 'a' and 'a ' would both match.
        ("float8", "bigint", False),
        ("timestamptz", "date", False),
        ('text COLLATE "C"', 'text COLLATE "POSIX"', False),
    ],
)
def test_a_key_is_a_link_only_if_both_sides_compare_alike(steward, parent, child, linked):
    steward.run(f"""
        {CASE_BLIND}; CREATE TABLE people (id {parent} PRIMARY KEY);
        CREATE TABLE t (pid {child} REFERENCES people);
        SELECT pgveil.protect('people', 'id');
    """)
    assert ("t" in steward.declared()) == linked


def test_a_key_whose_triggers_are_off_is_not_validated(host, owner):
    owner.run("CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE t (p int REFERENCES p)")
    owner.run("SELECT pgveil.protect('p', 'id')")
    version = owner.policy().version
    host.connect(owner.database).run("ALTER TABLE t DISABLE TRIGGER ALL")
    assert not owner.table("t").ownership.path[0].validated
    assert owner.policy().version != version


def test_not_null_counts_only_once_validated(clinic):
    needs_18(clinic)
    clinic.run("ALTER TABLE people ADD CONSTRAINT has_phone NOT NULL phone NOT VALID")
    before = clinic.policy()
    assert not clinic.table("people").columns[2].not_null
    clinic.run("ALTER TABLE people VALIDATE CONSTRAINT has_phone")
    assert clinic.table("people").columns[2].not_null
    assert clinic.policy().version != before.version


def test_a_virtual_column_of_a_private_table_is_never_visible(steward):
    needs_18(steward)
    steward.run("CREATE TABLE t (id int, trap int GENERATED ALWAYS AS (1 / (id - 7)) VIRTUAL)")
    steward.refused("42804", "SELECT pgveil.protect('t', 'trap')")
    steward.run("SELECT pgveil.protect('t', 'id')")
    steward.refused("0A000", "SELECT pgveil.show('t', 'trap')")
    assert (steward.visible("t"), steward.table("t").hidden_columns) == (["id"], ())


def test_a_public_table_s_virtual_column_is_marked(steward):
    needs_18(steward)
    steward.run("CREATE TABLE t (id int, twice int GENERATED ALWAYS AS (2 * id) VIRTUAL)")
    steward.run("SELECT pgveil.expose('t')")
    assert [column.virtual for column in steward.table("t").columns] == [False, True]


EVERY_PRIVATE = {"people", "visits", "drugs"}


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ("ALTER TABLE people RENAME id TO key", EVERY_PRIVATE),
        ("ALTER TABLE people RENAME id TO key; ALTER TABLE people RENAME region TO id", EVERY_PRIVATE),
        ("ALTER TABLE people DROP id CASCADE", EVERY_PRIVATE),
        ("ALTER TABLE people ENABLE ROW LEVEL SECURITY", EVERY_PRIVATE),
        ("CREATE TABLE heir () INHERITS (people)", EVERY_PRIVATE),
        ("DROP TABLE people CASCADE", {"visits", "drugs"}),
        ("ALTER TABLE people DROP CONSTRAINT people_pkey CASCADE", {"visits", "drugs"}),
        ("ALTER TABLE visits DROP pid, ADD pid int REFERENCES people", {"visits", "drugs"}),
        ("REVOKE SELECT ON visits FROM {reader}", {"visits", "drugs"}),
        ("ALTER TABLE drugs DROP CONSTRAINT drugs_visit_fkey", {"drugs"}),
        ("ALTER TABLE regions ADD FOREIGN KEY (id) REFERENCES people", {"regions"}),
        (
            "SELECT pgveil.protect('drugs', 'name'); ALTER TABLE drugs ALTER name TYPE json USING NULL",
            {"drugs"},
        ),
        ("ALTER TABLE people RENAME TO folk; CREATE SCHEMA s; ALTER TABLE drugs SET SCHEMA s", {"drugs"}),
    ],
)
def test_a_table_whose_declaration_no_longer_holds_has_a_problem(clinic, change, broken):
    before = clinic.policy()
    clinic.run(change.format(reader=before.reader))
    after = clinic.policy()
    assert {table.name.name for table in after.tables.values() if table.problem} == broken
    assert [table.name.name for table in after.tables.values() if not table.ownership] == ["regions"]
    assert after.version != before.version


def test_a_renamed_table_is_followed(clinic):
    clinic.run("ALTER TABLE people RENAME TO folk; DROP TABLE drugs")
    assert clinic.declared() == {"regions", "folk", "visits"}
    assert clinic.table("visits").ownership.population == ("public", "folk")


@pytest.fixture
def rich(clinic):
    clinic.run("""
        CREATE SCHEMA kinds; CREATE TYPE kinds.mood AS ENUM ('low'); CREATE DOMAIN feeling AS kinds.mood;
        CREATE COLLATION plain FROM "C"; CREATE TABLE wards (id int PRIMARY KEY, head int);
        ALTER TABLE visits ADD mood feeling, ADD note varchar(5) COLLATE plain, ADD ward int REFERENCES wards;
        ALTER TABLE drugs DROP CONSTRAINT drugs_visit_fkey,
            ADD CONSTRAINT loose FOREIGN KEY (visit) REFERENCES visits NOT VALID;
        CREATE TABLE events (day int) PARTITION BY LIST (day); COMMENT ON TABLE events IS 'Old';
        SELECT pgveil.protect('people', 'id'), pgveil.expose('events'), pgveil.create_analyst('ana', 'pw');
    """)
    return clinic


def update(client, known):
    return read_update(client.value("SELECT pgveil.policy_update(%s)::text", list(known)), known)


def test_an_update_brings_only_the_tables_that_changed(clinic):
    before, known = update(clinic, {})
    clinic.run("SELECT pgveil.hide('people', 'phone')")
    after, _ = update(clinic, known)
    assert [name for name, table in after.tables.items() if table is not before.tables[name]] == [
        ("public", "people")
    ]


def test_the_version_and_an_update_follow_every_change_of_the_policy(rich):
    before, known = update(rich, {})
    assert before == rich.policy()
    for change in [
        "SELECT pgveil.hide('people', 'phone')",
        "SELECT pgveil.undeclare('drugs')",
        "SELECT pgveil.protect_rows('people')",
        "SELECT pgveil.configure('min_group_size', '6')",
        "SELECT pgveil.configure('delta', '1e-7')",
        "SELECT pgveil.create_analyst('bob', 'pw')",
        "SELECT pgveil.set_password('ana', 'new')",
        "SELECT pgveil.drop_analyst('ana')",
        "ALTER TABLE visits ALTER note TYPE varchar(6) COLLATE plain",
        "ALTER TABLE visits ALTER note TYPE varchar(5)",
        "ALTER TABLE visits ALTER cost SET NOT NULL",
        "ALTER TABLE visits ADD UNIQUE (pid)",
        "ALTER TABLE visits DROP cost",
        "ALTER TABLE visits ADD FOREIGN KEY (ward) REFERENCES regions",
        "ALTER TABLE visits RENAME TO t; ALTER TABLE drugs RENAME TO visits; ALTER TABLE t RENAME TO drugs",
        "ALTER TABLE drugs VALIDATE CONSTRAINT loose",
        "ALTER TABLE wards ADD FOREIGN KEY (head) REFERENCES people",
        "ALTER TYPE kinds.mood ADD VALUE 'high'",
        "ALTER TYPE kinds.mood RENAME VALUE 'low' TO 'down'",
        "ALTER TYPE kinds.mood RENAME TO temper",
        "ALTER SCHEMA kinds RENAME TO sorts",
        "ALTER COLLATION plain RENAME TO simple",
        "COMMENT ON TABLE events IS 'New'",
        "COMMENT ON COLUMN visits.cost IS 'Euros'",
        "CREATE TABLE big (day int) PARTITION BY LIST (day); ALTER TABLE big ATTACH PARTITION events DEFAULT",
        "DROP TABLE events",
    ]:
        with rich.connection.transaction(force_rollback=True):
            rich.run(change)
            after = rich.policy()
            assert update(rich, known)[0] == after, change
        assert replace(after, version=before.version) != before, change
        assert after.version != before.version, change


def test_the_version_ignores_data_charges_upkeep_and_other_tables(owner):
    owner.run("""
        CREATE TABLE people (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE visits (pid int REFERENCES people);
        SELECT pgveil.protect('people', 'id'), pgveil.create_analyst('ana', 'pw');
    """)
    before = owner.policy()
    for statement in [
        "CREATE TABLE people0 PARTITION OF people DEFAULT",
        "INSERT INTO people VALUES (1)",
        "SELECT pgveil.charge('ana', 'q', 0.01, true), pgveil.set_budget('ana', 5)",
        "VACUUM (FULL, ANALYZE) people, visits",
        "TRUNCATE visits",
        "CREATE INDEX ON visits (pid)",
        "CREATE TABLE other (id int PRIMARY KEY); CREATE TEMP TABLE scratch (id int)",
    ]:
        owner.run(statement)
        assert owner.policy() == before, statement
