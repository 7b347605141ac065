"""Layers made of layers."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from reference_impls.layers.base import Layer
from reference_impls.models.layers import BatchNorm, Convolution, ReLU
from reference_impls.models.scratch import BufferedLayer, Scratch
from reference_impls.models.tree import format_branch_tree

# Takes a child, its input and its cotangent, and returns the gradient of that input.
Step = Callable[[Layer, Any, Any], Any]
Features = Tensor | list[Tensor]


class Container(Layer):
    """`backward` finishes with each child before the next, which is what makes sharing safe.

    `update_grad_input` and then `acc_grad_parameters` make two passes, and the second reads the
    cotangents that the first left behind. That is right only while no buffer is shared.
    """

    def __init__(self, *children: Layer) -> None:
        super().__init__()
        members = [module for child in children for module in child.modules()]
        if len(set(members)) < len(members):
            raise ValueError("a layer appears twice, but it holds the state of one call only")
        for position, child in enumerate(children):
            self.add_module(str(position), child)
        self._pending: list[tuple[Layer, Any, Any]] | None = None

    def __iter__(self) -> Iterator[Layer]:
        return cast(Iterator[Layer], self.children())

    def propagate(self, x: Any, grad: Any, step: Step) -> Any:
        """Apply `step` to each child in backward order, and return the gradient of `x`."""
        raise NotImplementedError

    def backward(self, x: Any, grad: Any, scale: float = 1) -> Any:
        self._pending = None
        return self.propagate(x, grad, lambda child, x, grad: child.backward(x, grad, scale))

    def update_grad_input(self, x: Any, grad: Any) -> Any:
        self._pending = pending = []

        def step(child: Layer, x: Any, grad: Any) -> Any:
            pending.append((child, x, grad))
            return child.update_grad_input(x, grad)

        return self.propagate(x, grad, step)

    def acc_grad_parameters(self, x: Any, grad: Any, scale: float = 1) -> None:
        if self._pending is None:
            raise RuntimeError("a container needs update_grad_input before acc_grad_parameters")
        for child, child_input, child_grad in self._pending:
            child.acc_grad_parameters(child_input, child_grad, scale)


class Sequential(Container):
    def __init__(self, *children: Layer) -> None:
        super().__init__(*children)
        self._outputs: list[Any] = []

    def forward(self, x: Any) -> Any:
        self._outputs = []
        for child in self:
            x = child(x)
            self._outputs.append(x)
        return x

    def propagate(self, x: Any, grad: Any, step: Step) -> Any:
        children = list(self)
        if len(self._outputs) != len(children):
            raise RuntimeError("the backward needs a forward first")
        for child, child_input in reversed(list(zip(children, [x, *self._outputs], strict=False))):
            grad = step(child, child_input, grad)
        return grad


class Branches(Container, BufferedLayer):
    """Gives every child the same input, and sums their outputs."""

    def __init__(self, first: Layer, *others: Layer) -> None:
        super().__init__(first, *others)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (child(x) for child in self)
        return sum(others, first)

    def propagate(self, x: Tensor, grad: Tensor, step: Step) -> Tensor:
        first, *others = self
        total = self.store(step(first, x, grad))
        for child in others:
            total += step(child, x, grad)
        return total

    def __repr__(self) -> str:
        return format_branch_tree(type(self).__name__, list(self))


def _pieces(features: Features) -> list[Tensor]:
    return features if isinstance(features, list) else [features]


def _split_like(grad: Tensor, features: Features) -> tuple[Tensor, ...]:
    return grad.split([piece.shape[1] for piece in _pieces(features)], 1)


class DenseLayer(Container):
    """Appends `growth` channels, computed from all earlier ones, to a list of feature maps."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__(Sequential(BatchNorm(channels), ReLU(), Convolution(channels, growth)))
        self.joined_input = Scratch()

    def _join(self, features: Features) -> Tensor:
        pieces = _pieces(features)
        batch, _, *image = pieces[0].shape
        shape = batch, sum(piece.shape[1] for piece in pieces), *image
        return torch.cat(pieces, 1, out=self.joined_input.take(shape, pieces[0]))

    def forward(self, features: Features) -> list[Tensor]:
        (body,) = self
        return [*_pieces(features), body(self._join(features))]

    def propagate(self, features: Features, grad: list[Tensor], step: Step) -> Features:
        (body,) = self
        *passed_on, new = grad
        # Joined again, since later layers may have used the same scratch.
        through_body = _split_like(step(body, self._join(features), new), features)
        totals = [one + other for one, other in zip(passed_on, through_body, strict=True)]
        return totals if isinstance(features, list) else totals[0]


class Join(Layer):
    """Ends a dense block by joining its list of feature maps along the channels."""

    def forward(self, features: list[Tensor]) -> Tensor:
        return torch.cat(features, 1)

    def update_grad_input(self, features: list[Tensor], grad: Tensor) -> list[Tensor]:
        # Copies: these are needed all through the block, long after `grad`'s buffer is reused.
        return [piece.clone() for piece in _split_like(grad, features)]
