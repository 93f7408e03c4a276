"""Right or refused, and private, on queries that nobody wrote."""

from collections import Counter

import psycopg
import pytest
from hypothesis import given, reject, settings

from pgveil.model.errors import ClientError
from support.answers import assert_same_answer
from support.engine import compile_releases, made_up_answers
from support.generated import EXTREME_PERSON, POLICY, ROWS_OF_NOBODY, SCHEMA, queries, repeatable
from support.neighbours import assert_within_sensitivity, neighbours
from support.proxy import deploy

MAX_REFUSED_SHARE = 0.05  # Of the queries that were generated to be answerable.
REFUSALS = ("0A000", "42501", "54000")


@pytest.fixture(scope="module")
def clinic(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA + ROWS_OF_NOBODY + POLICY)
        deployed.steward.execute("SELECT pgveil.configure('min_group_size', '1')")
        with deployed.serving():
            yield deployed


@pytest.fixture
def plain(server):
    """The same data without the rows of nobody, which answers leave out."""
    with server.database() as database, server.connect(database) as connection:
        connection.execute(SCHEMA)
        yield connection


def right_or_refused(clinic, analyst, plain, sql):
    """The reason for the refusal, if there is one."""
    before = clinic.charges(analyst)
    try:
        ours = analyst.execute(sql)
    except psycopg.Error as error:
        refusal = error.diag
        if refusal.sqlstate not in REFUSALS:
            raise
    else:
        assert_same_answer(ours, plain.execute(sql))
        return None
    assert refusal.message_hint
    assert clinic.charges(analyst) == before
    return refusal.message_primary


@pytest.mark.early
def test_a_generated_query_equals_postgresqls_answer_or_is_refused(clinic, plain, capsys):
    refusals = {}

    @settings(repeatable, max_examples=250)
    @given(queries)
    def check(query):
        refusals[query] = right_or_refused(clinic, analyst, plain, query.sql)

    with clinic.connect(epsilon="1e14") as analyst:
        check()

    answerable = [reason for query, reason in refusals.items() if query.answerable]
    with capsys.disabled():
        print(f"\nRefused: {refused_share(refusals.values()):.1%} of {len(refusals)} generated queries,")
        print(f"and {refused_share(answerable):.1%} of the {len(answerable)} that should be answerable.")
    assert refused_share(answerable) <= MAX_REFUSED_SHARE, Counter(filter(None, answerable))


def refused_share(reasons):
    return sum(map(bool, reasons)) / len(reasons)


@settings(repeatable, max_examples=100)
@given(query=queries)
def test_one_person_moves_a_generated_query_by_at_most_its_sensitivity(clinic, query):
    try:
        releases = compile_releases(clinic.steward, query.sql, k=3)
    except ClientError:
        reject()  # It is refused. Hypothesis draws another in its place.
    for bounded in releases:
        sql = bounded.sql(made_up_answers(bounded, [None, "0", "2", "2", "1"]))
        assert_within_sensitivity(bounded.spec, *neighbours(clinic.steward, bounded, EXTREME_PERSON, sql))
