"""The generated SQL, on a database with and without one extreme person."""

import math
from collections import Counter
from decimal import Decimal
from itertools import product

import pytest

from pgveil.accountant.mechanisms.clipping import clip
from pgveil.model.exact import BinTotals
from pgveil.model.release import MAX_GROUPS_PER_PERSON, UNIT, Mechanism
from support.engine import compile_releases
from support.extremes import BEYOND, ORDINARY
from support.neighbours import assert_within_sensitivity, largest_move, neighbours, shared_groups
from support.proxy import deploy

K = 3
SCHEMA = """
CREATE TABLE people (id int PRIMARY KEY, team int, wealth numeric, height float8);
CREATE TABLE visits (
    id serial PRIMARY KEY, person int REFERENCES people, ward int, note text, day date,
    cost numeric, fee numeric(8, 2), score float8, units int8);
CREATE TABLE doses (visit int REFERENCES visits, amount int);
INSERT INTO people SELECT n, n % 3, n * 10, n / 7.0 FROM generate_series(1, 30) n;
INSERT INTO visits (person, ward, note, day, cost, fee, score, units)
SELECT 1 + n % 30, n % 4, (n % 3)::text, date '2024-01-01' + n % 2, n % 5, n * 1.01, n % 3, n
FROM generate_series(1, 300) n;
INSERT INTO visits (person, ward) VALUES (1, 50), (2, 50), (3, 51);
INSERT INTO doses SELECT id, id % 9 FROM visits;
CREATE TABLE wards AS SELECT n % 5 AS ward, n AS bed FROM generate_series(1, 12) n;
CREATE TABLE tests AS SELECT person, ward, person % 7 + id % 2 AS result, units FROM visits;
CREATE TABLE bills AS SELECT person AS payer, id AS visit FROM visits;
ALTER TABLE tests ADD FOREIGN KEY (person) REFERENCES people;
ALTER TABLE bills ADD FOREIGN KEY (payer) REFERENCES people, ADD FOREIGN KEY (visit) REFERENCES visits;
SELECT pgveil.expose('wards'), pgveil.protect('people', person => 'id', same_person => '{bills.visit}');
SELECT pgveil.set_sensitive('tests', 'result', 3), pgveil.set_range('tests', 'units', -5, 100);
SELECT pgveil.set_row_limit('tests', 4);
"""
VISITS = "INSERT INTO visits (person, ward, note, day, cost, fee, score, units)"
EXTREME_PEOPLE = {
    "many rows": f"""
        INSERT INTO people VALUES (0, 0, 9e29, -9e29);
        {VISITS} SELECT 0, 0, '1', '2024-01-01', 9e29, 999999.99, -9e29, 9e18
        FROM generate_series(1, 20000)""",
    "many groups": f"""
        INSERT INTO people VALUES (0, 99, 1e-400, 1e-300);
        {VISITS} SELECT 0, n % 2000, n, date '2024-01-01' + n, n * (-1) ^ n, n, 1.0 / n, n
        FROM generate_series(1, 3000) n""",
    "odd values": f"""
        INSERT INTO people VALUES (0, NULL, 'NaN', 'Infinity');
        {VISITS} VALUES
            (0, 0, 'x', 'infinity', 'NaN', 'NaN', 'NaN', -9223372036854775808),
            (0, 1, repeat('é', 9000000), '5874897-12-31', 'Infinity', -999999.99, '-Infinity', NULL),
            (0, 2, '99999999999', '4714-11-24 BC', 1e-16000, 0, 5e-324, 9223372036854775807),
            (0, -2147483648, NULL, NULL, 9e131071, NULL, 1.7e308, 0),
            (0, 50, '', '-infinity', 1.000, 0.01, '-0', 1), (0, 51, '', NULL, 4, 4, 4, 4)""",
    "a norm on a bin's edge": f"""
        INSERT INTO people VALUES (0, 1, 1024.0000001, 8);
        {VISITS} SELECT 0, n, '1', '2024-01-01', 512.0000001, 2, 4, 1 FROM generate_series(0, 3) n""",
}
# Their bills name other people's visits, against the steward's word.
THEIR_OTHER_ROWS = """;
    INSERT INTO doses SELECT id, abs(id % 40) FROM visits WHERE person = 0;
    INSERT INTO tests SELECT person, ward, 9, units FROM visits WHERE person = 0;
    INSERT INTO bills SELECT 0, id FROM visits WHERE person <> 0"""
QUERIES = [
    "SELECT count(*), count(DISTINCT person), count(nullif(person, 0)) FROM visits",
    "SELECT sum(cost), avg(fee), sum(score), avg(units) FROM visits",
    """SELECT ward, count(*), count(DISTINCT person), sum(cost), avg(score), sum(units), avg(fee)
       FROM visits GROUP BY 1""",
    """SELECT note, day + 1, avg(cost * cost / ward), sum(note::int), sum(score * score)
       FROM visits GROUP BY 1, 2""",
    """SELECT date_trunc('month', day), sum(abs(ward)) FROM visits
       WHERE coalesce(9 / person, 0) = 0 GROUP BY 1""",
    "SELECT cost, score, count(*) FROM visits GROUP BY 1, 2",
    "SELECT extract(year FROM day), extract(doy FROM day), count(*) FROM visits GROUP BY 1, 2",
    "SELECT team, count(*), count(wealth), sum(wealth), avg(height) FROM people GROUP BY 1",
    "SELECT amount, count(*), sum(amount) FROM doses GROUP BY 1",
    "SELECT sum(-wealth), sum(height), sum(nullif(id, 0) - 15) FROM people",
    # Joins and subqueries.
    "SELECT team, count(*), sum(cost) FROM people p JOIN visits ON person = p.id GROUP BY 1",
    "SELECT ward, count(*), sum(amount) FROM visits v LEFT JOIN doses ON visit = v.id GROUP BY 1",
    "SELECT bed, count(*), avg(wealth) FROM people JOIN wards ON ward = team GROUP BY 1",
    "SELECT bed, count(*) FROM people p LEFT JOIN wards ON ward = team AND bed > p.id GROUP BY 1",
    "SELECT a.ward, count(*) FROM visits a JOIN visits b USING (person) WHERE b.id % 997 < 40 GROUP BY 1",
    "SELECT team, count(*) FROM people p FULL JOIN visits ON person = p.id AND ward = 1 GROUP BY 1",
    "SELECT ward, count(*), count(payer) FROM visits v LEFT JOIN bills ON visit = v.id GROUP BY 1",
    "SELECT count(*) FROM visits v WHERE NOT EXISTS (SELECT FROM bills WHERE visit = v.id AND payer = 0)",
    "SELECT count(*) FROM people WHERE id NOT IN (SELECT person FROM visits WHERE ward = 51)",
    "SELECT sum((SELECT cost FROM visits WHERE person = p.id AND ward = 0)) FROM people p",
    """SELECT ward, sum(fee) FROM people p, LATERAL (SELECT * FROM visits WHERE person = p.id LIMIT 2) v
       GROUP BY 1""",
    "SELECT n, count(*) FROM (SELECT team AS n FROM people UNION ALL SELECT amount FROM doses) t GROUP BY 1",
    "SELECT ward FROM (SELECT person, ward FROM visits EXCEPT SELECT id, team FROM people) t GROUP BY 1",
    # Within one person.
    """SELECT n, avg(a), avg(b), sum(c) FROM (
           SELECT count(*) n, sum(cost) a, avg(score) b, variance(score) c FROM visits GROUP BY person) t
       GROUP BY 1""",
    "SELECT ward, avg(n) FROM (SELECT ward, sum(units) n FROM visits GROUP BY person, ward) t GROUP BY 1",
    "SELECT sum(fee) FROM (SELECT DISTINCT ON (person) * FROM visits ORDER BY person, day) t",
    """SELECT n, sum(gap), sum(run) FROM (
           SELECT row_number() OVER w n, units - lag(units) OVER w gap, sum(score) OVER w run
           FROM visits WINDOW w AS (PARTITION BY person ORDER BY day)) t GROUP BY 1""",
    # The other aggregates.
    "SELECT ward, count(DISTINCT note), count(DISTINCT cost), count(DISTINCT units) FROM visits GROUP BY 1",
    "SELECT count(DISTINCT wealth), max(height), stddev(wealth) FROM people",
    "SELECT ward, stddev(cost), corr(score, units), regr_intercept(fee, cost) FROM visits GROUP BY 1",
    """SELECT ward, min(day), max(units), percentile_cont(0.5) WITHIN GROUP (ORDER BY score) FROM visits
       GROUP BY 1""",
    """SELECT ward, percentile_disc(ARRAY[0.1, 0.99]) WITHIN GROUP (ORDER BY cost DESC), min(cost),
              percentile_disc(0.5) WITHIN GROUP (ORDER BY day), max(score) FROM visits GROUP BY 1""",
    "SELECT team, percentile_cont(0.9) WITHIN GROUP (ORDER BY wealth), min(wealth) FROM people GROUP BY 1",
    """SELECT ward, pgveil.bounded(percentile_disc(0.3) WITHIN GROUP (ORDER BY fee), 0.5),
              pgveil.bounded(count(DISTINCT fee), 1e-9) FROM visits GROUP BY 1""",
    "SELECT ward, percentile_cont(0.2) WITHIN GROUP (ORDER BY units) FROM tests GROUP BY 1",
    "SELECT ward, bool_or(cost > 3), mode() WITHIN GROUP (ORDER BY note) FROM visits GROUP BY 1",
    "SELECT ward, day, count(*) FILTER (WHERE fee > 1) FROM visits GROUP BY ROLLUP (1, 2)",
    "SELECT ward, pgveil.vector_sum(ARRAY[cost, score, units], 0.3) FROM visits GROUP BY 1",
    """SELECT ward, pgveil.bounded(avg(cost), 7), pgveil.bounded(count(DISTINCT units), 2.5),
              pgveil.bounded(max(fee), 3), pgveil.bounded(avg(score), 1e-9, 2) FROM visits GROUP BY 1""",
    """SELECT w, count(*) FROM visits v, (SELECT) one LEFT JOIN LATERAL (SELECT v.ward AS w) x ON true
       GROUP BY 1""",
    # Declared limits, and diversity.
    "SELECT mode() WITHIN GROUP (ORDER BY result), max(units), count(DISTINCT ward) FROM tests",
    "SELECT ward, count(*), sum(units), avg(units), variance(units) FROM tests GROUP BY 1",
    "SELECT ward, avg(units) FROM tests GROUP BY 1",
    "SELECT n, count(*) FROM (SELECT count(DISTINCT ward) n FROM tests GROUP BY person) t GROUP BY 1",
]
IN_L1 = [
    QUERIES[2],
    "SELECT team, count(*), avg(height) FROM people GROUP BY 1",
    "SELECT ward, count(DISTINCT units), bool_or(cost > 3), max(fee), stddev(cost) FROM visits GROUP BY 1",
    """SELECT ward, pgveil.bounded(avg(cost), 7), pgveil.bounded(count(DISTINCT units), 2.5),
              pgveil.vector_sum(ARRAY[cost, units], 7) FROM visits GROUP BY 1""",
    "SELECT ward, count(*), sum(units) FROM tests GROUP BY 1",
]


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        yield deployed.steward


def compile_release(steward, sql, rho=1, mechanism=Mechanism.GAUSSIAN):
    (only,) = compile_releases(steward, sql, K, rho, mechanism)
    return only


@pytest.mark.parametrize("person", EXTREME_PEOPLE)
@pytest.mark.parametrize("sql", QUERIES)
def test_one_person_moves_each_mechanisms_input_by_at_most_its_sensitivity(steward, sql, person):
    releases = compile_releases(steward, sql, K)
    assert releases
    for bounded in releases:
        before, after = neighbours(steward, bounded, EXTREME_PEOPLE[person] + THEIR_OTHER_ROWS)
        assert before.groups
        assert_within_sensitivity(bounded.spec, before, after)


@pytest.mark.parametrize("person", list(EXTREME_PEOPLE)[1:])
@pytest.mark.parametrize("sql", IN_L1)
def test_under_laplace_noise_the_sensitivity_holds_in_the_l1_norm(steward, sql, person):
    releases = compile_releases(steward, sql, K, mechanism=Mechanism.LAPLACE)
    for bounded in releases:
        assert Mechanism.LAPLACE in {contribution.mechanism for contribution in bounded.spec.contributions}
        pair = neighbours(steward, bounded, EXTREME_PEOPLE[person] + THEIR_OTHER_ROWS)
        assert_within_sensitivity(bounded.spec, *pair)


@pytest.mark.parametrize("person", EXTREME_PEOPLE)
def test_groups_centres_repeat_nobody_whatever_the_earlier_answer_holds(steward, person):
    *_, bounded = compile_releases(steward, "SELECT team, stddev(wealth) FROM people GROUP BY 1", K)
    shifts = [(team, shift, b"1") for team in (b"0", b"1", None) for shift in (b"50", b"-1e40", None)]
    sql = bounded.sql({0: [(b"100",)], 1: shifts})
    assert sql.count("-1e40") == 3
    pair = neighbours(steward, bounded, EXTREME_PEOPLE[person] + THEIR_OTHER_ROWS, sql)
    assert_within_sensitivity(bounded.spec, *pair)


def test_the_l1_sensitivity_is_reached_and_sql_that_scales_in_l2_passes_it(steward):
    sql, person = "SELECT ward, sum(cost) FROM visits GROUP BY 1", EXTREME_PEOPLE["a norm on a bin's edge"]
    bounded = compile_release(steward, sql, mechanism=Mechanism.LAPLACE)
    assert largest_move(bounded.spec, *neighbours(steward, bounded, person)) > 0.999
    in_l2 = compile_release(steward, sql).sql({})
    assert largest_move(bounded.spec, *neighbours(steward, bounded, person, in_l2)) > 3.99


def test_the_sensitivity_is_reached_so_the_check_above_has_no_room_to_hide_a_fault(steward):
    bounded = compile_release(steward, QUERIES[2])
    pair = neighbours(steward, bounded, EXTREME_PEOPLE["a norm on a bin's edge"])
    assert largest_move(bounded.spec, *pair) > 0.9999


@pytest.mark.parametrize(
    ("sql", "right", "wrong"),
    [
        (QUERIES[2], "PARTITION BY person", "PARTITION BY person, key0"),
        ("SELECT count(DISTINCT units) FROM visits", "norm0 * (", "0 * ("),
        ("SELECT count(DISTINCT units) FROM visits", f"floor({UNIT} / GREATEST(", f"floor({UNIT} / LEAST("),
        (
            "SELECT percentile_cont(0.9) WITHIN GROUP (ORDER BY fee) FROM visits",
            "GREATEST(norm0,",
            "GREATEST(1,",
        ),
        ("SELECT ward, max(fee) FROM visits GROUP BY 1", "sqrt(groups::float8)))::int AS", "1))::int AS"),
        ("SELECT pgveil.vector_sum(ARRAY[cost, units], 1) FROM visits", "LEAST(1, '1.0'", "LEAST(1, '2.0'"),
        (
            "SELECT count(*) FROM visits v WHERE EXISTS (SELECT FROM bills WHERE visit = v.id AND payer = 0)",
            '"payer" = t1."person"',
            '"payer" = 0',
        ),
    ],
)
def test_a_planted_fault_is_caught(steward, sql, right, wrong):
    bounded = compile_release(steward, sql)
    assert right in bounded.sql({})
    person, faulty = EXTREME_PEOPLE["many groups"] + THEIR_OTHER_ROWS, bounded.sql({}).replace(right, wrong)
    pair = neighbours(steward, bounded, person, faulty)
    with pytest.raises(AssertionError):
        assert_within_sensitivity(bounded.spec, *pair)


def test_weights_grow_with_the_spread_and_keep_to_its_sensitivity(steward):
    bounded = compile_release(
        steward, "SELECT ward FROM visits GROUP BY 1", rho=320**2
    )  # A weight norm of 10.
    pairs = shared_groups(*neighbours(steward, bounded, EXTREME_PEOPLE["many groups"]))
    assert {new.weight - old.weight for old, new in pairs} == {int(UNIT * 10 / math.sqrt(2000))}


def test_someone_in_one_group_who_is_past_the_bound_adds_exactly_the_bound(steward):
    bounded = compile_release(steward, "SELECT sum(wealth) FROM people")
    ((old, new),) = shared_groups(*neighbours(steward, bounded, "INSERT INTO people VALUES (0, 0, -1.1e9)"))
    assert (
        clip(new.totals[0], [20])[0] - clip(old.totals[0], [20])[0]
        == clip([BinTotals([20], [-UNIT])], [20])[0]
    )


@pytest.mark.parametrize("person", EXTREME_PEOPLE)
@pytest.mark.parametrize(
    "sql", ["SELECT ward, min(fee), max(units) FROM visits GROUP BY 1", "SELECT max(height) FROM people"]
)
def test_pooling_the_values_far_from_an_end_keeps_to_the_sensitivity(steward, monkeypatch, sql, person):
    for module in ("rewriter.bounded.quantiles", "accountant.mechanisms.ranks"):
        monkeypatch.setattr(f"pgveil.{module}.MOST_PEOPLE_BEYOND", 3)
    bounded = compile_release(steward, sql)
    before, after = neighbours(steward, bounded, EXTREME_PEOPLE[person])
    assert all(len(group.buckets[0]) <= 7 for group in before.groups)
    assert_within_sensitivity(bounded.spec, before, after)


def test_groups_below_k_never_leave_the_source(steward):
    bounded = compile_release(steward, "SELECT ward, count(*) FROM visits GROUP BY 1")
    keys = {group.key[0] for group in bounded.totals(steward.execute(bounded.sql({}))).groups}
    assert keys == {b"0", b"1", b"2", b"3"}


def test_one_person_with_a_new_sensitive_value_gives_a_large_group_no_more_than_their_own_weight(steward):
    bounded = compile_release(steward, "SELECT ward FROM tests WHERE ward = 77 GROUP BY 1")
    with steward.transaction(force_rollback=True):
        steward.execute("INSERT INTO tests SELECT n, 77, n % 2 FROM generate_series(1, 30) n")
        before, after = neighbours(
            steward, bounded, "INSERT INTO people VALUES (0); INSERT INTO tests VALUES (0, 77, 9)"
        )
    assert (before.groups, [group.weight for group in after.groups]) == ([], [K * UNIT])


def test_where_a_row_is_stored_does_not_pick_its_sensitive_value(steward):
    """Without a person column, a row's place names its person. One more row can move all the others."""
    with steward.transaction(force_rollback=True):
        steward.execute("""
            CREATE TABLE forms (id int PRIMARY KEY, ward int);
            CREATE TABLE replies (form int REFERENCES forms, ward int, reply int);
            INSERT INTO forms SELECT n, 1 FROM generate_series(1, 200) n;
            INSERT INTO replies SELECT id, 1, n + id % 4 FROM forms, generate_series(1, 2) n;
            SELECT pgveil.protect_rows('forms'), pgveil.set_sensitive('replies', 'reply', 2)""")
        both = "SELECT ward FROM replies UNION ALL SELECT ward FROM forms"
        bounded = compile_release(steward, f"SELECT ward FROM ({both}) t GROUP BY 1")
        before, after = neighbours(steward, bounded, "UPDATE forms SET ward = ward")
    ((old, new),) = shared_groups(before, after)
    assert old.weight == new.weight


def test_someone_in_too_many_groups_is_left_out(steward):
    bounded = compile_release(steward, "SELECT ward, count(*) FROM visits GROUP BY 1")
    person = f"""INSERT INTO people VALUES (0);
        INSERT INTO visits (person, ward) SELECT 0, generate_series(0, {MAX_GROUPS_PER_PERSON})"""
    before, after = neighbours(steward, bounded, person)
    assert before.histograms == after.histograms
    assert all(old.weight == new.weight for old, new in shared_groups(before, after))
    assert len(before.groups) == len(after.groups)


def test_someone_with_too_many_rows_for_a_many_to_many_join_is_left_out(steward):
    sql = "SELECT count(*) FROM visits a JOIN visits b USING (person) JOIN visits c USING (person)"
    bounded = compile_release(steward, sql)
    assert "over 1,000 rows" in bounded.spec.remarks[0]
    before, after = neighbours(steward, bounded, EXTREME_PEOPLE["many rows"])
    assert before.histograms == after.histograms


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("cost", b"7"),
        ("cost + fee", b"8"),
        ("round(cost, 1)", b"7.0"),
        ("fee", b"1.00"),
        ("score", b"0"),
        ("note::char(9)", b"abc"),
    ],
)
def test_a_key_does_not_show_a_members_spelling(steward, key, expected):
    bounded = compile_release(steward, f"SELECT {key} FROM visits WHERE ward = 77 GROUP BY 1")
    with steward.transaction(force_rollback=True):
        steward.execute(f"{VISITS} SELECT generate_series(4, 9), 77, 'abc  ', NULL, 7.000, 1, '-0', 0")
        assert [group.key for group in bounded.totals(steward.execute(bounded.sql({}))).groups] == [
            (expected,)
        ]


@pytest.mark.parametrize("kind", ["date", "timestamp", "timestamptz"])
def test_calendar_fields_as_keys_are_postgresqls_own_at_the_ends_of_time(steward, kind):
    fields = ["year", "isoyear", "quarter", "month", "week", "day", "doy", "dow", "isodow", "epoch"]
    with steward.transaction(force_rollback=True):
        moments = [*ORDINARY[kind], *BEYOND[kind], None]
        steward.execute(f"CREATE TABLE moments (at {kind}); SELECT pgveil.protect_rows('moments')")
        steward.execute(f"INSERT INTO moments SELECT unnest(%s::{kind}[])", [moments * K])
        for field in fields + ["hour", "minute"] * (kind != "date"):
            bounded = compile_release(steward, f"SELECT extract({field} FROM at) FROM moments GROUP BY 1")
            keys = [group.key[0] for group in bounded.totals(steward.execute(bounded.sql({}))).groups]
            truth = steward.execute(f"SELECT DISTINCT extract({field} FROM at) FROM moments")
            assert Counter(key and Decimal(key.decode()) for key in keys) == Counter(key for (key,) in truth)


@pytest.mark.parametrize("kind", ["date", "timestamp", "timestamptz"])
def test_no_chain_of_casts_and_truncations_fails_at_the_ends_of_time(steward, kind):
    steps = ["({})::date", "({})::timestamp", "({})::timestamptz"]
    steps += [f"date_trunc('{unit}', {{}})" for unit in ("decade", "millennium")]
    pairs = [second.format(first.format("at")) for first, second in product(steps, repeat=2)]
    with steward.transaction(force_rollback=True):
        steward.execute("SET LOCAL TimeZone = 'UTC+15'")
        steward.execute(f"CREATE TABLE moments (at {kind}); SELECT pgveil.protect_rows('moments')")
        moments = [*ORDINARY[kind], *BEYOND[kind], "3990-01-01 BC", "280000-01-01"]
        steward.execute(f"INSERT INTO moments SELECT unnest(%s::{kind}[])", [moments])
        for last in steps:
            counts = ", ".join(f"count(to_char({last.format(pair)}, 'YYYY'))" for pair in pairs)
            bounded = compile_release(steward, f"SELECT {counts} FROM moments")
            (everyone,) = bounded.totals(steward.execute(bounded.sql({}))).groups
            assert all(clip(entries, [0])[0] > 0 for entries in everyone.totals.values())
