"""Any kernel as a function from named tensors to named tensors, and its backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from conformance.dtypes import is_inexact
from conformance.execution.dispatch import as_plain
from conformance.execution.isolation import seed_generators
from conformance.generator.axes import cotangent_of
from conformance.generator.outline import Outline
from conformance.trees import Tensors, output_tensors

Gradients = dict[str, torch.Tensor | None]


@dataclass(frozen=True)
class Style:
    """How a kernel has to be driven."""

    leaves: bool = False  # in-place kernels refuse leaves, so by default arguments are not
    backward: bool = False  # `.backward()`, for kernels that refuse `autograd.grad`
    writes_grad: bool = True  # whether to look in its arguments' `.grad`, which is slow


STYLES = (Style(), Style(backward=True), Style(leaves=True), Style(leaves=True, backward=True))


@dataclass
class Answer:
    outputs: Tensors
    gradients: Gradients


class _NonLeaf(torch.autograd.Function):
    """The identity. Unlike `clone` it keeps the very memory, and unlike a view it is writable."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return cotangents


class Program:
    """A function bound to the non-tensor arguments of one call."""

    def __init__(
        self, function: Callable[..., Any], outline: Outline, style: Style = STYLES[0]
    ) -> None:
        self.function, self.outline, self.style = function, outline, style

    def call(self, tensors: Tensors) -> Tensors:
        keywords = self.outline.arguments(tensors)
        positional = [keywords.pop(name) for name in self.outline.operator.positional]
        outputs = output_tensors(self.function(*positional, **keywords))
        return {name: as_plain(output) for name, output in outputs.items()}

    @contextmanager
    def installed(self, tensors: Tensors) -> Iterator[None]:
        """Put these tensors in place of the modules' own, and seed the generators.

        It spans the backward too, since some kernels run their modules again there.
        """
        homes = self.outline.homes
        originals = [table[key] for table, key, _ in homes]
        try:
            for table, key, name in homes:
                table[key] = tensors[name]
            seed_generators(self.outline.recipe.seed, self.outline.draw.device)
            yield
        finally:
            for (table, key, _), original in zip(homes, originals, strict=True):
                table[key] = original

    def outputs(self, inputs: Tensors) -> Tensors:
        """The forward alone, on copies."""
        return self.consume({name: tensor.clone() for name, tensor in inputs.items()})

    def consume(self, tensors: Tensors) -> Tensors:
        """The forward alone, on tensors that it may overwrite."""
        with self.installed(tensors):
            return {name: output.detach() for name, output in self.call(tensors).items()}

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        """Forward and backward, on copies."""
        run = Run(self, {name: tensor.clone() for name, tensor in inputs.items()}, wrt)
        with self.installed(run.arguments):
            outputs = {name: output.detach().clone() for name, output in run.forward().items()}
            fitted = {name: each.to(outputs[name], copy=True) for name, each in cotangents.items()}
            return Answer(outputs, run.backward(fitted))


class Run:
    """One forward, and any number of backwards. Use it inside `Program.installed`."""

    def __init__(self, program: Program, tensors: Tensors, wrt: Sequence[str]) -> None:
        self.program = program
        self.sources = {name: tensors[name].requires_grad_() for name in wrt}
        self.arguments = dict(tensors)
        self.outputs: Tensors = {}
        self.written: set[str] = set()  # the gradients that came through `.grad`
        self._holders = list(self.sources.items())
        for name, source in self.sources.items():
            slot = program.outline.slots.get(name)
            if not program.style.leaves and slot and slot.role == "argument":
                self.arguments[name] = _NonLeaf.apply(source)
                if program.style.writes_grad:
                    self._holders.append((name, self.arguments[name]))

    def forward(self) -> Tensors:
        self.outputs = self.program.call(self.arguments)
        return self.outputs

    def backward(
        self, cotangents: Tensors, retain: bool = False, create_graph: bool = False
    ) -> Gradients:
        live = [name for name in cotangents if self.outputs[name].requires_grad]
        gradients: Gradients = dict.fromkeys(self.sources)
        if not live or not self.sources:
            return gradients
        roots, seeds = [self.outputs[name] for name in live], [cotangents[name] for name in live]
        if self.program.style.backward:
            torch.autograd.backward(roots, seeds, retain or create_graph, create_graph)
        else:
            sources = list(self.sources.values())
            found = torch.autograd.grad(
                roots, sources, seeds, retain or create_graph, create_graph, allow_unused=True
            )
            gradients.update(zip(self.sources, found, strict=True))
        for name, holder in self._holders:
            # Some kernels write `.grad` themselves and return None.
            if (holder.is_leaf or self.program.style.writes_grad) and holder.grad is not None:
                so_far = gradients[name]
                if so_far is None:
                    gradients[name] = holder.grad
                elif holder.is_leaf:  # on a non-leaf, a copy of what was returned reaches nothing
                    gradients[name] = so_far + holder.grad
                holder.grad = None
                self.written.add(name)
        return {
            name: None if each is None else as_plain(each if create_graph else each.detach())
            for name, each in gradients.items()
        }


class Derivative(Program):
    """A program's backward as a program: from inputs and cotangents to gradients."""

    def __init__(self, program: Program, used: Sequence[str], wrt: Sequence[str]) -> None:
        super().__init__(program.function, program.outline, program.style)
        self.program, self.used, self.wrt = program, used, wrt

    def call(self, tensors: Tensors) -> Tensors:
        run = Run(self.program, tensors, self.wrt)
        run.forward()
        cotangents = {name: tensors[cotangent_of(name)].to(run.outputs[name]) for name in self.used}
        return {
            gradient_of(name): torch.zeros_like(tensors[name]) if found is None else found
            for name, found in run.backward(cotangents, create_graph=True).items()
        }


def gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def floating(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if is_inexact(tensor.dtype)}
