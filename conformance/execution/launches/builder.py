"""The operations of Triton's interpreter, corrected to compute as compiled code does."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle

from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.launches import formats
from conformance.execution.launches.addresses import tensor_at
from conformance.execution.launches.device_library import erf, libdevice_function, ptx_result
from conformance.execution.launches.launch_log import Launch, RoundingSample, Uninterpretable
from conformance.execution.launches.memory import LaunchMemory, kernel_line

_NARROW = frozenset(formats.TORCH_DTYPES) - {"fp64", "fp32"}
# All but the first are computed as float32 is.
_DOT_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
_TF32_STEP = 2.0**-10
_NEGLIGIBLE = 2**-8  # of the tested roundoff: a sample leaves out smaller errors
_SELECTING = frozenset([np.minimum, np.maximum, np.fmin, np.fmax, np.abs, np.negative])
_ATOMICS: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "FADD": np.add,
    "MIN": np.fmin,
    "UMIN": np.fmin,
    "MAX": np.fmax,
    "UMAX": np.fmax,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": lambda old, new: new,
}


def _least_dot_size(left: Any, right: Any) -> tuple[int, int, int]:
    """Return the least M, N and K that NVIDIA's tensor cores take."""
    return 1, 1, 32 if left.scalar.primitive_bitwidth == 8 else 16


def _disturbed(values: np.ndarray, noise: RoundingSample, size: float) -> np.ndarray:
    """Return float64 values with a relative error that is a function of each, as rounding is."""
    bits = np.asarray(values, np.float64).view(np.int64)
    error = ((bits ^ (bits >> 32)) * np.int64(noise.key | 1)) * (2.0**-63 * size * noise.gain)
    is_exact = bits << 20 == 0  # as counts and powers of two are, in any format
    return np.where(is_exact, values, values * (1 + error))


class Builder(InterpreterBuilder):
    """The builder of the launch that `start` was last called for."""

    def __init__(self) -> None:
        super().__init__()
        self.options = InterpreterOptions(
            sanitize_overflow=False, allowed_dot_input_precisions=_DOT_PRECISIONS
        )
        self.codegen_fns["min_dot_size"] = _least_dot_size

    def start(self, launch: Launch, memory: LaunchMemory) -> None:
        self.launch, self.memory = launch, memory
        self.is_wide = launch.nominal_dtype is not None
        self._real = np.dtype(np.float64 if self.is_wide else np.float32)
        # Rounding to float8 is a quantisation, and part of the function even in a wide run.
        narrow = [name for name in _NARROW if name.startswith("fp8") or not self.is_wide]
        self._rounders: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            name: partial(formats.rounded, name=name) for name in narrow
        }
        for name in ("fp32", "fp16", "bf16") if self.is_wide and launch.noise else ():
            assert launch.noise
            size = min(roundoff(formats.TORCH_DTYPES[name]), launch.noise.roundoff)
            if size > _NEGLIGIBLE * launch.noise.roundoff:
                self._rounders[name] = partial(_disturbed, noise=launch.noise, size=size)

    def held_as(self, dtype: Any) -> np.dtype[Any]:
        """Return the NumPy dtype of a block of this scalar type."""
        if dtype.name in formats.TORCH_DTYPES and dtype.name != "fp64":
            return self._real
        return formats.memory_dtype(dtype.name)

    def result(self, values: Any, dtype: Any) -> Any:
        """Return the handle of newly computed values, rounded to their type."""
        if rounder := self._rounders.get(dtype.name):
            values = rounder(values)
        return TensorHandle(values.astype(self.held_as(dtype), copy=False), dtype)

    def as_terms(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        """Return values that are to be summed, with the errors that a sample gives their sum."""
        has_errors = self.launch.noise and self.is_wide and dtype.name in self._rounders
        return self._rounders[dtype.name](values) if has_errors else values

    # Constants and casts

    def get_null_value(self, dtype: Any) -> Any:
        return TensorHandle(np.zeros(1, self.held_as(dtype)), dtype)

    def get_fp32(self, value: float) -> Any:
        return TensorHandle(np.array([value], self._real), tl.float32)

    def get_fp16(self, value: float) -> Any:
        return self.result(np.array([value], np.float64), tl.float16)

    def get_bf16(self, value: float) -> Any:
        return self.result(np.array([value], np.float64), tl.bfloat16)

    def get_all_ones_value(self, dtype: Any) -> Any:
        return TensorHandle(~np.zeros(1, self.held_as(dtype)), dtype)

    def create_splat(self, block: Any, scalar: Any) -> Any:
        values = np.empty(block.shape, scalar.data.dtype)
        values[...] = scalar.data
        return TensorHandle(values, scalar.dtype)

    def create_unsplat(self, block: Any) -> Any:
        return TensorHandle(block.data.reshape(1), block.dtype)

    def cast_impl(self, source: Any, target: Any) -> Any:
        values, dtype = source.data, target.scalar
        if values.dtype.kind == "f" and dtype.is_int():  # a GPU saturates, and takes NaN for 0
            limits = np.iinfo(self.held_as(dtype))
            highest = np.nextafter(limits.max + 1.0, 0)
            values = np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, highest)
        elif dtype.name == "fp32" and source.dtype.name != "fp64":
            return TensorHandle(values.astype(self._real, copy=False), dtype)
        return self.result(values, dtype)

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Any:
        dtype = target.scalar
        is_exact = self.is_wide and not dtype.is_fp8()
        if rounding is not None and rounding.name == "RTZ" and not is_exact:
            values = formats.rounded(source.data, dtype.name, toward_zero=True)
            return TensorHandle(values.astype(self._real), dtype)
        return self.result(source.data, dtype)

    def create_bitcast(self, source: Any, target: Any) -> Any:
        dtype = target.scalar
        bits = formats.encoded(source.data, source.dtype.name)
        values = formats.decoded(bits.view(formats.memory_dtype(dtype.name)), dtype.name)
        return TensorHandle(values.astype(self.held_as(dtype), copy=False), dtype)

    create_ptr_to_int = create_bitcast

    def create_int_to_ptr(self, source: Any, target: Any) -> Any:
        return TensorHandle(self.memory.pointers_from(source.data, tensor_at), target.scalar)

    # Arithmetic

    def _computed(self, values: np.ndarray, dtype: Any, operation: Any) -> Any:
        if values.dtype.kind == "b":
            return TensorHandle(values, tl.int1)
        if dtype.name in self._rounders and operation not in _SELECTING:
            return self.result(values, dtype)
        return TensorHandle(values, dtype)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        if left.data.dtype.kind == "b" and operation in (np.add, np.subtract):
            operation = np.bitwise_xor  # one bit wraps around, as any integer does
        return self._computed(operation(left.data, right.data), left.dtype, operation)

    def unary_op(self, operand: Any, operation: Any) -> Any:
        return self._computed(operation(operand.data), operand.dtype, operation)

    def create_ashr(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.right_shift)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, operand: Any, low: Any, high: Any, propagates: Any) -> Any:
        larger, smaller = (
            (np.maximum, np.minimum) if propagates.name == "ALL" else (np.fmax, np.fmin)
        )
        return TensorHandle(smaller(larger(operand.data, low.data), high.data), operand.dtype)

    def create_select(self, condition: Any, left: Any, right: Any) -> Any:
        return TensorHandle(np.where(condition.data, left.data, right.data), left.dtype)

    def create_fabs(self, operand: Any) -> Any:
        return self.unary_op(operand, np.abs)

    def create_erf(self, operand: Any) -> Any:
        return self.result(erf(operand.data), operand.dtype)

    def create_rsqrt(self, operand: Any) -> Any:
        return self.result(1 / np.sqrt(operand.data, dtype=np.float64), operand.dtype)

    def create_fma(self, left: Any, right: Any, addend: Any) -> Any:
        return self.result(left.data.astype(np.float64) * right.data + addend.data, addend.dtype)

    def create_dot(self, left: Any, right: Any, addend: Any, precision: Any, *_: Any) -> Any:
        factors, noise = [left.data, right.data], self.launch.noise
        is_tf32 = left.dtype.name == "fp32" and precision.name == "TF32"
        if noise and self.is_wide and left.dtype.name == "fp32":
            size = min(_TF32_STEP if is_tf32 else SINGLE_ROUNDOFF, 2 * noise.roundoff)
            factors = [_disturbed(factor, noise, size) for factor in factors]
        elif is_tf32 and not self.is_wide:
            factors = [formats.as_tf32(factor) for factor in factors]
        elif left.dtype.is_int():
            factors = [factor.astype(np.float64) for factor in factors]
        self.launch.count_step(addend.data.size)
        return self.result(np.matmul(*factors) + addend.data, addend.dtype)

    def create_dot_scaled(self, *_: Any) -> Any:
        raise Uninterpretable("`dot_scaled` is not implemented")

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: Sequence[Any], target: Any, *_: Any
    ) -> Any:
        return self._of_library(libdevice_function(symbol)(*map(_exact, operands)), target)

    def create_inline_asm(
        self, text: str, constraints: str, operands: Any, targets: Any, is_pure: bool, pack: int
    ) -> Any:
        if pack != 1 or len(targets) != 1:
            raise Uninterpretable("inline assembly on several values at once is not implemented")
        values, target = ptx_result(text, [_exact(operand) for operand in operands]), targets[0]
        if operands and operands[0].dtype.is_floating() != target.scalar.is_floating():
            # Registers have no types, so the result's bits are read as the stated dtype.
            handle = self.create_bitcast(self.result(values, operands[0].dtype), target)
        else:
            handle = self._of_library(values, target)
        return SimpleNamespace(get_result=lambda position: handle)

    def _of_library(self, values: np.ndarray, target: Any) -> Any:
        return self.cast_impl(TensorHandle(np.asarray(values), tl.float64), target)

    # Memory. The arguments that are left unnamed are hints for the cache.

    def create_load(self, pointers: Any, *hints: Any) -> Any:
        return self._load(pointers, None, 0, is_volatile=hints[-1])

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        if other is not None:
            return self._load(pointers, mask.data, other.data, hints[-1])
        undefined, is_float = self.launch.undefined, pointers.get_element_ty().is_floating()
        fill = undefined(kernel_line()) if undefined and is_float and not mask else 0
        return self._load(pointers, mask.data, fill, hints[-1])

    def create_tensor_pointer_load(self, block: Any, checked: Any, padding: Any, *_: Any) -> Any:
        pointers, mask = block.materialize_pointers(checked)
        return self._load(pointers, mask, _padding(padding))

    def create_descriptor_load(self, descriptor: Any, offsets: Any, *_: Any, **__: Any) -> Any:
        pointers, mask = descriptor.materialize_pointers(offsets)
        return self._load(pointers, _mask_of(mask), _padding(descriptor.padding))

    def create_descriptor_gather(self, descriptor: Any, rows: Any, column: Any, *_: Any) -> Any:
        offsets = ([TensorHandle(row, tl.int32), column] for row in rows.data)
        loaded = [self.create_descriptor_load(descriptor, offset) for offset in offsets]
        return TensorHandle(np.concatenate([row.data for row in loaded]), loaded[0].dtype)

    def _load(self, pointers: Any, mask: Any, other: Any, is_volatile: bool = False) -> Any:
        dtype, addresses = pointers.get_element_ty(), pointers.data
        active = addresses.ravel() if mask is None else addresses[mask]
        loaded = np.zeros(len(active), self.held_as(dtype))
        self.memory.load(active, dtype.name, loaded, is_volatile)
        if len(active) == addresses.size:
            return TensorHandle(loaded.reshape(addresses.shape), dtype)
        values = np.full(addresses.shape, other, loaded.dtype)
        values[mask] = loaded
        return TensorHandle(values, dtype)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        active, stored = _mask_of(mask), values.data
        if stored.shape != active.shape:
            stored = np.broadcast_to(stored, active.shape)
        self.memory.store(pointers.data[active], pointers.get_element_ty().name, stored[active])

    def create_atomic_rmw(self, kind: Any, pointers: Any, values: Any, mask: Any, *_: Any) -> Any:
        active, operation = _mask_of(mask), _ATOMICS[kind.name]
        operands = np.broadcast_to(values.data, active.shape)[active]

        def combine(old: np.ndarray, lanes: np.ndarray) -> np.ndarray:
            return self._computed(operation(old, operands[lanes]), values.dtype, operation).data

        return self._update(pointers, active, combine)

    def create_atomic_cas(self, pointers: Any, expected: Any, values: Any, *_: Any) -> Any:
        def combine(old: np.ndarray, lanes: np.ndarray) -> np.ndarray:
            return np.where(old == expected.data.ravel()[lanes], values.data.ravel()[lanes], old)

        return self._update(pointers, np.ones(pointers.data.shape, bool), combine)

    def create_descriptor_reduce(self, kind: Any, descriptor: Any, values: Any, at: Any) -> None:
        pointers, mask = descriptor.materialize_pointers(at)
        self.create_atomic_rmw(kind, pointers, values, mask)

    def create_atomic_load(self, pointers: Any, mask: Any, *_: Any) -> Any:
        return self._update(pointers, mask.data, lambda old, lanes: old)

    def create_atomic_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        self.create_atomic_rmw(SimpleNamespace(name="XCHG"), pointers, values, mask)

    def _update(self, pointers: Any, mask: np.ndarray, combine: Any) -> Any:
        dtype = pointers.get_element_ty()
        values = np.zeros(mask.shape, self.held_as(dtype))
        old = values[mask]
        self.memory.update(pointers.data[mask], dtype.name, old, combine)
        values[mask] = old
        return TensorHandle(values, dtype)


def _exact(operand: Any) -> np.ndarray:
    """Return an operand's values in a dtype in which a library's function rounds only once."""
    return operand.data.astype(np.float64) if operand.data.dtype.kind == "f" else operand.data


def _mask_of(mask: Any) -> np.ndarray:
    return mask if isinstance(mask, np.ndarray) else mask.data


def _padding(option: Any) -> float:
    """Return what a block pointer or a descriptor reads past its bounds."""
    return torch.nan if option is not None and option.name == "PAD_NAN" else 0
