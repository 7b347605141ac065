"""NumPy helpers shared by the closed-form gradients. No implementation may use them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Array = np.ndarray
# From one cotangent per floating output to the gradients by argument name.
Pullback = Callable[..., Mapping[str, Any]]
Derivation = tuple[Any, Pullback]


def unbroadcast(grad: Array, shape: Sequence[int]) -> Array:
    """Sum away the leading axes that `shape` lacks, then those where it has extent 1."""
    grad = np.sum(grad, axis=tuple(range(np.ndim(grad) - len(shape))))
    units = tuple(axis for axis in range(-np.ndim(grad), 0) if shape[axis] == 1)
    return np.reshape(np.sum(grad, axis=units, keepdims=True), shape)


def selection(forward: Callable[..., Any], **inputs: Any) -> Derivation:
    """Outputs and pullback of a function that only moves, copies and drops entries.

    Running `forward` on numbered entries shows where each output entry came from, and its
    cotangent is added there. An input is an array, a list of arrays, or a Python scalar, which
    gets no gradient. `forward` takes them by name, leaves them unchanged, and returns an array or
    a sequence of arrays.
    """
    count = 0

    def number(value: Any) -> Any:
        nonlocal count
        if isinstance(value, list | tuple):
            return [number(part) for part in value]
        count += np.size(value)
        return np.arange(count - np.size(value), count).reshape(np.shape(value))

    numbers = {name: number(value) for name, value in inputs.items()}
    origins = forward(**numbers)
    if not isinstance(origins, list | tuple):
        origins = [origins]

    def pullback(*cotangents: Array) -> dict[str, Any]:
        total = np.zeros(count, np.result_type(*cotangents))
        for origin, cotangent in zip(origins, cotangents, strict=True):
            np.add.at(total, np.ravel(origin), np.ravel(cotangent))

        def collect(where: Any) -> Any:
            if isinstance(where, list):
                return [collect(part) for part in where]
            return np.asarray(total[where])

        return {
            name: collect(numbers[name])
            for name, value in inputs.items()
            if isinstance(value, np.ndarray | list | tuple)
        }

    return forward(**inputs), pullback
