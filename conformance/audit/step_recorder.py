"""Recording a step. Every call is made just as it would have been, and only copies are taken."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from conformance import boundary
from conformance.audit.callers import Callers
from conformance.audit.kernel_calls import BackwardHooks, KernelCall, kernel_call
from conformance.audit.overwrites import SHARING_NODE, PendingGradients
from conformance.audit.recorded_calls import (
    MOST_GROUPS,
    AuditKey,
    Caller,
    CallGroup,
    CopyBudget,
    RecordedCall,
    RecordedKernel,
    RecordingErrors,
    UncallableCode,
    kind_of_argument,
    numbered,
    traits_of,
)
from conformance.audit.samples import LateComparisons
from conformance.audit.self_tests import require_audit_interfaces
from conformance.audit.step_records import RankRecord
from conformance.audit.step_watcher import StepWatcher
from conformance.devices import autocast_dtype, device_among, is_capturing
from conformance.execution import graph
from conformance.execution.dispatch import (
    is_ordinary,
    is_tracing,
    noting_compiled_calls,
)
from conformance.execution.launches.hooks import watch_launches
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.subclasses import is_opaque
from conformance.trees import leaves, tensors_among

_MOST_ROOTS = 32
_GRAD_CALLS_PER_STEP = 100  # of `autograd.grad`, in a script that never calls `backward`
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_COMPILER = ("torch._dynamo", "torch._functorch", "torch._higher_order_ops")
_TORCHSCRIPT = "torch::jit::"  # its nodes are C++ code too, but torch derives them by itself
_COMPILED = (
    "It ran compiled although the audit had asked for eager code, so no kernel in it was seen."
)
_NATIVE = "Its backward is C++ code, of which the graph shows only the name."
_WRAPPED = "Its tensors are nested, of a subclass, under a transform or in a graph capture."


class StepRecorder:
    """What has been recorded, and the hooks that add to it. A root is an outermost module."""

    def __init__(
        self, memory_budget: int | None, model: nn.Module | None = None, is_suite: bool = False
    ) -> None:
        self.kernels: dict[AuditKey, RecordedKernel] = {}
        self.uncallable: dict[AuditKey, UncallableCode] = {}
        self.roots: dict[nn.Module, RecordedCall] = {}  # the first call of each
        self.model, self.callers = model, Callers(model, numbers_models=not is_suite)
        self.budget = CopyBudget(memory_budget or DEFAULT_MEMORY_BUDGET)
        self.errors = RecordingErrors()
        self.is_suite = is_suite  # of tests, which make modules and odd backwards without end
        self.has_met_compiled_code = False
        self.backwards = 0
        self.rank_record = RankRecord()
        self._late = LateComparisons()
        self.step = StepWatcher(self.callers, self.errors, self._late)
        self.step.operations.on_values_read = self._note_reads
        # By storage: each kernel that was given it, with its position among the call's tensors.
        self._given: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._names: dict[Hashable, str] = {}
        self._name_counts: Counter[str] = Counter()
        self._pending = PendingGradients(self.errors, self._late)
        self._grad_calls = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Record all that a `with` block does."""
        with self.patches(), self.step.operations:
            yield

    @contextmanager
    def patches(self, on_progress: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Record on every thread all but the torch calls. Any thread may end the block.

        `on_progress` is called after each backward and each optimizer step, but not within one.
        """

        def on_update() -> None:
            if not graph.running_node():
                on_progress()

        watch_launches()
        require_audit_interfaces()
        boundary.around_trials.append(self._paused)
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                noting_compiled_calls(partial(setattr, self, "has_met_compiled_code", True)),
                self.callers.watching(self._record_root),
                self.step.active(on_update),
                graph.around_forwards(self._run_forward),
                graph.around_backwards(partial(self._run_backward, on_progress)),
            ):
                yield
        finally:
            boundary.around_trials.remove(self._paused)
            with self.errors.caught():
                self._late.run()
                self.rank_record = self.step.finish()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Leave alone a check that is made within the recording."""
        with (
            mock.patch.object(self.step.operations, "is_paused", True),
            torch.compiler.set_stance("default"),
        ):
            yield

    def _note_reads(self, values: list[Any]) -> None:
        """Note each tensor that a kernel was given, and that a later call reads too."""
        for value in values if self._given else ():
            if isinstance(value, torch.Tensor) and is_ordinary(value):
                for kernel, position in self._given.get(value.untyped_storage(), ()):
                    kernel.reread.add(position)

    def _note_given(self, kernel: RecordedKernel, live: KernelCall, result: Any) -> None:
        """Note which of a call's tensors would matter to others, if it were to overwrite them."""
        for position, tensor in enumerate(tensors_among(live.arguments)):
            if is_ordinary(tensor):
                if (tensor if tensor._base is None else tensor._base).grad_fn is None:
                    kernel.lasting.add(position)
                else:
                    self._given[tensor.untyped_storage()] = [(kernel, position)]
        for output in filter(is_ordinary, tensors_among(result)):
            self._given.pop(output.untyped_storage(), None)

    def unique_name(self, identity: Hashable, name: str) -> str:
        """Return the name, with a number if another kernel or module has it already."""
        if identity not in self._names:
            self._names[identity] = numbered(name, self._name_counts)
        return self._names[identity]

    def _record_root(self, root: nn.Module, args: Any, kwargs: Any) -> None:
        is_wanted = not self.is_suite and root not in self.roots and len(self.roots) < _MOST_ROOTS
        if not is_wanted or graph.running_node() or self.callers.current() is None:
            return
        with self.errors.caught():
            device = device_among([*tensors_among((args, kwargs)), *nn.Module.parameters(root)])
            call = RecordedCall(root, ((), {}), autocast_dtype(device), self.callers.of(root))
            if arguments := self.budget.copy(call, (args, kwargs)):
                call.arguments = arguments
                call.training = {module: module.training for module in root.modules()}
                self.roots[root] = call

    def _run_forward(self, forward: graph.Forward) -> Any:
        attach_hooks = None
        with self.errors.caught():
            attach_hooks = self._record_forward(forward)
        result = forward.run()
        with self.errors.caught():
            if not is_tracing():
                self.step.note_function(forward, result)
            if attach_hooks:
                attach_hooks(result)
        return result

    def _record_forward(self, forward: graph.Forward) -> Callable[[Any], None] | None:
        """Record a call before it runs. Return what to do with its result, if it is a kernel's."""
        inputs = [argument for argument in forward.arguments if isinstance(argument, torch.Tensor)]
        if not any(each.requires_grad and not each.is_meta for each in inputs) or is_tracing():
            return None
        if (caller := self.callers.current()) is None:
            return None
        if forward.function.__module__.startswith(_COMPILER):
            self._note_uncallable(AuditKey.of("torch.compile", inputs), _COMPILED, caller)
        if (live := kernel_call(forward)) is None:
            return None
        key = AuditKey.of(self.unique_name(live.identity, live.name), inputs)
        if not all(map(_can_be_passed_again, inputs)) or is_capturing(key.device):
            self._note_uncallable(key, _WRAPPED, caller, live.place)
            return None
        kernel = self.kernels.setdefault(key, RecordedKernel(live.place))
        kernel.callers[caller] = None
        group, call = self._add_call(kernel, live, caller, autocast_dtype(key.device), forward.node)
        hooks = BackwardHooks(kernel, group, caller, call, self.budget, self._pending, key.device)

        def after_forward(result: Any) -> None:
            self._note_given(kernel, live, result)
            hooks.attach(forward, live, result)

        return after_forward

    def _note_uncallable(self, key: AuditKey, reason: str, caller: Caller, place: str = "") -> None:
        code = self.uncallable.setdefault(key, UncallableCode(reason, place))
        code.callers[caller] = None

    def _add_call(
        self, kernel: RecordedKernel, live: KernelCall, caller: Caller, autocast: Any, node: Any
    ) -> tuple[CallGroup, RecordedCall | None]:
        """Add a call to its group. Return that, and the call's copy if it is kept."""
        self._drop_abandoned_calls(kernel)
        kinds = [(name, kind_of_argument(value)) for name, value in leaves(live.arguments)]
        key = autocast, *kinds
        if key not in kernel.groups and len(kernel.groups) == MOST_GROUPS:
            kernel.ungrouped_calls += 1
            return CallGroup(), None
        group = kernel.groups.setdefault(key, CallGroup())
        group.callers[caller] = None
        traits = traits_of(live.arguments, caller) | {live.fn}
        # A caller's cotangents are most likely laid out as they were in its earlier calls.
        if not group.wants(traits | kernel.usages.get(caller, frozenset())):
            return group, None
        call = RecordedCall(live.fn, ((), {}), autocast, caller, traits, node=weakref.ref(node))
        if (copies := self.budget.copy(call, live.arguments)) is None:
            kernel.calls_over_budget += 1
            return group, None
        call.arguments = copies
        group.kept.append(call)
        return group, call

    def _drop_abandoned_calls(self, kernel: RecordedKernel) -> None:
        """Drop the kept calls whose graph is gone, since they will get no backward."""
        for key, group in list(kernel.groups.items()):
            abandoned = [call for call in group.kept if call.node and call.node() is None]
            for call in abandoned:
                self.budget.drop(group, call)
            if abandoned and not group.kept:
                del kernel.groups[key]

    def _run_backward(self, on_progress: Callable[[], None], backward: graph.Backward) -> Any:
        """Run a call of `backward`, which accumulates gradients, or of `autograd.grad`."""
        if is_tracing() or self.callers.current() is None:
            return backward.run()
        is_outermost, nodes = graph.running_node() is None, list(graph.nodes_behind(backward.roots))
        is_watched = self.kernels and self.step.is_watching(backward.roots)
        with ExitStack() as hooks:
            if is_outermost:
                hooks.callback(self._pending.clear)
            for node in nodes:
                if graph.is_native(node) and not graph.node_name(node).startswith(_TORCHSCRIPT):
                    name = graph.node_name(node).removeprefix("torch::autograd::")
                    self._note_uncallable(AuditKey.of(name, backward.roots), _NATIVE, Caller())
                elif is_watched and type(node).__name__ == SHARING_NODE:
                    hooks.enter_context(node.register_hook(self._pending.add))
            result = self.step.run_backward(backward, nodes)
        if is_outermost:
            self._grad_calls += not backward.accumulates
            if backward.accumulates or self._grad_calls % _GRAD_CALLS_PER_STEP == 0:
                self.backwards += 1
                on_progress()
        return result


def _can_be_passed_again(tensor: torch.Tensor) -> bool:
    """Return whether it can be copied, or is such as a quantised weight, which needs no copy."""
    if is_ordinary(tensor) or tensor.layout in _SPARSE:
        return True
    return is_opaque(tensor) and not tensor.requires_grad
