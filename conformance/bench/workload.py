"""One kernel on one case, cut into the steps that a timer needs."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from conformance.bench.sizes import Sizer
from conformance.boundary import Raised, Stage, users_code
from conformance.errors import one_line
from conformance.execution.function import snapshot
from conformance.execution.isolation import isolated
from conformance.execution.torch_function import STYLES, TorchFunction
from conformance.generator.case import Case
from conformance.results import Timing
from conformance.trees import Tensors, output_tensors


class Workload:
    """Every round gets fresh copies, since a kernel may overwrite or free what it is given.

    Only `forward` and `backward` are meant to be timed. Both wait for the device.
    """

    def __init__(self, subject: str, function: TorchFunction, case: Case, stack: ExitStack) -> None:
        self.subject = subject
        self.device = case.call.draw.device
        self._function, self._case = function, case
        self._round = stack.enter_context(ExitStack())
        self._synchronize = partial(torch.get_device_module(self.device).synchronize, self.device)
        self._cotangents: Tensors = {}
        # The first round is a warm-up too: it compiles, tunes and fills caches.
        self.prepare_forward()
        with users_code(Stage.FORWARD, self.device):
            self.forward()
        outputs = output_tensors(self._returned)
        self.elements = max([case.call.largest, *(each.numel() for each in outputs.values())])
        tracked = {name: each for name, each in outputs.items() if each.requires_grad}
        self._cotangents = case.with_cotangents(tracked).cotangents
        self.time_round()

    @property
    def has_backward(self) -> bool:
        return bool(self._cotangents)

    def prepare_forward(self) -> None:
        self.release()
        self._seeds = snapshot(self._cotangents)
        self._pullback = self._function.prepare(snapshot(self._case.inputs), self._case.wrt)
        self._round.enter_context(self._function.installed(self._pullback.arguments))
        self._call = self._function.bind(self._pullback.arguments)
        self._synchronize()

    def forward(self) -> None:
        self._returned: Any = self._call()
        self._synchronize()

    def prepare_backward(self) -> None:
        self.prepare_forward()
        self.forward()
        self.collect_outputs()

    def collect_outputs(self) -> None:
        self._pullback.outputs = output_tensors(self._returned)

    def backward(self) -> None:
        self._gradients: Any = self._pullback(self._seeds)  # kept, so freeing is not timed
        self._synchronize()

    def release(self) -> None:
        """Give the modules their own parameters back, and free the last round's results."""
        self._round.close()
        self._returned = self._gradients = None

    def time_round(self) -> tuple[float, float]:
        self.prepare_forward()
        forward = _seconds(self.forward)
        self.collect_outputs()
        backward = _seconds(self.backward)
        self.release()
        return forward, backward

    def timing(
        self, forward: Sequence[float], backward: Sequence[float], peak_bytes: int | None = None
    ) -> Timing:
        """The medians of these samples, and the larger of their spreads."""
        phases = [forward, backward] if self.has_backward else [forward]
        quartiles = [statistics.quantiles(samples, method="inclusive") for samples in phases]
        return Timing(
            self.subject,
            self.elements,
            forward_seconds=quartiles[0][1],
            backward_seconds=quartiles[1][1] if self.has_backward else None,
            spread=max((high - low) / median for low, median, high in quartiles),
            peak_bytes=peak_bytes,
        )


def _seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


class NotTimed(Exception):
    """The domain has no call of this size, or the kernel refuses it."""


@contextmanager
def workloads(sizer: Sizer, elements: int) -> Iterator[list[Workload]]:
    """The warmed-up kernel, and then its stock torch twin if it has one that takes this call."""
    operator = sizer.operator
    with isolated(sizer.device, operator.modules.values()), ExitStack() as stack:
        case = sizer.case(elements)
        if case is None:
            raise NotTimed("the domain has no call of about this size")
        ready = [_warm_up("kernel", operator.implementation, case, stack)]
        if operator.framework:
            with suppress(NotTimed):  # torch lacks some dtypes; the kernel's own time still stands
                ready.append(_warm_up("torch", operator.framework, case, stack))
        yield ready


def _warm_up(subject: str, fn: Callable[..., Any], case: Case, stack: ExitStack) -> Workload:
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
