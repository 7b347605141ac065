"""The historic faults of the affine couplings."""

import torch

from cases.historic.rebuild import faulty
from reference_impls.couplings import affine_coupling_inverse
from reference_impls.couplings.functions import couple
from reference_impls.couplings.steps import InverseStep, Step
from reference_impls.loss_scaling.carrier import Boundary


def swapped_halves(input, f, g_net, mode="staged", keep_input=False):
    if mode == "whole":
        input = Boundary.apply(input, input.dtype, lambda g: torch.roll(g, g.shape[1] // 2, 1))
    return affine_coupling_inverse(input, f, g_net, mode=mode, keep_input=keep_input)


class _PassesCotangentUnscaled:
    def pullback(self, grad, old, new, s):
        return grad, *super().pullback(grad, old, new, s)[1:]


class UnscaledStep(_PassesCotangentUnscaled, Step):
    """g2 in place of sG*g2."""


class UnscaledInverseStep(_PassesCotangentUnscaled, InverseStep):
    """g1 in place of g1/sF."""


def staged_scale(input, f, g_net, mode="staged", keep_input=False):
    steps = Step("f", f, 0, True), UnscaledStep("g_net", g_net or f, 1, True)
    return couple(input, steps, mode, keep_input)


def inverse_staged_scale(input, f, g_net, mode="staged", keep_input=False):
    steps = InverseStep("g_net", g_net or f, 1, True), UnscaledInverseStep("f", f, 0, True)
    return couple(input, steps, mode, keep_input)


FAULTS = {
    "affine_inverse_swapped": faulty("affine_coupling_inverse", swapped_halves),
    "affine_staged_scale": faulty("affine_coupling", staged_scale),
    "affine_inverse_staged_scale": faulty("affine_coupling_inverse", inverse_staged_scale),
}
