"""Recording the backward of one call."""

from dataclasses import dataclass, field
from typing import Any

import torch

from conformance.audit.calls import Call, Caller, Group, Kernel, Store
from conformance.audit.copies import is_readable, sample
from conformance.audit.kernels import KernelCall
from conformance.audit.overwrites import Saved, Waiting
from conformance.execution.dispatch import never_compiled
from conformance.execution.graph import Forward, has_packed, running_node
from conformance.trees import output_tensors, tensors_among


@dataclass
class BackwardHooks:
    """They hold no tensor of the step, and not their node, so nothing outlives its graph."""

    kernel: Kernel
    group: Group
    caller: Caller
    call: Call | None  # if it is kept
    store: Store
    waiting: Waiting
    _inputs: list[int] = field(default_factory=list)  # each edge's place among the call's tensors
    _outputs: list[str] = field(default_factory=list)

    def attach(self, forward: Forward, made: KernelCall, result: Any) -> None:
        node = forward.node
        self._saved = Saved(
            node, [*forward.arguments, *(result if isinstance(result, tuple) else [result])]
        )
        if self.call:
            order = [id(each) for each in tensors_among((made.args, made.kwargs))]
            edges = (each for each in forward.arguments if isinstance(each, torch.Tensor))
            self._inputs = [order.index(id(each)) for each in edges]
            places = [f"[{i}]" for i in range(len(result))] if isinstance(result, tuple) else [""]
            self._outputs = [f"output{each}" for each in places]
            outputs = output_tensors(result)
            self.call.outputs = {k: sample(v) for k, v in outputs.items() if is_readable(v)}
        # The node is the user's `ctx`, whose attributes may have any name.
        type(node).register_prehook(node, self._before)
        type(node).register_hook(node, self._after)

    @never_compiled
    def _before(self, cotangents: Any) -> None:
        self.kernel.builds_graph |= torch.is_grad_enabled()
        with self.waiting.shield():
            self.kernel.backwards += 1
            self.waiting.take_overwritten()  # by whatever ran before this kernel
            for name in self._saved.overwritten(running_node()):
                self.group.overwritten.setdefault(name, []).append(self.caller)
            if (copies := self._kept(cotangents)) and self.call:
                self.call.is_packed = has_packed(running_node())
                pairs = zip(self._outputs, copies, strict=False)
                self.call.cotangents = {k: v.detach() for k, v in pairs if v is not None}

    @never_compiled
    def _after(self, gradients: Any, _: Any) -> None:
        with self.waiting.shield():
            for consumer in self.waiting.take_overwritten():
                self.kernel.spoilt.setdefault(consumer, []).append(self.caller)
            if (copies := self._kept(gradients)) and self.call:
                self.call.node, sums = None, self.call.gradients
                for place, each in zip(self._inputs, copies, strict=False):
                    if each is not None and is_readable(each):
                        sums[place] = sums[place] + each if place in sums else each.detach()
        self.waiting.add(gradients)

    def _kept(self, tensors: Any) -> Any:
        """Copies, for the first backward of a kept call. A batched backward does not count."""
        dense = [each for each in tensors_among(tensors) if each.layout == torch.strided]
        if not self.call or self.call.is_complete or not all(map(is_readable, dense)):
            return None
        if (copies := self.store.copy(self.call, tensors)) is None:
            self.store.drop(self.group, self.call)
            self.kernel.unaffordable, self.call = self.kernel.unaffordable + 1, None
        return copies
