"""Where Triton runs: on a GPU if there is one, and otherwise in the interpreter."""

import torch

IS_INTERPRETED = not torch.cuda.is_available()
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
# The interpreter runs one program after another, in Python.
PROFILE = "quick" if IS_INTERPRETED else "default"


def normal(*shape: int) -> torch.Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))
    return values.to(DEVICE).requires_grad_()
