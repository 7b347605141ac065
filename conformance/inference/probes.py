"""The reference is asked which zeros and which indices are valid. The kernel is not called."""

from dataclasses import replace
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import EXAMPLE
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats
from conformance.execution.function import Answer, Function, floating
from conformance.execution.raw_access import RawAccess
from conformance.execution.torch_function import TorchFunction
from conformance.execution.touched import touched_by
from conformance.execution.transforms import Widened
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.inference.example_tensors import ExampleTensors
from conformance.trees import Tensors

_MOST_PROBED = 2**20  # elements in one tensor of the example
_BESIDE_ZERO = 1e-4
_LARGEST_SMOOTH_CHANGE = 1 / 16  # across zero, as a share of the largest entry


def refine_specs(example: ExampleTensors, operator: Operator) -> None:
    """Allow zeros in the inputs that have one sign, and find the range of each integer tensor."""
    one_signed = {
        name: spec
        for name, spec in example.specs.items()
        if isinstance(spec, Floats) and spec.zeros is False and spec.transform is None
    }

    def ask_reference() -> Tensors:
        probe = _ReferenceProbe(operator)
        for name, spec in one_signed.items():
            if probe.is_smooth_across_zero(name):
                example.specs[name] = _with_zeros(spec, example.tensors[name])
        for name in example.integers:
            example.infer_integers(name, partial(probe.accepts, name))
        return {}

    is_small = all(tensor.numel() <= _MOST_PROBED for tensor in example.tensors.values())
    if operator.framework and is_small and (one_signed or example.integers):
        touched_by(ask_reference, {}, operator.held_modules)  # this undoes changes to its state
    else:  # an all-positive weight is common, and says nothing against a zero in it
        for name, spec in one_signed.items():
            example.specs[name] = _with_zeros(spec, example.tensors[name])


def _with_zeros(spec: Floats, example: torch.Tensor) -> Floats:
    if example.numel() > 1 and example.min() == example.max():
        # A weight starts as all ones, and takes any value later.
        return replace(spec, low=None, high=None, zeros=True)
    return replace(spec, zeros=True)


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
