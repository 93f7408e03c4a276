"""Through the wire, no sequence with a target tells more about one person than it settles for."""

import re
from contextlib import contextmanager

import pytest
from audit import launcher
from audit.attacker import PEOPLE, SCHEMA, Sequence, Step, joined_by_target, sequence_attacker, table_row
from audit.corpus import Query
from audit.replies import ask

from support.proxy import deploy

OTHER_TEAM = f"INSERT INTO people SELECT generate_series(1001, {1000 + PEOPLE}), 'b', 120; ANALYZE"
IS_THERE = f"SELECT count(*) > {PEOPLE} FROM people WHERE id <= {PEOPLE} AND pay < FRESH"
OF_TEAM = f"SELECT count(*) > {PEOPLE} FROM people WHERE team = '{{}}' AND pay < FRESH"
SEQUENCES = {
    "where it stops": Sequence(
        [], Step(0.02, "SELECT count(*) FROM people WHERE id <= {edge} AND pay < FRESH"), 5, "stopped early"
    ),
    "a sibling": Sequence([Step(0.02, OF_TEAM.format("b"))], Step(0.02, OF_TEAM.format("a")), 5),
    "a top-up": Sequence([Step(0.1, IS_THERE)], Step(0.0015, IS_THERE), 30),
    "a second analyst": Sequence([Step(0.0015, IS_THERE)], Step(0.0015, IS_THERE, analyst=1), 30),
}
SAMPLES = 200


@pytest.fixture(scope="module")
def town(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA + OTHER_TEAM)
        yield deployed


@pytest.fixture
def is_violated(town, record_property):
    def attack(name, fault="none"):
        with sequence_attacker(town, SEQUENCES[name]) as analysts:
            finding = analysts.audit(SEQUENCES[name].last.sql, SAMPLES)
        record_property("finding", table_row(fault, "gaussian", name, finding))
        return finding.is_violation

    return attack


@pytest.mark.full
def test_no_sequence_proves_more_loss_than_it_settled_for(town, is_violated):
    with town.serving():
        assert [name for name in SEQUENCES if is_violated(name)] == []


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        pytest.param(launcher.exact_first_looks, "where it stops", marks=pytest.mark.full),
        (launcher.exact_siblings, "a sibling"),
        pytest.param(launcher.free_top_ups, "a top-up", marks=pytest.mark.full),
    ],
)
def test_the_same_sequences_catch_a_planted_fault(town, is_violated, fault, name):
    with launcher.serving(town, fault, launcher.no_delay):
        assert is_violated(name, fault.__name__.replace("_", " "))


@contextmanager
def second_analysts_pay_nothing(steward):
    (sound,) = steward.execute("SELECT pg_get_functiondef('pgveil.reserve'::regproc)").fetchone()
    faulty = sound.replace("coalesce(adopted.rho, ceiling)", "coalesce(adopted.rho / 1e6, ceiling)")
    assert faulty != sound
    steward.execute(faulty)
    try:
        yield
    finally:
        steward.execute(sound)


@pytest.mark.full
def test_a_second_analyst_who_does_not_pay_is_caught(town, is_violated):
    with launcher.serving(town, launcher.no_delay), second_analysts_pay_nothing(town.steward):
        assert is_violated("a second analyst", "second analysts pay nothing")


# Three analysts ask this in turn. The second can buy the first one's measurements.
VISITS = "FROM visits JOIN people ON id = person"
SESSION = [
    "SELECT count(*) FROM people WHERE team = 'b'",
    "EXPLAIN SELECT count(*) FROM people WHERE team = 'a'",
    "SELECT count(*) FROM people WHERE team = 'a'",
    "SELECT team, count(*), sum(pay) FROM people GROUP BY 1",
    f"SELECT count(*), avg(pay) {VISITS} WHERE team IN ('a', 'c')",
    f"SELECT team, count(*) {VISITS} GROUP BY 1",
    "SELECT count(*) FROM people WHERE id = 0",
    "SELECT epsilon_spent, percent_left FROM pgveil.my_budget",
]


def replies(town):
    town.steward.execute("SELECT pgveil.forget_answers()")
    queries, seen = [Query("session", sql, "UTC", "gaussian") for sql in SESSION], []
    for target in (0.5, 0.5, 0.1):
        for _, reply in ask(town, queries, options=f"-c pgveil.epsilon=30 -c pgveil.target_error={target}"):
            assert not reply.error
            seen.append(reply._replace(notices=[re.sub(r"\S+ \S+ UTC", "", each) for each in reply.notices]))
    return seen


def changed_replies(town, *faults):
    with launcher.serving(town, launcher.deaf_mechanisms, *faults):
        before = replies(town)
        with joined_by_target(town.steward):
            after = replies(town)
    assert any("is free" in notice for reply in before for notice in reply.notices)
    assert town.steward.execute("SELECT FROM pgveil.statements WHERE reused_from IS NOT NULL").rowcount
    assert any(rho < 0 for reply in before for rho, *_ in reply.charges), "nothing was settled for less"
    return [(old, new) for old, new in zip(before, after, strict=True) if old != new]


def test_rows_notices_plans_and_settlements_depend_on_nobody_but_through_a_mechanism(town):
    assert changed_replies(town) == []


def test_a_stop_that_the_true_count_decides_is_caught(town):
    assert changed_replies(town, launcher.stops_when_truly_empty)
