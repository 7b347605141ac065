"""The activation memory of a reversible chain by depth, beside plain autograd's.

pytest benchmarks/test_reversible_memory.py -s
"""

import pytest
import torch
from tabulate import tabulate
from torch import nn

from benchmarks.measuring import peak_bytes
from reference_impls.couplings import Adapted, additive_coupling, affine_coupling
from reference_impls.couplings.declarations import forward_framework

SHAPE = (8, 16, 32, 32)
DEPTHS = (4, 10, 20, 40)


def make_module(affine):
    half = SHAPE[1] // 2
    layers = nn.Conv2d(half, half, 3, padding=1), nn.Tanh(), nn.Conv2d(half, half, 1)
    module = nn.Sequential(*layers)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(0.3)  # keeps 40 blocks well conditioned
    return Adapted(module) if affine else module


def peak_activations(block, pairs, **options):
    """The allocator's peak in one forward and backward, in inputs, and the input gradient."""
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for parameter in nn.ModuleList(module for pair in pairs for module in pair).parameters():
        parameter.grad = torch.zeros_like(parameter)  # allocated here, so that it is not counted

    def step():
        y = x.clone()
        for f, g_net in pairs:
            y = block(y, f, g_net, **options)
        y.square().sum().backward()

    return peak_bytes(step) / x.nbytes, x.grad


@pytest.mark.parametrize("coupling", [additive_coupling, affine_coupling])
def test_reversible_memory(coupling):
    torch.manual_seed(0)
    rows = []
    for depth in DEPTHS:
        pairs = [[make_module(coupling is affine_coupling) for _ in "fg"] for _ in range(depth)]
        plain, true = peak_activations(forward_framework, pairs)
        rows.append([depth, plain])
        for mode in ("staged", "whole"):
            peak, grad = peak_activations(coupling, pairs, mode=mode)
            assert (grad - true).norm() < 1e-4 * true.norm()
            rows[-1].append(peak)
    growth = [deep / shallow for shallow, deep in zip(rows[0][1:], rows[-1][1:], strict=True)]
    rows.append([f"{DEPTHS[-1]} over {DEPTHS[0]}", *growth])
    print(f"\n{coupling.__name__}: peak memory of forward and backward, in inputs of {SHAPE}")
    print(tabulate(rows, ["depth", "plain autograd", "staged", "whole"], floatfmt=".2f"))
    assert growth[0] > 5 and max(growth[1:]) < 1.05
