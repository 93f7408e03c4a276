"""The console in Chromium."""

import os

import pytest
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
    click(browser, "a[href='/ledger/check']", until="The ledger is intact: 16 charges")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("", "in 11 days"),  # Ana has ten charges left, and made seven in the last 7.5 days.
        ("ledger", "<script>document.title = 'ran'</script><img src=x> \\u202e */"),
        ("events", "<script>"),
        ("policy", "Hidden: phone"),
        ("alerts", "Run of refusals"),
    ],
)
def test_a_page_shows_text_as_text_fetches_nothing_and_fits_wide_and_narrow(
    browser, site, history, path, words
):
    browser.get_log("browser")
    browser.get(f"http://{site.address.netloc}/{path}")
    assert words in text(browser)
    assert history.names[4] in text(browser)
    assert not browser.find_elements(By.CSS_SELECTOR, "script, main b, td img")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []  # It would have violations of the content security policy.
    for width in (1400, 800, 360):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
