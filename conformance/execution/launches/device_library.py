"""The functions of NVIDIA's `libdevice`, and single PTX instructions, on NumPy arrays."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from conformance.execution.dispatch import unobserved
from conformance.execution.launches.formats import as_tf32
from conformance.execution.launches.launch_log import Uninterpretable

Elementwise = Callable[..., np.ndarray]


def _in_torch(function: Callable[..., torch.Tensor]) -> Elementwise:
    def call(values: np.ndarray) -> np.ndarray:
        with unobserved():
            return function(torch.from_numpy(values.astype(np.float64))).numpy()

    return call


def _bits(values: np.ndarray) -> np.ndarray:
    """Return the bits of each integer along a new last axis, the lowest first."""
    positions = np.arange(8 * values.itemsize, dtype=values.dtype)
    return (values[..., None] >> positions) & 1


def _first_set(bits: np.ndarray, otherwise: int) -> np.ndarray:
    return np.where(bits.any(-1), bits.argmax(-1), otherwise)


erf = _in_torch(torch.erf)
# Under the names that NumPy does not have, or has with another meaning
_FUNCTIONS: dict[str, Elementwise] = {
    "erf": erf,
    "erfc": _in_torch(torch.erfc),
    "erfcx": _in_torch(torch.special.erfcx),
    "erfinv": _in_torch(torch.erfinv),
    "erfcinv": _in_torch(lambda x: -torch.special.ndtri(x / 2) * 0.5**0.5),
    "normcdf": _in_torch(torch.special.ndtr),
    "normcdfinv": _in_torch(torch.special.ndtri),
    "lgamma": _in_torch(torch.lgamma),
    "cyl_bessel_i0": _in_torch(torch.special.i0),
    "cyl_bessel_i1": _in_torch(torch.special.i1),
    "acos": np.arccos,
    "asin": np.arcsin,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "acosh": np.arccosh,
    "asinh": np.arcsinh,
    "atanh": np.arctanh,
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "exp10": lambda x: 10**x,
    "ex2": np.exp2,
    "lg2": np.log2,
    "pow": np.power,
    "powi": np.power,
    "scalbn": np.ldexp,
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "nearbyint": np.rint,
    "remainder": lambda x, y: x - np.rint(x / y) * y,
    "dim": lambda x, y: np.maximum(x - y, 0),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "finite": np.isfinite,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda x, y, z: x * y + z,
    "neg": np.negative,
    "min": np.fmin,
    "max": np.fmax,
    "mov": np.copy,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "popc": lambda x: _bits(x).sum(-1),
    "clz": lambda x: _first_set(_bits(x)[..., ::-1], 8 * x.itemsize),
    "ffs": lambda x: _first_set(_bits(x), -1) + 1,
}
_FUNCTIONS |= {
    name: getattr(np, name)
    for name in """
        abs add cbrt ceil copysign cos cosh divide exp exp2 expm1 floor fmod hypot isfinite isinf
        isnan ldexp log log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc
    """.split()
}
_TO_INTEGER: dict[str, Elementwise] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}

_CONVERSION = re.compile(r"(?:float|double)2u?(?:int|ll)_(r[nzdu])")
_INSTRUCTION = re.compile(r"[\s{]*(\w+)((?:\.\w+)*)\s+\$0\s*,([^;]*);?[\s}]*")
# These modifiers change no result by more than an approximation may.
_PLAIN_MODIFIERS = frozenset("approx ftz full rn f16 bf16 f32 f64 b32 b64".split())
_ON_INTEGERS = frozenset("mov add sub and or xor not shl popc clz".split())


@cache
def libdevice_function(symbol: str) -> Elementwise:
    """Return the function for a symbol of `libdevice`, or raise `Uninterpretable`."""
    name = symbol.removeprefix("__nv_")
    if conversion := _CONVERSION.fullmatch(name):
        return _TO_INTEGER[conversion[1]]
    if re.fullmatch(r"(u?int|u?ll|double)2(float|double)_rn", name):
        return np.copy
    stem = name.removeprefix("fast_").removesuffix("_rn")
    for prefix in ("", "f", "d", "ll"):  # each may name the type, as may a suffix
        for suffix in ("", "f", "d", "ll"):
            if function := _FUNCTIONS.get(stem.removeprefix(prefix).removesuffix(suffix)):
                return function
    raise Uninterpretable(f"`{symbol}` of libdevice is not implemented")


def ptx_result(text: str, arguments: Sequence[np.ndarray]) -> np.ndarray:
    """Return what one PTX instruction with one result gives, or raise `Uninterpretable`."""
    text = re.sub(r"//.*", "", text)
    if text.strip().startswith("griddepcontrol"):  # it only lets launches overlap
        return np.zeros(1)
    if instruction := _INSTRUCTION.fullmatch(text):
        name, modifiers = instruction[1], set(instruction[2].split(".")[1:])
        operands = [_operand(word.strip(), arguments) for word in instruction[3].split(",")]
        if name == "cvt" and modifiers == {"rna", "tf32", "f32"}:
            half_step = np.uint32(0x1000)
            return as_tf32(operands[0].astype(np.float32).view(np.uint32) + half_step)
        allowed = _PLAIN_MODIFIERS | (
            {"s32", "u32", "s64", "u64"} if name in _ON_INTEGERS else set()
        )
        has_floats = any(operand.dtype.kind == "f" for operand in operands)
        # An instruction on bits must get integers, and one on floats must get floats.
        fits = name == "mov" or has_floats == any("f" in word[:2] for word in modifiers - {"ftz"})
        if name in _FUNCTIONS and modifiers <= allowed and fits:
            return _FUNCTIONS[name](*operands)
    raise Uninterpretable(f"the inline assembly `{' '.join(text.split())[:60]}` is not implemented")


def _operand(word: str, arguments: Sequence[np.ndarray]) -> Any:
    if re.fullmatch(r"\$[1-9]\d*", word):
        return arguments[int(word[1:]) - 1]
    if re.fullmatch("0[fF][0-9a-fA-F]{8}", word):
        return np.uint32(int(word[2:], 16)).view(np.float32)
    if re.fullmatch(r"-?\d+\.\d*", word):
        return np.float32(word)
    if re.fullmatch(r"-?\d+|0x[0-9a-fA-F]+", word):
        return np.int64(int(word, 0))
    raise Uninterpretable(f"the operand `{word}` of inline assembly is not implemented")
