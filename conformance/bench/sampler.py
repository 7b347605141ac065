"""Taking samples with pytest-benchmark, through its fixture, its hooks and its JSON.

The fixture serves one measurement a test. One `check` call needs many, and they must be taken
during the call, while the test's own fixtures and patches are in place. So each measurement is a
test in a small pytest session of its own.
"""

import io
import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from conformance.errors import InternalError
from conformance.runner.launch import without_project

# These would stand between the kernel and the session around this one.
_UNWANTED_PLUGINS = ("capture", "faulthandler", "logging", "threadexception", "warnings")


@dataclass(frozen=True)
class Step:
    group: str
    subject: str
    setup: Callable[[], None]  # before each round, off the clock
    run: Callable[[], None]

    @property
    def title(self) -> str:
        return f"{self.group} {self.subject}"


class Sampler:
    """`document` is pytest-benchmark's JSON of all the samples so far."""

    def __init__(self, describes_machine: bool) -> None:
        self.document: dict[str, Any] = {}
        self._describes_machine = describes_machine

    def sample(self, steps: Sequence[Step], rounds: int) -> list[list[float]]:
        """The seconds of each round of each step. Raises what a step raises."""
        # Describing the machine takes about a second.
        plugins = [] if self._describes_machine and not self.document else [_Undescribed()]
        taken = _run_session(_Tests(steps, rounds), plugins)
        by_title = {each["name"]: each | {"fullname": each["name"]} for each in taken["benchmarks"]}
        self.document = self.document or taken | {"benchmarks": []}
        self.document["benchmarks"] += by_title.values()
        return [by_title[step.title]["stats"]["data"] for step in steps]


class _Undescribed:
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        return {}

    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return {}


class _Tests:
    def __init__(self, steps: Sequence[Step], rounds: int) -> None:
        self._steps, self._rounds = steps, rounds
        self.error: BaseException | None = None

    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        items += [self._test(session, step) for step in self._steps]

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo:
            self.error = self.error or call.excinfo.value

    def _test(self, session: pytest.Session, step: Step) -> pytest.Item:
        def test(benchmark: Any) -> None:
            benchmark.pedantic(step.run, setup=step.setup, rounds=self._rounds, warmup_rounds=1)

        item = pytest.Function.from_parent(session, name=step.title, callobj=test)
        item.add_marker(pytest.mark.benchmark(group=step.group, disable_gc=True))
        return item


def _run_session(tests: _Tests, plugins: list[_Undescribed]) -> dict[str, Any]:
    log = io.StringIO()
    with tempfile.TemporaryDirectory(prefix="gradconform-", ignore_cleanup_errors=True) as folder:
        file = Path(folder, "samples.json")
        words = ["-p", "benchmark", f"--benchmark-json={file}", f"--benchmark-storage={folder}"]
        words += ["--exitfirst", "--tb=no", *(f"-pno:{name}" for name in _UNWANTED_PLUGINS)]
        with without_project() as bare, redirect_stdout(log), redirect_stderr(log):
            status = pytest.main([*words, *bare], [tests, *plugins])
        if tests.error:
            raise tests.error
        if status == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        if status != pytest.ExitCode.OK:
            raise InternalError(f"pytest-benchmark took no samples:\n{log.getvalue()}")
        return json.loads(file.read_bytes())
