"""A figure that is mostly noise is NULL where it is shown, and raw everywhere else."""

import io
import re
from pathlib import Path

import psycopg
import pytest

from support.answers import titled
from support.proxy import deploy, eventually, sqlstate

# Teams 1 to 3 have totals of a million or more. Team 0's is 0, under noise of some thousands.
SCHEMA = """
CREATE TABLE staff (id int PRIMARY KEY, team int NOT NULL, pay numeric(8, 2) NOT NULL);
INSERT INTO staff SELECT n, n % 4, n % 4 * 300 FROM generate_series(1, 16000) n;
SELECT pgveil.protect('staff', person => 'id');
ANALYZE;
"""
TOTAL = "pgveil.bounded(sum(pay), 1000)"
TEAMS = f"WITH t AS (SELECT team, {TOTAL} AS total FROM staff GROUP BY 1)"
NOBODY = f"(SELECT {TOTAL} FROM staff WHERE team = 0)"


@pytest.fixture(scope="module")
def firm(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


@pytest.fixture(scope="module")
def name(firm):
    return firm.create_analyst()


@pytest.fixture
def analyst(firm, name):
    """At default settings, so every query on the teams reads one stored answer."""
    with firm.connect(name, options="") as connection:
        yield connection


@pytest.mark.parametrize(("title", "sql"), titled(Path(__file__).with_name("rough.sql")))
def test_only_rough_results_are_null(analyst, title, sql):
    shown = analyst.execute(f"{TEAMS} {sql}")
    analyst.execute("SET pgveil.rough_figures = show")
    raw = analyst.execute(f"{TEAMS} {sql}")
    assert list(map(repr, shown.description)) == list(map(repr, raw.description))
    rows = raw.fetchall()
    expected = [
        tuple(value if mark == "x" else None for value, mark in zip(row, marks, strict=True))
        for row, marks in zip(rows, title.rpartition(": ")[2].split(), strict=True)
    ]
    assert shown.fetchall() == expected
    assert None not in (value for row in rows for value in row)


def test_too_few_to_tell_is_never_zero_and_never_first(analyst):
    average = "avg(pay) FILTER (WHERE team > 0)"
    sql = f"SELECT team, coalesce({average}, 0) FROM staff GROUP BY 1 ORDER BY {average} DESC"
    rows = analyst.execute(sql).fetchall()
    assert [team for team, _ in rows] == [3, 2, 1, 0]
    assert rows[-1][1] is None


def test_the_notice_says_when_an_earlier_figure_spoilt_the_answer(analyst):
    analyst.execute(f"SELECT count(*) AS paid FROM staff WHERE pay > {NOBODY} / 1e6")
    assert analyst.notices[0].splitlines()[1].endswith("NULL: paid (by way of an earlier figure).")


def test_cursors_copy_and_binary_results_are_blanked_alike(analyst):
    sql = f"{TEAMS} SELECT team, total FROM t WHERE team <= %s ORDER BY 1"
    rows = analyst.execute(sql, [1]).fetchall()
    assert [total is None for _, total in rows] == [True, False]
    assert analyst.execute(sql, [1], binary=True).fetchall() == rows
    with analyst.transaction(), analyst.cursor("named", scrollable=True) as cursor:
        assert cursor.execute(sql, [1]).fetchall() == rows
        cursor.scroll(-2)
        assert cursor.fetchone() == rows[1]
    text = io.BytesIO()
    with analyst.cursor().copy(f"COPY ({sql % 1}) TO STDOUT (FORMAT csv, HEADER)") as copy:
        text.writelines(copy)
    assert text.getvalue().decode() == f"team,total\n0,\n1,{rows[1][1]}\n"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT to_json(t) FROM t",
        "SELECT * FROM t, json_each('{\"a\": 1}')",
        "SELECT * FROM (WITH RECURSIVE r AS (SELECT total FROM t UNION SELECT total FROM r) TABLE r) u",
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_way_out(analyst, sql):
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="rough_figures = show"):
        analyst.execute(f"{TEAMS} {sql}")
    analyst.execute("SET pgveil.rough_figures = show")
    assert analyst.execute(f"{TEAMS} {sql}").rowcount == 4


def test_the_steward_sets_an_analysts_default(firm):
    name = firm.create_analyst()
    configure = "SELECT pgveil.configure_analyst(%s, 'rough_figures', %s)"
    assert sqlstate(firm.steward, configure, [name, "maybe"]) == "22023"
    firm.steward.execute(configure, [name, "show"])
    budgets = "SELECT rough_figures FROM pgveil.budgets WHERE analyst = %s"
    assert firm.steward.execute(budgets, [name]).fetchone() == ("show",)

    def is_shown(*settings):
        with firm.connect(name, options="") as analyst:
            for setting in settings:
                analyst.execute(setting)
            return analyst.execute(f"SELECT {NOBODY}").fetchone() != (None,)

    eventually(is_shown)
    assert not is_shown("SET pgveil.rough_figures = hide")


def test_a_bad_setting_is_refused(analyst):
    assert sqlstate(analyst, "SET pgveil.rough_figures = sometimes") == "22023"


def test_the_notice_has_the_cost_the_trust_and_the_remedy_in_the_analysts_words(firm):
    with firm.connect(epsilon=0.5) as analyst:
        analyst.execute(f"SELECT team, {TOTAL} AS payroll, avg(pay + id), stddev(id) FROM staff GROUP BY 1")
    cost, trust, remedy = analyst.notices[0].splitlines()
    assert cost.startswith("This answer cost epsilon 0.5.")
    assert re.search(r"% for payroll.*% for avg\(pay \+ id\)", trust)
    assert "NULL: 1 of 4 figures of payroll" in trust
    assert re.match(r"A group needs about \d+ people.* raise pgveil.epsilon.*rough_figures = show", remedy)
    assert "centre" not in analyst.notices[0]
