"""One call of a kernel in the step: which kernel it is, and the hooks that see its backward."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from traceback import walk_stack
from typing import Any, NamedTuple

import torch

from conformance.audit.overwrites import PendingGradients, SavedSamples
from conformance.audit.recorded_calls import (
    Arguments,
    Caller,
    CallGroup,
    CopyBudget,
    RecordedCall,
    RecordedKernel,
    usages_of,
)
from conformance.audit.samples import is_readable, sample
from conformance.devices import is_capturing
from conformance.execution import graph
from conformance.execution.dispatch import never_compiled
from conformance.explain.location import place_of
from conformance.trees import output_tensors, tensors_among

_OPERATORS = "torch._library.autograd"


class KernelCall(NamedTuple):
    """A call that is about to run, with the step's own tensors."""

    identity: Hashable  # the same for classes that one function defines anew on each call
    name: str
    place: str
    fn: Callable[..., Any]
    arguments: Arguments


def kernel_call(forward: graph.Forward) -> KernelCall | None:
    """Return the call behind a forward, or None for torch's own Functions, as a checkpoint."""
    function = forward.function
    if registered := graph.registered_with(function):
        return _operator_call(registered)
    if function.__module__.partition(".")[0] == "torch":
        return None
    place = place_of(function.vjp if "vjp" in vars(function) else function.backward)
    identity = function.__module__, function.__qualname__, place
    arguments = forward.arguments, forward.keywords
    return KernelCall(identity, function.__name__, place, function.apply, arguments)


def _operator_call(registered: graph.Registration) -> KernelCall:
    """Return the call of a `torch.library` operator from the stack, where it is not flattened."""
    caller = next(
        frame.f_locals
        for frame, _ in walk_stack(sys._getframe())
        if frame.f_code.co_name == "autograd_impl" and frame.f_globals["__name__"] == _OPERATORS
    )
    operator, place = registered.operator, place_of(registered.backward)
    arguments = caller["args"], caller["keyword_only_args"]
    return KernelCall(operator, operator._schema.name, place, operator, arguments)


@dataclass
class BackwardHooks:
    """The hooks of one node. They hold neither it nor its tensors, so its graph can be freed."""

    kernel: RecordedKernel
    group: CallGroup
    caller: Caller
    call: RecordedCall | None  # if it is kept
    budget: CopyBudget
    pending: PendingGradients
    device: str

    def attach(self, forward: graph.Forward, live: KernelCall, result: Any) -> None:
        """Record what the forward has returned and saved, and register the hooks on its node."""
        node = forward.node
        outputs = result if isinstance(result, tuple) else [result]
        self._saved = SavedSamples(node, [*forward.arguments, *outputs])
        self._input_usages = usages_of("input", tensors_among(live.arguments))
        if self.call:
            # The node's inputs may be in another order than the tensors of the call.
            ids = [id(tensor) for tensor in tensors_among(live.arguments)]
            inputs = filter(torch.is_tensor, forward.arguments)
            self._input_positions = [ids.index(id(tensor)) for tensor in inputs]
            self._output_names = ["output"]
            if isinstance(result, tuple):
                self._output_names = [f"output[{index}]" for index in range(len(result))]
            for name, output in output_tensors(result).items():
                if is_readable(output):
                    self.call.output_samples[name] = sample(output)
        # The node is the user's `ctx`, whose attributes may have any name.
        type(node).register_prehook(node, self._before_backward)
        type(node).register_hook(node, self._after_backward)

    @never_compiled
    def _before_backward(self, cotangents: Any) -> None:
        self.kernel.is_differentiated_twice |= torch.is_grad_enabled()
        with self.pending.errors.caught():
            usages = self._input_usages | usages_of("cotangent", cotangents)
            self.kernel.usages[self.caller] = usages.union(self.kernel.usages.get(self.caller, ()))
            if is_capturing(self.device):
                return
            self.pending.resample()  # what has changed so far is not this kernel's doing
            note = partial(self._note, self.group.overwritten_saves)
            self._saved.compare(graph.running_node(), self.pending.late, note)
            copies = self._copies(cotangents)
            if copies and self.call:
                self.call.usages = usages
                self.call.is_packed = graph.has_packed(graph.running_node())
                named = zip(self._output_names, copies, strict=False)
                self.call.cotangents = {
                    name: copy.detach() for name, copy in named if copy is not None
                }

    @never_compiled
    def _after_backward(self, gradients: Any, _: Any) -> None:
        with self.pending.errors.caught():
            if is_capturing(self.device):
                return
            self.pending.resample(partial(self._note, self.kernel.overwritten_gradients))
            copies = self._copies(gradients)
            if copies and self.call:
                self.call.node = None
                sums = self.call.gradients  # a tensor that is passed twice gets two gradients
                for position, copy in zip(self._input_positions, copies, strict=False):
                    if copy is not None and is_readable(copy):
                        earlier = sums.get(position)
                        sums[position] = copy.detach() if earlier is None else earlier + copy
        self.pending.add(gradients)

    def _note(self, callers: dict[str, list[Caller]], name: str) -> None:
        callers.setdefault(name, []).append(self.caller)

    def _copies(self, tensors: Any) -> Any:
        """Return copies in the first unbatched backward of a kept call, and otherwise None."""
        dense = [tensor for tensor in tensors_among(tensors) if tensor.layout == torch.strided]
        if not self.call or self.call.node is None or not all(map(is_readable, dense)):
            return None
        copies = self.budget.copy(self.call, tensors)
        if copies is None:
            self.budget.drop(self.group, self.call)
            self.kernel.calls_over_budget += 1
            self.call = None
        return copies
