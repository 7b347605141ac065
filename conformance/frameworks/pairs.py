"""A forward launcher and a backward launcher, which autograd has never heard of."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from conformance.dtypes import is_inexact
from conformance.errors import UsageError
from conformance.frameworks.adapter import Adapter, Arguments, Forward, Maybe, filled, with_zeros
from conformance.frameworks.arrays import TORCH, as_arrays, as_tensors, libraries_among
from conformance.trees import leaves, tensors_among


def from_pair(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """One function that `check` takes, from a forward and a backward.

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
    """It is called with tensors, and hands the pair this library's views of them."""
    return Pair(library, forward, backward).function


def forward_on(library: str, forward: Any) -> Callable[..., Any]:
    """The same for a reference that has no backward."""
    return ForwardOnly(library, forward).function


class ForwardOnly(Adapter):
    def __init__(self, library: str, forward: Any) -> None:
        super().__init__(forward)
        self.library = library

    def construction(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        return forward_on, (self.library, self.kernel), {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward((args, kwargs), ()).output

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> Forward:
        args, kwargs = as_arrays(arguments, self.library)
        output = as_tensors(self.kernel(*args, **kwargs), self.library)
        return Forward(output, lambda _: [None] * len(needed))


class Pair(Adapter):
    def __init__(self, library: str, forward: Any, backward: Any) -> None:
        super().__init__(forward, backward)
        self.library = library

    def construction(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        if self.library == TORCH:
            return from_pair, (self.kernel, self.backward), {}
        return pair_on, (self.library, self.kernel, self.backward), {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Called on another library's arrays, as a reference first is, it is its forward.
        if self.library == TORCH and TORCH not in libraries_among((args, kwargs)):
            return _split(self.kernel(*args, **kwargs))[0]
        return super().__call__(*args, **kwargs)

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> Forward:
        args, kwargs = as_arrays(arguments, self.library)
        out, saved = _split(self.kernel(*args, **kwargs))
        output = as_tensors(out, self.library, tensors_among(arguments))

        def pullback(cotangents: Maybe) -> Maybe:
            g = filled(output, with_zeros(cotangents, tensors_among(output)))
            gradients = as_tensors(self.backward(saved, as_arrays(g, self.library)), self.library)
            found = _by_tensor(gradients, self._parameters(arguments))
            return [
                found.get(name) if is_needed else None
                for name, is_needed in zip(self._places(arguments), needed, strict=True)
            ]

        return Forward(output, pullback)

    def _parameters(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments in the order of the forward's signature, with those that are left out."""
        args, kwargs = arguments
        ordered = {f"[{position}]": each for position, each in enumerate(args)}
        with suppress(ValueError):  # a compiled function has no signature
            rest = list(inspect.signature(self.kernel).parameters.values())[len(args) :]
            ordered |= {each.name: None for each in rest if each.kind is not each.VAR_KEYWORD}
        return ordered | kwargs

    @staticmethod
    def _places(arguments: Arguments) -> list[str]:
        named = (*leaves(arguments[0]), *leaves(arguments[1]))
        return [name for name, each in named if isinstance(each, torch.Tensor)]


def _split(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        kind = type(result).__name__
        got = f"{len(result)} values" if isinstance(result, tuple | list) else f"one {kind}"
        raise UsageError(f"the pair's forward must return (out, saved), but it returned {got}")
    return result[0], result[1]


def _by_tensor(gradients: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """By the names of the leaves that they belong to."""
    given = list(gradients) if isinstance(gradients, tuple | list) else [gradients]
    floating = [
        name
        for name, each in leaves(parameters)
        if isinstance(each, torch.Tensor) and is_inexact(each.dtype)
    ]
    is_flat = all(each is None or isinstance(each, torch.Tensor) for each in given)
    if is_flat and len(given) == len(floating):
        return dict(zip(floating, given, strict=True))
    if len(given) > len(parameters):
        raise ValueError(f"it returns {len(given)} gradients for {len(parameters)} arguments")
    found = dict(leaves(dict(zip(parameters, given, strict=False))))
    is_astray = any(each is not None and name not in floating for name, each in found.items())
    # One for each array, and None for those that this call leaves out.
    if is_flat and is_astray and len(given) > len(floating):
        if all(each is None for each in given[len(floating) :]):
            return dict(zip(floating, given, strict=False))
    return found
