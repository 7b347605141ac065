"""What torch's `gradcheck` asks of a backward. The messages keep torch's opening words."""

import math
from functools import partial
from typing import Any

import torch
from torch.autograd.gradcheck import (
    GradcheckError,
    _test_backward_mul_by_grad_output,
    _test_batched_grad,
    _test_undefined_backward_mode,
)

from conformance import policy
from conformance.boundary import our_code
from conformance.dropin.derivative import DerivativeSearch
from conformance.dropin.in_place import InPlaceFunction, as_tuple, named_tensors
from conformance.dropin.jacobian import describe, worst_entry
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.function import Answer, snapshot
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


def check_backward_mode(function: InPlaceFunction, flags: dict[str, Any]) -> bool:
    """Raise GradcheckError if the backward is wrong, and otherwise return whether it is exact.

    It is not if it has an error, and all that was seen of that is within the caller's tolerance.
    `flags` are the keywords of `gradcheck`.
    """
    is_exact = True
    try:
        outputs = _dense_outputs(function)
        tracked = {name: output for name, output in outputs.items() if output.requires_grad}
        for name, output in (tracked or outputs).items():
            for seed in range(_ATTEMPTS if output.numel() else 0):
                function.place(function.point)
                with our_code():
                    claim, facts = _OutputCheck(function, flags, name, output, seed).run()
                if claim and not policy.rule_for(facts):
                    raise GradcheckError(claim)
                if Fact.WITHIN_TOLERANCE not in facts:
                    break
                is_exact = False
        if tracked:
            function.place(function.point)
            _run_torchs_own_checks(function, tuple(tracked.values()), flags)
    finally:
        function.place(function.point)
    return is_exact


def _run_torchs_own_checks(
    function: InPlaceFunction, outputs: tuple[torch.Tensor, ...], flags: dict[str, Any]
) -> None:
    """Check batched, zero and undefined cotangents, for which torch takes no differences."""
    inputs = tuple(function.variables.values())
    if flags["check_batched_grad"]:
        for position, output in enumerate(outputs):
            _test_batched_grad(inputs, output, position)
    _test_backward_mul_by_grad_output(outputs, inputs, flags["masked"])
    if flags["check_undefined_grad"]:
        _test_undefined_backward_mode(
            lambda *_: tuple(_dense_outputs(function).values()), outputs, inputs
        )


def _dense_outputs(function: InPlaceFunction) -> Tensors:
    """Return the floating outputs by name, or raise if any derivative is out of reach."""
    returned = as_tuple(function.func(*function.inputs))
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


class _OutputCheck:
    """The checks of the backward from one output, under one random cotangent."""

    def __init__(
        self,
        function: InPlaceFunction,
        flags: dict[str, Any],
        name: str,
        output: torch.Tensor,
        seed: int,
    ) -> None:
        self._function, self._flags, self._seed = function, flags, seed
        self._name, self._output = name, output
        self._cotangent = _balanced(random_cotangent(output, seed), output.detach())

    def run(self) -> tuple[str, Fact]:
        """Return what is wrong, or "" if nothing is, and the facts that may excuse it."""
        if claim := self._not_finite():
            return claim, Fact.NONE
        gradients = self._backward(self._cotangent)
        if claim := self._wrong_dtype(gradients) or self._not_repeatable(gradients):
            return claim, Fact.NONE
        return self._not_the_derivative(gradients)

    def _backward(self, cotangent: torch.Tensor) -> Tensors:
        return self._function.backward({self._name: self._output}, {self._name: cotangent})

    def _not_finite(self) -> str:
        values = self._output.detach()
        if is_finite(values):
            return ""
        index = index_of(int((~values.isfinite()).flatten().nonzero()[0]), values.shape)
        entry = f"its entry {list(index)} is {values[index].item()}"
        return f"Jacobian mismatch for {self._name}: {entry}, which has no derivative."

    def _wrong_dtype(self, gradients: Tensors) -> str:
        for name, gradient in gradients.items():
            if (
                self._flags["check_grad_dtypes"]
                and gradient.dtype != self._function.point[name].dtype
            ):
                return f"Gradient has dtype mismatch: {gradient.dtype} for {name}"
        return ""

    def _not_repeatable(self, first: Tensors) -> str:
        """Return how two backwards differ, under the whole cotangent or in some Jacobian rows."""
        cotangent, tolerance = self._cotangent, self._flags["nondet_tol"]
        again = self._backward(cotangent)
        if all(torch.equal(first[name], again[name]) for name in first):
            return ""
        # The tolerance is for one entry of the Jacobian, and a dense cotangent adds up many.
        size = max(finite_sizes(gradient).sum().item() for gradient in first.values())
        rounding = _REORDERED_SUM * roundoff(cotangent.dtype) * size
        runs = [(first, again, tolerance * cotangent.abs().sum().item() + rounding)]
        for position in range(0, cotangent.numel(), math.ceil(cotangent.numel() / _ROWS)):
            row = cotangent.new_zeros(cotangent.shape)
            row.view(-1)[position] = 1
            runs.append((self._backward(row), self._backward(row), tolerance))
        for first, again, limit in runs:
            for name in first:
                gaps = (first[name] - again[name]).abs()
                if (gaps > limit).any():
                    return (
                        "Backward is not reentrant: run twice on the same input and grad_output, "
                        f"its gradients of {name} differ by {gaps.nan_to_num(0).max().item():.3g}. "
                        f"The tolerance for nondeterminism was {tolerance}."
                    )
        return ""

    def _not_the_derivative(self, gradients: Tensors) -> tuple[str, Fact]:
        answer = Answer(snapshot({self._name: self._output}), {**gradients})
        search_at = partial(DerivativeSearch, self._function, {self._name: self._cotangent}, answer)
        (search, slope), facts = search_at(self._function.roundoff).run(self._seed), Fact.NONE
        if slope and search.differences.unit < SINGLE_ROUNDOFF:
            wrong = search.gradients[slope.name]
            if torch.equal(wrong.float().double(), wrong):
                search, coarser = search_at(search.differences.unit, SINGLE_ROUNDOFF).run(
                    self._seed
                )
                facts = Fact.of(FLOAT32_VALUES=True, FITS_FLOAT32=not coarser)
                slope = coarser or slope
        if search.unverified and (not slope or Fact.FITS_FLOAT32 in facts):
            claim = (
                f"Jacobian mismatch for {self._name} with respect to {search.unverified} "
                "cannot be ruled out: finite differences resolve no slope there. The function is "
                "random, or jumps at these inputs, or its dtype is too coarse for it."
            )
            return claim, Fact.NONE
        return self._mismatch(search, slope, facts) if slope else ("", Fact.NONE)

    def _mismatch(self, search: DerivativeSearch, slope: Slope, facts: Fact) -> tuple[str, Fact]:
        """Return a refuted gradient's message, and its facts with the caller's tolerance."""
        eps, atol, rtol = (self._flags[name] for name in ("eps", "atol", "rtol"))
        are_defaults = all(isinstance(number, TorchDefault) for number in (eps, atol, rtol))
        has_tolerance = self._flags["nondet_tol"] or not are_defaults
        step = None if isinstance(eps, TorchDefault) else eps
        entry = worst_entry(search, slope, step, atol, rtol)
        if step and entry and not entry.is_tolerated:  # it may be far too short for this dtype
            entry = worst_entry(search, slope, None, atol, rtol)
        if has_tolerance and entry and entry.is_tolerated and Fact.FITS_FLOAT32 not in facts:
            facts |= Fact.WITHIN_TOLERANCE
        claim = describe(search, slope, entry)
        if not self._output.requires_grad:
            expected = "Numerical gradient for function expected to be zero"
            claim = f"{expected}, since no output requires a gradient.\n{claim}"
        return claim, facts
