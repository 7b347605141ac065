"""`gradcheck` and `gradgradcheck` with torch's signatures, on the numerical oracle."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from conformance.boundary import our_code
from conformance.devices import device_among
from conformance.dropin.backward_mode import TorchDefault, check_backward_mode, random_cotangent
from conformance.dropin.in_place import InPlaceFunction, as_tuple
from conformance.dtypes import roundoff
from conformance.execution.launches.hooks import watch_launches
from conformance.execution.on_device import on_device
from conformance.trees import leaves

_WHOLE_JACOBIAN = 2**20  # entries up to which torch can afford to look at each
_LEAST_SIDE = 64  # a side of the Jacobian costs torch as much as if it were this long
_GRAD_OUTPUT_SEED = 100  # apart from the seeds of the cotangents of `gradcheck`
_EPS, _ATOL, _RTOL = TorchDefault(1e-6), TorchDefault(1e-5), TorchDefault(1e-3)


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = _EPS,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Check gradients as `torch.autograd.gradcheck` does, in a few calls and in float32 too.

    Unless `eps`, `atol`, `rtol` or `nondet_tol` is given, the allowance is what finite differences
    can resolve at these inputs. Otherwise a Jacobian within `atol + rtol * |numerical|` passes.

    Returns True, or raises GradcheckError naming the wrong entry. With `raise_exception=False` it
    returns False instead.
    """
    flags = dict(locals())  # the keywords, as torch takes them
    del flags["func"], flags["inputs"], flags["raise_exception"]
    __tracebackhide__ = True
    watch_launches()
    arguments = as_tuple(inputs)
    try:
        is_misused = check_batched_forward_grad and not check_forward_ad
        if is_misused or not check_backward_ad or not _is_dense(arguments):
            return torch.autograd.gradcheck(func, arguments, **flags)
        function = InPlaceFunction(func, arguments)
        with on_device(device_among(function.point.values())):
            is_exact = check_backward_mode(function, flags)
        if not is_exact and _torch_can_decide(function):
            return torch.autograd.gradcheck(func, arguments, **flags | {"fast_mode": False})
        if check_forward_ad:
            forward_only = {"check_backward_ad": False, "check_batched_grad": False}
            torch.autograd.gradcheck(func, arguments, **flags | forward_only)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def _is_dense(arguments: tuple[Any, ...]) -> bool:
    return all(
        isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        for _, leaf in leaves(arguments)
        if torch.overrides.is_tensor_like(leaf) and leaf.requires_grad
    )


def _torch_can_decide(function: InPlaceFunction) -> bool:
    """Return whether torch can hold each entry of the Jacobian to the caller's tolerance."""
    with our_code():
        outputs = function.call().values()
    rows = sum(output.numel() for output in outputs)
    columns = sum(tensor.numel() for tensor in function.point.values())
    unit = max([function.roundoff, *(roundoff(output.dtype) for output in outputs)])
    is_small = max(rows, _LEAST_SIDE) * max(columns, _LEAST_SIDE) <= _WHOLE_JACOBIAN
    return is_small and unit == roundoff(torch.float64)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = _EPS,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """Check second derivatives as `torch.autograd.gradgradcheck` does.

    This is `gradcheck` of the backward. In a message, the inputs after the function's own are the
    `grad_outputs`, and the outputs are the gradients.
    """
    flags = dict(locals())  # the keywords, as `gradcheck` takes them
    del flags["func"], flags["inputs"], flags["grad_outputs"], flags["gen_non_contig_grad_outputs"]
    flags["check_forward_ad"] = flags.pop("check_fwd_over_rev")
    flags["check_backward_ad"] = flags.pop("check_rev_over_rev")
    __tracebackhide__ = True
    if not check_rev_over_rev:
        if not check_fwd_over_rev:
            raise AssertionError(
                "Expected at least one of check_fwd_over_rev or check_rev_over_rev to be True"
            )
        if check_undefined_grad or check_batched_grad:
            flag = "check_undefined_grad" if check_undefined_grad else "check_batched_grad"
            raise AssertionError(f"Setting {flag}=True requires check_rev_over_rev to be True")
    arguments = as_tuple(inputs)
    if grad_outputs is None:
        grad_outputs = [
            _generated_cotangent(output, seed, gen_non_contig_grad_outputs)
            for seed, output in enumerate(_tracked(func(*arguments)), _GRAD_OUTPUT_SEED)
        ]
    everything = arguments + as_tuple(grad_outputs)
    # Forward mode detaches its inputs, so this has to be remembered.
    were_tracked = [getattr(leaf, "requires_grad", False) for _, leaf in leaves(everything)]

    def backward(*values: Any) -> tuple[torch.Tensor, ...]:
        for (_, leaf), was_tracked in zip(leaves(values), were_tracked, strict=True):
            if was_tracked:
                leaf.requires_grad_()
        own, cotangents = values[: len(arguments)], values[len(arguments) :]
        outputs, sources = _tracked(func(*own)), _tracked(own)
        gradients = torch.autograd.grad(
            outputs, sources, cotangents, create_graph=True, allow_unused=True
        )
        return tuple(gradient for gradient in gradients if gradient is not None)

    return gradcheck(backward, everything, **flags)


def _tracked(values: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(values) if getattr(leaf, "requires_grad", False)]


def _generated_cotangent(output: torch.Tensor, seed: int, is_strided: bool) -> torch.Tensor:
    values = random_cotangent(output.to_dense(), seed)
    if is_strided:
        values = torch.stack([values, torch.full_like(values, math.nan)], -1)[..., 0]
    return values.detach().requires_grad_()
