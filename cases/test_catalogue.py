"""Every installed operator on every device and in every dtype: the checks of `gradconform run`.

The profile is quick unless `--gradconform-profile` names another.
"""

import pytest

from conformance.runner.cells import selected_cells
from conformance.runner.controller import settings_of


def pytest_generate_tests(metafunc):
    settings = settings_of(metafunc.config)
    metafunc.parametrize("cell", selected_cells(settings), ids=lambda cell: cell.name)


@pytest.fixture(scope="module")
def profile(pytestconfig):
    return settings_of(pytestconfig).profile or "quick"


def test_conforms(cell, profile):
    result = cell.check(profile)
    if result.verdict == "skipped":
        pytest.skip(f"no {cell.device} device")
    if result.verdict not in ("pass", "known"):
        pytest.fail(str(result), pytrace=False)
