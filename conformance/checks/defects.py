"""A defect: what one check saw in one case, before the case is shrunk and put into words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from conformance.trees import Tensors

# What a reproducer has to do to see the defect.
Scenario = Literal[
    "once",  # one forward and backward; `mismatch` says where it is wrong
    "second_order",  # the same, for the backward of the backward
    "raises",
    "structure",  # the outputs differ from the reference's in number, shape, dtype or device
    "changed",  # the tensor `target` is overwritten
    "margin",  # memory around the tensor `target` is overwritten
    "poisoned",  # `torch.empty`, or the memory around the inputs, reaches `target`
    "twice",  # a second backward differs from the first
    "interleaved",  # another forward comes between the forward and its backward
    "overwritten",  # a later call changes a result already returned
    "coarse",  # float64 outputs ignore changes to the inputs that float32 cannot hold
    "contract",
]


@dataclass
class Mismatch:
    """One wrong tensor."""

    part: str  # "output" or "gradient"
    name: str
    got: torch.Tensor | None  # None is a missing gradient
    index: tuple[int, ...]  # of the worst entry
    expected: Mapping[str, complex]  # at that entry, by oracle; the first one rules
    allowed: float
    truth: torch.Tensor | None = None  # where an oracle gave the whole tensor
    shares: torch.Tensor | None = None  # each entry's error over its allowance
    bias: float | None = None  # set when no entry is wrong alone, but all lean one way
    tolerated_bias: float = 0.0
    sides: tuple[float, float] | None = None  # at a kink, the range of the one-sided slopes
    is_shared: bool = False  # tied entries are each within `sides`, but their shares do not add up
    is_kinked: bool = False  # found by differences, where they may have been misled
    is_of_wide_run: bool = False  # `got` is the kernel's own answer in the widest dtype it takes

    @property
    def is_finite(self) -> bool:
        return self.got is None or bool(self.got[self.index].isfinite())

    @property
    def is_marginal(self) -> bool:
        """Small enough that an unlucky draw of values might be all there is to it."""
        if self.got is None or self.sides:
            return False
        if self.shares is not None and self.shares.max() < 4:
            return True
        error = abs(self.got[self.index].item() - next(iter(self.expected.values())))
        return self.bias is not None or error < self.got.abs().max().item() / 32


@dataclass
class Defect:
    check: str
    target: str
    claim: str  # a clause, to which the trigger is added: "The gradient of `x` is wrong"
    scenario: Scenario = "once"
    detail: str = ""  # whole sentences that follow
    mismatch: Mismatch | None = None
    # For "second_order": the inner cotangents by output, and the outer ones by input.
    second_cotangents: tuple[Tensors, Tensors] | None = None

    @property
    def key(self) -> tuple[str, str]:
        return self.check, self.target


def subject(part: str, name: str) -> str:
    if part == "gradient":
        return f"The gradient of `{name}`"
    return "The output" if name == "output" else f"`{name}`"
