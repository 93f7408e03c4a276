"""The commands, as whoever runs them meets them."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import psycopg
import pytest
from click.testing import CliRunner

from pgveil.cli import main
from pgveil.cli.demo import QUERIES
from support.programs import require_program
from support.proxy import PGVEIL, eventually, has_ended, sqlstate
from support.source import PASSWORD

ANY_PORT = ("--listen", "127.0.0.1:0")


def pgveil(*arguments, **environment):
    return subprocess.run(
        [PGVEIL, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=60,
    )


def one_line(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert PASSWORD not in line
    return line


@pytest.fixture
def scratch():
    """A temporary folder that the unprivileged server can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def is_gone(processes):
    return not psutil.wait_procs(processes, timeout=20)[1] or all(map(has_ended, processes))


def test_init_can_be_repeated_and_reads_the_environment(server):
    with server.database() as database:
        assert "applied" in pgveil("init", "--database", server.url(database)).stdout
        assert "up to date" in pgveil("init", PGVEIL_DATABASE=server.url(database)).stdout


@pytest.mark.parametrize("command", [("init",), ("serve", *ANY_PORT)])
def test_a_wrong_dsn_is_one_line(server, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for dsn, cause in [
            (f"nonsense {PASSWORD}", "not a DSN"),
            (f"postgresql://u:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}/db", "refused"),
            (server.url("missing"), '"missing" does not exist'),
            (server.url("postgres", user="stranger"), "password authentication failed"),
        ]:
            assert cause in one_line(pgveil(*command, "--database", dsn))


def test_a_missing_init_is_one_line(server):
    with server.database() as database:
        assert "run `pgveil init`" in one_line(pgveil("serve", *ANY_PORT, "--database", server.url(database)))


def test_a_listener_that_cannot_be_had_is_one_line(deployment, tmp_path):
    (not_pem := tmp_path / "empty").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for options, cause in [
            (["--listen", f"127.0.0.1:{busy.getsockname()[1]}"], "already in use"),
            (["--listen", "6543"], "HOST:PORT"),
            (["--listen", "0.0.0.0:0"], "needs --tls-cert"),
            ([*ANY_PORT, "--console", f"127.0.0.1:{busy.getsockname()[1]}"], "another with --console"),
            ([*ANY_PORT, "--console", "0.0.0.0:0"], "needs --tls-cert"),
            ([*ANY_PORT, "--console", "127.0.0.1:0", "--console-token", "short"], "16 to 1000"),
            (["--tls-cert", not_pem], "go together"),
            (["--tls-cert", not_pem, "--tls-key", not_pem], "PEM certificate"),
        ]:
            assert cause in one_line(pgveil("serve", "--database", deployment.dsn, *options))


def test_missing_postgresql_binaries_are_one_line(deployment, tmp_path):
    result = pgveil("serve", *ANY_PORT, "--database", deployment.dsn, PGVEIL_POSTGRES_BIN=str(tmp_path))
    assert "no PostgreSQL server" in one_line(result)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_stopping_leaves_no_process_or_folder(deployment, scratch, stop):
    if stop == signal.SIGKILL:
        scratch.chmod(0o1777)  # As /tmp is: only the unprivileged supervisor is left to clean up.
    environment = os.environ | {"TMPDIR": str(scratch), "PGVEIL_CONSOLE": "127.0.0.1:0"}
    with deployment.serving(env=environment), deployment.connect() as analyst:
        process = deployment.proxy.process
        children = psutil.Process(process.pid).children(recursive=True)
        assert children
        assert list(scratch.iterdir())
        process.send_signal(stop)
        status = process.wait(30)
        if stop != signal.SIGKILL:
            assert (status, list(scratch.iterdir())) == (0, [])
            assert sqlstate(analyst, "SELECT 1") in ("57P01", "lost")
        assert is_gone(children)
        eventually(lambda: not list(scratch.iterdir()))


def test_a_cleaner_of_the_temporary_folder_passes_over_the_stage(deployment, scratch, tmp_path):
    cleaner = require_program("systemd-tmpfiles")
    (rules := tmp_path / "all.conf").write_text(f"d {scratch} - - - 0\n")
    (litter := scratch / "litter").touch()
    with deployment.serving(env=os.environ | {"TMPDIR": str(scratch)}):
        subprocess.run([cleaner, "--clean", rules], check=True)
        assert not litter.exists()
        with deployment.connect() as analyst:
            assert analyst.execute("SELECT count(*) FROM staff").fetchall() == [(1000,)]


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--idle-timeout", "soon", "such as 90s, 30min or 8h"),
        ("--statement-timeout", "0", "at least 1s"),
        ("--max-connections", "0", "not in the range"),
        ("--log-level", "loud", "not one of"),
    ],
)
def test_a_bad_limit_is_explained(option, value, cause):
    result = CliRunner().invoke(main.pgveil, ["serve", "--database", "dbname=unused", option, value])
    assert (result.exit_code, cause in result.output) == (2, True)


def test_starting_imports_nothing_that_draws_or_serves_pages():
    code = "import sys, pgveil.cli.main; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "pgveil.console.alerting" in modules
    assert not modules & {"jinja2", "matplotlib", "starlette", "typst", "uvicorn"}


@pytest.fixture
def busy_console_port():
    try:
        taken = socket.create_server(("127.0.0.1", 6544))
    except OSError:
        taken = nullcontext()  # Someone else has seen to that.
    with taken:
        yield


def test_the_demo_answers_its_own_queries_and_throws_its_data_away(scratch, busy_console_port):
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [PGVEIL, "demo", *ANY_PORT], stdout=subprocess.PIPE, text=True, env=environment
    ) as demo:
        try:
            welcome = "".join(iter(lambda: demo.stdout.readline().partition("Ctrl-C")[0], ""))
            as_analyst, as_steward = re.findall(r"postgresql://\S+", welcome)
            with psycopg.connect(as_analyst) as analyst, psycopg.connect(as_steward) as steward:
                assert all(query in welcome for query in QUERIES)
                _, diagnoses, _ = (analyst.execute(query).fetchall() for query in QUERIES)
                truth = dict(steward.execute(QUERIES[1]))
                shown = {diagnosis for diagnosis, _ in diagnoses}
                assert {diagnosis for diagnosis, patients in truth.items() if patients > 1000} <= shown
                assert min(truth[diagnosis] for diagnosis in shown) > 5 > min(truth.values())
                assert steward.execute("SELECT count(*) FROM pgveil.statements").fetchall() == [(3,)]
                lately = "SELECT count(DISTINCT patient_id) FROM visits WHERE visited_at >= current_date - 28"
                [(patients,)] = steward.execute(lately)
                assert patients > 1000
                assert analyst.execute(lately).fetchone() == pytest.approx((patients,), rel=0.1)
                times = "SELECT time_column FROM pgveil.tables WHERE time_column IS NOT NULL"
                assert steward.execute(times).fetchall() == [("visited_at",)]
            console, token = re.search(r"(http://\S+/)\?token=(\w+)", welcome).groups()
            request = Request(f"{console}metrics", headers={"Authorization": f"Bearer {token}"})
            with build_opener(ProxyHandler({})).open(request) as metrics:
                assert b"pgveil_charges_total 4.0" in metrics.read()
        finally:
            demo.terminate()
    assert (demo.returncode, list(scratch.iterdir())) == (0, [])
