"""Over a dashboard's days, one person decides nothing about which buckets are kept, reopened or charged."""

from datetime import UTC, datetime

import pytest
from audit import launcher
from audit.corpus import Query
from audit.replies import ask

from support.clock import set_clock
from support.proxy import deploy

# Nobody calls on the 27th.
SCHEMA = """
CREATE TABLE people AS SELECT id, 'team ' || id % 2 AS team FROM generate_series(0, 400) id;
ALTER TABLE people ADD PRIMARY KEY (id);
CREATE TABLE calls (caller int NOT NULL REFERENCES people, day date NOT NULL, minutes int);
INSERT INTO calls SELECT id, day, 1 + id % 7
FROM people, generate_series(date '2030-03-24', '2030-04-02', '1 day') day
WHERE id > 0 AND day <> '2030-03-27';
ANALYZE;
SELECT pgveil.protect('people', person => 'id'), pgveil.set_time('calls', 'day', closes_after => '1 hour');
"""
CALLS_OF_THE_PERSON = """
INSERT INTO calls SELECT 0, day, 1e6 FROM generate_series(date '2030-03-20', '2030-03-31', '1 day') day,
                                          generate_series(1, 50)"""
REOPEN_FOR_LATE_ROWS = """
CREATE FUNCTION reopen() RETURNS trigger LANGUAGE plpgsql AS
$$BEGIN PERFORM pgveil.reopen('calls', min(day), max(day)) FROM late; RETURN NULL; END$$;
CREATE TRIGGER reopen AFTER INSERT ON calls REFERENCING NEW TABLE AS late EXECUTE FUNCTION reopen();
"""
MORNINGS = [datetime(2030, month, day, 9, tzinfo=UTC) for month, day in ((3, 31), (4, 1), (4, 2))]
WINDOW = "FROM calls JOIN people ON id = caller WHERE day >= date '{0}' - 6 AND day < '{0}'"
CHARTS = [
    f"EXPLAIN SELECT day, count(*) {WINDOW} GROUP BY 1",
    f"SELECT day, count(*) {WINDOW} GROUP BY 1",
    f"SELECT day, team, sum(minutes) {WINDOW} GROUP BY 1, 2",
    f"SELECT count(*) {WINDOW}",
    "SELECT epsilon_spent, percent_left FROM pgveil.my_budget",
]


@pytest.fixture(params=["off", "1 month"], ids=["the whole person", "one month"])
def office(server, request):
    with deploy(server) as deployed:
        deployed.steward.execute(SCHEMA)
        deployed.steward.execute("SELECT pgveil.configure('budget_period', %s)", [request.param])
        with launcher.serving(deployed, launcher.deaf_mechanisms):
            yield deployed


def replies(office, arrival=None):
    """The person's rows arrive before the charts of that morning."""

    def queries():
        for morning in MORNINGS:
            set_clock(office.steward, morning)
            if morning == arrival:
                office.steward.execute(CALLS_OF_THE_PERSON)
            yield from (Query("charts", sql.format(morning.date()), "UTC", "gaussian") for sql in CHARTS)

    office.steward.execute("DELETE FROM calls WHERE caller = 0")
    office.steward.execute("SELECT pgveil.reopen('calls'), pgveil.forget_answers()")
    seen = [
        reply
        for _, reply in ask(office, queries(), options="-c pgveil.epsilon=30 -c pgveil.target_error=0.5")
    ]
    assert not any(reply.error for reply in seen)
    return seen


def test_rows_that_come_on_time_or_late_change_no_reply_but_through_a_mechanism(office):
    without = replies(office)
    (plan, *_) = without[-len(CHARTS) :]
    assert b"from 2030-04-01 to 2030-04-01 (closed" in b"".join(line for (line,) in plan.rows)
    assert replies(office, arrival=MORNINGS[0]) == without
    assert replies(office, arrival=MORNINGS[1]) == without


def test_a_late_row_that_reopens_its_day_is_caught(office):
    office.steward.execute(REOPEN_FOR_LATE_ROWS)
    assert replies(office, arrival=MORNINGS[1]) != replies(office)
