"""A third party's catalogue."""

from pathlib import Path

import kernels
import torch

from conformance import Domain, Operator

KNOWN_FAILURES = Path(__file__).with_name("acme-known.toml")
CATALOGUE = [
    Operator(
        f"acme_{kernel.__name__}",
        kernel,
        framework=lambda x: x * x,
        domain=Domain(x="rows columns"),
        dtypes=(torch.float64, torch.float32),
    )
    for kernel in (kernels.square, kernels.lopsided)
]
