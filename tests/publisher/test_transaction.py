"""What a publication records, replaces and leaves behind."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import psycopg
import pytest

from pgveil.publisher import publish as publishing
from pgveil.publisher.recoding import SUPPRESSED, Recoding


def during(step, action):
    def progress(current, share):
        if current == step and not done:
            done.append(action())

    done = []
    return progress


def test_a_publication_is_recorded_for_good(town):
    summary = town.publish(method="full-domain", sensitive="illness", l=2, t=0.5, suppress=0.1).summary
    names = f"{town.schema}.people", f"{town.schema}.copy"
    assert town.published("source, copy, method, k, l, t, rows, suppressed, specification -> 'suppress'") == [
        (*names, "full-domain", 5, 2, Decimal("0.5"), summary.rows, summary.suppressed, 0.1)
    ]
    for edit in ("DELETE FROM", "TRUNCATE"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            town.run(f"{edit} pgveil.publications")


def test_publishing_the_same_people_again_warns_of_linking(town):
    assert town.publish().warnings == ()
    town.run("""
        DROP TABLE copy; ALTER TABLE people RENAME TO folk;
        CREATE TABLE pets AS SELECT id AS owner, age FROM folk;
        ALTER TABLE pets ADD FOREIGN KEY (owner) REFERENCES folk;
        SELECT pgveil.protect('folk', 'id')
    """)
    for table in ("folk", "pets"):
        [warning] = town.publish({"age": "{}"}, table=table, dry_run=True).warnings
        assert f"in {town.schema}.copy" in warning
        assert "can be linked" in warning


def test_only_a_copy_is_replaced_and_only_when_asked(town):
    town.publish()
    assert "give --replace" in town.refusal(k=50)
    assert any("give --replace" in warning for warning in town.publish(dry_run=True).warnings)
    assert town.publish(k=50, replace=True).measured.k >= 50
    town.run("SELECT pgveil.protect_rows('copy')")
    assert "declared private" in town.refusal(replace=True)
    town.run("DROP TABLE copy; CREATE TABLE copy AS SELECT 1")
    for into in ("copy", "people"):
        assert "not a published copy" in town.refusal(into=into, replace=True)
    assert town.rows("TABLE copy") == [(1,)]


def test_a_table_that_takes_the_name_during_the_search_survives(town):
    town.publish()
    with psycopg.connect(town.url, autocommit=True) as other:
        swap = f"DROP TABLE {town.schema}.copy; CREATE TABLE {town.schema}.copy AS SELECT 1"
        with pytest.raises(psycopg.errors.DuplicateTable):
            town.publish(replace=True, progress=during("Searching", lambda: other.execute(swap)))
    assert town.rows("TABLE copy") == [(1,)]


def test_a_view_on_a_copy_is_not_dropped_with_it(town):
    town.publish()
    town.run("CREATE VIEW shown AS TABLE copy")
    with pytest.raises(psycopg.errors.DependentObjectsStillExist):
        town.publish(replace=True)
    assert len(town.rows("TABLE shown")) == 600


@pytest.mark.parametrize(
    ("into", "cause"),
    [
        ("pgveil.copy", "cannot go into"),
        ("pg_temp.copy", "cannot go into"),
        ("absent.copy", "does not exist"),
        ("copy; DROP TABLE people", "as in SQL"),
        ("c" * 64, "63 bytes"),
    ],
)
def test_a_bad_name_for_the_copy_is_refused(town, into, cause):
    assert cause in town.refusal(into=into)


def test_rows_that_change_meanwhile_do_not_reach_the_copy(town):
    with psycopg.connect(town.url, autocommit=True) as other:
        change = f"DELETE FROM {town.schema}.people WHERE id > 3"
        town.publish(progress=during("Reading", lambda: other.execute(change)))
    assert (len(town.frame("people")), len(town.frame())) == (3, 600)


@pytest.mark.parametrize("step", ["Searching", "Verifying"])
def test_an_interruption_leaves_the_earlier_copy_and_nothing_else(town, step):
    def interrupt():
        raise KeyboardInterrupt

    town.publish()
    before = town.rows("TABLE copy")
    with pytest.raises(KeyboardInterrupt):
        town.publish(k=50, replace=True, progress=during(step, interrupt))
    assert (town.rows("TABLE copy"), town.tables(), len(town.published())) == (before, {"people", "copy"}, 1)


@pytest.mark.parametrize(
    ("target", "ignored", "finding"),
    [
        ({"k": 9}, {"k": 8}, "8 people"),
        ({"sensitive": "illness", "l": 3}, {"l": 2}, "2 sensitive values"),
        ({"sensitive": "illness", "t": 0.2}, {"t": 0.22}, "distance 0.2"),
        ({"sensitive": "pay", "t": 0.1}, {"t": 0.11}, "distance 0.1"),
        ({"method": "full-domain"}, {"suppress": 0.5}, "of the source's 600 rows"),
    ],
)
def test_verification_catches_a_search_that_falls_short(town, monkeypatch, target, ignored, finding):
    search = publishing.search
    monkeypatch.setattr(
        publishing,
        "search",
        lambda encoded, source, asked, advance: search(encoded, source, replace(asked, **ignored), advance),
    )
    assert finding in town.refusal(**target)


def test_verification_counts_people_and_not_rows(steward, monkeypatch):
    steward.run("""
        CREATE TABLE people AS SELECT pid, pid AS x
        FROM generate_series(1, 9) AS pid, generate_series(1, 5) AS visit;
        SELECT pgveil.protect('people', 'pid')
    """)
    search = publishing.search
    monkeypatch.setattr(
        publishing,
        "search",
        lambda encoded, *rest: search(
            replace(encoded, frequencies=replace(encoded.frequencies, people=None)), *rest
        ),
    )
    assert "a class has 1 people" in steward.refusal({"x": "{}"})


@pytest.mark.parametrize(
    ("classes", "t", "distance"),
    [([0, SUPPRESSED, SUPPRESSED], 0.2, "0.2500"), ([0, 1, SUPPRESSED], 0.3, "0.3750")],
    ids=["from the source", "from the copy"],
)
def test_verification_measures_t_against_both_tables(steward, monkeypatch, classes, t, distance):
    """Half of all rows are ill: a quarter of the first class's, and three quarters of the second's."""
    steward.run("""
        CREATE TABLE people AS SELECT x, n <= ill AS ill
        FROM (VALUES (1, 4, 1), (2, 12, 9), (3, 4, 0)) AS classes (x, size, ill),
             generate_series(1, size) AS n;
        SELECT pgveil.protect_rows('people')
    """)
    labels = [(str(each),) for each in range(max(classes) + 1)]
    recoding = Recoding(np.array(classes), labels, np.zeros((1, len(labels))))
    monkeypatch.setattr(publishing, "search", lambda *_: recoding)
    assert distance in steward.refusal({"x": "{}"}, k=2, sensitive="ill", t=t, suppress=1)
