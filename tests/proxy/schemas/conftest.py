"""One served database holds every schema in this folder. Each `x.sql` belongs to `test_x.py`."""

from pathlib import Path

import pytest

from support.answers import assert_same_answer
from support.proxy import deploy


@pytest.fixture(scope="session")
def site(server):
    with deploy(server) as deployed:
        for schema in sorted(Path(__file__).parent.glob("*.sql")):
            deployed.steward.execute(schema.read_bytes())
        deployed.steward.execute("ANALYZE")
        with deployed.serving():
            yield deployed


@pytest.fixture(scope="session")
def site_analyst(site):
    return site.create_analyst()


@pytest.fixture
def analyst(site, site_analyst):
    with site.connect(site_analyst, epsilon="1e14") as connection:
        yield connection


@pytest.fixture
def check(site, analyst):
    """Asserts that a query has PostgreSQL's answer to it, or to the different query that is `meant`."""

    def check(sql, meant=None):
        expected = site.steward.execute(meant or sql)
        assert expected.rowcount
        assert_same_answer(analyst.execute(sql), expected)
        if meant:
            assert site.steward.execute(sql).fetchall() != site.steward.execute(meant).fetchall()

    return check
