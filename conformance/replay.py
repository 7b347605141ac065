"""Judging one case again, as a reproducer does where torch alone cannot show the failure."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance.declaration.operator import Operator, Recorded
from conformance.inference.declare import declare
from conformance.modes import parse_modes
from conformance.search.trials import run_trial
from conformance.trial import Trial


def replay(
    kernel: Callable[..., Any] | Operator,
    /,
    *args: Any,
    check: str,
    case: str,
    kwargs: Mapping[str, Any] | None = None,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    allow: Iterable[str] = (),
    strict: bool = False,
    modes: Iterable[str] | str | None = None,
    cotangents: Mapping[str, torch.Tensor] | None = None,
    autocast: torch.dtype | None = None,
    **declaration: Any,
) -> None:
    """Judge one case, and raise AssertionError if any check fails or the case cannot be run.

    Args:
        kernel: What `conformance.check` takes, or an `Operator`.
        args, kwargs: The call. An `Operator` takes none, since its domain rebuilds the inputs.
        check: The check that failed. Its findings are told first.
        case: A case id. Beside a call it only chooses the cotangents, the gradients and the mode.
        device, dtype: Where an `Operator` runs. A call runs where its tensors are.
        cotangents, autocast: The circumstances of a call that an audit recorded.
        allow, strict, modes, declaration: Further arguments of `conformance.check`.
    """
    if isinstance(kernel, Operator):
        operator = kernel
    else:
        recorded = None if cotangents is None else Recorded(cotangents, autocast)
        operator = declare(kernel, args, kwargs or {}, recorded=recorded, **declaration)
        assert operator.example
        dtype, device = operator.example
    trial = Trial(
        operator, device, dtype, allow=tuple(allow), strict=strict, modes=parse_modes(modes)
    )
    attempts = [replace(trial, only_case=case)]
    if check == "state":
        attempts *= 20  # such a fault may come and go
        if operator.example:  # only a search compares the kernel's very first call with the next
            attempts.insert(0, replace(trial, example_only=True))
    for result in map(run_trial, attempts):
        if result.findings:
            findings = sorted(result.findings, key=lambda finding: finding.check != check)
            raise AssertionError("\n".join(map(str, findings)))
        if not result.tried:
            raise AssertionError(f"The case could not be run.\n{result}")
