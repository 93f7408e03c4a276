"""One served database that the tests which only read it can share."""

from pathlib import Path

import pytest

from support.proxy import deploy
from support.tpch import load_tpch


@pytest.fixture(scope="session")
def shop(server):
    with deploy(server) as deployed:
        load_tpch(deployed.steward, 0.01)
        deployed.steward.execute(Path(__file__).with_name("shop.sql").read_bytes())
        with deployed.serving():
            yield deployed


@pytest.fixture(scope="session")
def shop_analyst(shop):
    return shop.create_analyst()


@pytest.fixture
def analyst(shop, shop_analyst):
    """Connected to the shop, with negligible noise."""
    with shop.connect(shop_analyst) as connection:
        yield connection
