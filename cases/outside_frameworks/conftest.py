"""These checks take long, and run only when their folder is named: `tox -e frameworks`."""


def pytest_ignore_collect(config):
    return not any("outside_frameworks" in each for each in config.args) or None
