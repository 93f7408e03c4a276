"""Several schemas, and names that need quotes."""

import pytest

from support.proxy import sqlstate


@pytest.mark.parametrize(
    "sql",
    [
        'SELECT "group", "Group", count(*) FROM "Crm"."User" GROUP BY "group", "Group" ORDER BY 1, 2',
        """SELECT count(*) FROM "Crm"."User" WHERE "Group" = 'it''s lost'::"Crm"."Stage" """,
        r"""SELECT "Name", sum("Net ""€"" {0}") AS "Net Total"
            FROM "Crm"."User" "U" JOIN sales."Order" ON "User's %s $1\" = "U"."Id"
            JOIN "Crm"."Order" AS ranks USING ("group") GROUP BY 1 ORDER BY 1""",
        'SELECT avg(sales."Order"."Net ""€"" {0}") FROM SALES."Order"',
        'SELECT * FROM "Crm"."Order" ORDER BY 1',
        "SELECT person, groups, sum(part0), avg(c0) FROM cells GROUP BY 1, 2 ORDER BY 1, 2",
    ],
)
def test_names_mean_what_they_do_in_postgresql(check, sql):
    check(sql)


def test_a_name_in_the_wrong_case_is_unknown(analyst):
    assert sqlstate(analyst, "SELECT count(*) FROM sales.order") == "42P01"
    assert sqlstate(analyst, 'SELECT count(Id) FROM "Crm"."User"') == "42703"


def test_the_search_path_chooses_between_tables_of_one_name(analyst):
    sql = 'SELECT count(*) FROM "Order"'
    assert sqlstate(analyst, sql) == "42P01"
    for path, rows in [('sales, "Crm"', 180), ('"Crm", sales', 3)]:
        analyst.execute(f"SET search_path = {path}")
        assert analyst.execute(sql).fetchall() == [(rows,)]


def test_two_tables_of_one_name_are_never_confused(analyst, check):
    sql = 'SELECT sum("Crm"."Order"."group") FROM "Crm"."Order", sales."Order"'
    assert sqlstate(analyst, sql) == "0A000"
    check(f"{sql} AS other")
