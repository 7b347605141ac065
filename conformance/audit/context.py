"""`context`: what goes wrong only in the step, and not when a kernel is called alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from conformance.audit.calls import Call, Caller, Group, Kernel
from conformance.audit.copies import differ, distance, is_readable, sample
from conformance.boundary import Raised
from conformance.checks.calibration import fit_style
from conformance.checks.context import Context
from conformance.declaration.draw import EXAMPLE
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.function import Gradients
from conformance.execution.graph import nodes_behind, saved_by
from conformance.execution.observation import place_cotangents, place_inputs, tensors_of
from conformance.execution.on_device import on_device
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.results import CONTEXT, Finding
from conformance.search.preparation import prepared
from conformance.trees import leaves, tensors_among
from conformance.trial import Trial

_SPREAD = 4  # times the distance between two runs alone, for sums in a varying order
_ROUNDOFFS = 8  # at another address, the same sum may be vectorised differently
_ID = Recipe(0).choosing(EXAMPLE).id


class Fault(NamedTuple):
    finding: Finding
    callers: list[Caller]


def spoilt_gradients(kernel: Kernel) -> Iterator[Fault]:
    for consumer, callers in kernel.spoilt.items():
        message = f"Its backward overwrites a gradient that `{consumer}` has yet to use."
        yield Fault(Finding(CONTEXT, message, "cotangent", case_id=_ID, in_step=True), callers)


def compare_with_step(trial: Trial, call: Call, group: Group) -> tuple[list[Fault], list[str]]:
    """The faults, and what could not be compared."""
    with (
        suppress(Raised, torch.OutOfMemoryError),
        on_device(trial.device),
        prepared(replace(trial, pins=())) as ready,
    ):
        return _Alone(ready[0], call).compare(group)
    return [], ["the step's gradient against that of the call alone, which raises"]


class _Alone:
    def __init__(self, trial: Trial, call: Call) -> None:
        case = build_case(trial.operator, Recipe(0).choosing(EXAMPLE), trial.dtype, trial.device)
        context, self._seen = fit_style(Context(trial.operator, trial.device, trial.dtype), case)
        if self._seen.raised:
            raise self._seen.raised
        self._call, self._case, self._kernel = call, self._seen.case, context.kernel(case)
        arguments = dict(zip(trial.operator.positional, call.args, strict=True)) | call.kwargs
        # A tensor that is passed twice goes by its first name.
        self._names = {id(each): name for name, each in reversed([*leaves(arguments)])}

    def compare(self, group: Group) -> tuple[list[Fault], list[str]]:
        first, second = self._seen.answer.gradients, self._gradients()
        faults = []
        for name, callers in group.overwritten.items():
            if _departures(self._gradients(spoiling=name), first, second):
                message = (
                    f"What its forward saved as `{name}` is overwritten before its backward reads "
                    "it. Look for a later kernel, or a use of `.data`, that writes in place."
                )
                faults.append(Fault(Finding(CONTEXT, message, name, case_id=_ID), callers))
        recorded = self._case.call.operator.discovered.recorded
        if any(self._call.caller in each.callers for each in faults) or not (
            recorded and recorded.cotangents
        ):
            return faults, []
        if not self._is_same_call():
            return faults, ["the step's gradient against that of the call alone, which differs"]
        least = torch.bfloat16 if self._call.is_packed else torch.float64
        for name, error in _departures(self._of_step(), first, second, least).items():
            message = (
                f"The gradient of `{name}` in the step differs by {error:.1g} from that of the "
                "same call alone. Something that the backward reads changes after the forward."
                + " Hooks have packed what it saved."
                * self._call.is_packed
            )
            faults.append(Fault(Finding(CONTEXT, message, name, case_id=_ID), [self._call.caller]))
        return faults, []

    def _is_same_call(self) -> bool:
        """A random kernel's is not, nor that of one whose state has moved on."""
        outputs, call = self._seen.answer.outputs, self._call
        return call.cotangents.keys() >= self._case.cotangents.keys() and all(
            name in outputs and not differ(each, sample(outputs[name]))
            for name, each in call.outputs.items()
        )

    def _of_step(self) -> Gradients:
        tensors = tensors_among((self._call.args, self._call.kwargs))
        gradients = {self._names[id(tensors[k])]: v for k, v in self._call.gradients.items()}
        return {k: v for k, v in gradients.items() if k not in self._seen.written_gradients}

    def _gradients(self, spoiling: str = "") -> Gradients:
        outputs, pullback = self._kernel.vjp(tensors_of(place_inputs(self._case)), self._case.wrt)
        nodes = (each for each in nodes_behind(outputs.values()) if hasattr(each, "saved_tensors"))
        saved = saved_by(next(nodes)).get(spoiling) if spoiling else None
        if saved is not None and is_readable(saved):
            _spoil(saved)
        return pullback(tensors_of(place_cotangents(self._case, self._case.cotangents)))


def _spoil(tensor: torch.Tensor) -> None:
    """Indices and masks stay valid."""
    dense = tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    is_floating = dense.is_floating_point() or dense.is_complex()
    moved = dense.flatten().roll(1).view(dense.shape)
    dense.copy_(moved * 0.5 + 0.25 if is_floating else moved)


def _departures(
    got: Gradients, first: Gradients, second: Gradients, least: torch.dtype = torch.float64
) -> dict[str, float]:
    """The relative errors of those that are further from `first` than `second` can explain."""
    errors = {}
    for name, each in got.items():
        one, other = first.get(name), second.get(name)
        if each is not None and one is not None and other is not None:
            unit = max(
                _ROUNDOFFS * max(roundoff(each.dtype), roundoff(least)), SINGLE_ROUNDOFF**0.5
            )
            if (error := distance(each, one)) > unit + _SPREAD * distance(one, other):
                errors[name] = error
    return errors
