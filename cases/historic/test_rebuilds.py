"""Each rebuilt fault gives the old wrong answer, and its operator the right one, on a known input.

These inputs show that the rebuilds are faithful. The trials never see them. Those of the layers
are in tests/catalogue/test_layers.py.
"""

from math import inf, nan

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cases.historic.faults import CHARGES, FAULTS
from cases.historic.rebuild import RIGHT

RAISES, OUTPUT = "raises", "output"


class Constant(nn.Module):
    def __init__(self, s):
        super().__init__()
        self.s = s

    def forward(self, half):
        return torch.full_like(half, self.s), torch.zeros_like(half)


def coupling(s_f, s_g, mode="staged"):
    return {"input": [[1, 1]], "f": Constant(s_f), "g_net": Constant(s_g), "mode": mode}


def scaled(x):
    plain = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1, "rule": {}}
    plain |= {"cover_all": False, "order": "late", "sanity_check": False}
    return {"x": [[[[x]]]], "weight": [[[[1]]]], "scale": 1024, **plain}


TWICE, ONCE = torch.tensor([0, 0]), torch.tensor([0])
WRITES = {"x": [0], "dim": 0, "index": TWICE}
DECONV = {"y": [[[[1], [1]]]], "weight": [[[[1]]]], "stride": 2, "output_size": (2, 2)}

# The call, in which a list is a tensor; the cotangent; what to look at; then wrong and right.
ROWS = {
    "affine_inverse_swapped": (coupling(1, 1, "whole"), [[1, 0]], "input", [0, 1], [1, 0]),
    "affine_staged_scale": (coupling(1, 2), [[0, 1]], "input", [0, 1], [0, 2]),
    "affine_inverse_staged_scale": (coupling(2, 1), [[1, 0]], "input", [1, 0], [0.5, 0]),
    "expand_minus_one": ({"x": [0, 0], "sizes": (-1,)}, [1, 2], "x", RAISES, [1, 2]),
    "repeat_zero": ({"x": [0], "repeats": (0,)}, 1, "x", RAISES, [0]),
    "set_item_broadcast": ({"x": [0, 0], "key": ..., "value": [0]}, [1, 2], "value", RAISES, [3]),
    "duplicate_writes": ({"x": [0], "key": TWICE, "value": [0, 0]}, 1, "value", [1, 1], [0, 1]),
    "duplicate_writes.index_copy": (WRITES | {"source": [0, 0]}, 1, "source", [1, 1], [0, 1]),
    "duplicate_writes.scatter": (WRITES | {"src": [0, 0]}, 1, "src", [1, 1], [0, 1]),
    "scatter_large_src": (WRITES | {"index": ONCE, "src": [0, 0]}, 1, "src", RAISES, [1, 0]),
    "cumsum_cancellation": (
        {"x": [0] * 3, "dim": 0},
        [1e17, 1, 1],
        "x",
        [1e17, 1, 1],
        [1e17, 2, 1],
    ),
    "cumsum_infinity": ({"x": [0, 0], "dim": 0}, [inf, 1], "x", [nan, nan], [inf, 1]),
    "scan_empty": ({"x": [], "dim": 0}, 1, "x", RAISES, []),
    "cumprod_cancellation": ({"x": [1, 1e-20, 1], "dim": 0}, 1, "x", [1, 1, 1e-20], [1, 2, 1e-20]),
    "cumprod_underflow": ({"x": [0.5, 5e-324], "dim": 0}, [0, 1], "x", [0, 0], [5e-324, 0.5]),
    "cumprod_negative_dim": ({"x": [[0, 2]], "dim": -1}, 1, "x", RAISES, [3, 0]),
    "no_conjugate": ({"a": [1], "b": [1j]}, 1, "a", [1j], [-1j]),
    "no_conjugate.cumprod": ({"x": [1, 1j], "dim": 0}, [0, 1], "x", [1j, 1], [-1j, 1]),
    "addmm_export_swapped": ({"c": [[1]], "a": [[2]], "b": [[3]], "beta": 2}, 1, OUTPUT, [13], [8]),
    "unscale_early": (scaled(1024), 2**-20, "weight", [0], [2**-20]),
    "unscale_late": (scaled(256), 256, "weight", [inf], [64]),
}
# Autograd sums a gradient of the wrong shape silently, so these show only in the shape returned.
SHAPES = {
    "repeat_extra_axes": ({"x": [0], "repeats": (2, 1)}, 0, (1, 1), (1,)),
    "advanced_add_broadcast": ({"x": [0], "key": TWICE, "value": [0]}, 2, (2,), (1,)),
    "deconv_one_cover_flag": (DECONV, 0, (1, 1, 2, 2), (1, 1, 2, 1)),
}


def run(operator, call, dtype):
    leaves = {
        name: torch.tensor(value, dtype=dtype, requires_grad=True)
        for name, value in call.items()
        if isinstance(value, list)
    }
    copies = {name: leaf.clone() for name, leaf in leaves.items()}
    return operator.implementation(**call | copies), leaves


@pytest.mark.parametrize("name", ROWS)
def test_values(name):
    call, cotangent, target, wrong, right = ROWS[name]
    dtype = getattr(torch, CHARGES[name].dtype)
    for operator, expected in ((FAULTS[name], wrong), (RIGHT[FAULTS[name].name], right)):
        y, leaves = run(operator, call, dtype)
        g = torch.tensor(cotangent, dtype=dtype).expand_as(y)
        if expected is RAISES:
            with pytest.raises((RuntimeError, IndexError)):
                y.backward(g)
            continue
        got = y if target is OUTPUT else torch.autograd.grad(y, leaves[target], g)[0]
        expected = torch.tensor(expected, dtype=dtype)
        assert_close(got.flatten(), expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name):
    call, position, wrong, right = SHAPES[name]
    for operator, expected in ((FAULTS[name], wrong), (RIGHT[FAULTS[name].name], right)):
        y, _ = run(operator, call, torch.float64)
        assert y.grad_fn.apply(torch.ones_like(y))[position].shape == expected
