import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.source", "support.proxy", "support.shop"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="run the whole audit, not only its quick part")


@pytest.fixture(scope="session")
def full(request: pytest.FixtureRequest) -> bool:
    return bool(request.config.getoption("full"))
