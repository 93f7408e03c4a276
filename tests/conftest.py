pytest_plugins = ["support.source"]
