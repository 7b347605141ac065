"""The checks on what a kernel does besides answering: `mutation` and `memory`."""

import math
from collections.abc import Iterator

import torch

from conformance.checks.defects import Defect, Mismatch, subject
from conformance.checks.rig import Rig
from conformance.checks.values import index_of
from conformance.dtypes import is_inexact
from conformance.execution.dispatch import Poison
from conformance.execution.observation import (
    Observation,
    rerun,
    same_values,
)
from conformance.generator.case import Case
from conformance.oracles.allowance import parts
from conformance.oracles.sources import promote


def check_writes(rig: Rig, case: Case, seen: Observation) -> Iterator[Defect]:
    for name in dict.fromkeys(seen.written_around):
        yield Defect("memory", name, f"Memory next to `{name}` is overwritten", "margin")
    for name in seen.written_in_forward:
        if not _is_written_by_design(rig, case, seen, name):
            yield Defect("mutation", name, f"The forward overwrites `{name}`", "changed")
    for name in seen.written_in_backward:
        slot = case.outline.slots.get(name)
        if slot is None or slot.role != "buffer":
            shown = f"`{name}`" if slot or name in seen.tracked else name
            detail = "Whatever else uses that tensor, such as a skip connection, then goes wrong."
            yield Defect("mutation", name, f"The backward overwrites {shown}", "changed", detail)


def _is_written_by_design(rig: Rig, case: Case, seen: Observation, name: str) -> bool:
    slot, operator = case.outline.slots[name], rig.operator
    if slot.role == "buffer":
        return True
    if operator.contract:
        return operator.contract.in_place is operator.implementation and name in seen.returned
    if name in seen.aliases:
        rig.note(f"The kernel works in place on `{name}`.")
        return True
    if operator.framework:
        reference = rig.reference(case)
        before = promote(case.inputs, reference.precision)
        after = {key: tensor.clone() for key, tensor in before.items()}
        reference.consume(after)
        is_state = not same_values(before[name], after[name])
    else:
        is_state = not slot.is_differentiable and (is_inexact(slot.dtype) or not slot.shape)
    if is_state:
        rig.note(f"The forward updates `{name}`, which is taken for a buffer.")
    return is_state


def check_uninitialised(rig: Rig, case: Case, seen: Observation, poison: Poison) -> list[Defect]:
    """Whether a result depends on what `torch.empty` happened to return."""
    try:
        poisoned = parts(rerun(rig.kernel(case), case, seen.cotangents, mode=poison))
        if not poison.was_used or not any(each.isnan().any() for each in poisoned.values()):
            return []
        zeroed = parts(rerun(rig.kernel(case), case, seen.cotangents, mode=Poison(0)))
    except Exception:  # not every kernel can run under interception
        return []
    defects = []
    for (part, name), tensor in poisoned.items():
        leaked = tensor.isnan() & ~zeroed[part, name].isnan()
        if leaked.any():
            index = index_of(int(leaked.flatten().nonzero()[0]), tensor.shape)
            shares = torch.where(leaked, math.inf, 0.0)
            expected = {"with zeroed memory": zeroed[part, name][index].item()}
            mismatch = Mismatch(part, name, tensor, index, expected, 0.0, shares=shares)
            claim = f"{subject(part, name)} holds uninitialised memory"
            detail = "Some entries come from a `torch.empty` that is never written there."
            defects.append(Defect("memory", name, claim, "poisoned", detail, mismatch))
    return defects
