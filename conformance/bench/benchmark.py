"""Timing kernels: each `check` call's for `gradconform bench`, and quickly after a run."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch
from tabulate import tabulate

from conformance.bench.scaling import CaseScaler
from conformance.bench.workload import PAST_CACHE, NotTimed, time_rounds, workloads
from conformance.catalogue import load_operators
from conformance.declaration.operator import Operator
from conformance.devices import cache_bytes, is_available
from conformance.dtypes import dtype_name, parse_dtype
from conformance.errors import one_line
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.reports.matrix import by_key
from conformance.reports.timing_tables import pair_up, timing_table
from conformance.results import Result, Run, Timing, plural
from conformance.runner.journal import source_name
from conformance.runner.provenance import describe_machine
from conformance.runner.supervisor import TrialReceiver
from conformance.runner.watchdog import Watchdog
from conformance.settings import Settings
from conformance.trial import Trial

_TIMED_BY, _NOT_TIMED = "Timed by", "Not timed"  # they begin notes
_SIZES = (2**8, 2**12, 2**16, 2**20)  # the timings after a run take the first few, on the CPU
_SLOWEST_ROUND = 2.0  # seconds; a kernel that takes longer is not tried at larger sizes
_LIVE_COPIES = 16  # of the largest tensor: inputs, outputs, cotangents and gradients, with spares


@dataclass
class Measurements:
    """What timing one kernel at several sizes has given."""

    timings: list[Timing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # one for each size that was left out
    rounds: dict[tuple[str, str], list[float]] = field(default_factory=dict)  # by call and subject


def time_operator(
    operator: Operator,
    device: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    seconds: float = 0.012,
    memory_budget: float = math.inf,
    with_peaks: bool = False,
) -> Measurements:
    """Time the kernel and its reference for about `seconds` at each size, from the smallest."""
    scaler, measured = CaseScaler(operator, device, dtype), Measurements()
    for size in sizes:
        try:
            if size * dtype.itemsize * _LIVE_COPIES > memory_budget:
                raise NotTimed("over the memory budget; see --memory-budget")
            if any(map(_is_slow, measured.timings)):
                raise NotTimed(f"a smaller size took over {_SLOWEST_ROUND:g} s")
            with workloads(scaler, size) as sides:
                if any(timing.elements == sides[0].elements for timing in measured.timings):
                    continue  # a smaller size has led to the same call
                time_rounds(sides, seconds)
                measured.timings += [side.timing(with_peaks) for side in sides]
            for side in sides:
                for phase, rounds in side.samples.items():
                    measured.rounds[f"{side.elements} {phase}", side.subject] = rounds
        except Exception as error:  # running out of memory must not cost the smaller sizes
            reason = error if isinstance(error, NotTimed) else one_line(error)
            measured.notes.append(f"{_NOT_TIMED} at {size:,} elements: {reason}")
            if not is_available(device):
                break
    return measured


class Benchmark(TrialReceiver):
    """The plugin that times each kernel at several sizes, for about `seconds` at each.

    It is registered before the `Supervisor`, so its hooks run inside those, and it gets the trials.
    """

    def __init__(self, settings: Settings, sizes: Sequence[int], seconds: float) -> None:
        self.results: list[Result] = []  # all "skipped": nothing is judged here
        self._settings, self._sizes, self._seconds = settings, sorted(set(sizes)), seconds
        self._rounds: dict[tuple[str, str], list[float]] = {}  # seconds, by title and subject

    def run_trials(self, trials: list[Trial]) -> list[Result]:
        for trial in trials:
            self._call_counts[trial.counted_as] += 1
            if self._is_wanted(trial):
                self.results.append(self._time(trial))
        # These passes are never recorded. They let the test reach its next call.
        return [trial.blank_result("pass") for trial in trials]

    def _is_wanted(self, trial: Trial) -> bool:
        _, device, dtype = trial.cell
        if not self._test and not self._settings.dtypes:  # the catalogue is timed in one dtype
            if dtype != _timed_dtype(trial.operator, self._settings):
                return False
        return self._settings.selects(device, dtype) and is_available(device)

    def _time(self, trial: Trial) -> Result:
        device, dtype = trial.device, trial.dtype
        sizes = self._sizes or default_sizes(device, dtype)
        budget = self._settings.memory_budget or DEFAULT_MEMORY_BUDGET
        measured = time_operator(
            trial.operator, device, dtype, sizes, self._seconds, budget, with_peaks=True
        )
        source = source_name(self._test, self._call_counts[trial.counted_as])
        result = replace(trial.blank_result("skipped"), source=source, allow=[])
        result.timings, result.notes = measured.timings, measured.notes
        (key,) = by_key([result])
        for (call, subject), rounds in measured.rounds.items():
            self._rounds[f"{key}  {call}", subject] = rounds
        if not is_available(device):
            self._node.session.shouldstop = f"{key} left its device unusable"
        print(key)
        if result.timings:
            headers, rows = timing_table(pair_up(result.timings))
            print(tabulate(rows, headers, stralign="right", disable_numparse=True))
        print(*result.notes, "", sep="\n", flush=True)
        return result

    def rounds_as_json(self) -> str:
        """Return every timed round, in the format that `pytest-benchmark compare` reads."""
        from pytest_benchmark.plugin import pytest_benchmark_generate_machine_info
        from pytest_benchmark.utils import get_commit_info

        document = {
            "machine_info": pytest_benchmark_generate_machine_info(),
            "commit_info": get_commit_info(),
            "benchmarks": [_json_entry(*key, seconds) for key, seconds in self._rounds.items()],
            "datetime": datetime.now(UTC).isoformat(),
            "version": version("pytest-benchmark"),
        }
        return json.dumps(document, indent=4)


def default_sizes(device: str, dtype: torch.dtype, most_on_cpu: int = len(_SIZES)) -> list[int]:
    """Return the sizes to time. On an accelerator, the last is several times its cache."""
    if device == "cpu":
        return list(_SIZES[:most_on_cpu])
    last = 2 ** math.ceil(math.log2(PAST_CACHE * cache_bytes(device) / dtype.itemsize))
    return [*(size for size in _SIZES[1:] if size < last), last]


def _timed_dtype(operator: Operator, settings: Settings) -> str:
    """Return the dtype in which to time an operator. Every shard gets the same answer."""
    selected = [name for name in map(dtype_name, operator.dtypes) if settings.selects(dtype=name)]
    return "float32" if "float32" in selected else selected[0]


def _json_entry(group: str, subject: str, seconds: list[float]) -> dict[str, Any]:
    from pytest_benchmark.stats import Stats

    stats = Stats()
    stats.data = seconds
    return {
        "group": group,
        "name": f"{group} {subject}",
        "fullname": f"{group} {subject}",
        "params": None,
        "param": None,
        "extra_info": {},
        "options": {"disable_gc": True, "timer": "perf_counter"},
        "stats": stats.as_dict() | {"data": seconds, "iterations": 1},
    }


def _is_slow(timing: Timing) -> bool:
    return timing.forward_seconds + (timing.backward_seconds or 0) > _SLOWEST_ROUND


def with_timings(run: Run | None, timed: list[Result], command: str) -> Run:
    """Return the run, or a new one, with a benchmark's timings. Its verdicts are left alone."""
    machine = describe_machine({result.device for result in timed})
    run = run or Run(machine | {"command": command}, [])
    # The run may have been checked elsewhere, so each result says how it was timed.
    threads = plural(torch.get_num_threads(), "thread")
    provenance = f"`{command}`, with torch {machine['torch']}, {machine['hardware']}, {threads}"
    recorded = by_key(run.results)
    for key, new in by_key(timed).items():
        if key not in recorded:
            run.results.append(new)
        result = recorded.get(key, new)
        kept = [note for note in result.notes if not note.startswith((_TIMED_BY, _NOT_TIMED))]
        result.notes = [*kept, f"{_TIMED_BY} {provenance}.", *new.notes]
        result.timings = new.timings
    return run


def time_results(
    results: list[Result], settings: Settings, on_progress: Callable[[int, int], None]
) -> None:
    """Add quick timings to the catalogue's results, in one dtype for each operator and device."""
    operators = load_operators(settings.catalogues)
    due = [
        result for result in results if result.dtype == _timed_dtype(operators[result.op], settings)
    ]
    watchdog = Watchdog(settings.timeout, None)
    for done, result in enumerate(due, start=1):
        dtype = parse_dtype(result.dtype)
        sizes = default_sizes(result.device, dtype, 2 if settings.profile == "quick" else 3)
        watchdog.restart()
        try:
            measured = time_operator(operators[result.op], result.device, dtype, sizes)
        finally:
            watchdog.stop()
        result.timings = measured.timings
        if not result.timings:
            result.notes += measured.notes[:1]
        on_progress(done, len(due))
