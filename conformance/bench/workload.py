"""Measuring the time and the memory of one kernel's forward and backward, on one case."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.profiler import profile

from conformance.bench.scaling import CaseScaler
from conformance.boundary import Raised, Stage, users_code
from conformance.devices import cache_bytes
from conformance.errors import one_line
from conformance.execution.function import snapshot
from conformance.execution.isolation import isolated
from conformance.execution.torch_function import STYLES, TorchFunction
from conformance.generator.case import Case
from conformance.results import Timing
from conformance.trees import Tensors, output_tensors

PAST_CACHE = 4  # times a device's cache, which then holds nothing of use
_WARM_UP_ROUNDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5, 500


class Workload:
    """One kernel on one case, and the times that its rounds have taken.

    Every round gets fresh copies, since a kernel may overwrite or free what it is given. Only
    `forward` and `backward` are timed.
    """

    def __init__(self, subject: str, function: TorchFunction, case: Case, stack: ExitStack) -> None:
        self.subject = subject
        self.device = case.call.draw.device
        self._function, self._case = function, case
        self._round = stack.enter_context(ExitStack())
        self._seconds = _seconds_on_cpu if self.device == "cpu" else _DeviceTimer(self.device)
        self._cotangents: Tensors = {}
        # The first round is a warm-up too: it compiles, tunes and fills caches.
        self.prepare_forward()
        with users_code(Stage.FORWARD, self.device):
            self.forward()
        outputs = output_tensors(self._returned)
        self.elements = max([case.call.largest, *(output.numel() for output in outputs.values())])
        tracked = {name: output for name, output in outputs.items() if output.requires_grad}
        self._cotangents = case.with_cotangents(tracked).cotangents
        self.samples: dict[str, list[float]] = {}  # seconds, for "forward" and any "backward"
        # The least that each must read and write, if it reads all that it is given.
        self._forward_bytes = _bytes_in([*case.inputs.values(), *outputs.values()])
        gradients = [case.inputs[name] for name in case.wrt]
        self._backward_bytes = _bytes_in([*self._cotangents.values(), *gradients])
        self.run_round()

    def prepare_forward(self) -> None:
        self.release()
        self._cotangent_copies = snapshot(self._cotangents)
        self._pullback = self._function.prepare(snapshot(self._case.inputs), self._case.wrt)
        self._pullback.device = "cpu"  # or it would end by waiting, within the timed span
        self._round.enter_context(self._function.installed(self._pullback.arguments))
        self._call = self._function.bind(self._pullback.arguments)

    def forward(self) -> None:
        self._returned: Any = self._call()

    def collect_outputs(self) -> None:
        self._pullback.outputs = output_tensors(self._returned)

    def backward(self) -> None:
        # The gradients are kept, so that freeing them is not timed.
        self._gradients: Any = self._pullback(self._cotangent_copies)

    def release(self) -> None:
        """Give the modules their own parameters back, and free the last round's results."""
        self._round.close()
        self._returned = self._gradients = None

    def run_round(self, is_timed: bool = False) -> None:
        self.prepare_forward()
        with _without_collection():
            forward_seconds = self._seconds(self.forward)
            self.collect_outputs()
            backward_seconds = self._seconds(self.backward)
        self.release()
        if is_timed:
            self.samples.setdefault("forward", []).append(forward_seconds)
            if self._cotangents:
                self.samples.setdefault("backward", []).append(backward_seconds)

    def timing(self, with_peak: bool) -> Timing:
        """Return the medians of the samples, the larger of their spreads, and perhaps the peak."""
        medians, spreads = {}, []
        for phase, seconds in self.samples.items():
            low, medians[phase], high = statistics.quantiles(seconds, method="inclusive")
            spreads.append((high - low) / medians[phase])
        forward, backward = medians["forward"], medians.get("backward")
        timing = Timing(self.subject, self.elements, forward, backward, max(spreads))
        timing.peak_bytes = peak_bytes(self) if with_peak else None
        timing.forward_bytes = self._forward_bytes
        timing.backward_bytes = self._backward_bytes if backward else None
        return timing


def time_rounds(sides: Sequence[Workload], seconds: float) -> None:
    """Take samples for about `seconds`, in turns, so that a busy moment slows all sides alike."""
    for side in [*sides] * _WARM_UP_ROUNDS:
        side.run_round()
    deadline = time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() >= deadline:
            break
        for side in sides:
            side.run_round(is_timed=True)


def _bytes_in(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _seconds_on_cpu(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


class _DeviceTimer:
    """A timer that uses an accelerator's own events, and first clears its cache.

    Triton's `do_bench` does the same, but repeats one call, and ours needs new inputs each time.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._filler = torch.empty(
            PAST_CACHE * cache_bytes(device), dtype=torch.int8, device=device
        )

    def __call__(self, step: Callable[[], None]) -> float:
        start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        self._filler.zero_()
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000


@contextmanager
def _without_collection() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class NotTimed(Exception):
    """The domain has no call of this size, or the kernel refuses it."""


@contextmanager
def workloads(scaler: CaseScaler, elements: int) -> Iterator[list[Workload]]:
    """Yield a list of the kernel's workload, and its reference's if that takes the call."""
    operator = scaler.operator
    with isolated(scaler.device, operator.modules.values()), ExitStack() as stack:
        case = scaler.case(elements)
        if case is None:
            raise NotTimed("the domain has no call of about this size")
        sides = [_warm_up("kernel", operator.implementation, case, stack)]
        if operator.framework:
            with suppress(NotTimed):  # torch lacks some dtypes; the kernel's own time still stands
                sides.append(_warm_up("torch", operator.framework, case, stack))
        yield sides


def _warm_up(subject: str, fn: Callable[..., Any], case: Case, stack: ExitStack) -> Workload:
    """Return a workload in the first calling style that the function accepts."""
    errors = []
    # Leaves come first: making an argument writable adds a step to the backward.
    for style in sorted(STYLES, key=lambda style: not style.leaves):
        with ExitStack() as attempt:
            try:
                workload = Workload(subject, TorchFunction(fn, case.call, style), case, attempt)
            except Raised as raised:
                errors.append(one_line(raised.error))
            else:
                stack.push(attempt.pop_all())
                return workload
    raise NotTimed(f"the {subject} raises {errors[0]}")


def peak_bytes(workload: Workload) -> int | None:
    """Return the most that a round holds beyond inputs and cotangents, if torch counts that."""

    def one_round() -> None:
        workload.forward()
        workload.collect_outputs()
        workload.backward()
        workload.release()

    workload.prepare_forward()
    device = torch.device(workload.device)
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
        # The CPU allocator keeps no total, but tells the profiler of each allocation and release.
        with profile(profile_memory=True) as profiler:
            one_round()
        assert profiler.kineto_results
        events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(accumulate((event.nbytes() for event in events), initial=0))
    allocator = torch.get_device_module(device)
    if not hasattr(allocator, "max_memory_allocated"):
        return None
    allocator.reset_peak_memory_stats(device)
    before = allocator.memory_allocated(device)
    one_round()
    return allocator.max_memory_allocated(device) - before
