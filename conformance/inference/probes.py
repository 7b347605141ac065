"""Questions about the example that only the reference can answer. The kernel is not called."""

from dataclasses import replace
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import EXAMPLE
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats, Spec
from conformance.execution.function import Answer, Function, floating
from conformance.execution.raw_access import RawAccess
from conformance.execution.torch_function import TorchFunction
from conformance.execution.touched import touched_by
from conformance.execution.transforms import Widened
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.inference.example import ExampleDomain
from conformance.trees import Tensors

_MOST_PROBED = 2**20


def refine_domain(domain: ExampleDomain, operator: Operator) -> None:
    is_small = all(each.numel() <= _MOST_PROBED for each in domain.tensors.values())
    has_questions = domain.integers or any(map(_is_one_signed, domain.specs.values()))
    if not (operator.framework and is_small and has_questions):
        return _refine(domain, None)

    def probe() -> Tensors:
        _refine(domain, Prober(operator))
        return {}

    touched_by(probe, {}, operator.held_modules)  # it undoes what the reference does to its state
    return None


def _is_one_signed(spec: Spec) -> bool:
    return isinstance(spec, Floats) and spec.zeros is False and spec.transform is None


def _refine(domain: ExampleDomain, prober: "Prober | None") -> None:
    for name, spec in domain.specs.items():
        if not (isinstance(spec, Floats) and _is_one_signed(spec)):
            continue
        # An all-positive weight is common, and says nothing against a zero in it.
        if prober is None or prober.is_smooth_across_zero(name):
            example = domain.tensors[name]
            # Ones are how a weight starts, not what it stays.
            if example.numel() > 1 and example.min() == example.max():
                spec = replace(spec, low=None, high=None)
            domain.specs[name] = replace(spec, zeros=True)
    if prober:
        for name in domain.integers:
            domain.infer_integers(name, partial(prober.accepts, name))


class Prober:
    """Runs on the CPU, where a bad index raises and does no harm."""

    def __init__(self, operator: Operator) -> None:
        assert operator.example and operator.framework
        self._case = case = build_case(operator, Recipe(0, EXAMPLE), operator.example[0], "cpu")
        function = TorchFunction(operator.framework, case.call)
        self._reference: Function | None = None
        for precision in (torch.float64, operator.example[0]):
            self._reference = Widened(function, precision)
            with (watcher := RawAccess()).active():
                answer = self._answer("", 0)
            if watcher.is_seen:  # it would not raise on a bad index, but use it
                break
            if answer is not None:
                return
        self._reference = None

    def _answer(self, name: str, value: float) -> Answer | None:
        """With the first entry of one input replaced."""
        if self._reference is None:
            return None
        inputs = dict(self._case.inputs)
        if name:
            if isinstance(value, int) and value > torch.iinfo(inputs[name].dtype).max:
                return None
            inputs[name] = inputs[name].clone()
            inputs[name].view(-1)[0] = value
        try:
            case = self._case.with_cotangents(floating(self._reference.outputs(inputs)))
            return self._reference.answer(inputs, case.cotangents, case.wrt)
        except Raised:
            return None

    def accepts(self, name: str, value: int) -> bool | None:
        return None if self._reference is None else self._answer(name, value) is not None

    def is_smooth_across_zero(self, name: str) -> bool:
        sides = [self._answer(name, value) for value in (1e-4, -1e-4)]
        if sides[0] is None or sides[1] is None:
            return False
        for above, below in zip(*(self._tensors(side) for side in sides if side), strict=True):
            if above.numel() and not (above - below).abs().max() <= above.abs().max() / 16:
                return False
        return True

    @staticmethod
    def _tensors(answer: Answer) -> list[torch.Tensor]:
        gradients = [each for each in answer.gradients.values() if each is not None]
        return [*floating(answer.outputs).values(), *gradients]
