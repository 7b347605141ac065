"""This adapter takes a JAX function. It is imported only for an example that holds JAX arrays."""

import copyreg
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from conformance.execution.function import same_values
from conformance.frameworks.adapter import (
    Adapter,
    Arguments,
    Construction,
    ForwardResult,
    OptionalTensors,
    cotangent_like,
    with_tensors_replaced,
)
from conformance.frameworks.pairs import as_tensor
from conformance.trees import leaves, tensors_among

Structures = Mapping[int | str, Any]  # by argument: the pytree that was flattened into a dict
Positions = tuple[int, ...]  # among the tensors of a call

# JAX raises these if a function that is being traced looks at its values.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

# Reproducers hold copies of local functions, and this class cannot be unpickled unaided.
copyreg.pickle(jax.custom_vjp, lambda rule: (object.__new__, (type(rule),), vars(rule)))


def from_jax(fn: Callable[..., Any], structures: Structures | None = None) -> Callable[..., Any]:
    """Return the same function, as one of torch tensors."""
    return JaxFunction(fn, structures or {}).function


def as_example(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Arguments, Structures]:
    """Return the call with tensors for arrays, and dicts for pytrees that only JAX takes apart."""
    tensors: dict[int, torch.Tensor] = {}  # an array that is given twice stays one input

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        is_untyped_key = leaf.dtype == jnp.uint32 and leaf.shape == (2,)
        if is_untyped_key or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        return tensors.setdefault(id(leaf), _to_torch(jnp.asarray(leaf)))

    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    structures = {
        key: jax.tree.structure(tree) for key, tree in given.items() if not _is_plain(tree)
    }
    given = {key: jax.tree.map(converted, _plain_tree(tree)) for key, tree in given.items()}
    return (tuple(given.pop(position) for position in range(len(args))), given), structures


class _Position(int):
    """The position of a tensor among those of its call."""


class _StaticValue:
    """An argument that is compiled in. Copies of it are equal, so they share one compilation."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = type(value), *((name, _key_of(leaf)) for name, leaf in leaves(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticValue) and self._key == other._key


def _key_of(leaf: Any) -> object:
    """Return a key by which 1 is not True. What has no hash goes by its identity."""
    try:
        return type(leaf), hash(leaf), leaf
    except TypeError:
        return id(leaf)


class _StaticCall(NamedTuple):
    """All of a call but its tensors, in a form that `jax.jit` takes as a static argument."""

    structure: Any
    leaves: tuple[_StaticValue | _Position, ...]

    @classmethod
    def of(cls, arguments: Arguments) -> "_StaticCall":
        numbered = with_tensors_replaced(arguments, map(_Position, count()))
        flat, structure = jax.tree.flatten(numbered)
        static = [leaf if type(leaf) is _Position else _StaticValue(leaf) for leaf in flat]
        return cls(structure, tuple(static))

    def with_arrays(self, arrays: Sequence[Any]) -> Arguments:
        values = [arrays[leaf] if isinstance(leaf, int) else leaf.value for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, values)


class JaxFunction(Adapter):
    """A JAX function. One compilation for each shape and dtype serves forward and backward.

    Replica 0 of an output comes from the function's forward rule, and replica 1 from the function.
    """

    has_double_backward = True
    survives_fork = False

    def __init__(self, fn: Callable[..., Any], structures: Structures) -> None:
        super().__init__(fn, _only_rule(fn))
        self._structures = structures
        self._traceable = jax.jit(self._output, static_argnums=0)  # it is traced, but never run
        self._compiled = jax.jit(self._forward_and_backward, static_argnums=(0, 1))
        self._can_compile = True
        # A call without gradients reuses what was compiled for the most gradients so far.
        self._widest_wrt: dict[_StaticCall, Positions] = {}
        self._draws_64_bits: dict[_StaticCall, bool] = {}
        self._backwards: dict[tuple[_StaticCall, Positions], JaxFunction] = {}

    def construction(self) -> Construction:
        return from_jax, (self.kernel, self._structures) if self._structures else (self.kernel,), {}

    def __reduce__(self) -> Any:
        return JaxFunction, (self.kernel, self._structures), {"function": self.function}

    def replica_name(self, replica: int) -> str:
        return "in a plain call" if replica else "under differentiation"

    def has_own_rules(self, arguments: Arguments) -> bool:
        tensors = tensors_among(arguments)
        with suppress(*_NEEDS_VALUES), _x64_if_needed(tensors):
            traced = self._traceable.trace(_StaticCall.of(arguments), list(map(_to_jax, tensors)))
            return any(map(_is_own_rule, _equations(traced.jaxpr)))
        return True

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> ForwardResult:
        tensors, call = tensors_among(arguments), _StaticCall.of(arguments)
        wrt = tuple(position for position, is_needed in enumerate(needed) if is_needed)
        self._widest_wrt[call] = max(self._widest_wrt.get(call, ()), wrt, key=len)
        with _x64_if_needed(tensors) as is_switched_on:
            arrays = list(map(_to_jax, tensors))
            if is_switched_on and self._draws_other_numbers_under_x64(call, arrays):
                # This refuses float64, so that differences are taken in the tested dtype.
                raise TypeError("under x64 it draws other random numbers")
            results = None
            # If it is the backward that raises, it will do so again in its turn.
            with suppress(Raised), users_code(Stage.BACKWARD):
                results = self._run(call, wrt or self._widest_wrt[call], arrays, None)
            results = results or self._run(call, (), arrays, None)
            by_rule, plain = jax.tree.map(_to_torch, results[:2])
        output = by_rule if wrt and self.replica == 0 else plain
        if wrt and not all(map(same_values, tensors_among(by_rule), tensors_among(plain))):
            self.differing.add(1)

        def pullback(cotangents: OptionalTensors) -> OptionalTensors:
            in_jax_order = filter(
                torch.is_tensor, jax.tree.leaves(cotangent_like(output, cotangents))
            )
            floating = [cotangent for cotangent in in_jax_order if is_inexact(cotangent.dtype)]
            if torch.is_grad_enabled():
                gradients = self._differentiable_backward(call, wrt)(tensors, floating)
            else:
                with _x64_if_needed(tensors):
                    _, _, gradients = self._run(call, wrt, arrays, list(map(_to_jax, floating)))
                    gradients = list(map(_to_torch, gradients))
            by_position = dict(zip(wrt, gradients, strict=True))
            return [by_position.get(position) for position in range(len(tensors))]

        return ForwardResult(output, pullback)

    def _draws_other_numbers_under_x64(self, call: _StaticCall, arrays: list[Any]) -> bool:
        if call not in self._draws_64_bits:
            self._draws_64_bits[call] = False
            with suppress(*_NEEDS_VALUES):
                equations = _equations(self._traceable.trace(call, arrays).jaxpr)
                widths = [equation.params.get("bit_width") for equation in equations]
                self._draws_64_bits[call] = 64 in widths
        return self._draws_64_bits[call]

    def _run(self, call: _StaticCall, wrt: Positions, arrays: list[Any], cotangents: Any) -> Any:
        """Return what `_forward_and_backward` does, compiled if the function can be."""
        if self._can_compile:
            try:
                given = self._zero_cotangents(call, arrays) if cotangents is None else cotangents
                return self._compiled(call, wrt, arrays, given)
            except _NEEDS_VALUES:  # it branches on values in Python, as `jax.grad` allows
                self._can_compile = False
        return self._forward_and_backward(call, wrt, arrays, cotangents)

    def _zero_cotangents(self, call: _StaticCall, arrays: list[Any]) -> list[Any]:
        """Return zeros on the device of real cotangents, so that one compilation serves both."""
        device = arrays[0].device if arrays else None
        outputs = _floating_leaves(self._traceable.eval_shape(call, arrays))
        return jax.device_put([np.zeros(output.shape, output.dtype) for output in outputs], device)

    def _output(self, call: _StaticCall, arrays: Sequence[Any]) -> Any:
        """Return the function's output. It gets its own pytrees back, in place of our dicts."""
        args, kwargs = call.with_arrays(arrays)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for key, structure in self._structures.items():
            names = _plain_tree(jax.tree.unflatten(structure, range(structure.num_leaves)))
            given[key] = jax.tree.unflatten(structure, [given[key][name] for name in names])
        positional = [given.pop(position) for position in range(len(args))]
        return jax.tree.map(jnp.asarray, _plain_tree(self.kernel(*positional, **given)))

    def _forward_and_backward(
        self, call: _StaticCall, wrt: Positions, arrays: Any, cotangents: Any
    ) -> Any:
        """Return the output of the forward rule, that of the function, and the gradients."""

        def of_variables(*variables: Any) -> Any:
            by_position = dict(enumerate(arrays)) | dict(zip(wrt, variables, strict=True))
            output = self._output(call, list(by_position.values()))
            return _floating_leaves(output), output

        plain = self._output(call, arrays)
        if not wrt:
            return plain, plain, []
        variables = [arrays[position] for position in wrt]
        _, pullback, by_rule = jax.vjp(of_variables, *variables, has_aux=True)
        # JAX's complex cotangents are the conjugates of torch's.
        gradients = pullback(list(map(jnp.conj, cotangents))) if cotangents else ()
        return by_rule, plain, list(map(jnp.conj, gradients))

    def _differentiable_backward(self, call: _StaticCall, wrt: Positions) -> "JaxFunction":
        """Return the backward as a function of tensors and cotangents, for a double backward."""

        def backward(arrays: Any, cotangents: Any) -> Any:
            return self._forward_and_backward(call, wrt, arrays, cotangents)[2]

        return self._backwards.setdefault((call, wrt), JaxFunction(backward, {}))


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _is_own_rule(equation: Any) -> bool:
    """Return whether an equation has a rule of the user's. JAX has its own too, as for `relu`."""
    rule = equation.params.get("jvp_jaxpr_fun")
    if rule is None:
        return equation.primitive.name.startswith("custom_")
    origin = rule.debug_info
    if (origin.func_filename or "").endswith("custom_derivatives.py"):  # `defjvps` hides it
        origin = equation.params["call_jaxpr"].debug_info
        if not isinstance(getattr(jax.nn, origin.func_name, None), jax.custom_jvp):
            return True
    return not (origin.func_filename or "").startswith(jax.__path__[0])


def _only_rule(fn: Any) -> Any:
    """Return the one derivative rule that `fn` has or calls by name, for findings to point at."""
    callees = [fn]
    if inspect.isfunction(fn):
        with suppress(ValueError):  # a closure cell that is still empty
            variables = inspect.getclosurevars(fn)
            callees += [*variables.nonlocals.values(), *variables.globals.values()]
    rules = [callee.bwd for callee in callees if isinstance(callee, jax.custom_vjp)]
    rules += [callee.jvp for callee in callees if isinstance(callee, jax.custom_jvp)]
    return rules[0] if len(rules) == 1 else None


@contextmanager
def _x64_if_needed(tensors: Sequence[torch.Tensor]) -> Iterator[bool]:
    """Switch x64 on for a call on float64, and give whether the user had it off."""
    is_needed = any(tensor.dtype.to_real() == torch.float64 for tensor in tensors)
    was_on = jax.enable_x64.value
    with jax.enable_x64(is_needed or was_on):
        yield is_needed and not was_on


def _floating_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _is_plain(tree: Any) -> bool:
    """Return whether all the containers of a pytree are dicts, lists and tuples."""
    if isinstance(tree, dict | list | tuple):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or jax.tree_util.all_leaves([tree])


def _plain_tree(tree: Any) -> Any:
    """Return a plain pytree as it is, and any other as a dict by the paths of its leaves."""
    if _is_plain(tree):
        return tree
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    """Return a copy, since JAX takes it that an array never changes."""
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return jax.dlpack.from_dlpack(dense)


def _to_torch(array: jax.Array) -> Any:
    """Return a copy as a tensor. A typed random key has no tensor, and stays as it is."""
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else as_tensor(array).clone()
