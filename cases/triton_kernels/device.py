"""Where Triton runs. Import this before Triton, which reads the variable as it loads."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
# The interpreter runs one program after another, in Python.
PROFILE = "quick" if IS_INTERPRETED else "default"


def normal(*shape: int) -> torch.Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))
    return values.to(DEVICE).requires_grad_()
