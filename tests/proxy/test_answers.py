"""Right or refused."""

from datetime import date
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest

from pgveil.rewriter.outer.cutter import MAX_INPUTS
from support.answers import assert_same_answer, titled

HERE = Path(__file__).parent


@pytest.mark.parametrize(("title", "sql"), titled(HERE / "answered.sql"))
def test_answer_equals_postgresqls(shop, analyst, title, sql):
    query, _, other = sql.partition(";\n")
    assert_same_answer(analyst.execute(query), shop.steward.execute(other or query))


@pytest.mark.parametrize(("title", "sql"), titled(HERE / "relations.sql") + titled(HERE / "aggregates.sql"))
def test_involved_answer_equals_postgresqls(shop, analyst, title, sql):
    """These mix large aggregates with small ones, to which ε = 1e9 would not be negligible."""
    analyst.execute("SET pgveil.epsilon = 1e14")
    test_answer_equals_postgresqls(shop, analyst, title, sql)


@pytest.mark.parametrize(("title", "sql"), titled(HERE / "refused.sql"))
def test_refusal_is_free_and_leaves_the_connection_usable(shop, analyst, title, sql):
    before = shop.charges(analyst)
    with pytest.raises(psycopg.Error) as refusal:
        analyst.execute(sql)
    assert refusal.value.sqlstate == title[:5]
    if title[:5] in ("42501", "0A000", "54000"):
        assert refusal.value.diag.message_hint
    assert shop.charges(analyst) == before
    assert analyst.execute("SELECT count(*) FROM customer").fetchall() == [(1500,)]


def test_a_union_may_have_as_many_counts_as_a_statement_may(shop, analyst):
    counts = (
        f"SELECT {n}, count(*) FROM customer WHERE c_custkey % 101 = {n}" for n in range(MAX_INPUTS + 1)
    )
    *most, one_more = counts
    sql = " UNION ALL ".join(most)
    assert_same_answer(analyst.execute(f"{sql} ORDER BY 1"), shop.steward.execute(f"{sql} ORDER BY 1"))
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="100 aggregations"):
        analyst.execute(f"{sql} UNION ALL {one_more}")


@pytest.mark.parametrize("binary", [False, True])
def test_parameters_work_below_and_above_the_aggregates(shop, analyst, binary):
    sql = """
        SELECT o_orderpriority, count(*) + %s, sum(o_totalprice * %s) FROM orders
        WHERE o_orderdate >= %s AND o_orderstatus = ANY(%s) AND o_clerk LIKE %s AND o_totalprice > %s
        GROUP BY 1 HAVING count(*) > %s ORDER BY 1 LIMIT %s"""
    parameters = [1, Decimal("1.5"), date(1995, 1, 1), ["F", "O"], "Clerk%", 1000.5, 10, 4]
    ours, theirs = (each.execute(sql, parameters, binary=binary) for each in (analyst, shop.steward))
    assert_same_answer(ours, theirs)


@pytest.mark.parametrize("value", ["it's", "a\\b", "żółw", "'; DROP TABLE events; --", "$1 %s {0}", None])
def test_a_parameter_stays_text(shop, analyst, value):
    sql = "SELECT count(*) FROM events WHERE word IS NOT DISTINCT FROM %s"
    assert analyst.execute(sql, [value]).fetchall() == shop.steward.execute(sql, [value]).fetchall()


@pytest.mark.parametrize(
    "settings",
    [
        "SET TimeZone = 'Asia/Kolkata'",
        "SET TIME ZONE -9.5",
        "SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard; SET extra_float_digits = -14",
        "SET client_encoding = LATIN2",
    ],
)
def test_session_settings_mean_what_they_mean_to_postgresql(server, shop, analyst, settings):
    sql = """
        SELECT date_trunc('day', instant)::text, word, count(*) FROM events
        WHERE day > '01/02/2024' AND moment > timestamp '2024-03-11' + interval '-1 02:00'
          AND double < 0.94::float8 OR word = 'żółw'
        GROUP BY date_trunc('day', instant), 2 HAVING count(*) > 40 ORDER BY 1, 2"""
    with server.connect(shop.database) as direct:
        for connection in (analyst, direct):
            connection.execute(settings)
        assert_same_answer(analyst.execute(sql), direct.execute(sql))


def test_search_path_decides_which_table_a_name_means(analyst):
    analyst.execute('SET search_path = "Odd Schema"')
    assert analyst.execute("SELECT count(*) FROM fines").fetchall() == [(900,)]
    with pytest.raises(psycopg.errors.UndefinedTable):
        analyst.execute("SELECT count(*) FROM orders")


@pytest.mark.parametrize(
    "setting",
    [
        "transform_null_equals = on",
        "timezone_abbreviations = 'Australia'",
        "TimeZone = 'AAA5<BBBBBBBBBBBBBBBBBBBB>,M3.2.0,M11.1.0'",
    ],
)
def test_settings_that_the_source_would_not_follow_are_refused(analyst, setting):
    analyst.execute(f"SET {setting}")
    with pytest.raises(psycopg.errors.FeatureNotSupported):
        analyst.execute("SELECT count(*) FROM events")


def test_limit_1_gives_the_columns_and_a_notice(shop, analyst):
    before = shop.charges(analyst)
    cursor = analyst.execute("SELECT c_name, c_acctbal FROM customer LIMIT 1")
    assert [column.name for column in cursor.description] == ["c_name", "c_acctbal"]
    assert cursor.fetchall() == []
    assert "rows are private" in analyst.notices[0]
    assert shop.charges(analyst) == before


def test_sums_of_money_keep_their_two_decimals(analyst):
    (total,) = analyst.execute("SELECT sum(o_totalprice) FROM orders").fetchone()
    assert total.as_tuple().exponent == -2


def test_explain_shows_the_cost_and_the_having_for_free(shop, analyst):
    before = shop.charges(analyst)
    analyst.execute("SET pgveil.epsilon = 1")
    plan = "\n".join(
        line for (line,) in analyst.execute("EXPLAIN SELECT count(*) FROM orders GROUP BY o_clerk")
    )
    assert "rho 0.02294" in plan
    assert "HAVING sum(people) >= 5" in plan
    assert shop.charges(analyst) == before


def test_ctes_that_double_at_each_level_are_refused(analyst):
    levels = [f"t{n + 1} AS (SELECT * FROM t{n} UNION ALL SELECT * FROM t{n})" for n in range(40)]
    for table in ("customer", "nation"):
        sql = f"WITH t0 AS (SELECT 1 FROM {table}), {', '.join(levels)} SELECT count(*) FROM customer, t40"
        with pytest.raises(psycopg.errors.ProgramLimitExceeded):
            analyst.execute(sql)


@pytest.mark.parametrize("order", ["MDY", "DMY", "YMD"])
def test_text_is_read_as_a_date_in_the_sessions_order(server, shop, analyst, order):
    sql = """
        SELECT ('0' || small + 1 || '/08/09')::date, count(*) FROM events GROUP BY 1
        UNION ALL SELECT ('0' || r_regionkey + 1 || '/08/09')::date, count(*) FROM region GROUP BY 1
        ORDER BY 1, 2"""
    with server.connect(shop.database) as direct:
        for connection in (analyst, direct):
            connection.execute(f"SET DateStyle = 'ISO, {order}'")
        assert_same_answer(analyst.execute(sql), direct.execute(sql))


def test_the_margin_of_an_average_of_intervals_is_an_interval_that_covers_it(shop, analyst):
    analyst.execute("SET pgveil.epsilon = 100")
    mean, margin = analyst.execute("SELECT avg(span), pgveil.margin(avg(span)) FROM events").fetchone()
    (truth,) = shop.steward.execute("SELECT avg(span) FROM events").fetchone()
    assert abs(mean - truth) < 4 * margin < truth / 2
