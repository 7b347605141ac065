"""An example that holds another library's arrays is turned into one that holds tensors."""

import copy
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from conformance.boundary import Raised, Stage, users_code
from conformance.errors import UsageError, one_line
from conformance.execution.isolation import isolated
from conformance.frameworks.adapter import adapter_of
from conformance.frameworks.pairs import (
    JAX,
    NUMPY,
    TORCH,
    Pair,
    as_tensor,
    libraries_among,
    library_of,
    pair_on,
)
from conformance.trees import map_leaves


def in_torch(fn: Any, args: tuple[Any, ...], kwargs: Any, reference: Any) -> tuple[Any, ...]:
    """Return the same four, with tensors for arrays, and with functions that take tensors."""
    libraries = libraries_among((args, kwargs))
    if TORCH in libraries or not (callable(fn) and isinstance(kwargs, Mapping)):
        return fn, args, kwargs, reference
    adapt: Callable[[Any], Any]
    if isinstance(adapter_of(fn), Pair) and libraries:
        library = min(libraries - {NUMPY} or libraries)  # an accelerator's may come with NumPy's
        converted, adapt = _with_tensors((args, dict(kwargs))), partial(_on_arrays, library)
    elif _holds_jax_arrays((args, dict(kwargs))):
        from conformance.frameworks.jax_functions import as_example, from_jax

        converted, structures = as_example(args, kwargs)
        adapt = partial(from_jax, structures=structures)
    else:
        return fn, args, kwargs, reference
    adapted = adapt(fn)
    if reference is fn:
        reference = adapted
    elif callable(reference):
        returned = _libraries_returned(reference, (args, kwargs), converted)
        if returned == {NUMPY}:  # which JAX could not trace
            reference = _on_arrays(NUMPY, reference)
        elif TORCH not in returned:
            reference = adapt(reference)
    return adapted, *converted, reference


def _holds_jax_arrays(tree: Any) -> bool:
    return "jax" in sys.modules and JAX in libraries_among(sys.modules["jax"].tree.leaves(tree))


def _with_tensors(arguments: Any) -> Any:
    tensors: dict[int, Any] = {}  # an array that is given twice stays one input

    def converted(_: str, leaf: Any) -> Any:
        try:
            return tensors.setdefault(id(leaf), as_tensor(leaf)) if library_of(leaf) else leaf
        except (TypeError, ValueError) as error:
            raise UsageError(f"torch cannot hold an array of {leaf.dtype} ({error})") from error

    return map_leaves(converted, arguments)


def _on_arrays(library: str, fn: Any) -> Any:
    """Return a function of tensors that calls `fn`, a pair or a forward, on a library's arrays."""
    if isinstance(pair := adapter_of(fn), Pair):
        return pair_on(library, pair.kernel, pair.backward)
    return pair_on(library, fn, None)


def _libraries_returned(reference: Any, arrays: Any, tensors: Any) -> set[str]:
    """Return the libraries whose arrays the reference returns, which tells what it is written in.

    The example's own arrays are tried first, since `x.std()`, say, takes both kinds and differs.
    """

    def copied(_: str, leaf: Any) -> Any:
        return copy.deepcopy(leaf) if library_of(leaf) else leaf

    def result_on(arguments: Any) -> Any:
        args, kwargs = map_leaves(copied, arguments)
        with isolated("cpu"), users_code(Stage.FORWARD):
            return reference(*args, **kwargs)

    try:
        return libraries_among(result_on(arrays))
    except Raised as first:
        try:
            result_on(tensors)
        except Raised as second:
            errors = f"{one_line(first.error)}; and on tensors {one_line(second.error)}"
            raise UsageError(f"the reference raises on the example: {errors}") from first.error
    return {TORCH}
