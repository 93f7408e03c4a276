"""Noise, small groups and budgets, as an analyst meets them."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from threading import Barrier

import numpy as np
import psycopg
import pytest
from scipy import stats

from support.gate import GATED_COUNT, closed_gate, install_gate
from support.proxy import SHOW_ROUGH, eventually, sqlstate

COUNT = "SELECT count(*) FROM staff"


def has_deviation(errors, sigma):
    """Wrong about once in a billion runs. Rounding to whole numbers adds a twelfth to the variance."""
    return 1e-9 < stats.chi2(len(errors)).cdf(np.sum(np.square(errors)) / (sigma**2 + 1 / 12)) < 1 - 1e-9


def test_counts_at_epsilon_1_have_the_deviation_that_their_rho_implies(shop):
    with shop.connect(epsilon=1) as analyst:
        errors = [analyst.execute("SELECT count(*) FROM customer").fetchone()[0] - 1500 for _ in range(2000)]
        charged = shop.steward.execute(
            "SELECT DISTINCT rho FROM pgveil.ledger WHERE analyst = %s", [analyst.info.user]
        )
        assert [float(rho) for (rho,) in charged] == [pytest.approx(0.02294, abs=1e-5)]
    sigma = 1 / np.sqrt(2 * 0.02294)
    assert sigma == pytest.approx(4.7, abs=0.05)
    assert has_deviation(errors, sigma)
    assert not has_deviation(errors, sigma * 0.8)
    assert not has_deviation(errors, sigma * 1.25)


@pytest.mark.parametrize(
    ("sql", "truth"),
    [
        ("SELECT count(nullif(c_custkey, 8)), count(nullif(c_custkey, 7)) FROM customer", (1499, 1499)),
        ("SELECT (SELECT count(*) FROM customer), (SELECT count(*) FROM census)", (1500, 1000)),
    ],
)
def test_two_aggregates_share_one_charge_and_each_gets_its_own_noise(shop, sql, truth):
    with shop.connect(epsilon=1) as analyst:
        errors = np.array([analyst.execute(sql).fetchone() for _ in range(500)]) - truth
        assert shop.charges(analyst) == 500
    assert has_deviation(errors.ravel(), 1 / np.sqrt(0.02294))
    assert not has_deviation(errors.ravel(), 1 / np.sqrt(2 * 0.02294))
    assert abs(np.corrcoef(errors.T)[0, 1]) < 0.3


def test_a_sum_gets_noise_in_proportion_to_its_bound(shop):
    with shop.connect(epsilon=1) as analyst:
        sql = "SELECT sum(1000), pgveil.margin(sum(1000)) FROM customer"
        totals, margins = np.array([analyst.execute(sql).fetchone() for _ in range(1000)], dtype=float).T
    errors, sigma = totals - 1_500_000, 1024 / np.sqrt(2 * 0.02294 * 0.7)
    at_bound = errors[margins < 1.2 * margins.min()]
    assert len(at_bound) > 400
    assert has_deviation(at_bound, sigma)
    assert not has_deviation(at_bound, sigma / 2)


@pytest.mark.parametrize("epsilon", ["0.5", "10", "1e9"])
def test_four_people_with_500_rows_each_are_never_a_group(deployment, epsilon):
    deployment.steward.execute("""
        CREATE TABLE visits AS
        SELECT pid, CASE WHEN pid <= 4 THEN 'four' ELSE 'many' END AS ward
        FROM generate_series(1, 1000) pid, generate_series(1, CASE WHEN pid <= 4 THEN 500 ELSE 2 END);
        SELECT pgveil.protect('visits', person => 'pid')
    """)
    with deployment.serving(), deployment.connect(epsilon=epsilon) as analyst:
        for _ in range(50):
            assert [row[0] for row in analyst.execute("SELECT ward, count(*) FROM visits GROUP BY 1")] == [
                "many"
            ]


def test_rows_without_an_owner_are_left_out(deployment):
    deployment.steward.execute("""
        CREATE TABLE leave AS SELECT nullif(n, 1) AS who FROM generate_series(1, 1100) n;
        ALTER TABLE leave ADD FOREIGN KEY (who) REFERENCES staff NOT VALID;
        SELECT pgveil.protect('staff', person => 'id')
    """)
    with deployment.serving(), deployment.connect() as analyst:
        assert analyst.execute("SELECT count(*), count(DISTINCT who) FROM leave").fetchall() == [(999, 999)]


@pytest.mark.parametrize("key", ["a", "a, b"])
def test_tables_that_lead_to_rows_which_are_people_are_bounded_by_those_rows(deployment, key):
    deployment.steward.execute(f"""
        CREATE TABLE forms AS SELECT n AS a, n AS b FROM generate_series(1, 9) n;
        ALTER TABLE forms ADD UNIQUE ({key});
        CREATE TABLE notes AS SELECT a, b, a <= 3 AS few FROM forms, generate_series(1, 20);
        ALTER TABLE notes ADD FOREIGN KEY ({key}) REFERENCES forms ({key});
        SELECT pgveil.protect_rows('forms')
    """)
    with deployment.serving(), deployment.connect() as analyst:
        assert analyst.execute("SELECT few, count(*) FROM notes GROUP BY 1").fetchall() == [(False, 120)]


def test_of_30_racing_connections_one_is_answered_and_the_spend_survives_a_restart(deployment):
    name, start = deployment.create_analyst(budget="1"), Barrier(30)

    def ask(_):
        with deployment.connect(name, epsilon=1) as analyst:
            start.wait(30)
            return sqlstate(analyst, COUNT)

    with deployment.serving(), ThreadPoolExecutor(30) as pool:
        assert sorted(pool.map(ask, range(30)), key=str) == ["53400"] * 29 + [None]
        deployment.proxy.process.kill()
    with deployment.serving(), deployment.connect(name, epsilon="0.05") as analyst:
        assert sqlstate(analyst, COUNT) == "53400"
        assert analyst.execute("TABLE pgveil.my_budget").fetchall() == [
            (1, 1, 0, 1, None, None, 0, 0, None, 1)
        ]
        assert deployment.charges(analyst) == 1


def test_the_database_wide_cap_stops_an_analyst_with_budget_left(deployment):
    deployment.steward.execute("SELECT pgveil.configure('total_epsilon', '1')")
    with (
        deployment.serving(),
        deployment.connect(epsilon=1) as first,
        deployment.connect(epsilon=1) as second,
    ):
        first.execute(COUNT)
        with pytest.raises(psycopg.errors.ConfigurationLimitExceeded) as refusal:
            second.execute(COUNT)
        assert refusal.value.diag.message_hint


def test_the_ledger_records_the_question_and_a_rollback_refunds_nothing(shop):
    grouped = "SELECT c_mktsegment, count(*) FROM customer GROUP BY 1"
    with shop.connect(epsilon="0.5", autocommit=False) as analyst:
        analyst.execute(grouped)
        analyst.execute("SELECT count(*) FROM customer")
        analyst.execute("SELECT * FROM nation, pgveil.my_budget")
        analyst.rollback()
        ledger = "SELECT query, delta > 0 FROM pgveil.ledger WHERE analyst = %s ORDER BY at"
        charges = shop.steward.execute(ledger, [analyst.info.user]).fetchall()
    assert charges == [(grouped, True), ("SELECT count(*) FROM customer", False)]


def test_the_charge_is_committed_before_the_source_is_read(server, deployment):
    install_gate(deployment.steward)
    with deployment.serving(), deployment.connect() as analyst:
        with ThreadPoolExecutor(1) as pool, closed_gate(server, deployment) as waiting:
            answer = pool.submit(lambda: analyst.execute(GATED_COUNT).fetchall())
            eventually(waiting)
            assert deployment.charges(analyst) == 1
            assert not answer.done()
            analyst.cancel_safe()
            assert answer.exception().sqlstate == "57014"
        assert deployment.charges(analyst) == 1


def test_my_budget_counts_down_at_the_sessions_epsilon(shop):
    with shop.connect(shop.create_analyst(budget="4"), epsilon="0.5") as analyst:
        budget = "SELECT epsilon_limit, epsilon_spent, queries_left FROM pgveil.my_budget"
        assert analyst.execute(budget).fetchall() == [(4, 0, 47)]
        analyst.execute("SELECT count(*) FROM customer")
        assert analyst.execute(budget).fetchall() == [(4, Decimal("0.5"), 46)]


def test_each_answer_carries_one_notice_with_its_cost_margin_and_threshold(shop):
    with shop.connect(shop.create_analyst(budget="4"), epsilon=2) as analyst:
        analyst.execute("SELECT count(*), sum(count(*)) OVER () FROM customer GROUP BY c_mktsegment")
        (notice,) = analyst.notices
    for expected in ("cost epsilon 2", "spent 2 of 4", "people to appear", "% for count(*)"):
        assert expected in notice


def test_with_too_few_people_a_sum_is_null_and_the_notice_says_why(shop):
    with shop.connect(epsilon="0.5") as analyst:
        answer = analyst.execute("SELECT sum(c_acctbal) FROM customer WHERE c_custkey = 7").fetchall()
        assert answer == [(None,)]
        assert "too few people" in analyst.notices[0]


def test_the_notice_warns_of_clipping_on_a_heavy_tail(deployment):
    deployment.steward.execute("UPDATE staff SET pay = 1e9 / id")
    with deployment.serving(), deployment.connect(epsilon=1) as analyst:
        for _ in range(10):
            analyst.execute("SELECT sum(pay) FROM staff")
        assert sum("clipping" in notice for notice in analyst.notices) >= 5


@pytest.mark.parametrize("value", ["0", "-1", "0.01", "NaN", "Infinity", "much", "", "1e101"])
def test_a_bad_epsilon_is_refused_however_it_is_set(shop, analyst, value):
    before = shop.charges(analyst)
    assert sqlstate(analyst, f"SET pgveil.epsilon = '{value}'") == "22023"
    analyst.execute("SELECT set_config('pgveil.epsilon', %s, false)", [value])
    assert sqlstate(analyst, "SELECT count(*) FROM customer") == "22023"
    assert shop.charges(analyst) == before


def test_settings_have_their_defaults_and_misspelt_ones_are_refused(shop):
    with shop.connect(options="") as analyst:
        analyst.execute("SET pgveil.epsilon = 2; SET pgveil.reuse = off; RESET pgveil.epsilon")
        assert analyst.execute("SHOW pgveil.epsilon").fetchall() == [("0.5",)]
        assert sqlstate(analyst, "SET pgveil.epsilom = 1") == "42704"
        assert sqlstate(analyst, "SET pgveil.reuse = maybe") == "22023"
        assert sqlstate(analyst, "SET pgveil.mechanism = cauchy") == "22023"


def test_the_sources_error_reaches_neither_the_analyst_nor_the_log(deployment):
    with deployment.serving(), deployment.connect() as analyst:
        (reader,) = deployment.steward.execute("SELECT pgveil.policy()::json ->> 'reader'").fetchone()
        deployment.steward.execute(f'REVOKE ALL ON staff FROM "{reader}"')
        with pytest.raises(psycopg.Error) as failure:
            analyst.execute(COUNT)
        assert failure.value.sqlstate in ("58000", "55000")
        assert "permission denied" not in str(failure.value) + deployment.proxy.log


def test_at_an_ordinary_epsilon_a_maximum_is_not_the_largest_value_and_a_median_is_close(deployment):
    deployment.steward.execute("UPDATE staff SET pay = 1e9 WHERE id = 7")
    sql = "SELECT max(pay), percentile_cont(0.5) WITHIN GROUP (ORDER BY pay) FROM staff"
    with deployment.serving(), deployment.connect(epsilon=2) as analyst:
        largest, medians = np.array([analyst.execute(sql).fetchone() for _ in range(30)]).T
    assert 1800 < np.median(largest) < 2000
    assert 1450 < np.median(medians) < 1550
    assert len(set(medians)) > 3


def test_a_stated_bound_answers_where_too_few_people_would_give_null(shop):
    with shop.connect(epsilon="0.5") as analyst:
        analyst.execute("SET pgveil.rough_figures = show")
        sql = "SELECT pgveil.bounded(sum(age), 100) FROM (SELECT * FROM census WHERE income < 2000) t"
        (truth,) = shop.steward.execute("SELECT sum(age) FROM census WHERE income < 2000").fetchone()
        errors = [analyst.execute(sql).fetchone()[0] - truth for _ in range(400)]
    assert has_deviation(errors, 100 / np.sqrt(2 * 0.006225))
    assert not has_deviation(errors, 60 / np.sqrt(2 * 0.006225))


def test_a_count_without_a_bound_is_null_and_its_raw_value_is_zero_only_if_it_looks_empty(shop):
    with shop.connect(epsilon="0.5") as analyst:
        assert analyst.execute("SELECT count(*) FROM orders WHERE o_custkey < 0").fetchone() == (None,)
        analyst.execute("SET pgveil.rough_figures = show")
        counts = [
            analyst.execute("SELECT count(*) FROM orders WHERE o_custkey < %s", [n]).fetchone()
            for n in (0, 200) * 10
        ]
    assert counts[::2].count((0,)) >= 9
    assert counts[1::2].count((0,)) <= 1


def test_aggregates_that_share_parts_pay_for_them_once(shop):
    with shop.connect(epsilon=1) as analyst:
        analyst.execute(SHOW_ROUGH)
        total, count, mean = analyst.execute(
            "SELECT sum(income), count(income), avg(income) FROM census"
        ).fetchone()
    assert float(total / count) == pytest.approx(float(mean), rel=1e-3)
