"""The ledger's hash chain, the events, and spend that a restore has lost."""

import json

import pytest

VERIFY = "SELECT ok, first_bad_id, problem FROM pgveil.verify_ledger()"


@pytest.fixture
def ledger(steward):
    steward.run("SELECT pgveil.create_analyst('ana', 'pw', 4), pgveil.create_analyst('bob', 'pw', 4)")
    steward.run("SELECT pgveil.charge('ana', 'żółw ' || n, 0.01, true) FROM generate_series(1, 5) n")
    steward.run("ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only")
    return steward


def test_a_whole_ledger_verifies_under_any_settings(ledger):
    ledger.run(
        "SET LOCAL TimeZone = 'Asia/Tokyo'; SET LOCAL DateStyle = SQL; SET LOCAL extra_float_digits = -5"
    )
    head = ledger.value("SELECT encode(hash, 'hex') FROM pgveil.ledger WHERE id = 5")
    assert ledger.row("SELECT * FROM pgveil.verify_ledger()") == (True, 5, head, None, None)


def test_an_empty_ledger_verifies(steward):
    assert steward.row(VERIFY) == (True, None, None)


def test_a_change_to_any_column_is_found(ledger):
    values = {"text": "'x'", "numeric": "7", "bigint": "1", "ARRAY": "'{x}'", "bytea": "'x'"}
    values |= {"daterange": "'(,)'", "integer": "1", "boolean": "true"}
    columns = ledger.rows(
        "SELECT column_name, data_type FROM information_schema.columns "
        "WHERE (table_schema, table_name) = ('pgveil', 'ledger') AND column_name <> 'id'"
    )
    assert len(columns) > 10
    for column, kind in columns:
        with ledger.connection.transaction(force_rollback=True):
            ledger.run(f"UPDATE pgveil.ledger SET {column} = {values.get(kind, 'now()')} WHERE id = 3")
            assert ledger.row(VERIFY) == (False, 3, "row 3 was altered"), column


@pytest.mark.parametrize(("rows", "first"), [("id = 1", 1), ("id IN (2, 4)", 2), ("id > 3", 4), ("true", 1)])
def test_the_first_missing_row_is_named(ledger, rows, first):
    ledger.run(f"DELETE FROM pgveil.ledger WHERE {rows}")
    assert ledger.row(VERIFY) == (False, first, f"row {first} is missing")


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE pgveil._total_spend SET rho = 0",
        "UPDATE pgveil._analyst_spend SET lifetime_rho = 0.04",
        "UPDATE pgveil._analyst_spend SET period_rho = 0",
        "DELETE FROM pgveil._analyst_spend",
    ],
)
def test_lowered_running_totals_are_found(ledger, change):
    ledger.run(change)
    assert ledger.row(VERIFY) == (False, 5, "row 5 does not agree with the running totals")


def test_every_change_of_policy_is_an_event_without_its_password(clinic):
    steps = {
        "pgveil.create_analyst('ana', 'hunter2', 3)": "added analyst ana",
        "pgveil.set_password('ana', 'hunter3')": "changed analyst ana: password = replaced",
        "pgveil.set_budget('ana', 2)": "changed analyst ana: epsilon_limit = 2",
        "pgveil.configure_analyst('ana', 'suspended', true)": "changed analyst ana: suspended = true",
        "pgveil.drop_analyst('ana')": "removed analyst ana",
        "pgveil.configure('min_group_size', 9)": "changed settings: min_group_size = 9",
        "pgveil.hide('people', 'phone')": "changed column public.people.phone: hidden = true",
        "pgveil.set_row_limit('visits', 3)": "changed table public.visits: row_limit = 3",
        "pgveil.undeclare('drugs')": "removed table public.drugs",
    }
    for call, message in steps.items():
        last = clinic.value("SELECT max(id) FROM pgveil.events")
        clinic.run(f"SELECT {call}")
        kind, actor, text = clinic.row(
            "SELECT kind, actor, message FROM pgveil.events WHERE id = %s", last + 1
        )
        assert (kind, actor, text[: len(message)]) == ("policy", clinic.user, message)
    everything = clinic.value("SELECT string_agg(e::text, '') FROM pgveil.events e")
    assert "added table public.people" in everything
    assert "hunter" not in everything
    assert "SCRAM" not in everything
    clinic.refused("42501", "DELETE FROM pgveil.events")


def test_lost_spend_blocks_charges_until_it_is_recorded_once(ledger):
    charge = "SELECT pgveil.charge('ana', 'q', 0.001, false, seen => %s)"
    marks = []
    with ledger.connection.transaction(force_rollback=True):
        for name in ("ana", "bob"):  # Two proxies, of which one saw more.
            ledger.run("SELECT pgveil.charge(%s, 'lost', 0.02, true)", name)
            marks.append(json.dumps(ledger.value("SELECT pgveil.witness('{}')")))
        lost_delta = ledger.value("SELECT delta_spent FROM pgveil.settings")
    ledger.run(charge, None)  # From a proxy that has just started. It takes the first lost row's id.
    assert "backwards" in ledger.refused("55000", charge, marks[0]).message_primary
    for mark in marks:
        ledger.run("SELECT pgveil.witness(%s)", mark)
    ledger.refused("55000", charge, None)
    assert ledger.rows("SELECT analyst, rho::float FROM pgveil.record_missing_spend()") == [
        ("ana", 0.02),
        ("bob", 0.02),
    ]
    assert ledger.rows("SELECT pgveil.record_missing_spend()") == []
    assert ledger.row("SELECT rho_spent::float, delta_spent FROM pgveil.settings") == (0.091, lost_delta)
    ledger.run(charge, marks[1])
    assert ledger.row(VERIFY)[0]


def test_the_steward_can_record_spend_past_a_limit(ledger):
    ledger.run("SELECT pgveil.record_spend('bob', 5, 'on the staging clone')")
    assert ledger.value("SELECT epsilon_spent > epsilon_limit FROM pgveil.budgets WHERE analyst = 'bob'")
    assert ledger.value("SELECT delta_spent < delta / 2 FROM pgveil.settings")
    ledger.refused("22023", "SELECT pgveil.record_spend('bob', -1, 'a refund')")
