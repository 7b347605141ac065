"""Forward-mode differentiation, as a function of the inputs and their tangents."""

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from conformance.boundary import Stage, users_code
from conformance.execution.function import Function, Pullback, floating
from conformance.execution.transforms import Transformed
from conformance.execution.wrapping import tangent_in
from conformance.trees import Tensors


def tangent_of(name: str) -> str:
    return f"the tangent of {name}"


class Tangent(Transformed):
    """A function in forward mode, which returns each floating output's tangent in its place.

    The inputs in `names` have tangents, which are further inputs named by `tangent_of`.
    """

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
        # The function may overwrite its inputs, so it gets copies of the leaves.
        rest = inputs | {name: source.clone() for name, source in sources.items()}
        primals = {name: rest.pop(name) for name in self.names}
        if self._fixed:
            tangents = {
                name: self._fixed[name].to(primal.dtype, copy=True)
                for name, primal in primals.items()
            }
        else:
            tangents = {name: rest.pop(tangent_of(name)) for name in primals}

        def forward(duals: Tensors) -> Tensors:
            return floating(self.function.vjp(rest | duals, (), seed)[0])

        with users_code(Stage.FORWARD, self.device):
            if self._is_nested:
                outputs = torch.func.jvp(forward, (primals,), (tangents,))[1]
            else:
                with forward_ad.dual_level():
                    duals = {
                        name: forward_ad.make_dual(primals[name], tangents[name])
                        for name in primals
                    }
                    outputs = {name: tangent_in(dual) for name, dual in forward(duals).items()}
        return outputs, Pullback(sources, outputs, device=self.device)
