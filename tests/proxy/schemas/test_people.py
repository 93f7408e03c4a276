"""The steward's word that two tables, or two keys, are about the same person."""

import pytest

from support.proxy import sqlstate


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT plan, page, count(*) FROM clicks JOIN members ON id = uid GROUP BY 1, 2 ORDER BY 1, 2",
        "SELECT count(*), count(uid), count(id) FROM clicks FULL JOIN members ON id = uid",
        "SELECT sum(fee) FROM dues WHERE member_id NOT IN (SELECT uid FROM clicks WHERE page = 1)",
        """SELECT count(*), count(DISTINCT who), sum(n)
           FROM (SELECT uid AS who, page AS n FROM clicks UNION ALL SELECT member_id, fee FROM dues) t""",
    ],
)
def test_tables_of_the_same_people_combine(check, sql):
    check(sql)


def test_a_person_in_both_tables_counts_once_towards_a_group(analyst):
    sql = """SELECT DISTINCT who > 0 FROM (SELECT uid AS who FROM clicks UNION ALL SELECT id FROM members) t
             WHERE who > 40 AND who <= 40 + {}"""
    assert analyst.execute(sql.format(4)).fetchall() == []
    assert analyst.execute(sql.format(6)).fetchall() == [(True,)]


@pytest.mark.parametrize(
    "rows", ["clicks JOIN strangers ON id = uid", "(SELECT uid FROM clicks UNION ALL TABLE strangers) t"]
)
def test_tables_of_other_people_do_not_combine(analyst, rows):
    assert sqlstate(analyst, f"SELECT count(*) FROM {rows}") == "0A000"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT ward, count(*), sum(days) FROM prescriptions p JOIN visits v ON {} GROUP BY 1 ORDER BY 1",
        "SELECT ward, count(*) FROM prescriptions p LEFT JOIN visits v ON {} GROUP BY 1 ORDER BY 1",
        "SELECT count(*) FROM prescriptions p WHERE NOT EXISTS (SELECT FROM visits v WHERE {})",
        "SELECT sum((SELECT sum(days) FROM prescriptions p WHERE {})) FROM visits v",
        "SELECT count(*) FROM (SELECT * FROM prescriptions WHERE days > 2) p, visits v WHERE {}",
    ],
)
def test_a_second_key_joins_only_rows_that_have_one_owner(check, sql):
    check(sql.format("visit_id = v.id"), meant=sql.format("visit_id = v.id AND p.patient_id = v.patient_id"))


def test_a_second_key_does_not_confine_a_window_to_one_person(analyst):
    sql = "SELECT sum(n) FROM (SELECT count(*) OVER (PARTITION BY {}) AS n FROM prescriptions) t"
    assert sqlstate(analyst, sql.format("visit_id")) == "0A000"
    assert sqlstate(analyst, sql.format("patient_id, visit_id")) is None
