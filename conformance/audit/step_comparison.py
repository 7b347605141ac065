"""The `context` check: what goes wrong in the step, and not when a kernel is called alone."""

from contextlib import suppress
from dataclasses import replace

import torch

from conformance.audit.recorded_calls import (
    Caller,
    CallGroup,
    RecordedCall,
    RecordedKernel,
)
from conformance.audit.samples import differ, distance, is_readable, sample
from conformance.boundary import Raised
from conformance.checks.calibration import fit_style
from conformance.checks.context import Context
from conformance.declaration.draw import EXAMPLE
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.function import Gradients
from conformance.execution.graph import nodes_behind, saved_by
from conformance.execution.observation import place_cotangents, place_inputs
from conformance.execution.on_device import on_device
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.results import CONTEXT, Finding
from conformance.search.preparation import prepared
from conformance.trial import Trial

_SPREAD = 4  # times the distance between two runs alone, for sums in a varying order
_ROUNDOFFS = 8  # at another address, the same sum may be vectorised differently
_EXAMPLE_RECIPE = Recipe(0).choosing(EXAMPLE)
EXAMPLE_ID = _EXAMPLE_RECIPE.id  # of a finding that only the step itself shows

ContextFault = tuple[Finding, list[Caller]]  # with the callers in which it shows


def _fault(message: str, target: str, callers: list[Caller]) -> ContextFault:
    return Finding(CONTEXT, message, target, case_id=EXAMPLE_ID, in_step=True), callers


def overwrite_faults(kernel: RecordedKernel) -> list[ContextFault]:
    """Return a fault for each node whose cotangent the kernel's backward has overwritten."""
    message = "Its backward overwrites a gradient that `{}` has yet to use."
    return [
        _fault(message.format(consumer), "cotangent", callers)
        for consumer, callers in kernel.overwritten_gradients.items()
    ]


def compare_with_step(
    trial: Trial, call: RecordedCall, group: CallGroup
) -> tuple[list[ContextFault], list[str]]:
    """Return the faults that the call has only in the step, and what could not be compared."""
    with (
        suppress(Raised, torch.OutOfMemoryError),
        on_device(trial.device),
        prepared(replace(trial, pins=())) as ready,
    ):
        return _CallAlone(ready[0], call).compare(group)
    return [], ["the step's gradient against that of the call alone, which raises"]


class _CallAlone:
    """A recorded call, run again outside its step."""

    def __init__(self, trial: Trial, call: RecordedCall) -> None:
        case = build_case(trial.operator, _EXAMPLE_RECIPE, trial.dtype, trial.device)
        context, self._seen = fit_style(Context(trial.operator, trial.device, trial.dtype), case)
        if self._seen.raised:
            raise self._seen.raised
        self._call, self._case, self._kernel = call, self._seen.case, context.kernel(case)

    def compare(self, group: CallGroup) -> tuple[list[ContextFault], list[str]]:
        """Return the faults in the step, and what could not be compared."""
        first, second = self._seen.answer.gradients, self._gradients()
        faults = []
        for name, callers in group.overwritten_saves.items():
            # An overwritten tensor does harm only if the backward reads it.
            if _departures(self._gradients(scrambled=name), first, second):
                message = (
                    f"What its forward saved as `{name}` is overwritten before its backward reads "
                    "it. Look for a later kernel, or a use of `.data`, that writes in place."
                )
                faults.append(_fault(message, name, callers))
        recorded = self._case.call.operator.discovered.recorded
        is_explained = any(self._call.caller in callers for _, callers in faults)
        if is_explained or not recorded or not recorded.cotangents:
            return faults, []
        if not self._is_same_call():
            return faults, ["the step's gradient against that of the call alone, which differs"]
        saved_as = torch.bfloat16 if self._call.is_packed else torch.float64
        for name, error in _departures(self._gradients_in_step(), first, second, saved_as).items():
            message = (
                f"The gradient of `{name}` in the step differs by {error:.1g} from that of the "
                "same call alone. Something that the backward reads changes after the forward."
            )
            if self._call.is_packed:
                message += " Hooks have packed what it saved."
            faults.append(_fault(message, name, [self._call.caller]))
        return faults, []

    def _is_same_call(self) -> bool:
        """Return whether the outputs are the step's. A random or stateful kernel's are not."""
        outputs, call = self._seen.answer.outputs, self._call
        return call.cotangents.keys() >= self._case.cotangents.keys() and all(
            name in outputs and not differ(in_step, sample(outputs[name]))
            for name, in_step in call.output_samples.items()
        )

    def _gradients_in_step(self) -> Gradients:
        names = self._call.tensor_names(self._case.call.operator.positional)
        return {
            names[position]: gradient
            for position, gradient in self._call.gradients.items()
            if names[position] not in self._seen.written_gradients
        }

    def _gradients(self, scrambled: str = "") -> Gradients:
        """Return the gradients of a fresh run, in which the named saved tensor is changed."""
        outputs, pullback = self._kernel.vjp(place_inputs(self._case), self._case.wrt)
        nodes = (node for node in nodes_behind(outputs.values()) if hasattr(node, "saved_tensors"))
        saved = saved_by(next(nodes)).get(scrambled) if scrambled else None
        if saved is not None and is_readable(saved):
            _scramble(saved)
        return pullback(place_cotangents(self._case, self._case.cotangents))


def _scramble(tensor: torch.Tensor) -> None:
    """Change a tensor in place. Integers are only moved, so indices and masks stay valid."""
    unexpanded = tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    is_floating = unexpanded.is_floating_point() or unexpanded.is_complex()
    moved = unexpanded.flatten().roll(1).view(unexpanded.shape)
    unexpanded.copy_(moved * 0.5 + 0.25 if is_floating else moved)


def _departures(
    got: Gradients, first: Gradients, second: Gradients, saved_as: torch.dtype = torch.float64
) -> dict[str, float]:
    """Return the relative error of each gradient that is too far from that of the first run.

    The allowance covers rounding, and the difference between the first run and the second.
    """
    errors = {}
    for name, gradient in got.items():
        one, other = first.get(name), second.get(name)
        if gradient is None or one is None or other is None:
            continue
        unit = max(roundoff(gradient.dtype), roundoff(saved_as))
        rounding = max(_ROUNDOFFS * unit, SINGLE_ROUNDOFF**0.5)
        error = distance(gradient, one)
        if error > rounding + _SPREAD * distance(one, other):
            errors[name] = error
    return errors
