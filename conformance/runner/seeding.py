"""Making a test draw the same example in a run and in its replay, and telling when it does not."""

import hashlib
import random
import sys
from collections.abc import Generator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import pytest

from conformance.after_import import after_import
from conformance.trial import Trial

_HASHED_ENTRIES = 64  # of each tensor


class Seeding:
    """The plugin that seeds the global generators before each test, file and shared fixture.

    Each seed follows from a name, so it does not depend on which other tests run. Unless it is
    `for_all_tests`, a file that never names this package keeps its own random numbers.
    """

    def __init__(self, run_seed: int, for_all_tests: bool) -> None:
        self._run_seed, self._is_for_all_tests = run_seed, for_all_tests
        self._seed: int | None = None
        self._test: pytest.Item | None = None
        for package in ("numpy", "torch"):  # a test may be the first to import it
            after_import(package, partial(self._apply, package))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._seed_for(collector, "")  # alike, since any file may be first to import a helper

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._test = item
        self._seed_for(item, item.name)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Give a shared fixture a seed of its own, since any test may be the first to need it."""
        if fixturedef.scope == "function" or self._test is None:
            return (yield)
        self._seed_for(self._test, f"{fixturedef.argname} {getattr(request, 'param_index', 0)}")
        value = yield
        self._seed_for(self._test, self._test.name)
        return value

    def _seed_for(self, node: pytest.Item | pytest.Collector, name: str) -> None:
        if not (self._is_for_all_tests or _names_this_package(node.path)):
            self._seed = None
            return
        self._seed = random.Random(f"{self._run_seed} {name!a}").getrandbits(32)
        random.seed(self._seed)
        self._apply("numpy")
        self._apply("torch")

    def _apply(self, package: str) -> None:
        if self._seed is not None and (module := sys.modules.get(package)):
            (module.manual_seed if package == "torch" else module.random.seed)(self._seed)


@cache
def _names_this_package(path: Path) -> bool:
    return path.is_file() and b"conformance" in path.read_bytes()


def example_digest(trial: Trial) -> str:
    """Return a short hash of the shapes and first entries of the example's tensors."""
    from conformance.execution.dispatch import is_ordinary  # these import torch
    from conformance.execution.touched import state_of
    from conformance.trees import tensors_among

    declaration = trial.operator.discovered.redeclare
    tensors = tensors_among(declaration.args) if declaration else []
    tensors += [tensor for module in trial.operator.modules.values() for tensor in state_of(module)]
    digest = hashlib.blake2b(digest_size=3)
    for tensor in tensors:
        with suppress(RuntimeError, ValueError):  # its device may be lost, or its module lazy
            if is_ordinary(tensor):
                first = tensor.detach().flatten()[:_HASHED_ENTRIES].tolist()
                digest.update(repr((tensor.shape, first)).encode())
    return digest.hexdigest()
