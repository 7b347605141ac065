"""The rules that a kernel supplies itself, which a check covers unasked."""

import torch

from conformance.execution.fakes import has_fake, has_vmap
from conformance.execution.touched import Touched

_PLAIN = torch.autograd.Function


def supplied_modes(first: Touched) -> tuple[str, ...]:
    functions, operators = first.functions, first.operators
    has_rule = {
        "jvp": any(each.jvp is not _PLAIN.jvp for each in functions),
        "vmap": any(each.generate_vmap_rule or each.vmap is not _PLAIN.vmap for each in functions)
        or any(map(has_vmap, operators)),
        "fake": any(map(has_fake, operators)),
    }
    return tuple(mode for mode, is_supplied in has_rule.items() if is_supplied)


def drops_tangents(first: Touched) -> bool:
    """`torch.library` has no forward rule, and gives a custom operator's output no tangent."""
    return any(each.__name__.startswith("GeneratedBackwardFor_") for each in first.functions)


def takes_func_transforms(first: Touched) -> bool:
    """`torch.func.grad` refuses a Function with no `setup_context`, and so any custom operator."""
    return all(each.setup_context is not _PLAIN.setup_context for each in first.functions)
