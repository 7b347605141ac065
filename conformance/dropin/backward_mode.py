"""What torch's `gradcheck` asks of a backward, as checks. The claims keep torch's opening words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from conformance.boundary import Raised, our_code
from conformance.checks.case_result import CaseLog, Failure
from conformance.checks.judge import Check, judge
from conformance.dropin.derivative import DerivativeSearch
from conformance.dropin.in_place import InPlaceFunction, as_tuple, named_tensors, zeros_for
from conformance.dropin.jacobian import describe, worst_entry
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.function import snapshot
from conformance.facts import Fact
from conformance.oracles.differences import finite_sizes, flat, is_finite, unflat
from conformance.oracles.mismatch import Slope, index_of
from conformance.oracles.numerical import signed_noise
from conformance.trees import Tensors, leaves

_ATTEMPTS = 4  # at finding an entry outside the caller's tolerance
_ROWS = 16  # of the Jacobian, to tell a backward that is not repeatable from a reordered sum
_REORDERED_SUM = 64  # roundoffs of a gradient's total size
_OUTLIER = 16  # times the median output entry


class TorchDefault(float):
    """One of torch's defaults, which can be told from the same number passed on purpose."""


@dataclass(kw_only=True)
class _OutputCase(CaseLog):
    """Some outputs of the function, with their graph, and a cotangent for each."""

    function: InPlaceFunction
    flags: dict[str, Any]  # the keywords of `gradcheck`
    outputs: Tensors
    cotangents: Tensors
    seed: int = 0

    def backward(self, cotangents: Tensors) -> Tensors:
        return self.function.backward(self.outputs, snapshot(cotangents))

    @cached_property
    def gradients(self) -> Tensors:
        return snapshot(self.backward(self.cotangents))


def check_backward_mode(function: InPlaceFunction, flags: dict[str, Any]) -> bool:
    """Raise GradcheckError if the backward is wrong, and otherwise return whether it is exact.

    It is not if it has an error, and all that was seen of that is within the caller's tolerance.
    """
    new_case = partial(_OutputCase, function=function, flags=flags)
    is_exact = True
    try:
        outputs = _dense_outputs(as_tuple(function.func(*function.inputs)))
        tracked = {name: output for name, output in outputs.items() if output.requires_grad}
        for name, output in (tracked or outputs).items():
            if not output.numel():
                continue
            for seed in range(_ATTEMPTS):
                function.place(function.point)
                cotangents = {name: _balanced(random_cotangent(output, seed), output.detach())}
                case = new_case(outputs={name: output}, cotangents=cotangents, seed=seed)
                _require([_finite, _attributes, _repeatable, _derivative], case)
                if Fact.WITHIN_TOLERANCE not in case.excused:
                    break
                is_exact = False
        if tracked:
            function.place(function.point)
            zeros = {name: zeros_for(output) for name, output in tracked.items()}
            case = new_case(outputs=tracked, cotangents=zeros)
            _require([_zero_cotangents, _undefined_cotangents], case)
    finally:
        function.place(function.point)
    return is_exact


def _require(checks: Sequence[Check[_OutputCase]], case: _OutputCase) -> None:
    """Judge the case, and raise GradcheckError for a failure that the policy lets stand."""
    with our_code():
        judge(checks, case)
    if case.failures:
        failure = case.failures[0]
        raise GradcheckError(failure.claim) from (failure.raised and failure.raised.error)


def _dense_outputs(returned: tuple[Any, ...]) -> Tensors:
    """Return the floating outputs by name, or raise if any derivative is out of reach."""
    values = [leaf for _, leaf in leaves(returned)]
    # A number or an array would hide its derivative. None, flags and counts have none.
    hiding = [value for value in values if not isinstance(value, torch.Tensor | int | str | None)]
    if hiding or not any(map(torch.is_tensor, values)):
        kind = type((hiding or values or [returned])[0]).__name__
        raise TypeError(f"gradcheck needs tensors as outputs, but the function returns {kind}")
    outputs = named_tensors(returned, "output")
    if any(output.layout != torch.strided for output in outputs.values()):
        raise ValueError(
            "Sparse output is not supported at gradcheck. Call to_dense() on the output."
        )
    return outputs


def random_cotangent(output: torch.Tensor, seed: int) -> torch.Tensor:
    """Return a cotangent whose entries have either sign, and are never near zero."""
    values = flat(output.detach())
    noise = signed_noise(values, 977 * (seed + 1))  # apart from the seeds of directions
    return unflat(noise.to(values.dtype, copy=True), output)


def _balanced(cotangent: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """Return the cotangent, lowered where the output has outliers that would drown the rest."""
    values = flat(output)
    median = values[:: len(values) // 256 | 1].abs().median().item()  # a few hundred will do
    ceiling = max(_OUTLIER * median, 1.0)
    low, high = values.aminmax()
    if max(-low.item(), high.item()) > ceiling:
        return unflat(flat(cotangent) / values.abs().div_(ceiling).clamp_min_(1), output)
    return cotangent


def _failed(claim: str, facts: Fact = Fact.NONE, raised: Raised | None = None) -> list[Failure]:
    return [Failure("gradient", "", claim, facts=facts, raised=raised, is_final=True)]


def _finite(case: _OutputCase) -> list[Failure]:
    ((name, output),) = case.outputs.items()
    values = output.detach()
    if is_finite(values):
        return []
    index = index_of(int((~values.isfinite()).flatten().nonzero()[0]), values.shape)
    entry = f"its entry {list(index)} is {values[index].item()}"
    return _failed(f"Jacobian mismatch for {name}: {entry}, which has no derivative.")


def _attributes(case: _OutputCase) -> list[Failure]:
    for name, gradient in case.gradients.items():
        like = case.function.point[name]
        if case.flags["check_grad_dtypes"] and gradient.dtype != like.dtype:
            return _failed(f"Gradient has dtype mismatch: {gradient.dtype} for {name}")
        for word, attribute in (("layout", "layout"), ("type", "dtype"), ("device", "device")):
            got, wanted = getattr(gradient, attribute), getattr(like, attribute)
            if got != wanted:
                return _failed(f"grad is incorrect {word} ({got} is not {wanted}) for {name}")
    return []


def _repeatable(case: _OutputCase) -> list[Failure]:
    """Check that two backwards agree, under the whole cotangent and in some Jacobian rows."""
    first, again = case.gradients, case.backward(case.cotangents)
    if all(torch.equal(first[name], again[name]) for name in first):
        return []
    ((output, cotangent),), tolerance = case.cotangents.items(), case.flags["nondet_tol"]
    # The tolerance is for one entry of the Jacobian, and a dense cotangent adds up many.
    size = max(finite_sizes(gradient).sum().item() for gradient in first.values())
    rounding = _REORDERED_SUM * roundoff(cotangent.dtype) * size
    runs = [(first, snapshot(again), tolerance * cotangent.abs().sum().item() + rounding)]
    for position in range(0, cotangent.numel(), math.ceil(cotangent.numel() / _ROWS)):
        row = cotangent.new_zeros(cotangent.shape)
        row.view(-1)[position] = 1
        first, again = (snapshot(case.backward({output: row})) for _ in range(2))
        runs.append((first, again, tolerance))
    for first, again, limit in runs:
        for name in first:
            gaps = (first[name] - again[name]).abs()
            if (gaps > limit).any():
                return _failed(
                    "Backward is not reentrant: run twice on the same input and grad_output, its "
                    f"gradients of {name} differ by {gaps.nan_to_num(0).max().item():.3g}. "
                    f"The tolerance for nondeterminism was {tolerance}."
                )
    return []


def _derivative(case: _OutputCase) -> list[Failure]:
    search = DerivativeSearch(case.function, case.cotangents, case.gradients, case.allows)
    slope, facts = search.run(case.seed, search.differences.unit), Fact.NONE
    is_double = search.differences.unit < SINGLE_ROUNDOFF
    if slope and is_double and search.has_float32_values(slope.name):
        coarser = search.run(case.seed, SINGLE_ROUNDOFF)
        slope, facts = coarser or slope, Fact.of(FLOAT32_VALUES=True, FITS_FLOAT32=not coarser)
    if search.unverified and (not slope or Fact.FITS_FLOAT32 in facts):
        return _failed(
            f"Jacobian mismatch for {search.output} with respect to {search.unverified} "
            "cannot be ruled out: finite differences resolve no slope there. The function is "
            "random, or jumps at these inputs, or its dtype is too coarse for it."
        )
    return _mismatch(case, search, slope, facts) if slope else []


def _mismatch(
    case: _OutputCase, search: DerivativeSearch, slope: Slope, facts: Fact
) -> list[Failure]:
    """Return the failure for a refuted gradient, marked if the caller's tolerance covers it."""
    eps, atol, rtol = (case.flags[name] for name in ("eps", "atol", "rtol"))
    are_defaults = all(isinstance(number, TorchDefault) for number in (eps, atol, rtol))
    has_tolerance = case.flags["nondet_tol"] or not are_defaults
    step = None if isinstance(eps, TorchDefault) else eps
    entry = worst_entry(search, slope, step, atol, rtol)
    if step and entry and not entry.is_tolerated:  # it may be far too short for this dtype
        entry = worst_entry(search, slope, None, atol, rtol)
    if has_tolerance and entry and entry.is_tolerated and Fact.FITS_FLOAT32 not in facts:
        facts |= Fact.WITHIN_TOLERANCE
    claim = describe(search, slope, entry)
    if not case.outputs[search.output].requires_grad:
        expected = "Numerical gradient for function expected to be zero"
        claim = f"{expected}, since no output requires a gradient.\n{claim}"
    return _failed(claim, facts)


def _first_nonzero(gradients: Tensors) -> str | None:
    return next((name for name, gradient in gradients.items() if gradient.count_nonzero()), None)


def _zero_cotangents(case: _OutputCase) -> list[Failure]:
    if name := _first_nonzero(case.backward(case.cotangents)):
        cause = f"with zeros for it, {name} has a gradient"
        return _failed(f"backward not multiplied by grad_output: {cause}")
    return []


class _Undefined(torch.autograd.Function):
    """The identity, whose backward hands on no cotangent."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> None:
        return None


def _undefined_cotangents(case: _OutputCase) -> list[Failure]:
    """Check the backward with no cotangent for any output, and then with none for each in turn."""
    if not case.flags["check_undefined_grad"]:
        return []
    names, advice = list(case.outputs), "Pass check_undefined_grad=False to leave this out."
    singles = [[name] for name in names] if len(names) > 1 else []
    for absent in [names, *singles]:
        outputs, zeros = case.function.call(), dict(case.cotangents)
        for name in names:
            if name in absent:
                outputs[name] = _Undefined.apply(outputs[name])
            else:
                zeros[name] = zeros[name].clone()
        try:
            nonzero = _first_nonzero(case.function.backward(outputs, zeros))
        except Raised as raised:
            if not isinstance(raised.error, RuntimeError):  # torch lets the others through
                raise
            claim = f"Expected backward function to handle undefined output grads. {advice}"
            return _failed(claim, raised=raised)
        if nonzero:
            return _failed(
                "Expected all input grads to be undefined or zero when all output grads are "
                f"undefined or zero, but {nonzero} has a gradient. {advice}"
            )
    return []
