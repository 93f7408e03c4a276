"""Rows that fail the steward's filter do not exist, nor do the rows below them."""

import psycopg
import pytest

from support.proxy import sqlstate

WHAT_THE_FILTERS_LEAVE = """
WITH genres AS (SELECT id, name FROM genres WHERE NOT secret),
     readers AS (SELECT id, branch FROM readers WHERE deleted_at IS NULL),
     loans AS (SELECT * FROM loans WHERE standing < 'banned' AND reader_id IN (SELECT id FROM readers)),
     fines AS (SELECT * FROM fines WHERE state <> 'void' AND loan_id IN (SELECT id FROM loans))
"""


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT branch, count(*) FROM readers GROUP BY 1 ORDER BY 1",
        "SELECT count(*), count(DISTINCT reader_id) FROM loans",
        "SELECT count(*), sum(amount) FROM fines",
        "SELECT count(*), sum(amount) FROM loans JOIN fines ON loan_id = id",
        "SELECT count(*), count(l.id) FROM readers r LEFT JOIN loans l ON reader_id = r.id",
        "SELECT count(*) FROM readers r WHERE NOT EXISTS (SELECT FROM loans WHERE reader_id = r.id)",
        "SELECT * FROM genres ORDER BY id",
        "SELECT name, count(*) FROM loans LEFT JOIN genres g ON g.id = genre_id GROUP BY 1 ORDER BY 1",
    ],
)
def test_filtered_rows_and_their_children_do_not_exist(check, sql):
    check(sql, meant=WHAT_THE_FILTERS_LEAVE + sql)


@pytest.mark.parametrize("column", ["deleted_at FROM readers", "standing FROM loans", "secret FROM genres"])
def test_a_filter_does_not_show_its_hidden_column(analyst, column):
    assert sqlstate(analyst, f"SELECT {column}") == "42703"


def test_a_hidden_enum_that_the_filter_does_not_name_stays_unknown(analyst):
    assert sqlstate(analyst, "SELECT enum_range(NULL::stand)") == "42704"


@pytest.mark.parametrize(
    "sql",
    ["SELECT id FROM shelves", "SELECT count(*) FROM donors", "SELECT count(*) FROM readers, shelves"],
)
def test_a_filter_that_cannot_be_applied_closes_its_table_and_says_so(analyst, sql):
    with pytest.raises(psycopg.errors.FeatureNotSupported, match=r"(?s)row filter.*Ask the steward"):
        analyst.execute(sql)


@pytest.mark.parametrize("order", ["MDY", "DMY"])
def test_the_analysts_date_style_does_not_move_a_filter(analyst, order):
    analyst.execute(f"SET DateStyle = 'ISO, {order}'")
    assert analyst.execute("SELECT count(*) FROM cards").fetchall() == [(60,)]
