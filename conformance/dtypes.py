"""The six dtypes, and their rounding."""

import torch

from conformance.errors import UsageError

REAL = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
COMPLEX = (torch.complex128, torch.complex64)
ALL = REAL + COMPLEX


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    known = {dtype_name(each): each for each in ALL}
    name = str(dtype).removeprefix("torch.")
    if name not in known:
        raise UsageError(f"unknown dtype {name!r}; choose from {', '.join(known)}")
    return known[name]


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_float8(dtype: torch.dtype) -> bool:
    """Torch has no arithmetic for these, so such an operand is a constant, and is never widened."""
    return dtype.is_floating_point and dtype.itemsize == 1


def roundoff(dtype: torch.dtype) -> float:
    """The unit roundoff u: the largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


SINGLE_ROUNDOFF = roundoff(torch.float32)


def smallest_subnormal(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps


def with_precision(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """`dtype`'s kind (integer, real or complex) at the precision of another dtype."""
    if dtype.is_complex:
        return torch.complex128 if precision.to_real() == torch.float64 else torch.complex64
    return precision.to_real() if dtype.is_floating_point else dtype


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(with_precision(tensor.dtype, torch.float64))
