"""At default settings, a statement pays for what is new, and only as much as its target needs."""

from statistics import median

import pytest

from support.proxy import SHOW_ROUGH, deploy, sqlstate

TABLES = """
CREATE FUNCTION pg_temp.pick(n int, salt int, most int) RETURNS int LANGUAGE sql
RETURN abs(hashint8extended(n, salt) % most);
CREATE TABLE people AS
SELECT id, 'region ' || pg_temp.pick(id, 1, 3) AS region, id % 2 = 0 AS is_new,
       pg_temp.pick(id, 2, 1000) < CASE WHEN id % 2 = 0 THEN 190 ELSE 182 END AS bought,
       20 + pg_temp.pick(id, 3, 60) AS age, id % 30000 AS code, id % 20 AS town
FROM generate_series(1, 90000) id;
UPDATE people SET region = CASE WHEN id <= 2000 THEN 'rich' ELSE 'small' END WHERE id <= 2300;
CREATE TABLE towns (town int PRIMARY KEY, name text, county int);
INSERT INTO towns SELECT n, 'town ' || n, n % 5 FROM generate_series(0, 19) n;
ALTER TABLE people ADD PRIMARY KEY (id), ADD FOREIGN KEY (town) REFERENCES towns;
CREATE TABLE orders AS
SELECT 1 + n % 30000 AS buyer, (ARRAY['web', 'app', 'shop'])[1 + pg_temp.pick(n, 4, 3)] AS channel,
       date '2022-01-01' + pg_temp.pick(n, 5, 730) AS day,
       (10 + pg_temp.pick(n, 6, 20)) * CASE WHEN 1 + n % 30000 <= 2000 THEN 1000 ELSE 1 END AS amount
FROM generate_series(1, 60000) n;
ALTER TABLE orders ADD FOREIGN KEY (buyer) REFERENCES people;
ANALYZE;
SELECT pgveil.expose('towns'), pgveil.protect('people', person => 'id');
"""
ORDERS = "FROM orders JOIN people ON id = buyer"


@pytest.fixture(scope="module")
def shop(server):
    with deploy(server, total_epsilon=100) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            yield deployed


@pytest.fixture(autouse=True)
def _afresh(shop):
    shop.steward.execute("SELECT pgveil.forget_answers('-1 day')")


class Analyst:
    def __init__(self, shop, budget=4):
        self._shop, self.connection = shop, shop.connect(shop.create_analyst(budget), options="")
        self.cost = 0.0  # Of the last statement, in default ceilings.

    def _spent(self):
        query = "SELECT rho_spent / pgveil.rho(0.5, 1e-6) FROM pgveil.budgets WHERE analyst = %s"
        return float(self._shop.steward.execute(query, [self.connection.info.user]).fetchone()[0])

    def ask(self, sql):
        before, rows = self._spent(), self.connection.execute(sql).fetchall()
        self.cost = self._spent() - before
        return rows

    def one(self, sql):
        ((value,),) = self.ask(sql)
        return value

    def explain(self, sql):
        return "\n".join(line for (line,) in self.ask(f"EXPLAIN {sql}"))


@pytest.fixture
def ana(shop):
    analyst = Analyst(shop)
    yield analyst
    analyst.connection.close()


def true(shop, sql):
    return float(shop.steward.execute(sql).fetchone()[0])


def test_a_count_of_many_people_costs_little_and_one_of_fewer_costs_more(ana):
    assert ana.one("SELECT count(*) FROM people") == pytest.approx(90000, rel=0.01)
    assert 0.004 < ana.cost < 0.02
    assert ana.one("SELECT count(*) FROM people WHERE id <= 2000") == pytest.approx(2000, rel=0.06)
    assert 0.15 < ana.cost < 0.6


def test_a_connection_that_sets_epsilon_and_no_target_spends_exactly_that(ana):
    ana.connection.execute("SET pgveil.epsilon = 0.5")
    ana.ask("SELECT count(*) FROM people")
    assert ana.cost == pytest.approx(1)
    ana.connection.execute("SET pgveil.target_error = 0.02")
    ana.ask("SELECT count(*) FROM people WHERE age > 30")
    assert ana.cost < 0.02


def test_the_noise_stays_under_half_of_the_sampling_error(ana):
    sql = "SELECT avg(bought::int), pgveil.margin(avg(bought::int)) FROM people GROUP BY is_new"
    for share, margin in ana.ask(sql):
        assert float(margin) / 1.96 <= 0.55 * float(share * (1 - share) / 45000) ** 0.5
    assert ana.cost < 0.9


def test_more_accuracy_pays_for_the_difference_and_a_repeat_keeps_its_answer(ana):
    sql = "SELECT count(*), pgveil.margin(count(*)) FROM people WHERE id <= 10000"
    answers, costs = {}, []
    for target in (0.005, 0.0035):
        ana.connection.execute(f"SET pgveil.target_error = {target}")
        ((count, margin),) = answers[target] = ana.ask(sql)
        assert margin <= target * count
        costs.append(ana.cost)
    # The second alone would cost twice the first.
    assert 0 < costs[1] < 1.6 * costs[0]
    ana.connection.execute("SET pgveil.target_error = 0.005")
    assert (ana.ask(sql), ana.cost) == (answers[0.005], 0)


def test_a_hopeless_statement_stops_early_and_says_why(ana):
    costs = []
    for sql in [
        *(f"SELECT count(*) FROM people WHERE age < {-n}" for n in range(12)),
        "SELECT code, count(*) FROM people GROUP BY 1",
    ]:
        ana.ask(sql)
        costs.append(ana.cost)
    assert median(costs) < 0.15
    assert any(
        "stopped early" in notice and "raise pgveil.epsilon" in notice for notice in ana.connection.notices
    )


def test_stopping_early_hides_no_small_group(ana):
    for test in ("true", "age >= 20", "id < 80000"):
        groups = dict(ana.ask(f"SELECT region, count(*) FROM people WHERE {test} GROUP BY 1"))
        assert groups["small"] == pytest.approx(300, rel=0.5)


def test_the_people_whom_a_filter_leaves_out_are_free_and_have_bounds_of_their_own(shop, ana):
    ana.connection.execute(SHOW_ROUGH)
    sql = f"SELECT sum(amount) {ORDERS} WHERE region "
    ana.ask(sql + "= 'rich'")
    for test in ("= 'region 1'", "IN ('region 0', 'region 2')", "NOT IN ('rich', 'small')"):
        assert ana.one(sql + test) == pytest.approx(true(shop, sql + test), rel=0.04)
        assert ana.cost == 0


def test_a_small_slice_of_large_people_is_not_clipped_to_the_others(shop, ana):
    ana.connection.execute(SHOW_ROUGH)
    sql = f"SELECT sum(amount) {ORDERS} WHERE region = "
    ana.ask(sql + "'region 0'")
    assert ana.one(sql + "'rich'") == pytest.approx(true(shop, sql + "'rich'"), rel=0.1)


def test_people_whom_the_slices_show_to_be_nobody_cost_nothing(ana):
    ana.ask("SELECT count(*) FROM people WHERE is_new AND age = 30")
    assert (ana.one("SELECT avg(code) FROM people WHERE is_new AND age = 99"), ana.cost) == (None, 0)
    sql = "SELECT region, count(*) FROM people WHERE is_new AND age = 99 GROUP BY 1"
    assert (ana.ask(sql), ana.cost) == ([], 0)


def test_a_rows_attribute_is_lifted_once_its_values_are_known(ana):
    ana.connection.execute(SHOW_ROUGH)
    ana.ask("SELECT DISTINCT channel FROM orders")
    sql = "SELECT is_new, count(*) " + ORDERS + " WHERE channel = '{}' GROUP BY 1"
    assert "the other values of channel" in ana.explain(sql.format("web"))
    ana.ask(sql.format("web"))
    assert [count for _, count in ana.ask(sql.format("app"))] == pytest.approx([10000] * 2, rel=0.08)
    assert ana.cost == 0


def test_a_short_list_is_the_sum_of_its_values(ana):
    ana.connection.execute(SHOW_ROUGH)
    ana.ask("SELECT channel FROM orders GROUP BY 1")
    sql = "SELECT count(*) FROM orders WHERE day >= '2023-12-15' AND channel IN ({})"
    ana.ask("SELECT count(*) FROM orders WHERE day >= '2023-12-15'")
    web, app = (ana.one(sql.format(f"'{each}'")) for each in ("web", "app"))
    assert (ana.one(sql.format("'app', 'web'")), ana.cost) == (web + app, 0)


def test_people_who_use_two_of_a_lists_values_are_not_counted_twice(shop, ana):
    ana.ask("SELECT channel, count(DISTINCT buyer) FROM orders GROUP BY 1")
    sql = "SELECT count(DISTINCT buyer) FROM orders WHERE channel IN ('web', 'app')"
    assert ana.one(sql) == pytest.approx(true(shop, sql), rel=0.04)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM orders WHERE 1 = 1 AND true",
        f"SELECT count(*) FROM (SELECT channel, region {ORDERS}) virtual_table",
        "SELECT count(*) FROM (SELECT * FROM (SELECT day FROM orders) one) other WHERE true",
    ],
)
def test_what_tools_wrap_a_question_in_changes_nothing(ana, sql):
    plain = ana.one("SELECT count(*) FROM orders")
    assert (ana.one(sql), ana.cost) == (plain, 0)


def test_a_join_to_the_top_few_is_answered_from_all_of_them(ana):
    counts = dict(ana.ask("SELECT channel, count(*) FROM orders GROUP BY 1"))
    top = ana.ask("""SELECT channel, count(*) FROM orders
                     JOIN (SELECT channel AS top FROM orders GROUP BY 1 ORDER BY count(*) DESC LIMIT 2) series
                     ON channel = top GROUP BY 1""")
    assert (len(top), ana.cost) == (2, 0)
    assert dict(top).items() <= counts.items()


def test_answers_from_the_same_measurements_add_up(shop, ana):
    """About one time in twenty, the months' margins are too wide for the target, and a sum is bought anew."""
    for _ in range(7):
        shop.steward.execute("SELECT pgveil.forget_answers('-1 day')")
        months = dict(ana.ask("SELECT date_trunc('month', day)::date, count(*) FROM orders GROUP BY 1"))
        years = dict(ana.ask(f"SELECT extract(year FROM day), count(*) {ORDERS} GROUP BY 1"))
        cost = ana.cost
        first_half = ana.one("SELECT count(*) FROM orders WHERE day BETWEEN '2022-01-01' AND '2022-06-30'")
        if not (cost := cost + ana.cost):
            break
    assert cost == 0
    assert years[2022] == sum(count for month, count in months.items() if month.year == 2022)
    assert first_half == sum(
        count for month, count in months.items() if month.year == 2022 and month.month < 7
    )
    ana.ask("SELECT count(*) FROM orders WHERE day BETWEEN '2022-01-01' AND '2022-06-29'")
    assert ana.cost > 0


def test_explain_says_what_is_held_and_what_would_be_bought_for_free(ana):
    assert "Cost: at most epsilon 0.5" in ana.explain("SELECT avg(age) FROM people")
    assert ana.cost == 0
    ana.ask("SELECT avg(age) FROM people")
    assert ana.explain("SELECT sum(age) FROM people").startswith("Cost: nothing")
    both = ana.explain("SELECT sum(age), sum(code) FROM people")
    assert "Already paid for: sum(age).\n  Would buy: sum(code)." in both


def test_a_second_analyst_pays_the_price_of_a_sibling_and_sees_nothing_before(shop, ana):
    sql, cap = "SELECT count(*) FROM people WHERE {}", "SELECT rho_spent FROM pgveil.settings"
    bob = Analyst(shop)
    before = bob.explain(sql.format("NOT is_new"))
    ana.ask(sql.format("is_new"))
    price, sibling, spent = ana.cost, ana.one(sql.format("NOT is_new")), true(shop, cap)
    with bob.connection:
        assert bob.explain(sql.format("NOT is_new")) == before
        assert bob.one(sql.format("NOT is_new")) == sibling
    assert (bob.cost, true(shop, cap)) == (pytest.approx(price), spent)


def test_a_nearly_spent_budget_answers_a_cheap_statement_and_refuses_a_hard_one(shop):
    poor = Analyst(shop, budget=0.1)
    with poor.connection:
        assert poor.one("SELECT count(*) FROM people") == pytest.approx(90000, rel=0.01)
        assert sqlstate(poor.connection, "SELECT sum(age) FROM people WHERE id < 40") == "53400"


def test_a_rare_key_is_not_paid_for_where_too_few_could_have_it(ana):
    sql = "SELECT CASE WHEN region = 'small' THEN region END, count(*) FROM people WHERE {} GROUP BY 1"
    assert len(ana.ask(sql.format("true"))) == 2
    ana.connection.execute("SET pgveil.target_error = 0.05")
    assert len(ana.ask(sql.format("id > 82000"))) == 1
    assert ana.cost < 0.08


@pytest.mark.parametrize(
    ("key", "test", "groups", "most"),
    [("name", "county = 1", 4, 0.18), ("id % 5", "town = 1", 1, 0.5)],
    ids=["listed", "tied by the data"],
)
def test_keys_that_a_filter_leaves_empty_are_not_paid_for(ana, key, test, groups, most):
    sql = f"SELECT {key}, count(*) FROM people JOIN towns USING (town) WHERE {{}} GROUP BY 1"
    assert len(ana.ask(sql.format("true"))) > groups
    costs = []
    for first in range(7):
        assert (
            sum(count is not None for _, count in ana.ask(sql.format(f"{test} AND id > {first}"))) >= groups
        )
        costs.append(ana.cost)
    assert median(costs) < most
