"""Taking samples with pytest-benchmark. Every use of its internals is here."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture


def sample(
    config: pytest.Config,
    group: str,
    name: str,
    setup: Callable[[], None],
    step: Callable[[], None],
    rounds: int,
) -> list[float]:
    """The seconds that `step` takes in each round, after an untimed `setup`.

    The `benchmark` fixture serves one measurement a test. One `check` call needs many, and they
    must be taken during the call, while the test's own fixtures and patches are in place.
    """
    session: Any = config._benchmarksession  # type: ignore[attr-defined]
    title = f"{group} {name}"
    fixture = BenchmarkFixture(
        SimpleNamespace(name=title, nodeid=title),
        add_stats=session.benchmarks.append,
        logger=session.logger,
        warner=session.logger.warning,
        disabled=False,
        group=group,
        **session.options | {"disable_gc": True},
    )
    fixture.pedantic(step, setup=setup, rounds=rounds, warmup_rounds=1)
    return list(fixture.stats.stats.data)
