"""A JAX function. Only an example that holds JAX arrays has this module imported."""

import copyreg
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import is_inexact
from conformance.execution.observation import same_values
from conformance.frameworks.adapter import Adapter, Arguments, Forward, Maybe, filled, with_zeros
from conformance.frameworks.jax_trees import Call, Structures, plain_tree, to_jax, to_torch
from conformance.trees import tensors_among

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

# Reproducers hold copies of local functions, and this class cannot be unpickled unaided.
copyreg.pickle(jax.custom_vjp, lambda rule: (object.__new__, (type(rule),), vars(rule)))


def from_jax(fn: Callable[..., Any], structures: Structures | None = None) -> Callable[..., Any]:
    """The same function, of torch tensors."""
    return JaxFunction(fn, structures or {}).function


class JaxFunction(Adapter):
    """One compilation for each shape and dtype serves the forward and the backward.

    Replica 0 of an output comes from the function's forward rule, and replica 1 from the function.
    """

    has_double_backward = True
    survives_fork = False

    def __init__(self, fn: Callable[..., Any], structures: Structures) -> None:
        super().__init__(fn, _only_rule(fn))
        self._structures = structures
        self._plain = jax.jit(self._output, static_argnums=0)  # only ever traced
        self._compiled = jax.jit(self._both_ways, static_argnums=(0, 1))
        self._can_compile = True
        self._usual: dict[Call, tuple[int, ...]] = {}  # the most inputs that were differentiated
        self._drawing: dict[Call, bool] = {}
        self._derivatives: dict[tuple[Call, tuple[int, ...]], JaxFunction] = {}

    def construction(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        return from_jax, (self.kernel, *filter(None, [self._structures])), {}

    def __reduce__(self) -> Any:
        return JaxFunction, (self.kernel, self._structures), {"function": self.function}

    def replica_name(self, replica: int) -> str:
        return "in a plain call" if replica else "under differentiation"

    def has_own_rules(self, arguments: Arguments) -> bool:
        tensors = tensors_among(arguments)
        with suppress(*_NEEDS_VALUES), _wide_enough(tensors):
            traced = self._plain.trace(Call.of(arguments), list(map(to_jax, tensors)))
            return any(map(_is_own_rule, _equations(traced.jaxpr)))
        return True

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> Forward:
        tensors, call = tensors_among(arguments), Call.of(arguments)
        wrt = tuple(at for at, is_needed in enumerate(needed) if is_needed)
        usual = self._usual[call] = max(self._usual.get(call, ()), wrt, key=len)
        with _wide_enough(tensors) as is_widened:
            arrays, results = list(map(to_jax, tensors)), None
            if is_widened and self._draws_wide(call, arrays):
                # A refusal of float64, so that differences are taken in the tested dtype.
                raise TypeError("under x64 it draws other random numbers")
            # If it is the backward that raises, it will do so again in its turn.
            with suppress(Raised), users_code(Stage.BACKWARD):
                results = self._run(call, wrt or usual, arrays, None)
            ruled, plain = jax.tree.map(
                to_torch, (results or self._run(call, (), arrays, None))[:2]
            )
        output = ruled if wrt and not self.replica else plain
        outputs = tensors_among(output)
        if wrt and not all(map(same_values, tensors_among(ruled), tensors_among(plain))):
            self.differing.add(1)

        def pullback(cotangents: Maybe) -> Maybe:
            seeds = filled(output, with_zeros(cotangents, outputs))
            floating = [
                e for e in jax.tree.leaves(seeds) if torch.is_tensor(e) and is_inexact(e.dtype)
            ]
            if torch.is_grad_enabled():
                found = self._derivative(call, wrt)(tensors, floating)
            else:
                with _wide_enough(tensors):
                    gradients = self._run(call, wrt, arrays, list(map(to_jax, floating)))[2]
                    found = list(map(to_torch, gradients))
            return list(map(dict(zip(wrt, found, strict=True)).get, range(len(tensors))))

        return Forward(output, pullback)

    def _draws_wide(self, call: Call, arrays: list[Any]) -> bool:
        if call not in self._drawing:
            self._drawing[call] = False
            with suppress(*_NEEDS_VALUES):
                equations = _equations(self._plain.trace(call, arrays).jaxpr)
                self._drawing[call] = any(e.params.get("bit_width") == 64 for e in equations)
        return self._drawing[call]

    def _run(self, call: Call, wrt: tuple[int, ...], arrays: list[Any], cotangents: Any) -> Any:
        if self._can_compile:
            try:
                seeds = self._zeros(call, arrays) if cotangents is None else cotangents
                return self._compiled(call, wrt, arrays, seeds)
            except _NEEDS_VALUES:  # it branches on values in Python, as `jax.grad` allows
                self._can_compile = False
        return self._both_ways(call, wrt, arrays, cotangents)

    def _zeros(self, call: Call, arrays: list[Any]) -> list[Any]:
        """Placed as real cotangents are, or they would be compiled for again."""
        device = next((each.device for each in arrays), None)
        outlines = _floating(self._plain.eval_shape(call, arrays))
        return jax.device_put([np.zeros(each.shape, each.dtype) for each in outlines], device)

    def _output(self, call: Call, arrays: Sequence[Any]) -> Any:
        args, kwargs = call.with_arrays(arrays)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for key, structure in self._structures.items():
            names = plain_tree(jax.tree.unflatten(structure, range(structure.num_leaves)))
            given[key] = jax.tree.unflatten(structure, [given[key][name] for name in names])
        positional = [given.pop(at) for at in range(len(args))]
        return jax.tree.map(jnp.asarray, plain_tree(self.kernel(*positional, **given)))

    def _both_ways(self, call: Call, wrt: tuple[int, ...], arrays: Any, cotangents: Any) -> Any:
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

    def _derivative(self, call: Call, wrt: tuple[int, ...]) -> "JaxFunction":
        def backward(arrays: Any, cotangents: Any) -> Any:
            return self._both_ways(call, wrt, arrays, cotangents)[2]

        return self._derivatives.setdefault((call, wrt), JaxFunction(backward, {}))


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for each in jax.extend.core.subjaxprs(jaxpr):
        yield from _equations(each)


def _is_own_rule(equation: Any) -> bool:
    """JAX's own functions have rules too, as `relu` does."""
    if (rule := equation.params.get("jvp_jaxpr_fun")) is None:
        return equation.primitive.name.startswith("custom_")
    written = rule.debug_info
    if (written.func_filename or "").endswith("custom_derivatives.py"):  # `defjvps` hides it
        written = equation.params["call_jaxpr"].debug_info
        if not isinstance(getattr(jax.nn, written.func_name, None), jax.custom_jvp):
            return True
    return not (written.func_filename or "").startswith(jax.__path__[0])


def _only_rule(fn: Any) -> Any:
    """That of the function, or of the one that it calls by name: where a finding points."""
    called = [fn]
    if inspect.isfunction(fn):
        with suppress(ValueError):  # a closure cell that is still empty
            names = inspect.getclosurevars(fn)
            called += [*names.nonlocals.values(), *names.globals.values()]
    rules = [each.bwd for each in called if isinstance(each, jax.custom_vjp)]
    rules += [each.jvp for each in called if isinstance(each, jax.custom_jvp)]
    return rules[0] if len(rules) == 1 else None


def _floating(tree: Any) -> list[Any]:
    return [each for each in jax.tree.leaves(tree) if jnp.issubdtype(each.dtype, jnp.inexact)]


@contextmanager
def _wide_enough(tensors: Sequence[torch.Tensor]) -> Iterator[bool]:
    """Only a call on float64 departs from the user's x64 setting. Gives whether this one does."""
    is_wide = any(each.dtype.to_real() == torch.float64 for each in tensors)
    is_on = jax.enable_x64.value
    with jax.enable_x64(is_wide or is_on):
        yield is_wide and not is_on
