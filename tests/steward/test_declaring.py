import re

import pytest

from pgveil.model.policy import Link, Name, Ownership

PEOPLE = Name("public", "people")
TRANSFERS = (
    "CREATE TABLE transfers (id int UNIQUE, sender int REFERENCES people, receiver int REFERENCES people)"
)
PROTECT = "SELECT pgveil.protect('people', 'id')"


def paths(steward):
    return dict(steward.rows("SELECT name::text, path FROM pgveil.tables WHERE path IS NOT NULL"))


def test_protect_reaches_every_table_that_leads_to_the_person(clinic):
    to_visit = Link(("visit",), Name("public", "visits"), ("id",), ("pg_catalog",), True)
    to_person = Link(("pid",), PEOPLE, ("id",), ("pg_catalog",), True)
    assert clinic.table("people").ownership == Ownership(PEOPLE, "id", (), True)
    assert clinic.table("drugs").ownership == Ownership(PEOPLE, "id", (to_visit, to_person), False)
    assert clinic.table("regions").ownership is None
    assert paths(clinic)["drugs"] == "drugs (visit) -> visits (pid) -> people"


def test_composite_keys_quoted_names_and_several_schemas(steward):
    steward.run("""
        CREATE SCHEMA "A b"; CREATE SCHEMA kinds; CREATE TYPE kinds.tier AS ENUM ('x');
        CREATE TABLE "A b"."Us""er" ("Id" uuid, org kinds.tier, no int, PRIMARY KEY (org, no));
        CREATE TABLE "order" ("N o" bigint, "%s" kinds.tier,
                              FOREIGN KEY ("N o", "%s") REFERENCES "A b"."Us""er" (no, org));
        INSERT INTO "order" VALUES (NULL, 'x');
        SELECT pgveil.protect('"A b"."Us""er"', 'Id');
    """)
    [link] = steward.table("order").ownership.path
    assert (link.columns, link.table, link.referenced) == (("N o", "%s"), ("A b", 'Us"er'), ("no", "org"))
    with steward.as_reader():
        assert steward.rows("""SELECT FROM "A b"."Us""er" WHERE org = 'x'::kinds.tier""") == []


def test_keys_that_only_come_back_are_hidden_and_are_no_second_path(clinic):
    clinic.run("""
        ALTER TABLE people ADD manager int REFERENCES people, ADD last_visit int REFERENCES visits;
        CREATE TABLE bills (id int PRIMARY KEY, visit int REFERENCES visits);
        ALTER TABLE visits ADD follows int REFERENCES visits, ADD bill int REFERENCES bills;
    """)
    clinic.run(PROTECT)
    assert paths(clinic)["bills"] == "bills (visit) -> visits (pid) -> people"
    assert dict(
        clinic.rows("SELECT name::text, hidden_columns FROM pgveil.tables WHERE hidden_columns > '{}'")
    ) == {
        "people": ["manager", "last_visit"],
        "visits": ["follows", "bill"],
    }
    clinic.run("SELECT pgveil.show('people', 'manager')")
    clinic.run(PROTECT)
    assert "manager" in clinic.visible("people")


def test_all_tables_with_two_paths_are_listed_and_the_hint_works(clinic):
    clinic.run(f"""
        {TRANSFERS};
        CREATE TABLE fees (transfer int REFERENCES transfers (id));
        CREATE TABLE "Notes" ("By" int REFERENCES people, visit int REFERENCES visits);
    """)
    error = clinic.refused("55000", PROTECT)
    assert error.message_primary.endswith('from public."Notes", public.transfers')
    assert "public.transfers.receiver (to public.people) or public.transfers.sender" in error.message_detail
    via = re.search(r"via => E?'.*?'", error.message_hint)[0]
    clinic.run(f"SELECT pgveil.protect('people', 'id', {via})")
    assert {"Notes", "transfers", "fees"} < clinic.declared()


@pytest.mark.parametrize(
    "key", ["transfers.sender", "public.transfers.sender", "transfers.transfers_sender_fkey"]
)
def test_a_pick_is_remembered_and_hides_the_other_key(clinic, key):
    clinic.run(TRANSFERS)
    clinic.run("SELECT pgveil.protect('people', 'id', via => %s)", [key])
    clinic.run(PROTECT)
    assert paths(clinic)["transfers"] == "transfers (sender) -> people"
    assert clinic.visible("transfers") == ["id", "sender"]
    clinic.run("SELECT pgveil.protect('people', 'id', via => '{transfers.receiver}')")
    assert clinic.visible("transfers") == ["id", "receiver"]


def test_the_same_key_twice_is_one_path(clinic):
    clinic.run("ALTER TABLE visits ADD FOREIGN KEY (pid) REFERENCES people NOT VALID")
    clinic.run(PROTECT)
    assert [link.validated for link in clinic.table("visits").foreign_keys] == [True]


def test_picks_may_not_form_a_circle(clinic):
    clinic.run("""
        CREATE TABLE bills (id int PRIMARY KEY, visit int REFERENCES visits);
        ALTER TABLE visits ADD bill int REFERENCES bills;
    """)
    error = clinic.refused("22023", "SELECT pgveil.protect('people', 'id', via => '{visits.bill}')")
    assert "circle" in error.message_primary


def test_a_skipped_table_stays_out_with_those_that_need_it(clinic):
    clinic.run(f"{TRANSFERS}; CREATE TABLE fees (transfer int REFERENCES transfers (id))")
    clinic.run("SELECT pgveil.protect('people', 'id', skip => '{transfers}')")
    assert clinic.declared() == {"regions", "people", "visits", "drugs"}
    assert clinic.notices[-1].endswith(
        "public.fees (its key (transfer) -> public.transfers leads to a table that is left out too), "
        "public.transfers (it is in skip)"
    )
    clinic.refused("55000", "SELECT pgveil.expose('fees')")


def test_a_second_population_makes_shared_tables_ambiguous(clinic):
    clinic.run("""
        CREATE TABLE doctors (id int PRIMARY KEY);
        ALTER TABLE visits ADD doctor int REFERENCES doctors;
        ALTER TABLE people ADD gp int REFERENCES doctors;
    """)
    clinic.run(PROTECT)
    assert "doctor" in clinic.visible("visits")
    assert clinic.refused("55000", "SELECT pgveil.protect('doctors', 'id')").message_primary.endswith(
        "visits"
    )
    clinic.run("SELECT pgveil.protect('doctors', 'id', via => '{visits.pid}')")
    populations = dict(clinic.rows("SELECT name::text, population::text FROM pgveil.tables WHERE private"))
    assert populations == {"doctors": "doctors", "people": "people", "visits": "people", "drugs": "people"}
    assert {"doctor", "gp"}.isdisjoint(clinic.visible("visits") + clinic.visible("people"))


def test_protecting_a_linked_table_starts_a_population_for_it_and_those_below(clinic):
    clinic.run("SELECT pgveil.protect('visits', 'pid')")
    clinic.run(PROTECT)
    ownership = clinic.table("drugs").ownership
    assert (ownership.population.name, ownership.person, len(ownership.path)) == ("visits", "pid", 1)
    assert "pid" in clinic.visible("visits")


def test_a_partitioned_table_is_one_table(steward):
    steward.run("""
        CREATE TABLE people (id int PRIMARY KEY) PARTITION BY HASH (id);
        CREATE TABLE people0 PARTITION OF people FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        CREATE TABLE events (pid int REFERENCES people, day int) PARTITION BY RANGE (day);
        CREATE TABLE events0 PARTITION OF events DEFAULT;
        CREATE TABLE aside (pid int REFERENCES people0);
    """)
    steward.run(PROTECT)
    assert paths(steward) == {"events": "events (pid) -> people"}
    assert steward.table("people").ownership.one_row_each
    for table in ("people0", "events0", "aside"):
        steward.refused("55000", "SELECT pgveil.expose(%s)", table)


def test_rows_without_an_owner_are_counted(steward):
    steward.run("""
        CREATE TABLE accounts (id int PRIMARY KEY, person int); INSERT INTO accounts VALUES (1, 7), (2, NULL);
        CREATE TABLE logins (account int); INSERT INTO logins VALUES (1), (1), (2), (NULL), (99);
        ALTER TABLE logins ADD FOREIGN KEY (account) REFERENCES accounts NOT VALID;
        SELECT pgveil.protect('accounts', 'person');
    """)
    counts = re.findall(r"rows of public.(\w+) that have no owner.*: (\d+)", "\n".join(steward.notices))
    assert counts == [("accounts", "1"), ("logins", "3")]
    assert steward.value("SELECT current_user") == steward.user


def test_protect_makes_a_public_table_private_unless_its_key_is_hidden(steward):
    steward.run("""
        CREATE TABLE people (id int PRIMARY KEY);
        CREATE TABLE reviews (author int REFERENCES people);
        CREATE TABLE tags (id int PRIMARY KEY, created_by int REFERENCES people);
        CREATE TABLE labels (tag int REFERENCES tags);
        SELECT pgveil.expose('reviews'), pgveil.expose('labels');
        SELECT pgveil.expose('tags', hide => '{created_by}');
    """)
    steward.run(PROTECT)
    assert steward.rows("SELECT name::text FROM pgveil.tables WHERE NOT private") == [("labels",), ("tags",)]
    assert "public.reviews was public and is now private" in steward.notices
    assert not any(table.problem for table in steward.policy().tables.values())


def test_protect_warns_of_a_public_table_that_it_closes_but_cannot_reach(steward):
    steward.run("""
        CREATE TABLE people (id varchar PRIMARY KEY); CREATE TABLE cards (holder char(4) REFERENCES people);
        SELECT pgveil.expose('cards');
    """)
    steward.run(PROTECT)
    assert steward.table("cards").problem
    assert "closed to analysts: public.cards" in steward.notices[-1]


def test_the_table_that_a_person_column_refers_to_holds_people(steward):
    steward.run("""
        CREATE TABLE people (id int PRIMARY KEY);
        CREATE TABLE visits (pid int REFERENCES people, escort int REFERENCES people);
        CREATE TABLE bills (pid int REFERENCES people);
        SELECT pgveil.protect('visits', 'pid');
    """)
    assert (steward.declared(), steward.visible("visits")) == ({"visits"}, ["pid"])
    steward.refused("55000", "SELECT pgveil.expose('bills')")


def test_a_public_table_may_not_show_a_key_to_people(clinic):
    clinic.run("CREATE TABLE tags (name text, created_by int REFERENCES people)")
    hint = clinic.refused("55000", "SELECT pgveil.expose('tags')").message_hint
    clinic.run("SELECT " + hint[hint.index("pgveil.expose") : -1])
    assert clinic.visible("tags") == ["name"]
    clinic.refused("55000", "SELECT pgveil.show('tags', 'created_by')")


@pytest.mark.parametrize("call", ["expose(%s)", "protect(%s, 'id')", "protect_rows(%s)"])
def test_only_ordinary_tables_of_one_s_own_can_be_declared(clinic, call):
    clinic.run("""
        CREATE VIEW a_view AS TABLE people; CREATE MATERIALIZED VIEW a_copy AS TABLE people;
        CREATE TEMP TABLE scratch (id int); CREATE SEQUENCE counter;
        CREATE TABLE elder (id int); CREATE TABLE heir () INHERITS (elder);
    """)
    system = ["pg_class", "information_schema.sql_parts", "pgveil.ledger", "pgveil._analysts", "4000000000"]
    for table in ["a_view", "a_copy", "scratch", "counter", "elder", "heir", *system]:
        assert clinic.refused("55000", f"SELECT pgveil.{call}", table).message_hint


def test_row_level_security_is_refused_with_the_remedy(clinic):
    clinic.run("CREATE TABLE notes (pid int REFERENCES people); ALTER TABLE notes ENABLE ROW LEVEL SECURITY")
    for statement in (PROTECT, "SELECT pgveil.protect('notes', 'pid')"):
        hint = clinic.refused("55000", statement).message_hint
        assert f"ALTER ROLE {clinic.policy().reader} BYPASSRLS" in hint
        assert "disable" not in hint.lower()


def test_the_hint_is_right_about_who_may_let_the_reader_bypass_it(host, owner):
    statement = f"ALTER ROLE {owner.policy().reader} BYPASSRLS"
    owner.refused("42501", statement)
    host.connect(owner.database, host.role("CREATEROLE BYPASSRLS")).refused("42501", statement)
    host.superuser.run(f"ALTER ROLE {owner.user} BYPASSRLS")
    if owner.connection.info.server_version < 160000:
        owner.refused("42501", statement)
    else:
        owner.run(statement)


def test_row_level_security_is_no_obstacle_to_a_reader_that_bypasses_it(host, owner):
    owner.run("CREATE TABLE people (id int); ALTER TABLE people ENABLE ROW LEVEL SECURITY")
    host.superuser.run(f"ALTER ROLE {owner.policy().reader} BYPASSRLS")
    owner.run(PROTECT)
    before = owner.policy()
    assert before.tables[PEOPLE].problem is None
    host.superuser.run(f"ALTER ROLE {before.reader} NOBYPASSRLS")
    assert owner.table("people").problem
    assert owner.policy().version != before.version


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        ("22023", "protect(NULL, 'id')"),
        ("42703", "protect('people', 'ID')"),
        ("42703", "protect('people', 'ctid')"),
        ("42703", "protect('people', NULL)"),
        ("42804", "protect('odd', 'document')"),
        ("42804", "protect('odd', 'documents')"),
        ("22023", "protect('people', 'id', via => NULL)"),
        ("22023", "protect('people', 'id', via => '{NULL}')"),
        ("22023", "protect('people', 'id', via => '{pid}')"),
        ("22023", "protect('people', 'id', via => '{visits.cost}')"),
        ("22023", "protect('people', 'id', via => '{transfers.sender, transfers.receiver}')"),
        ("22023", "protect('people', 'id', skip => '{NULL}')"),
        ("22023", "protect('people', 'id', skip => '{visits}')"),
        ("55000", "expose('people')"),
        ("42703", "expose('regions', hide => '{nope}')"),
        ("42703", "hide('people', 'nope')"),
        ("42703", "show('people', NULL)"),
        ("42704", "hide('odd', 'document')"),
        ("42704", "undeclare('odd')"),
    ],
)
def test_a_bad_declaration_is_refused_with_a_hint(clinic, sqlstate, call):
    clinic.run(f"{TRANSFERS}; CREATE TABLE odd (document json, documents json[])")
    assert clinic.refused(sqlstate, f"SELECT pgveil.{call}").message_hint


def test_a_hidden_column_takes_its_keys_with_it_but_not_the_path(clinic):
    clinic.run("SELECT pgveil.hide('people', 'id')")
    assert (clinic.visible("people"), clinic.table("people").primary_key) == (["region", "phone"], ())
    assert clinic.table("visits").foreign_keys == ()
    assert clinic.table("visits").ownership.path[0].referenced == ("id",)
    clinic.run("SELECT pgveil.show('people', 'id')")
    assert len(clinic.table("visits").foreign_keys) == 1


def test_new_tables_and_columns_wait_for_the_next_declaration(clinic):
    clinic.run(
        "ALTER TABLE people ADD email text, ADD ssn text; CREATE TABLE notes (pid int REFERENCES people)"
    )
    assert ("email" in clinic.visible("people"), "notes" in clinic.declared()) == (False, False)
    clinic.refused("55000", "SELECT pgveil.show('people', 'email')")
    clinic.run("SELECT pgveil.hide('people', 'ssn')")
    clinic.run(PROTECT)
    assert (clinic.visible("people"), "notes" in clinic.declared()) == (
        ["id", "region", "phone", "email"],
        True,
    )


def test_a_hidden_column_stays_hidden_under_a_visible_one_s_name(clinic):
    clinic.run("SELECT pgveil.hide('people', 'phone')")
    clinic.run("ALTER TABLE people DROP region; ALTER TABLE people RENAME phone TO region")
    assert clinic.visible("people") == ["id"]
    clinic.run(PROTECT)
    assert clinic.visible("people") == ["id"]


def test_undeclare_takes_the_tables_below_and_the_reader_s_grants(clinic):
    clinic.run("CREATE SCHEMA far; CREATE TABLE far.scans (visit int REFERENCES visits)")
    clinic.run(PROTECT)
    clinic.run("SELECT pgveil.undeclare('visits')")
    assert clinic.declared() == {"people", "regions"}
    assert not clinic.value("SELECT has_schema_privilege(reader, 'far', 'USAGE') FROM pgveil.settings")
    with clinic.as_reader():
        clinic.run("TABLE people")
        clinic.refused("42501", "TABLE visits")
        clinic.refused("42501", "TABLE drugs")
