"""Steps that are keyed by a session's id are keyed by its owner too."""

import re

import psycopg
import pytest

from support.engine import compile_releases, time_estimate
from support.neighbours import assert_within_sensitivity, neighbours

# `{key}` is the session, or the basket, which has the same rows but is not declared.
STEPS = [
    "SELECT page, count(*), sum(total) FROM clicks JOIN purchases USING ({key}) GROUP BY 1 ORDER BY 1",
    """SELECT count(*), count(b.step), count(total) FROM clicks a
       LEFT JOIN clicks b ON b.{key} = a.{key} AND b.step > a.step AND b.page = 'cart'
       LEFT JOIN purchases p ON p.{key} = b.{key} WHERE a.page = 'home'""",
    "SELECT count(*), count(step), count(total) FROM clicks FULL JOIN purchases USING ({key})",
    """SELECT sum(n * n) FROM (
       SELECT count(*) AS n FROM clicks FULL JOIN purchases USING ({key}) GROUP BY {key}) t""",
    "SELECT count(*) FROM clicks WHERE {key} IN (SELECT {key} FROM purchases WHERE total > 2)",
    "SELECT count(*) FROM clicks WHERE ({key}, step) IN (SELECT {key}, total FROM purchases)",
    "SELECT count(*) FROM clicks WHERE {key} IN (SELECT {key} FROM purchases GROUP BY 1 HAVING count(*) > 1)",
    """SELECT count(*) FROM clicks
       WHERE {key} IS NOT NULL AND {key} NOT IN (SELECT {key} FROM purchases WHERE {key} IS NOT NULL)""",
    "SELECT count(*) FROM clicks c WHERE NOT EXISTS (SELECT FROM purchases p WHERE p.{key} = c.{key})",
    "SELECT sum((SELECT sum(total) FROM purchases p WHERE p.{key} = c.{key})) FROM clicks c",
    """SELECT sum(total) FROM clicks c,
       LATERAL (SELECT total FROM purchases p WHERE p.{key} = c.{key} ORDER BY total LIMIT 1) first""",
    "SELECT n, count(*) FROM (SELECT count(*) AS n FROM clicks GROUP BY {key}) t GROUP BY 1 ORDER BY 1",
    "SELECT avg(spent), count(*) FROM (SELECT sum(total) AS spent FROM purchases GROUP BY {key}) t",
    """SELECT avg(n) FROM (SELECT count(*) AS n FROM clicks LEFT JOIN purchases p USING ({key})
       WHERE p.{key} IS NOT NULL GROUP BY p.{key}) t""",
    """SELECT n, sum(total) FROM (SELECT {key}, count(*) AS n FROM clicks GROUP BY 1) c
       JOIN purchases USING ({key}) GROUP BY 1 ORDER BY 1""",
    "SELECT sum(length(page)) FROM (SELECT DISTINCT {key}, page FROM clicks) t",
    "SELECT sum(total) FROM (SELECT DISTINCT ON ({key}) * FROM purchases ORDER BY {key}, total DESC) t",
    """SELECT page, next, count(*) FROM (
       SELECT page, lead(page) OVER (PARTITION BY {key} ORDER BY step) AS next FROM clicks) t
       GROUP BY 1, 2 ORDER BY 1, 2""",
    """SELECT sum(place * spent) FROM (SELECT row_number() OVER (w ORDER BY total) AS place,
       sum(total) OVER w AS spent FROM purchases WINDOW w AS (PARTITION BY {key})) t""",
    "SELECT sum(n) FROM (SELECT {key}, step AS n FROM clicks UNION SELECT {key}, total FROM purchases) t",
    "SELECT count(*) FROM (SELECT {key} FROM clicks EXCEPT SELECT {key} FROM purchases) t",
    """SELECT sum(n * n) FROM (SELECT count(*) AS n FROM (
       SELECT {key} FROM clicks UNION ALL SELECT {key} FROM purchases) t GROUP BY {key}) t""",
]
# Against the steward's word, this shopper has a part in everyone's sessions.
INTRUDER = """
INSERT INTO shoppers VALUES (0, 'plan 0'); INSERT INTO cards VALUES (-1, 0);
INSERT INTO clicks SELECT 0, 's' || nullif(n, 800), n % 5, 'cart', n FROM generate_series(0, 800) n;
INSERT INTO purchases SELECT -1, 's' || nullif(n, 800), n % 9 - 2, n FROM generate_series(0, 800) n"""


@pytest.fixture(autouse=True)
def in_schema(site, analyst):
    for connection in (site.steward, analyst):
        connection.execute("SET search_path = funnel")
    yield
    site.steward.execute("RESET search_path")


def refusal(analyst, sql):
    with pytest.raises(psycopg.Error) as caught:
        analyst.execute(sql)
    return caught.value.diag


@pytest.mark.parametrize("sql", STEPS)
def test_a_step_by_session_has_postgresqls_answer(check, sql):
    check(sql.format(key="session"))


@pytest.mark.parametrize("sql", STEPS)
def test_a_wrong_declaration_moves_only_the_intruders_own_part(site, sql):
    sql = re.sub(r"\b(clicks|purchases)\b", r"funnel.\1", sql.format(key="session"))
    (bounded,) = compile_releases(site.steward, sql, k=1)
    assert_within_sensitivity(bounded.spec, *neighbours(site.steward, bounded, INTRUDER))


@pytest.mark.parametrize("sql", STEPS)
def test_without_the_declaration_the_refusal_names_it(analyst, sql):
    analyst.execute("SET pgveil.epsilon = 0.5")
    hint = refusal(analyst, sql.format(key="basket")).message_hint
    assert "pgveil.belongs_to_person('funnel." in hint
    assert "'basket')" in hint


def test_a_hint_names_only_what_is_still_to_be_declared(analyst):
    hint = refusal(analyst, "SELECT count(*) FROM clicks JOIN shoppers ON session = plan").message_hint
    assert hint.endswith("ask the steward for pgveil.belongs_to_person('funnel.shoppers', 'plan').")
    hint = refusal(analyst, "SELECT count(*) FROM clicks JOIN cards ON basket = cards.shopper").message_hint
    assert "belongs_to_person" not in hint


@pytest.mark.parametrize(
    ("sqlstate", "sql"),
    [
        ("42501", "SELECT session, count(*) FROM clicks GROUP BY 1"),
        ("42501", "SELECT DISTINCT session FROM clicks"),
        ("42501", "SELECT count(*) FROM clicks GROUP BY ROLLUP (session)"),
        ("0A000", "SELECT count(*) FROM clicks WHERE session NOT IN (SELECT session FROM purchases)"),
        ("0A000", "SELECT count(*) FROM clicks c JOIN purchases p ON lower(c.session) = p.session"),
        (
            "0A000",
            """SELECT avg(n) FROM (SELECT count(*) AS n FROM clicks
               LEFT JOIN purchases p USING (session) GROUP BY p.session) t""",
        ),
    ],
)
def test_what_would_show_or_mix_people_is_still_refused_for_free(site, analyst, sqlstate, sql):
    before = site.charges(analyst)
    assert refusal(analyst, sql).sqlstate == sqlstate
    assert site.charges(analyst) == before


@pytest.mark.parametrize(("where", "is_said"), [("true", True), ("session IS NOT NULL", False)])
def test_the_notice_says_what_becomes_of_rows_without_a_session(analyst, where, is_said):
    analyst.execute(f"SELECT avg(n) FROM (SELECT count(*) AS n FROM clicks WHERE {where} GROUP BY session) t")
    assert ("session id is NULL" in analyst.notices[-1]) == is_said


def test_the_estimate_of_time_knows_that_a_session_has_one_row_of_totals(site):
    def seconds(side):
        joins = " ".join(f"JOIN {side} s{n} USING (session)" for n in range(3))
        return time_estimate(site.steward, f"SELECT count(*) FROM funnel.clicks {joins}").one_person

    assert seconds("(SELECT session FROM funnel.clicks GROUP BY 1)") < seconds("funnel.clicks") / 20
