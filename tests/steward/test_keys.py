"""Declared links, keys that are no path, and who is the same person."""

import pytest

from pgveil.model.policy import Link, Name, Ownership

PEOPLE = Name("public", "people")
TO_VISIT = Link(("visit",), Name("public", "visits"), ("id",), ("pg_catalog",), True)


def people_of(client):
    tables = client.policy().tables.values()
    return {table.name.name: table.ownership.people.name for table in tables if table.ownership}


@pytest.fixture
def warehouse(steward):
    steward.run("""
        CREATE TABLE people (id bigint PRIMARY KEY, org text, no int, nick text, UNIQUE (org, no));
        CREATE TABLE sales (buyer int, seller int, org varchar, no int, code char(4));
        INSERT INTO people VALUES (1); INSERT INTO sales VALUES (1), (2);
    """)
    return steward


@pytest.mark.parametrize("columns", ["'buyer'", "'{buyer}'", "ARRAY['buyer']"])
def test_a_link_is_a_path_that_is_not_validated(warehouse, columns):
    warehouse.run(f"SELECT pgveil.link('sales', {columns}, 'people'), pgveil.protect('people', 'id')")
    link = Link(("buyer",), PEOPLE, ("id",), ("pg_catalog",), False)
    assert warehouse.table("sales").ownership == Ownership(PEOPLE, "id", (link,), False)
    assert warehouse.table("sales").foreign_keys == (link,)
    assert warehouse.listed("sales", "links") == ["(buyer) -> people"]
    assert warehouse.notices[-1].endswith("left out of every answer: 1")
    warehouse.change(f"SELECT pgveil.unlink('sales', {columns})")
    assert "closed to analysts: public.sales" in warehouse.notices[-1]


def test_two_links_are_ambiguous_and_a_composite_one_can_be_picked(warehouse):
    warehouse.run("""
        SELECT pgveil.link('sales', 'buyer', 'people');
        SELECT pgveil.link('sales', '{no, org}', 'people', '{no, org}')
    """)
    error = warehouse.refused("55000", "SELECT pgveil.protect('people', 'id')")
    assert "public.sales.no_org_to_people" in error.message_detail
    warehouse.run("SELECT pgveil.protect('people', 'id', via => '{sales.no_org_to_people}')")
    assert warehouse.table("sales").ownership.path[0].referenced == ("no", "org")
    assert "buyer" not in warehouse.visible("sales")


def test_a_link_to_people_closes_a_public_table_even_through_an_undeclared_one(warehouse):
    warehouse.run("""
        CREATE TABLE carts (id int PRIMARY KEY, buyer int);
        SELECT pgveil.protect('people', 'id'), pgveil.expose('sales'), pgveil.link('sales', 'no', 'carts');
    """)
    assert warehouse.table("sales").problem is None
    warehouse.change("SELECT pgveil.link('carts', 'buyer', 'people')")
    assert "closed to analysts: public.sales" in warehouse.notices[-1]
    warehouse.refused("55000", "SELECT pgveil.expose('carts')")
    warehouse.change("DROP TABLE carts")  # It may be back after the next load.
    assert warehouse.table("sales").problem
    warehouse.change("SELECT pgveil.forget('public.carts')")
    assert warehouse.table("sales").problem is None


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE people DROP CONSTRAINT people_pkey",
        "ALTER TABLE sales ALTER buyer TYPE float8",
        "ALTER TABLE sales RENAME seller TO agent; SELECT pgveil.protect('people', 'id')",
    ],
)
def test_a_link_that_no_longer_holds_closes_its_table(warehouse, change):
    warehouse.run("""
        SELECT pgveil.link('sales', 'buyer', 'people'), pgveil.link('sales', 'seller', 'people');
        SELECT pgveil.protect('people', 'id', via => '{sales.buyer}');
    """)
    warehouse.change(change)
    assert warehouse.table("sales").problem


def test_a_link_uses_its_type_s_own_equality(steward):
    steward.run("""
        CREATE SCHEMA ext; CREATE EXTENSION citext SCHEMA ext;
        CREATE TABLE people (email ext.citext PRIMARY KEY); CREATE TABLE mails (email ext.citext);
        SELECT pgveil.link('mails', 'email', 'people'), pgveil.protect('people', 'email');
    """)
    assert steward.table("mails").ownership.path[0].operator_schemas == ("ext",)


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        ("22023", "link(NULL, 'buyer', 'people')"),
        ("22023", "link('sales', 'buyer', NULL)"),
        ("22023", "link('sales', NULL, 'people')"),
        ("22023", "link('sales', '{}', 'people')"),
        ("22023", "link('sales', '{no, no}', 'people', '{org, no}')"),
        ("22023", "link('sales', '{org, no}', 'people')"),
        ("42703", "link('sales', 'nope', 'people')"),
        ("42703", "link('sales', 'buyer', 'people', 'nope')"),
        ("42830", "link('people', 'id', 'sales')"),
        ("42804", "link('sales', '{code, no}', 'people', '{org, no}')"),
        ("55000", "link('sales', 'buyer', 'pg_class')"),
        ("42704", "unlink('sales', 'buyer')"),
    ],
)
def test_a_bad_link_is_refused_with_a_hint(warehouse, sqlstate, call):
    assert warehouse.refused(sqlstate, f"SELECT pgveil.{call}").message_hint


@pytest.fixture
def populations(clinic):
    clinic.run("""
        CREATE TABLE clicks (pid bigint); CREATE TABLE surveys (pid int, other int);
        CREATE TABLE mails (pid text);
        SELECT pgveil.protect(name, 'pid') FROM unnest('{clicks, surveys, mails}'::regclass[]) AS name;
        SELECT pgveil.undeclare('drugs');
    """)
    return clinic


def test_populations_that_are_the_same_people_share_one_name(populations):
    populations.change("SELECT pgveil.same_people('people', 'surveys')")
    populations.change("SELECT pgveil.same_people('surveys', 'clicks')")
    populations.run("SELECT pgveil.protect('surveys', 'pid')")
    together = dict.fromkeys(["people", "visits", "surveys", "clicks"], "clicks")
    assert people_of(populations) == together | {"mails": "mails"}
    assert populations.table("visits").ownership.population == PEOPLE
    assert populations.listed("visits", "people::text") == "clicks"
    populations.change("SELECT pgveil.separate_people('people', 'clicks')")
    assert (people_of(populations)["clicks"], people_of(populations)["surveys"]) == ("clicks", "people")


@pytest.mark.parametrize(
    "change", ["ALTER TABLE surveys ALTER pid TYPE float8", "SELECT pgveil.protect('surveys', 'other')"]
)
def test_populations_part_when_a_person_column_changes(populations, change):
    populations.run("SELECT pgveil.same_people('people', 'surveys')")
    populations.change(change)
    assert people_of(populations)["surveys"] == "surveys"


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        ("22023", "same_people('people', NULL)"),
        ("22023", "same_people('people', 'people')"),
        ("42704", "same_people('people', 'drugs')"),
        ("55000", "same_people('visits', 'clicks')"),
        ("55000", "same_people('people', 'regions')"),
        ("42804", "same_people('people', 'mails')"),
        ("42704", "separate_people('people', 'clicks')"),
    ],
)
def test_only_two_populations_with_like_ids_can_be_the_same_people(populations, sqlstate, call):
    assert populations.refused(sqlstate, f"SELECT pgveil.{call}").message_hint


@pytest.fixture
def pharmacy(clinic):
    clinic.run("""
        CREATE TABLE scripts (patient int REFERENCES people, visit int REFERENCES visits,
                              region int REFERENCES regions);
        SELECT pgveil.protect('people', 'id', via => '{scripts.patient}');
    """)
    return clinic


@pytest.mark.parametrize("key", ["visit", "scripts.visit", "scripts_visit_fkey"])
def test_a_key_to_the_same_person_is_visible_until_that_is_taken_back(pharmacy, key):
    before = pharmacy.table("scripts")
    pharmacy.change(f"SELECT pgveil.same_person('scripts', '{key}')")
    assert pharmacy.table("scripts").agreeing_links == (TO_VISIT,)
    assert "visit" in pharmacy.visible("scripts")
    assert pharmacy.listed("scripts", "same_person") == ["(visit) -> visits"]
    pharmacy.change(f"SELECT pgveil.not_same_person('scripts', '{key}')")
    assert pharmacy.table("scripts") == before


def test_same_person_settles_an_ambiguity_for_good(pharmacy):
    pharmacy.run("SELECT pgveil.undeclare('scripts')")
    pharmacy.run("SELECT pgveil.protect('people', 'id', same_person => '{scripts.visit}')")
    pharmacy.run("SELECT pgveil.protect('people', 'id')")
    scripts = pharmacy.table("scripts")
    assert (scripts.ownership.path[0].columns, scripts.agreeing_links) == (("patient",), (TO_VISIT,))
    pharmacy.run("SELECT pgveil.undeclare('scripts')")
    pharmacy.refused("55000", "SELECT pgveil.protect('people', 'id')")


def test_a_key_agrees_only_while_its_tables_hold_the_same_people(pharmacy):
    pharmacy.run("SELECT pgveil.same_person('scripts', 'visit'), pgveil.protect('visits', 'pid')")
    assert (pharmacy.table("scripts").agreeing_links, "visit" in pharmacy.visible("scripts")) == ((), False)
    pharmacy.run("SELECT pgveil.same_people('people', 'visits')")
    assert pharmacy.table("scripts").agreeing_links == (TO_VISIT,)
    pharmacy.run("ALTER TABLE visits ENABLE ROW LEVEL SECURITY")
    assert pharmacy.table("scripts").agreeing_links == ()


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        ("22023", "same_person('scripts', NULL)"),
        ("22023", "same_person('scripts', 'drugs.visit')"),
        ("55000", "same_person('scripts', 'patient')"),
        ("55000", "same_person('scripts', 'region')"),
        ("55000", "same_person('regions', 'id')"),
        ("42704", "not_same_person('scripts', 'visit')"),
        ("42704", "unignore('scripts', 'visit')"),
        ("55000", "protect('people', 'id', same_person => '{scripts.region}')"),
        ("55000", "protect('people', 'id', same_person => '{drugs.visit}')"),
        ("55000", "protect('people', 'id', ignore => '{drugs.visit}')"),
        ("22023", "protect('people', 'id', ignore => '{scripts.visit}', via => '{scripts.visit}')"),
        ("22023", "protect('people', 'id', ignore => '{NULL}')"),
        ("22023", "protect('people', 'id', same_person => NULL)"),
        ("22023", "protect('people', 'id', dry_run => NULL)"),
    ],
)
def test_a_bad_role_for_a_key_is_refused_with_a_hint(pharmacy, sqlstate, call):
    assert pharmacy.refused(sqlstate, f"SELECT pgveil.{call}").message_hint
