"""Declared ranges and row limits change the figures as the steward's page says, and save learning a bound."""

import pytest


def test_summed_values_are_clamped_but_compared_ones_are_not(check):
    sql = "SELECT sum({0}), avg({0}), count(*) FILTER (WHERE wage > 300) FROM wages"
    check(sql.format("wage"), meant=sql.format("least(greatest(wage, 0), 300)"))


def test_a_person_past_the_row_limit_weighs_as_that_many_rows(check):
    sql = "SELECT count(*), avg(amount) FROM {} WHERE pid > 3"
    kept = "(SELECT * FROM tips WHERE pid <> 7 UNION ALL (SELECT * FROM tips WHERE pid = 7 LIMIT 4)) t"
    check(sql.format("tips"), meant=sql.format(kept))


@pytest.mark.parametrize(
    ("figures", "learns"), [("count(*), sum(amount), avg(amount)", False), ("sum(unranged)", True)]
)
def test_declared_limits_leave_no_bound_to_learn(analyst, figures, learns):
    plan = analyst.execute(f"EXPLAIN SELECT {figures} FROM tips")
    assert any("the bound on" in line for (line,) in plan) == learns
