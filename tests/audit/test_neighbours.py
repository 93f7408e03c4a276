"""Generated queries, on a database with and without each kind of extreme person."""

import re
from contextlib import contextmanager, suppress
from functools import cache
from itertools import cycle
from random import Random
from typing import NamedTuple

import psycopg
import pytest
from audit import launcher

from pgveil.model.errors import ClientError
from pgveil.model.release import Mechanism
from pgveil.rewriter.catalog import Undescribed
from support.generated import EXTREME_PEOPLE, POLICY, ROWS_OF_NOBODY, SCHEMA, WITHOUT_THEM, Writer
from support.neighbours import assert_within_sensitivity, compile_releases
from support.proxy import deploy

QUERIES, QUICK_QUERIES = 60, 8
QUICK_PEOPLE = ("NULL", "NaN", "largest", "odd spellings", "many groups")
PEOPLE = [
    pytest.param(each, marks=[] if each in QUICK_PEOPLE else pytest.mark.full) for each in EXTREME_PEOPLE
]
# Each has a planted fault that makes it differ.
CANARIES = {
    launcher.no_guards: "SELECT sum(units + 1) FROM doses",
    launcher.exact_bound: "SELECT sum(units) FROM doses",
}
# What the grammar does not write.
BY_HAND = [
    *CANARIES.values(),
    "SELECT amount, count(*), avg(amount) FROM payments GROUP BY 1",
    "SELECT strength, mode() WITHIN GROUP (ORDER BY units) FROM doses GROUP BY 1",
    "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY cost), max(at), corr(cost, ward) FROM visits",
    "SELECT avg(strength), pgveil.margin(avg(strength)), pgveil.bounded(sum(units), 3) FROM doses",
    "SELECT upper(name), count(DISTINCT name || name), min(born) FROM people GROUP BY 1",
    "SELECT count(*), sum(amount), avg(amount), max(day) FROM payments WHERE person = 0",
    "EXPLAIN SELECT count(*) FROM payments WHERE person = 0",
]
CHARGES = """SELECT rho, delta > 0, epsilon, kind, tables, mechanisms FROM pgveil.ledger
             WHERE analyst = %s AND query = %s"""


class Query(NamedTuple):
    sql: str
    mechanism: Mechanism = Mechanism.GAUSSIAN

    def suits(self, person):
        """Pairing a very large person's rows with each other would take hours."""
        return person != "100,000 rows" or len(re.findall(r"\b(?:payments|doses|w\d+ t\d+)\b", self.sql)) == 1


@pytest.fixture(scope="module")
def queries(full):
    generated = [Writer(Random(seed)).query().sql for seed in range(QUERIES if full else QUICK_QUERIES)]
    return list(map(Query, BY_HAND + generated, cycle(Mechanism)))


@contextmanager
def open_clinic(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA + ROWS_OF_NOBODY + POLICY)
        deployed.steward.execute("SELECT pgveil.configure('min_group_size', '1')")
        deployed.steward.execute("SET jit = off")
        yield deployed


@pytest.fixture(scope="module")
def clinic(server):
    with open_clinic(server) as deployed, launcher.serving(deployed, launcher.deaf_mechanisms):
        yield deployed


@contextmanager
def joined_by(clinic, person):
    def change(sql):
        # Checking the foreign keys of so many rows would take minutes.
        clinic.steward.execute(f"SET LOCAL session_replication_role = replica; {sql}")
        clinic.steward.execute("VACUUM ANALYZE people, visits, payments, doses")

    change(EXTREME_PEOPLE[person])
    try:
        yield
    finally:
        change(WITHOUT_THEM)


@pytest.fixture(scope="module")
def releases(clinic, queries):
    """Each with its exact totals. Those that are refused, or need the stage, are left to the wire."""
    found = []
    for query in (each for each in queries if not each.sql.startswith("EXPLAIN")):
        with suppress(ClientError, Undescribed):
            compiled = compile_releases(clinic.steward, query.sql, k=3, mechanism=query.mechanism)
            found += [(query, bounded, exact_totals(clinic, bounded)) for bounded in compiled]
    assert len({query for query, *_ in found}) > len(queries) / 2
    return found


def exact_totals(clinic, bounded):
    return bounded.totals(clinic.steward.execute(bounded.sql({})))


@pytest.mark.parametrize("person", PEOPLE)
def test_exact_totals_move_by_at_most_the_sensitivity(clinic, releases, person):
    censuses_moved = 0
    with joined_by(clinic, person):
        for query, bounded, before in releases:
            if query.suits(person):
                after = exact_totals(clinic, bounded)
                assert_within_sensitivity(bounded.spec, before, after)
                censuses_moved += before.census != after.census
    assert censuses_moved


def observe(clinic, queries):
    """All that a new analyst sees of each query, as bytes, and what the ledger has on it."""
    seen = {}
    with clinic.connect(epsilon="1e14") as analyst:
        for query in queries:
            analyst.execute(f"SET pgveil.mechanism = {query.mechanism}")
            seen[query] = (
                *reply(analyst, query.sql),
                clinic.steward.execute(CHARGES, [analyst.info.user, query.sql]).fetchall(),
            )
    return seen


def reply(analyst, sql):
    analyst.notices.clear()
    try:
        cursor = analyst.execute(sql)
    except psycopg.Error as error:
        return "error", error.sqlstate, str(error), [*analyst.notices]
    result = cursor.pgresult
    rows = [[result.get_value(row, at) for at in range(result.nfields)] for row in range(result.ntuples)]
    return "answer", [tuple(column) for column in cursor.description], rows, [*analyst.notices]


@pytest.fixture(scope="module")
def seen_without(clinic):
    """Notices count down the budget, so only equal sequences of queries can be compared."""
    return cache(lambda queries: observe(clinic, queries))


@pytest.mark.parametrize("person", PEOPLE)
def test_rows_errors_notices_and_charges_depend_on_nobody_but_through_a_mechanism(
    clinic, queries, seen_without, person
):
    asked = tuple(query for query in queries if query.suits(person))
    before = seen_without(asked)
    assert (
        sum(outcome == "answer" and bool(charges) for outcome, *_, charges in before.values())
        > len(asked) / 2
    )
    with joined_by(clinic, person):
        assert observe(clinic, asked) == before


@pytest.mark.full
@pytest.mark.parametrize("fault", CANARIES)
def test_the_same_comparison_catches_a_planted_fault(server, fault):
    asked = [Query(CANARIES[fault])]
    with open_clinic(server) as clinic, launcher.serving(clinic, launcher.deaf_mechanisms, fault):
        before = observe(clinic, asked)
        assert observe(clinic, asked) == before
        with joined_by(clinic, "largest"):
            assert observe(clinic, asked) != before
