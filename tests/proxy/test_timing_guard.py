"""What the timing defence concludes from a plan. benchmarks/timing.py measures whether it is enough."""

import statistics

import pytest

from pgveil.accountant.estimates.delay import delay, is_nearly_empty
from pgveil.accountant.estimates.rows import noisy_rows
from pgveil.rewriter.timing.skips import find_skips
from support.engine import compile_releases, many_answers, policy_of, time_estimate
from support.proxy import sqlstate

HAS_ORDER = "EXISTS (SELECT FROM orders WHERE o_custkey = c_custkey)"
HAS_LINE = "EXISTS (SELECT FROM orders JOIN lineitem ON l_orderkey = o_orderkey WHERE o_custkey = c_custkey)"


def defence_of(shop, rows):
    sql, answers = f"SELECT count(*) FROM {rows}", {}
    (bounded,) = compile_releases(shop.steward, sql, k=5)
    estimate = time_estimate(shop.steward, sql, answers)
    matches = [number for asked, number in answers.items() if "GROUP BY" in asked]
    return find_skips(bounded.hardened, policy_of(shop.steward).tables), matches, estimate.one_person


@pytest.mark.parametrize(
    ("rows", "defence"),
    [
        ("orders WHERE o_totalprice > 5", "jitter"),
        ("lineitem", "deadline if nearly empty"),
        ("customer JOIN orders ON o_custkey = c_custkey", "deadline if nearly empty"),
        (f"customer WHERE c_acctbal > 0 AND {HAS_LINE}", "deadline if nearly empty"),
        (f"customer WHERE NOT {HAS_ORDER}", "no nested loops"),
        ("customer LEFT JOIN orders ON o_custkey = c_custkey", "no nested loops"),
        ("(SELECT c_custkey FROM customer UNION ALL SELECT o_custkey FROM orders) u", "no nested loops"),
        (f"customer WHERE NOT {HAS_LINE}", "deadline"),
        (f"customer WHERE c_custkey <> 7 OR {HAS_ORDER}", "deadline"),
        (f"customer WHERE CASE WHEN c_custkey = 7 THEN {HAS_ORDER} ELSE true END", "deadline"),
        (f"(SELECT c_custkey, {HAS_ORDER} AS has FROM customer) c WHERE c_custkey <> 7 OR has", "deadline"),
        ("(SELECT c_custkey FROM customer UNION ALL SELECT l_linenumber FROM lineitem) u", "deadline"),
    ],
)
def test_each_short_cut_of_the_planner_has_its_defence(shop, rows, defence):
    found, *_ = defence_of(shop, rows)
    defences = {
        "deadline": found.hides_skips,
        "no nested loops": found.has_optional_part,
        "deadline if nearly empty": found.can_skip,
        "jitter": True,
    }
    assert next(name for name, applies in defences.items() if applies) == defence


@pytest.mark.parametrize(
    ("rows", "most"),
    [
        ("customer, nation, region WHERE r_regionkey = n_regionkey AND n_nationkey = c_nationkey", []),
        (
            "lineitem, part WHERE p_partkey = l_partkey OR p_partkey = l_partkey AND p_size = 1",
            [],
        ),
        ("customer JOIN nation ON n_regionkey = c_nationkey", [5]),
        ("customer JOIN nation ON n_nationkey > c_nationkey", [25]),
        (
            "customer WHERE (SELECT count(*) FROM nation a, region WHERE a.n_nationkey > c_custkey) > 0",
            [25, 5],
        ),
        ("customer CROSS JOIN nation LEFT JOIN region ON n_nationkey = 0 AND r_regionkey = 0", [25]),
        ("customer, nation a, nation b WHERE a.n_nationkey = b.n_nationkey", [25]),
        ("lineitem JOIN (SELECT * FROM partsupp WHERE ps_availqty > 0) s ON ps_partkey = l_partkey", [4]),
    ],
)
def test_a_public_table_multiplies_a_person_by_its_largest_match(shop, rows, most):
    assert defence_of(shop, rows)[1] == most


def test_a_query_that_could_spend_minutes_on_one_person_is_refused_for_free(shop):
    with shop.connect() as analyst:
        assert sqlstate(analyst, "SELECT count(*) FROM customer, part a, part b, part c") == "54000"
        assert shop.charges(analyst) == 0


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT count(*) FROM customer WHERE c_custkey = 7", True),
        ("SELECT count(*) FROM customer", False),
        ("SELECT max(o_totalprice) FROM orders WHERE o_custkey = 7", True),
        ("SELECT max(o_totalprice) FROM orders", False),
        ("SELECT o_clerk, sum(o_totalprice) FROM orders WHERE o_custkey = 7 GROUP BY 1", True),
        (
            "SELECT o_totalprice, count(*) FROM orders GROUP BY 1",
            False,
        ),  # Many people, though no group shows.
    ],
)
def test_an_answer_is_nearly_empty_if_nothing_in_it_shows_people(shop, sql, expected):
    answers = many_answers(shop.steward, sql, runs=10)
    verdicts = [is_nearly_empty(each, noisy_rows(each)) for each in answers]
    assert verdicts.count(expected) >= 8


def test_costly_expressions_and_joins_of_own_rows_widen_the_delay(shop):
    plain, costly, joined = (
        defence_of(shop, rows)[2]
        for rows in (
            "orders WHERE o_clerk <> ''",
            "orders WHERE md5(lpad(o_clerk, 1000) || lpad(o_comment, 1000)) <> ''",
            "orders a JOIN orders b USING (o_custkey)",
        )
    )
    assert plain < 1e-4
    assert min(costly, joined) > 10 * plain


def test_the_delay_reaches_the_deadline_and_hides_one_person_from_the_best_guess():
    person = 0.01
    without, with_them = (
        [taken + delay(taken, 0, person) for _ in range(20_000)] for taken in (0.005, 0.005 + person)
    )
    threshold = min(with_them)
    right = statistics.mean(
        [*(each < threshold for each in without), *(each >= threshold for each in with_them)]
    )
    assert 0.53 < right < 0.6
    assert all(1 <= taken + delay(taken, 1, 0) <= 1.202 for taken in (0, 0.5, 1) * 100)


@pytest.mark.parametrize(("function", "microseconds"), [("length", 17), ("md5", 30), ("reverse", 42)])
def test_the_estimate_for_text_functions_covers_what_they_take(shop, function, microseconds):
    """The figures are PostgreSQL 15's for one call, with its `lpad`, on the machine of the measurements."""
    calls = ", ".join(f"{function}(lpad(c_name, 1000, '{n}'))" for n in range(20))
    assert defence_of(shop, f"customer WHERE concat({calls}) <> ''")[2] > 20 * microseconds * 1e-6
