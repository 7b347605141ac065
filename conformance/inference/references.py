"""The reference is adapted if it is a catalogue operator's name, or another module.

It is then asked which zeros and which indices are valid. The kernel is not called.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from conformance.boundary import Raised
from conformance.declaration.domain import DomainFunction
from conformance.declaration.draw import BORROWED, DOMAIN, EXAMPLE, Draw, Guess, Kind
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats, Indices, Spec, spec_kind
from conformance.errors import UsageError
from conformance.execution.dispatch import is_ordinary
from conformance.execution.function import Answer, Function, floating
from conformance.execution.raw_access import RawAccess
from conformance.execution.torch_function import TorchFunction
from conformance.execution.touched import state_of, touched_by
from conformance.execution.transforms import Widened
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.inference.callables import modules_of
from conformance.inference.example import ExampleDomain
from conformance.inference.example_tensors import ExampleTensors
from conformance.trees import Tensors, map_leaves

_MOST_PROBED = 2**20  # elements in one tensor of the example
_BESIDE_ZERO = 1e-4
_LARGEST_SMOOTH_CHANGE = 1 / 16  # across zero, as a share of the largest entry


class NamedReference:
    """A catalogue operator that `reference=` names. Its oracles and its domain are used."""

    def __init__(
        self, operator: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any], kernel: Any
    ) -> None:
        self.operator = operator
        signature = inspect.signature(operator.implementation)
        self._parameters = signature.parameters
        self.positional = tuple(self._parameters)[: len(args)]
        # A module holds the rest of the call, such as `weight` and `eps`.
        self._module = kernel if isinstance(kernel, Module) else None
        try:
            bind = signature.bind_partial if self._module else signature.bind
            self._given = bind(*args, **kwargs).arguments
        except TypeError as error:
            expected = f"{operator.name}({', '.join(self._parameters)})"
            raise UsageError(f"the example does not fit {expected}: {error}") from None
        for name, parameter in self._parameters.items():
            is_unset = name not in self._given and getattr(self._module, name, ...) is None
            if is_unset and parameter.default is not None:
                raise UsageError(
                    f"the module's `{name}` is None, but {operator.name} needs a value"
                )

    def operator_fields(self) -> dict[str, Any]:
        """Return the oracles and the description that the kernel's own `Operator` takes over."""
        named = self.operator
        oracles = {
            "framework": named.framework or named.implementation,
            "rounding_model": named.rounding_model,
            # A module's parameters are no arguments, so the closed form has no name for them.
            "analytic": None if self._module else named.analytic,
        }
        fields = {key: getattr(named, key) for key in ("formula", "family", "framework_caveat")}
        return fields | {key: self._completed(oracle) for key, oracle in oracles.items() if oracle}

    def _completed(self, oracle: Callable[..., Any]) -> Callable[..., Any]:
        """Return an oracle that takes the kernel's arguments, and fills in those left out."""

        def call(*args: Any, **kwargs: Any) -> Any:
            omitted = {}
            for name, parameter in self._parameters.items():
                attribute = getattr(self._module, name, None)
                value = parameter.default if attribute is None else attribute
                if value is not parameter.empty:
                    omitted[name] = value
            return oracle(**omitted | dict(zip(self.positional, args, strict=False)) | kwargs)

        return call

    def share_constants(self, example: ExampleTensors) -> None:
        """Make the catalogue's constants constant here too, unless they require a gradient."""
        for name, spec in self.operator.domain(Draw({}, torch.float32, "cpu")).items():
            inferred = example.specs.get(name)
            if isinstance(spec, Floats) and spec.constant and isinstance(inferred, Floats):
                example.unmarked.discard(name)
                is_constant = not example.tensors[name].requires_grad
                example.specs[name] = replace(inferred, constant=is_constant)

    def notes(self) -> list[str]:
        """Return a note on the reference's defaults, the commonest reason for another forward."""
        defaults = [
            f"{name}={parameter.default!r}"
            for name, parameter in self._parameters.items()
            if name not in self._given and not hasattr(self._module, name)
            if parameter.default is not None
        ]
        return [f"The reference runs with {', '.join(defaults)}."] if defaults else []

    def domain(self, inferred: ExampleDomain) -> DomainFunction:
        """Return the inferred domain, joined by the catalogue's unless the user has stated one."""
        if self._module or inferred.stated.domain.arguments or inferred.stated.domain.limits:
            return inferred

        def either(draw: Draw) -> dict[str, Any]:
            origin = draw.option(DOMAIN, ["inferred", BORROWED], kind=Kind.ASSUMPTION)
            if origin == BORROWED and not draw.wants_example:
                return self._catalogue_call(draw, inferred.example)
            return inferred(draw)

        return either

    def _catalogue_call(self, draw: Draw, example: ExampleTensors) -> dict[str, Any]:
        """Return a call from the catalogue's domain, with only the example's arguments."""
        unused = [name for name in self._parameters if self._given.get(name) is None]
        held = draw.holding(dict.fromkeys(unused, ""))  # no such label, so they stay plain
        drawn = self.operator.domain(held)
        draw.extreme_cotangents(held.cotangent_extremes)
        for name in unused:
            draw.axes.pop(name, None)
            draw.taken.pop(name, None)
        arguments = {
            name: None if value is None else drawn.get(name, value)
            for name, value in example.arguments.items()
        }
        call = map_leaves(lambda name, leaf: self._fitted(draw, example, name, leaf), arguments)
        is_broadcast = any(
            axis.kind == Kind.BROADCAST and draw.taken[name] != axis.plain
            for name, axis in draw.axes.items()
        )
        draw.note_guess(Guess.BROADCAST, is_broadcast or _widths_relate_otherwise(call, example))
        return call

    def _fitted(self, draw: Draw, example: ExampleTensors, name: str, leaf: Any) -> Any:
        """Return a leaf of the catalogue's call, made to suit the example's tensor of that name."""
        tensor = example.tensors.get(name)
        if tensor is None:
            return leaf
        if not isinstance(leaf, Spec):  # a number or None, where the example has a tensor
            draw.note_guess(Guess.BROADCAST)
            return leaf
        draw.require(isinstance(leaf, spec_kind(tensor)))
        draw.note_guess(Guess.RANK, len(leaf.shape or ()) != tensor.ndim)
        if isinstance(leaf, Floats):
            return replace(leaf, constant=leaf.constant or example.is_constant(tensor))
        if isinstance(leaf, Indices):
            options = [value for value in self._given.values() if type(value) is int]
            knows_marker = leaf.ignore in options or bool((tensor < 0).any())
            return replace(leaf, dtype=tensor.dtype, ignore=leaf.ignore if knows_marker else None)
        return leaf


def _widths_relate_otherwise(call: dict[str, Any], example: ExampleTensors) -> bool:
    """Return whether a tensor is as wide as the first in only one of the call and the example.

    The kernel may then read it differently, as it would a table of half the width.
    """
    names = [name for name in example.tensors if isinstance(call.get(name), Spec)]
    drawn = [tuple(call[name].shape)[-1:] for name in names]
    shown = [tuple(example.tensors[name].shape)[-1:] for name in names]
    return [width == drawn[0] for width in drawn] != [width == shown[0] for width in shown]


def sharing_parameters(reference: Callable[..., Any], modules: dict[str, Module]) -> Any:
    """Return the reference, made to use the kernel's parameters if it has modules of its own."""
    shared = {id(module) for root in modules.values() for module in root.modules()}
    own = list(filter(state_of, modules.values()))
    separate = [
        module
        for module in modules_of(reference).values()
        if id(module) not in shared and state_of(module)
    ]
    pairs = [] if len(own) == len(separate) == 1 else _copies(own, separate)
    if not pairs and len(own) == len(separate):
        pairs = list(zip(own, separate, strict=True))
    entries = [pair for both in pairs for pair in _paired_state(*both)]
    return _SharingReference(reference, entries) if entries else reference


def _copies(own: list[Module], separate: list[Module]) -> list[tuple[Module, Module]]:
    """Return each of the reference's layers after the kernel's that it equals, if all have one."""

    def layers(roots: list[Module]) -> list[Module]:
        modules = dict.fromkeys(module for root in roots for module in root.modules())
        return [module for module in modules if module._parameters or module._buffers]

    def is_copy(first: Module, second: Module) -> bool:
        ours, theirs = (list(filter(is_ordinary, state_of(layer))) for layer in (first, second))
        return len(ours) == len(theirs) and all(
            torch.equal(one.to(other), other) for one, other in zip(ours, theirs, strict=True)
        )

    pairs, left = [], layers(own)
    for layer in layers(separate):
        if (original := next((other for other in left if is_copy(other, layer)), None)) is None:
            return []
        left.remove(original)
        pairs.append((original, layer))
    return pairs


class _StateEntry(NamedTuple):
    """The place of one parameter or buffer: a module's own table, and the key in it."""

    table: dict[str, Any]
    key: str

    def get(self) -> Any:
        return self.table[self.key]

    def set(self, tensor: Any) -> None:
        self.table[self.key] = tensor


_EntryPairs = list[tuple[_StateEntry, _StateEntry]]  # the kernel's entry, then the reference's


class _SharingReference:
    """A reference whose own modules take the kernel's parameters and buffers for each call."""

    def __init__(self, reference: Callable[..., Any], pairs: _EntryPairs) -> None:
        self.reference, self._pairs = reference, pairs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        swaps = [(source, target, source.get(), target.get()) for source, target in self._pairs]
        try:
            for _, target, given, _ in swaps:
                target.set(given)
            result = self.reference(*args, **kwargs)
            for source, target, given, _ in swaps:
                if target.get() is not given:  # it has replaced a buffer, and not written into it
                    source.set(target.get())
            return result
        finally:
            for _, target, _, original in swaps:
                target.set(original)


def _entries(root: Module, kind: str) -> dict[str, _StateEntry]:
    return {
        f"{prefix}.{key}".lstrip("."): _StateEntry(vars(module)[kind], key)
        for prefix, module in root.named_modules(remove_duplicate=False)
        for key, tensor in vars(module)[kind].items()
        if tensor is not None
    }


def _paired_state(kernel: Module, reference: Module) -> _EntryPairs:
    """Return their parameters and buffers in pairs: by name, or failing that by position."""
    pairs: _EntryPairs = []
    for kind in ("_parameters", "_buffers"):
        sources, targets = _entries(kernel, kind), _entries(reference, kind)
        names = targets if targets.keys() <= sources.keys() else sources
        ordered = [sources[name] for name in names]
        source_shapes = [tuple(entry.get().shape) for entry in ordered]
        target_shapes = [tuple(entry.get().shape) for entry in targets.values()]
        if source_shapes == target_shapes:
            pairs += zip(ordered, targets.values(), strict=True)
        elif kind == "_parameters":
            raise UsageError(
                f"the reference's parameters have shapes {target_shapes}, "
                f"but the kernel's {source_shapes}"
            )
        else:  # a buffer that the kernel lacks is copied, so that the caller's stays as it is
            for name, target in targets.items():
                source = sources.get(name)
                if source is None or source.get().shape != target.get().shape:
                    source = _StateEntry({name: target.get().clone()}, name)
                pairs.append((source, target))
    return pairs


def refine_specs(example: ExampleTensors, operator: Operator) -> None:
    """Allow zeros in the inputs that have one sign, and find the range of each integer tensor."""
    one_signed = {
        name: spec
        for name, spec in example.specs.items()
        if isinstance(spec, Floats) and spec.zeros is False and spec.transform is None
    }

    def allow_zeros(name: str) -> None:
        spec, tensor = one_signed[name], example.tensors[name]
        if tensor.numel() > 1 and tensor.min() == tensor.max():
            # A weight starts as all ones, and takes any value later.
            spec = replace(spec, low=None, high=None)
        example.specs[name] = replace(spec, zeros=True)

    def ask_reference() -> Tensors:
        probe = _ReferenceProbe(operator)
        for name in filter(probe.is_smooth_across_zero, one_signed):
            allow_zeros(name)
        for name in example.integers:
            example.infer_integers(name, partial(probe.accepts, name))
        return {}

    is_small = all(tensor.numel() <= _MOST_PROBED for tensor in example.tensors.values())
    if operator.framework and is_small and (one_signed or example.integers):
        touched_by(ask_reference, {}, operator.held_modules)  # this undoes changes to its state
    else:  # an all-positive weight is common, and says nothing against a zero in it
        for name in one_signed:
            allow_zeros(name)


class _ReferenceProbe:
    """The reference on the example, on the CPU, where a bad index raises and does no harm."""

    def __init__(self, operator: Operator) -> None:
        assert operator.example and operator.framework
        dtype, _ = operator.example
        self._case = build_case(operator, Recipe(0, EXAMPLE), dtype, "cpu")
        function = TorchFunction(operator.framework, self._case.call)
        self._reference: Function | None = None  # it stays None if it cannot be asked
        for precision in (torch.float64, dtype):
            widened, raw_access = Widened(function, precision), RawAccess()
            with raw_access.active():
                answer = self._answer(widened, dict(self._case.inputs))
            if raw_access.is_seen:  # it would not raise on a bad index, but use it
                break
            if answer is not None:
                self._reference = widened
                break

    def accepts(self, name: str, value: int) -> bool | None:
        """Return whether the reference takes a value in an integer tensor, or None if unknown."""
        if self._reference is None:
            return None
        fits = value <= torch.iinfo(self._case.inputs[name].dtype).max
        return fits and self._answer_with(name, value) is not None

    def is_smooth_across_zero(self, name: str) -> bool:
        """Return whether the answer hardly changes as one entry of an input passes zero."""
        above, below = self._answer_with(name, _BESIDE_ZERO), self._answer_with(name, -_BESIDE_ZERO)
        if above is None or below is None:
            return False
        return all(
            (first - second).abs().max() <= _LARGEST_SMOOTH_CHANGE * first.abs().max()
            for first, second in zip(_tensors_of(above), _tensors_of(below), strict=True)
            if first.numel()
        )

    def _answer_with(self, name: str, value: float) -> Answer | None:
        """Return the reference's answer with the first entry of one input replaced."""
        if self._reference is None:
            return None
        changed = self._case.inputs[name].clone()
        changed.view(-1)[0] = value
        return self._answer(self._reference, self._case.inputs | {name: changed})

    def _answer(self, reference: Function, inputs: Tensors) -> Answer | None:
        try:
            case = self._case.with_cotangents(floating(reference.outputs(inputs)))
            return reference.answer(inputs, case.cotangents, case.wrt)
        except Raised:
            return None


def _tensors_of(answer: Answer) -> list[torch.Tensor]:
    gradients = [gradient for gradient in answer.gradients.values() if gradient is not None]
    return [*floating(answer.outputs).values(), *gradients]
