"""Tools that we cannot run. Each file in replays/ has statements of the kinds that one tool is known to send.

A title starts with what to expect: PostgreSQL's own answer, `free` or `paid`, or else the error's SQLSTATE.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import psycopg
import psycopg2
import pytest

from support.answers import titled

REPLAYS = Path(__file__).with_name("replays")


def through_jdbc(jdbc, login, statements):
    lines = iter(jdbc("replay", login, statements))
    return [list(takewhile(lambda line: line != ["END"], lines)) for _ in statements]


def through_python(driver, login, statements, **options):
    with closing(driver.connect(login.url)) as connection:
        connection.autocommit = True

        def outcome(sql):
            cursor = connection.cursor()
            try:
                # Several statements in one text can only be sent as a simple query.
                cursor.execute(sql, **({} if "; " in sql else options))
            except driver.Error as error:
                return [["ERROR", error.diag.sqlstate]]
            return [list(map(str, row)) for row in cursor] if cursor.description else []

        return list(map(outcome, statements))


@pytest.fixture
def replay(request, tool):
    if tool == "redash":
        return partial(through_python, psycopg2)
    if tool in ("grafana", "powerbi"):  # Like their drivers, with the extended protocol and binary results.
        return partial(through_python, psycopg, binary=True)
    return partial(through_jdbc, request.getfixturevalue("jdbc"))


@pytest.mark.parametrize("tool", sorted(path.stem for path in REPLAYS.glob("*.sql")))
def test_a_tool_connects_syncs_and_draws(replay, veiled, plain, charges, tool):
    steps = dict(each.values for each in titled(REPLAYS / f"{tool}.sql"))
    answered = {title: sql for title, sql in steps.items() if title.startswith(("free:", "paid:"))}

    def outcomes(login, steps):
        aliases = {login.user: "the user", login.database: "the database"}
        results = replay(login, list(steps.values()))
        return {
            title: [[aliases.get(cell, cell) for cell in row] for row in rows]
            for title, rows in zip(steps, results, strict=True)
        }

    expected = outcomes(plain, answered)
    assert not [title for title, rows in expected.items() if rows and rows[0][0] == "ERROR"]
    expected |= {title: [["ERROR", title[:5]]] for title in steps.keys() - answered}
    assert outcomes(veiled, steps) == expected
    assert charges() == sum(title.startswith("paid:") for title in steps)


def test_a_dashboard_that_is_opened_again_is_the_same_and_free(veiled, charges):
    steps = (each.values for path in sorted(REPLAYS.glob("*.sql")) for each in titled(path))
    charts = [sql for title, sql in steps if title.startswith("paid:")]
    by_default = replace(veiled, options="")
    first = through_python(psycopg, by_default, charts)
    paid = charges()
    assert paid > 0
    assert not [rows for rows in first if rows and rows[0][0] == "ERROR"]
    assert through_python(psycopg, by_default, [f"/* another visit */ {sql}" for sql in charts]) == first
    assert charges() == paid
