"""Triton's floating formats.

A block of any format narrower than float64 is held as float32, and rounded after each operation.
Only memory and bitcasts see a format's own bits.
"""

from functools import cache
from typing import Any

import numpy as np
import torch

from conformance.execution.dispatch import unobserved
from conformance.execution.launches.launch_log import Uninterpretable

# By Triton's name for each
TORCH_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_IN_MEMORY = {"fp64": "f8", "fp32": "f4", "fp16": "f2", "bf16": "u2", "int1": "?"}
_TF32_BITS = np.uint32(0xFFFFE000)


@cache
def memory_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype that holds the bits of the Triton type with this name."""
    if name.startswith("pointer"):
        return np.dtype(np.uint64)
    if name.startswith("fp8"):
        if name not in TORCH_DTYPES:
            raise Uninterpretable(f"torch has no dtype like {name}")
        return np.dtype(np.uint8)
    return np.dtype(_IN_MEMORY.get(name, name))


def decoded(bits: np.ndarray, name: str) -> np.ndarray:
    """Return the values that these bits have in a type."""
    if name == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if name == "fp16":
        return bits.astype(np.float32)
    return _float8_values(name)[bits] if name.startswith("fp8") else bits


def encoded(values: np.ndarray, name: str) -> np.ndarray:
    """Return the bits of these values in a type, to which they are rounded if need be."""
    if name == "bf16":
        return (rounded(values, name).view(np.uint32) >> 16).astype(np.uint16)
    if name.startswith("fp8"):
        with unobserved():
            exact = torch.from_numpy(rounded(values, name))
            return exact.to(TORCH_DTYPES[name]).view(torch.uint8).numpy()
    return values.astype(memory_dtype(name), copy=False)


def rounded(values: np.ndarray, name: str, toward_zero: bool = False) -> np.ndarray:
    """Return the nearest values of a format that is narrower than float64, as float32."""
    if toward_zero or name.startswith("fp8"):
        return _saturated(values, name, toward_zero)
    if name == "fp16":
        return values.astype(np.float16).astype(np.float32)
    single = values.astype(np.float32, copy=False)
    if name == "fp32":
        return single
    bits = single.view(np.uint32)
    # Adding just under half a step, and the last bit that is kept, rounds ties to even.
    nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(single == single, nearest, np.float32("nan"))


def as_tf32(values: np.ndarray) -> np.ndarray:
    """Return float32 values as a tensor core reads them, which ignores their last 13 bits."""
    return (values.view(np.uint32) & _TF32_BITS).view(np.float32)


def _saturated(values: np.ndarray, name: str, toward_zero: bool) -> np.ndarray:
    """Return the values rounded to a format, with its largest value for all that are larger."""
    limits = torch.finfo(TORCH_DTYPES[name])
    wide = values.astype(np.float64)
    binade = np.ldexp(0.5, np.frexp(wide)[1])
    step = np.maximum(binade, limits.smallest_normal) * limits.eps
    steps = np.trunc(wide / step) if toward_zero else np.rint(wide / step)
    finite = np.clip(steps * step, -limits.max, limits.max)
    keeps_infinity = np.isinf(wide) & (not name.startswith("fp8"))
    return np.where(keeps_infinity, wide, finite).astype(np.float32)


@cache
def _float8_values(name: str) -> np.ndarray:
    with unobserved():
        return torch.arange(256, dtype=torch.uint8).view(TORCH_DTYPES[name]).float().numpy()
