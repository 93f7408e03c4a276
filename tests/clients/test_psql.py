"""psql."""

import os
import signal
from subprocess import PIPE, Popen

import pytest

from pgveil.proxy.stage.cluster import find_binaries
from support.proxy import eventually

GENRES = "SELECT genre, count(*) FROM loans GROUP BY 1 ORDER BY 1"


def start(login, *arguments):
    command = [find_binaries() / "psql", "-XAtq", "-vVERBOSITY=verbose", login.url, *arguments]
    environment = {**os.environ, "PGCLIENTENCODING": "UTF8"}
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, encoding="utf-8", env=environment)


def psql(login, script):
    """The lines of output, and the messages."""
    output, messages = start(login).communicate(script, timeout=120)
    return output.splitlines(), messages


@pytest.mark.parametrize(
    ("script", "cost"),
    [
        (r"\d members", 0),
        (r"\d+ loans", 0),
        (rf"{GENRES} \gdesc", 0),
        (r"SELECT * FROM members \gdesc", 0),
        (r"\copy branches TO STDOUT", 0),
        (rf"\copy ({GENRES}) TO STDOUT CSV HEADER", 1),
        (f"\\set FETCH_COUNT 1\n{GENRES};", 1),
        (rf"{GENRES} \; SELECT city FROM branches ORDER BY id \; SELECT count(*) FROM members;", 2),
        (rf"BEGIN \; DECLARE c SCROLL CURSOR FOR {GENRES} \; FETCH ALL c \; FETCH BACKWARD ALL c \; END;", 1),
        (r"SELECT genre, days > 9, count(*) FROM loans GROUP BY 1, 2 ORDER BY 1, 2 \crosstabview", 1),
    ],
)
def test_the_output_is_what_postgresql_would_give(veiled, plain, charges, script, cost):
    lines, messages = psql(veiled, script)
    assert lines, messages
    assert lines == psql(plain, script)[0]
    assert "ERROR" not in messages
    assert messages.count("This answer cost") == charges() == cost


def test_the_pages_of_one_execution_share_its_noise(veiled, charges):
    query = "SELECT (SELECT pgveil.bounded(sum(fee), 1e9) FROM loans) FROM generate_series(1, 3);"
    lines, _ = psql(
        veiled,
        f"\\set FETCH_COUNT 1\nSET pgveil.epsilon = 0.5; SET pgveil.rough_figures = show; {query} {query}",
    )
    first, second = lines[0], lines[-1]
    assert lines == [first] * 3 + [second] * 3
    assert first != second
    assert charges() == 2


def test_listings_show_what_is_declared_and_are_free(veiled, charges):
    def names(command, column):
        lines, messages = psql(veiled, command)
        assert not messages
        return [line.split("|")[column] for line in lines if "|" in line]

    assert names(r"\d", 1) == names(r"\dt+", 1) == ["branches", "loans", "members"]
    assert names(r"\dn", 0) == ["pgveil", "public"]
    assert veiled.database in names(r"\l", 0)
    footers, _ = psql(veiled, "\\t off\n\\a\n\\d loans")
    assert any("FOREIGN KEY (member_id) REFERENCES members(id)" in line for line in footers)
    assert charges() == 0


def test_the_size_in_a_listing_is_that_of_an_empty_table(veiled):
    (line,), _ = psql(veiled, r"\dt+ members")
    assert "|0 bytes|" in line


def test_on_error_rollback_keeps_the_transaction_through_a_refusal(veiled, charges):
    script = "\\set ON_ERROR_ROLLBACK on\nBEGIN; TABLE members; SELECT count(*) FROM members; COMMIT;"
    lines, messages = psql(veiled, script)
    assert lines == ["600"]
    assert messages.count("ERROR") == messages.count("ERROR:  42501") == 1
    assert charges() == 1


def test_ctrl_c_cancels_the_wait_for_the_source(veiled, charges, stalled_source):
    with stalled_source() as is_waiting, start(veiled, "-c", GENRES) as process:
        eventually(is_waiting)
        process.send_signal(signal.SIGINT)
        assert "ERROR:  57014" in process.communicate(timeout=120)[1]
        eventually(lambda: not is_waiting())
    assert charges() == 0
