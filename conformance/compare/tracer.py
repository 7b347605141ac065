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

from conformance.after_import import after_import
from conformance.audit.callers import Callers
from conformance.audit.gradient_log import WANTED_STEPS, GradientLog
from conformance.audit.optimizers import after_calls, around_clipping, around_steps
from conformance.audit.parameters import Leaf, Leaves
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import piece_of, sample_of_piece
from conformance.audit.self_tests import require_tracing_interfaces
from conformance.audit.sketch_arrays import Sketch
from conformance.audit.step_records import BEFORE_RECORDING, GradientRecord, read_back
from conformance.compare.module_events import ModuleEvents
from conformance.compare.perturbation import Perturbation
from conformance.compare.startup import STARTED, VARIABLE, TraceOptions
from conformance.compare.traces import SUFFIX, InitialWeights, ParameterStep, Trace
from conformance.devices import device_among, hardware_name
from conformance.dtypes import REAL, roundoff
from conformance.execution import graph
from conformance.execution.collectives import world_size
from conformance.execution.dispatch import is_tracing, noting_compiled_calls
from conformance.execution.isolation import seed_generators
from conformance.execution.launches.emulation import emulate_cuda
from conformance.execution.launches.hooks import watch_launches
from conformance.process_trees import end_process

_CHECKPOINT_OPTIONS = (
    "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop".split()
)


class Tracer:
    """The hooks of one process, and its trace."""

    def __init__(self, options: TraceOptions) -> None:
        self._options, self._trace, self._errors = options, Trace(), RecordingErrors()
        self._callers = Callers(None)
        self._log = GradientLog(Leaves(self._callers), self._errors)
        self._perturbation = Perturbation(options.perturbation) if options.perturbation else None
        self._modules = ModuleEvents(
            self._trace, self._callers, self._log.leaves, self._errors, self._perturbation
        )
        self._hooks = ExitStack()  # they are never removed
        self._stepping: dict[tuple[str, int], torch.Tensor] = {}

    def start(self) -> None:
        options = self._options
        Path(options.folder, STARTED).touch()
        require_tracing_interfaces()
        if options.emulates_cuda:
            emulate_cuda()
        watch_launches()
        seed_generators(options.seed % 2**32, "cpu")
        torch.manual_seed(options.seed)
        hooks: list[Any] = [
            self._callers.watching(self._on_root),
            mock.patch.object(nn.Module, "_call_impl", self._modules.wrapped(nn.Module._call_impl)),
            graph.around_backwards(self._run_backward),
            after_calls(Optimizer, "__init__", self._log.add_optimizer),
            around_steps(self._on_gradients, self._on_update),
            around_clipping(self._log.clip),
        ]
        if not options.checkpoints:
            hooks.append(mock.patch("torch.utils.checkpoint.checkpoint", self._without_checkpoint))
        for hook in hooks:
            self._hooks.enter_context(hook)
        after_import("torch._dynamo", self._watch_compiler)  # a launcher never imports it
        atexit.register(self._write)  # for a script that ends sooner

    def _watch_compiler(self) -> None:
        self._hooks.enter_context(noting_compiled_calls(self._note_compiled_call))
        if not self._options.compiles:
            self._hooks.enter_context(torch.compiler.set_stance("force_eager"))

    def _note_compiled_call(self) -> None:
        if self._options.compiles and not self._trace.is_compiled:
            # Otherwise compiled dropout would draw other masks than eager dropout.
            import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
        self._trace.is_compiled = self._options.compiles
        self._trace.is_altered |= not self._options.compiles

    def _without_checkpoint(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._trace.is_altered = True
        own = {key: value for key, value in kwargs.items() if key not in _CHECKPOINT_OPTIONS}
        return function(*args, **own)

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
        with self._errors.caught():
            if self._perturbation:
                self._perturbation.restore()
            if not self._log.record.step_count:
                self._note_start()
            for leaf, tensor in self._log.begin_step(optimizer).items():
                history, key = self._log.take_history(leaf, tensor), (leaf.name, leaf.steps)
                # A closure is called again after the weights have moved, so its first call counts.
                is_due = leaf.steps < WANTED_STEPS and key not in self._stepping
                if is_due and history.piece and _can_compare(tensor):
                    for dtype in history.dtypes:
                        self._modules.note_dtype(dtype)
                    self._stepping[key] = tensor
                    self._trace.parameters[key] = self._step_of(leaf, tensor, history, optimizer)

    def _step_of(
        self, leaf: Leaf, tensor: torch.Tensor, history: GradientRecord, optimizer: Optimizer
    ) -> ParameterStep:
        """Return the record of a parameter that is about to be updated."""
        assert history.piece
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself

        def unscaled(values: Sketch) -> Sketch:
            return values if values is None or scale is None else values / scale

        addends = [v for number, v in history.produced.items() if number != BEFORE_RECORDING]
        # Clipping before the latest backward may belong to a step that a loss scaler has skipped.
        latest = max(history.produced, default=0)
        unclipped = (each.before for each in history.clippings if each.backward >= latest)
        return ParameterStep(
            after=len(self._trace.events),
            order=leaf.arrival,
            ranks=history.piece.ranks,
            roundoff=roundoff(tensor.dtype),
            produced=sum(addends) if addends else None,
            unclipped=unscaled(next(unclipped, history.received)),
            received=unscaled(history.received),
            weights=sample_of_piece(tensor),
            gradient=unscaled(_sample_of_gradient(tensor)),
        )

    def _note_start(self) -> None:
        trace = self._trace
        if world_size() > 1:
            trace.rank, trace.ranks = dist.get_rank(), world_size()
        trace.backwards = self._log.record.backward_count
        seen: set[int] = set()
        for module, caller in self._callers.known():
            for key, tensor in module._parameters.items():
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
        if not graph.running_node() and self._log.has_seen_enough(self._log.record.backward_count):
            self._trace.is_stopped = True
            self._write()
            self._wait_to_be_killed()

    def _write(self) -> None:
        trace = self._trace
        trace.errors, trace.held = list(self._errors.messages), self._log.record.held
        if self._log.record.backward_count or trace.parameters:  # a launcher has neither
            trace.hardware = hardware_name(trace.device)
            draft = Path(self._options.folder, str(os.getpid()))
            draft.write_bytes(pickle.dumps(read_back(trace)))
            draft.replace(draft.with_suffix(SUFFIX))

    def _wait_to_be_killed(self) -> NoReturn:
        """Run no more of the script. If this rank left now, a launcher might stop the others."""
        try:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            while psutil.pid_exists(self._options.supervisor):
                time.sleep(0.5)
        finally:
            end_process(0)


def start_tracing() -> None:
    """Trace this process, with the options that `startup` has put into its environment."""
    Tracer(TraceOptions(*json.loads(os.environ[VARIABLE]))).start()


def _sample_of_gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    gradient = tensor.grad
    is_readable = gradient is not None and not gradient.is_sparse and _can_compare(gradient)
    return sample_of_piece(gradient) if is_readable else None


def _can_compare(tensor: torch.Tensor) -> bool:
    return tensor.dtype in REAL and tensor.numel() > 0 and piece_of(tensor) is not None
