"""A bucket that has closed is measured once, and never restated or paid for again."""

import random
from datetime import UTC, date, datetime, timedelta

import pytest

from support.clock import set_clock
from support.proxy import SHOW_ROUGH, deploy

TABLES = """
CREATE TABLE people AS SELECT id, 'team ' || id % 3 AS team, date '2029-01-01' + id % 400 AS joined
FROM generate_series(1, 3000) id;
ALTER TABLE people ADD PRIMARY KEY (id);
CREATE TABLE calls AS
SELECT n AS id, 1 + abs(hashint4(n) % 3000) AS caller, (ARRAY['web', 'app'])[1 + n % 2] AS line,
       1 + n % 7 AS minutes, timestamptz '2030-01-01 00:00+00' + n * interval '216 seconds' AS at
FROM generate_series(0, 100 * 400 - 1) n;
ALTER TABLE calls ADD PRIMARY KEY (id), ADD FOREIGN KEY (caller) REFERENCES people, ALTER at SET NOT NULL;
CREATE INDEX ON calls (at);
CREATE TABLE notes AS SELECT id AS call FROM calls WHERE id % 4 > 0;
ALTER TABLE notes ADD FOREIGN KEY (call) REFERENCES calls;
ANALYZE;
SELECT pgveil.protect('people', person => 'id'), pgveil.set_time('calls', 'at', closes_after => '1 hour');
"""
TODAY = date(2030, 3, 20)
DAILY = "SELECT at::date, count(*) FROM calls WHERE at >= %s AND at < %s GROUP BY 1"
EXACTLY = "-c pgveil.epsilon=1e12 -c pgveil.target_error=1e-5"


@pytest.fixture(scope="module")
def office(server):
    with deploy(server) as deployed:
        deployed.steward.execute(TABLES)
        with deployed.serving():
            yield deployed


class Analyst:
    """At the default ε and target, unless told otherwise. It is always 9 in the morning in UTC."""

    def __init__(self, office, zone="UTC", options=""):
        self._office, self.connection = office, office.connect(options=f"-c TimeZone={zone} {options}")
        self.connection.execute(SHOW_ROUGH)
        office.steward.execute("SELECT set_config('TimeZone', %s, false)", [zone])
        self.wait_until(TODAY)

    def wait_until(self, day):
        self.today = day
        set_clock(self._office.steward, datetime(day.year, day.month, day.day, 9, tzinfo=UTC))

    def ask(self, sql, *parameters):
        return {row[:-1]: row[-1] for row in self.connection.execute(sql, parameters or None)}

    def last_days(self, sql, days=30):
        return self.ask(sql, self.today - timedelta(days), self.today)

    def would_buy(self, sql, days=30):
        window = f"'{self.today - timedelta(days)}'", f"'{self.today}'"
        lines = [line for (line,) in self.connection.execute("EXPLAIN " + sql % window)]
        return [line.strip() for line in lines if "not at hand" in line]

    @property
    def charges(self):
        return self._office.charges(self.connection)


@pytest.fixture
def ana(office):
    analyst = Analyst(office)
    yield analyst
    analyst.connection.close()


def truth(office, sql, *parameters):
    return {row[:-1]: row[-1] for row in office.steward.execute(sql, parameters or None)}


def test_a_sliding_window_buys_one_day_and_restates_none(office, ana):
    first = ana.last_days(DAILY)
    assert first == pytest.approx(truth(office, DAILY, TODAY - timedelta(30), TODAY), rel=0.4)
    ana.wait_until(TODAY + timedelta(1))
    assert ana.would_buy(DAILY) == [
        "Time that is not at hand: from 2030-03-20 to 2030-03-20 (closed, and then kept)."
    ]
    second = ana.last_days(DAILY)
    assert second.keys() - first.keys() == {(TODAY,)}
    assert all(first[day] == second[day] for day in first.keys() & second.keys())
    assert second[TODAY,] == pytest.approx(400, rel=0.25)
    assert ana.charges == 2


def test_totals_and_coarser_grains_are_built_from_the_stored_days(ana):
    days = ana.last_days(DAILY)
    ana.wait_until(TODAY + timedelta(40))
    window = "FROM calls WHERE at >= '2030-02-25' AND at < '2030-03-11'"
    wanted = {day: count for (day,), count in days.items() if date(2030, 2, 25) <= day < date(2030, 3, 11)}
    assert ana.ask(f"SELECT count(*) {window}") == {(): sum(wanted.values())}
    by_month = ana.ask(f"SELECT to_char(at, 'YYYY-MM'), count(*) {window} GROUP BY 1")
    assert by_month["2030-03",] == sum(count for day, count in wanted.items() if day.month == 3)
    assert sum(ana.ask(f"SELECT date_trunc('week', at), count(*) {window} GROUP BY 1").values()) == sum(
        wanted.values()
    )
    assert ana.charges == 1


def test_only_the_partial_buckets_at_the_ends_are_bought_again(ana):
    sql = """SELECT at::date, count(*) FROM calls WHERE at >= %s::date + time '15:00'
             AND at < %s::date + time '09:00' GROUP BY 1"""
    first = ana.last_days(sql)
    ana.wait_until(TODAY + timedelta(1))
    assert ana.would_buy(sql) == [
        "Time that is not at hand: from 2030-02-19 to 2030-02-19 (open), "
        "from 2030-03-20 to 2030-03-20 (closed, and then kept), from 2030-03-21 to 2030-03-21 (open)."
    ]
    second = ana.last_days(sql)
    assert all(first[day,] == second[day,] for day in (TODAY - timedelta(back) for back in range(1, 29)))


def test_distinct_people_close_on_each_grain_by_itself(office, ana):
    sql = """SELECT date_trunc('{}', at)::date, count(DISTINCT caller) FROM calls
             WHERE at < '2030-03-01' GROUP BY 1"""
    answers = {unit: ana.ask(sql.format(unit)) for unit in ("week", "month")}
    assert answers["month"] == pytest.approx(truth(office, sql.format("month")), rel=0.1)
    ana.wait_until(TODAY + timedelta(3))
    assert (ana.ask(sql.format("month")), ana.charges) == (answers["month"], 2)
    weeks = ana.ask(sql.format("week"))
    assert {week for week in weeks if weeks[week] != answers["week"][week]} <= {(date(2030, 2, 25),)}


def test_late_rows_reopen_nothing_but_the_steward_can(office, ana):
    first = ana.last_days(DAILY)
    office.steward.execute("INSERT INTO calls SELECT -id, id, 'web', 1, '2030-03-10 12:00+00' FROM people")
    try:
        ana.wait_until(TODAY + timedelta(1))
        assert ana.ask(DAILY, TODAY - timedelta(30), TODAY) == first
        office.steward.execute("SELECT pgveil.reopen('calls', '2030-03-10 00:00+00', '2030-03-11 00:00+00')")
        office.connect().close()  # Logging in brings the proxy up to date.
        second = ana.ask(DAILY, TODAY - timedelta(30), TODAY)
    finally:
        office.steward.execute("DELETE FROM calls WHERE id < 0")
    assert second.pop((date(2030, 3, 10),)) == pytest.approx(3400, rel=0.1)
    assert second.items() < first.items()


def test_reopening_a_table_that_is_joined_to_the_timed_one_drops_the_buckets_that_read_it(office, ana):
    joined = DAILY.replace("calls", "calls JOIN notes ON call = id")
    ana.last_days(DAILY)
    ana.last_days(joined)
    office.steward.execute("SELECT pgveil.reopen('notes')")
    office.connect().close()
    assert "from 2030-02-28 to 2030-03-19" in ana.would_buy(joined, days=20)[0]
    assert not ana.would_buy(DAILY, days=20)


def test_a_day_without_a_zone_stays_open_while_it_lasts_in_the_databases_zone(office):
    office.steward.execute("SELECT pgveil.set_time('people', 'joined', closes_after => '1 hour')")
    ana = Analyst(office, "Pacific/Kiritimati")
    try:
        set_clock(office.steward, datetime(2030, 3, 19, 12, tzinfo=UTC))  # There, it is the 20th at 2.
        (line,) = ana.would_buy("SELECT count(*) FROM people WHERE joined >= %s AND joined < %s")
    finally:
        ana.connection.close()
        office.steward.execute("SELECT pgveil.set_time('people', NULL)")
    assert line.endswith("from 2030-03-19 to 2030-03-19 (open).")


@pytest.mark.parametrize(
    ("change", "undo"),
    [
        ("configure('min_group_size', 6)", "configure('min_group_size', 5)"),
        ("set_filter('calls', 'minutes > 1')", "set_filter('calls', NULL)"),
        ("set_filter('people', 'id > 5')", "set_filter('people', NULL)"),
        ("set_sensitive('calls', 'minutes', 2)", "set_sensitive('calls', 'minutes', NULL)"),
    ],
)
def test_a_change_of_k_l_or_a_filter_drops_closed_buckets(office, ana, change, undo):
    ana.last_days(DAILY)
    assert not ana.would_buy(DAILY, days=20)
    office.steward.execute(f"SELECT pgveil.{change}")
    try:
        office.connect().close()
        assert "from 2030-02-28 to 2030-03-19" in ana.would_buy(DAILY, days=20)[0]
        second = ana.last_days(DAILY, days=20)
        ana.wait_until(TODAY + timedelta(1))
        assert (ana.ask(DAILY, TODAY - timedelta(20), TODAY), ana.charges) == (second, 2)
    finally:
        office.steward.execute(f"SELECT pgveil.{undo}")


def test_a_series_finds_its_other_keys_over_all_of_its_time(ana):
    sql = """SELECT at::date, team, count(*) FROM calls JOIN people p ON p.id = caller
             WHERE at >= %s AND at < %s GROUP BY 1, 2"""
    # Each of the 27 groups has about 125 people. Hardly any would pass the threshold for unknown keys.
    assert len(ana.last_days(sql, 9)) > 9


def test_a_filters_siblings_close_with_it(office, ana):
    ana.connection.execute("SET pgveil.epsilon = 4; SET pgveil.target_error = 0.02")  # A team is small.
    sql = """SELECT date_trunc('month', at), count(*) FROM calls JOIN people p ON p.id = caller
             WHERE at >= '2030-01-01' AND at < '2030-03-01' AND team = %s GROUP BY 1"""
    ana.ask(sql, "team 0")
    ana.wait_until(TODAY + timedelta(5))
    assert ana.ask(sql, "team 1") == pytest.approx(truth(office, sql, "team 1"), rel=0.25)
    assert ana.charges == 1


@pytest.mark.parametrize(
    "sql",
    [
        """SELECT first::date, count(*) FROM (SELECT max(at) AS first FROM calls
           GROUP BY caller) c WHERE first >= %s AND first < %s GROUP BY 1""",
        "SELECT count(*) FROM calls WHERE at >= %s AND at < %s AND at + interval '90 days' > now()",
        """SELECT count(*) FROM calls c WHERE at >= %s AND at < %s AND NOT EXISTS (SELECT
           FROM calls d WHERE d.caller = c.caller AND d.at > c.at)""",
        "SELECT count(*) FROM calls c JOIN calls d USING (caller) WHERE c.at >= %s AND c.at < %s",
    ],
)
def test_what_later_rows_could_change_does_not_close(ana, sql):
    assert not ana.would_buy(sql)


WINDOWS = (
    "at >= '{today}'::date - 30 AND at < '{today}'",
    "at > '{today}'::date - interval '9 days 5 hours' AND at <= '{today}'::date + time '09:00'",
    "at >= date_trunc('month', '{today}'::date)",
    "at::date BETWEEN '2030-01-10' AND '2030-03-09'",
    "extract(year FROM at) = 2030",
    "true",
)
KEYS = (
    "",
    "at::date",
    "date_trunc('week', at)",
    "date_trunc('month', at), team",
    "extract(dow FROM at)",
    "line",
)
FIGURES = ("count(*)", "sum(minutes)", "count(DISTINCT caller)")


@pytest.mark.parametrize(
    ("zone", "tables"), [("America/New_York", ""), ("Asia/Kolkata", "JOIN notes ON call = c.id")]
)
def test_stitched_answers_equal_postgresqls_from_day_to_day(office, zone, tables, full):
    ana, chance = Analyst(office, zone, EXACTLY), random.Random(zone)
    with ana.connection:
        for day in (date(2030, 3, 8), date(2030, 3, 12), date(2030, 4, 2)):  # Clocks change on 10 March.
            ana.wait_until(day)
            for _ in range(60 if full else 6):
                window, keys = chance.choice(WINDOWS).format(today=day), chance.choice(KEYS)
                rows = f"calls c JOIN people p ON p.id = caller {tables} WHERE {window}"
                sql = f"""SELECT {keys and keys + ","} {chance.choice(FIGURES)}
                          FROM {rows} {keys and "GROUP BY " + keys}"""
                having = " HAVING count(DISTINCT caller) > 5" if keys else ""
                assert ana.ask(sql) == truth(office, sql + having), sql
