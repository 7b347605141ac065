"""Forward-mode differentiation, as a function of the inputs and their tangents."""

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from conformance.boundary import Stage, users_code
from conformance.execution.function import Function, Pullback, floating
from conformance.execution.transforms import Transformed
from conformance.trees import Tensors


def tangent_of(name: str) -> str:
    return f"the tangent of {name}"


class Tangent(Transformed):
    """Each floating output is replaced by its tangent, under the same name."""

    def __init__(
        self,
        function: Function,
        names: Sequence[str],
        is_nested: bool = False,  # inside or around another, which only `torch.func` can do
        fixed: Tensors | None = None,  # the tangents, if they are not among the inputs
    ) -> None:
        super().__init__(function)
        self.names, self._is_nested, self._fixed = names, is_nested, fixed

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        sources = {name: inputs[name].requires_grad_() for name in wrt}
        rest = inputs | {name: each.clone() for name, each in sources.items()}  # it may write them
        primals = {name: rest.pop(name) for name in self.names}
        tangents = {
            name: self._fixed[name].to(each.dtype, copy=True)
            if self._fixed
            else rest.pop(tangent_of(name))
            for name, each in primals.items()
        }

        def forward(duals: Tensors) -> Tensors:
            return floating(self.function.vjp(rest | duals, (), seed)[0])

        with users_code(Stage.FORWARD, self.device):
            if self._is_nested:
                outputs = torch.func.jvp(forward, (primals,), (tangents,))[1]
            else:
                with forward_ad.dual_level():
                    duals = {k: forward_ad.make_dual(v, tangents[k]) for k, v in primals.items()}
                    pairs = {k: forward_ad.unpack_dual(v) for k, v in forward(duals).items()}
                outputs = {
                    k: torch.zeros_like(y) if dy is None else dy for k, (y, dy) in pairs.items()
                }
        return outputs, Pullback(sources, outputs, device=self.device)
