"""Whether two sets of outputs can be compared at all."""

import torch

from conformance.checks.defects import Defect, subject
from conformance.dtypes import is_inexact
from conformance.trees import Tensors


def _disagreement(target: str, claim: str) -> Defect:
    return Defect("forward", target, claim, "structure")


def check_shapes(got: Tensors, expected: Tensors) -> Defect | None:
    if got.keys() != expected.keys():
        ours, theirs = (", ".join(each) or "no tensor" for each in (got, expected))
        return _disagreement("output", f"The kernel returns {ours}, but the reference {theirs}")
    for name, tensor in got.items():
        ours, theirs = str(tuple(tensor.shape)), str(tuple(expected[name].shape))
        if _kind(tensor) != _kind(expected[name]):
            ours, theirs = _kind(tensor), _kind(expected[name])
        elif ours != theirs:
            ours, theirs = f"of shape {ours}", f"of shape {theirs}"
        if ours != theirs:
            claim = f"{subject('output', name)} is {ours}, but the reference's is {theirs}"
            return _disagreement(name, claim)
    return None


def check_types(got: Tensors, eager: Tensors, may_be_wider: bool) -> Defect | None:
    """Against the reference as run in the tested dtype."""
    for name in (name for name in got if name in eager):
        # A fused loss often returns float32, and a reference that is only named cannot be edited.
        is_wider = may_be_wider and got[name].element_size() > eager[name].element_size()
        for attribute in ("device",) if is_wider else ("dtype", "device"):
            ours, theirs = (getattr(each[name], attribute) for each in (got, eager))
            if ours != theirs:
                claim = (
                    f"{subject('output', name)} has {attribute} {ours}, the reference's {theirs}"
                )
                return _disagreement(name, claim)
    return None


def _kind(tensor: torch.Tensor) -> str:
    return "complex" if tensor.is_complex() else "real" if is_inexact(tensor.dtype) else "integer"
