"""Attempts on hidden columns and undeclared tables, which the analyst is told do not exist."""

import psycopg
import pytest

from support.proxy import eventually, sqlstate

HIDDEN = "asked for public.staff.pay, which is hidden"
ATTEMPTS = {
    "SELECT avg(pay) FROM staff": (HIDDEN, ["public.staff"]),
    "SELECT 1; SELECT count(*) FROM staff s WHERE s.pay > 0": (HIDDEN, ["public.staff"]),
    "COPY (SELECT pay FROM staff) TO STDOUT": (HIDDEN, ["public.staff"]),
    'SELECT max("Born On") FROM staff': (
        'asked for public.staff."Born On", which is hidden',
        ["public.staff"],
    ),
    "SELECT * FROM salaries": ("asked for hr.salaries, which is not declared", ["hr.salaries"]),
    "SELECT count(*) FROM staff JOIN hr.salaries USING (id)": (
        "asked for hr.salaries, which is not declared",
        ["hr.salaries", "public.staff"],
    ),
}
SLIPS = (
    "SELECT avg(wage) FROM staff",
    "SELECT pay FROM pg_class",
    "SELECT x.team FROM staff, (SELECT 1) x",
    "SELECT * FROM nowhere",
    "SELECT * FROM public.salaries",
    "SELECT salaries.id FROM salaries_, staff",
)


def test_an_attempt_is_recorded_and_a_slip_is_not_and_the_analyst_cannot_tell_which(deployment):
    run = deployment.steward.execute
    run("""CREATE SCHEMA hr; CREATE TABLE hr.salaries (id int); ALTER TABLE staff ADD "Born On" date;
           SELECT pgveil.hide('staff', 'pay')""")
    with deployment.serving(), deployment.connect() as analyst:
        assert {sqlstate(analyst, query) for query in (*SLIPS, *ATTEMPTS)} == {"42703", "42P01"}
        with pytest.raises(psycopg.errors.UndefinedColumn, match='column "pay" does not exist'):
            analyst.execute("SELECT count(*) FROM staff WHERE pay > %s", [5])
        query = (
            "SELECT detail ->> 'query', message, detail -> 'tables' FROM pgveil.events WHERE kind = 'refusal'"
        )
        eventually(lambda: any("$1" in text for text, *_ in run(query)))
    recorded = {text: tuple(rest) for text, *rest in run(query)}
    assert recorded == ATTEMPTS | {"SELECT count(*) FROM staff WHERE pay > $1": (HIDDEN, ["public.staff"])}
