"""The records of a tensor, or of one entry, that differs from what an oracle says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch

from conformance.dtypes import is_inexact, widen
from conformance.execution.function import Answer
from conformance.facts import Fact

_UNLUCKY = 64  # allowances; rounding has long tails, but a percent in float32 is no bad luck
_SLIGHT_ALLOWANCES = 4
_SLIGHT_SHARE = 1 / 32  # of the tensor's largest entry


class Part(StrEnum):
    OUTPUT = "output"
    GRADIENT = "gradient"


Key = tuple[Part, str]  # with the name of the output or the input


def parts(answer: Answer) -> dict[Key, torch.Tensor]:
    """Return an answer's outputs, and the gradients that it has, by key."""
    tensors = {(Part.OUTPUT, name): output for name, output in answer.outputs.items()}
    for name, gradient in answer.gradients.items():
        if gradient is not None:
            tensors[Part.GRADIENT, name] = gradient
    return tensors


@dataclass(frozen=True)
class Slope:
    """The value that one real number of a gradient should have, judging by nearby points."""

    name: str
    position: int  # in the flat real vector
    value: float
    allowed: float
    factor: float | None = None  # set when no entry alone is provably wrong, but the whole is
    sides: tuple[float, float] | None = None  # at a kink, the range of the one-sided slopes
    is_shared: bool = False  # tied entries are each within `sides`, but their shares do not add up
    singularity: Fact = Fact.NONE  # the kink or jump that accounts for the gradient's departure


@dataclass(frozen=True)
class Mismatch:
    """An output or a gradient that is outside its allowance, and its worst entry."""

    part: Part
    name: str
    got: torch.Tensor | None  # None is a missing gradient
    index: tuple[int, ...]  # of the worst entry
    expected: Mapping[str, complex]  # at that entry, by oracle; the first one rules
    allowed: float
    truth: torch.Tensor | None = None  # where an oracle gave the whole tensor
    shares: torch.Tensor | None = None  # each entry's error as a share of its allowance
    bias: float | None = None  # set when no entry is wrong alone, but all lean one way
    tolerated_bias: float = 0.0  # the allowance for that
    sides: tuple[float, float] | None = None  # as in `Slope`
    is_shared: bool = False
    is_of_wide_run: bool = False  # `got` is the kernel's own answer in the widest dtype it takes
    singularity: Fact = Fact.NONE  # the kink, jump, quantiser or constraint that accounts for it

    @property
    def is_finite(self) -> bool:
        return self.got is None or bool(self.got[self.index].isfinite())

    @property
    def error(self) -> float:
        """The error of the worst entry."""
        got = 0 if self.got is None else self.got[self.index].item()
        return abs(got - next(iter(self.expected.values())))

    @property
    def true_size(self) -> float:
        """The size of the largest true entry that is known."""
        if self.truth is None or not is_inexact(self.truth.dtype):
            return abs(next(iter(self.expected.values())))
        return self.truth.abs().nan_to_num(0, 0, 0).max().item()

    @property
    def is_slight(self) -> bool:
        """Whether the error is small beside the tensor, or beside its allowance."""
        if self.got is None or self.sides:
            return False
        if self.bias is not None:
            return True
        if self.shares is not None and self.shares.max() < _SLIGHT_ALLOWANCES:
            return True
        if self.got.dtype == torch.bool:
            return False
        return self.error < _SLIGHT_SHARE * self.got.abs().max().item()

    @property
    def is_marginal(self) -> bool:
        """Whether the error is so near its allowance that unlucky values might explain it."""
        if self.bias is not None:
            return self.is_slight and abs(self.bias) < _UNLUCKY * self.tolerated_bias
        return self.is_slight and self.error < _UNLUCKY * self.allowed


def unexplained(mismatches: Sequence[Mismatch]) -> list[Mismatch]:
    """Return the mismatches that no singularity accounts for."""
    return [mismatch for mismatch in mismatches if not mismatch.singularity]


def is_factor(got: torch.Tensor, truth: torch.Tensor, cosine: float = 0.999) -> bool:
    """Return whether the error is a multiple of the truth."""
    got = widen(got).flatten()
    truth = truth.flatten().to(got)
    return bool(torch.vdot(got - truth, truth).abs() > cosine * (got - truth).norm() * truth.norm())


def index_of(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the index of the entry at this position of a flattened tensor."""
    return tuple(map(int, np.unravel_index(position, shape)))


def entry_of(position: int, like: torch.Tensor) -> tuple[int, ...]:
    """Return the index of the entry that holds this position of a tensor's flat real vector."""
    return index_of(position // 2 if like.is_complex() else position, like.shape)
