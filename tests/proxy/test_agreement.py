"""The figures of one statement agree with each other, exactly as printed."""

from collections import defaultdict
from decimal import Decimal

import pytest

from support.answers import assert_same_answer
from support.proxy import deploy

# Each member has three purchases. Club 9 has 3 members, and clubs 100 and up have 5 each: 1,500 in all.
SCHEMA = """
CREATE TABLE members (
    id int PRIMARY KEY, region int NOT NULL, active bool NOT NULL, club int NOT NULL,
    fee numeric(8, 2) NOT NULL, age int, score float8 NOT NULL);
INSERT INTO members
SELECT n, n % 3, n % 2 = 0, CASE WHEN n <= 3 THEN 9 WHEN n <= 1503 THEN 100 + n % 300 ELSE n % 4 END,
       50 + n % 97 * 1.01, CASE WHEN n % 10 > 0 THEN 20 + n % 50 END,
       CASE WHEN n % 2 = 0 THEN 10 ELSE 'NaN'::float8 END
FROM generate_series(1, 9000) n;
CREATE TABLE purchases (
    member int NOT NULL REFERENCES members, shop int NOT NULL, online bool NOT NULL,
    price numeric(8, 2) NOT NULL CHECK (price >= 0), tip numeric(8, 2));
INSERT INTO purchases
SELECT n, (n + visit * (n % 2)) % 3, n % 5 < visit, 10 + n * visit % 89 * 0.37,
       CASE WHEN n % 7 > 0 THEN n % 5 END
FROM generate_series(1, 9000) n, generate_series(1, 3) visit;
SELECT pgveil.protect('members', person => 'id');
ANALYZE;
"""
# A part that comes out rough leaves a gap, which happens in a few statements of a hundred.
TRIES = 6


@pytest.fixture(scope="module")
def club(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


@pytest.fixture(scope="module")
def analyst(club):
    with club.connect(epsilon="0.5") as connection:
        connection.execute("SET pgveil.rough_figures = show")
        yield connection


def by_key(connection, sql, keys):
    return {row[:keys]: row[keys:] for row in connection.execute(sql)}


def gaps(answer):
    """Each total less its parts, along each key that it leaves out. No key is NULL in the data."""
    parts = defaultdict(list)
    for key, figures in answer.items():
        for column, value in enumerate(key):
            if value is not None and (total := (*key[:column], None, *key[column + 1 :])) in answer:
                parts[total, column].append(figures)
    assert parts
    return [
        total - sum(column)
        for (key, _), rows in parts.items()
        for total, *column in zip(answer[key], *rows, strict=True)
    ]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT region, active, count(*), count(age), sum(fee) FROM members GROUP BY ROLLUP (1, 2)",
        "SELECT region, active, count(DISTINCT id), sum(age - 30) FROM members GROUP BY CUBE (1, 2)",
        "SELECT shop, online, count(*) FILTER (WHERE price > 15), sum(price) FROM purchases"
        " GROUP BY CUBE (1, 2)",
        "SELECT shop, NULL, sum(price) FROM purchases GROUP BY 1"
        " UNION ALL SELECT NULL, NULL, sum(price) FROM purchases",
        "SELECT region, NULL, n FROM"
        " (SELECT region, count(*) AS n, stddev(fee) FROM members GROUP BY ROLLUP (1)) spreads",
    ],
)
def test_parts_add_up_to_their_totals(club, analyst, sql):
    answers = (by_key(analyst, sql, 2) for _ in range(TRIES))
    answer = next(each for each in answers if not any(gaps(each)))
    truth = by_key(club.steward, sql, 2)
    assert answer != truth
    assert answer == {key: pytest.approx(row, rel=Decimal("0.5")) for key, row in truth.items()}


def test_shares_of_a_total_from_a_subquery_come_to_100(analyst):
    sql = "SELECT shop, 100.0 * count(*) / (SELECT count(*) FROM purchases) FROM purchases GROUP BY 1"
    totals = (sum(share for _, share in analyst.execute(sql)) for _ in range(TRIES))
    assert any(abs(total - 100) < 1e-12 for total in totals)


def test_a_total_of_other_rows_is_left_alone(analyst):
    sql = "SELECT region, count(*), (SELECT count(*) FROM members WHERE active) FROM members GROUP BY 1"
    assert [row[1:] for row in analyst.execute(sql)] == [pytest.approx((3000, 4500), abs=150)] * 3


def test_withheld_groups_are_not_spread_over_the_others(club, analyst):
    sql = "SELECT club, count(*) FROM members GROUP BY ROLLUP (1)"
    answer, truth = by_key(analyst, sql, 1), by_key(club.steward, sql, 1)
    assert answer == {key: pytest.approx(truth[key], abs=150) for key in answer}
    assert gaps(answer) == [pytest.approx(1503, abs=300)]


@pytest.mark.parametrize("sign", ["", "-"])
def test_with_negligible_noise_a_total_keeps_its_withheld_group(club, sign):
    sql = f"""SELECT club, count(*), sum(CASE WHEN club = 9 THEN {sign}fee ELSE fee END), avg(fee)
              FROM members WHERE club < 100 GROUP BY ROLLUP (1) {{}} ORDER BY 1"""
    with club.connect() as exact:
        theirs = club.steward.execute(sql.format("HAVING count(*) > 3"))
        assert_same_answer(exact.execute(sql.format("")), theirs)


@pytest.mark.parametrize("grouping", ["()", "{key}", "ROLLUP ({key})"])
@pytest.mark.parametrize(
    ("table", "key", "never_null", "nullable"),
    [("members", "region", "fee", "age"), ("purchases", "shop", "price", "tip")],
)
def test_averages_and_filtered_counts_agree(club, grouping, table, key, never_null, nullable):
    """A rough figure need not agree, and so a row with one is no evidence."""
    sql = f"""SELECT count(*), sum({never_null}), avg({never_null}), count({nullable}), sum({nullable}),
                     avg({nullable}), count({nullable}) FILTER (WHERE {never_null} > 0)
              FROM {table} GROUP BY {grouping.format(key=key)}"""
    with club.connect(epsilon="0.5") as analyst:
        rows = [row for _ in range(TRIES) for row in analyst.execute(sql) if None not in row]
    assert rows
    for everything, total, mean, present, other_total, other_mean, filtered in rows:
        assert round(mean * everything, 2) == total
        assert round(other_mean * present, 0 if table == "members" else 2) == other_total
        assert 0 <= filtered <= present <= everything


def test_rows_of_nan_do_not_swell_a_sum(analyst):
    rows, total, mean = analyst.execute("SELECT count(*), sum(score), avg(score) FROM members").fetchone()
    assert (rows, total, mean) == pytest.approx((9000, 45000, 10), rel=0.15)


def test_distinct_counts_do_not_add_but_stay_under_their_total(analyst):
    sql = (
        "SELECT price > 0 AND member > 0, shop, count(DISTINCT member) FROM purchases GROUP BY ROLLUP (1, 2)"
    )
    for _ in range(3):
        answer = by_key(analyst, sql, 2)
        (everyone,), (buyers,) = answer.pop((None, None)), answer.pop((True, None))
        assert max(answer.values())[0] <= buyers <= everyone
        assert sum(people for (people,) in answer.values()) > 1.5 * everyone


def test_a_stored_answer_replays_to_the_same_figures(club):
    sql = "SELECT shop, online, {} FROM purchases GROUP BY CUBE ({})"
    with club.connect(options="") as first, club.connect(options="") as second:
        bought = by_key(first, sql.format("count(*), sum(price)", "1, 2"), 2)
        assert by_key(first, sql.format("count(*), sum(price)", "1, 2"), 2) == bought
        respelt = by_key(second, sql.format("sum(price), count(*)", "2, 1"), 2)
        assert {key: row[::-1] for key, row in respelt.items()} == bought
        assert club.charges(first) == 1
