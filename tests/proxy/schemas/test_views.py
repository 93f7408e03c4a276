"""A declared view is exactly as private as what it reads."""

import pytest

from support.proxy import sqlstate


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT hotel_id, count(*), avg(total) FROM settled GROUP BY 1 ORDER BY 1",
        "SELECT segment, sum(total) FROM settled JOIN guests ON id = guest_id GROUP BY 1 ORDER BY 1",
        "SELECT region, segment, sum(amount), count(DISTINCT who) FROM bookings GROUP BY 1, 2 ORDER BY 1, 2",
        "SELECT segment, avg(spent) FROM contacts LEFT JOIN spending ON guest_id = id GROUP BY 1 ORDER BY 1",
        "SELECT public.last_stays.account, count(*) FROM public.last_stays GROUP BY 1 ORDER BY 1",
        "SELECT * FROM takings ORDER BY hotel_id",
        "SELECT region, sum(taken) FROM takings JOIN hotels ON id = hotel_id GROUP BY 1 ORDER BY 1",
        "SELECT region, beds, sum(amount) FROM bookings JOIN regions USING (region) GROUP BY 1, 2 ORDER BY 1",
        "WITH stays AS (SELECT 1 AS total) SELECT sum(total) FROM settled",
    ],
)
def test_a_view_answers_like_its_definition(check, sql):
    check(sql)


def test_a_view_of_public_tables_is_free_and_one_that_totals_people_is_not(site):
    with site.connect(epsilon=1) as analyst:
        regions = analyst.execute("SELECT * FROM regions ORDER BY 1").fetchall()
        assert (regions, site.charges(analyst)) == ([("region 0", 200), ("region 1", 400)], 0)
        analyst.execute("SELECT * FROM takings")
        assert site.charges(analyst) == 1


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM settled",
        "SELECT amount FROM bookings",
        "SELECT spent FROM spending",
        "SELECT who, sum(amount) FROM bookings GROUP BY 1",
    ],
)
def test_the_rows_of_a_view_stay_private(analyst, sql):
    assert sqlstate(analyst, sql) == "42501"


def test_hidden_columns_of_a_view_and_undeclared_views_do_not_exist(analyst):
    assert sqlstate(analyst, "SELECT count(phone) FROM contacts") == "42703"
    assert sqlstate(analyst, "SELECT first_hotel FROM regions") == "42703"
    assert sqlstate(analyst, "SELECT * FROM undeclared") == "42P01"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT hotel_id, sum(score * score), count(*) FROM scores WHERE score > 2 GROUP BY 1 ORDER BY 1",
        "SELECT count(*), count(score), avg(score) FROM guests LEFT JOIN scores ON guest_id = id",
        "SELECT count(*) FROM guests WHERE EXISTS (SELECT FROM scores WHERE guest_id = id AND score > 2.5)",
        "SELECT count(*), count(score) FROM guests FULL JOIN scores ON guest_id = id AND score > 2",
    ],
)
def test_a_long_formula_in_a_view_answers_like_its_definition(check, sql):
    check(sql)


def test_a_formula_is_not_computed_again_for_each_use(analyst, check):
    """Guards repeat their arguments. Merged into one expression, these take hundreds of times as long."""
    sigmoid = "1 / (1 + exp(-score * score / 9)) + score / (2 + n)"
    analyst.execute("SET statement_timeout = '10s'")
    check(f"SELECT sum(p * p * p) FROM (SELECT {sigmoid} AS p FROM scores, generate_series(1, 20) n) t")
