"""Expressions on private rows, through the proxy."""

from pathlib import Path

import pytest
from psycopg.types.json import Jsonb

from support.answers import assert_same_answer, titled
from support.proxy import sqlstate

EXPRESSIONS = [
    line
    for block in titled(Path(__file__).with_name("expressions.sql"))
    for line in block.values[1].splitlines()
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_groups_equal_postgresqls(shop, analyst, expression):
    sql = f"SELECT {expression}, count(*) FROM events GROUP BY 1 HAVING count(DISTINCT pid) > 9 ORDER BY 1"
    theirs = shop.steward.execute(sql)
    assert theirs.rowcount
    assert_same_answer(analyst.execute(sql), theirs)


@pytest.mark.parametrize(
    "expression",
    [
        *("ln(-small)", "sqrt(-1 - ratio)", "exp(share + 1000)", "(-1 - double) ^ 0.5", "log(1, share)"),
        *(
            "power(ratio + 2, 1e400)",
            "log(-1, share)",
            "div(share, 0)",
            "span / 0",
            "(span + '1 day') * 1e300",
        ),
        *("make_date(2023, 2, small + 29)", "make_date(0, 1, small)", "make_date(2024, small, -2147483648)"),
        *("word::date", "word::uuid", "word::bool", "split_part(word, 'a', 0)", "extra::int", "extra::bool"),
    ],
)
def test_what_would_fail_on_every_row_is_null(analyst, expression):
    assert analyst.execute(f"SELECT count({expression}) FROM events").fetchall() == [(0,)]


@pytest.mark.parametrize(
    ("state", "expression"),
    [
        ("2201G", "width_bucket(share, 1, 1, 4)"),
        ("2201G", "width_bucket(double, 0, 1, 0)"),
        ("22004", "width_bucket(whole, ARRAY[1, NULL])"),
        ("0A000", "date_bin('1 month', moment, '2001-01-01')"),
        ("22008", "date_bin('1 day', moment, 'infinity')"),
        ("22023", "date_trunc('day', instant, 'Nowhere')"),
        ("22023", "instant AT TIME ZONE interval '1 day'"),
        ("0A000", "to_char(share, '9.9.9')"),
        ("0A000", "to_char(share, 'RN')"),
        ("0A000", "to_char(share, '9th')"),
        ("0A000", "to_char(span, 'DDD')"),
        ("0A000", "to_date(word, 'DDD')"),
        ("2201B", "word ~ '(a'"),
        ("0A000", r"word ~ '(a*)\1'"),
        ("0A000", "'a' ~ word"),
        ("0A000", "substring(word FROM '(.*)a')"),
        ("54000", "word SIMILAR TO '(a{200}){200}'"),
        ("54000", " OR ".join(f"word ~ 'a{n}'" for n in range(17))),
        ("54000", "lpad(word, 1000000000)"),
        ("0A000", "lpad(word, whole)"),
        ("0A000", "word::char(1000000)"),
        ("0A000", "repeat(word, 2)"),
        ("0A000", "extra -> word"),
        ("0A000", "extra || '{}'"),
        ("54000", "COALESCE(extra, '1e100000')"),
        ("0A000", "word || ARRAY['a']"),
        ("0A000", "(small, whole) IS NULL"),
    ],
)
def test_mistakes_and_costly_forms_show_before_the_charge(shop, analyst, state, expression):
    before = shop.charges(analyst)
    assert sqlstate(analyst, f"SELECT count({expression}) FROM events WHERE pid < 0") == state
    assert shop.charges(analyst) == before


@pytest.mark.parametrize(
    ("setting", "expression"),
    [
        ("DateStyle = German", "day::text"),
        ("DateStyle = SQL", "concat(word, instant)"),
        ("IntervalStyle = iso_8601", "word || span"),
        ("extra_float_digits = 0", "double::varchar(9)"),
    ],
)
def test_text_that_the_session_would_spell_otherwise_is_refused(analyst, setting, expression):
    analyst.execute(f"SET {setting}")
    assert sqlstate(analyst, f"SELECT count({expression}) FROM events") == "0A000"


@pytest.mark.parametrize("call", ["replace({0}, 'a', {0})", "concat_ws({0}" + ", 1" * 20 + ")"])
def test_a_short_query_cannot_make_a_long_text(analyst, call):
    expression = call.format("lpad(digits, 1000, 'a')")
    assert analyst.execute(f"SELECT count({expression}) FROM events").fetchall() == [(0,)]


def test_parameters_can_be_keys_patterns_and_documents(shop, analyst):
    sql = "SELECT count(*) FROM events WHERE extra @> %s AND extra #>> %s = '1' AND word ~ %s"
    parameters = [Jsonb({"n": 1}), ["n"], "^a"]
    assert_same_answer(analyst.execute(sql, parameters), shop.steward.execute(sql, parameters))
