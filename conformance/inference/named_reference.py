"""`reference="name"`: the oracles and the domain of a catalogue operator."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance.declaration.draw import BORROWED, DOMAIN, Draw, Guess, Kind
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats, Indices, Spec, spec_kind
from conformance.errors import UsageError
from conformance.inference.example import ExampleDomain
from conformance.trees import map_leaves


class NamedReference:
    def __init__(
        self, operator: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any], kernel: Any
    ) -> None:
        self.operator = operator
        self._signature = signature = inspect.signature(operator.implementation)
        self._module = kernel if isinstance(kernel, torch.nn.Module) else None
        try:
            bind = signature.bind_partial if self._module else signature.bind
            self._given = bind(*args, **kwargs).arguments
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise UsageError(
                f"the example does not fit {operator.name}({names}): {error}"
            ) from None
        for name, parameter in signature.parameters.items():
            is_unset = name not in self._given and getattr(self._module, name, ...) is None
            if is_unset and parameter.default is not None:
                raise UsageError(
                    f"the module's `{name}` is None, but {operator.name} needs a value"
                )
        self.positional = tuple(signature.parameters)[: len(args)]

    def oracles(self) -> dict[str, Any]:
        """A module's parameters are no arguments, so the closed form has no name for them."""
        kinds = ["framework", "rounding_model", *([] if self._module else ["analytic"])]
        theirs = {kind: getattr(self.operator, kind) for kind in kinds}
        theirs["framework"] = theirs["framework"] or self.operator.implementation
        return {kind: self._by_keyword(function) for kind, function in theirs.items() if function}

    def _by_keyword(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            omitted = {}
            for name, parameter in self._signature.parameters.items():
                # A module holds the rest of the call, such as `weight` and `eps`.
                held = getattr(self._module, name, None)
                omitted[name] = parameter.default if held is None else held
            given = dict(zip(self.positional, args, strict=False)) | kwargs
            return function(
                **{k: v for k, v in (omitted | given).items() if v is not inspect.Parameter.empty}
            )

        return call

    def share_constants(self, inferred: ExampleDomain) -> None:
        """What is constant in the catalogue is so here, unless the example says otherwise."""
        for name, spec in self.operator.domain(Draw({}, torch.float32, "cpu")).items():
            ours = inferred.specs.get(name)
            if isinstance(spec, Floats) and spec.constant and isinstance(ours, Floats):
                inferred.unmarked.discard(name)
                inferred.specs[name] = replace(
                    ours, constant=not inferred.tensors[name].requires_grad
                )

    @property
    def note(self) -> str:
        """The commonest reason for a different forward is a different default."""
        omitted = [
            f"{name}={each.default!r}"
            for name, each in self._signature.parameters.items()
            if name not in self._given
            and each.default is not None
            and not hasattr(self._module, name)
        ]
        return f"The reference runs with {', '.join(omitted)}." if omitted else ""

    def domain(self, inferred: ExampleDomain) -> Callable[[Draw], dict[str, Any]]:
        def either(draw: Draw) -> dict[str, Any]:
            origin = draw.option(DOMAIN, ["inferred", BORROWED], kind=Kind.ASSUMPTION)
            if origin == "inferred" or draw.wants_example:
                return inferred(draw)
            return self._catalogue_call(draw, inferred)

        return (
            inferred
            if self._module or inferred.stated.domain.arguments or inferred.stated.domain.limits
            else either
        )

    def _catalogue_call(self, draw: Draw, inferred: ExampleDomain) -> dict[str, Any]:
        unused = [name for name in self._signature.parameters if self._given.get(name) is None]
        held = draw.holding(dict.fromkeys(unused, ""))  # no such label, so they stay plain
        theirs = self.operator.domain(held)
        draw.extreme_cotangents(held.cotangent_extremes)
        for name in unused:
            draw.axes.pop(name, None)
            draw.taken.pop(name, None)
        options = [value for value in self._given.values() if type(value) is int]

        def fit(name: str, leaf: Any) -> Any:
            example = inferred.tensors.get(name)
            if not isinstance(leaf, Spec) or example is None:
                draw.note_guess(Guess.BROADCAST, example is not None)
                return leaf
            kind = spec_kind(example)
            draw.require(isinstance(leaf, kind))
            draw.note_guess(Guess.RANK, len(leaf.shape or ()) != example.ndim)
            if isinstance(leaf, Floats):
                frozen = inferred.is_marked and not example.requires_grad
                return replace(leaf, constant=leaf.constant or frozen)
            if isinstance(leaf, Indices):
                is_shown = leaf.ignore in options or bool((example < 0).any())
                return replace(leaf, dtype=example.dtype, ignore=leaf.ignore if is_shown else None)
            return leaf

        kept = {k: v if v is None else theirs.get(k, v) for k, v in inferred.arguments.items()}
        call = map_leaves(fit, kept)
        # The kernel may read differently a table whose width relates differently to the input's.
        widths = [
            (tuple(call[name].shape)[-1:], tuple(example.shape)[-1:])
            for name, example in inferred.tensors.items()
            if isinstance(call.get(name), Spec)
        ]
        differs = any((a == widths[0][0]) != (b == widths[0][1]) for a, b in widths)
        is_broadcast = any(
            axis.kind == Kind.BROADCAST and draw.taken[name] != axis.plain
            for name, axis in draw.axes.items()
        )
        draw.note_guess(Guess.BROADCAST, differs or is_broadcast)
        return call
