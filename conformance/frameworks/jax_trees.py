"""JAX's arrays and pytrees as tensors in plain containers, and back."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from conformance.frameworks.adapter import Arguments, filled
from conformance.frameworks.arrays import as_tensor

Structures = Mapping[int | str, Any]  # by argument: the pytree that was flattened into a dict


def as_example(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Arguments, Structures]:
    """With tensors for arrays, and dicts for the pytrees that only JAX can take apart."""
    tensors: dict[int, torch.Tensor] = {}

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray) or _is_key(leaf):
            return leaf
        return tensors.setdefault(id(leaf), to_torch(jnp.asarray(leaf)))

    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    structures = {k: jax.tree.structure(v) for k, v in given.items() if not _is_plain(v)}
    given = {key: jax.tree.map(converted, plain_tree(each)) for key, each in given.items()}
    return (tuple(given.pop(at) for at in range(len(args))), given), structures


def _is_key(array: Any) -> bool:
    """A random key is a constant, also in its older form."""
    is_raw = array.dtype == jnp.uint32 and array.shape == (2,)
    return is_raw or jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_plain(tree: Any) -> bool:
    if isinstance(tree, dict | list | tuple):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or jax.tree_util.all_leaves([tree])


def plain_tree(tree: Any) -> Any:
    """One with a node of the user's own class becomes a dict, by the paths of its leaves."""
    if _is_plain(tree):
        return tree
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """A copy, since JAX takes it that an array never changes."""
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return jax.dlpack.from_dlpack(dense)


def to_torch(array: jax.Array) -> Any:
    """A typed random key has no tensor, and stays as it is."""
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else as_tensor(array).clone()


class _Constant:
    """An argument that is compiled in. 1 is not True here, and what has no hash goes by id."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key: object = type(value), hash(value), value
        except TypeError:
            self._key = id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key == other._key


class Call(NamedTuple):
    """All of a call but its tensors."""

    structure: Any
    leaves: tuple[_Constant | int, ...]  # an int is a tensor's position

    @classmethod
    def of(cls, arguments: Arguments) -> "Call":
        values, structure = jax.tree.flatten(filled(arguments, map(_Position, count())))
        return cls(structure, tuple(e if type(e) is _Position else _Constant(e) for e in values))

    def with_arrays(self, arrays: Sequence[Any]) -> Arguments:
        values = [e.value if isinstance(e, _Constant) else arrays[e] for e in self.leaves]
        return jax.tree.unflatten(self.structure, values)


class _Position(int):
    pass
