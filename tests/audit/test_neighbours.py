"""Generated queries, on a database with and without each kind of extreme person."""

import os
from collections import Counter
from functools import cache
from itertools import product

import pytest
from audit import corpus, launcher
from audit.clinic import EXTREME_PEOPLE, ROW_ORDERS, joined_by, open_clinic
from audit.comparisons import Recording, changed_replies, late_failures, replies, suits
from audit.replay import exact_totals

from support.neighbours import assert_within_sensitivity

FULL_ROUNDS = 4
MOST_SKIPPED = 0.1
QUICK_PEOPLE = ("NULL", "NaN", "largest", "odd spellings", "many groups")
PEOPLE = [
    pytest.param(each, marks=[] if each in QUICK_PEOPLE else pytest.mark.full) for each in EXTREME_PEOPLE
]
ORDERS = [pytest.param(each, marks=[] if each == "reversed" else pytest.mark.full) for each in ROW_ORDERS]


@pytest.fixture(scope="module")
def rounds(full):
    first = int(os.environ.get("AUDIT_SEED", "0")) * FULL_ROUNDS
    return range(first, first + (FULL_ROUNDS if full else 1))


@pytest.fixture(scope="module")
def queries(rounds):
    return corpus.queries(rounds)


def report(findings):
    return "\n\n".join(f"{query}\n{what}" for query, what in findings.items())


@pytest.fixture(scope="module")
def recording(server, queries):
    with open_clinic(server, min_group_size=3) as clinic:
        yield Recording(clinic, queries)


def test_at_most_a_tenth_of_the_queries_are_skipped(recording, queries, full, record_property):
    """A trap is not counted: its test is the reply, and a refusal is one."""
    people = EXTREME_PEOPLE if full else QUICK_PEOPLE
    traps = [query for query in queries if query.family in corpus.TRAPS]
    others = [query for query in queries if query not in traps]
    recorded, reasons = {query for query, _ in recording.reads}, Counter()
    for query, person in product(others, people):
        if query not in recorded:
            reasons[recording.errors.get(query, "it reads no private row")] += 1
        elif not suits(query, person):
            reasons["the person is too large for it"] += 1
    pairs, refused = len(others) * len(people), sum(trap in recording.errors for trap in traps)
    lines = [
        f"{len(others)} queries and {len(people)} people make {pairs} pairs.",
        f"Skipped: {reasons.total()} ({reasons.total() / pairs:.1%})",
        *(f"{count:6}  {reason}" for reason, count in reasons.most_common()),
        f"Besides, {refused} of {len(traps)} traps were refused.",
    ]
    record_property("skipped", lines)
    assert reasons.total() <= MOST_SKIPPED * pairs, "\n".join(lines)


@pytest.mark.parametrize("person", PEOPLE)
def test_one_person_changes_no_other_persons_rows(recording, person):
    with joined_by(recording.clinic, person):
        findings = recording.changed_rows(person)
    assert not findings, report(findings)


@pytest.mark.parametrize("order", ORDERS)
def test_no_row_order_or_plan_changes_a_persons_rows(recording, order):
    findings = recording.changed_rows_under_any_plan(order)
    assert not findings, report(findings)


@pytest.fixture(scope="module")
def totals_without(recording):
    return [exact_totals(recording.clinic.steward, *each) for each in recording.reads]


@pytest.mark.parametrize("person", PEOPLE)
def test_exact_totals_move_by_at_most_the_sensitivity(recording, totals_without, person):
    censuses_moved = 0
    with joined_by(recording.clinic, person):
        for (query, read), before in zip(recording.reads, totals_without, strict=True):
            if suits(query, person):
                after = exact_totals(recording.clinic.steward, query, read)
                try:
                    assert_within_sensitivity(read.spec, before, after)
                except (AssertionError, KeyError) as failure:
                    failure.add_note(str(query))
                    raise
                censuses_moved += before.histograms != after.histograms
    assert censuses_moved


@pytest.fixture(scope="module")
def deaf_clinic(server):
    with open_clinic(server, min_group_size=1) as clinic, launcher.serving(clinic, launcher.deaf_mechanisms):
        yield clinic


@pytest.fixture(scope="module")
def replies_without(deaf_clinic):
    return cache(lambda queries: replies(deaf_clinic, queries))


@pytest.mark.parametrize("person", PEOPLE)
def test_rows_errors_notices_and_charges_depend_on_nobody_but_through_a_mechanism(
    deaf_clinic, queries, replies_without, person
):
    before = replies_without(tuple(query for query in queries if suits(query, person)))
    findings = changed_replies(deaf_clinic, before, person)
    assert not findings, report(findings)


def test_nothing_fails_on_the_source_or_after_the_charge(queries, replies_without):
    findings = late_failures(replies_without(tuple(queries)))
    assert not findings, report(findings)


def test_no_row_is_so_wide_that_the_reply_changes(deaf_clinic, rounds):
    before = replies(deaf_clinic, corpus.wide_rows(rounds))
    findings = late_failures(before) | changed_replies(deaf_clinic, before, "very long text")
    assert not findings, report(findings)
