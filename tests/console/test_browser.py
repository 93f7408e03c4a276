"""The console in Chromium."""

import csv
import io
import os
import re

import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By

from support.programs import require_program
from support.proxy import eventually

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
)


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    for flag in (*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(require_program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def browser(chromium, site):
    chromium.get(site.url)
    return chromium


def text(browser):
    return browser.execute_script("return document.readyState == 'complete' ? document.body.innerText : ''")


def visit(browser, site, path):
    browser.get(f"http://{site.address.netloc}/{path}")
    return text(browser)


def click(browser, selector, until):
    browser.find_element(By.CSS_SELECTOR, selector).click()
    eventually(lambda: until in text(browser))


def test_a_steward_logs_out_and_in_and_searches(browser, site):
    assert "token" not in browser.current_url
    click(browser, "header button", until="Enter the token")
    browser.find_element(By.NAME, "token").send_keys("a guess")
    click(browser, "button", until="That is not this console's token")
    browser.find_element(By.NAME, "token").send_keys(site.token)
    click(browser, "button", until="Analysts' budgets")
    assert "was refused 12 times" in text(browser)
    assert browser.execute_script("return [...document.images].filter(each => each.naturalWidth).length") == 3

    click(browser, "a[href='/ledger']", until="one row for each charge")
    browser.find_element(By.NAME, "q").send_keys('"><i>')
    click(browser, "[role=search] button", until="Nothing was found")
    assert browser.find_element(By.NAME, "q").get_attribute("value") == '"><i>'
    click(browser, "[formaction='/ledger/check']", until="The ledger is intact: 16 rows")


def test_a_login_returns_to_the_page_that_was_asked_for(browser, site):
    browser.delete_all_cookies()
    visit(browser, site, "ledger?q=days_ago&to=2030-03-02")
    for token, until in (("a guess", "That is not"), (site.token, "1 to 2 of 2 matches")):
        browser.find_element(By.NAME, "token").send_keys(token)
        click(browser, "button", until=until)
    assert browser.current_url.endswith("/ledger?q=days_ago&to=2030-03-02")


def test_pages_go_both_ways_and_keep_the_search(browser, site):
    def shown():
        return list(map(int, re.findall(r"a&b (\d+)", text(browser))))

    visit(browser, site, "events?q=a%26b")
    assert not browser.find_elements(By.CSS_SELECTOR, "[rel=prev]")
    click(browser, "[rel=next]", until="51 to 100 of 120 matches")
    assert shown() == list(range(70, 20, -1))
    click(browser, "[rel=next]", until="101 to 120 of 120 matches")
    assert not browser.find_elements(By.CSS_SELECTOR, "[rel=next]")
    click(browser, "[rel=prev]", until="51 to 100 of 120 matches")
    assert shown() == list(range(70, 20, -1))


@pytest.mark.parametrize(("name", "who", "ids"), [("ledger", "李雷", ["11"]), ("events", "nobody", [])])
def test_the_download_is_of_what_the_form_shows_even_before_a_search(browser, site, tmp_path, name, who, ids):
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    visit(browser, site, name)
    fields = browser.find_elements(By.CSS_SELECTOR, "[role=search] [name]")
    assert [field.get_attribute("name") for field in fields] == ["q", "who", "table", "kind", "from", "to"]
    browser.find_element(By.NAME, "who").send_keys(who)
    browser.find_element(By.NAME, "table").send_keys("staff")
    download = browser.find_element(By.CSS_SELECTOR, "[formaction$='.csv']")
    assert download.location["y"] < browser.find_element(By.TAG_NAME, "table").location["y"]
    download.click()
    file = tmp_path / f"pgveil-{name}.csv"
    content = eventually(lambda: file.exists() and file.read_text("utf-8-sig"))
    assert [row["id"] for row in csv.DictReader(io.StringIO(content))] == ids


def test_the_policy_has_exact_ranges_and_each_copy_s_columns_rules_and_classes(browser, site):
    page = visit(browser, site, "policy")
    for words in (
        "team -0.1 to 12,345,678,901,234,567,890.123456789",
        *("age: in bands of 2.5 or 10", "zip: cut to its first 4 or 2 characters", "jobs.csv"),
        *("outcome: unchanged", "l = 2 different values of illness", "t = 0.25", "in 4 classes"),
    ):
        assert words in page


def test_the_overview_says_who_is_blocked_and_why(chromium, troubled):
    chromium.get(troubled.url)
    cells = [
        row.find_elements(By.TAG_NAME, "td") for row in chromium.find_elements(By.CSS_SELECTOR, "tbody tr")
    ]
    status = {row[0].text: " ".join(row[-1].text.split()) for row in cells if len(row) == 6}
    assert status["spent"].startswith("Blocked Too little of their budget is left. It does not renew")
    assert status["sharing"].startswith("Partly blocked Too little of their share for counts is left")
    assert status["shut_out"].startswith("Blocked The rest of the database's budget is reserved for others")
    assert status["greedy"].startswith("Asks too much")
    assert list(status)[-1] == "fine"
    assert status["fine"].endswith("in 19 days")


def test_damage_is_found_unasked_and_heads_all_the_alerts_and_leads_to_its_row(chromium, troubled):
    eventually(lambda: "alert ledger_check: the ledger failed its check: row 3" in troubled.proxy.log)
    assert 'pgveil_alerts{kind="ledger_check"} 1.0' in troubled.get("/metrics")
    chromium.get(troubled.url)
    assert [link.text for link in chromium.find_elements(By.CSS_SELECTOR, "aside a")] == [
        "Ledger damaged",
        *["Analyst blocked"] * 3,
        *["Fast spending"] * 2,
        "Budget nearly spent",
    ]
    click(chromium, "aside a", until="What the steward should do")
    assert chromium.current_url.endswith("/ledger/3")
    assert re.search(r"ρ\s+-5\n", text(chromium))
    assert "NaN" in visit(chromium, troubled, "ledger")


def test_a_number_or_a_saved_hash_is_looked_up(chromium, troubled):
    hashes = dict(troubled.steward.execute("SELECT id, encode(hash, 'hex') FROM pgveil.ledger"))
    chromium.get(troubled.url)
    visit(chromium, troubled, "ledger")
    for key, answer in {
        "2": hashes[2],
        "99": "The ledger has no such row",
        f"{hashes[2][:32]} {hashes[2][32:]}".upper(): "Row 2 has this hash, and the chain holds up to it",
        f"\\x{hashes[4]}": "Row 4 has this hash, but row 3 was altered",
        "0" * 64: "No row of the ledger has this hash",
    }.items():
        chromium.find_element(By.NAME, "key").send_keys(key)
        click(chromium, "main button", until=answer)


def test_the_costs_page_shows_what_budget_bought(chromium, thrifty):
    chromium.get(thrifty.url)
    assert re.search(r"Charges\s+3\s", text(chromium))
    click(chromium, "a[href='/costs']", until="Where answers came from")
    page = " ".join(text(chromium).split())
    assert "Private answers 12 From the store, free 75% 9 answers" in page
    assert "SELECT daily ana 2 0.003 75% SELECT once ana 1 0.001 25%" in page
    assert "pgveil.configure_analyst('ana', 'refresh', '30 days') 1 0.002 50%" in page
    click(chromium, "a[href^='?days=1#']", until="Nothing was spent that a declaration")


def test_the_ledger_shows_a_charge_at_its_settled_cost_and_its_epsilon_only_as_a_ceiling(chromium, thrifty):
    chromium.get(thrifty.url)
    page = " ".join(visit(chromium, thrifty, "ledger").split())
    assert "1 to 3 of 3 matches Row When Analyst Statement Ceiling, ρ Cost, ρ" in page
    assert "SELECT once public.staff · counts 0.00623 ε = 0.5 0.001" in page
    click(chromium, "a[href='/ledger/5']", until="gives back what this one did not use")
    click(chromium, "a[href='/ledger/6']", until="gives back what that one did not use")


def test_the_pages_and_their_charts_follow_a_dark_theme(browser, site):
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        visit(browser, site, "")
        chart = browser.find_element(By.TAG_NAME, "img")
        browser.execute_script("arguments[0].scrollIntoView()", chart)
        pixels = Image.open(io.BytesIO(chart.screenshot_as_png)).convert("L").histogram()
        paper = pixels.index(max(pixels))
        assert (paper < 64) == (scheme == "dark")
        assert (
            sum(count for grey, count in enumerate(pixels) if abs(grey - paper) > 145) > 50
        )  # The lettering.


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("", "in 11 days"),  # Ana has ten charges left, and made seven in the last 7.5 days.
        ("ledger", "<script>document.title = 'ran'</script><img src=x> \\u202e */"),
        ("ledger/15", "<script>"),
        ("events", "<script>"),
        ("costs?days=1", "<script>"),
        ("policy", "Hidden: phone"),
        ("alerts", "Run of refusals"),
    ],
)
def test_a_page_shows_text_as_text_fetches_nothing_and_fits_wide_and_narrow(
    browser, site, history, path, words
):
    browser.get_log("browser")
    assert words in visit(browser, site, path)
    assert history.names[4] in text(browser)
    assert not browser.find_elements(By.CSS_SELECTOR, "script, main b, td img")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []  # It would have violations of the content security policy.
    for width in (1400, 800, 360):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
