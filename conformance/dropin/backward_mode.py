"""The reverse-mode check of one call: each output is a case for the judge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from conformance.boundary import our_code
from conformance.checks.judge import Check, judge
from conformance.dropin.checks import OF_EACH_OUTPUT, OF_THE_CALL, Options, OutputCase
from conformance.dropin.subject import Subject, as_tuple, floating_outputs, zeros_for
from conformance.facts import Fact
from conformance.oracles.differences import flat, unflat
from conformance.oracles.numerical import signed_noise
from conformance.trees import leaves

_ATTEMPTS = 4  # at finding an entry outside the caller's tolerance


def check_backward_mode(subject: Subject, options: Options) -> bool:
    """Raises GradcheckError. False if there is an error, and all seen of it is within tolerance."""
    is_exact = True
    with subject.restoring():
        returned = as_tuple(subject.func(*subject.inputs))
        _require_tensors(returned)
        outputs = floating_outputs(returned)
        if any(each.layout != torch.strided for each in outputs.values()):
            raise ValueError(
                "Sparse output is not supported at gradcheck. Call to_dense() on the output."
            )
        tracked = {name: each for name, each in outputs.items() if each.requires_grad}
        for name, output in (tracked or outputs).items():
            for seed in range(_ATTEMPTS if output.numel() else 0):
                subject.place(subject.point)
                cotangents = {name: random_cotangent(output, seed, balanced=True)}
                case = OutputCase(
                    subject=subject,
                    options=options,
                    outputs={name: output},
                    cotangents=cotangents,
                    seed=seed,
                )
                if Fact.WITHIN_TOLERANCE not in _require(OF_EACH_OUTPUT, case).excused:
                    break
                is_exact = False
        subject.place(subject.point)
        if tracked:
            zeros = {name: zeros_for(each) for name, each in tracked.items()}
            case = OutputCase(subject=subject, options=options, outputs=tracked, cotangents=zeros)
            _require(OF_THE_CALL, case)
    return is_exact


def _require_tensors(returned: tuple[Any, ...]) -> None:
    """A number or an array would hide its derivative. None, flags and counts have none."""
    found = [leaf for _, leaf in leaves(returned)]
    odd = [each for each in found if not isinstance(each, torch.Tensor | int | str | None)]
    if odd or not any(map(torch.is_tensor, found)):
        kind = type((odd or found or [returned])[0]).__name__
        raise TypeError(f"gradcheck needs tensors as outputs, but the function returns {kind}")


def _require(checks: Sequence[Check[OutputCase]], case: OutputCase) -> OutputCase:
    with our_code():
        judge(checks, case)
    for failure in case.failures:
        raise GradcheckError(failure.claim) from (failure.raised and failure.raised.error)
    return case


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
