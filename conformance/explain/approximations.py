"""Whether an error may be the price of a narrower type, or of a solver that stops early."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from conformance.checks.context import Context
from conformance.dtypes import is_inexact, roundoff, widen
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.observation import observe
from conformance.explain.counterexample import Counterexample
from conformance.explain.declarations import Declaration
from conformance.explain.wrong_tensor import slopes
from conformance.facts import Fact
from conformance.generator.case import Case
from conformance.oracles.consistency import differences_of
from conformance.oracles.differences import flat
from conformance.oracles.mismatch import Part, is_factor

_COARSEST_ACCURACY = 0.1
_COARSEST_UNSEEN = 1e-4  # of compiled code, which may iterate or interpolate out of sight
_LOOP = 4  # repeats of the same three primitives that make an iteration
_DIRECTIONS = 6


def approximations(original: Counterexample) -> Iterator[Declaration]:
    """Yield `tf32`, the dtype that the kernel rounds to, or the accuracy of its solver."""
    failure, context, case = original.failure, original.evaluation.context, original.case
    if Fact.LIKE_TF32 in failure.facts:
        yield Declaration(tf32=True)
    watcher, kernel = _TapeWatcher(), context.kernel(case)
    inputs = kernel.copies(case.inputs)
    with watcher.active():
        kernel.vjp(inputs, case.wrt)
    narrow = [
        dtype
        for dtype in watcher.dtypes
        if is_inexact(dtype) and dtype.itemsize < context.dtype.itemsize
    ]
    if failure.check == "precision" and narrow and not context.operator.approximate:
        yield Declaration(approximate=max(narrow, key=roundoff))
    # Autograd differentiates exactly a loop that it has recorded, however early that stops.
    is_gradient = failure.mismatch and failure.mismatch.part is Part.GRADIENT
    stretches = watcher.untaped if is_gradient else [watcher.primitives]
    limit = _COARSEST_ACCURACY if any(map(_iterates, stretches)) else 0.0
    if failure.check == "gradient" and not limit:
        if watcher.has_imported or context.operator.discovered.is_raw:
            limit = _COARSEST_UNSEEN
    if limit and (error := scattered_error(original)) < limit:
        given = context.arithmetic.accuracy
        accuracy = 10.0 ** math.ceil(math.log10(max(2 * error, 2 * given, 1e-7)))
        if accuracy <= _COARSEST_ACCURACY:
            yield Declaration(approximate=float(f"{accuracy:.0e}"))


def computed_dtypes(context: Context, case: Case) -> set[torch.dtype]:
    """Return the dtypes of all that the kernel computes in a forward and a backward."""
    seen = observe(context.kernel(case), case)
    with (watcher := Interceptor()).active():
        context.kernel(case).answer(case.inputs, seen.case.cotangents, case.wrt)
    return watcher.dtypes


class _TapeWatcher(Interceptor):
    """Notes what a kernel computes out of the sight of autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.untaped: list[list[str]] = [[]]  # runs of primitives that autograd does not record
        self.has_imported = False  # values that were computed outside torch

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "lift_fresh" and args[0].ndim and not torch.is_grad_enabled():
            self.has_imported |= is_inexact(args[0].dtype)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
            self.untaped.append([])
        elif not primitive.is_view:
            self.untaped[-1].append(name)
        return self.run(primitive, *args, **kwargs)


def _iterates(primitives: list[str]) -> bool:
    """Return whether some run of three primitives repeats, as the steps of a solver do."""
    runs = Counter(zip(primitives, primitives[1:], primitives[2:], strict=False))
    return any(count >= _LOOP and len(set(run)) > 1 for run, count in runs.items())


def scattered_error(original: Counterexample) -> float:
    """Return the error beside the largest entry, or infinity if no solver makes its like."""
    mismatch, problem = original.failure.mismatch, original.failure.problem
    assert mismatch and problem
    if mismatch.got is None or not mismatch.is_finite or not is_inexact(mismatch.got.dtype):
        return math.inf
    if mismatch.sides or not mismatch.got.any():  # a bad choice at a kink, or no gradient
        return math.inf
    got = flat(widen(mismatch.got))
    if mismatch.truth is None:
        size = mismatch.error / got.abs().max().item()
        differences = differences_of(problem.model, problem, problem.oracle_roundoff)
        got, truth = slopes(differences, mismatch.name, got, _DIRECTIONS)
    else:
        truth = flat(widen(mismatch.truth)).to(got)
        size = ((got - truth).abs().max() / truth.abs().max()).item()
    return math.inf if is_factor(got, truth) else size
