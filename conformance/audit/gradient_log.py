"""Recording what each backward gives each parameter, and what its optimizer then receives."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from conformance.audit.callers import users_line
from conformance.audit.optimizers import parameters_of
from conformance.audit.parameters import Leaf, Leaves
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import local_part, piece_of, sketch
from conformance.audit.step_records import (
    BEFORE_RECORDING,
    BackwardRecord,
    Clipping,
    GradientRecord,
    RankRecord,
    StepRecord,
    read_back,
)
from conformance.execution.collectives import world_size
from conformance.execution.dispatch import never_compiled
from conformance.explain.location import place_of

WANTED_STEPS = 2  # of each optimizer, after which a script is stopped
_WANTED_BACKWARDS = 4  # if it has none
_STEPS_TO_WAIT, BACKWARDS_TO_WAIT = 16, 256  # an optimizer may never step, or only late in the run
MOST_STEPS = 8  # of one optimizer, that are kept
_MOST_GRADIENTS = 2**15  # in all the steps that are kept
_MOST_BACKWARDS = 1024  # that are remembered
_MOST_ADDENDS = 64  # of one gradient; the oldest are added up


class GradientLog:
    """One rank's record of its gradients, and the hooks that add to it."""

    def __init__(self, leaves: Leaves, errors: RecordingErrors) -> None:
        self.record, self.leaves, self._errors = RankRecord(), leaves, errors
        self.running: BackwardRecord | None = None
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # number
        self._step_counts: Counter[int] = Counter()  # by that number
        self._optimizer_count = self._kept_gradients = self._arrivals = 0
        self._idle_optimizers: list[Optimizer] = []
        self._hooked: set[Any] = set()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self._optimizer_count += 1
            self.optimizers[optimizer] = self._optimizer_count

    def trained(self, optimizer: Optimizer) -> dict[Leaf, torch.Tensor]:
        """Return those of an optimizer's parameters that are not frozen."""
        tensors = [tensor for tensor in parameters_of(optimizer) if tensor.requires_grad]
        return {self.leaves.of(tensor, is_trained=True): tensor for tensor in tensors}

    @contextmanager
    def during_backward(self) -> Iterator[BackwardRecord]:
        record = self.record
        self.running = backward = BackwardRecord(record.backward_count, users_line())
        record.backwards[backward.number] = backward
        record.backwards.pop(record.backward_count - _MOST_BACKWARDS, None)
        record.backward_count += 1
        # An optimizer that never steps would otherwise be gone when the script has ended.
        self._idle_optimizers = [] if record.step_count else list(self.optimizers)
        try:
            yield backward
        finally:
            self.running = None

    def watch(self, accumulator: Any, backward: BackwardRecord, hooks: ExitStack) -> None:
        """Record what this node adds to its leaf's `.grad`, until `hooks` is closed."""
        if accumulator in self._hooked:  # the backward of a checkpoint has come upon it again
            return
        self._hooked.add(accumulator)
        hooks.callback(self._hooked.remove, accumulator)
        tensor = accumulator.variable
        leaf, unhooked = self.leaves.of(tensor), list[Any]()
        if leaf.name and not (leaf.arrival or leaf.steps) and tensor.grad is not None:
            self._add(leaf, BEFORE_RECORDING, tensor.grad, sketch(tensor.grad))
        if others := tensor._backward_hooks:
            leaf.gradient.hook = place_of(next(iter(others.values())))
            hooks.enter_context(tensor.register_hook(partial(self._before_hooks, unhooked)))
            for key in list(others)[:-1]:  # so that ours comes first
                others[key] = others.pop(key)
        on_gradient = partial(self._on_gradient, leaf, backward, unhooked)
        hooks.enter_context(accumulator.register_prehook(on_gradient))

    @never_compiled
    def _before_hooks(self, unhooked: list[Any], gradient: torch.Tensor | None) -> None:
        with self._errors.caught():
            unhooked[:] = [] if gradient is None else [sketch(gradient)]

    @never_compiled
    def _on_gradient(
        self, leaf: Leaf, backward: BackwardRecord, unhooked: list[Any], gradients: Any
    ) -> None:
        with self._errors.caught():
            if (gradient := gradients[0]) is not None:
                sketched = unhooked.pop() if unhooked else sketch(gradient)
                self._add(leaf, backward.number, gradient, sketched)
                backward.reached |= {leaf.name} - {""}

    def _add(self, leaf: Leaf, number: int, gradient: torch.Tensor, sketched: Any) -> None:
        self._arrivals += 1
        history, leaf.arrival = leaf.gradient, leaf.arrival or self._arrivals
        produced = history.produced
        history.dtypes.add(gradient.dtype)
        if sketched is None or (history.size and history.size != gradient.numel()):
            history.piece = None
            return
        history.size = gradient.numel()
        produced[number] = produced[number] + sketched if number in produced else sketched
        if len(produced) > _MOST_ADDENDS:
            oldest, following = list(produced)[:2]
            produced[following] = produced[following] + produced.pop(oldest)

    def clip(self, tensors: list[Any], run: Callable[[], Any]) -> Any:
        """Run one of torch's clipping functions, and record what it does to each gradient."""
        before: dict[Leaf, Any] = {}
        with self._errors.caught():
            with_gradient = (tensor for tensor in tensors if tensor.grad is not None)
            before = {
                self.leaves.of(each): (each.grad, sketch(each.grad)) for each in with_gradient
            }
        result = run()
        with self._errors.caught():
            for leaf, (gradient, sketched) in before.items():
                clippings = leaf.gradient.clippings
                if sketched is not None and len(clippings) < _MOST_ADDENDS:
                    clippings.append(Clipping(sketched, sketch(gradient), self._latest))
        return result

    def note_write(self, leaf: Leaf) -> None:
        """Note that the running line sets a leaf's gradient, or changes it in place."""
        if leaf.gradient.produced:
            leaf.gradient.writes.setdefault(users_line(), self._latest)

    def note_read(self, leaf: Leaf) -> None:
        """Note that the gradient of an input is being read, which is a use of its backwards."""
        for number in () if leaf.name else leaf.gradient.produced:
            if backward := self.record.backwards.get(number):
                backward.is_read = True

    @property
    def _latest(self) -> int:
        return self.record.backward_count - 1

    def begin_step(self, optimizer: Optimizer) -> dict[Leaf, torch.Tensor]:
        """Count a step of an optimizer, and return the parameters that it trains."""
        self.add_optimizer(optimizer)
        trained = self.trained(optimizer)
        self.record.step_count += 1
        self.record.held.update(leaf.name for leaf in trained)
        return trained

    def add_step(self, optimizer: Optimizer) -> None:
        """Record the gradients that an optimizer is about to use."""
        trained = self.begin_step(optimizer)
        record, number = self.record, self.optimizers[optimizer]
        count = self._step_counts[number]
        self._step_counts[number] += 1
        is_kept = count < MOST_STEPS and self._kept_gradients < _MOST_GRADIENTS
        step = StepRecord(number, users_line(), self._latest, {}, {})
        step.scale = getattr(optimizer, "grad_scale", None)
        step.overflows = getattr(optimizer, "found_inf", None)
        for leaf, tensor in trained.items():
            for earlier in leaf.gradient.produced.keys() & record.backwards.keys():
                step.backwards[earlier] = record.backwards[earlier]
            if is_kept:
                step.gradients[leaf.name] = history = self.take_history(leaf, tensor)
                if not count and world_size() > 1 and history.piece:
                    local = local_part(tensor).real
                    history.weights = sketch(tensor)
                    history.extremes = torch.stack(local.aminmax()) if local.numel() else None
            else:
                leaf.gradient = GradientRecord()
        self._kept_gradients += len(step.gradients)
        if is_kept:
            record.steps.append(step)
        for backward in step.backwards.values():
            backward.is_read |= not is_kept  # nothing more is asked of it

    def take_history(self, leaf: Leaf, tensor: torch.Tensor) -> GradientRecord:
        """Return a gradient's history up to what an optimizer now finds, and begin a new one."""
        history, leaf.gradient = leaf.gradient, GradientRecord()
        if history.size not in (0, tensor.numel()):  # it is a part of a flat buffer
            history.piece = None
        history.size = tensor.numel()
        if (gradient := tensor.grad) is not None:
            history.received = sketch(gradient)
            history.dtypes.add(gradient.dtype)
        history.piece = history.piece and piece_of(tensor if gradient is None else gradient)
        return history

    def count_update(self, optimizer: Optimizer) -> None:
        """Count a step for each parameter, unless a loss scaler has had the optimizer skip it."""
        if not getattr(optimizer, "found_inf", None):
            for leaf in self.trained(optimizer):
                leaf.steps += 1

    def has_seen_enough(self, backwards: int) -> bool:
        """Return whether each optimizer has stepped twice, or else there is no use in waiting."""
        steps = []
        with self._errors.caught():
            steps = [leaf.steps for each in list(self.optimizers) for leaf in self.trained(each)]
        if not steps:
            return backwards >= _WANTED_BACKWARDS
        has_waited = max(steps) >= _STEPS_TO_WAIT or backwards >= BACKWARDS_TO_WAIT
        return min(steps) >= WANTED_STEPS or has_waited

    def finished(self) -> RankRecord:
        record = self.record
        for optimizer in self.optimizers:
            record.held.update(leaf.name for leaf in self.trained(optimizer))
        self._idle_optimizers = []
        named = self.leaves.named
        record.pending = {leaf.name: leaf.gradient for leaf in named if leaf.gradient.produced}
        return read_back(record)
