"""A partitioned table is one table."""

import pytest

from support.proxy import sqlstate


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT day, count(*), sum(kwh) FROM readings GROUP BY 1 ORDER BY 1",
        """SELECT zone, avg(kwh) FROM meters JOIN readings ON meter_id = id
           WHERE day >= '2024-01-01' GROUP BY 1 ORDER BY 1""",
        "SELECT avg(total) FROM (SELECT sum(kwh) AS total FROM readings GROUP BY meter_id) t",
        "SELECT count(*) FROM ONLY readings",
    ],
)
def test_a_partitioned_table_answers_as_in_postgresql(check, sql):
    check(sql)


def test_rows_at_the_same_place_in_two_partitions_are_two_people(check):
    """The eight votes for 1 are the first four rows of each partition, and a group needs six people."""
    check("SELECT vote, count(*) FROM ballots GROUP BY 1 ORDER BY 1")


def test_a_person_with_rows_in_two_partitions_is_one_person(analyst):
    sql = "SELECT DISTINCT kwh > 0 FROM readings WHERE meter_id % 4 = 3 AND meter_id < 4 * {}"
    assert analyst.execute(sql.format(4)).fetchall() == []
    assert analyst.execute(sql.format(6)).fetchall() == [(True,)]


def test_a_partition_does_not_exist_for_analysts(analyst):
    assert sqlstate(analyst, "SELECT count(*) FROM readings_old") == "42P01"
