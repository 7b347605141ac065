"""A coupling as a layer."""

import copy

from torch import Tensor, nn

from reference_impls.couplings.functions import Mode, couple, make_steps


class ReversibleBlock(nn.Module):
    """Owns F and G, so that a G copied from F is trained too."""

    def __init__(
        self,
        f: nn.Module,
        g_net: nn.Module | None = None,
        *,
        affine: bool = False,
        mode: Mode = "staged",
        keep_input: bool = False,
    ) -> None:
        super().__init__()
        self.f, self.g_net = f, copy.deepcopy(f) if g_net is None else g_net
        self.affine, self.mode, self.keep_input = affine, mode, keep_input

    def forward(self, input: Tensor) -> Tensor:
        steps = make_steps(self.f, self.g_net, self.affine, inverse=False)
        return couple(input, steps, self.mode, self.keep_input)

    def inverse(self, input: Tensor) -> Tensor:
        steps = make_steps(self.f, self.g_net, self.affine, inverse=True)
        return couple(input, steps, self.mode, self.keep_input)
