"""The reverse-mode check of one call, output by output."""

from dataclasses import dataclass

import torch
from torch.autograd.gradcheck import GradcheckError

from conformance.checks.values import index_of
from conformance.dropin import protocol
from conformance.dropin.inquiry import Inquiry
from conformance.dropin.jacobian import Tolerance, describe, worst_entry
from conformance.dropin.subject import Output, Subject
from conformance.oracles.differences import flat, unflat
from conformance.oracles.numerical import signed_noise

_ATTEMPTS = 4  # at finding an entry outside the caller's tolerance


@dataclass
class Options:
    tolerance: Tolerance
    is_lenient: bool  # the caller named a tolerance, so what lies within it passes
    nondet_tol: float
    check_undefined_grad: bool
    check_grad_dtypes: bool


def check_backward_mode(subject: Subject, options: Options) -> bool:
    """Raises GradcheckError. False if there is an error, and all seen of it is within tolerance."""
    is_exact = True
    with subject.restoring():
        outputs = subject.call()
        if any(each.layout != torch.strided for each in outputs.values()):
            raise ValueError(
                "Sparse output is not supported at gradcheck. Call to_dense() on the output."
            )
        tracked = {name: each for name, each in outputs.items() if each.requires_grad}
        for name, output in (tracked or outputs).items():
            for seed in range(_ATTEMPTS if output.numel() else 0):
                if _check_output(Output(subject, name), output, seed, options):
                    break
                is_exact = False
        subject.place(subject.point)
        if tracked:
            protocol.check_zero_cotangents(subject, list(tracked.values()))
        if tracked and options.check_undefined_grad:
            protocol.check_undefined_cotangents(subject, len(tracked))
    return is_exact


def _check_output(function: Output, output: torch.Tensor, seed: int, options: Options) -> bool:
    subject = function.subject
    subject.place(subject.point)
    _require_finite(function.name, output)
    cotangent = random_cotangent(output, seed, balanced=True)
    gradients = {k: v.clone() for k, v in subject.backward([output], [cotangent.clone()]).items()}
    protocol.check_attributes(subject, gradients, options.check_grad_dtypes)
    protocol.check_repeatable(subject, output, cotangent, gradients, options.nondet_tol)
    inquiry = Inquiry(function, cotangent, gradients)
    found = inquiry.run(seed)
    if found is None:
        return True
    entry = worst_entry(inquiry, found, options.tolerance)
    if options.is_lenient and entry and not entry.is_tolerated and options.tolerance.eps:
        # The caller's step may be far too short for this dtype.
        own_step = Tolerance(None, options.tolerance.atol, options.tolerance.rtol)
        entry = worst_entry(inquiry, found, own_step)
    if options.is_lenient and entry and entry.is_tolerated:
        return False
    message = describe(inquiry, found, entry)
    if not output.requires_grad:
        message = (
            "Numerical gradient for function expected to be zero, "
            f"since no output requires a gradient.\n{message}"
        )
    raise GradcheckError(message)


def _require_finite(name: str, output: torch.Tensor) -> None:
    values = output.detach()
    if not flat(values).sum().isfinite() and (broken := ~values.isfinite()).any():
        index = index_of(int(broken.flatten().nonzero()[0]), values.shape)
        raise GradcheckError(
            f"Jacobian mismatch for {name}: its entry {list(index)} is {values[index].item()}, "
            "which has no derivative."
        )


def random_cotangent(output: torch.Tensor, seed: int, balanced: bool = False) -> torch.Tensor:
    """Of either sign and never near zero. `balanced` keeps outliers from drowning the rest."""
    values = flat(output.detach())
    drawn = signed_noise(values, 977 * (seed + 1)).to(values.dtype)
    if balanced:
        ceiling = max(16 * values[:: len(values) // 256 | 1].abs().median().item(), 1.0)
        low, high = values.aminmax()
        if max(-low.item(), high.item()) > ceiling:
            drawn /= values.abs().div_(ceiling).clamp_min_(1)
    return unflat(drawn, output)
