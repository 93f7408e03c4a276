"""A database with a history, and its console under a role that is only a member of pgveil_proxy."""

import http.client
import json
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from support.clock import set_clock
from support.proxy import Proxy, deploy
from support.source import PASSWORD

NOW = datetime(2030, 3, 11, 12, tzinfo=UTC)
NAMES = ("李雷", "Мария", "Νίκος", "ليلى", "<b>#emph[x]$y$</b>", "=1+1")
MARKUP = "SELECT 1 /* </bdi><script>document.title = 'ran'</script><img src=x> \u202e */"
HISTORY = """
    CREATE TABLE staff AS SELECT id, id % 4 AS team, 'x' AS phone FROM generate_series(1, 1000) id;
    CREATE TABLE teams AS SELECT 1 AS id; CREATE TABLE staff_k5 AS SELECT 1 AS team;
    SELECT pgveil.protect('staff', 'id'), pgveil.hide('staff', 'phone'), pgveil.expose('teams');
    SELECT pgveil.set_values('staff', 'team', ARRAY(SELECT generate_series(0, 13)));
    SELECT pgveil.set_range('staff', 'team', -0.10, 12345678901234567890.123456789);
    SELECT pgveil._record_publication('staff', 'staff_k5', '{
        "method": "local", "k": 5, "sensitive": "illness", "l": 2, "t": 0.25, "keep": ["outcome"],
        "quasi_identifiers": {"age": {"widths": [2.5, 10]}, "zip": {"prefix": [4, 2]}, "sex": {},
                              "job": {"hierarchy": "jobs.csv"}}}', 990, 10, 4, 0.1);
    INSERT INTO pgveil.events (kind, message) SELECT 'note', 'a&b ' || n FROM generate_series(1, 120) n
"""
CHARGE = """
    SELECT pgveil.charge(%s, %s, pgveil.rho(4, 1e-6) / 20, true, 0.8, tables => '{public.staff}',
                         question => %s)
"""


TROUBLE = """
    CREATE TABLE staff AS SELECT 1 AS id; SELECT pgveil.protect('staff', 'id');
    SELECT pgveil.create_analyst(name, 'pw')
    FROM unnest('{spent, sharing, shut_out, greedy, fine}'::text[]) name;
    SELECT pgveil.set_shares('sharing', counts => 1, sums => 1);
    SELECT pgveil.charge(name, 'SELECT count(*) FROM staff', pgveil.rho(4, 1e-6) * share, false)
    FROM unnest('{fine, spent, sharing, greedy}'::text[], '{0.05, 1, 0.5, 0.3}'::numeric[]) t (name, share);
    SELECT pgveil.configure_analyst(name, 'reserved', true)
    FROM unnest('{spent, sharing, greedy, fine}'::text[]) name;
    SELECT pgveil.configure('total_epsilon', pgveil.epsilon(4 * pgveil.rho(4, 1e-6), 1e-6));
    SELECT pgveil.record_refusals('[{"analyst": "greedy", "message": "too small", "sqlstate": "53400"}]');
    ALTER TABLE pgveil.ledger DISABLE TRIGGER append_only;
    UPDATE pgveil.ledger SET rho = -5, epsilon = 'NaN', at = 'infinity' WHERE id = 3
"""
RESERVE = """
    SELECT pgveil.settle(id, %(rho)s::numeric)
    FROM pgveil.reserve(%(analyst)s, %(query)s, pgveil.rho(0.5, 1e-6), false, 0.5, tables => '{public.staff}')
"""


class Site:
    def __init__(self, proxy):
        self.proxy, self.url = proxy, proxy.process.stdout.readline().split()[-1]
        self.address = urlsplit(self.url)
        self.token = parse_qs(self.address.query).get("token", [None])[0]

    def request(self, path, headers=(), method="GET", body=None, tls=None):
        kind, options = (
            (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
        )
        with closing(kind(self.address.netloc, timeout=60, **options)) as connection:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            return SimpleNamespace(
                status=response.status, headers=response.headers, text=response.read().decode()
            )

    def get(self, path, status=200):
        response = self.request(path, {"Authorization": f"Bearer {self.token}"})
        assert response.status == status, response.text
        return response.text


@contextmanager
def _serve(dsn, *options):
    with Proxy(dsn, "--console", "127.0.0.1:0", *options) as proxy:
        yield Site(proxy)


@pytest.fixture
def serve_console():
    return _serve


@pytest.fixture(scope="session")
def history(server):
    """Ana has spent 5% of her budget at noon on each of the ten days before NOW. The others asked once."""
    with deploy(server, total_epsilon="20") as deployed:
        run = deployed.steward.execute
        set_clock(deployed.steward, NOW - timedelta(days=10))
        run(HISTORY)
        for name in ("ana", *NAMES):
            run("SELECT pgveil.create_analyst(%s, %s)", [name, PASSWORD])
        for day in range(10, 0, -1):
            set_clock(deployed.steward, NOW - timedelta(days=day))
            run(CHARGE, ["ana", f"SELECT {day} AS days_ago", None])
        run("SELECT pgveil.settle(10, question => 'q', body => 'body', is_shared => true)")
        run(CHARGE, [NAMES[0], "SELECT 'reused'", b"q"])
        set_clock(deployed.steward, NOW)
        for name, query in zip(NAMES[1:], ["@SUM(1)", "-- 100%\nSELECT 1", " +1", MARKUP, "=2"], strict=True):
            run(CHARGE, [name, query, None])
        refusal = {"analyst": NAMES[4], "message": "no", "query": MARKUP, "sqlstate": "42501", "times": 12}
        run("SELECT pgveil.record_refusals(%s)", [json.dumps([refusal])])
        role = f"console_of_{deployed.database}"
        run(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' IN ROLE pgveil_proxy")
        deployed.proxy_dsn, deployed.names = server.url(deployed.database, role), NAMES
        yield deployed


@pytest.fixture(scope="session")
def site(history):
    with _serve(history.proxy_dsn) as served:
        yield served


@pytest.fixture(scope="session")
def troubled(server):
    """Each analyst but one is stopped by another limit, and row 3 of the ledger has been altered."""
    with deploy(server) as deployed:
        set_clock(deployed.steward, NOW)
        deployed.steward.execute(TROUBLE)
        with _serve(deployed.dsn) as served:
            served.steward = deployed.steward
            yield served


@pytest.fixture(scope="session")
def thrifty(server):
    """Statements that settled for less than their ceiling, and answers that were free."""
    with deploy(server, total_epsilon="10") as deployed:
        run = deployed.steward.execute
        set_clock(deployed.steward, NOW - timedelta(days=1))
        run("SELECT pgveil.create_analyst('ana', 'pw', 0.8)")
        run(RESERVE, {"analyst": "ana", "query": "SELECT daily", "rho": "0.001"})
        set_clock(deployed.steward, NOW)
        run(RESERVE, {"analyst": "ana", "query": "SELECT daily", "rho": "0.002"})
        run(RESERVE, {"analyst": "ana", "query": "SELECT once", "rho": "0.001"})
        run("""SELECT pgveil.record_uses('{"ana": 9}', '[]', '{}')""")
        role = f"console_of_{deployed.database}"
        run(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' IN ROLE pgveil_proxy")
        with _serve(server.url(deployed.database, role)) as served:
            served.dsn = deployed.dsn
            yield served
