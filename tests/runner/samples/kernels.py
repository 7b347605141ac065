"""A user's kernels. With MENDED in the environment, `lopsided` becomes right."""

import ctypes
import os
import time
from pathlib import Path

import torch


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * ctx.saved_tensors[0] * grad, None


def example():
    return torch.linspace(0.5, 2, 12).reshape(3, 4)


def square(x):
    return _Square.apply(x, 2)


def lopsided(x):
    return _Square.apply(x, 2 if "MENDED" in os.environ else 3)


def doubled(x):
    return _Square.apply(x, 4)


def segfaults(x):
    if x.dtype == torch.float16:
        ctypes.string_at(0)
    return square(x)


def hangs(x):
    if x.dtype == torch.float16:
        ctypes.PyDLL(None).sleep(600)  # inside C, holding the GIL
    return square(x)


def waits(x):
    Path("waiting").touch()
    time.sleep(600)
    return square(x)
