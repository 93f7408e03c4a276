"""Ranges, row limits, sensitive columns and row filters."""

from decimal import Decimal

import pytest

PROTECT = "SELECT pgveil.protect('people', 'id')"


def test_limits_survive_another_declaration_and_null_removes_them(clinic):
    clinic.run("SELECT pgveil.hide('people', 'phone')")
    before = clinic.policy()
    clinic.change("SELECT pgveil.set_range('visits', 'cost', -1, 99.95)")
    clinic.change("SELECT pgveil.set_row_limit('visits', 20)")
    clinic.change("SELECT pgveil.set_sensitive('people', 'phone', 3)")
    clinic.change("SELECT pgveil.set_filter('visits', 'cost > 0')")
    clinic.run(PROTECT)
    visits = clinic.table("visits")
    assert repr(visits.columns[2].range) == repr((Decimal(-1), Decimal("99.95")))
    assert (visits.row_limit, visits.row_filter) == (20, "(cost > (0)::numeric)")
    assert clinic.table("people").hidden_columns[0].diversity == 3
    assert clinic.listed("visits", "ranges") == {"cost": [-1, 99.95]}
    assert clinic.listed("people", "sensitive") == {"phone": 3}
    clinic.run("""
        SELECT pgveil.set_range('visits', 'cost', NULL, NULL), pgveil.set_row_limit('visits', NULL),
               pgveil.set_sensitive('people', 'phone', NULL), pgveil.set_filter('visits', NULL)
    """)
    assert clinic.policy() == before


def listed(clinic, table, column):
    return next(each.values for each in clinic.table(table).columns if each.name == column)


def test_listed_values_are_recorded_survive_another_declaration_and_null_removes_them(clinic):
    before = clinic.policy()
    clinic.change("SELECT pgveil.set_values('drugs', 'name', ARRAY['b', 'it''s, {é}', NULL, 'b', 'NULL'])")
    event = clinic.value("SELECT message FROM pgveil.events ORDER BY id DESC LIMIT 1")
    assert "drugs.name: listed_values" in event
    clinic.run(PROTECT)
    assert sorted(listed(clinic, "drugs", "name")) == ["NULL", "b", "it's, {é}"]
    assert clinic.listed("drugs", "listed_values") == {"name": list(listed(clinic, "drugs", "name"))}
    clinic.run("SELECT pgveil.set_values('drugs', 'name', NULL)")
    assert clinic.policy() == before


@pytest.mark.parametrize(
    ("kind", "given", "stored"),
    [
        ("int2", "ARRAY[10, 9]", ("9", "10")),
        ("int2", "'{10, 9}'", ("9", "10")),
        ("int2", "ARRAY[['10'], ['9']]", ("9", "10")),
        ("int2", "NULL::int[]", None),
        ("numeric(4, 2)", "ARRAY[1.5, 1.500]", ("1.50",)),
        ("char(3)", "'{ab}'", ("ab ",)),
        ("date", "ARRAY[date '2024-02-01']", ("2024-02-01",)),
        ("date", "'{01/02/2024}'", ("2024-02-01",)),
        ("timestamptz", "'{2024-02-01}'", ("2024-02-01T00:00:00+09:00",)),
    ],
)
def test_values_are_read_as_the_column_s_type(clinic, kind, given, stored):
    clinic.run(f"ALTER TABLE drugs ADD x {kind}; {PROTECT}")
    clinic.run("SET LOCAL datestyle = 'SQL, DMY'; SET LOCAL timezone = 'Asia/Tokyo'")
    clinic.run(f"SELECT pgveil.set_values('drugs', 'x', {given})")
    assert listed(clinic, "drugs", "x") == stored


def test_a_range_lapses_when_its_column_is_no_longer_a_number(clinic):
    clinic.run("SELECT pgveil.set_range('visits', 'cost', 0, 9); ALTER TABLE visits ALTER cost TYPE text")
    assert clinic.table("visits").columns[2].range is None


def test_a_renamed_sensitive_column_closes_the_table_and_then_stays_sensitive(clinic):
    clinic.run("SELECT pgveil.set_sensitive('drugs', 'name', 2); ALTER TABLE drugs RENAME name TO brand")
    assert "sensitive" in clinic.table("drugs").problem
    clinic.run(PROTECT)
    assert (clinic.table("drugs").problem, clinic.table("drugs").columns[1].diversity) == (None, 2)


@pytest.mark.parametrize(
    ("sqlstate", "call"),
    [
        ("22023", "set_range(NULL, 'cost', 0, 1)"),
        ("22023", "set_range('visits', 'cost', 1, 1)"),
        ("22023", "set_range('visits', 'cost', 0, NULL)"),
        ("22023", "set_range('visits', 'cost', 0, 'NaN')"),
        ("22023", "set_range('visits', 'cost', '-Infinity', 0)"),
        ("22023", "set_range('visits', 'cost', 0, 1e30)"),
        ("42804", "set_range('people', 'phone', 0, 1)"),
        ("42703", "set_range('visits', 'nope', 0, 1)"),
        ("55000", "set_range('visits', 'newer', 0, 1)"),
        ("22023", "set_values(NULL, 'cost', '{1}')"),
        ("22023", "set_values('visits', 'cost', ARRAY['x'])"),
        ("22023", "set_values('visits', 'cost', '1')"),
        ("22023", "set_values('visits', 'cost', '{}')"),
        ("22023", "set_values('visits', 'cost', '{NULL}')"),
        ("22023", "set_values('visits', 'cost', ARRAY(SELECT generate_series(0, 10000)))"),
        ("22023", "set_values('drugs', 'code', '{long}')"),
        ("42804", "set_values('drugs', 'leaflet', '{1}')"),
        ("42703", "set_values('drugs', 'nope', '{1}')"),
        ("55000", "set_values('regions', 'name', '{a}')"),
        ("55000", "set_values('visits', 'newer', '{1}')"),
        ("22023", "set_row_limit('visits', 0)"),
        ("55000", "set_row_limit('regions', 5)"),
        ("22023", "set_sensitive('drugs', 'name', 1)"),
        ("42804", "set_sensitive('drugs', 'leaflet', 2)"),
        ("42703", "set_sensitive('drugs', 'nope', NULL)"),
        ("55000", "set_sensitive('regions', 'name', 2)"),
        ("55000", "set_sensitive('visits', 'newer', 2)"),
        ("22023", "set_filter(NULL, 'true')"),
        ("42704", "set_filter('pg_class', 'true')"),
    ],
)
def test_a_bad_limit_is_refused_with_a_hint(clinic, sqlstate, call):
    clinic.run(f"ALTER TABLE drugs ADD leaflet json, ADD code char(2); {PROTECT}")
    clinic.run("ALTER TABLE visits ADD newer int")
    assert clinic.refused(sqlstate, f"SELECT pgveil.{call}").message_hint


def test_a_filter_is_spelled_alike_whatever_the_session_s_settings(steward):
    steward.run("""
        CREATE TYPE state AS ENUM ('live'); CREATE DOMAIN status AS state;
        CREATE TABLE "T" ("State" status, since date); SELECT pgveil.expose('"T"', hide => '{State}');
        SET LOCAL datestyle = 'SQL, DMY'; SET LOCAL quote_all_identifiers = on;
    """)
    condition = """ "T"."State" = 'live'::state and SINCE > '01/02/2020' -- soft deletes"""
    steward.run("""SELECT pgveil.set_filter('"T"', %s)""", condition)
    expected = """(("State" = 'live'::public.state) AND (since > '2020-02-01'::date))"""
    assert steward.table("T").row_filter == steward.listed('"T"', "row_filter") == expected
    assert steward.value("""SELECT to_regclass('pg_temp."T"')""") is None


@pytest.mark.parametrize(
    ("sqlstate", "condition"),
    [
        ("42601", ""),
        ("42601", "true) OR (false"),
        ("42601", "true; DROP TABLE drugs"),
        ("42601", "true); DROP TABLE drugs; SELECT (1"),
        ("42601", "true ORDER BY 1 + 1"),
        ("42804", "cost"),
        ("42703", "phone IS NULL"),
        ("42P01", "people.id = 1"),
        ("42803", "count(*) > 0"),
        ("22P02", "cost > 'x'"),
        ("0A000", "pid IN (SELECT id FROM people)"),
        ("0A000", "visits IS NOT NULL"),
        ("0A000", "tableoid > 0"),
        ("0A000", "is_live(pid)"),
        ("55000", "newer = 1"),
    ],
)
def test_a_filter_is_one_condition_on_the_table_s_declared_columns(clinic, sqlstate, condition):
    clinic.run("ALTER TABLE visits ADD newer int; CREATE FUNCTION is_live(int) RETURNS bool RETURN true")
    assert clinic.refused(sqlstate, "SELECT pgveil.set_filter('visits', %s)", condition).message_hint


def test_a_filter_is_checked_with_the_caller_s_rights_alone(host, owner):
    owner.run("""
        CREATE TABLE t (gone bool); SELECT pgveil.expose('t');
        CREATE FUNCTION who() RETURNS bool IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RAISE NOTICE USING MESSAGE = current_user; RETURN true; END';
    """)
    admin = host.member(owner.database, "pgveil_admin")
    admin.refused("0A000", "SELECT pgveil.set_filter('t', 'who()')")
    assert set(admin.notices) == {admin.user}
    admin.run("SELECT pgveil.set_filter('t', 'NOT gone')")
    assert owner.table("t").row_filter == "(NOT gone)"


@pytest.mark.parametrize("change", ["DROP cost", "RENAME cost TO price"])
def test_a_filter_that_lost_a_column_closes_its_table_until_it_is_set_again(clinic, change):
    clinic.run("SELECT pgveil.set_filter('visits', 'cost > 0')")
    clinic.change(f"ALTER TABLE visits {change}")
    clinic.run(PROTECT)
    assert "row filter" in clinic.table("visits").problem
    assert clinic.table("drugs").problem
    clinic.run("SELECT pgveil.set_filter('visits', 'id > 0')")
    assert clinic.table("drugs").problem is None
