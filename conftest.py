import gc
import os

import pytest

# The tensors are tiny, and the workers already use every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Torch brings a million objects, which every full collection would walk.
gc.set_threshold(50_000, 20, 50)


def pytest_addoption(parser):
    parser.addoption("--on", default="cpu", metavar="DEVICE", help="where the corpora run")


def pytest_configure(config):
    """Leave out the slow tests, unless paths or marks are named."""
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS and not config.option.markexpr:
        config.option.markexpr = "not slow"


@pytest.fixture(scope="session")
def on(pytestconfig):
    return pytestconfig.getoption("on")
