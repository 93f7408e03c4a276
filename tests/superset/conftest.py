"""Clients for the servers that run.py has started."""

import os
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

import psycopg2
import pytest
from api import Superset
from browser import logged_in
from dashboard import REQUESTS, add_dashboard, add_datasets

REPORT = pytest.StashKey[list[str]]()


class Steward:
    """Connected straight to the source."""

    def __init__(self, connection):
        self.connection = connection

    def rows(self, sql, *parameters):
        with self.connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return cursor.fetchall()

    def value(self, sql, *parameters):
        ((value,),) = self.rows(sql, *parameters)
        return value

    def charges(self):
        return self.value("SELECT count(*) FROM pgveil.statements")

    def share_spent(self, analyst):
        return self.value("SELECT rho_spent / rho_limit FROM pgveil.budgets WHERE analyst = %s", analyst)

    def create_analyst(self, name, budget):
        """Returns the URL to connect with."""
        demo = urlsplit(os.environ["ANALYST_URL"])
        self.rows("SELECT pgveil.create_analyst(%s, %s, %s)", name, demo.password, budget)
        return demo._replace(netloc=f"{name}:{demo.password}@{demo.hostname}:{demo.port}").geturl()


@dataclass(frozen=True)
class Load:
    exchanges: list
    charges_before: int
    charges: int


@pytest.fixture(scope="session")
def steward():
    with closing(psycopg2.connect(os.environ["STEWARD_URL"])) as connection:
        connection.autocommit = True
        yield Steward(connection)


@pytest.fixture(scope="session")
def superset():
    return Superset(os.environ["SUPERSET_URL"], os.environ["SUPERSET_PASSWORD"])


@pytest.fixture(scope="session")
def browser(superset):
    with logged_in(superset) as browser:
        yield browser


@pytest.fixture(scope="session")
def clinic(superset):
    """The demo's analyst, with default settings."""
    superset.post("database/test_connection/", sqlalchemy_uri=os.environ["ANALYST_URL"])
    return superset.add_database("clinic", os.environ["ANALYST_URL"])


@pytest.fixture(scope="session")
def datasets(superset, clinic):
    return add_datasets(superset, clinic)


@pytest.fixture(scope="session")
def dashboard(superset, datasets):
    return add_dashboard(superset, datasets)


@pytest.fixture(scope="session", autouse=True)
def first_load(browser, dashboard, steward, pytestconfig):
    """Before any test, so that it meets the demo as it starts: nothing spent, and nothing stored."""
    before = steward.charges()
    browser.open(dashboard)
    exchanges = browser.exchanges(REQUESTS)
    ((spent, limit, rho, rho_limit),) = steward.rows(
        "SELECT epsilon_spent, epsilon_limit, rho_spent, rho_limit FROM pgveil.budgets WHERE analyst = 'ana'"
    )
    charges = steward.charges() - before
    pytestconfig.stash[REPORT] = [
        f"The dashboard's first load: {charges} charges, epsilon {spent:.2f} of {limit}, "
        f"rho {rho:.4f} of {rho_limit:.4f} ({rho / rho_limit:.0%} of the budget)."
    ]
    if path := os.environ["SCREENSHOT"]:
        browser.screenshot(path)
    return Load(exchanges, before, charges)


@pytest.fixture(scope="session")
def noiseless(superset, steward, first_load):
    """An analyst whose connection sets an epsilon so large that the noise is negligible."""
    steward.rows("SELECT pgveil.configure('total_epsilon', '1e22')")
    url = steward.create_analyst("noiseless", "1e20")
    return superset.add_database("noiseless", url, options="-c pgveil.epsilon=1e12")


@pytest.fixture(scope="session")
def direct(superset):
    """The same tables without pgveil."""
    return superset.add_database("direct", os.environ["STEWARD_URL"])


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(REPORT, []):
        terminalreporter.write_line(line)
