"""`pgveil publish`, as the steward meets it."""

import os
import re
import shlex
import signal
import subprocess

import psycopg
import pytest
from click.testing import CliRunner

from pgveil.cli import demo
from pgveil.cli.publish import publish
from pgveil.model.errors import SetupError
from support.proxy import PGVEIL, eventually


def run(*arguments):
    return CliRunner().invoke(publish, list(map(str, arguments)), catch_exceptions=False)


def test_it_shows_progress_then_a_summary_and_warns_the_second_time(town):
    path = town.specify(sensitive="illness", l=2, t=0.4)
    first = run("--database", town.url, path)
    steps = [line for line in first.stderr.splitlines() if "since the start" not in line]
    assert steps == ["Reading...", "Counting...", "Searching...", "Writing...", "Verifying..."]
    for part in ("Classes", "Suppressed", "NCP", "Discernibility", "before", "not differentially private"):
        assert part in first.stdout
    assert "Verified on the copy" in first.stdout
    dry = run("--database", town.url, "--dry-run", "--replace", path)
    assert "nothing written" in dry.stdout
    assert "not differentially private" in dry.stdout
    assert "can be linked" in dry.stderr
    assert len(town.published()) == 1


def test_the_summary_names_what_was_left_out_and_what_lost_most(town):
    town.run("SELECT pgveil.hide('people', 'name'); ALTER TABLE people ADD undeclared int")
    rules = {"job": '{ hierarchy = "jobs.csv" }', "pay": "{ widths = [100000] }"}
    output = run("--database", town.url, town.specify(rules, k=50, keep=["zip"], method="full-domain")).stdout
    summary = dict(re.findall(r"^(\S.*?)  +(.*)$", output, re.MULTILINE))
    assert summary["Columns left out"] == "id, name, age, illness, undeclared"
    assert town.value("SELECT count(DISTINCT pay) FROM copy") == 1
    assert summary["Lost most"] == "pay: on average, a label covers 100.0% of the column"


def test_a_long_step_shows_that_it_is_still_running(town, monkeypatch):
    """Reading waits for a lock, which is let go once the wait has been reported twice."""
    monkeypatch.setattr("pgveil.cli.publish._QUIET_SECONDS", 0.05)
    lines = []
    with psycopg.connect(town.url) as locker:
        locker.execute(f"LOCK {town.schema}.people")

        def echo(line, **_):
            lines.append(line)
            if (
                sum(bool(re.fullmatch(r"Reading\.\.\. \(\d+ s since the start\)", each)) for each in lines)
                == 2
            ):
                locker.rollback()

        monkeypatch.setattr("click.echo", echo)
        locker.execute("SET idle_in_transaction_session_timeout = '60s'")  # Or a failure would hang.
        run("--database", town.url, town.specify())
    assert lines[lines.index("Reading...") + 2].startswith("Reading... (")
    assert any(line.startswith("Published") for line in lines)


def test_a_database_without_pgveil_is_told_to_init(steward, server):
    with server.database() as database, pytest.raises(SetupError, match="run `pgveil init`"):
        run("--database", server.url(database), steward.specify())


def test_sigterm_while_it_waits_for_the_server_leaves_nothing(town):
    town.publish()
    command = [PGVEIL, "publish", town.specify(k=50)]
    environment = os.environ | {"PGVEIL_DATABASE": town.url, "PGVEIL_REPLACE": "1"}
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'copy'::regclass"
    with psycopg.connect(town.url) as reader:
        reader.execute(f"TABLE {town.schema}.copy")
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            eventually(lambda: town.value(waiting), seconds=60)
            process.terminate()
            assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == 128 + signal.SIGTERM
        eventually(lambda: not town.value(waiting))
    assert (town.tables(), town.published("k")) == ({"people", "copy"}, [(5,)])


def test_the_command_in_the_demo_s_welcome_works():
    with demo.demo_database() as clinic, psycopg.connect(clinic.steward_url, autocommit=True) as steward:
        steward.execute("SELECT pgveil.set_filter('patients', 'id <= 3000')")  # For speed.
        [line] = [line for line in demo.welcome(clinic, "").splitlines() if " publish " in line]
        assert "Published patients" in run(*shlex.split(line)[2:]).stdout
        assert steward.execute("SELECT count(*) >= 2970 FROM patients_k10").fetchall() == [(True,)]
