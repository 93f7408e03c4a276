"""The generated SQL, on a database with and without one extreme person."""

import math
from fractions import Fraction

import pytest

from pgveil.accountant.release import CLIPPED_SENSITIVITY, clip
from pgveil.model.policy import Policy
from pgveil.model.release import MAX_GROUPS_PER_PERSON, SENSITIVITY, UNIT, ZERO_CELL, Resolution
from pgveil.rewriter.bounded import bound
from pgveil.rewriter.catalog import Catalog, Context
from pgveil.rewriter.constants import constants
from pgveil.rewriter.query import compile_query
from pgveil.rewriter.render import printed
from pgveil.rewriter.statements import split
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
SELECT pgveil.protect('people', person => 'id');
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
    "a norm on a cell's edge": f"""
        INSERT INTO people VALUES (0, 1, 1024.0000001, 8);
        {VISITS} SELECT 0, n, '1', '2024-01-01', 512.0000001, 2, 4, 1 FROM generate_series(0, 3) n""",
}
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
    "SELECT team, count(*), count(wealth), sum(wealth), avg(height) FROM people GROUP BY 1",
    "SELECT amount, count(*), sum(amount) FROM doses GROUP BY 1",
]


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        yield deployed.steward


def compile_release(steward, sql, spread=1):
    catalog = Catalog(Policy.from_json(steward.execute("SELECT pgveil.policy()::text").fetchone()[0]))
    context = Context(catalog, dict.fromkeys(catalog.bare_names, "public"), ())
    (only,) = compile_query(split(sql)[0].tree, context).inputs
    values = {
        each: steward.execute(f"SELECT {printed(f'({each.sql})')}").fetchone()[0]
        for each in constants([only.origin])
    }
    return bound(only.origin, values, K, Resolution(spread, null_sums=False))


def neighbours(steward, bounded, person):
    """The exact totals without the person and with them."""
    before = bounded.totals(steward.execute(bounded.sql))
    with steward.transaction(force_rollback=True):
        steward.execute(person)
        steward.execute("INSERT INTO doses SELECT id, abs(id % 40) FROM visits WHERE person = 0")
        return before, bounded.totals(steward.execute(bounded.sql))


def shared_groups(before, after):
    new = {tuple(group.key): group for group in after.groups}
    return [(group, new[tuple(group.key)]) for group in before.groups]  # Nobody changes a key's spelling.


def moves(spec, before, after):
    """For each measure, part and choice of bounds: how far the totals moved, over the sensitivity."""
    for at, measure in enumerate(spec.measures):
        for cell in (ZERO_CELL, -20, 0, 1, 6, 20, 21, 90, 260):
            for other in (cell, 0, 40):
                bounds = [cell, other][: len(measure.parts)]
                bounds = [
                    b if spec.parts[part].grid else 0 for b, part in zip(bounds, measure.parts, strict=True)
                ]
                pairs = [[clip(g.entries[at], bounds) for g in pair] for pair in shared_groups(before, after)]
                for part in range(len(bounds)):
                    squared = sum((new[part] - old[part]) ** 2 for old, new in pairs)
                    yield Fraction(squared, CLIPPED_SENSITIVITY**2)


@pytest.mark.parametrize("person", EXTREME_PEOPLE)
@pytest.mark.parametrize("sql", QUERIES)
def test_one_person_moves_each_mechanisms_input_by_at_most_its_sensitivity(steward, sql, person):
    bounded = compile_release(steward, sql)
    before, after = neighbours(steward, bounded, EXTREME_PEOPLE[person])

    assert all(move <= 1 for move in moves(bounded.spec, before, after))
    for part in range(len(bounded.spec.parts)):
        cells = {key for key in (*before.census, *after.census) if key[0] == part}
        assert sum(abs(after.census[cell] - before.census[cell]) for cell in cells) == bool(cells)
    if bounded.spec.min_group_size:
        assert (
            math.hypot(*(new.weight - old.weight for old, new in shared_groups(before, after))) <= SENSITIVITY
        )
        known = {tuple(group.key) for group in before.groups}
        assert all(group.weight <= K * UNIT for group in after.groups if tuple(group.key) not in known)


def test_the_sensitivity_is_reached_so_the_check_above_has_no_room_to_hide_a_fault(steward):
    bounded = compile_release(steward, QUERIES[2])
    assert (
        max(moves(bounded.spec, *neighbours(steward, bounded, EXTREME_PEOPLE["a norm on a cell's edge"])))
        > 0.9999
    )


def test_sql_that_took_the_norm_of_one_group_alone_would_be_caught(steward):
    bounded = compile_release(steward, QUERIES[2])
    faulty = type(bounded)(
        bounded.sql.replace("PARTITION BY person", "PARTITION BY person, key0"), bounded.spec
    )
    assert (
        max(moves(faulty.spec, *neighbours(steward, faulty, EXTREME_PEOPLE["a norm on a cell's edge"]))) > 1
    )


def test_weights_grow_with_the_spread_and_keep_to_its_sensitivity(steward):
    bounded = compile_release(steward, "SELECT ward FROM visits GROUP BY 1", spread=10)
    pairs = shared_groups(*neighbours(steward, bounded, EXTREME_PEOPLE["many groups"]))
    assert {new.weight - old.weight for old, new in pairs} == {int(UNIT * 10 / math.sqrt(2000))}


def test_groups_below_k_never_leave_the_source(steward):
    bounded = compile_release(steward, "SELECT ward, count(*) FROM visits GROUP BY 1")
    keys = {group.key[0] for group in bounded.totals(steward.execute(bounded.sql)).groups}
    assert keys == {b"0", b"1", b"2", b"3"}


def test_someone_in_too_many_groups_is_left_out(steward):
    bounded = compile_release(steward, "SELECT ward, count(*) FROM visits GROUP BY 1")
    person = f"""INSERT INTO people VALUES (0);
        INSERT INTO visits (person, ward) SELECT 0, generate_series(0, {MAX_GROUPS_PER_PERSON})"""
    before, after = neighbours(steward, bounded, person)
    assert before.census == after.census
    assert all(old.weight == new.weight for old, new in shared_groups(before, after))
    assert len(before.groups) == len(after.groups)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("cost", b"7"),
        ("cost + fee", b"8"),
        ("round(cost, 1)", b"7.0"),
        ("fee", b"1.00"),
        ("score", b"0"),
        ("note::bpchar", b"abc"),
    ],
)
def test_a_key_does_not_show_a_members_spelling(steward, key, expected):
    bounded = compile_release(steward, f"SELECT {key} FROM visits WHERE ward = 77 GROUP BY 1")
    with steward.transaction(force_rollback=True):
        steward.execute(f"{VISITS} SELECT generate_series(4, 9), 77, 'abc  ', NULL, 7.000, 1, '-0', 0")
        assert [group.key for group in bounded.totals(steward.execute(bounded.sql)).groups] == [[expected]]
