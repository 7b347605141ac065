"""A JAX function. Only an example that holds JAX arrays has this module imported."""

import copyreg
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import is_inexact
from conformance.execution.observation import same_values
from conformance.frameworks.adapter import Adapter, Arguments, Forward, Maybe, filled, with_zeros
from conformance.frameworks.arrays import as_tensor
from conformance.trees import tensors_among

Structures = Mapping[int | str, Any]  # by argument: the pytree that was flattened into a dict
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

# Reproducers hold copies of local functions, and this class cannot be unpickled unaided.
copyreg.pickle(jax.custom_vjp, lambda rule: (object.__new__, (type(rule),), vars(rule)))


def from_jax(fn: Callable[..., Any], structures: Structures | None = None) -> Callable[..., Any]:
    """The same function, of torch tensors."""
    return JaxFunction(fn, structures or {}).function


def holds_arrays(tree: Any) -> bool:
    return any(isinstance(each, jax.Array) for each in jax.tree.leaves(tree))


def as_example(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Arguments, Structures]:
    """With tensors for arrays, and dicts for the pytrees that only JAX can take apart."""
    tensors: dict[int, torch.Tensor] = {}

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray) or _is_key(leaf):
            return leaf
        return tensors.setdefault(id(leaf), _tensor(jnp.asarray(leaf)))

    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    structures = {k: jax.tree.structure(v) for k, v in given.items() if not _is_plain(v)}
    given = {key: jax.tree.map(converted, _plain(each)) for key, each in given.items()}
    return (tuple(given.pop(at) for at in range(len(args))), given), structures


def _is_key(array: Any) -> bool:
    """A random key is a constant, also in its older form."""
    is_raw = array.dtype == jnp.uint32 and array.shape == (2,)
    return is_raw or jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_plain(tree: Any) -> bool:
    if isinstance(tree, dict | list | tuple):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or jax.tree_util.all_leaves([tree])


def _plain(tree: Any) -> Any:
    if _is_plain(tree):
        return tree
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _array(tensor: torch.Tensor) -> jax.Array:
    """A copy, since JAX takes it that an array never changes."""
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return jax.dlpack.from_dlpack(dense)


def _tensor(array: jax.Array) -> torch.Tensor:
    return as_tensor(array).clone()


class _Constant:
    """An argument that is compiled in. 1 is not True here, and what has no hash goes by id."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = type(value), value if isinstance(value, Hashable) else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key == other._key


class _Call(NamedTuple):
    """All of a call but its tensors."""

    structure: Any
    leaves: tuple[_Constant | int, ...]  # an int is a tensor's position

    @classmethod
    def of(cls, arguments: Arguments) -> "_Call":
        values, structure = jax.tree.flatten(filled(arguments, map(_Position, count())))
        return cls(structure, tuple(e if type(e) is _Position else _Constant(e) for e in values))

    def with_arrays(self, arrays: Sequence[Any]) -> Arguments:
        values = [e.value if isinstance(e, _Constant) else arrays[e] for e in self.leaves]
        return jax.tree.unflatten(self.structure, values)


class _Position(int):
    pass


class JaxFunction(Adapter):
    """One compilation for each shape and dtype serves the forward and the backward.

    Replica 0 of an output comes from the function's forward rule, and replica 1 from the function.
    """

    has_double_backward = True

    def __init__(self, fn: Callable[..., Any], structures: Structures) -> None:
        super().__init__(fn, getattr(fn, "bwd", None) or getattr(fn, "jvp", None))
        self._structures = structures
        self._outline = jax.jit(self._output, static_argnums=0).eval_shape
        self._compiled = jax.jit(self._both_ways, static_argnums=(0, 1))
        self._can_compile = True
        self._usual: dict[_Call, tuple[int, ...]] = {}  # the most inputs that were differentiated
        self._derivatives: dict[tuple[_Call, tuple[int, ...]], JaxFunction] = {}

    def construction(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        return from_jax, (self.kernel, *filter(None, [self._structures])), {}

    def __reduce__(self) -> Any:
        return JaxFunction, (self.kernel, self._structures)

    def replica_name(self, replica: int) -> str:
        return "in a plain call" if replica else "under differentiation"

    def has_own_rules(self, arguments: Arguments) -> bool:
        tensors = tensors_among(arguments)
        with suppress(*_NEEDS_VALUES), _wide_enough(tensors):
            trace = jax.make_jaxpr(partial(self._output, _Call.of(arguments)))
            return _has_own_rules(trace(list(map(_array, tensors))).jaxpr)
        return True

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> Forward:
        tensors, call = tensors_among(arguments), _Call.of(arguments)
        wrt = tuple(at for at, is_needed in enumerate(needed) if is_needed)
        usual = self._usual[call] = max(self._usual.get(call, ()), wrt, key=len)
        with _wide_enough(tensors):
            arrays, results = list(map(_array, tensors)), None
            # If it is the backward that raises, it will do so again in its turn.
            with suppress(Raised), users_code(Stage.BACKWARD):
                results = self._run(call, wrt or usual, arrays, None)
            ruled, plain = jax.tree.map(_tensor, (results or self._run(call, (), arrays, None))[:2])
        output = ruled if wrt and not self.replica else plain
        outputs = tensors_among(output)
        if wrt and not all(map(same_values, tensors_among(ruled), tensors_among(plain))):
            self.differing.add(1)

        def pullback(cotangents: Maybe) -> Maybe:
            seeds = filled(output, with_zeros(cotangents, outputs))
            floating = [each for each in jax.tree.leaves(seeds) if is_inexact(each.dtype)]
            if torch.is_grad_enabled():
                found = self._derivative(call, wrt)(tensors, floating)
            else:
                with _wide_enough(tensors):
                    gradients = self._run(call, wrt, arrays, list(map(_array, floating)))[2]
                    found = list(map(_tensor, gradients))
            return list(map(dict(zip(wrt, found, strict=True)).get, range(len(tensors))))

        return Forward(output, pullback)

    def _run(self, call: _Call, wrt: tuple[int, ...], arrays: list[Any], cotangents: Any) -> Any:
        if self._can_compile:
            try:
                seeds = self._zeros(call, arrays) if cotangents is None else cotangents
                return self._compiled(call, wrt, arrays, seeds)
            except _NEEDS_VALUES:  # it branches on values in Python, as `jax.grad` allows
                self._can_compile = False
        return self._both_ways(call, wrt, arrays, cotangents)

    def _zeros(self, call: _Call, arrays: list[Any]) -> list[Any]:
        """Placed as real cotangents are, or they would be compiled for again."""
        device = next((each.device for each in arrays), None)
        outlines = _floating(self._outline(call, arrays))
        return jax.device_put([np.zeros(each.shape, each.dtype) for each in outlines], device)

    def _output(self, call: _Call, arrays: Sequence[Any]) -> Any:
        args, kwargs = call.with_arrays(arrays)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for key, structure in self._structures.items():
            names = _plain(jax.tree.unflatten(structure, range(structure.num_leaves)))
            given[key] = jax.tree.unflatten(structure, [given[key][name] for name in names])
        positional = [given.pop(at) for at in range(len(args))]
        return jax.tree.map(jnp.asarray, _plain(self.kernel(*positional, **given)))

    def _both_ways(self, call: _Call, wrt: tuple[int, ...], arrays: Any, cotangents: Any) -> Any:
        """The output of the forward rule, that of the function, and the gradients."""

        def of_variables(*variables: Any) -> Any:
            chosen = dict(zip(wrt, variables, strict=True))
            output = self._output(call, [chosen.get(*each) for each in enumerate(arrays)])
            return _floating(output), output

        plain = self._output(call, arrays)
        if not wrt:
            return plain, plain, []
        _, pullback, ruled = jax.vjp(of_variables, *(arrays[at] for at in wrt), has_aux=True)
        # JAX's complex cotangents are the conjugates of torch's.
        gradients = pullback(list(map(jnp.conj, cotangents))) if cotangents else ()
        return ruled, plain, list(map(jnp.conj, gradients))

    def _derivative(self, call: _Call, wrt: tuple[int, ...]) -> "JaxFunction":
        def backward(arrays: Any, cotangents: Any) -> Any:
            return self._both_ways(call, wrt, arrays, cotangents)[2]

        return self._derivatives.setdefault((call, wrt), JaxFunction(backward, {}))


def _has_own_rules(jaxpr: Any) -> bool:
    """JAX's own functions have rules too, as `relu` does."""
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("custom_"):
            rule = equation.params.get("jvp_jaxpr_fun")
            if not (rule and (rule.debug_info.func_filename or "").startswith(jax.__path__[0])):
                return True
    return any(map(_has_own_rules, jax.extend.core.subjaxprs(jaxpr)))


def _floating(tree: Any) -> list[Any]:
    return [each for each in jax.tree.leaves(tree) if jnp.issubdtype(each.dtype, jnp.inexact)]


def _wide_enough(tensors: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    """Only a call on float64 departs from the user's x64 setting."""
    is_wide = any(each.dtype.to_real() == torch.float64 for each in tensors)
    return jax.enable_x64(is_wide or jax.enable_x64.value)
