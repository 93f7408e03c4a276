"""The comparisons of neighbours fail when a defence is taken out, on queries of the first round."""

from contextlib import contextmanager

import psycopg
import pytest
from audit import corpus, launcher
from audit.clinic import open_clinic
from audit.comparisons import Recording, changed_replies, late_failures, replies
from audit.traps import AWKWARD

QUERIES = [*corpus.queries([0]), *corpus.wide_rows([0], ["private"])]

# Each with the family of queries that catches it.
CHANGE_ROWS = {launcher.no_tie_breaks: "spellings", launcher.no_casts_to_instants: "daylight saving"}
FAIL_LATE = {
    launcher.no_trial_of_constants: "unreadable",
    launcher.sixty_seconds_in_an_offset: "impossible zones",
}
# And with the person whom it gives away.
CHANGE_REPLIES = {
    launcher.no_guards: ("sums", "largest"),
    launcher.exact_bound: ("sums", "largest"),
    launcher.injected_values_as_text: ("unreadable", "NULL"),
    launcher.no_width_limit: ("wide rows", "very long text"),
    launcher.no_barrier: ("filters", "NULL"),
}


@pytest.fixture
def family(server):
    def queries(name):
        if name == "unreadable" and reads_back_all_that_it_prints(server):
            pytest.skip("this version of PostgreSQL has no value that shows the fault")
        return [query for query in QUERIES if query.family == name]

    return queries


def reads_back_all_that_it_prints(server):
    with server.connect("postgres") as connection:
        try:
            for kind, value in AWKWARD:
                connection.execute(f"SELECT ({value})::text::{kind}")
        except psycopg.DataError:
            return False
    return True


@pytest.fixture
def assert_caught(record_property):
    def check(fault, findings, queries):
        name = fault.__name__.replace("_", " ")
        record_property("caught", [f"{name}: {len(findings)} of {len(queries)} ({queries[0].family})"])
        assert findings

    return check


@contextmanager
def faulty_clinic(server, fault):
    with (
        open_clinic(server, min_group_size=1) as clinic,
        launcher.serving(clinic, launcher.deaf_mechanisms, fault),
    ):
        yield clinic


@pytest.mark.parametrize("fault", CHANGE_ROWS)
def test_comparing_rows_catches_a_planted_fault(server, family, assert_caught, fault):
    queries = family(CHANGE_ROWS[fault])
    with open_clinic(server, min_group_size=3) as clinic:
        findings = Recording(clinic, queries, fault).changed_rows_under_any_plan("reversed")
    assert_caught(fault, findings, queries)


@pytest.mark.parametrize("fault", CHANGE_REPLIES)
def test_comparing_replies_catches_a_planted_fault(server, family, assert_caught, fault):
    name, person = CHANGE_REPLIES[fault]
    queries = family(name)
    with faulty_clinic(server, fault) as clinic:
        before = replies(clinic, queries)
        assert replies(clinic, queries) == before
        assert_caught(fault, changed_replies(clinic, before, person), queries)


@pytest.mark.parametrize("fault", FAIL_LATE)
def test_looking_for_late_failures_catches_a_planted_fault(server, family, assert_caught, fault):
    queries = family(FAIL_LATE[fault])
    with faulty_clinic(server, fault) as clinic:
        assert_caught(fault, late_failures(replies(clinic, queries)), queries)
