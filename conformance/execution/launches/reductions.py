"""Reductions and scans on whole arrays. Triton's own interpreter goes element by element."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from conformance.execution.launches.builder import Builder

_plain = tl.core._unwrap_if_constexpr
_EXTREMES = {"_elementwise_max": np.fmax, "_elementwise_min": np.fmin}


def reduce(
    builder: Builder, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any
) -> Any:
    """Return what `tl.reduce` gives, whose parameters have these names."""
    blocks, axis = _as_list(input), _plain(axis)
    arrays, dtypes = [block.handle.data for block in blocks], [block.dtype for block in blocks]
    kept_shape = [1 if axis is None else extent for extent in arrays[0].shape]
    if axis is None:
        arrays = [array.ravel() for array in arrays]
    else:
        kept_shape[axis] = 1
    axis, name = axis or 0, _standard_name(combine_fn)
    if name in _EXTREMES:
        arrays = [_EXTREMES[name].reduce(arrays[0], axis, keepdims=True)]
    elif name == "_sum_combine" and _sums_exactly_enough(dtypes[0]):
        terms = builder.as_terms(arrays[0], dtypes[0])
        total = terms.sum(axis, _accumulator(terms), keepdims=True)
        arrays = [builder.result(total, dtypes[0]).data]
    while (length := arrays[0].shape[axis]) > 1:  # it is a power of two
        halves = [np.arange(start, length, 2) for start in (0, 1)]
        operands = [array.take(half, axis) for half in halves for array in arrays]
        arrays = _combined(combine_fn, operands, dtypes)
    arrays = [array.reshape(kept_shape) if keep_dims else array.squeeze(axis) for array in arrays]
    return _like(input, arrays, dtypes)


def scan(
    builder: Builder, input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any
) -> Any:
    """Return what `tl.associative_scan` gives."""
    blocks, axis = _as_list(input), _plain(axis)
    order = slice(None, None, -1 if reverse else 1)
    arrays = [np.moveaxis(block.handle.data, axis, 0)[order] for block in blocks]
    dtypes = [block.dtype for block in blocks]
    if _standard_name(combine_fn) == "_sum_combine" and _sums_exactly_enough(dtypes[0]):
        terms = builder.as_terms(arrays[0], dtypes[0])
        arrays = [builder.result(terms.cumsum(0, _accumulator(terms)), dtypes[0]).data]
    else:
        # After each round, an entry has combined twice as many of those up to itself.
        for distance in (2**power for power in range(len(arrays[0]).bit_length() - 1)):
            earlier = [np.roll(array, distance, 0) for array in arrays]
            combined = _combined(combine_fn, [*earlier, *arrays], dtypes)
            arrays = [
                np.concatenate([array[:distance], new[distance:]])
                for array, new in zip(arrays, combined, strict=True)
            ]
    return _like(input, [np.moveaxis(array[order], 0, axis) for array in arrays], dtypes)


def _standard_name(combine_fn: Any) -> str:
    function = _plain(combine_fn).fn
    return function.__name__ if function.__module__ == tl.standard.__name__ else ""


def _sums_exactly_enough(dtype: Any) -> bool:
    """Return whether one rounding does for a sum. In half precision, each addition's counts."""
    return dtype.is_int() or dtype.primitive_bitwidth >= 32


def _accumulator(terms: np.ndarray) -> Any:
    return np.float64 if terms.dtype.kind == "f" else None


def _combined(
    combine_fn: Any, operands: Sequence[np.ndarray], dtypes: Sequence[Any]
) -> list[np.ndarray]:
    """Return what a function of scalars gives for all entries of these arrays."""
    results = _plain(combine_fn)(*map(_tensor, operands, [*dtypes, *dtypes]))
    return [np.broadcast_to(block.handle.data, operands[0].shape) for block in _as_list(results)]


def _as_list(blocks: Any) -> list[Any]:
    return [blocks] if isinstance(blocks, tl.tensor) else list(blocks)


def _like(blocks: Any, arrays: Sequence[np.ndarray], dtypes: Sequence[Any]) -> Any:
    """Return one tensor or a tuple of them, as `blocks` is."""
    tensors = tuple(map(_tensor, arrays, dtypes))
    return tensors[0] if isinstance(blocks, tl.tensor) else tensors


def _tensor(values: np.ndarray, dtype: Any) -> Any:
    if not values.ndim:
        return tl.tensor(TensorHandle(values.reshape(1), dtype), dtype)
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))
