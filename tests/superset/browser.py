"""Superset's pages in headless Chromium."""

import os
import shutil
import time
from contextlib import contextmanager
from io import BytesIO

from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait

FLAGS = (
    "--headless",
    "--window-size=1200,940",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    # Superset's pages carry a tracking pixel.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# The page, not the server, turns a chart into a query. So we record what it asks and is told.
RECORDER = """
    window.exchanges = [];
    const send = window.fetch;
    window.fetch = async (url, options) => {
        const response = await send(url, options);
        if (String(url).includes('/api/v1/chart/data'))
            exchanges.push({request: JSON.parse(options.body), response: await response.clone().json()});
        return response;
    };
"""


class Browser:
    def __init__(self, driver, url):
        self.driver, self.url = driver, url

    def open(self, path):
        self.driver.get(self.url + path)

    def find(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def wait(self, condition):
        return WebDriverWait(self.driver, 120, poll_frequency=0.3).until(lambda _: condition())

    def exchanges(self, count):
        """Waits for that many requests for chart data, and returns all since the last call."""
        self.wait(lambda: self.driver.execute_script("return exchanges.length") >= count)
        self.wait(lambda: not self.find(".loading"))
        return self.driver.execute_script("return exchanges.splice(0)")

    def texts(self, selector):
        return [element.text for element in self.find(selector)]

    def click(self, selector):
        self.wait(lambda: self.find(selector))[0].click()

    def toggle(self, values):
        """In the dashboard's filter, choose those that are not chosen and drop those that are."""
        (search,) = self.wait(lambda: self.find("[data-test=filter-bar] .ant-select input"))
        for value in values:
            search.send_keys(Keys.CONTROL, "a")
            search.send_keys(value)  # The list draws only the options that are in view.
            self.click(f".ant-select-item-option[title='{value}']")
        search.send_keys(Keys.ESCAPE)

    def screenshot(self, path):
        time.sleep(2)  # Charts grow into place, and nothing says when they have.
        picture = Image.open(BytesIO(self.driver.get_screenshot_as_png()))
        picture.convert("RGB").quantize(128).save(path, optimize=True)


@contextmanager
def logged_in(superset):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium will not start as root without it.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": RECORDER})
        browser = Browser(driver, superset.url)
        browser.open("/health")
        driver.add_cookie({"name": "session", "value": superset.session.cookies["session"]})
        yield browser
