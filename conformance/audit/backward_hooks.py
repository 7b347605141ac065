"""Recording the backward of one call."""

from dataclasses import dataclass
from typing import Any

import torch

from conformance.audit.kernels import KernelCall
from conformance.audit.overwrites import PendingGradients, SavedSamples
from conformance.audit.recorded_calls import (
    Caller,
    CallGroup,
    CopyBudget,
    RecordedCall,
    RecordedKernel,
)
from conformance.audit.tensor_copies import is_readable, sample
from conformance.execution.dispatch import never_compiled
from conformance.execution.graph import Forward, has_packed, running_node
from conformance.trees import output_tensors, tensors_among


@dataclass
class BackwardHooks:
    """The hooks of one node. They hold neither it nor its tensors, so its graph can be freed."""

    kernel: RecordedKernel
    group: CallGroup
    caller: Caller
    call: RecordedCall | None  # if it is kept
    budget: CopyBudget
    pending: PendingGradients

    def attach(self, forward: Forward, live: KernelCall, result: Any) -> None:
        """Record what the forward has returned and saved, and register the hooks on its node."""
        node = forward.node
        outputs = result if isinstance(result, tuple) else [result]
        self._saved = SavedSamples(node, [*forward.arguments, *outputs])
        if self.call:
            # The node's inputs may be in another order than the tensors of the call.
            ids = [id(tensor) for tensor in tensors_among((live.args, live.kwargs))]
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
            self.kernel.has_run_backward = True
            self.pending.take_overwritten()  # what has changed so far is not this kernel's doing
            for name in self._saved.overwritten(running_node()):
                self.group.overwritten_saves.setdefault(name, []).append(self.caller)
            copies = self._copies(cotangents)
            if copies and self.call:
                self.call.is_packed = has_packed(running_node())
                named = zip(self._output_names, copies, strict=False)
                self.call.cotangents = {
                    name: copy.detach() for name, copy in named if copy is not None
                }

    @never_compiled
    def _after_backward(self, gradients: Any, _: Any) -> None:
        with self.pending.errors.caught():
            for consumer in self.pending.take_overwritten():
                self.kernel.overwritten_gradients.setdefault(consumer, []).append(self.caller)
            copies = self._copies(gradients)
            if copies and self.call:
                self.call.node = None
                sums = self.call.gradients  # a tensor that is passed twice gets two gradients
                for position, copy in zip(self._input_positions, copies, strict=False):
                    if copy is not None and is_readable(copy):
                        sums[position] = (
                            sums[position] + copy if position in sums else copy.detach()
                        )
        self.pending.add(gradients)

    def _copies(self, tensors: Any) -> Any:
        """Return copies in the first unbatched backward of a kept call, and otherwise None."""
        dense = [tensor for tensor in tensors_among(tensors) if tensor.layout == torch.strided]
        if not self.call or self.call.is_complete or not all(map(is_readable, dense)):
            return None
        copies = self.budget.copy(self.call, tensors)
        if copies is None:
            self.budget.drop(self.group, self.call)
            self.kernel.calls_over_budget += 1
            self.call = None
        return copies
