"""Events that arrive day by day, and a dashboard of them."""

from datetime import UTC, date, datetime, time, timedelta

FIRST_DAY = date(2030, 1, 1)
WINDOW = timedelta(30)

# People join at an even pace, stay 60 days on average, and are active on one day in six of those.
_SCHEMA = """
CREATE FUNCTION draw(a bigint, b int) RETURNS float8 IMMUTABLE LANGUAGE sql
RETURN ((hashint8extended(a, b) & 4294967295) + 0.5::float8) / 4294967296;
CREATE TABLE people (id int PRIMARY KEY, country text NOT NULL, plan text NOT NULL);
CREATE TABLE stays (person int, days int4range);
CREATE TABLE events (
    person int NOT NULL REFERENCES people, at timestamptz NOT NULL, device text NOT NULL,
    revenue numeric(8, 2));
INSERT INTO people
SELECT n, 'country ' || floor(8 * draw(n, 1)), 'plan ' || floor(4 * draw(n, 2))
FROM generate_series(1, {joining} * (300 + {days})) n;
INSERT INTO stays
SELECT id, int4range(joined, joined + ceil(-60 * ln(draw(id, 3)))::int)
FROM people, CAST(id / {joining} - 300 AS int) AS joined;
CREATE INDEX ON stays USING gist (days);
CREATE INDEX ON events (at);
ANALYZE;
SELECT pgveil.protect('people', person => 'id'), pgveil.set_time('events', 'at', closes_after => '1 hour');
"""
# Most people keep to one device. An active day has one to four events, each with a lognormal revenue.
_ONE_DAY = """
INSERT INTO events
SELECT person, %(midnight)s + draw(event, 5) * interval '24 hours',
       'device ' || floor(3 * draw(CASE WHEN draw(event, 6) < 0.9 THEN person ELSE event END, 7)),
       5 * exp(0.5 * sqrt(-2 * ln(draw(event, 8))) * cos(2 * pi() * draw(event, 9)))
FROM stays, CAST(person * 10000::bigint + %(number)s + 100 AS bigint) AS visit,
     generate_series(visit * 10, visit * 10 + floor(4 * draw(visit, 4) ^ 2)::int) AS event
WHERE days @> %(number)s::int AND draw(visit, 10) < 0.17
"""
MEASURES = ("count(DISTINCT person)", "count(*)", "sum(revenue)")
KEYS = {"": 1, "country": 8, "device": 3, "plan": 4}  # With their numbers of values.


def midnight(day):
    return datetime.combine(day, time(), UTC)


def create_events(steward, days, joining=685):
    """With the 30 days before the first. 685 a day make 500,000 in two years, and 7,000 active daily."""
    steward.execute(_SCHEMA.format(days=days, joining=joining))
    for back in range(WINDOW.days, 0, -1):
        arrive(steward, FIRST_DAY - timedelta(back))
    steward.execute("ANALYZE events")


def arrive(steward, day):
    steward.execute(_ONE_DAY, {"midnight": midnight(day), "number": (day - FIRST_DAY).days})


def chart(measure, key):
    """Its parameters are the window's ends."""
    keys = f"at::date, {key}" if key else "at::date"
    rows = "events JOIN people ON id = person WHERE at >= %s AND at < %s"
    return f"SELECT {keys}, {measure} FROM {rows} GROUP BY {keys}"


CHARTS = [chart(measure, key) for key in KEYS for measure in MEASURES]
