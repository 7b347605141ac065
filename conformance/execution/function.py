"""The thing that is differentiated: named tensors in, named tensors out, and a pullback."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import ALL, is_inexact, roundoff, with_precision
from conformance.execution.dispatch import as_plain
from conformance.execution.margins import Allocation
from conformance.generator.sampling import Constraint
from conformance.trees import Tensors

Gradients = dict[str, torch.Tensor | None]


@dataclass
class Answer:
    outputs: Tensors
    gradients: Gradients


@dataclass
class Pullback:
    """From the cotangents of some outputs to the gradients of the sources, by autograd."""

    sources: Tensors
    outputs: Tensors = field(default_factory=dict)
    arguments: Tensors = field(default_factory=dict)  # the very tensors that the kernel got
    device: str = "cpu"
    uses_backward: bool = False  # for kernels that refuse `autograd.grad`
    keeps_layout: bool = False  # a sparse gradient is otherwise made dense
    holders: list[tuple[str, torch.Tensor]] = field(default_factory=list)  # whose `.grad` counts
    written: set[str] = field(default_factory=set)  # the gradients that came through `.grad`
    scopes: tuple[Callable[[], AbstractContextManager[object]], ...] = ()  # around each backward

    def __call__(
        self, cotangents: Tensors, retain: bool = False, create_graph: bool = False
    ) -> Gradients:
        live = [name for name in cotangents if self.outputs[name].requires_grad]
        gradients: Gradients = dict.fromkeys(self.sources)
        if not live or not self.sources:
            return gradients
        roots, seeds = [self.outputs[name] for name in live], [cotangents[name] for name in live]
        sources, retain = list(self.sources.values()), retain or create_graph
        with ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope())
            with users_code(Stage.BACKWARD, self.device):
                if self.uses_backward:
                    torch.autograd.backward(roots, seeds, retain, create_graph)
                else:
                    found = torch.autograd.grad(
                        roots, sources, seeds, retain, create_graph, allow_unused=True
                    )
                    gradients.update(zip(self.sources, found, strict=True))
        self._collect_written(gradients)
        for name, each in gradients.items():
            if each is not None:
                each = each if create_graph else each.detach()
                gradients[name] = each if self.keeps_layout else as_plain(each)
        return gradients

    def _collect_written(self, gradients: Gradients) -> None:
        """Some kernels write `.grad` themselves and return None."""
        for name, holder in self.holders:
            if holder.grad is not None:
                so_far = gradients[name]
                if so_far is None:
                    gradients[name] = holder.grad
                elif holder.is_leaf:  # on a non-leaf, a copy of what was returned reaches nothing
                    gradients[name] = so_far + holder.grad
                holder.grad = None
                self.written.add(name)


class Function(ABC):
    """A kernel or an oracle, bound to the options of one call.

    Every method raises `Raised` if the user's code does.
    """

    device = "cpu"
    seed = 0  # of the random numbers that it draws
    on_allocation: Callable[[Allocation], None] | None = None  # told of each that has margins
    precision = torch.bfloat16  # narrower inputs are widened to this, so by default none are

    @abstractmethod
    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        """The forward, on tensors that it may overwrite. `seed` asks for other random numbers."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """The forward alone, on tensors that it may overwrite."""
        return {name: each.detach() for name, each in self.vjp(inputs, ())[0].items()}

    def project(self, tensors: Tensors) -> Tensors:
        """The part of some inputs, or of their gradients, that lies within the domain."""
        return tensors

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """Those that the example's inputs show, and that the function may rely on."""
        return {}

    def outputs(self, inputs: Tensors) -> Tensors:
        """The forward alone, on copies."""
        return self(self.copies(inputs))

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        """Forward and backward, on copies."""
        outputs, pullback = self.vjp(self.copies(inputs), wrt)
        require_outputs(outputs, cotangents)
        kept = snapshot(outputs)
        return Answer(kept, pullback({k: v.to(kept[k], copy=True) for k, v in cotangents.items()}))

    def copies(self, inputs: Tensors) -> Tensors:
        wide = promote(inputs, self.precision)
        return {name: each.clone() if each is inputs[name] else each for name, each in wide.items()}


def require_outputs(outputs: Tensors, like: Tensors) -> None:
    """With other values, or in another dtype, a function may return other tensors."""
    for name, each in like.items():
        if name not in outputs or outputs[name].shape != each.shape:
            error = ValueError(f"there is no `{name}` of shape {tuple(each.shape)}")
            raise Raised(Stage.FORWARD, error)
        if outputs[name].is_complex() and not each.is_complex():
            raise Raised(Stage.FORWARD, ValueError(f"`{name}` has turned complex"))


def promote(tensors: Tensors, precision: torch.dtype) -> Tensors:
    """At least this precision. The values stay exactly what they were."""
    return {
        name: tensor.to(with_precision(tensor.dtype, precision))
        if tensor.dtype in ALL and roundoff(tensor.dtype) > roundoff(precision)
        else tensor
        for name, tensor in tensors.items()
    }


def snapshot(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def floating(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if is_inexact(tensor.dtype)}
