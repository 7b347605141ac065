"""The six dtypes that can be tested, and their rounding."""

from functools import cache

import torch

from conformance.errors import UsageError

REAL = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
COMPLEX = (torch.complex128, torch.complex64)
ALL = REAL + COMPLEX
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # in bytes


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    known = dict(zip(map(dtype_name, ALL), ALL, strict=True))
    name = str(dtype).removeprefix("torch.")
    if name not in known:
        raise UsageError(f"unknown dtype {name!r}; choose from {', '.join(known)}")
    return known[name]


def is_inexact(dtype: torch.dtype) -> bool:
    """Return whether the dtype is real floating-point or complex."""
    return dtype.is_floating_point or dtype.is_complex


def is_float8(dtype: torch.dtype) -> bool:
    """Return whether it is an 8-bit float. Torch has no arithmetic for these, so they are fixed."""
    return dtype.is_floating_point and dtype.itemsize == 1


@cache
def roundoff(dtype: torch.dtype) -> float:
    """Return the unit roundoff u, which is the largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


SINGLE_ROUNDOFF = roundoff(torch.float32)
TF32_ROUNDOFF = 2.0**-11


@cache
def smallest_subnormal(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps


@cache
def with_precision(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """Return `dtype`'s kind (integer, real or complex) at the precision of another dtype."""
    if dtype.is_complex:
        return torch.complex128 if precision.to_real() == torch.float64 else torch.complex64
    return precision.to_real() if dtype.is_floating_point else dtype


@cache
def at_least(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """Return `dtype` at this precision if it is a narrower one of the six, and else as it is."""
    is_narrower = dtype in ALL and roundoff(dtype) > roundoff(precision)
    return with_precision(dtype, precision) if is_narrower else dtype


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in float64 or complex128. One of integers is returned as it is."""
    wide = with_precision(tensor.dtype, torch.float64)
    return tensor if tensor.dtype == wide else tensor.to(dtype=wide)
