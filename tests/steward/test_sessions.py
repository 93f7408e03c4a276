"""Declaring that each value of a column is one person's."""

import pytest


def declared(clinic, table):
    return [column.name for column in clinic.table(table).columns if column.belongs_to_person]


@pytest.mark.parametrize("undoing", ["false", "NULL"])
def test_it_is_recorded_survives_another_declaration_and_can_be_taken_back(clinic, undoing):
    before = clinic.policy()
    clinic.change("SELECT pgveil.belongs_to_person('drugs', 'name')")
    event = clinic.value("SELECT message FROM pgveil.events ORDER BY id DESC LIMIT 1")
    assert "drugs.name: belongs_to_person = true" in event
    clinic.run("SELECT pgveil.protect('people', 'id')")
    assert declared(clinic, "drugs") == clinic.listed("drugs", "belongs_to_person") == ["name"]
    clinic.change(f"SELECT pgveil.belongs_to_person('drugs', 'name', {undoing})")
    assert clinic.policy() == before
    assert clinic.listed("drugs", "belongs_to_person") == []


@pytest.mark.parametrize(
    ("sqlstate", "arguments"),
    [
        ("22023", "NULL, 'name'"),
        ("55000", "'regions', 'name'"),
        ("42703", "'drugs', 'session'"),
        ("42703", "'drugs', NULL"),
        ("42703", "'drugs', 'session', false"),
        ("55000", "'drugs', 'newer'"),
        ("42804", "'drugs', 'taken'"),
        ("42804", "'drugs', 'notes'"),
        ("42809", "'homes', 'street'"),
    ],
)
def test_bad_input_is_refused_with_a_hint(clinic, sqlstate, arguments):
    clinic.run("""
        ALTER TABLE drugs ADD taken bool, ADD notes json;
        CREATE TABLE homes (id int PRIMARY KEY, street text);
        ALTER TABLE people ADD home int REFERENCES homes;
        SELECT pgveil.protect('people', 'id'), pgveil.protect_details('homes');
        ALTER TABLE drugs ADD newer int;
    """)
    assert clinic.refused(sqlstate, f"SELECT pgveil.belongs_to_person({arguments})").message_hint
