"""Known keys, beside the keys that the bounded SQL really gives."""

import asyncio
from itertools import product
from unittest import mock

import pytest

from pgveil.engine import known_keys
from pgveil.engine.source import open_source
from pgveil.rewriter.plan import Staged
from support.engine import SourceAsStage, planned
from support.proxy import deploy

SCHEMA = """
CREATE TYPE mood AS ENUM ('sad', 'fine', 'glad');
CREATE TABLE regions (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE cities (id int PRIMARY KEY, name text NOT NULL, region int REFERENCES regions, rate numeric);
CREATE TABLE plans (name text PRIMARY KEY, is_secret bool);
CREATE TABLE items AS SELECT n AS id, n % 3 AS shelf FROM generate_series(1, 260000) n;
CREATE TABLE people (
    id int PRIMARY KEY, city int REFERENCES cities, plan text REFERENCES plans, age int, stars int2,
    smoker bool NOT NULL, mood mood, code char(3), word text, posix text COLLATE "POSIX", sex varchar(1));
CREATE TABLE visits (
    person int NOT NULL REFERENCES people, day date, moment timestamp(3), instant timestamptz,
    cost numeric, fee numeric(6, 2), score float8, single float4, units int8, paid bool);
INSERT INTO regions VALUES (1, 'north'), (2, 'south'), (3, 'nowhere');
INSERT INTO cities SELECT n, 'żółw ' || n, 1 + n % 2, round(1.5, 1 + n % 2) FROM generate_series(1, 6) n;
INSERT INTO plans VALUES ('free', false), ('paid', false), ('spy', true);
INSERT INTO people
SELECT n, nullif(n % 6, 0), (ARRAY['free', 'paid', 'spy'])[n % 4], nullif(n % 97, 5), 1 + n % 5, n % 2 = 0,
       (enum_range(NULL::mood))[n % 4], (ARRAY['a', 'bc'])[n % 3], (ARRAY['é', 'it''s {0}', ''])[n % 4],
       (ARRAY['é', 'Y'])[1 + n % 2], (ARRAY['f', 'm'])[n % 3]
FROM generate_series(1, 300) n;
INSERT INTO visits
SELECT 1 + n % 290, date '2023-11-01' + n % 500, timestamp '2023-11-01' + n * interval '247 minutes',
       timestamptz '2023-11-01Z' + n * interval '247 minutes', round(n % 400 / 4.0 - 20, n % 3),
       n % 9 * 2.5, n % 41 / 8.0 - 2, n % 11 / 10.0, n - 1500, nullif(n % 3, 2)::bool
FROM generate_series(1, 3000) n;
-- Around changes of the clocks, and at the very ends of the ranges that the tests state.
INSERT INTO visits (person, moment, instant)
SELECT 1 + n % 290, start + n * interval '7 minutes', timezone('UTC', start + n * interval '7 minutes')
FROM generate_series(0, 600) n, unnest('{2024-03-09, 2024-03-30, 2024-04-05, 2024-09-27}'::timestamp[]) start;
INSERT INTO visits (person, moment, instant)
VALUES (1, '2024-02-29 23:59:59.999', '2024-02-29 23:59:59.999999Z'), (1, '2024-06-01', '2024-06-01Z');
SELECT pgveil.expose('regions'), pgveil.expose('cities'), pgveil.expose('plans'), pgveil.expose('items');
SELECT pgveil.protect('people', person => 'id'), pgveil.set_filter('plans', 'NOT is_secret');
SELECT pgveil.set_range('people', 'stars', 1, 5), pgveil.set_values('people', 'sex', '{f, m}');
SELECT pgveil.set_values('people', 'code', '{a, bc}'), pgveil.set_values('visits', 'fee', ARRAY[0, 2.5]);
SELECT pgveil.set_values('people', 'posix', ARRAY['é', 'Y', 'it''s {0}\\']);
CREATE VIEW recent AS SELECT person, date_trunc('month', instant) AS month
FROM visits WHERE instant >= '2024-01-15';
SELECT pgveil.declare_view('recent');
ANALYZE;
"""
ODD_PERSON = """
INSERT INTO people VALUES (0, 6, 'spy', -2147483648, 77, true, NULL, 'odd', repeat('x', 20000), 'z', 'x');
INSERT INTO visits VALUES
    (0, 'infinity', 'infinity', '-infinity', 'NaN', 'NaN', 'NaN', 'NaN', -9223372036854775808, NULL),
    (0, '4714-11-24 BC', '0044-03-15 BC', '290000-01-01', 'Infinity', -9999.99, '-0', '-0', 0, true),
    (0, '1850-01-01', '1850-01-01', '1850-01-01', 2.50000, 2.5, '-Infinity', 1e38, NULL, false),
    (0, NULL, NULL, NULL, '-Infinity', NULL, -0.3, 0.1, 9223372036854775807, NULL);
"""
BOTH = "people p JOIN visits v ON v.person = p.id"
IN_CITIES = "people p JOIN cities c ON c.id = p.city"

# The keys, what follows FROM, and how many combinations are known.
COMPLETE = [
    ("smoker", "people", 2),
    ("paid", "visits", 3),
    ("paid", "visits WHERE paid IS NOT NULL", 2),
    ("smoker, mood", "people", 8),
    ("mood", "people WHERE mood > 'sad'", 2),
    ("upper(mood::text)", "people", 4),
    ("smoker::int * 5", "people", 2),
    ("age > 50", "people", 3),
    ("EXISTS (SELECT FROM visits WHERE person = id AND cost > 75)", "people", 2),
    ("age IN (SELECT id FROM regions)", "people", 3),
    ("1 < ALL (SELECT units FROM visits WHERE person = id)", "people", 3),
    ("CASE WHEN age < 18 THEN 'child' WHEN age < 65 THEN 'adult' ELSE 'old' END", "people", 3),
    ("CASE WHEN age < 18 THEN 1.50 WHEN age < 65 THEN 2 END", "people", 3),
    ("CASE WHEN word IN ('é', 'b') THEN word ELSE 'other' END", "people", 3),
    ("coalesce(mood::text, 'none')", "people", 4),
    ("coalesce(paid, false)", "visits", 2),
    ("nullif(smoker, true)", "people", 2),
    ("least(greatest(age, 20), 30)", "people", 11),
    ("sign(cost)", "visits", 5),
    ("sign(cost - cost)", "visits WHERE cost < 0", 5),
    ("sign(score)", "visits", 5),
    ("extract(month FROM day)", "visits", 13),
    ("extract(dow FROM instant), extract(hour FROM instant)", "visits", 8 * 25),
    ("date_part('quarter', moment)", "visits", 5),
    ("extract(week FROM day)::int", "visits", 54),
    ("extract(month FROM day)", "visits WHERE extract(month FROM day) <= 3", 3),
    ("'Q' || extract(quarter FROM day)", "visits", 5),
    ("to_char(instant, 'Dy')", "visits", 8),
    ("to_char(day, 'FMMonth')", "visits", 13),
    ("to_char(moment, 'HH24:00')", "visits", 25),
    ("to_char(moment, 'MM-DD')", "visits", 367),
    ("to_char(moment, 'IW Dy')", "visits", 53 * 7 + 1),
    ("units % 7", "visits", 14),
    ("abs(units) % 7", "visits", 8),
    ("width_bucket(cost, 0, 50, 5)", "visits", 8),
    ("width_bucket(age, ARRAY[18, 65])", "people", 4),
    ("age", "people WHERE age BETWEEN 20 AND 29", 10),
    ("age", "people WHERE age > 19.5 AND 30 > age AND age <> 25", 9),
    ("age / 10 * 10", "people WHERE age >= 20 AND age < 60", 5),
    ("age, age / 10", "people WHERE age BETWEEN 20 AND 39", None),
    ("floor(cost / 10) * 10", "visits WHERE cost BETWEEN 0 AND 59", 7),
    ("ceil(score)", "visits WHERE score BETWEEN -1.5 AND 2", 5),
    ("floor(single * 10)", "visits WHERE single BETWEEN 0.1 AND 0.7", None),
    ("word", "people WHERE word IN ('é', 'it''s {0}', 'absent')", 3),
    ("word", "people WHERE word = '' OR word IS NULL", 2),
    ("upper(posix)", "people WHERE posix IN ('é', 'Y')", 2),
    ("code", "people WHERE code IN ('a', 'bc')", 2),
    ("fee", "visits WHERE fee IN (2.5, 5)", 2),
    ("fee::text", "visits WHERE fee = 2.5", 1),
    ("cost", "visits WHERE cost IN (2.50, 3.0)", 2),
    ("score", "visits WHERE score IN (0, 0.125)", 2),
    ("single", "visits WHERE single = 0.5", 1),
    ("moment", "visits WHERE moment = '2024-06-01'", 1),
    ("age, word", "people WHERE (age, word) IN ((1, 'é'), (3, ''))", 4),
    ("day", "visits WHERE day >= '2024-01-01' AND day < '2025-01-01'", 366),
    ("date_trunc('month', day)", "visits WHERE extract(year FROM day) = 2024", 12),
    ("day", "visits WHERE day BETWEEN current_date - 9 AND current_date", 10),
    ("month", "recent WHERE month < '2024-07-01' AND month >= '2024-01-01'", None),
    ("sex", "people WHERE sex IN ('f', 'x', 'y', 'z')", 4),
    ("c.name", IN_CITIES, 6),
    ("c.name, c.region, smoker", IN_CITIES, 12),
    ("c.rate", IN_CITIES, 1),
    ("c.rate::text", IN_CITIES, 2),
    ("c.name", f"{IN_CITIES} WHERE c.region = 1 AND age > 90", 3),
    ("c.name, r.name", f"{IN_CITIES} JOIN regions r ON r.id = c.region", 6),
    ("c.name", f"{IN_CITIES} JOIN regions r ON r.id = c.region WHERE r.name = 'north'", 3),
    ("c.name, c.region", "people p LEFT JOIN cities c ON c.id = p.city AND c.region = 1", 4),
    ("coalesce(c.name, '?')", "people p LEFT JOIN cities c ON c.id = p.city", 7),
    ("(SELECT name FROM cities WHERE id = city)", "people", 7),
    ("city", "people", 7),
    ("p.plan", "people p JOIN plans ON plans.name = p.plan", 2),
    ("age", "people WHERE age IN (SELECT id FROM regions)", 3),
    ("age", "people WHERE EXISTS (SELECT FROM regions WHERE id = age)", 3),
    ("label", "people JOIN (VALUES (0, 'young'), (50, 'old')) b(low, label) ON age >= low", 2),
    ("age", "people JOIN generate_series(10, 50, 10) n ON n = age", 5),
    ("p.smoker", "visits v LEFT JOIN people p ON p.id = v.person AND age > 9", 3),
    ("v.units", "people p LEFT JOIN visits v ON v.person = p.id AND v.units BETWEEN 1 AND 4", 5),
    ("p.age", "people p LEFT JOIN visits v ON v.person = p.id AND p.age = 3 WHERE p.age IN (3, 4)", 2),
    ("k", "(SELECT id, 'a' AS k FROM people UNION ALL SELECT person, paid::text FROM visits) u", 4),
    ("best", "(SELECT person, max(units % 3) AS best FROM visits GROUP BY 1) s", 6),
    ("n", "(SELECT person, least(count(*), 12) AS n FROM visits GROUP BY 1) s", 13),
    (
        "best",
        "(SELECT units % 3 AS own, max(units % 3) OVER (PARTITION BY person) AS best FROM visits) s "
        "WHERE own = 0",
        6,
    ),
]
INCOMPLETE = [
    ("stars", "people", 6),
    ("sex", "people", 3),
    ("code, upper(posix)", "people", 12),
    ("fee", "visits WHERE fee > 1", 1),
    ("stars * 2, smoker", "people", 12),
    ("cost::text", "visits WHERE cost = 2.5", 1),
    ("ceil(score)::text", "visits WHERE score BETWEEN -1 AND 1", 4),
]
UNKNOWN = [
    ("word", "people"),
    ("smoker, age", "people"),
    ("age", "people WHERE age > 3"),
    ("age", "people WHERE age = 3 OR smoker"),
    ("age", "people WHERE age NOT IN (1, 2)"),
    ("age", "people WHERE age BETWEEN 0 AND 1000000"),
    ("age, units", f"{BOTH} WHERE age BETWEEN 0 AND 200 AND units BETWEEN 0 AND 200"),
    ("age", "people WHERE age IN (SELECT units FROM visits WHERE person = id)"),
    ("age", "people p LEFT JOIN visits v ON v.person = p.id AND p.age = 3"),
    ("age", "people p, LATERAL (SELECT count(*) FROM visits WHERE person = p.id AND p.age = 3) s"),
    ("age", "people WHERE NOT EXISTS (SELECT FROM regions WHERE id = age)"),
    ("plan", "people"),
    ("shelf", "people JOIN items ON items.id = age"),
    ("k", "(SELECT id, 'a' AS k FROM people UNION ALL SELECT id, word FROM people) u"),
    ("date_trunc('hour', instant)", "visits"),
    ("to_char(day, 'Mon YYYY')", "visits"),
    ("to_char(day, 'dAY')", "visits"),
    ("extract(epoch FROM date_trunc('month', instant))", "visits"),
]
OPEN = [
    ("day", "visits", b"1900-01-01", b"2100-12-31"),
    ("instant::date", "visits WHERE instant >= '2024-01-01'", b"2024-01-01", b"2100-12-31"),
    ("date_trunc('week', moment)::date", "visits WHERE moment < '2025-01-06'", b"1900-01-01", b"2024-12-30"),
    ("to_char(day, 'YYYY-MM')", "visits", b"1900-01", b"2100-12"),
    ("extract(year FROM instant)", "visits", b"1900", b"2100"),
    ("month::date", "recent", b"2024-01-01", b"2100-12-01"),
    ("day", "people p LEFT JOIN visits v ON v.person = p.id", b"1900-01-01", b"2100-12-31"),
]
ZONES = ["UTC", "America/New_York", "Australia/Lord_Howe", "Pacific/Chatham", "America/Havana"]
BUCKETS = [
    "{}::date",
    "date_trunc('hour', {})",
    "date_trunc('week', {})",
    "date_trunc('month', {})",
    "date_trunc('day', {} AT TIME ZONE 'Asia/Kathmandu')",
    "date_trunc('day', {}::timestamptz, 'Europe/Berlin')",
    "date_bin('90 minutes', {}, '2001-01-01')",
    "to_char({}, 'YYYY-MM-DD HH24')",
    "to_char({}, 'Mon YYYY')",
    "extract(year FROM {})",
]
RANGES = [
    "{0} BETWEEN '2024-02-29 23:59:59.999Z' AND '2024-06-01Z'",
    "{0}::date > '2024-03-09' AND {0} < timestamptz '2024-09-29 00:10'",
]


class Lab:
    def __init__(self, steward, runner, source):
        self.steward, self._runner, self._source = steward, runner, source
        self.asked = []

    def ask(self, keys, rows, zone="UTC", released=None):
        """The domain of a query's last release, and a function that gives the keys that it really has."""
        self.steward.execute("SELECT set_config('TimeZone', %s, false)", [zone])
        sql = f"SELECT {keys}, count(*) FROM {rows} GROUP BY {keys}"
        statement, plan = planned(self.steward, sql, k=1)
        inputs = {}
        for at, each in statement.query.inputs.items():
            if isinstance(each.origin, Staged):
                staged = statement.query.fill(each.origin.query, inputs)
                inputs[at] = self._runner.run(
                    SourceAsStage(self.steward).evaluate(staged, len(each.types), 99)
                )
            elif at in plan.public:
                inputs[at] = self.steward.execute(plan.public[at]).fetchall()
            elif released is not None:
                inputs[at] = released
        *_, bounded = plan.private.values()

        def real_keys():
            return {tuple(key) for key, *_ in self.steward.execute(bounded.sql(inputs)) if key is not None}

        return self.domain(bounded, statement, inputs), real_keys

    def domain(self, bounded, statement, inputs):
        return self._runner.run(self._domain(bounded, statement, inputs))

    async def _domain(self, bounded, statement, inputs):
        async with statement.public_reader(self._source) as reader:
            read, self.asked = reader.read_public, []

            async def recorded(sql):
                self.asked.append(sql)
                return await read(sql)

            reader.read_public = recorded
            return await known_keys.key_domain(bounded, statement, reader, inputs)

    def with_odd_person(self, real_keys):
        with self.steward.transaction(force_rollback=True):
            self.steward.execute(ODD_PERSON)
            return real_keys()


@pytest.fixture(scope="module")
def lab(server):
    with deploy(server) as deployed, asyncio.Runner() as runner:
        deployed.steward.execute(SCHEMA.encode())
        deployed.steward.execute("SET jit = off")
        opening = open_source(deployed.dsn)
        yield Lab(deployed.steward, runner, runner.run(opening.__aenter__()))
        runner.run(opening.__aexit__(None, None, None))


@pytest.fixture(autouse=True)
def nothing_cached(caplog):
    forget()
    yield
    assert caplog.get_records("call") == []  # The source has failed on no query.


def forget():
    known_keys._listed.clear()
    known_keys._useless.clear()


def combinations(domain):
    positions = [at for factor in domain.factors for at in factor.positions]
    assert sorted(positions) == list(range(len(positions)))
    assert all(len(set(factor.rows)) == len(factor.rows) for factor in domain.factors)
    rows = (sum(parts, ()) for parts in product(*(factor.rows for factor in domain.factors)))
    return {tuple(row[positions.index(at)] for at in range(len(positions))) for row in rows}


@pytest.mark.parametrize(("keys", "rows", "count"), COMPLETE)
def test_a_complete_domain_has_every_key(lab, keys, rows, count):
    domain, real_keys = lab.ask(keys, rows)
    assert domain.is_complete
    assert lab.with_odd_person(real_keys) <= combinations(domain)
    assert count in (None, len(combinations(domain)))
    (sql,) = lab.asked
    assert '"people"' not in sql
    assert '"visits"' not in sql


@pytest.mark.parametrize(("keys", "rows", "count"), INCOMPLETE)
def test_a_domain_that_a_row_can_leave_is_incomplete(lab, keys, rows, count):
    domain, real_keys = lab.ask(keys, rows)
    assert (domain.is_complete, len(combinations(domain))) == (False, count)
    assert lab.with_odd_person(real_keys) - combinations(domain)
    assert len(real_keys() & combinations(domain)) >= count / 3


@pytest.mark.parametrize(("keys", "rows"), UNKNOWN)
def test_other_keys_are_not_known(lab, keys, rows):
    assert lab.ask(keys, rows)[0] is None


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("column", ["moment", "instant"])
def test_buckets_in_a_range_are_the_real_ones(lab, zone, column):
    for bucket, condition in product(BUCKETS, RANGES):
        domain, real_keys = lab.ask(bucket.format(column), f"visits WHERE {condition.format(column)}", zone)
        real, known = real_keys(), combinations(domain)
        assert real <= known, (bucket, condition)
        assert domain.is_complete or "date_bin" in bucket, (bucket, condition)
        if not any(short in bucket for short in ("hour", "HH24", "minutes")):  # Every day has visits.
            assert len(known - real) <= (4 if "/" in bucket else 0), (bucket, condition)


@pytest.mark.parametrize("zone", ZONES[:2])
@pytest.mark.parametrize(("keys", "rows", "first", "last"), OPEN)
def test_a_calendar_without_an_end_is_open(lab, zone, keys, rows, first, last):
    domain, real_keys = lab.ask(keys, rows, zone)
    (factor,) = domain.factors
    assert factor.is_open
    assert not domain.is_complete
    listed = [value for (value,) in factor.rows if value]
    assert (listed[0], listed[-1]) == (first, last)
    assert real_keys() - {(None,)} <= set(factor.rows)


def test_an_open_calendar_counts_as_five_years(lab):
    assert [each.is_open for each in lab.ask("day, paid", "visits")[0].factors] == [True, False]
    assert lab.ask("day, units % 7", "visits")[0] is None


def test_hours_since_a_time_end_now(lab):
    recent = "visits WHERE instant > now() - interval '1 day'"
    domain, _ = lab.ask("date_trunc('hour', instant)", recent, "Asia/Tokyo")
    assert not domain.is_complete
    assert len(combinations(domain)) in (24, 25)


def test_no_domain_depends_on_a_person(lab):
    cases = [
        each[:2] for each in (*COMPLETE, *INCOMPLETE, *UNKNOWN, *OPEN[2:6]) if "current_date" not in each[1]
    ]
    before = [lab.ask(*case)[0] for case in cases]
    forget()
    lab.steward.execute(ODD_PERSON)
    try:
        assert [lab.ask(*case)[0] for case in cases] == before
    finally:
        lab.steward.execute("DELETE FROM visits WHERE person = 0; DELETE FROM people WHERE id = 0")


def test_only_public_tables_are_read_again(lab):
    lab.ask("mood, c.name", IN_CITIES)
    lab.ask("mood", "people")
    assert lab.asked == []
    lab.steward.execute("INSERT INTO cities VALUES (7, 'new')")
    try:
        assert (b"sad", b"new") in combinations(lab.ask("mood, c.name", IN_CITIES)[0])
    finally:
        lab.steward.execute("DELETE FROM cities WHERE id = 7")


def test_a_new_label_is_known_at_once(lab):
    lab.ask("mood", "people")
    lab.steward.execute("ALTER TYPE mood RENAME VALUE 'fine' TO 'well'")
    try:
        assert (b"well",) in combinations(lab.ask("mood", "people")[0])
    finally:
        lab.steward.execute("ALTER TYPE mood RENAME VALUE 'well' TO 'fine'")


def test_the_keys_of_an_earlier_release_are_known_once_it_is(lab):
    rows = "people JOIN (SELECT word, count(*) AS n FROM people GROUP BY 1) earlier USING (word) WHERE n > 9"
    assert lab.ask("word", rows)[0] is None
    domain, real_keys = lab.ask("word", rows, released=[(b"", b"75"), (b"rare", b"2")])
    assert domain.is_complete
    assert combinations(domain) == real_keys() == {(b"",)}


def test_a_list_that_no_longer_fits_its_column_gives_no_domain(lab, caplog):
    lab.steward.execute("""
        CREATE TABLE guests (grade text);
        SELECT pgveil.protect_rows('guests'), pgveil.set_values('guests', 'grade', '{a}');
        ALTER TABLE guests ALTER grade TYPE int USING 1
    """)
    assert lab.ask("grade", "guests")[0] is None
    assert "uses a threshold" in caplog.text
    caplog.clear()


def test_a_table_is_not_listed_once_its_declaration_has_changed(lab):
    lab.steward.execute("""
        CREATE TABLE clubs (name text PRIMARY KEY); INSERT INTO clubs VALUES ('chess');
        CREATE TABLE members (club text REFERENCES clubs);
        SELECT pgveil.expose('clubs'), pgveil.protect_rows('members')
    """)
    statement, plan = planned(lab.steward, "SELECT club, count(*) FROM members GROUP BY 1", k=1)
    (bounded,) = plan.private.values()
    assert combinations(lab.domain(bounded, statement, {})) == {(b"chess",), (None,)}
    lab.steward.execute("SELECT pgveil.set_filter('clubs', 'name <> ''chess''')")
    with mock.patch.object(known_keys, "log"):
        assert lab.domain(bounded, statement, {}) is None
