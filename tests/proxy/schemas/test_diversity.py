"""A group over a table with a sensitive column needs l different values of it."""

import pytest


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT clinic, count(*) FROM cases GROUP BY 1",
        "SELECT DISTINCT clinic FROM cases",
        "SELECT clinic, count(*) FROM case_list GROUP BY 1",
        "SELECT parish, count(*) FROM beliefs GROUP BY 1",
        "SELECT town, count(*) FROM residents JOIN cases ON resident_id = id GROUP BY 1",
        "SELECT town, count(clinic) FROM residents LEFT JOIN cases ON resident_id = id GROUP BY 1",
        "SELECT place, count(*) FROM (SELECT clinic AS place FROM cases) t GROUP BY 1",
        "SELECT clinic, count(*) FROM (SELECT clinic FROM cases GROUP BY resident_id, clinic) t GROUP BY 1",
        "SELECT clinic, count(*) FROM (SELECT clinic FROM cases UNION ALL SELECT town FROM residents) t "
        "GROUP BY 1",
    ],
)
def test_a_large_group_with_too_few_values_is_withheld(check, sql):
    check(f"{sql} ORDER BY 1", meant=f"{sql} ORDER BY 1 OFFSET 2")


def test_values_are_counted_among_the_rows_that_the_query_keeps(analyst):
    sql = "SELECT clinic, count(*) FROM cases WHERE illness <> 'illness 0' GROUP BY 1"
    assert analyst.execute(sql).fetchall() == [(4, 45)]


def test_each_grouping_set_is_checked_by_itself(check):
    sql = "SELECT clinic, count(*) FROM cases GROUP BY ROLLUP (clinic) ORDER BY 1"
    check(sql, meant=f"{sql} OFFSET 2")


def test_grouping_by_one_sensitive_column_does_not_excuse_another(analyst):
    """Everyone with one illness has the same faith, if any."""
    sql = "SELECT DISTINCT illness FROM cases"
    assert analyst.execute(sql).rowcount == 4
    assert analyst.execute(f"{sql} JOIN beliefs USING (resident_id)").rowcount == 0


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT illness, count(*) FROM cases GROUP BY 1 ORDER BY 1",
        "SELECT clinic, illness, count(*) FROM cases GROUP BY 1, 2 ORDER BY 1, 2",
        "SELECT what, count(*) FROM (SELECT illness AS what FROM cases) t GROUP BY 1 ORDER BY 1",
    ],
)
def test_groups_by_the_sensitive_column_itself_are_shown(check, sql):
    check(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM cases WHERE clinic = 1",
        "SELECT town, count(*) FROM residents GROUP BY 1 ORDER BY 1",
        "SELECT town, count(*) FROM residents WHERE id IN (SELECT resident_id FROM cases) "
        "GROUP BY 1 ORDER BY 1",
    ],
)
def test_a_total_and_groups_over_other_tables_need_no_diversity(check, sql):
    check(sql)


def test_a_group_in_which_everyone_has_every_value_is_diverse(check):
    check("SELECT canteen, count(*) FROM meals GROUP BY 1 ORDER BY 1")
