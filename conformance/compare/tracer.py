"""Tracing one process of a command, with the audit's hooks, up to where an audit would stop."""

import atexit
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from conformance.audit.callers import Callers
from conformance.audit.gradient_log import GradientLog
from conformance.audit.optimizers import after_calls, around_clipping, around_steps
from conformance.audit.parameters import Leaves
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import piece_of, sample_of_piece
from conformance.audit.self_tests import require_audit_interfaces
from conformance.audit.step_records import BEFORE_RECORDING, read_back
from conformance.audit.stopping import WANTED_STEPS, end_process, has_seen_enough
from conformance.compare.module_events import ModuleEvents
from conformance.compare.perturbation import Perturbation
from conformance.compare.startup import STARTED, VARIABLE, Orders
from conformance.compare.traces import SUFFIX, InitialWeights, ParameterStep, Trace
from conformance.devices import device_among, hardware_name
from conformance.dtypes import REAL, roundoff
from conformance.execution import graph
from conformance.execution.collectives import world_size
from conformance.execution.dispatch import is_tracing, noting_compiled_calls
from conformance.execution.isolation import seed_generators
from conformance.execution.launches.emulation import emulate_cuda
from conformance.execution.launches.hooks import watch_launches

_CHECKPOINT_OPTIONS = (
    "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop"
)


class Tracer:
    """The hooks of one process, and its trace."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._trace, self._errors = orders, Trace(), RecordingErrors()
        self._callers = Callers(None)
        self._log = GradientLog(Leaves(self._callers), self._errors)
        self._perturbation = Perturbation(orders.perturbation) if orders.perturbation else None
        self._modules = ModuleEvents(
            self._trace, self._callers, self._log.leaves, self._errors, self._perturbation
        )
        self._hooks = ExitStack()  # they are never removed
        self._stepping: dict[tuple[str, int], torch.Tensor] = {}

    def start(self) -> None:
        orders = self._orders
        Path(orders.folder, STARTED).touch()
        require_audit_interfaces()
        if orders.emulates_cuda:
            emulate_cuda()
        watch_launches()
        seed_generators(orders.seed % 2**32, "cpu")
        torch.manual_seed(orders.seed)
        hooks: list[Any] = [
            self._callers.watching(self._on_root),
            mock.patch.object(nn.Module, "_call_impl", self._modules.wrapped(nn.Module._call_impl)),
            graph.around_backwards(self._run_backward),
            after_calls(Optimizer, "__init__", self._log.add_optimizer),
            around_steps(self._on_gradients, self._on_update),
            around_clipping(self._log.clip),
            noting_compiled_calls(self._note_compiled_call),
        ]
        if not orders.compiles:
            hooks.append(torch.compiler.set_stance("force_eager"))
        if not orders.checkpoints:
            hooks.append(mock.patch("torch.utils.checkpoint.checkpoint", self._without_checkpoint))
        for hook in hooks:
            self._hooks.enter_context(hook)
        atexit.register(self._write)  # for a script that ends sooner

    def _note_compiled_call(self) -> None:
        if self._orders.compiles and not self._trace.is_compiled:
            # Otherwise compiled dropout would draw other masks than eager dropout.
            import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
        self._trace.is_compiled = self._orders.compiles
        self._trace.is_altered |= not self._orders.compiles

    def _without_checkpoint(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._trace.is_altered = True
        options = _CHECKPOINT_OPTIONS.split()
        return function(
            *args, **{key: value for key, value in kwargs.items() if key not in options}
        )

    def _on_root(self, root: nn.Module, *_: Any) -> None:
        """Perturb a model's weights, from its call until the next step of an optimizer."""
        if self._perturbation:
            with self._errors.caught():
                for parameter in filter(_can_compare, nn.Module.parameters(root)):
                    self._perturbation.move(parameter)

    def _run_backward(self, backward: graph.Backward) -> Any:
        if is_tracing() or not backward.accumulates:
            return backward.run()
        with ExitStack() as hooks:
            with self._errors.caught():
                self._callers.include_uncalled()
                record = self._log.running or hooks.enter_context(self._log.during_backward())
                for node in filter(graph.is_accumulator, graph.nodes_behind(backward.roots)):
                    self._log.watch(node, record, hooks)
            result = backward.run()
        self._stop_if_due()
        return result

    def _on_gradients(self, optimizer: Optimizer) -> None:
        trace, log = self._trace, self._log
        with self._errors.caught():
            if self._perturbation:
                self._perturbation.restore()
            if not log.record.step_count:
                self._note_start()
            log.add_optimizer(optimizer)
            log.record.step_count += 1
            for leaf, tensor in log.trained(optimizer).items():
                history = log.take_history(leaf, tensor)
                trace.held.add(leaf.name)
                if leaf.steps >= WANTED_STEPS or not (history.piece and _can_compare(tensor)):
                    continue
                for dtype in history.dtypes:
                    self._modules.note_dtype(dtype)
                addends = [v for k, v in history.produced.items() if k != BEFORE_RECORDING]
                received, gradient = history.received, _sample_of_gradient(tensor)
                # A fused optimizer unscales the gradients itself.
                if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                    received, gradient = (
                        None if each is None else each / scale for each in (received, gradient)
                    )
                # A closure is called again after the weights have moved, so its first call counts.
                if (key := (leaf.name, leaf.steps)) not in self._stepping:
                    self._stepping[key] = tensor
                    trace.parameters[key] = ParameterStep(
                        len(trace.events),
                        leaf.arrival,
                        history.piece.ranks,
                        roundoff(tensor.dtype),
                        sum(addends) if addends else None,
                        history.clippings[0].before if history.clippings else received,
                        received,
                        sample_of_piece(tensor),
                        gradient,
                    )

    def _note_start(self) -> None:
        trace = self._trace
        if world_size() > 1:
            trace.rank, trace.ranks = dist.get_rank(), world_size()
        trace.backwards = self._log.record.backward_count
        seen: set[int] = set()
        for module, caller in self._callers.known():
            for key, tensor in vars(module)["_parameters"].items():
                if tensor is not None and id(tensor) not in seen and _can_compare(tensor):
                    seen.add(id(tensor))
                    piece: Any = piece_of(tensor)
                    weights = InitialWeights(
                        tuple(tensor.shape), piece.ranks, sample_of_piece(tensor)
                    )
                    trace.initial[caller.name(key)] = weights
                    trace.device = device_among([tensor])

    def _on_update(self, optimizer: Optimizer) -> None:
        with self._errors.caught():
            stepping, self._stepping = self._stepping, {}
            for key, tensor in stepping.items():
                step = self._trace.parameters[key]
                step.update = sample_of_piece(tensor) - step.weights
            self._log.count_update(optimizer)
        self._stop_if_due()

    def _stop_if_due(self) -> None:
        if not graph.running_node():
            is_due = False
            with self._errors.caught():
                is_due = has_seen_enough(self._log, self._log.record.backward_count)
            if is_due:
                self._trace.is_stopped = True
                self._write()
                self._wait_to_be_killed()

    def _write(self) -> None:
        trace = self._trace
        trace.errors = list(self._errors.messages)
        if self._log.record.backward_count or trace.parameters:  # a launcher has neither
            trace.hardware = hardware_name(trace.device)
            draft = Path(self._orders.folder, str(os.getpid()))
            draft.write_bytes(pickle.dumps(read_back(trace)))
            draft.replace(draft.with_suffix(SUFFIX))

    def _wait_to_be_killed(self) -> NoReturn:
        """Run no more of the script. If this rank left now, a launcher might stop the others."""
        try:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            while psutil.pid_exists(self._orders.supervisor):
                time.sleep(0.5)
        finally:
            end_process(0)


def start_as_ordered() -> None:
    Tracer(Orders(*json.loads(os.environ[VARIABLE]))).start()


def _sample_of_gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    gradient = tensor.grad
    is_readable = gradient is not None and not gradient.is_sparse and _can_compare(gradient)
    return sample_of_piece(gradient) if is_readable else None


def _can_compare(tensor: torch.Tensor) -> bool:
    return tensor.dtype in REAL and tensor.numel() > 0 and piece_of(tensor) is not None
