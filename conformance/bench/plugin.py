"""A pytest plugin that times the kernel of each `check` call, instead of checking it."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pytest

from conformance import trial as trials
from conformance.bench.log import NOT_TIMED
from conformance.bench.memory import peak_bytes
from conformance.bench.sampler import Sampler, Step
from conformance.bench.sizes import Sizer
from conformance.bench.workload import NotTimed, Workload, workloads
from conformance.devices import is_available
from conformance.dtypes import dtype_name
from conformance.errors import one_line
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.reports.matrix import by_cell
from conformance.results import Result, Timing
from conformance.runner.collection import CATALOGUE_NODE
from conformance.runner.plan import source_name
from conformance.runner.settings import Settings
from conformance.trial import Trial

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 500
_SLOWEST_ROUND = 2.0  # seconds; a kernel that takes longer is not tried at larger sizes
_LIVE_COPIES = 16  # of the largest tensor: inputs, outputs, cotangents and gradients, with spares


class Benchmark:
    """`seconds` is roughly the time spent on each measurement."""

    def __init__(
        self,
        settings: Settings,
        sizes: Sequence[int],
        seconds: float,
        sampler: Sampler,
        on_result: Callable[[Result], None],
    ) -> None:
        self.results: list[Result] = []  # all "skipped": nothing is judged here
        self._settings, self._sizes, self._seconds = settings, sorted(set(sizes)), seconds
        self._sampler, self._on_result = sampler, on_result

    # These wrappers run inside those of the recording supervisor, and so take its place.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self._intercepting(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        with self._intercepting(collector):
            return (yield)

    @contextmanager
    def _intercepting(self, node: pytest.Item | pytest.Collector) -> Iterator[None]:
        self._node = node
        self._calls: Counter[tuple[str, str, str]] = Counter()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trials, "supervisor", lambda offered: list(map(self._serve, offered)))
            yield

    def _serve(self, trial: Trial) -> Result:
        operator = trial.operator
        self._calls[trial.counted_as] += 1
        test = "" if self._node.nodeid.startswith(CATALOGUE_NODE) else self._node.nodeid
        result = Result(*trial.cell, "skipped", formula=operator.formula, family=operator.family)
        result.source = source_name(test, self._calls[trial.counted_as])
        if self._is_wanted(trial, in_catalogue=not test):
            self._time_sizes(trial, result)
            self.results.append(result)
            self._on_result(result)
        return replace(result, verdict="pass")  # never recorded; lets the test reach its next call

    def _is_wanted(self, trial: Trial, in_catalogue: bool) -> bool:
        dtype, offered = dtype_name(trial.dtype), list(map(dtype_name, trial.operator.dtypes))
        usual = "float32" if "float32" in offered else offered[0]
        if in_catalogue and not self._settings.dtypes and dtype != usual:
            return False
        return self._settings.selects(trial.device, dtype) and is_available(trial.device)

    def _time_sizes(self, trial: Trial, result: Result) -> None:
        budget = self._settings.memory_budget or DEFAULT_MEMORY_BUDGET
        sizer = Sizer(trial.operator, trial.device, trial.dtype)
        (cell,) = by_cell([result])
        for size in self._sizes:
            try:
                if size * trial.dtype.itemsize * _LIVE_COPIES > budget:
                    raise NotTimed("over the memory budget; see --memory-budget")
                if any(map(_is_slow, result.timings)):
                    raise NotTimed(f"a smaller size took over {_SLOWEST_ROUND:g} s")
                with workloads(sizer, size) as ready:
                    if all(timing.elements != ready[0].elements for timing in result.timings):
                        result.timings += [self._time(str(cell), workload) for workload in ready]
            except Exception as error:  # running out of memory must not cost the smaller sizes
                reason = error if isinstance(error, NotTimed) else one_line(error)
                result.notes.append(f"{NOT_TIMED} at {size:,} elements: {reason}")
                if not is_available(trial.device):
                    self._node.session.shouldstop = f"{cell} left its device unusable"
                    return

    def _time(self, title: str, workload: Workload) -> Timing:
        rounds = round(self._seconds / sum(workload.time_round()))
        rounds = min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS)
        group, subject = f"{title}  {workload.elements}", workload.subject
        steps = [Step(f"{group} forward", subject, workload.prepare_forward, workload.forward)]
        if workload.has_backward:
            steps.append(
                Step(f"{group} backward", subject, workload.prepare_backward, workload.backward)
            )
        samples = self._sampler.sample(steps, rounds)
        forward, backward = samples[0], samples[1] if workload.has_backward else []
        timing = workload.timing(forward, backward, peak_bytes(workload))
        workload.release()
        return timing


def _is_slow(timing: Timing) -> bool:
    return timing.forward_seconds + (timing.backward_seconds or 0) > _SLOWEST_ROUND
