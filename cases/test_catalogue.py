"""Every installed operator on every device and in every dtype: the checks of `gradconform run`.

The profile is quick unless `--gradconform-profile` names another.
"""

import pytest

from conformance.runner.cells import selected_cells
from conformance.settings import load_settings

pytestmark = pytest.mark.slow  # CI runs the catalogue on the simulated device


def pytest_generate_tests(metafunc):
    settings = load_settings(metafunc.config.option, metafunc.config.rootpath)
    metafunc.parametrize("cell", selected_cells(settings), ids=lambda cell: cell.name)


@pytest.fixture(scope="module")
def profile(pytestconfig):
    return load_settings(pytestconfig.option, pytestconfig.rootpath).profile or "quick"


def test_conforms(cell, profile):
    result = cell.check(profile)
    if result.verdict == "skipped":
        pytest.skip(f"no {cell.device} device")
    if result.verdict not in ("pass", "known"):
        pytest.fail(str(result), pytrace=False)
