"""`Function`, the form in which kernels and oracles are run: named tensors in and out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import at_least, is_float8, is_inexact, widen
from conformance.execution.dispatch import as_plain
from conformance.execution.raw_access import Allocation
from conformance.generator.call import Slot
from conformance.generator.sampling import Constraint, project
from conformance.trees import Tensors

Gradients = dict[str, torch.Tensor | None]
Scope = Callable[[], AbstractContextManager[object]]


@dataclass
class Answer:
    """The results of one forward and backward."""

    outputs: Tensors
    gradients: Gradients


@dataclass
class Pullback:
    """The backward of one forward, which maps cotangents to the gradients of `sources`."""

    sources: Tensors
    outputs: Tensors = field(default_factory=dict)
    arguments: Tensors = field(default_factory=dict)  # the very tensors that the kernel got
    device: str = "cpu"
    uses_backward: bool = False  # for kernels that refuse `autograd.grad`
    # The tensors whose `.grad` counts as the gradient of a source, each with the source's name.
    holders: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    written: set[str] = field(default_factory=set)  # the gradients that came through `.grad`
    scopes: tuple[Scope, ...] = ()  # the contexts that each backward runs in

    def __call__(
        self, cotangents: Tensors, retain: bool = False, create_graph: bool = False
    ) -> Gradients:
        """Return the gradient of each source, or None for one that the backward does not reach."""
        tracked = [name for name in cotangents if self.outputs[name].requires_grad]
        gradients: Gradients = dict.fromkeys(self.sources)
        if not tracked or not self.sources:
            return gradients
        roots = [self.outputs[name] for name in tracked]
        seeds = [cotangents[name] for name in tracked]
        sources, retain = list(self.sources.values()), retain or create_graph
        with ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope())
            with users_code(Stage.BACKWARD, self.device):
                if self.uses_backward:
                    torch.autograd.backward(roots, seeds, retain, create_graph)
                else:
                    returned = torch.autograd.grad(
                        roots, sources, seeds, retain, create_graph, allow_unused=True
                    )
                    gradients.update(zip(self.sources, returned, strict=True))
        self._collect_written(gradients)
        for name, gradient in gradients.items():
            if gradient is not None:
                gradient = gradient if create_graph else gradient.detach()
                gradients[name] = as_plain(gradient)
        return gradients

    def _collect_written(self, gradients: Gradients) -> None:
        """Add what is in the holders' `.grad`, since some kernels write that and return None."""
        for name, holder in self.holders:
            if holder.grad is not None:
                returned = gradients[name]
                if returned is None:
                    gradients[name] = holder.grad
                elif holder.is_leaf:  # on a non-leaf, a copy of what was returned reaches nothing
                    gradients[name] = returned + holder.grad
                holder.grad = None
                self.written.add(name)


VjpResult = tuple[Tensors, Pullback]


class Function(ABC):
    """A kernel or an oracle, bound to the options of one call.

    Every method raises `Raised` if the user's code does.
    """

    device = "cpu"
    seed = 0  # of the random numbers that it draws
    slots: Mapping[str, Slot] = {}  # they describe the inputs that come from a domain
    on_allocation: Callable[[Allocation], None] | None = None  # told of each that has margins
    precision = torch.bfloat16  # narrower inputs are widened to this, so by default none are

    @abstractmethod
    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        """Return the outputs and their pullback to the inputs named in `wrt`.

        It may overwrite the inputs. With a `seed`, it draws other random numbers than usual.
        """

    def __call__(self, inputs: Tensors) -> Tensors:
        """Return the outputs, without a graph. It may overwrite the inputs."""
        return {name: output.detach() for name, output in self.vjp(inputs, ())[0].items()}

    def project(self, tensors: Tensors) -> Tensors:
        """Return the part of some inputs, or of their gradients, that lies within the domain."""
        return {
            name: project(self.slots[name].spec, tensor) if name in self.slots else tensor
            for name, tensor in tensors.items()
        }

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """Return the constraints that the example's inputs show, which the function may rely on."""
        return {
            name: slot.spec.transform
            for name, slot in self.slots.items()
            if isinstance(slot.spec.transform, Constraint)
        }

    def outputs(self, inputs: Tensors) -> Tensors:
        """Return the outputs, and leave the inputs as they are."""
        return self(self.copies(inputs))

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        """Return the outputs and gradients, and leave the inputs and cotangents as they are."""
        outputs, pullback = self.vjp(self.copies(inputs), wrt)
        require_outputs(outputs, cotangents)
        outputs = snapshot(outputs)  # the backward may overwrite them
        seeds = {name: seed.to(outputs[name], copy=True) for name, seed in cotangents.items()}
        return Answer(outputs, pullback(seeds))

    def copies(self, inputs: Tensors) -> Tensors:
        """Return copies of the inputs, in at least the function's precision."""
        return {
            name: tensor.clone() if tensor is inputs[name] else tensor
            for name, tensor in promote(inputs, self.precision).items()
        }


def require_outputs(outputs: Tensors, like: Tensors) -> None:
    """Raise `Raised` unless each tensor in `like` has an output of its name and shape.

    With other values, or in another dtype, a function may return other tensors.
    """
    for name, wanted in like.items():
        if name not in outputs or outputs[name].shape != wanted.shape:
            error = ValueError(f"there is no `{name}` of shape {tuple(wanted.shape)}")
            raise Raised(Stage.FORWARD, error)
        if outputs[name].is_complex() and not wanted.is_complex():
            raise Raised(Stage.FORWARD, ValueError(f"`{name}` has turned complex"))


def promote(tensors: Tensors, precision: torch.dtype) -> Tensors:
    """Return the same values in at least this precision. Only narrower tensors are copied."""
    promoted = {}
    for name, tensor in tensors.items():
        dtype = at_least(tensor.dtype, precision)
        promoted[name] = tensor if dtype == tensor.dtype else tensor.to(dtype=dtype)
    return promoted


def snapshot(tensors: Tensors) -> Tensors:
    """Return detached copies."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def same_values(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Return whether both have the same shape and entries. NaN equals NaN, and None only None."""
    if first is None or second is None:
        return first is second
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype == torch.float4_e2m1fn_x2:  # it cannot even be widened
        first, second = first.view(torch.uint8), second.view(torch.uint8)
    if first.dtype == torch.complex32 or is_float8(first.dtype):  # torch cannot compare these
        first, second = widen(first), widen(second)
    if torch.equal(first, second):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def floating(tensors: Tensors) -> Tensors:
    """Return those of the tensors that are real floating-point or complex."""
    return {name: tensor for name, tensor in tensors.items() if is_inexact(tensor.dtype)}
