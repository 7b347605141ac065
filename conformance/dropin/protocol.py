"""What torch's gradcheck asks of a backward, besides the right values."""

from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from conformance.dropin.subject import Subject
from conformance.dtypes import roundoff
from conformance.trees import Tensors

_ROWS = 16  # of the Jacobian, to tell a backward that is not repeatable from a reordered sum


class _Undefined(torch.autograd.Function):
    """The identity, whose backward hands on no cotangent."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> None:
        return None


def check_attributes(subject: Subject, gradients: Tensors, check_grad_dtypes: bool) -> None:
    for name, gradient in gradients.items():
        like = subject.point[name]
        if check_grad_dtypes and gradient.dtype != like.dtype:
            raise GradcheckError(f"Gradient has dtype mismatch: {gradient.dtype} for {name}")
        for word, attribute in (("layout", "layout"), ("type", "dtype"), ("device", "device")):
            got, wanted = getattr(gradient, attribute), getattr(like, attribute)
            if got != wanted:
                raise GradcheckError(f"grad is incorrect {word} ({got} is not {wanted}) for {name}")


def check_repeatable(
    subject: Subject, output: torch.Tensor, cotangent: torch.Tensor, first: Tensors, allowed: float
) -> None:
    """`allowed` bounds an entry of the Jacobian, of which a dense cotangent adds up many."""
    again = subject.backward([output], [cotangent.clone()])
    if all(torch.equal(first[name], again[name]) for name in first):
        return
    peak = max(each.abs().nan_to_num(0, 0, 0).sum().item() for each in first.values())
    dense = allowed * cotangent.abs().sum().item() + 64 * roundoff(output.dtype) * peak
    _require_close(first, again, dense, allowed)
    for position in range(0, output.numel(), -(-output.numel() // _ROWS)):
        row = cotangent.new_zeros(cotangent.numel())
        row[position] = 1
        row = row.view(output.shape)
        first = {k: v.clone() for k, v in subject.backward([output], [row.clone()]).items()}
        _require_close(first, subject.backward([output], [row]), allowed, allowed)


def _require_close(first: Tensors, second: Tensors, limit: float, nondet_tol: float) -> None:
    for name in first:
        gaps = (first[name] - second[name]).abs()
        if (gaps > limit).any():
            raise GradcheckError(
                "Backward is not reentrant: run twice on the same input and grad_output, its "
                f"gradients of {name} differ by {gaps.nan_to_num(0).max().item():.3g}. "
                f"The tolerance for nondeterminism was {nondet_tol}."
            )


def check_zero_cotangents(subject: Subject, outputs: list[torch.Tensor]) -> None:
    if name := _nonzero_gradient(subject, outputs):
        raise GradcheckError(
            f"backward not multiplied by grad_output: with zeros for it, {name} has a gradient"
        )


def check_undefined_cotangents(subject: Subject, count: int) -> None:
    """All of the `count` differentiable outputs without a cotangent, and then each alone."""
    for absent in [range(count), *([each] for each in range(count) if count > 1)]:
        outputs = [each for each in subject.call().values() if each.requires_grad]
        cut = [_Undefined.apply(each) if i in absent else each for i, each in enumerate(outputs)]
        advice = "Pass check_undefined_grad=False to leave this out."
        try:
            name = _nonzero_gradient(subject, cut)
        except RuntimeError as error:
            raise GradcheckError(
                f"Expected backward function to handle undefined output grads. {advice}"
            ) from error
        if name:
            raise GradcheckError(
                "Expected all input grads to be undefined or zero when all output grads are "
                f"undefined or zero, but {name} has a gradient. {advice}"
            )


def _nonzero_gradient(subject: Subject, outputs: list[torch.Tensor]) -> str | None:
    gradients = subject.backward(outputs, [each.new_zeros(each.shape) for each in outputs])
    return next((name for name, each in gradients.items() if each.count_nonzero()), None)
