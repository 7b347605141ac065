"""The share of gradient entries that float16 loses, with and without adaptive loss scaling.

pytest -s benchmarks/test_underflow.py
"""

import pytest
import torch
from tabulate import tabulate

from reference_impls.loss_scaling import ScaleChooser
from tests.catalogue.scaled_stack import gradients, lost_share, make_stack

UNBOUNDED = {"scale": 1, "chooser": ScaleChooser(bounded=False)}
SETTINGS = {
    "no scaling": {},
    "constant scale of 128": {"scale": 128, "chooser": ScaleChooser("fixed", constant=1)},
    "adaptive": {"scale": 1},
    "adaptive, bounds off": UNBOUNDED,
    "the same, float32 weights": UNBOUNDED | {"weight_dtype": torch.float32},
}


@pytest.mark.parametrize("depth", [5, 8])
def test_underflow(depth):
    stack = make_stack(depth, channels=16, size=32)
    true_x, *true_weights = gradients(stack, torch.float32)
    true_weights = torch.stack(true_weights)
    # A weight gradient is unscaled before it is stored, so no scale can save these entries.
    unstorable = lost_share(true_weights.half(), true_weights)
    rows = {}
    for name, options in SETTINGS.items():
        grad_x, *grad_weights = gradients(stack, torch.float16, **options)
        rows[name] = (
            lost_share(grad_x, true_x),
            lost_share(torch.stack(grad_weights), true_weights),
            ((grad_x - true_x).norm() / true_x.norm()).item(),
        )
    print(f"\n{depth} float16 layers against float32; {unstorable:.2%} of dW rounds to 0 as it is")
    headers = ["", "dx lost", "dW lost", "dx error"]
    print(tabulate([(name, *row) for name, row in rows.items()], headers, floatfmt=".2%"))
    assert rows["adaptive"][0] < rows["no scaling"][0]
    assert max(rows["the same, float32 weights"][:2]) < 0.01
