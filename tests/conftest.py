import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.source", "support.proxy", "support.shop"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="run the whole audit, not only its quick part")
    parser.addoption("--pin", action="store_true", help="rewrite the files of pinned SQL")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "early: waits for minutes, so it starts before all the others")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    items.sort(key=lambda item: not item.get_closest_marker("early"))


@pytest.fixture(scope="session")
def full(request: pytest.FixtureRequest) -> bool:
    return bool(request.config.getoption("full"))
