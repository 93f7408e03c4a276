"""A view is served by its definition, and only while analysts can see all that it reads."""

import pytest


@pytest.fixture
def viewing(clinic):
    clinic.run("""
        CREATE TYPE mood AS ENUM ('low');
        CREATE VIEW spend AS
            SELECT p.id, v.cost, 'low'::mood FROM people p JOIN visits v ON v.pid = p.id WHERE p.region > 0;
        CREATE VIEW costs AS SELECT cost FROM spend;
        SELECT pgveil.hide('people', 'phone'), pgveil.declare_view('spend'), pgveil.declare_view('costs');
    """)
    return clinic


def test_a_view_has_a_qualified_definition_and_the_reader_no_grant(viewing):
    view = viewing.table("spend")
    assert (view.ownership, view.problem, view.primary_key) == (None, None, ())
    assert (viewing.visible("spend"), viewing.listed("spend", "is_view")) == (["id", "cost", "mood"], True)
    assert viewing.table("people").definition is None
    viewing.run("SET LOCAL search_path = ''; SELECT pgveil._set_privileges()")
    with viewing.as_reader():
        viewing.run(f"SELECT id, cost, mood FROM ({view.definition}) AS spend")
        viewing.refused("42501", "TABLE public.spend")


def test_hide_show_and_undeclare_work_on_a_view(viewing):
    viewing.change("SELECT pgveil.hide('spend', 'id')")
    assert viewing.visible("spend") == ["cost", "mood"]
    viewing.change("SELECT pgveil.show('spend', 'id')")
    assert "id" in viewing.visible("spend")
    viewing.change("SELECT pgveil.undeclare('spend')")
    assert "spend" not in viewing.declared()
    assert "closed to analysts: public.costs" in viewing.notices[-1]


@pytest.mark.parametrize(
    ("change", "spelling"),
    [
        ("CREATE OR REPLACE VIEW spend AS SELECT 1 AS id, 77::numeric AS cost, 'low'::mood", "77"),
        ("ALTER TABLE visits RENAME TO stays", "public.stays"),
        ("ALTER TYPE mood RENAME VALUE 'low' TO 'down'", "'down'"),
    ],
)
def test_the_definition_is_live(viewing, change, spelling):
    viewing.change(change)
    assert spelling in viewing.table("spend").definition


def test_the_version_follows_what_only_a_definition_names(clinic):
    clinic.run("""
        CREATE TYPE tier AS ENUM ('a'); CREATE VIEW v AS SELECT 1 AS n WHERE 'a'::tier IS NULL;
        SELECT pgveil.declare_view('v');
    """)
    clinic.change("ALTER TYPE tier RENAME VALUE 'a' TO 'b'")
    clinic.change("CREATE OR REPLACE VIEW v AS SELECT 2 AS n WHERE 'b'::tier IS NULL")
    clinic.change("ALTER TYPE tier RENAME TO grade")


@pytest.mark.parametrize(
    "change",
    [
        "SELECT pgveil.hide('people', 'region')",
        "SELECT pgveil.undeclare('visits')",
        "ALTER TABLE visits RENAME cost TO price",
        "ALTER TABLE people ENABLE ROW LEVEL SECURITY",
        "CREATE OR REPLACE VIEW spend AS SELECT id, phone::numeric AS cost, 'low'::mood FROM people",
    ],
)
def test_a_view_closes_with_what_it_reads_and_so_do_those_above_it(viewing, change):
    viewing.change(change)
    assert viewing.table("spend").problem
    assert viewing.table("costs").problem


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("SELECT id FROM people WHERE phone > ''", "public.people.phone"),
        ("SELECT ctid AS place FROM people", "public.people.ctid"),
        ("SELECT (SELECT count(*) FROM secrets) FROM people", "public.secrets"),
        ("SELECT relname FROM pg_class", "pg_class"),
        ("SELECT row_to_json(p) FROM people p", "whole row"),
    ],
)
def test_a_view_that_reads_what_analysts_cannot_is_refused(viewing, query, named):
    viewing.run(f"CREATE TABLE secrets (word text); CREATE VIEW v AS {query}")
    error = viewing.refused("55000", "SELECT pgveil.declare_view('v')")
    assert named in error.message_primary
    assert error.message_hint


@pytest.mark.parametrize(
    ("sqlstate", "call", "hint"),
    [
        ("55000", "expose('spend')", "declare_view"),
        ("55000", "protect('spend', 'id')", "declare_view"),
        ("55000", "declare_view('people')", "protect"),
        ("55000", "declare_view('frozen')", "Materialized"),
        ("55000", "declare_view('pgveil.budgets')", "your own"),
        ("42809", "set_filter('spend', 'cost > 0')", "table"),
        ("42809", "set_range('spend', 'cost', 0, 1)", "table"),
    ],
)
def test_views_and_tables_are_not_mistaken_for_each_other(viewing, sqlstate, call, hint):
    viewing.run("CREATE MATERIALIZED VIEW frozen AS TABLE regions")
    assert hint in viewing.refused(sqlstate, f"SELECT pgveil.{call}").message_hint
