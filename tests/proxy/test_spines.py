"""`spine LEFT JOIN private ... GROUP BY`, as it is written."""

from pathlib import Path

import psycopg
import pytest

from support.answers import assert_same_answer, titled
from support.proxy import SHOW_ROUGH, deploy

# Nobody has plan 4 or 5. Only two people have a trial, of plan 4.
SCHEMA = """
CREATE TABLE plans (id int PRIMARY KEY, name varchar(9), tier text, price numeric(4, 1));
CREATE TABLE people (id int PRIMARY KEY, vip bool);
CREATE TABLE orders (id int PRIMARY KEY, person int REFERENCES people, plan int, placed timestamptz,
    total int);
CREATE TABLE trials (person int REFERENCES people, plan int);
INSERT INTO plans VALUES (1, 'a', 'low', 1), (2, 'b', NULL, 2.5), (3, NULL, 'low', NULL),
    (4, 'd', 'low', 4), (5, 'e', 'top', 5);
INSERT INTO people SELECT n, n % 2 = 0 FROM generate_series(1, 6000) n;
INSERT INTO orders
SELECT n, n, 1 + n % 3, timestamptz '2024-01-01' + n % 7 * interval '13 hours', nullif(n % 5, 4) * 10
FROM generate_series(1, 6000) n;
INSERT INTO trials SELECT n, CASE WHEN n <= 2 THEN 4 ELSE 1 END FROM generate_series(1, 6000) n;
SELECT pgveil.expose('plans'), pgveil.protect('people', person => 'id');
ANALYZE;
"""
TRIALS = """
SELECT price, count(person), count(*), coalesce(sum(plan), 0), sum(coalesce(plan, 0))
FROM plans p LEFT JOIN trials ON plan = p.id WHERE p.id IN (1, 4, 5) GROUP BY p.id ORDER BY p.id
"""
CASES = titled(Path(__file__).with_name("spines.sql"))


@pytest.fixture(scope="module")
def firm(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


@pytest.mark.parametrize(("title", "sql"), [case for case in CASES if not case.id.startswith("refused")])
def test_answer_equals_postgresqls(firm, title, sql):
    with firm.connect(epsilon="1e14") as analyst:
        assert_same_answer(analyst.execute(sql), firm.steward.execute(sql))


@pytest.mark.parametrize(("title", "sql"), [case for case in CASES if case.id.startswith("refused")])
def test_refusal_is_free_and_has_a_hint(firm, title, sql):
    with firm.connect(epsilon=0.5) as analyst:
        with pytest.raises(psycopg.errors.FeatureNotSupported) as refusal:
            analyst.execute(sql)
        assert refusal.value.diag.message_hint
        assert firm.charges(analyst) == 0


def test_a_withheld_group_is_blank_like_an_empty_one(firm):
    with firm.connect(epsilon=2) as analyst:
        analyst.execute(SHOW_ROUGH)
        large, *_ = analyst.execute(TRIALS).fetchall()
        analyst.execute("RESET pgveil.rough_figures")
        _, *others = analyst.execute(TRIALS).fetchall()
    assert large[1:] == pytest.approx([5998] * 4, rel=0.1)
    assert others == [(4, None, None, None, None), (5, None, None, None, None)]


def test_without_noise_a_withheld_group_does_not_pass_for_an_empty_one(firm):
    with firm.connect() as analyst, pytest.raises(psycopg.errors.FeatureNotSupported, match="withheld"):
        analyst.execute(TRIALS)


def test_aggregates_of_the_spine_alone_are_free(firm):
    sql = "SELECT tier, max(price) FROM plans p LEFT JOIN orders ON plan = p.id GROUP BY 1 ORDER BY 1"
    with firm.connect(epsilon=0.5) as analyst:
        assert analyst.execute(sql).fetchall() == firm.steward.execute(sql).fetchall()
        assert firm.charges(analyst) == 0
