"""Sequences of statements, whose answers come from each other's measurements, beside PostgreSQL's own."""

import random
from decimal import Decimal

import pytest

from support.proxy import deploy

SCHEMA = """
CREATE TYPE tier AS ENUM ('free', 'paid', 'gold');
CREATE TABLE shops (id int PRIMARY KEY, kind text NOT NULL);
CREATE TABLE people (
    id int PRIMARY KEY, team text, tier tier NOT NULL, is_new bool, code char(3), born date);
CREATE TABLE sales (
    id int PRIMARY KEY, person int REFERENCES people, shop int NOT NULL REFERENCES shops, channel text,
    day date, moment timestamp, instant timestamptz, amount numeric(8, 2), units int NOT NULL);
INSERT INTO shops SELECT n, (ARRAY['mall', 'street'])[1 + n % 2] FROM generate_series(1, 4) n;
CREATE FUNCTION pg_temp.pick(n int, salt int, most int) RETURNS int LANGUAGE sql
RETURN abs(hashint8extended(n, salt) % most);
INSERT INTO people
SELECT n, (ARRAY['red', 'Red', 'it''s'])[pg_temp.pick(n, 1, 4)],
       (enum_range(NULL::tier))[1 + pg_temp.pick(n, 2, 3)],
       nullif(pg_temp.pick(n, 3, 3), 2)::bool, (ARRAY['a', 'bc'])[1 + pg_temp.pick(n, 4, 2)],
       date '1990-01-01' + pg_temp.pick(n, 5, 1000)
FROM generate_series(1, 600) n;
-- Too few for a group, but they count in totals.
UPDATE people SET team = 'rare' WHERE id <= 3;
INSERT INTO sales
SELECT n, 1 + pg_temp.pick(n, 6, 600), 1 + pg_temp.pick(n, 7, 4),
       (ARRAY['web', 'app', 'post'])[pg_temp.pick(n, 8, 4)],
       moment::date, moment, timezone('UTC', moment),
       nullif(pg_temp.pick(n, 9, 40), 0) * 2.25 - 10, 1 + n % 3
FROM generate_series(1, 5000) n,
     LATERAL (SELECT timestamp '2023-10-01' + pg_temp.pick(n, 10, 270 * 24) * interval '1 hour' AS moment) m;
SELECT pgveil.protect('people', person => 'id'), pgveil.expose('shops');
ANALYZE;
"""
FROM = "FROM sales s JOIN people p ON p.id = s.person JOIN shops h ON h.id = s.shop"
# As BI tools write a data set, and a chart of the commonest values.
WRAPPED = f"FROM (SELECT s.*, team, tier, is_new, code, born, h.kind {FROM}) h"
TOP = "JOIN (SELECT channel AS top FROM sales GROUP BY 1 ORDER BY 1 LIMIT {}) series ON channel = top"
AGGREGATES = [
    "count(*)",
    "count(*), sum(amount)",
    "sum(amount)",
    "avg(amount)",
    "avg(units), count(*)",
    "count(DISTINCT person)",
    "count(DISTINCT shop)",
    "percentile_disc(0.5) WITHIN GROUP (ORDER BY units)",
]
# For each attribute, ways to group by it and to test it.
ATTRIBUTES = {
    "team": (
        ["team", "lower(team)", "team IS NULL"],
        [
            *("team = 'red'", "team = 'Red'", "team IN ('red', 'it''s')", "team <> 'red'", "team IS NULL"),
            *("team = 'rare'", "team = 'nobody'", "team ILIKE 'r%'", "team NOT IN ('Red', 'rare')"),
        ],
    ),
    "tier": (
        ["tier", "tier > 'free'"],
        ["tier = 'free'", "tier = 'gold'", "tier <> 'paid'", "tier >= 'paid'"],
    ),
    "is_new": (["is_new"], ["is_new", "NOT is_new", "is_new IS NOT TRUE", "is_new = false"]),
    "code": (["code"], ["code = 'a'", "code = 'bc '", "code <> 'a'"]),
    "born": (
        ["extract(year FROM born)", "date_trunc('year', born)::date"],
        [
            "extract(year FROM born) = 1990",
            "born >= '1991-01-01' AND born < '1992-01-01'",
            "born < '1991-06-01'",
        ],
    ),
    "channel": (
        ["channel", "coalesce(channel, 'web')"],
        [
            "channel = 'web'",
            "channel = 'app'",
            "channel IS NOT NULL",
            "channel = ANY ('{web,app}')",
            "channel IN ('app', 'post')",
        ],
    ),
    "kind": (["h.kind"], ["h.kind = 'mall'", "h.kind = 'street'"]),
    **{
        column: (
            [
                *(
                    f"date_trunc('{unit}', {column})"
                    for unit in ("month", "month", "quarter", "year", "week")
                ),
                *(f"extract({field} FROM {column})" for field in ("year", "month", "isoyear")),
                *(f"date_trunc('month', {column})::date", f"to_char({column}, 'YYYY-MM')"),
            ],
            [
                f"{column} >= '2024-01-01'",
                f"{column} >= '2024-01-01' AND {column} < '2025-01-01'",
                f"{column} >= '2023-11-01' AND {column} < '2024-04-01'",
                f"{column} BETWEEN '2024-01-01' AND '2024-03-31'",
                f"{column} > '2024-02-01'",
                f"{column} < '2024-02-15'",
                f"{column} <= '2024-04-01'",
                f"extract(year FROM {column}) = 2023",
                f"extract(month FROM {column}) IN (1, 12)",
                f"extract(dow FROM {column}) = 1",
            ],
        )
        for column in ("day", "moment", "instant")
    },
}
EXACTLY = "-c pgveil.epsilon=1e12 -c pgveil.target_error=1e-5"


@pytest.fixture(scope="module")
def site(server):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        with deployed.serving():
            yield deployed


def statements(chance, count):
    """About a few attributes and aggregates, so that many can be answered from earlier ones."""
    of_rows = chance.choice(["channel", "channel", "kind"])
    attributes = [chance.choice(list(ATTRIBUTES)[:5]), of_rows, chance.choice(["day", "moment", "instant"])]
    aggregates = chance.sample(AGGREGATES[:5], 1) + chance.sample(AGGREGATES, 1)
    for _ in range(count):
        keys = [
            chance.choice(ATTRIBUTES[each][0])
            for each in chance.sample(attributes, chance.choice([0, 1, 1, 2]))
        ]
        tests = [
            chance.choice(ATTRIBUTES[each][1])
            for each in chance.sample(attributes, chance.choice([0, 1, 1, 2]))
        ]
        rows = chance.choice([FROM, FROM, WRAPPED])
        if "channel" in attributes and chance.random() < 0.3:
            rows += f" {TOP.format(chance.randint(1, 3))}"
        rest = f"{rows} WHERE {' AND '.join(tests) or 'true'}" + (
            f" GROUP BY {', '.join(keys)}" if keys else ""
        )
        yield len(keys), ", ".join([*keys, chance.choice(aggregates)]), rest


def as_numbers(rows, keys):
    return {row[:keys]: [None if each is None else Decimal(each) for each in row[keys:]] for row in rows}


def check_sequence(site, seed, count):
    """Gives the number of statements that were free, though never asked before."""
    zone, derived, asked = ["UTC", "America/Los_Angeles", "Asia/Kathmandu"][seed % 3], 0, set()
    site.steward.execute("SELECT set_config('TimeZone', %s, false)", [zone])
    with site.connect(options=f"{EXACTLY} -c TimeZone={zone}") as analyst:
        for keys, columns, rest in statements(random.Random(seed), count):
            having = " HAVING count(DISTINCT person) > 5" if keys else ""
            expected = as_numbers(site.steward.execute(f"SELECT {columns} {rest}{having}"), keys)
            got = as_numbers(analyst.execute(sql := f"SELECT {columns} {rest}"), keys)
            assert got.keys() == expected.keys(), (sql, analyst.notices[-1])
            for key, figures in expected.items():
                assert got[key] == pytest.approx(figures, rel=Decimal("1e-5"), abs=Decimal("1e-3")), (
                    sql,
                    analyst.notices[-1],
                )
            derived += sql not in asked and "comes from measurements" in analyst.notices[-1]
            asked.add(sql)
    return derived


def test_derived_answers_equal_postgresqls(site, full):
    sequences, count = (30, 60) if full else (4, 40)
    derived = sum(check_sequence(site, seed, count) for seed in range(sequences))
    assert derived > sequences * count / 10


@pytest.mark.parametrize(
    "first",
    [
        "SELECT count(*) FROM people WHERE team = 'red' AND 'red' = team",
        "SELECT count(*) FROM people WHERE team = 'red' AND team::text = 'red'::varchar",
        "SELECT is_new, count(*) FROM people WHERE team IN ('rare', 'nobody') GROUP BY 1",
    ],
    ids=["a test written twice", "and with casts", "only small groups are asked for"],
)
def test_a_total_has_everyone_whatever_the_statement_before_it_left_out(site, first):
    site.steward.execute("SELECT pgveil.forget_answers()")
    with site.connect(options=EXACTLY) as analyst:
        analyst.execute(first)
        assert analyst.execute("SELECT count(*) FROM people").fetchone() == (600,)
