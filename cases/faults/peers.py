"""The checks that kernel authors use today. Each says whether it accepts a kernel."""

import copy
import warnings
from functools import partial
from typing import Any

import torch

from cases.faults.records import Kernel, Subject
from conformance.trees import output_tensors


def _in_double(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        wide = value.detach().to(torch.promote_types(value.dtype, torch.float64))
        return wide.requires_grad_(value.requires_grad)
    return value


def _floating_outputs(
    subject: Subject, kernel: Kernel, first: Any, *rest: Any
) -> tuple[torch.Tensor, ...]:
    output = kernel(first.clone() if subject.consumes_input else first, *rest)
    return tuple(each for each in output_tensors(output).values() if each.requires_grad)


def _example(subject: Subject, seed: int) -> list[Any]:
    """If no tensor of the example is marked, the first one is the variable."""
    arguments = list(subject.arguments(seed))
    arguments[0].requires_grad_()
    return arguments


def gradcheck_accepts(subject: Subject, kernel: Kernel, seed: int, fast_mode: bool = False) -> bool:
    """On the example in float64, with `gradgradcheck` too where the second order is asked for."""
    checks = [torch.autograd.gradcheck, torch.autograd.gradgradcheck][
        : subject.options.get("order", 1)
    ]
    kernel = _in_double(kernel)
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(
                check(
                    partial(_floating_outputs, subject, kernel),
                    [*map(_in_double, _example(subject, seed))],
                    fast_mode=fast_mode,
                )
                for check in checks
            )
    except Exception:  # whatever it raises, the author sees a red test
        return False


def _after_sum_backward(subject: Subject, kernel: Kernel, seed: int) -> list[torch.Tensor | None]:
    kernel = copy.deepcopy(kernel) if isinstance(kernel, torch.nn.Module) else kernel
    arguments = _example(subject, seed)
    variables = [each for each in arguments if getattr(each, "requires_grad", False)]
    variables += kernel.parameters() if isinstance(kernel, torch.nn.Module) else []
    output = _floating_outputs(subject, kernel, *arguments)[0]
    output.sum().real.backward()
    return [output, *(each.grad for each in variables)]


def sum_backward_accepts(subject: Subject, kernel: Kernel, seed: int) -> bool:
    """The first output and the gradients of its sum, against the reference's."""
    assert subject.reference is not None
    expected = _after_sum_backward(subject, subject.reference, seed)
    tolerance = 2e-2 if expected[0].element_size() == 2 else 1e-4
    try:
        got = _after_sum_backward(subject, kernel, seed)
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    except Exception:
        return False
    return True
