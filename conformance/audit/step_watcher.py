"""Watching the step around the kernels: its operations, its backwards and its optimizers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from conformance.audit.callers import Callers
from conformance.audit.exchange import Exchange
from conformance.audit.gradient_log import GradientLog
from conformance.audit.operations import OperationWatcher
from conformance.audit.optimizers import after_calls, around_clipping, around_steps, parameters_of
from conformance.audit.parameters import Leaves
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import LateComparisons, is_readable
from conformance.audit.step_records import BackwardRecord, LostTerm, RankRecord
from conformance.devices import device_among, is_capturing
from conformance.execution import graph
from conformance.execution.collectives import has_ranks, world_size
from conformance.execution.dispatch import never_compiled


class StepWatcher:
    """All that has been seen of the step itself."""

    def __init__(self, callers: Callers, errors: RecordingErrors, late: LateComparisons) -> None:
        self.log = GradientLog(Leaves(callers), errors)
        self.operations = OperationWatcher(self.log, callers, errors, late)
        self.needed = 0  # the parameters on which some loss depends, as bits
        self.cuts: dict[str, int] = {}  # those that a line has cut off from a loss
        self.lost_terms: dict[LostTerm, None] = {}
        self.device, self.has_group, self.rank = "cpu", False, 0
        self.exchange: Exchange | None = None
        self.is_over = False  # the script has ended by itself
        self._errors = errors

    @contextmanager
    def active(self, on_update: Callable[[], None]) -> Iterator[None]:
        """Watch the block, apart from its torch calls, for which `operations` is the mode."""
        operations, record = self.operations, self.log.record

        def note_scaler(scaler: GradScaler) -> None:
            record.has_scaler |= scaler.is_enabled()

        with (
            after_calls(Optimizer, "__init__", self.log.add_optimizer),
            after_calls(GradScaler, "scale", note_scaler),
            around_steps(self._on_gradients, partial(self._on_update, on_update)),
            around_clipping(self._clip),
            operations.saved.through_hooks(lambda: not operations.is_paused),
        ):
            yield

    def is_watching(self, tensors: list[torch.Tensor]) -> bool:
        """Return whether a call belongs to the step, and its values can be read."""
        device = device_among(tensors)
        return not (self.operations.is_paused or device == "meta" or is_capturing(device))

    def _on_gradients(self, optimizer: Optimizer) -> None:
        if self.is_watching(parameters_of(optimizer)):
            with self._errors.caught():
                self.log.add_step(optimizer)
                if world_size() > 1:
                    self.exchange = self.exchange or Exchange()

    def _on_update(self, on_update: Callable[[], None], optimizer: Optimizer) -> None:
        if self.is_watching(parameters_of(optimizer)):
            with self._errors.caught():
                self.log.count_update(optimizer)
            on_update()

    def _clip(self, tensors: list[torch.Tensor], run: Callable[[], Any]) -> Any:
        if not self.is_watching(tensors):
            return run()
        with mock.patch.object(self.operations, "is_paused", True):
            return self.log.clip(tensors, run)

    def note_function(self, forward: graph.Forward, result: Any) -> None:
        """Note a Function's call, which no mode sees as a whole."""
        given = [each for each in forward.arguments if isinstance(each, torch.Tensor)]
        if self.is_watching(given):
            self.operations.saved.note_function(forward, result)
            self.operations.on_values_read(given)
            outputs = result if isinstance(result, tuple) else [result]
            self.operations.dependence.add_function(given, outputs)

    def run_backward(self, backward: graph.Backward, nodes: list[Any]) -> Any:
        """Run a backward through these nodes, with the hooks that record it."""
        is_nested = graph.running_node() is not None
        if not self.is_watching(backward.roots):
            return backward.run()
        with ExitStack() as hooks:
            with self._errors.caught():
                record = self.log.running if is_nested else None
                if is_nested:
                    self.operations.saved.compare_recomputed(backward.roots)
                elif backward.accumulates:
                    record = hooks.enter_context(self.log.during_backward())
                    self._note_losses(backward.roots, record)
                    hooks.callback(self._stack_totals, record)
                for node in nodes:
                    self.operations.saved.watch(node, hooks)
                    if record and backward.accumulates:
                        self._watch(node, record, hooks)
            return backward.run()

    def _note_losses(self, losses: list[torch.Tensor], record: BackwardRecord) -> None:
        """Note the parameters on which the roots of a backward depend."""
        self.device, self.has_group = device_among(losses), self.has_group or has_ranks()
        if world_size() > 1:
            self.rank = torch.distributed.get_rank()
        for loss in losses:
            self.operations.saved.note_nodes(loss.grad_fn, record.line)
            if lineage := self.operations.dependence.of(loss):
                self.needed |= lineage.parameters
                self.lost_terms |= dict.fromkeys(lineage.lost_terms)
                for line, bits in lineage.cuts.items():
                    self.cuts[line] = self.cuts.get(line, 0) | bits
        self._add_totals(record, "the loss itself", losses)

    def _watch(self, node: Any, record: BackwardRecord, hooks: ExitStack) -> None:
        if graph.is_accumulator(node):
            self.log.watch(node, record, hooks)
        elif line := self.operations.saved.line_of(node):
            source = f"the result of `{graph.node_name(node)}`, for the call at {line}"
            add_totals = partial(self._add_totals, record, source)
            hooks.enter_context(type(node).register_hook(node, add_totals))

    @never_compiled
    def _add_totals(self, record: BackwardRecord, source: str, tensors: Any, _: Any = None) -> None:
        with self._errors.caught():
            for tensor in tensors:
                if tensor is not None and tensor.is_floating_point() and is_readable(tensor):
                    # A sum of float16 would overflow, and its mean does not.
                    total = tensor.mean() if tensor.dtype == torch.float16 else tensor.sum()
                    record.totals.append(total.float().to(self.device, non_blocking=True))
                    record.sources.append(source)

    def _stack_totals(self, record: BackwardRecord) -> None:
        with self._errors.caught():
            record.totals = torch.stack(record.totals) if record.totals else None

    def finish(self) -> RankRecord:
        """Return this rank's record, which the other ranks are sent too."""
        record = self.log.finished()
        if self.exchange:
            self.exchange.post(record)
        return record
