"""Correlated aggregates and windows across people, each of which rows look up in an earlier answer."""

import re
from pathlib import Path

import psycopg
import pytest

from pgveil.rewriter.plan import Injected
from pgveil.rewriter.trees import nodes
from support.answers import titled
from support.engine import compile_releases, made_up_answers
from support.neighbours import assert_within_sensitivity, neighbours

QUERIES = titled(Path(__file__).parents[1] / "across.sql")
# An extreme member with rows in each group, who ties with many others.
NEWCOMER = """
INSERT INTO members VALUES (0, 1, 'gold', 2147483647, 29.99, 'NaN', 'infinity', '-infinity', NULL);
INSERT INTO workouts
SELECT 0, ('{run, swim, row}'::text[])[n % 4], 10 * (n % 9) FROM generate_series(1, 300) n"""
RANKED = "(SELECT percent_rank() OVER (ORDER BY age) AS r FROM members) t"


@pytest.fixture(autouse=True)
def in_schema(site, analyst):
    for connection in (site.steward, analyst):
        connection.execute("SET search_path = gym")
    yield
    site.steward.execute("RESET search_path")


def refusal(analyst, sql):
    with pytest.raises(psycopg.errors.FeatureNotSupported) as caught:
        analyst.execute(sql)
    return caught.value.diag


def qualified(sql):
    return re.sub(r"\b(branches|members|workouts|guests)\b", r"gym.\1", sql)


@pytest.mark.parametrize(("title", "sql"), QUERIES)
def test_the_answer_is_postgresqls(check, title, sql):
    check(sql)


@pytest.mark.parametrize(("title", "sql"), QUERIES)
def test_with_noise_only_what_needs_every_group_is_refused_before_the_charge(analyst, title, sql):
    analyst.execute("SET pgveil.epsilon = 0.5")
    if title.startswith("exact"):
        assert "small groups may be withheld" in refusal(analyst, f"EXPLAIN {sql}").message_primary
    else:
        assert analyst.execute(f"EXPLAIN {sql}").rowcount


@pytest.mark.parametrize(
    ("title", "sql"),
    [each for each in QUERIES if re.search("100, by|identical|LATERAL, |matches|person.s total$", each.id)],
)
def test_whatever_the_earlier_answers_were_one_person_moves_only_their_own_part(site, title, sql):
    later = [each for each in compile_releases(site.steward, qualified(sql), k=1) if _reads_answers(each)]
    assert later
    for bounded in later:
        read = bounded.sql(made_up_answers(bounded, [None, "1", "1", "2", "30", "80"]))
        assert_within_sensitivity(bounded.spec, *neighbours(site.steward, bounded, NEWCOMER, read))


def _reads_answers(bounded):
    return any(isinstance(node, Injected) for node in nodes(bounded.release))


def test_a_row_finds_one_group_though_an_answer_should_have_it_twice(site):
    sql = "SELECT count(*) FROM members m WHERE age > (SELECT avg(age) FROM members WHERE branch = m.branch)"
    *_, bounded = compile_releases(site.steward, qualified(sql), k=1)
    (answer,) = {node.input for node in nodes(bounded.release) if isinstance(node, Injected)}
    once, twice = (site.steward.execute(bounded.sql({answer: [[b"1", b"0"]] * n})).fetchall() for n in (1, 2))
    assert once == twice != site.steward.execute(bounded.sql({})).fetchall()


@pytest.mark.parametrize("epsilon", ["1", "1e14"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM members m WHERE age > (SELECT avg(age) FROM members WHERE locker = m.locker)",
        "SELECT avg(n) FROM (SELECT count(*) OVER (PARTITION BY locker) AS n FROM members) t",
    ],
)
def test_groups_that_are_mostly_withheld_end_in_a_refusal_that_says_so(analyst, sql, epsilon):
    analyst.execute(f"SET pgveil.epsilon = {epsilon}")
    refused = refusal(analyst, sql)
    assert re.search(
        r"own group, and about (100|[6-9]\d)% of the people are in with", refused.message_primary
    )
    assert "pgveil.belongs_to_person('gym.members', 'locker')" in refused.message_hint


def test_with_noise_a_public_row_without_a_group_is_null_and_not_zero(analyst):
    analyst.execute("SET pgveil.epsilon = 4")
    sql = "SELECT name, (SELECT count(*) FROM members WHERE branch = b.id) FROM branches b"
    counts = dict(analyst.execute(sql).fetchall())
    assert counts.pop("new") is None
    assert counts == pytest.approx(dict.fromkeys(["north", "east", "south", "west"], 240), abs=30)


def test_with_noise_a_price_that_many_pay_is_shared_out_among_the_tiles(analyst):
    """Four in seven pay 29.99, which a noisy percentile gives as 30."""
    analyst.execute("SET pgveil.epsilon = 20")
    sql = "SELECT count(*) FROM (SELECT ntile(3) OVER (ORDER BY fee) AS n FROM members) t GROUP BY n"
    assert analyst.execute(sql).fetchall() == [(pytest.approx(400, abs=120),)] * 3


def test_a_rough_earlier_figure_blanks_what_uses_it(analyst):
    analyst.execute("SET pgveil.epsilon = 1")
    sql = """SELECT count(*) FROM members m WHERE age > coalesce(
             (SELECT avg(age) FILTER (WHERE id = 7) FROM members WHERE id % 1 = m.id % 1), 0)"""
    assert analyst.execute(sql).fetchall() == [(None,)]


@pytest.mark.parametrize(
    ("reason", "sql"),
    [
        ("only by equalities", "FROM members m WHERE age > (SELECT avg(age) FROM members WHERE fee < m.fee)"),
        ("only by equalities", "FROM members m WHERE 1 > (SELECT avg(age - m.age) FROM members)"),
        ("another person", "FROM members m WHERE age > (SELECT avg(age) FROM members WHERE id = m.locker)"),
        ("an estimate", "FROM members m WHERE age = (SELECT max(age) FROM members WHERE branch = m.branch)"),
        ("an estimate", "FROM (SELECT age, max(age) OVER () AS top FROM members) t WHERE age >= top"),
        ("this window", "FROM (SELECT sum(age) OVER (ORDER BY joined) FROM members) t"),
        ("this window", "FROM (SELECT rank() OVER (ORDER BY joined) FROM members) t"),
        ("this window", "FROM (SELECT ntile(2) OVER () FROM members) t"),
        ("ranked by", "FROM (SELECT ntile(2) OVER (ORDER BY level) FROM members) t"),
        ("exact percent_rank", f"FILTER (WHERE r * r > 0.5) FROM {RANKED}"),
        ("exact percent_rank", f"FROM {RANKED} GROUP BY r"),
        ("exact percent_rank", f"FROM {RANKED} GROUP BY ceil(r * 4)"),
        ("exact percent_rank", f"FROM {RANKED} WHERE r > 0"),
        ("exact percent_rank", f"FROM {RANKED} WHERE r = 0.5"),
        ("exact percent_rank", f", avg(r) FROM {RANKED}"),
        (
            "counts or averages",
            "FROM branches b WHERE (SELECT count(*) FROM members WHERE branch = b.id) > 9",
        ),
    ],
)
def test_what_no_earlier_answer_can_give_is_refused_for_free(site, analyst, reason, sql):
    analyst.execute("SET pgveil.epsilon = 0.5")
    before = site.charges(analyst)
    refused = refusal(analyst, f"SELECT count(*) {sql}")
    assert reason in refused.message_primary
    assert refused.message_hint
    assert site.charges(analyst) == before
