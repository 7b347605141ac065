import os

import pytest

# The tensors are tiny, and the workers already use every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--on", default="cpu", metavar="DEVICE", help="where the corpora run")


@pytest.fixture(scope="session")
def on(pytestconfig):
    return pytestconfig.getoption("on")
