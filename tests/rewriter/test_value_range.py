"""Proven ranges, beside what PostgreSQL computes."""

import random
from math import inf

import pytest

from pgveil.rewriter.domains.ranges import value_range
from pgveil.rewriter.render import Renderer
from support.engine import planned
from support.proxy import deploy

SCHEMA = """
CREATE TABLE t AS
SELECT row_number() OVER () % 50 AS person, n, x, x::float8 AS f, x::float4 AS g,
       flag, 3 AS stars, current_date AS day
FROM unnest('{-2147483648, -8, -1, 0, 1, 6, 99, NULL}'::int[]) n, unnest('{t, f, NULL}'::bool[]) flag,
     unnest('{-Infinity, -1e20, -2.5, -0.3, 0, 0.1, 0.7, 6.99, 1e20, Infinity, NaN, NULL}'::numeric[]) x;
SELECT pgveil.protect('t', person => 'person'), pgveil.set_range('t', 'stars', 1, 5);
"""


@pytest.fixture(scope="module")
def steward(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        yield deployed.steward


def checked_range(steward, number, rows="t"):
    statement, plan = planned(steward, f"SELECT sum({number}) FROM {rows}", k=1)
    release = list(plan.private.values())[-1].release
    (value,), render = release.aggregates[0].arguments, Renderer(statement.values, guarded=True)
    if found := value_range(value, statement.values):
        sql = f"SELECT DISTINCT {render.expression(value)}::float8 {render.relation(release.rows)}"
        real = [each for (each,) in steward.execute(sql) if each is not None and each == each]
        assert all(found[0] <= each <= found[1] for each in real), (number, found, real)
    return found


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        ("flag::int", (0, 1)),
        ("100.0 * (n > 3)::int", (0, 100)),
        ("CASE WHEN flag THEN 2 WHEN n > 0 THEN -1.5 END", (-1.5, 2)),
        ("coalesce(flag::int, 7)", (0, 7)),
        ("abs(x)", (0, inf)),
        ("-abs(f) + 1", (-inf, 1)),
        ("n % 7", (-6, 6)),
        ("abs(x) % 7", (0, 7)),
        ("least(greatest(f, 0), 10) / 4", (0, 2.5)),
        ("least(flag::int, 5)", (0, 5)),
        ("greatest(n, flag::int)", None),
        ("extract(month FROM day)", (1, 12)),
        ("width_bucket(n, 0, 10, 4)", (0, 5)),
        ("stars", (1, 5)),
        ("stars * 2", None),
        ("x", None),
        ("1 / (n % 3)", None),
    ],
)
def test_the_range_of_a_number(steward, number, expected):
    assert checked_range(steward, number) == expected


@pytest.mark.parametrize(
    ("aggregate", "expected"),
    [
        ("count(*)", (0, inf)),
        ("sum(flag::int)", (0, inf)),
        ("avg(flag::int)", (0, 1)),
        ("max(n % 3)", (-2, 2)),
    ],
)
def test_the_range_of_one_person_s_aggregate(steward, aggregate, expected):
    assert checked_range(steward, "a", f"(SELECT {aggregate} AS a FROM t GROUP BY person) s") == expected


LEAVES = [
    *("n", "x", "f", "g", "flag::int", "n % 5", "sign(x)", "least(greatest(x, -2), 0.7)"),
    *("0", "-3", "0.1", "7.5", "0.3::float4"),
]
FORMS = [
    *(f"({{}} {sign} {{}})" for sign in "+-*"),
    "({} / nullif({}, 0))",
    *(f"{name}({{}})" for name in ("abs", "floor", "ceil", "round", "trunc", "sign", "-")),
    *(f"{name}({{}}, {{}})" for name in ("least", "greatest", "coalesce", "nullif")),
    *(f"({{}})::{kind}" for kind in ("int", "float4", "float8", "numeric", "numeric(5, 1)")),
    "({}::numeric % 3)",
    "round({}::numeric, -1)",
    "CASE WHEN flag THEN {} ELSE {} END",
]


def test_no_value_of_a_random_expression_leaves_its_range(steward, full):
    draw = random.Random(1)

    def number(depth):
        if not depth:
            return f"({draw.choice(LEAVES)})"
        return draw.choice(FORMS).format(number(depth - 1), number(draw.randrange(depth)))

    found = [checked_range(steward, number(3)) for _ in range(2000 if full else 100)]
    assert sum(map(bool, found)) > len(found) / 3
