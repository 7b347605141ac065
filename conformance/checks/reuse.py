"""What is kept within a case and between cases, so that an oracle runs once for each answer."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import Kind
from conformance.execution.function import Answer, Function, require_outputs, same_values, snapshot
from conformance.execution.torch_function import CallMeter
from conformance.generator.axes import axis_kind
from conformance.generator.case import Case
from conformance.oracles.mismatch import parts
from conformance.trees import Tensors

# An oracle runs plainly on contiguous copies and gives every gradient, so it never sees these.
UNSEEN_BY_ORACLE = (Kind.LAYOUT, Kind.COTANGENT_LAYOUT, Kind.SUBSET, Kind.MODE)
# A reference does not pick its outputs' dtype or device by these.
_IRRELEVANT_TO_TYPES = (*UNSEEN_BY_ORACLE, Kind.EXTENT, Kind.VALUES, Kind.COTANGENT)
_MOST_ANSWERS = 16
_LARGEST_ANSWER = 2**16  # elements, so that all answers and their cases take tens of MiB at most


class PausedRun:
    """A forward whose backward waits for the cotangents, which depend on the kernel's outputs."""

    def __init__(self, function: Function, case: Case) -> None:
        outputs, self._pullback = function.vjp(function.copies(case.inputs), case.differentiable)
        self._outputs = snapshot(outputs)

    def finish(self, cotangents: Tensors) -> Answer | None:
        """Run the backward, and return the whole answer, or None if it raises."""
        outputs = self._outputs
        try:
            require_outputs(outputs, cotangents)
            copies = {name: cotangents[name].to(outputs[name], copy=True) for name in cotangents}
            return Answer(outputs, self._pullback(copies))
        except Raised:
            return None


class KnownAnswer(NamedTuple):
    """An earlier case, and what its oracle gave."""

    case: Case
    truth: Answer


@dataclass
class Memo:
    """What the cases of one trial share. Unlike the rest of a context, it changes."""

    meter: CallMeter = field(default_factory=CallMeter)
    compiled_kernel: Callable[..., Any] | None = None
    right_types: set[Hashable] = field(default_factory=set)  # as `types_of` gives them
    _answers: dict[Hashable, KnownAnswer] = field(default_factory=dict)  # the latest used is last

    def keep_answer(self, case: Case, truth: Answer) -> None:
        """Keep the oracle's answer for later cases that have the same values, if it is small."""
        tensors = (*case.inputs.values(), *parts(truth).values())
        if sum(tensor.numel() for tensor in tensors) <= _LARGEST_ANSWER:
            key = _oracle_call(case)
            self._answers.pop(key, None)
            self._answers[key] = KnownAnswer(case, truth)
            if len(self._answers) > _MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]

    def answer_for(self, case: Case) -> KnownAnswer | None:
        """Return the kept answer to a case with the same options and inputs, if there is one."""
        known = self._answers.get(_oracle_call(case))
        return known if known and are_same(known.case.inputs, case.inputs) else None


def are_same(first: dict[Any, torch.Tensor], second: dict[Any, torch.Tensor]) -> bool:
    """Return whether two dicts of tensors have the same keys and the same values."""
    return first.keys() == second.keys() and all(
        same_values(_comparable(first[key]), _comparable(second[key])) for key in first
    )


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Return float8 as bytes, since `torch.equal` raises if two such tensors share memory."""
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
    return tensor.view(torch.uint8) if is_float8 else tensor


def types_of(case: Case, *outputs: Tensors) -> Hashable:
    """Return the dtypes and devices of a case's inputs and of these outputs, with its options."""
    types = tuple(
        (name, tensor.dtype, tensor.device)
        for tensors in (case.inputs, *outputs)
        for name, tensor in tensors.items()
    )
    return types, _choices_without(case, _IRRELEVANT_TO_TYPES)


def _oracle_call(case: Case) -> Hashable:
    """Return what two cases share if their oracle may get the same call."""
    return case.recipe.seed, _choices_without(case, UNSEEN_BY_ORACLE)


def _choices_without(case: Case, kinds: tuple[Kind, ...]) -> Hashable:
    axes, choices = case.call.draw.axes, case.recipe.choices
    return frozenset(
        (name, label) for name, label in choices.items() if axis_kind(axes, name) not in kinds
    )
