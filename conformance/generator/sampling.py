"""The three things that the engine asks of a kind of input. A new `Spec` registers them here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatch

import torch

from conformance.declaration.specs import Floats, Initial, Positive, Spec
from conformance.generator import floats, integers
from conformance.generator.floats import Source


@dataclass(frozen=True)
class Constraint:
    """A spec's `transform` onto a smooth set, such as a simplex or a sphere."""

    generate: Callable[[torch.Tensor], torch.Tensor]
    retract: Callable[[torch.Tensor], torch.Tensor]  # differentiable, from nearby onto the set

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self.generate(values)


@singledispatch
def patterns_of(spec: Spec) -> tuple[str, ...]:
    """Return the labels of the spec's value patterns, with the plain one first."""
    return integers.patterns_of(spec)


@singledispatch
def sample(spec: Spec, pattern: str, dtype: torch.dtype, source: Source) -> torch.Tensor:
    """Return contiguous values, or raise `OutsideDomain` if the source's shape can hold none."""
    return integers.make_integers(spec, pattern, source)


@singledispatch
def project(spec: Spec, tensor: torch.Tensor) -> torch.Tensor:
    """Return the part of a point or a gradient along which differences stay in the domain."""
    return tensor


patterns_of.register(Floats, floats.patterns_of)
sample.register(Floats, floats.make_floats)


@project.register
def _project_floats(spec: Floats, tensor: torch.Tensor) -> torch.Tensor:
    return (tensor + tensor.mH) / 2 if spec.symmetric else tensor


@patterns_of.register
def _patterns_of_initial(spec: Initial) -> tuple[str, ...]:
    return floats.NORMAL, floats.MOVED


@sample.register
def _sample_initial(
    spec: Initial, pattern: str, dtype: torch.dtype, source: Source
) -> torch.Tensor:
    values = floats.make_floats(spec, floats.NORMAL, dtype, source)
    if pattern != floats.MOVED:
        return values.clone()
    # Ones may be variances, and zeros may be counts, so both move up by less than one.
    return (values + (0.25 + source.uniform() / 2).to(values.device)).to(dtype)


@patterns_of.register
def _patterns_of_positive(spec: Positive) -> tuple[str, ...]:
    signed = floats.SIGNED_PATTERNS if spec.low is not None else ()
    above = (floats.ABOVE_ONE,) if spec.high is not None else ()
    return *floats.patterns_of(spec), *signed, *above


@sample.register
def _sample_positive(
    spec: Positive, pattern: str, dtype: torch.dtype, source: Source
) -> torch.Tensor:
    if leaves_range(spec, pattern):
        spec = replace(spec, low=None if pattern.endswith(floats.EITHER_SIGN) else 0.0, high=None)
    pattern = "large" if pattern == floats.ABOVE_ONE else pattern
    return floats.make_floats(spec, pattern.removesuffix(f", {floats.EITHER_SIGN}"), dtype, source)


def leaves_range(spec: Spec, pattern: str) -> bool:
    """Return whether the pattern has values that the example's sign or range does not suggest."""
    if not isinstance(spec, Positive) or spec.low is None:
        return False
    is_large = pattern == floats.ABOVE_ONE or bool(floats.bound_of(pattern))
    return pattern.endswith(floats.EITHER_SIGN) or (is_large and spec.high is not None)
