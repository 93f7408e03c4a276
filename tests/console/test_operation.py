"""A proxy as its operator meets it: health, metrics, the log and signals."""

import json
import logging
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import port_for
import psutil
import psycopg
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from pgveil.model import status
from pgveil.model.logs import LogOptions, log_event
from support.programs import require_program
from support.proxy import eventually, has_ended, sqlstate

COUNT = "SELECT count(*) FROM staff"
RULES = Path(__file__).parents[2] / "deploy" / "prometheus-rules.yml"


@pytest.fixture
def serving(deployment, serve_console):
    @contextmanager
    def serve(*options):
        with serve_console(deployment.dsn, *options) as site:
            deployment.proxy = site.proxy
            yield site

    return serve


def metric(site, name, **labels):
    """The sum of the series that have these labels."""
    families = text_string_to_metric_families(site.get("/metrics"))
    samples = [each for family in families for each in family.samples if each.name == name]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def health(site):
    response = site.request("/health")
    return response.status, response.text


@contextmanager
def prometheus(site, folder):
    """A real one that scrapes the console. Yields a function that asks it a query."""
    scrape = {
        "job_name": "pgveil",
        "scrape_interval": "1s",
        "authorization": {"credentials": site.token},
        "static_configs": [{"targets": [site.address.netloc]}],
    }
    config = {"global": {"evaluation_interval": "1s"}, "rule_files": [str(RULES)], "scrape_configs": [scrape]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{port_for.get_port(None)}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def ask(query):
        url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as response:
            return [float(each["value"][1]) for each in json.load(response)["data"]["result"]]
        return []

    command = [require_program("prometheus"), *options]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield ask
        finally:
            process.kill()


def test_prometheus_scrapes_what_happened_and_alerts_while_the_source_is_down(
    server, deployment, serving, tmp_path
):
    with (
        serving("--workers", 2, "--max-readers", 6) as site,
        prometheus(site, tmp_path) as ask,
        ExitStack() as stack,
    ):
        analyst, waiting = (stack.enter_context(deployment.connect()) for _ in range(2))
        waiting.execute("BEGIN")
        states = [sqlstate(analyst, sql) for sql in (COUNT, COUNT, "TABLE staff", "SELECT 1 / 0")]
        assert states == [None, None, "42501", "22012"]
        with pytest.raises(psycopg.OperationalError):
            deployment.connect(password="wrong")
        expected = {
            "up": 1,
            "pgveil_up": 1,
            "sum(pgveil_worker_up)": 2,
            "pgveil_charges_total": 2,
            'sum(pgveil_pool_limit{pool="readers"})': 12,
            "count(pgveil_policy_age_seconds < 10)": 2,
            'sum(pgveil_statement_duration_seconds_count{tables="declared"})': 3,
            'sum(pgveil_statement_duration_seconds_bucket{tables="none", le="+Inf"})': 2,
            'sum(pgveil_errors_total{sqlstate="42501"})': 1,
            "sum(pgveil_errors_total)": 2,
            'sum(pgveil_logins_total{outcome="accepted"})': 2,
            'sum(pgveil_logins_total{outcome="password"})': 1,
            'sum(pgveil_connections{state="idle"})': 1,
            'sum(pgveil_connections{state="idle_in_transaction"})': 1,
        }
        for query, value in expected.items():
            eventually(lambda query=query, value=value: ask(query) == [value], seconds=60)
        lint = [require_program("promtool"), "check", "metrics"]
        checked = subprocess.run(lint, input=site.get("/metrics"), text=True, capture_output=True)
        assert (checked.returncode, checked.stderr) == (0, "")

        with server.connect("postgres") as admin:
            admin.execute(f"ALTER DATABASE {deployment.database} ALLOW_CONNECTIONS false")
            eventually(lambda: ask('ALERTS{alertname="PgveilDown"}') and ask("pgveil_source_up") == [0])
            assert (ask("up"), ask("sum(pgveil_errors_total)")) == ([1], [2])
            admin.execute(f"ALTER DATABASE {deployment.database} ALLOW_CONNECTIONS true")


def test_health_is_down_for_as_long_as_queries_fail(deployment, serving):
    faults = [
        (
            "ALTER FUNCTION pgveil.policy_version RENAME TO gone",
            "ALTER FUNCTION pgveil.gone RENAME TO policy_version",
        ),
        (
            f"""ALTER DATABASE {deployment.database} SET default_transaction_read_only = on; COMMIT;
                SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE datname = current_database() AND pid <> pg_backend_pid()""",
            f"""ALTER DATABASE {deployment.database} RESET ALL; COMMIT;
                SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE datname = current_database() AND pid <> pg_backend_pid()""",
        ),
    ]
    with serving() as site, deployment.connect() as analyst:
        assert health(site) == (200, "up\n")
        for cause, mend in faults:
            deployment.steward.execute(cause)
            eventually(lambda: health(site) == (503, "down\n"))
            assert (sqlstate(analyst, COUNT), metric(site, "pgveil_up")) == ("58000", 0)
            deployment.steward.execute(mend)
            eventually(lambda: health(site) == (200, "up\n") and sqlstate(analyst, COUNT) is None)


@pytest.mark.parametrize("lock", ["SELECT pgveil._lock_spend()", "LOCK pgveil.ledger IN SHARE MODE"])
def test_health_is_down_while_the_ledger_is_locked(server, deployment, serving, lock):
    with serving() as site, deployment.connect() as analyst:
        with server.connect(deployment.database) as locker, locker.transaction():
            locker.execute(lock)
            eventually(lambda: health(site) == (503, "down\n"))
            assert metric(site, "pgveil_source_up") == 0
        eventually(lambda: health(site) == (200, "up\n"))
        assert sqlstate(analyst, COUNT) is None


def test_the_health_check_keeps_no_lock(server, deployment):
    with server.connect(deployment.database) as checker, checker.transaction():
        checker.execute("SELECT pgveil._probe_ledger()")
        assert sqlstate(deployment.steward, "SELECT FROM pgveil._total_spend FOR UPDATE NOWAIT") is None


def test_metrics_show_a_waiting_statement_and_a_policy_that_grows_old(server, deployment, serving):
    with serving() as site, closing(deployment.connect()) as analyst:
        with server.connect(deployment.database) as locker, locker.transaction():
            locker.execute("LOCK staff")
            analyst.pgconn.send_query(COUNT.encode())
            eventually(lambda: metric(site, "pgveil_pool_waiting", pool="readers") == 1)
            assert metric(site, "pgveil_connections", state="active") == 1
            assert health(site) == (200, "up\n")
        eventually(lambda: metric(site, "pgveil_pool_waiting", pool="readers") == 0)
        deployment.steward.execute("ALTER FUNCTION pgveil.policy_version RENAME TO gone")
        eventually(lambda: metric(site, "pgveil_policy_age_seconds") > 1)
        assert metric(site, "pgveil_fault", kind="policy") == 1


@pytest.mark.full
def test_health_is_down_while_the_proxy_is_stuck(serving):
    with serving() as site:
        assert health(site) == (200, "up\n")
        (proxy := psutil.Process(site.proxy.process.pid)).suspend()
        try:
            eventually(lambda: health(site) == (503, "down\n"))
            assert metric(site, "pgveil_worker_up") == 0
        finally:
            proxy.resume()
        eventually(lambda: health(site) == (200, "up\n"))


def test_only_the_first_worker_s_silence_is_a_fault(monkeypatch):
    board = status.StatusBoard.create(workers=2)
    assert not board.can_answer()
    board.write(0, status.Report([], []))
    assert board.can_answer()
    board.write(1, status.Report(["policy"], []))
    assert not board.can_answer()
    board.clear(1)
    assert board.can_answer()
    monkeypatch.setattr(status, "SILENT_SECONDS", 0)
    assert not board.can_answer()


def test_the_log_has_logins_and_statements_and_nothing_that_was_typed_or_stored(deployment):
    deployment.steward.execute("UPDATE staff SET team = 'secret ' || id % 2")
    name = deployment.create_analyst()
    with deployment.serving("--log-level", "DEBUG", "--log-format", "json"):
        for wrong in (
            {"password": "secret"},
            {"user": "secret"},
            {"dbname": "secret"},
            {"options": "-c secret=1"},
        ):
            with pytest.raises(psycopg.OperationalError):
                deployment.connect(name, **wrong)
        with deployment.connect(name) as analyst:
            assert len(analyst.execute("SELECT team, count(*) FROM staff GROUP BY 1").fetchall()) == 2
            sqlstate(analyst, "SELECT pay AS secret FROM staff WHERE team = 'secret 1'")
            sqlstate(analyst, "SELECT %s::int", ["secret"])
            with analyst.pipeline():
                analyst.execute("SELECT pg_sleep(0.2), 'secret'")
                analyst.execute(f"{COUNT} WHERE team = %s", ["secret 1"])
        eventually(lambda: "logout" in deployment.proxy.log)
        log = deployment.proxy.log
    assert "secret" not in log
    lines = [json.loads(line) for line in log.splitlines()]

    def logged(message, *fields):
        return [tuple(map(line.get, fields)) for line in lines if line["message"] == message]

    assert logged("login_failed", "level", "analyst", "address", "reason") == [
        ("warning", name, "127.0.0.1", "password"),
        ("warning", None, "127.0.0.1", "password"),
        ("warning", name, "127.0.0.1", "database"),
        ("warning", name, "127.0.0.1", "other"),
    ]
    [(session,)] = logged("login", "session")
    assert logged("logout", "analyst", "session", "statements") == [(name, session, 5)]
    assert logged("statement", "level", "session", "tables", "command", "sqlstate") == [
        ("info", session, "staff", "SELECT", None),
        ("info", session, "staff", None, "42501"),
        ("info", session, None, None, "22P02"),
        ("debug", session, None, "SELECT", None),
        ("info", session, "staff", "SELECT", None),
    ]
    assert logged("statement", "seconds")[3][0] >= 0.2


def test_a_line_of_text_cannot_be_forged_and_holds_no_exception_s_words(capsys, monkeypatch):
    root, log = logging.getLogger(), logging.getLogger("pgveil.test")
    monkeypatch.setattr(root, "handlers", [])
    LogOptions("warning").apply()
    log_event(log, logging.INFO, "login", analyst="unseen")
    log_event(log, logging.WARNING, "login_failed", analyst='a "b"\nc=d', address="::1", reason=None)
    fault = ValueError("secret")
    logging.getLogger("asyncio").error(
        f"Task exception was never retrieved\nfuture: {fault!r}", exc_info=fault
    )
    first, *rest = capsys.readouterr().err.splitlines()
    assert first.endswith(r' WARNING login_failed analyst="a \"b\"\nc=d" address=::1')
    assert ("ValueError" in "".join(rest), "secret" in "".join(rest)) == (True, False)


def on_each_worker(deployment, stack, count, **options):
    """A connection to each process of the proxy. The others are stopped, so that one must accept it."""
    eventually(lambda: len(deployment.proxy.children("worker")) == count - 1)
    processes = [psutil.Process(deployment.proxy.process.pid), *deployment.proxy.children("worker")]
    name = deployment.create_analyst()
    deployment.connect(name, **options).close()  # Only the first process can tell the stage of the analyst.
    connections = []
    for chosen in processes:
        with ExitStack() as stopped:
            for other in set(processes) - {chosen}:
                other.suspend()
                stopped.callback(other.resume)
            connections.append(stack.enter_context(deployment.connect(name, **options)))
    return connections


def test_sighup_reloads_the_certificate_everywhere_and_ends_nothing(deployment, serving, tmp_path):
    old, new, pem = trustme.CA(), trustme.CA(), tmp_path / "both.pem"

    def issue(authority):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(tmp_path / "root.pem")

    def console_is_signed_by(authority):
        authority.configure_trust(tls := ssl.create_default_context())
        with suppress(ssl.SSLCertVerificationError):
            return site.request("/health", tls=tls).status == 200
        return False

    issue(old)
    verified = {
        "sslmode": "verify-full",
        "sslrootcert": str(tmp_path / "root.pem"),
        "channel_binding": "require",
    }
    with serving("--tls-cert", pem, "--tls-key", pem, "--workers", 2) as site, ExitStack() as stack:
        before = on_each_worker(deployment, stack, 2, **verified)
        assert console_is_signed_by(old)

        pem.write_text("half written")
        site.proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: "keeping the old certificate" in site.proxy.log)
        deployment.connect(**verified).close()

        issue(new)
        site.proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: console_is_signed_by(new))
        after = on_each_worker(deployment, stack, 2, **verified)
        assert [each.execute(COUNT).fetchall() for each in before + after] == [[(1000,)]] * 4
        assert "starting a new one" not in site.proxy.log


def test_sigterm_lets_every_worker_s_statements_finish(deployment, serving):
    """The answers are paid for, and wait on the stage while the signal comes."""
    with serving("--workers", 2) as site, ExitStack() as stack, ThreadPoolExecutor() as pool:
        busy = on_each_worker(deployment, stack, 2)
        assert health(site) == (200, "up\n")
        idle, fetching, cancelled = (stack.enter_context(closing(deployment.connect())) for _ in range(3))
        children = psutil.Process(site.proxy.process.pid).children(recursive=True)
        answers = [pool.submit(each.execute, "SELECT count(*), pg_sleep(3) FROM staff") for each in busy]
        endless = pool.submit(sqlstate, cancelled, "SELECT pg_sleep(600)")
        eventually(lambda: deployment.charges(busy[0]) == 2)
        fetching.execute(f"BEGIN; DECLARE paid CURSOR FOR {COUNT}")
        site.proxy.process.terminate()
        eventually(lambda: health(site) == (503, "down\n"))
        assert fetching.execute("FETCH paid").fetchall() == [(1000,)]
        assert b"shutting down" in eventually(lambda: socket_text(idle))
        with pytest.raises(psycopg.OperationalError, match="shutting down"):
            deployment.connect()
        cancelled.cancel_safe()
        assert endless.result() == "57014"
        assert [each.result().fetchall() for each in answers] == [[(1000, "")]] * 2
        assert site.proxy.process.wait(20) == 0  # Before the drain timeout, though a transaction is open.
        eventually(lambda: all(map(has_ended, children)))


def socket_text(connection):
    """What the proxy has sent unasked."""
    with (
        socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as peek,
        suppress(BlockingIOError),
    ):
        return peek.recv(1000, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return b""


@pytest.mark.parametrize(("timeout", "signals"), [("0.2s", 1), ("1h", 2)])
def test_the_drain_ends_at_its_timeout_or_a_second_sigterm(deployment, timeout, signals):
    with deployment.serving("--drain-timeout", timeout), closing(deployment.connect()) as analyst:
        analyst.pgconn.send_query(b"SELECT count(*), pg_sleep(600) FROM staff")
        eventually(lambda: deployment.charges(analyst))
        for _ in range(signals):
            deployment.proxy.process.terminate()
            eventually(lambda: "draining" in deployment.proxy.log)
        assert deployment.proxy.process.wait(20) == 0
        assert analyst.pgconn.get_result().error_field(ord("C")) == b"57P01"
