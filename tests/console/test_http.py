"""The console as a script or a monitor meets it."""

import csv
import io
import re
import ssl

import psutil
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from support.proxy import eventually, sqlstate

PAGES = ("/", "/costs", "/ledger", "/ledger/check", "/ledger/1", "/events", "/policy", "/alerts")
PRIVATE = (*PAGES, "/ledger.csv", "/events.csv", "/metrics")


def exported(site, path):
    return list(csv.DictReader(io.StringIO(site.get(path).removeprefix("\ufeff"), newline="")))


def test_nothing_shows_before_login(site):
    form = site.request("/")
    assert 'name="token"' in form.text
    for headers in [{}, {"Authorization": "Bearer wröng"}, {"Cookie": f"pgveil-{site.address.port}=guess"}]:
        for path in (*PRIVATE, "/nowhere"):
            response = site.request(path, headers)
            assert (response.status, response.text) == (
                401,
                form.text.replace('value="/"', f'value="{path}"'),
            )
    assert site.request("/?token=").status == site.request("/metrics?token=guess").status == 401
    assert site.request("/login", method="POST", body=b"token=\xff").status == 401
    assert site.request("/health").text == "up\n"


def test_the_printed_address_logs_in_until_logout_and_the_token_is_in_no_log_or_cookie(site):
    entry = site.request(f"/?{site.address.query}")
    assert (entry.status, entry.headers["Location"]) == (303, "/")
    assert "HttpOnly" in entry.headers["Set-Cookie"]
    cookie = {"Cookie": entry.headers["Set-Cookie"].partition(";")[0]}
    assert site.request("/policy", cookie).status == 200
    site.request("/logout", cookie, "POST")
    assert site.request("/policy", cookie).status == 401
    assert site.token not in site.request(f"/ledger?{site.address.query}").text
    assert site.request(f"/metrics?{site.address.query}").status == 200
    commands = [child.cmdline() for child in psutil.Process(site.proxy.process.pid).children()]
    assert site.token not in f"{site.proxy.log} {cookie} {commands}"


@pytest.mark.parametrize("path", PRIVATE)
def test_every_address_is_read_only_and_forbids_scripts(site, path):
    bearer = {"Authorization": f"Bearer {site.token}"}
    response = site.request(path, bearer)
    assert response.status == 200
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'sha256-")
    assert site.request(path, bearer, "POST").status == 405


@pytest.mark.parametrize("elsewhere", ["//example.invalid", "/%5Cexample.invalid", "x:y", "/?a=%0D%0Ab", ""])
def test_a_login_leads_only_to_the_console_s_own_pages(site, elsewhere):
    response = site.request("/login", method="POST", body=f"token={site.token}&next={elsewhere}")
    assert (response.status, response.headers["Location"]) == (303, "/")


@pytest.mark.parametrize(
    "query",
    [
        *("ledger?from=soon", "ledger.csv?from=2030-03-02&to=2030-03-01", "ledger?before=x", "events?q=%00"),
        *("events?table=%00", "?days=-1", "ledger/find?key=ana", "ledger/find?key=abcdef"),
    ],
)
def test_a_bad_address_is_explained(site, query):
    assert "Back to the overview" in site.get(f"/{query}", status=400)


@pytest.mark.parametrize(
    ("search", "ids"),
    [
        ("q=DAYS_AGO&from=2030-03-02&to=2030-03-03", [3, 2]),
        ("q=%25", [13]),
        ("q='reused'", [11]),
        ("analyst=%E6%9D%8E%E9%9B%B7", [11]),
        ("table=public.staff&who=ana&kind=counts&to=2030-03-02", [2, 1]),
        ("table=staff&from=2030-03-11&to=9999-12-31", [16, 15, 14, 13, 12]),
        ("table=staf", []),
        ("table=days_ago", []),
        ("kind=sums", []),
        ("q=absent", []),
    ],
)
def test_the_page_and_the_csv_find_the_same_charges(site, search, ids):
    shown = re.findall(r'href="/ledger/(\d+)"', site.get(f"/ledger?{search}"))
    assert list(map(int, shown)) == [int(row["id"]) for row in exported(site, f"/ledger.csv?{search}")] == ids


@pytest.mark.parametrize(
    ("search", "kinds"),
    [
        ("table=staff_k5", {"publication"}),
        ("table=public.staff", {"policy", "publication"}),
        ("table=team", set()),
    ],
)
def test_events_are_found_by_their_tables(site, search, kinds):
    assert {row["kind"] for row in exported(site, f"/events.csv?{search}")} == kinds


def test_a_spreadsheet_finds_no_formula(site):
    rows = {int(row["id"]): row for row in exported(site, "/ledger.csv")}
    queries = [rows[id]["query"] for id in (10, 12, 13, 14, 16)]
    assert queries == ["SELECT 1 AS days_ago", "'@SUM(1)", "'-- 100%\nSELECT 1", "' +1", "'=2"]
    assert (rows[16]["analyst"], rows[11]["analyst"], rows[11]["reused_from"]) == ("'=1+1", "李雷", "10")
    assert [row["times"] for row in exported(site, "/events.csv?q=42501")] == ["12"]


def test_metrics_agree_with_the_ledger(site, history):
    families = text_string_to_metric_families(site.get("/metrics"))
    found = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    [(spent,)] = history.steward.execute("SELECT epsilon_spent::float8 FROM pgveil.settings")
    assert (found["pgveil_epsilon_spent",], found["pgveil_charges_total",]) == (spent, 16)
    assert found["pgveil_analyst_rho_spent", "ana"] == pytest.approx(
        found["pgveil_analyst_rho_limit", "ana"] / 2
    )
    assert found["pgveil_analyst_recent_refusals", history.names[4]] == 12
    assert (found["pgveil_alerts", "refusals"], found["pgveil_alerts", "budget"]) == (1, 0)


def test_an_analyst_s_day_reaches_the_console_and_the_log_through_outages(deployment, server, serve_console):
    with serve_console(deployment.dsn) as site:
        deployment.proxy = site.proxy
        assert "Nothing was charged" in site.get("/")

        [console] = site.proxy.children("pgveil.console.server")
        console.kill()
        with server.connect("postgres") as admin:
            admin.execute(f"ALTER DATABASE {deployment.database} ALLOW_CONNECTIONS false")
            admin.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE datname = %s AND application_name = 'pgveil console'",
                [deployment.database],
            )
            assert "cannot be read" in site.get("/ledger.csv", status=503)
            assert site.get("/health", status=503) == "down\n"
            admin.execute(f"ALTER DATABASE {deployment.database} ALLOW_CONNECTIONS true")

        with deployment.connect(deployment.create_analyst("1.1"), epsilon=1) as analyst:
            states = [sqlstate(analyst, "SELECT count(*) FROM staff") for _ in range(11)]
            assert states == [None] + ["53400"] * 10
        for kind in ("budget", "fast_spending", "refusals"):
            eventually(lambda kind=kind: site.proxy.log.count(f"alert {kind}: analyst") == 1)
        alerts = site.get("/alerts")
        assert all(alert in alerts for alert in ("Budget nearly spent", "Fast spending", "Run of refusals"))
        assert "SELECT count(*) FROM staff" in site.get("/ledger")


def test_with_a_certificate_it_speaks_tls_and_a_given_token_is_not_printed(history, serve_console, tmp_path):
    authority, pem, token = trustme.CA(), tmp_path / "both.pem", "a-token-that-the-steward-chose"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(tls := ssl.create_default_context())
    with serve_console(history.dsn, "--tls-cert", pem, "--tls-key", pem, "--console-token", token) as site:
        assert site.url == f"https://127.0.0.1:{site.address.port}/"
        assert "Secure" in site.request(f"/?token={token}", tls=tls).headers["Set-Cookie"]
        with pytest.raises(ConnectionError):
            site.request("/health")
