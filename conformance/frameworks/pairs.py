"""`from_pair` adapts a forward and a backward that autograd knows nothing about.

They may take another library's arrays, which share their memory with the tensors.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import torch

from conformance.devices import device_among
from conformance.dtypes import is_inexact
from conformance.errors import UsageError
from conformance.frameworks.adapter import (
    Adapter,
    Arguments,
    Construction,
    ForwardResult,
    OptionalTensors,
    cotangent_like,
)
from conformance.trees import leaves, map_leaves, tensors_among

TORCH, NUMPY, JAX = "torch", "numpy", "jax.numpy"


def from_pair(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Return one function that `check` takes, made of a forward and a backward.

    Both get the kind of array that the example holds: torch's, NumPy's or CuPy's.

    Args:
        forward: `forward(*args)` returns `(out, saved)`. `out` may be nested.
        backward: `backward(saved, g)` gets a cotangent like `out`. It returns one gradient for
            each floating array among the arguments, or else one for each argument, with None
            where there is none.
    """
    for role, given in (("forward", forward), ("backward", backward)):
        if not callable(given):
            raise UsageError(f"the pair's {role} must be callable, not {type(given).__name__}")
    return pair_on(TORCH, forward, backward)


def pair_on(library: str, forward: Any, backward: Any) -> Callable[..., Any]:
    """Return a function of tensors, which hands the pair this library's views of them."""
    return Pair(library, forward, backward).function


class Pair(Adapter):
    """A forward and a backward, which take the arrays of `library`.

    Without a backward it is a reference, which returns only its output and takes no gradient.
    """

    def __init__(self, library: str, forward: Any, backward: Any) -> None:
        super().__init__(forward, backward)
        self.library = library

    def construction(self) -> Construction:
        if self.library == TORCH:
            return from_pair, (self.kernel, self.backward), {}
        return pair_on, (self.library, self.kernel, self.backward), {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.backward is None:
            return self._call_as_reference((args, kwargs))
        # A reference is first called on the example's own arrays, and is then just its forward.
        if self.library == TORCH and TORCH not in libraries_among((args, kwargs)):
            return _output_and_saved(self.kernel(*args, **kwargs))[0]
        return super().__call__(*args, **kwargs)

    def _call_as_reference(self, arguments: Arguments) -> Any:
        """Return the forward's output. NumPy computes it on the CPU, wherever the tensors are."""
        device = device_among(tensors_among(arguments))
        if self.library == NUMPY:
            arguments = _moved(arguments, "cpu")
        args, kwargs = as_arrays(arguments, self.library, device)
        output = as_tensors(self.kernel(*args, **kwargs), self.library)
        return _moved(output, device) if self.library == NUMPY else output

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> ForwardResult:
        device = device_among(tensors_among(arguments))
        args, kwargs = as_arrays(arguments, self.library, device)
        arrays, saved = _output_and_saved(self.kernel(*args, **kwargs))
        output = as_tensors(arrays, self.library, tensors_among(arguments))

        def pullback(cotangents: OptionalTensors) -> OptionalTensors:
            cotangent = as_arrays(cotangent_like(output, cotangents), self.library, device)
            returned = as_tensors(self.backward(saved, cotangent), self.library)
            gradients = _gradients_by_name(returned, self._in_signature_order(arguments))
            named_leaves = (*leaves(arguments[0]), *leaves(arguments[1]))
            names = [name for name, leaf in named_leaves if isinstance(leaf, torch.Tensor)]
            return [
                gradients.get(name) if is_needed else None
                for name, is_needed in zip(names, needed, strict=True)
            ]

        return ForwardResult(output, pullback)

    def _in_signature_order(self, arguments: Arguments) -> dict[str, Any]:
        """Return the arguments in the forward's own order, with None for those left out."""
        args, kwargs = arguments
        ordered = {f"[{position}]": argument for position, argument in enumerate(args)}
        with suppress(ValueError):  # a compiled function has no signature
            for parameter in list(inspect.signature(self.kernel).parameters.values())[len(args) :]:
                if parameter.kind is not parameter.VAR_KEYWORD:
                    ordered[parameter.name] = None
        return ordered | kwargs


def _output_and_saved(result: Any) -> tuple[Any, Any]:
    is_sequence = isinstance(result, tuple | list)
    if not (is_sequence and len(result) == 2):
        got = f"{len(result)} values" if is_sequence else f"one {type(result).__name__}"
        raise UsageError(f"the pair's forward must return (out, saved), but it returned {got}")
    return result[0], result[1]


def _gradients_by_name(returned: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return what a backward returned, by the names of the leaves that it belongs to."""
    gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
    floating = [
        name for name, leaf in leaves(arguments) if torch.is_tensor(leaf) and is_inexact(leaf.dtype)
    ]
    is_flat = all(gradient is None or torch.is_tensor(gradient) for gradient in gradients)
    by_array = dict(zip(floating, gradients, strict=False))
    if is_flat and len(gradients) == len(floating):
        return by_array
    if len(gradients) > len(arguments):
        raise ValueError(f"it returns {len(gradients)} gradients for {len(arguments)} arguments")
    by_argument = dict(leaves(dict(zip(arguments, gradients, strict=False))))
    receivers = {name for name, gradient in by_argument.items() if gradient is not None}
    # The gradients may still go by array, with None for optional arrays that this call leaves out.
    surplus = gradients[len(floating) :]
    is_padded = is_flat and surplus and all(gradient is None for gradient in surplus)
    if is_padded and not receivers.issubset(floating):
        return by_array
    if any(isinstance(leaf, np.inexact) for name, leaf in leaves(arguments) if name in receivers):
        raise UsageError(
            "the pair's backward returns a gradient for a NumPy scalar, which is an option and "
            "would go unchecked; give it as an array, as in np.array(2.0)"
        )
    return by_argument


def library_of(value: Any) -> str | None:
    """Return the module whose array this is, or None. Any with DLPack will do, such as `cupy`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return TORCH if isinstance(value, torch.Tensor) else NUMPY
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
        return JAX
    package = type(value).__module__.partition(".")[0]
    is_array = hasattr(value, "__dlpack__") and hasattr(sys.modules.get(package), "from_dlpack")
    return package if is_array else None


def libraries_among(tree: Any) -> set[str]:
    """Return the modules whose arrays a tree holds."""
    return set(filter(None, (library_of(leaf) for _, leaf in leaves(tree))))


def _as_array(tensor: torch.Tensor, library: str) -> Any:
    tensor = tensor.detach()
    if library == TORCH:
        return tensor
    tensor = tensor.resolve_conj().resolve_neg()
    if library != NUMPY:
        return import_module(library).from_dlpack(tensor)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(import_module("ml_dtypes").bfloat16)
    return tensor.numpy()


def as_tensor(array: Any) -> torch.Tensor:
    """Return an array or a number as a tensor, which shares its memory if torch can."""
    if isinstance(array, torch.Tensor):
        return array
    if library_of(array) not in (NUMPY, None):
        return torch.from_dlpack(array)
    array = np.asarray(array)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()  # torch has no such views
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_arrays(tree: Any, library: str, device: str) -> Any:
    """Return a tree with a library's arrays. Beside an accelerator's, the CPU's are NumPy's."""
    on_cpu = library if device == "cpu" or library == TORCH else NUMPY

    def converted(_: str, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return _as_array(leaf, on_cpu if leaf.is_cpu else library) if is_tensor else leaf

    return map_leaves(converted, tree)


def _moved(tree: Any, device: str) -> Any:
    return map_leaves(lambda _, leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, tree)


def as_tensors(result: Any, library: str, inputs: Sequence[torch.Tensor] = ()) -> Any:
    """Return a function's result with tensors in it. A view of one of its `inputs` stays one."""

    def converted(_: str, leaf: Any) -> Any:
        is_number = isinstance(leaf, np.number | np.bool_ | float | complex)  # a full reduction
        return _as_view(as_tensor(leaf), inputs) if is_number or library_of(leaf) else leaf

    return result if library == TORCH else map_leaves(converted, result)


def _as_view(tensor: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the tensor as a view of the input in whose memory it lies, if there is one."""
    for base in inputs:
        offset = tensor.data_ptr() - base.untyped_storage().data_ptr()
        is_inside = 0 <= offset < base.untyped_storage().nbytes() and tensor.numel()
        if is_inside and base.dtype == tensor.dtype:
            return base.as_strided(tensor.shape, tensor.stride(), offset // base.itemsize)
    return tensor
