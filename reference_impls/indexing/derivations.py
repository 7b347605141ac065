"""The closed forms of writing, in NumPy. `pick` applies an operator's index to an array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reference_impls.analytic import Array, Derivation, selection, unbroadcast

Pick = Callable[[Array], Array]


def _destinations(x: Array, pick: Pick) -> Array:
    return np.asarray(pick(np.arange(x.size).reshape(x.shape)))


def _spread(value: Any, shape: tuple[int, ...]) -> Array:
    """`value` broadcast to `shape`, after dropping its surplus leading unit axes."""
    surplus = max(np.ndim(value) - len(shape), 0)
    return np.broadcast_to(np.reshape(value, np.shape(value)[surplus:]), shape)


def overwriting(
    x: Array, pick: Pick, name: str, value: Any, trim: Pick = lambda value: value
) -> Derivation:
    """`pick(x) = trim(value)`, where the last writer wins. `name` is that of the value."""
    destinations = _destinations(x, pick)
    # NumPy leaves the winner of a repeated assignment undefined, so find it first.
    last = np.full(x.size, -1)
    np.maximum.at(last, destinations.ravel(), np.arange(destinations.size))
    written = last >= 0

    def write(x: Array, **source: Any) -> Array:
        y = x.flatten()
        y[written] = _spread(trim(source[name]), destinations.shape).ravel()[last[written]]
        return y.reshape(x.shape)

    return selection(write, x=x, **{name: value})


def adding(x: Array, pick: Pick, name: str, value: Any) -> Derivation:
    """`pick(x) += value`, where repeated destinations accumulate."""
    destinations = _destinations(x, pick)
    y = x.flatten()
    np.add.at(y, destinations.ravel(), _spread(value, destinations.shape).ravel())

    def pullback(g: Array) -> dict[str, Array]:
        if not isinstance(value, np.ndarray):
            return {"x": g}
        return {"x": g, name: unbroadcast(np.ravel(g)[destinations], value.shape)}

    return y.reshape(x.shape), pullback
